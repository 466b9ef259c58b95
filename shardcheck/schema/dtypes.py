"""The element types, and the reductions that apply to each."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from shardcheck.schema.errors import InputError

HostArray: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

# Most familiar first: shrinking moves towards the front.
DTYPES: dict[str, DType] = {
    "float32": np.dtype(np.float32),
    "float64": np.dtype(np.float64),
    "int32": np.dtype(np.int32),
    "int64": np.dtype(np.int64),
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "int16": np.dtype(np.int16),
    "int8": np.dtype(np.int8),
    "uint8": np.dtype(np.uint8),
    "bool": np.dtype(np.bool_),
    "complex64": np.dtype(np.complex64),
}
REDUCTIONS = ("sum", "max", "min", "prod", "avg", "any", "all")

_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def dtype_name(dtype: Any) -> str:
    """The name of a supported dtype, given as a name or as anything NumPy takes for one."""
    try:
        if isinstance(dtype, np.dtype):
            return _NAMES[dtype]
        if isinstance(dtype, str) and dtype in DTYPES:
            return dtype
        if dtype is not None and not isinstance(dtype, str):
            return _NAMES[np.dtype(dtype)]
    except (KeyError, TypeError, ValueError):
        pass
    raise InputError(f"unsupported dtype {str(dtype)[:40]!r}; choose from {', '.join(DTYPES)}")


def is_inexact(dtype: DType) -> bool:
    # NumPy files bfloat16 under kind "V", so the exact kinds are the ones to ask for.
    return dtype.kind not in "biu"


def reductions_for(dtype: DType) -> tuple[str, ...]:
    if dtype.kind == "b":
        return ("sum", "max", "min", "prod", "any", "all")
    if dtype.kind == "c":
        return ("sum", "prod", "avg")
    if is_inexact(dtype):
        return ("sum", "max", "min", "prod", "avg")
    return ("sum", "max", "min", "prod")


def require_reduction(reduce: object, dtype: DType) -> None:
    allowed = reductions_for(dtype)
    if not isinstance(reduce, str) or reduce not in allowed:
        raise InputError(
            f"unsupported reduction operation {reduce!r} for {dtype}; "
            f"choose from {', '.join(allowed)}"
        )
