"""The weights of some experts, checked against each other and against their input."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shardcheck.gpu.devices import Array
from shardcheck.gpu.devices.sources import HALF_TYPES
from shardcheck.gpu.moe.arguments import LONGEST_SIDE, require_format_sides, shape_of
from shardcheck.gpu.moe.wint2 import Wint2, require_scales
from shardcheck.schema.dtypes import DType
from shardcheck.schema.errors import InputError
from shardcheck.schema.expert_weights import MATRICES

PROJECTIONS = ("up_gate_proj", "down_proj")
# In the order of Wint2's fields, and of the kernels' parameters.
_PARTS = ("weight", "local_scale", "code_scale", "code_zp", "scale")
BIAS, COUNTS = "up_gate_proj_bias", "tokens_expert_prefix_sum"

_MOST_REMEMBERED = 4096
_passed: dict[object, tuple[int, int, int]] = {}


class ArraySpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType


@dataclass(frozen=True)
class Experts:
    # By the names of the ops' arguments.
    arrays: Mapping[str, Array]
    is_wint2: bool
    count: int
    hidden: int
    inner: int

    @classmethod
    def checked(cls, arrays: Mapping[str, Array], is_wint2: bool, x: Array, x_name: str) -> Experts:
        hidden, dtype = x.shape[-1], np.dtype(x.dtype).name
        known = [BIAS, *(name for p in PROJECTIONS for name in _names(p, is_wint2))]
        for name in (name for name in arrays.keys() - known if arrays[name] is not None):
            raise InputError(f"{name!r} is not one of the experts' arrays: {', '.join(known)}")
        up, down = MATRICES
        packing, stored = (4, ["uint8"]) if is_wint2 else (1, [dtype])
        per = "/4" * is_wint2
        count, depth, width = shape_of(arrays.get(up), up, stored, ("E", f"H{per}", "2I"))
        inner = packing * shape_of(arrays.get(down), down, stored, (count, f"I{per}", "H"))[1]
        if is_wint2:
            require_format_sides(up, packing * depth, width)
            require_format_sides(down, inner, arrays[down].shape[2])
        for name, side in (up, depth), (down, inner):
            if not 0 < side <= LONGEST_SIDE // 2:
                raise InputError(f"{name} has K = {side}, which must be from 1 to 2^23")
        if packing * depth != hidden:
            raise InputError(f"{up} has K = {packing * depth}, but {x_name} has H = {hidden}")
        if width != 2 * inner:
            raise InputError(f"{up} has N = {width}, which must be twice {down}'s K = {inner}")
        shape_of(arrays[down], down, stored, (count, inner // packing, hidden))
        for names in (_names(p, is_wint2) for p in PROJECTIONS if is_wint2):
            require_scales(Wint2(*map(arrays.get, names)), names, (dtype,))
        if arrays.get(BIAS) is not None:
            shape_of(arrays[BIAS], BIAS, [dtype], (count, width))
        return cls(arrays, is_wint2, count, hidden, inner)

    def matrices(self, projection: str) -> list[Array]:
        return [self.arrays[name] for name in _names(projection, self.is_wint2)]


def checked_call(
    x: Array, counts: Array, arrays: Mapping[str, Array], is_wint2: bool, low_latency: bool
) -> Experts:
    """All that can be checked from shapes and dtypes.

    That is half of the time that Python spends in a call, so what has passed is remembered.
    """
    try:
        named = [(name, a.shape, a.dtype) for name, a in arrays.items() if a is not None]
        key = x.shape, x.dtype, counts.shape, counts.dtype, is_wint2, repr(low_latency), *named
        sizes = _passed.get(key)
    except (AttributeError, TypeError):
        return _checked_anew(x, counts, arrays, is_wint2, low_latency)
    if sizes is None:
        found = _checked_anew(x, counts, arrays, is_wint2, low_latency)
        if len(_passed) >= _MOST_REMEMBERED:
            _passed.clear()
        sizes = _passed[key] = found.count, found.hidden, found.inner
    return Experts(arrays, is_wint2, *sizes)


def _checked_anew(
    x: Array, counts: Array, arrays: Mapping[str, Array], is_wint2: bool, low_latency: bool
) -> Experts:
    if not isinstance(low_latency, bool | np.bool_):
        raise InputError(f"used_in_ep_low_latency must be a bool, not {type(low_latency).__name__}")
    is_3d = low_latency or len(getattr(x, "shape", ())) == 3
    shape_of(x, "permute_input", HALF_TYPES, ("E", "C", "H") if is_3d else ("R", "H"))
    experts = Experts.checked(arrays, is_wint2, x, "permute_input")
    if low_latency:
        shape_of(x, "permute_input", HALF_TYPES, (experts.count, "C", "H"))
    shape_of(counts, COUNTS, ["int64"], (experts.count,))
    return experts


def require_counts(counts: list[int], shape: tuple[int, ...], low_latency: bool) -> None:
    most = shape[1] if low_latency else math.prod(shape[:-1])
    for e, count in enumerate(counts):
        if count < 0:
            raise InputError(f"{COUNTS}[{e}] is {count}, which is negative")
        if count > most:
            limit = f"capacity of {most}" if low_latency else f"{most} rows"
            raise InputError(f"{COUNTS}[{e}] is {count}, above permute_input's {limit}")
        if e and not low_latency and count < counts[e - 1]:
            raise InputError(
                f"{COUNTS} falls from {counts[e - 1]} to {count} at expert {e}; it holds running "
                "totals, and plain counts only with used_in_ep_low_latency"
            )


@functools.cache
def _names(projection: str, is_wint2: bool) -> tuple[str, ...]:
    return tuple(f"{projection}_{part}" for part in (_PARTS if is_wint2 else _PARTS[:1]))
