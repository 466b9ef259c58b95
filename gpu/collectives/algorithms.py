"""The ways to reduce a flat array, once the ranks have agreed on the call."""

from shardcheck.gpu.arithmetic import conclude
from shardcheck.gpu.call import Call, Steps
from shardcheck.gpu.devices import Array
from shardcheck.gpu.splits import slices, split_counts


def all_reduce_in_place(
    call: Call, flat: Array, reduce: str, algorithm: str, ranks_per_node: int
) -> Steps[None]:
    if algorithm == "ring":
        chunks = slices(flat, split_counts("balanced", flat.size, call.size), 0)
        yield from ring_reduce(call, chunks, reduce)
        conclude(call.device, reduce, chunks[call.rank], call.size)
        yield from _ring_gather(call, chunks)
    elif algorithm == "hierarchical":
        yield from _hierarchical(call, flat, reduce, min(ranks_per_node, call.size))
    else:
        yield from _recursive_doubling(call, flat, reduce)
        conclude(call.device, reduce, flat, call.size)


def ring_reduce(call: Call, chunks: list[Array], reduce: str) -> Steps[None]:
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
        yield from ring_reduce(node, chunks, reduce)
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
