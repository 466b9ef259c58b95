"""The labels of each op, from its inputs' shapes and its arguments."""

import cmath
import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from shardcheck.gpu.distributed.labels import Labels, Shape
from shardcheck.schema.dtypes import REDUCTIONS
from shardcheck.schema.errors import InputError
from shardcheck.schema.validate import axis_index, axis_set, integer, integers


def unary(x: Shape) -> Labels:
    return elementwise(x)


def binary(x: Shape, y: Shape) -> Labels:
    return elementwise(x, y)


def with_number(x: Shape, *, function: str, number: complex, first: bool) -> Labels:
    """Scaling commutes with adding up, so a gradient can be scaled before it is reduced."""
    scales = function == "multiply" or (function == "divide" and not first and number != 0)
    linear = scales and cmath.isfinite(number)
    return Labels([range(len(x))], [range(len(x))], keeps_partial=["sum", "avg"] * linear)


def elementwise(*shapes: Shape) -> Labels:
    shape = _broadcast(shapes)
    return Labels([_aligned(s) for s in shapes], [_aligned(shape)], shapes=[shape])


def broadcast_to(x: Shape, *, shape: Sequence[int]) -> Labels:
    if _broadcast([x, tuple(shape)]) != tuple(shape):
        raise InputError(f"shape {list(x)} does not broadcast to {list(shape)}")
    return Labels([_aligned(x)], [_aligned(shape)], shapes=[shape])


def swiglu(x: Shape, y: Shape | None = None) -> Labels:
    if y is not None:
        return elementwise(x, y)
    if not x or x[-1] % 2:
        raise InputError(f"swiglu of one input needs a last axis of even length, not {list(x)}")
    # Were the last axis split, each rank would pair the halves of its own block.
    axes = _all_but(x, len(x) - 1)
    return Labels([axes], [axes], shapes=[(*x[:-1], x[-1] // 2)])


def swiglu_halves_grad(x: Shape, dz: Shape) -> Labels:
    axes = _all_but(x, len(x) - 1)
    return Labels([axes, axes], [axes], shapes=[x])


def reduce_base(
    x: Shape, *, axis: Any = None, keep_dim: bool = False, reduce: str = "sum"
) -> Labels:
    if reduce not in REDUCTIONS:
        raise InputError(f"unknown reduction {reduce!r}; choose from {', '.join(REDUCTIONS)}")
    reduced = axis_set(axis, len(x))
    if reduce in ("max", "min"):
        _require_elements(reduce, x, reduced)
    left = [i for i in range(len(x)) if keep_dim or i not in reduced]
    return Labels(
        [range(len(x))],
        [[None if i in reduced else i for i in left]],
        shapes=[[1 if i in reduced else x[i] for i in left]],
        reduce=reduce,
        # The mean of the shards' means is the mean only if the shards are equal.
        must_divide={i: x[i] for i in reduced if reduce == "avg"},
    )


def share_of_mean(x: Shape, *, count: int, **args: Any) -> Labels:
    return reduce_base(x, **args)


def reduce_grad(
    dy: Shape, x: Shape, *, axis: Any = None, keep_dim: bool = False, reduce: str = "sum"
) -> Labels:
    """x is whole along the reduced axes, or each shard would claim its own extremum."""
    (axes,) = reduce_base(x, axis=axis, keep_dim=keep_dim, reduce=reduce).outputs
    whole = _all_but(x, *axis_set(axis, len(x)))
    return Labels([axes, whole], [whole], shapes=[x], sources=1)


def argmax(x: Shape, *, axis: int | None = None, keep_dim: bool = False) -> Labels:
    reduced = range(len(x)) if axis is None else [axis_index(axis, len(x))]
    _require_elements("argmax", x, reduced)
    like = reduce_base(x, axis=list(reduced), keep_dim=keep_dim)
    return Labels([_all_but(x, *reduced)], like.outputs, shapes=like.shapes)


def along_none(x: Shape, **_: Any) -> Labels:
    """For an op of one input that keeps every split, even that of an axis of length 1."""
    return Labels([range(len(x))], [range(len(x))])


def along_axis(x: Shape, *, axis: int = -1) -> Labels:
    """For an op whose every result depends on the whole of one axis."""
    axes = _all_but(x, axis_index(axis, len(x)))
    return Labels([axes], [axes], shapes=[x])


def matmul(x: Shape, y: Shape, *, trans_x: bool = False, trans_y: bool = False) -> Labels:
    if not x or not y:
        raise InputError("matmul takes no 0-D tensor")
    batch = _broadcast([x[:-2], y[:-2]])
    own_x = "k" if len(x) == 1 else "km" if trans_x else "mk"
    own_y = "k" if len(y) == 1 else "nk" if trans_y else "kn"
    lengths = dict(zip(own_x + own_y, (*x[-2:], *y[-2:]), strict=True))
    own = [label for label in "mn" if label in lengths]
    return Labels(
        [[*_aligned(x[:-2]), *own_x], [*_aligned(y[:-2]), *own_y]],
        [[*_aligned(batch), *own]],
        shapes=[[*batch, *(lengths[label] for label in own)]],
    )


def transpose(x: Shape, *, perm: Sequence[int] | None = None) -> Labels:
    order = range(len(x))[::-1] if perm is None else integers(perm, "perm", -len(x), len(x) - 1)
    axes = [axis % len(x) for axis in order]
    if sorted(axes) != list(range(len(x))):
        raise InputError(f"perm {list(order)} is no permutation of {len(x)} axes")
    return Labels([range(len(x))], [axes], keeps_partial=True)


def unbind(x: Shape, *, axis: int = 0) -> Labels:
    if integer(axis, "axis", -(2**63)) >= len(x):
        raise InputError(f"axis {axis} is out of range: it should be less than the rank {len(x)}")
    axis = axis_index(axis, len(x))
    left = [i for i in range(len(x)) if i != axis]
    return Labels([_all_but(x, axis)], [left] * x[axis], keeps_partial=True)


def concat(*shapes: Shape, axis: int = 0) -> Labels:
    first = shapes[0]
    axis = axis_index(axis, len(first))
    if any(len(shape) != len(first) for shape in shapes):
        raise InputError(f"shapes do not match: cannot concatenate {[list(s) for s in shapes]}")
    axes, length = _all_but(first, axis), sum(shape[axis] for shape in shapes)
    shape = (*first[:axis], length, *first[axis + 1 :])
    return Labels([axes] * len(shapes), [axes], shapes=[shape], keeps_partial=True)


def reshape(x: Shape, *, shape: Sequence[int]) -> Labels:
    """Runs of axes with equal products match up, and can share a split of their first axes."""
    new = _resolved(x, shape)
    old_labels: list[Hashable] = [None] * len(x)
    new_labels: list[Hashable] = [None] * len(new)
    must_divide: dict[Hashable, int] = {}
    starts = _run_starts(new)
    for before, axis in _run_starts(x).items():
        if before in starts:
            old_labels[axis] = new_labels[starts[before]] = axis
            if x[axis] != new[starts[before]]:
                must_divide[axis] = math.gcd(x[axis], new[starts[before]])
    return Labels(
        [old_labels], [new_labels], shapes=[new], keeps_partial=True, must_divide=must_divide
    )


def _run_starts(shape: Shape) -> dict[int, int]:
    """Each axis longer than 1, by the product of the sides before it."""
    if 0 in shape:
        return {}
    return {math.prod(shape[:axis]): axis for axis, side in enumerate(shape) if side > 1}


def _resolved(old: Shape, shape: Sequence[int]) -> Shape:
    sides, size = integers(shape, "shape", -1), math.prod(old)
    known = math.prod(side for side in sides if side != -1)
    if sides.count(-1) == 1 and known and size % known == 0:
        return tuple(size // known if side == -1 else side for side in sides)
    if -1 in sides or known != size:
        raise InputError(f"cannot reshape {list(old)} to {list(sides)}")
    return sides


def _all_but(shape: Shape, *whole: int) -> list[Hashable]:
    return [None if axis in whole else axis for axis in range(len(shape))]


def _aligned(shape: Sequence[int]) -> list[Hashable]:
    """Counts from the right. An axis of length 1 may be broadcast, so every rank needs it."""
    return [None if side == 1 else axis - len(shape) for axis, side in enumerate(shape)]


def _broadcast(shapes: Sequence[Shape]) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(str(list(shape)) for shape in shapes)
        raise InputError(f"shapes do not match: cannot broadcast {listed}") from None


def _require_elements(name: str, shape: Shape, axes: Sequence[int]) -> None:
    if any(shape[axis] == 0 for axis in axes):
        raise InputError(f"{name} of no elements: shape {list(shape)} is empty along its axis")
