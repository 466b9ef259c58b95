"""Local work on COO tensors: coalescing, and cutting the result by index range."""

import math
from collections.abc import Sequence

import numpy as np

from shardcheck.gpu.devices import Device
from shardcheck.gpu.devices.sources import COALESCE, SUMMED_AS, Kernel, Out
from shardcheck.schema.dtypes import dtype_name
from shardcheck.schema.sparse import SparseTensor


def concatenate(device: Device, tensors: Sequence[SparseTensor]) -> SparseTensor:
    """All entries in one tensor with C-contiguous arrays, in the order given."""
    xp = device.xp
    indices = xp.concatenate([tensor.indices for tensor in tensors], axis=1)
    values = xp.concatenate([tensor.values for tensor in tensors], axis=0)
    return SparseTensor(
        tensors[0].shape, xp.ascontiguousarray(indices), xp.ascontiguousarray(values)
    )


def coalesce(device: Device, tensors: Sequence[SparseTensor]) -> SparseTensor:
    """The sum of `tensors`, its indices sorted and distinct. Zeros stay."""
    xp, joined = device.xp, concatenate(device, tensors)
    dims, nnz = np.int64(joined.sparse_dims), np.int64(joined.nnz)
    if not nnz:
        return joined
    # lexsort is stable, and takes its last key as the first.
    order = xp.lexsort(joined.indices[::-1]) if dims else xp.arange(joined.nnz, dtype=np.int64)
    starts_run = xp.empty(joined.nnz, dtype=np.bool_)
    mark = Kernel(COALESCE, "mark_run_starts")
    device.launch_over(mark, joined.nnz, joined.indices, order, dims, nnz, Out(starts_run))
    starts = xp.flatnonzero(starts_run)

    sums = xp.empty((starts.size, *joined.dense_shape), dtype=joined.dtype)
    width = math.prod(joined.dense_shape) * (2 if joined.dtype.kind == "c" else 1)
    add = Kernel(COALESCE, f"sum_runs<{SUMMED_AS[dtype_name(joined.dtype)]}>")
    sizes = np.int64(starts.size), nnz, np.int64(width)
    device.launch_over(add, starts.size * width, joined.values, order, starts, *sizes, Out(sums))
    indices = xp.ascontiguousarray(joined.indices[:, order[starts]])
    return SparseTensor(joined.shape, indices, sums)


def split_by_range(device: Device, tensor: SparseTensor, parts: int) -> list[SparseTensor]:
    """Cuts a coalesced tensor at evenly spaced places of its row-major index space."""
    ends = [0] * (parts - 1)
    if tensor.nnz and parts > 1:
        # Python integers: the index space may hold more than 2^63 places.
        places = math.prod(tensor.sparse_shape)
        fences = [_unravel(places * k // parts, tensor.sparse_shape) for k in range(1, parts)]
        below = device.xp.empty(parts - 1, dtype=np.int64)
        device.launch_over(
            Kernel(COALESCE, "count_indices_below"),
            parts - 1,
            *(tensor.indices, np.int64(tensor.sparse_dims), np.int64(tensor.nnz)),
            *(device.from_host(np.array(fences, np.int64)), np.int64(parts - 1), Out(below)),
        )
        ends = device.to_host(below).tolist()
    return [
        SparseTensor(tensor.shape, tensor.indices[:, start:end], tensor.values[start:end])
        for start, end in zip([0, *ends], [*ends, tensor.nnz], strict=True)
    ]


def _unravel(place: int, shape: Sequence[int]) -> list[int]:
    index = []
    for side in reversed(shape):
        place, coordinate = divmod(place, side)
        index.append(coordinate)
    return index[::-1]
