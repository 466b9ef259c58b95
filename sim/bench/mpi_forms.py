"""The MPI library's collectives with nothing around them: no copy, and in place where allowed."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from mpi4py import MPI

from shardcheck.sim.bench.entries import IN_PLACE, Entry, Form, Former, connected
from shardcheck.sim.subjects.mpi_calls import mpi_op


@contextmanager
def former(entry: Entry, comm: Any) -> Iterator[Former]:
    with connected(entry, comm) as own:
        yield partial(_form, entry.op, own)


def _form(op: str, comm: Any, operands: Sequence[Any], out: Any, args: Mapping[str, Any]) -> Form:
    if op == "barrier":
        return Form(comm.Barrier)
    (x,), counts, rank = operands, args.get("counts"), comm.rank
    total = mpi_op(x, "sum")
    if op == "send_recv":
        ends = args["destinations"]
        return Form(partial(comm.Sendrecv, x, ends[rank], 0, out, ends.index(rank)), out)
    if op == "all_to_all_v":
        sent, received = args["counts"][rank], [row[rank] for row in args["counts"]]
        return Form(partial(comm.Alltoallv, [x, sent], [out, received]), out)
    method, *arguments = {
        "all_reduce": (comm.Allreduce, MPI.IN_PLACE, x, total),
        "reduce": (comm.Reduce, *((x, None) if rank else (MPI.IN_PLACE, x)), total),
        "scan": (comm.Scan, MPI.IN_PLACE, x, total),
        "broadcast": (comm.Bcast, x),
        "reduce_scatter": (comm.Reduce_scatter_block, x, out, total),
        "reduce_scatter_v": (comm.Reduce_scatter, x, out, counts, total),
        "all_gather": (comm.Allgather, x, out),
        "all_gather_v": (comm.Allgatherv, x, [out, counts]),
        "gather": (comm.Gather, x, out),
        "gather_v": (comm.Gatherv, x, [out, counts]),
        "scatter": (comm.Scatter, x, out),
        "scatter_v": (comm.Scatterv, [x, counts], out),
        "all_to_all": (comm.Alltoall, x, out),
    }[op]
    return Form(partial(method, *arguments), x if op in IN_PLACE else out)
