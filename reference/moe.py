"""A tensor as its sub-meshes see it. `placement` is that of the mesh axis that is cut."""

from collections.abc import Sequence

import numpy as np

from shardcheck.reference.layouts import part_lengths
from shardcheck.reference.reductions import reduce_axes
from shardcheck.schema.dtypes import HostArray
from shardcheck.schema.errors import InputError
from shardcheck.schema.placements import Partial, Placement, Shard


def cut(x: HostArray, placement: Placement, parts: int, split: str) -> list[HostArray]:
    if not isinstance(placement, Shard):
        return [x] * parts
    ends = np.cumsum(part_lengths(x.shape[placement.axis], parts, split))
    return np.split(x, ends[:-1], placement.axis)


def join(xs: Sequence[HostArray], placement: Placement) -> HostArray:
    if isinstance(placement, Shard):
        return np.concatenate(xs, placement.axis)
    if isinstance(placement, Partial):
        return reduce_axes(np.stack(xs), placement.reduce, (0,))
    if not all(np.array_equal(x, xs[0], equal_nan=True) for x in xs):
        raise InputError("tensors that are joined as Replicate must be equal")
    return xs[0]
