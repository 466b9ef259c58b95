"""How a length is cut into one part for each rank."""

from collections.abc import Sequence
from itertools import accumulate

from shardcheck.gpu.devices import Array
from shardcheck.schema.errors import InputError
from shardcheck.schema.validate import integers


def even_counts(length: int, parts: int) -> list[int]:
    if length % parts:
        raise InputError(f"length {length} is not divisible by {parts} ranks; use the _v form")
    return [length // parts] * parts


def split_counts(counts: Sequence[int] | str, length: int, parts: int) -> list[int]:
    """The parts' lengths, given as a list or as the convention "chunk" or "balanced"."""
    if not isinstance(counts, str):
        listed = list(integers(counts, "counts"))
        if len(listed) != parts:
            raise InputError(f"counts must have one entry for each of {parts} ranks")
        if sum(listed) != length:
            raise InputError(f"counts {listed} do not add up to length {length}")
        return listed
    if counts == "chunk":
        chunk = -(-length // parts)
        return [max(0, min(chunk, length - i * chunk)) for i in range(parts)]
    if counts == "balanced":
        return [length // parts + (i < length % parts) for i in range(parts)]
    raise InputError(f"counts must be a list, 'chunk' or 'balanced', not {counts!r}")


def slices(array: Array, counts: Sequence[int], axis: int) -> list[Array]:
    """Consecutive views of `array` along `axis`."""
    before = (slice(None),) * axis
    ends = accumulate(counts)
    return [array[(*before, slice(end - n, end))] for n, end in zip(counts, ends, strict=True)]


def with_length(shape: Sequence[int], axis: int, length: int) -> tuple[int, ...]:
    return (*shape[:axis], length, *shape[axis + 1 :])
