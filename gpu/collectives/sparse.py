"""Sparse allreduce. Memory and traffic follow the entries, never the dense size."""

from collections.abc import Sequence

import numpy as np

from shardcheck.gpu.call import Call, Steps
from shardcheck.gpu.coalesce import coalesce, concatenate, split_by_range
from shardcheck.gpu.collectives.buffers import packed
from shardcheck.gpu.work import Collective
from shardcheck.schema.errors import InputError
from shardcheck.schema.sparse import SparseTensor

ALGORITHMS = ("all_gather", "index_range")


@Collective
def sparse_all_reduce(
    call: Call,
    tensors: Sequence[SparseTensor],
    reduce: str = "sum",
    *,
    algorithm: str = "all_gather",
) -> Steps[list[SparseTensor]]:
    """The coalesced sum of all ranks' tensors, once for each of this rank's.

    With "all_gather" each rank adds everything up. With "index_range" each adds up one range of
    the indices, and the ranges are then gathered.
    """
    with call.checking():
        _check_list(call, tensors, reduce)
        if algorithm not in ALGORITHMS:
            raise InputError(f"unknown algorithm {algorithm!r}; choose from {ALGORITHMS}")
        like = tensors[0]
        call.same(sparse_shape=like.sparse_shape, dense_shape=like.dense_shape, dtype=like.dtype)
        call.same(algorithm=algorithm)
        # Here, so that a rank that cannot build the kernels tells the others.
        local = coalesce(call.device, tensors)
    yield from call.agree()
    if algorithm == "all_gather":
        total = coalesce(call.device, (yield from _swap(call, [local] * call.size)))
    else:
        ranges = split_by_range(call.device, local, call.size)
        mine = coalesce(call.device, (yield from _swap(call, ranges)))
        total = concatenate(call.device, (yield from _swap(call, [mine] * call.size)))
    copies = (
        SparseTensor(total.shape, total.indices.copy(), total.values.copy()) for _ in tensors[1:]
    )
    return [total, *copies]


def _swap(call: Call, outgoing: list[SparseTensor]) -> Steps[list[SparseTensor]]:
    """Sends outgoing[r] to rank r, and returns what each rank sent here."""
    xp, like = call.device.xp, outgoing[call.rank]
    counts = yield from call.swap_counts([tensor.nnz for tensor in outgoing])
    incoming = [like] * call.size
    sends, receives = [], []
    for peer in call.peers:
        indices = xp.empty((like.sparse_dims, counts[peer]), dtype=np.int64)
        values = xp.empty((counts[peer], *like.dense_shape), dtype=like.dtype)
        incoming[peer] = SparseTensor(like.shape, indices, values)
        receives += [(peer, indices), (peer, values)]
        sends += [(peer, packed(call, outgoing[peer].indices)), (peer, outgoing[peer].values)]
    yield from call.exchange(sends, receives)
    return incoming


def _check_list(call: Call, tensors: Sequence[SparseTensor], reduce: str) -> None:
    """Gloo's five refusals, in its order and with its phrases; then the indices' range."""
    if not isinstance(tensors, list | tuple):
        raise InputError(f"requires non-empty tensor list, not a {type(tensors).__name__}")
    if not tensors:
        raise InputError("requires non-empty tensor list")
    for i, tensor in enumerate(tensors):
        if not isinstance(tensor, SparseTensor):
            raise InputError(f"invalid tensor layout at index {i}: it is not a SparseTensor")
    first = tensors[0]
    for i, tensor in enumerate(tensors):
        if tensor.dtype != first.dtype:
            raise InputError(f"invalid tensor type at index {i}: {tensor.dtype}, not {first.dtype}")
    for i, tensor in enumerate(tensors):
        if (tensor.shape, tensor.sparse_dims) != (first.shape, first.sparse_dims):
            raise InputError(
                f"invalid tensor size at index {i}: sparse {tensor.sparse_shape} by dense "
                f"{tensor.dense_shape}, not {first.sparse_shape} by {first.dense_shape}"
            )
    if reduce != "sum":
        raise InputError(f"unsupported reduction operation {reduce!r}: sparse tensors only sum")
    for i, tensor in enumerate(tensors):
        call.adopt(tensor.indices, f"the indices of tensor {i}")
        call.adopt(tensor.values, f"the values of tensor {i}")
        if tensor.indices.size:
            xp = call.device.xp
            low = call.device.to_host(xp.min(tensor.indices, axis=1))
            high = call.device.to_host(xp.max(tensor.indices, axis=1))
            if (low < 0).any() or (high >= np.array(tensor.sparse_shape, np.int64)).any():
                raise InputError(f"an index of tensor {i} is out of range for {tensor.shape}")
