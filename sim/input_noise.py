"""The bound for an op that has no derived one: how far noise on its inputs moves its results.

Rounding in a stable algorithm acts like a small change to the inputs. So the reference runs again
with such changes, and each element may be off by a few times as much as it is in those runs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardcheck.reference.reductions import widen
from shardcheck.schema.dtypes import DType, HostArray, is_inexact
from shardcheck.sim.bounds import EXACT, Bound, Rounding, real_parts
from shardcheck.sim.noise import NOISY_RUNS, SPREAD, Noise

Arrays = Sequence[HostArray]
# For each list of inputs: its outputs, or None if the op refuses them.
Evaluate = Callable[[Sequence[Arrays]], Sequence[Arrays | None]]

# What a first, cheap comparison asks for.
EQUAL_VALUES = Bound("equality of values", np.zeros(()))


@dataclass(frozen=True)
class Operand:
    value: HostArray
    # The subject's, which may be narrower than the value's.
    dtype: DType
    # What its rounding is relative to: its own size, or the summed sizes of a Partial's terms.
    size: HostArray
    is_partial: bool = False


@np.errstate(all="ignore")
def noise_bounds(
    operands: Sequence[Operand],
    outputs: Sequence[tuple[HostArray, DType]],
    evaluate: Evaluate,
    ranks: int,
    accumulate: str | None,
    spread: float = SPREAD,
) -> list[Bound]:
    terms = _terms([x.value for x in operands], [y for y, _ in outputs]) + ranks
    noise = Noise(range(NOISY_RUNS))
    shaken = [_shaken(x, _amplitude(x.dtype, terms, accumulate), noise) for x in operands]
    is_noisy = any(is_inexact(x.dtype) for x in operands)
    runs = evaluate([[x[i, ...] for x in shaken] for i in range(NOISY_RUNS)]) if is_noisy else []
    shapes = [y.shape for y, _ in outputs]
    usable = [run for run in runs if run is not None and [y.shape for y in run] == shapes]
    source = f"{spread:g} x the RMS change in {NOISY_RUNS} runs with noise on the inputs"
    bounds = []
    for i, (y, dtype) in enumerate(outputs):
        others = np.array([widen(run[i]) for run in usable]).reshape(len(usable), *y.shape)
        if not is_inexact(dtype):
            is_open = (others != y).any(axis=0)
            exact = "equality, but for what noise on the inputs changes"
            bounds.append(Bound(exact, np.where(is_open, np.inf, 0)) if is_open.any() else EXACT)
            continue
        wide, others = real_parts(widen(y)), real_parts(others.astype(widen(y).dtype))
        size = np.nan_to_num(np.abs(widen(y)), nan=0, posinf=0)
        if len(usable) < NOISY_RUNS // 2:
            # Too few runs to show where terms cancel, so the largest value sets the scale.
            size = np.full_like(size, max(map(_largest, (size, *(x.size for x in operands)))))
        size = size[..., None] if y.dtype.kind == "c" else size
        same = (others == wide) | np.isnan(others) & np.isnan(wide)
        change = np.sqrt(np.square(np.where(same, 0, others - wide)).sum(0) / max(1, len(usable)))
        rounding = Rounding.of(dtype, None)
        floor = _amplitude(dtype, terms, accumulate) * size + terms * rounding.underflow
        limit = np.nan_to_num(spread * (change + floor), nan=np.inf, posinf=np.inf)
        # The terms of a Partial may each overflow, or be divided by 0, in their own way.
        may_differ = ~np.isfinite(wide) & any(x.is_partial for x in operands)
        overflows = np.isfinite(wide) & (np.abs(wide) + limit > rounding.largest)
        bounds.append(Bound(source, limit, np.isinf(limit) | may_differ | overflows))
    return bounds


def _terms(inputs: Arrays, outputs: Arrays) -> int:
    """A guess at the most values that meet in one result."""
    longest = max((side for x in inputs for side in x.shape), default=1)
    fewest = max(1, min((y.size for y in outputs), default=1))
    return max(longest, max((x.size for x in inputs), default=1) // fewest)


def _amplitude(dtype: DType, terms: int, accumulate: str | None) -> float:
    """Errors add up as the root of their number; or, where terms are alike, to n/2 u at most."""
    if not is_inexact(dtype):
        return 0
    rounding = Rounding.of(dtype, accumulate)
    return float(rounding.u_out + rounding.u * max(math.sqrt(terms), terms / (2 * SPREAD)))


def _shaken(x: Operand, amplitude: float, noise: Noise) -> Any:
    runs = np.broadcast_to(x.value, (noise.runs, *x.value.shape))
    if not amplitude or not x.value.size:
        return runs
    size = np.nan_to_num(x.size, nan=0, posinf=0)
    if x.dtype.kind != "c":
        return noise.shaken(widen(runs), size, amplitude, 0).astype(x.value.dtype)
    parts = noise.shaken(real_parts(widen(runs)), size[..., None], amplitude, 0)
    return np.ascontiguousarray(parts).view(np.complex128)[..., 0].astype(x.value.dtype)


def _largest(values: HostArray) -> float:
    return float(np.nan_to_num(values.astype(float), nan=0, posinf=0).max(initial=0))
