"""Sparse allreduce, with Python tuples for indices so that nothing can overflow."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from shardcheck.reference.reductions import fold, widen
from shardcheck.schema.dtypes import HostArray
from shardcheck.schema.errors import InputError
from shardcheck.schema.sparse import SparseTensor


def sparse_all_reduce(lists: Sequence[Sequence[Any]], reduce: str) -> list[list[SparseTensor]]:
    """Every rank gets the coalesced sum of all inputs, once for each input of its own."""
    for tensors in lists:
        _require_valid(tensors, reduce)
    everything = [tensor for tensors in lists for tensor in tensors]
    if len({(t.sparse_shape, t.dense_shape, t.dtype) for t in everything}) > 1:
        raise InputError("Sparse dimensions do not match between ranks, or dtypes do not")
    like, terms = everything[0], terms_by_index(everything)
    indices = np.array(list(terms), np.int64).reshape(len(terms), like.sparse_dims).T
    values = np.empty((len(terms), *like.dense_shape), widen(like.values).dtype)
    for row, addends in enumerate(terms.values()):
        values[row] = fold(addends, "sum")
    total = SparseTensor(like.shape, indices, values)
    return [[total] * len(tensors) for tensors in lists]


def terms_by_index(tensors: Sequence[SparseTensor]) -> dict[tuple[int, ...], list[HostArray]]:
    """The values given for each index, the indices in lexicographic order."""
    terms = defaultdict(list)
    for tensor in tensors:
        for entry, index in enumerate(tensor.indices.T.tolist()):
            if not all(0 <= i < n for i, n in zip(index, tensor.sparse_shape, strict=True)):
                raise InputError(f"index {index} is out of range for shape {list(tensor.shape)}")
            terms[tuple(index)].append(tensor.values[entry, ...])
    return {index: terms[index] for index in sorted(terms)}


def _require_valid(tensors: Sequence[Any], reduce: str) -> None:
    if not tensors:
        raise InputError("requires non-empty tensor list")
    if not all(isinstance(tensor, SparseTensor) for tensor in tensors):
        raise InputError("invalid tensor layout")
    if len({tensor.dtype for tensor in tensors}) > 1:
        raise InputError("invalid tensor type")
    if len({(tensor.sparse_shape, tensor.dense_shape) for tensor in tensors}) > 1:
        raise InputError("invalid tensor size")
    if reduce != "sum":
        raise InputError("unsupported reduction operation")
