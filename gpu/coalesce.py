"""Local work on COO tensors: coalescing, and cutting the result by index range."""

import math
from collections.abc import Sequence

import numpy as np

from shardcheck.gpu.devices import Array, Device
from shardcheck.gpu.devices.sources import COALESCE, SUMMED_AS, Kernel, Out
from shardcheck.schema.dtypes import dtype_name
from shardcheck.schema.sparse import SparseTensor


def concatenate(device: Device, tensors: Sequence[SparseTensor]) -> SparseTensor:
    """All entries in one tensor with C-contiguous arrays, in the order given."""
    xp, (indices, values) = device.xp, (tensors[0].indices, tensors[0].values)
    if len(tensors) > 1:
        indices = xp.concatenate([tensor.indices for tensor in tensors], axis=1)
        values = xp.concatenate([tensor.values for tensor in tensors], axis=0)
    return SparseTensor(
        tensors[0].shape, xp.ascontiguousarray(indices), xp.ascontiguousarray(values)
    )


def coalesce(device: Device, tensors: Sequence[SparseTensor]) -> SparseTensor:
    """The sum of `tensors` in new arrays, its indices sorted and distinct. Zeros stay."""
    runs = Runs(device, concatenate(device, tensors))
    like = tensors[0]
    sums = device.xp.empty((runs.count, *like.dense_shape), dtype=like.dtype)
    runs.sum_into(sums)
    return SparseTensor(like.shape, runs.indices, sums)


class Runs:
    """The entries of a tensor with C-contiguous arrays, grouped by index."""

    def __init__(self, device: Device, tensor: SparseTensor) -> None:
        xp, dims, nnz = device.xp, np.int64(tensor.sparse_dims), np.int64(tensor.nnz)
        self._device, self._tensor = device, tensor
        self._order = order = _stable_order(device, tensor)
        starts_run = xp.empty(tensor.nnz, dtype=np.bool_)
        mark = Kernel(COALESCE, "mark_run_starts")
        device.launch_over(mark, tensor.nnz, tensor.indices, order, dims, nnz, Out(starts_run))
        self._starts = xp.flatnonzero(starts_run)
        self.count: int = self._starts.size
        self.indices = xp.take(tensor.indices, xp.take(order, self._starts), axis=1)

    def sum_into(self, sums: Array) -> None:
        tensor, span = self._tensor, self._device.columns_per_thread
        width = math.prod(tensor.dense_shape) * (2 if tensor.dtype.kind == "c" else 1)
        add = Kernel(COALESCE, f"sum_runs<{SUMMED_AS[dtype_name(tensor.dtype)]}>")
        sizes = map(np.int64, (self.count, tensor.nnz, width, span))
        arrays = tensor.values, self._order, self._starts
        self._device.launch_over(add, self.count * -(-width // span), *arrays, *sizes, Out(sums))


def _stable_order(device: Device, tensor: SparseTensor) -> Array:
    xp, positions = device.xp, device.xp.arange(tensor.nnz, dtype=np.int64)
    if not tensor.nnz or not tensor.sparse_dims:
        return positions
    bits = tensor.nnz.bit_length()
    if math.prod(tensor.sparse_shape) << bits >= 2**63:
        # lexsort is stable, and takes its last key as the first.
        return xp.lexsort(tensor.indices[::-1])
    # Where an index and a position fit one word, a plain sort is stable, and several times faster.
    keys = tensor.indices[0]
    for axis in range(1, tensor.sparse_dims):
        keys = keys * tensor.sparse_shape[axis] + tensor.indices[axis]
    return xp.bitwise_and(xp.sort(keys * (1 << bits) + positions), (1 << bits) - 1)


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
