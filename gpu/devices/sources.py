"""The CUDA sources, and the kernels that each one exports."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path

KERNEL_FOLDER = Path(__file__).parent.parent / "kernels"
NVRTC_OPTIONS = ("--std=c++17",)


@dataclass(frozen=True)
class Module:
    path: Path
    # C++ name expressions, template arguments included.
    names: tuple[str, ...]


@dataclass(frozen=True)
class Kernel:
    module: Module
    name: str


@functools.cache
def source_text(path: Path) -> str:
    """A source with its own headers pasted in: CuPy's cache would not see a header change."""
    return re.sub(
        r'^#include "([\w.]+)"$',
        lambda match: source_text(path.with_name(match[1])),
        path.read_text(encoding="utf-8"),
        flags=re.MULTILINE,
    )


# Complex values are summed as pairs of floats, and signed integers as unsigned ones, which wrap.
SUMMED_AS = {
    "bool": "bool",
    "uint8": "unsigned char",
    "int8": "unsigned char",
    "int16": "unsigned short",
    "int32": "unsigned int",
    "int64": "unsigned long long",
    "float16": "Half",
    "bfloat16": "BFloat16",
    "float32": "float",
    "complex64": "float",
    "float64": "double",
}
COALESCE = Module(
    KERNEL_FOLDER / "coalesce.cu",
    (
        "mark_run_starts",
        "count_indices_below",
        *(f"sum_runs<{element}>" for element in dict.fromkeys(SUMMED_AS.values())),
    ),
)
REAL_TYPES = {"float32": "float", "float64": "double"}
_DATA_NORM_STEPS = (
    "means_and_scales",
    "normalise",
    "input_gradient",
    "batch_statistics",
    "decayed_update",
)
DATA_NORM = Module(
    KERNEL_FOLDER / "data_norm.cu",
    tuple(f"{step}<{real}>" for step in _DATA_NORM_STEPS for real in REAL_TYPES.values()),
)
MODULES = (COALESCE, DATA_NORM)
