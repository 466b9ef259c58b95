"""Collectives that combine the ranks' values."""

from collections.abc import Sequence

from shardcheck.gpu.arithmetic import conclude
from shardcheck.gpu.call import Call, Steps
from shardcheck.gpu.collectives.buffers import deliver, fresh_copy, working_copy
from shardcheck.gpu.collectives.trees import binomial_tree
from shardcheck.gpu.devices import Array
from shardcheck.gpu.splits import even_counts, slices, split_counts, with_length
from shardcheck.gpu.work import Collective
from shardcheck.schema.dtypes import require_reduction
from shardcheck.schema.errors import InputError
from shardcheck.schema.validate import axis_index, integer

ALGORITHMS = ("auto", "ring", "recursive_doubling", "hierarchical")
# A ring sends the fewest bytes, recursive doubling the fewest messages.
RING_FROM_BYTES = 2**16


@Collective
def all_reduce(
    call: Call,
    x: Array,
    reduce: str = "sum",
    *,
    out: Array = None,
    algorithm: str = "auto",
    ranks_per_node: int = 8,
) -> Steps[Array]:
    """The reduction of every rank's x, with the same bits on every rank."""
    with call.checking():
        _check_operand(call, x, reduce)
        call.check_out(out, x.shape, x.dtype)
        if algorithm not in ALGORITHMS:
            raise InputError(f"unknown algorithm {algorithm!r}; choose from {ALGORITHMS}")
        call.same(algorithm=algorithm, ranks_per_node=integer(ranks_per_node, "ranks_per_node", 1))
    yield from call.agree()
    result = working_copy(call, x, out)
    flat = result.reshape(-1)
    if algorithm == "ring" or (algorithm == "auto" and flat.nbytes >= RING_FROM_BYTES):
        chunks = slices(flat, split_counts("balanced", flat.size, call.size), 0)
        yield from _ring_reduce(call, chunks, reduce)
        conclude(call.device, reduce, chunks[call.rank], call.size)
        yield from _ring_gather(call, chunks)
    elif algorithm == "hierarchical":
        yield from _hierarchical(call, flat, reduce, min(int(ranks_per_node), call.size))
    else:
        yield from _recursive_doubling(call, flat, reduce)
        conclude(call.device, reduce, flat, call.size)
    return deliver(result, out)


@Collective
def reduce(
    call: Call, x: Array, reduce: str = "sum", root: int = 0, *, out: Array = None
) -> Steps[Array]:
    """The reduction on `root`, and None elsewhere, where x and out stay as they are."""
    with call.checking():
        _check_operand(call, x, reduce)
        call.same(root=integer(root, "root", 0, call.size - 1))
        out = out if call.rank == root else None
        call.check_out(out, x.shape, x.dtype)
    yield from call.agree()
    result = working_copy(call, x, out)
    flat = result.reshape(-1)
    parent, children = binomial_tree(call.rank, call.size, root)
    theirs = call.device.xp.empty_like(flat)
    for child in children:
        yield from call.exchange(receives=[(child, theirs)])
        call.combine(reduce, flat, theirs, flat)
    if parent is not None:
        yield from call.exchange(sends=[(parent, flat)])
        return None
    conclude(call.device, reduce, flat, call.size)
    return deliver(result, out)


@Collective
def scan(call: Call, x: Array, reduce: str = "sum", *, out: Array = None) -> Steps[Array]:
    """On rank r, the reduction over ranks 0 to r."""
    with call.checking():
        _check_operand(call, x, reduce)
        call.check_out(out, x.shape, x.dtype)
    yield from call.agree()
    result = working_copy(call, x, out)
    flat = result.reshape(-1)
    earlier, distance = call.device.xp.empty_like(flat), 1
    while distance < call.size:
        above, below = call.rank + distance, call.rank - distance
        yield from call.exchange(
            [(above, flat)] if above < call.size else [], [(below, earlier)] if below >= 0 else []
        )
        if below >= 0:
            call.combine(reduce, earlier, flat, flat)
        distance *= 2
    conclude(call.device, reduce, flat, call.rank + 1)
    return deliver(result, out)


@Collective
def reduce_scatter(
    call: Call, x: Array, reduce: str = "sum", axis: int = 0, *, out: Array = None
) -> Steps[Array]:
    """On rank r, the r-th of equal parts of the reduction along `axis`."""
    return (yield from _reduce_scatter(call, x, None, reduce, axis, out))


@Collective
def reduce_scatter_v(
    call: Call,
    x: Array,
    counts: Sequence[int] | str = "chunk",
    reduce: str = "sum",
    axis: int = 0,
    *,
    out: Array = None,
) -> Steps[Array]:
    """As reduce_scatter, the parts' lengths being `counts`: a list, "chunk" or "balanced"."""
    return (yield from _reduce_scatter(call, x, counts, reduce, axis, out))


def _reduce_scatter(
    call: Call, x: Array, counts: Sequence[int] | str | None, reduce: str, axis: int, out: Array
) -> Steps[Array]:
    with call.checking():
        _check_operand(call, x, reduce)
        axis = axis_index(axis, x.ndim)
        length = x.shape[axis]
        counts = even_counts(length, call.size) if counts is None else counts
        lengths = split_counts(counts, length, call.size)
        call.same(axis=axis, counts=lengths)
        call.check_out(out, with_length(x.shape, axis, lengths[call.rank]), x.dtype)
    yield from call.agree()
    parts = [fresh_copy(call, part) for part in slices(x, lengths, axis)]
    yield from _ring_reduce(call, [part.reshape(-1) for part in parts], reduce)
    conclude(call.device, reduce, parts[call.rank].reshape(-1), call.size)
    return deliver(parts[call.rank], out)


def _check_operand(call: Call, x: Array, reduce: str) -> None:
    call.adopt(x)
    require_reduction(reduce, x.dtype)
    call.same(shape=x.shape, dtype=x.dtype, reduce=reduce)


def _ring_reduce(call: Call, chunks: list[Array], reduce: str) -> Steps[None]:
    """Leaves the reduction of chunk r on rank r."""
    rank, size = call.rank, call.size
    scratch = call.device.xp.empty(max(chunk.size for chunk in chunks), dtype=chunks[0].dtype)
    for step in range(1, size):
        mine = chunks[(rank - step - 1) % size]
        theirs = scratch[: mine.size]
        yield from call.exchange(
            [((rank + 1) % size, chunks[(rank - step) % size])], [((rank - 1) % size, theirs)]
        )
        call.combine(reduce, theirs, mine, mine)


def _ring_gather(call: Call, chunks: list[Array]) -> Steps[None]:
    rank, size = call.rank, call.size
    for step in range(size - 1):
        yield from call.exchange(
            [((rank + 1) % size, chunks[(rank - step) % size])],
            [((rank - 1) % size, chunks[(rank - step - 1) % size])],
        )


def _recursive_doubling(call: Call, flat: Array, reduce: str) -> Steps[None]:
    rank, paired = call.rank, 1 << (call.size.bit_length() - 1)

    def double() -> Steps[None]:
        theirs = call.device.xp.empty_like(flat)
        for partner in (rank ^ (1 << bit) for bit in range(paired.bit_length() - 1)):
            yield from call.exchange([(partner, flat)], [(partner, theirs)])
            # max(0.0, -0.0) depends on the order, so both partners use the same one.
            left, right = (flat, theirs) if rank < partner else (theirs, flat)
            call.combine(reduce, left, right, flat)

    return _with_guests(call, flat, reduce, paired, double())


def _hierarchical(call: Call, flat: Array, reduce: str, per_node: int) -> Steps[None]:
    """A ring inside each node, so that a rank takes only its share of the data between nodes."""
    place, hosts = call.rank % per_node, call.size - call.size % per_node

    def phases() -> Steps[None]:
        node = call.among(range(call.rank - place, call.rank - place + per_node))
        chunks = slices(flat, split_counts("balanced", flat.size, per_node), 0)
        yield from _ring_reduce(node, chunks, reduce)
        across = call.among(range(place, hosts, per_node))
        yield from _recursive_doubling(across, chunks[place], reduce)
        conclude(call.device, reduce, chunks[place], call.size)
        yield from _ring_gather(node, chunks)

    return _with_guests(call, flat, reduce, hosts, phases())


def _with_guests(
    call: Call, flat: Array, reduce: str, hosts: int, among_hosts: Steps[None]
) -> Steps[None]:
    """A rank beyond the first `hosts` hands its values in, and is told the result."""
    if call.rank >= hosts:
        yield from call.exchange(sends=[(call.rank - hosts, flat)])
        yield from call.exchange(receives=[(call.rank - hosts, flat)])
        return
    if (guest := call.rank + hosts) < call.size:
        theirs = call.device.xp.empty_like(flat)
        yield from call.exchange(receives=[(guest, theirs)])
        call.combine(reduce, flat, theirs, flat)
    yield from among_hosts
    if guest < call.size:
        yield from call.exchange(sends=[(guest, flat)])
