"""The dense collectives of one group. `xs[r]` is rank r's input; None means no result."""

from collections.abc import Sequence

import numpy as np

from shardcheck.reference.reductions import fold
from shardcheck.schema.dtypes import HostArray
from shardcheck.schema.errors import InputError
from shardcheck.schema.validate import axis_index, integer, integers

Arrays = Sequence[HostArray]


def all_reduce(xs: Arrays, reduce: str) -> list[HostArray]:
    return [fold(_alike(xs), reduce)] * len(xs)


def reduce(xs: Arrays, reduce: str, root: int) -> list[HostArray | None]:
    return _only_on(root, all_reduce(xs, reduce))


def scan(xs: Arrays, reduce: str) -> list[HostArray]:
    return [fold(_alike(xs[: rank + 1]), reduce) for rank in range(len(xs))]


def broadcast(xs: Arrays, root: int) -> list[HostArray]:
    return [_alike(xs)[_rank(root, xs)]] * len(xs)


def all_gather(xs: Arrays, axis: int) -> list[HostArray]:
    return [_join([np.atleast_1d(x) for x in _alike(xs)], axis)] * len(xs)


def all_gather_v(xs: Arrays, counts: Sequence[int], axis: int) -> list[HostArray]:
    if _counts(counts, xs) != [_length(x, axis) for x in xs]:
        raise InputError(f"counts {counts} are not the inputs' lengths along axis {axis}")
    return [_join(xs, axis)] * len(xs)


def gather(xs: Arrays, root: int, axis: int) -> list[HostArray | None]:
    return _only_on(root, all_gather(xs, axis))


def gather_v(xs: Arrays, counts: Sequence[int], root: int, axis: int) -> list[HostArray | None]:
    return _only_on(root, all_gather_v(xs, counts, axis))


def scatter(xs: Arrays, root: int, axis: int) -> list[HostArray]:
    return scatter_v(xs, even_counts(xs[_rank(root, xs)], len(xs), axis), root, axis)


def scatter_v(xs: Arrays, counts: Sequence[int], root: int, axis: int) -> list[HostArray]:
    return cut(_one_dtype(xs)[_rank(root, xs)], _counts(counts, xs), axis)


def reduce_scatter(xs: Arrays, reduce: str, axis: int) -> list[HostArray]:
    return reduce_scatter_v(xs, even_counts(xs[0], len(xs), axis), reduce, axis)


def reduce_scatter_v(xs: Arrays, counts: Sequence[int], reduce: str, axis: int) -> list[HostArray]:
    return cut(fold(_alike(xs), reduce), _counts(counts, xs), axis)


def all_to_all(xs: Arrays, axis: int) -> list[HostArray]:
    return all_to_all_v(xs, [even_counts(x, len(xs), axis) for x in _alike(xs)], axis)


def all_to_all_v(xs: Arrays, counts: Sequence[Sequence[int]], axis: int) -> list[HostArray]:
    """Rank i sends counts[i][j] slices to rank j."""
    if not isinstance(counts, list | tuple) or len(counts) != len(xs):
        raise InputError(f"counts must have one row for each of {len(xs)} ranks")
    sent = [cut(x, _counts(row, xs), axis) for x, row in zip(xs, counts, strict=True)]
    return [_join(received, axis) for received in zip(*sent, strict=True)]


def send_recv(xs: Arrays, destinations: Sequence[int]) -> list[HostArray]:
    """Rank r sends to destinations[r]."""
    if sorted(integers(destinations, "destinations")) != list(range(len(_alike(xs)))):
        raise InputError(f"destinations {destinations} must name each rank once")
    return [xs[destinations.index(rank)] for rank in range(len(xs))]


def barrier(ranks: Sequence[None]) -> list[HostArray]:
    """For each rank, how many others leave before it has entered."""
    return [np.array(0, np.int64)] * len(ranks)


def even_counts(x: HostArray, parts: int, axis: int) -> list[int]:
    if _length(x, axis) % parts:
        raise InputError(f"length {_length(x, axis)} is not divisible by {parts} ranks")
    return [_length(x, axis) // parts] * parts


def cut(x: HostArray, counts: Sequence[int], axis: int) -> list[HostArray]:
    if sum(counts) != _length(x, axis):
        raise InputError(f"counts {list(counts)} do not add up to length {_length(x, axis)}")
    return np.split(x, np.cumsum(counts)[:-1], axis)


def _join(xs: Arrays, axis: int) -> HostArray:
    other_sides = {tuple(np.delete(x.shape, axis_index(axis, x.ndim))) for x in _one_dtype(xs)}
    if len(other_sides) > 1:
        raise InputError(f"ranks disagree on shape apart from axis {axis}")
    return np.concatenate(xs, axis)


def _only_on(root: int, results: Arrays) -> list[HostArray | None]:
    return [x if rank == _rank(root, results) else None for rank, x in enumerate(results)]


def _length(x: HostArray, axis: int) -> int:
    return int(x.shape[axis_index(axis, x.ndim)])


def _rank(root: int, xs: Arrays) -> int:
    return integer(root, "root", 0, len(xs) - 1)


def _counts(counts: Sequence[int], xs: Arrays) -> list[int]:
    if len(integers(counts, "counts")) != len(xs):
        raise InputError(f"counts must have one entry for each of {len(xs)} ranks")
    return list(counts)


def _one_dtype(xs: Arrays) -> Arrays:
    if len({x.dtype for x in xs}) > 1:
        raise InputError("ranks disagree on dtype")
    return xs


def _alike(xs: Arrays) -> Arrays:
    if len({x.shape for x in _one_dtype(xs)}) > 1:
        raise InputError("ranks disagree on shape")
    return xs
