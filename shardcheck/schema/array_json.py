"""Array values as flat JSON lists that keep every bit."""

import math
import re
import reprlib
from typing import Any

import numpy as np

from shardcheck.schema.dtypes import DType, HostArray, is_inexact
from shardcheck.schema.errors import InputError

_WORDS = {"nan": math.nan, "inf": math.inf, "-inf": -math.inf}
_NAN_BITS = re.compile(r"nan:0x([0-9a-f]{4,16})")


def encode_values(array: HostArray) -> list[Any]:
    """Row-major values; a complex number takes two entries."""
    flat = np.ascontiguousarray(array).reshape(-1)
    if not is_inexact(flat.dtype):
        return list(flat.tolist())
    flat = flat.view(_real(flat.dtype))
    with np.errstate(invalid="ignore"):
        wide = flat.astype(np.float64)
    values: list[Any] = wide.tolist()
    bits = _bits(flat)
    usual_nan = _bits(np.array([math.nan], flat.dtype))[0]
    for i in np.flatnonzero(~np.isfinite(wide)):
        unusual = math.isnan(values[i]) and bits[i] != usual_nan
        values[i] = f"nan:{int(bits[i]):#x}" if unusual else str(values[i])
    return values


def decode_values(values: list[Any], dtype: DType, shape: tuple[int, ...]) -> HostArray:
    count = math.prod(shape) * (2 if dtype.kind == "c" else 1)
    if len(values) != count:
        raise InputError(f"{dtype} of shape {list(shape)} needs {count} values, not {len(values)}")
    if is_inexact(dtype):
        return _decode_floats(values, _real(dtype)).view(dtype).reshape(shape)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    kinds = (bool, int) if dtype.kind == "b" else (int,)
    for value in values:
        if type(value) not in kinds or not low <= value <= high:
            raise _not_a_value(value, dtype)
    return np.array(values, dtype).reshape(shape)


def _decode_floats(values: list[Any], dtype: DType) -> HostArray:
    wide = np.empty(len(values))
    nan_bits = {}
    for i, value in enumerate(values):
        if type(value) is float or (type(value) is int and value.bit_length() < 1024):
            wide[i] = value
        elif isinstance(value, str) and value in _WORDS:
            wide[i] = _WORDS[value]
        elif isinstance(value, str) and (match := _NAN_BITS.fullmatch(value)):
            if len(match[1]) != 2 * dtype.itemsize:
                raise _not_a_value(value, dtype)
            wide[i], nan_bits[i] = math.nan, int(match[1], 16)
        else:
            raise _not_a_value(value, dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        array = wide.astype(dtype)
        _bits(array)[list(nan_bits)] = np.array(list(nan_bits.values()), _bits(array).dtype)
        changed = np.isfinite(array.astype(np.float64)) != np.isfinite(wide)
    if changed.any():
        raise _not_a_value(values[int(changed.argmax())], dtype)
    return array


def _real(dtype: DType) -> DType:
    return np.dtype(np.float32) if dtype.kind == "c" else dtype


def _bits(array: HostArray) -> HostArray:
    return array.view(f"u{array.itemsize}")


def _not_a_value(value: Any, dtype: DType) -> InputError:
    return InputError(f"{reprlib.repr(value)} is not a value of {dtype}")
