"""The seven reductions. Floats are widened first, and the result is left unrounded."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from shardcheck.schema.dtypes import HostArray, is_inexact, require_reduction

# On booleans, NumPy's add is "or" and its multiply is "and". Its integers wrap.
_STEPS: dict[str, np.ufunc] = {
    "sum": np.add,
    "avg": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "any": np.logical_or,
    "all": np.logical_and,
}


def widen(x: HostArray) -> HostArray:
    if not is_inexact(x.dtype):
        return x
    if x.dtype.kind == "c":
        return x.astype(np.complex128)
    return x.astype(np.longdouble if x.dtype == np.float64 else np.float64)


@np.errstate(all="ignore")
def fold(xs: Sequence[HostArray], reduce: str) -> HostArray:
    require_reduction(reduce, xs[0].dtype)
    total = np.array(functools.reduce(_STEPS[reduce], map(widen, xs)))
    return _divided(total, len(xs)) if reduce == "avg" else total


@np.errstate(all="ignore")
def reduce_axes(
    x: HostArray, reduce: str, axes: Sequence[int], keep_dim: bool = False
) -> HostArray:
    """The reduction along `axes` of an array that is already widened."""
    step, count = _STEPS[reduce], math.prod(x.shape[axis] for axis in axes)
    # Starting from the identity would turn -0.0 into 0.0, and a complex infinity into NaN.
    start = None if count else step.identity
    total = np.array(step.reduce(x, tuple(axes), x.dtype, keepdims=keep_dim, initial=start))
    return _divided(total, count) if reduce == "avg" else total


def _divided(total: HostArray, count: int) -> HostArray:
    # Part by part: complex division would turn an infinite part's neighbour into NaN.
    total.real /= count
    if total.dtype.kind == "c":
        total.imag /= count
    return total
