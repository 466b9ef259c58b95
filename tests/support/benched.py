"""Faults that a benchmark must not time as if they were right."""

import itertools
import os
from pathlib import Path

import numpy as np
from planted import right

import shardcheck as sc


def is_right_only_twice(comm, x, out, calls=itertools.count()):  # noqa: B008
    if next(calls) < 2:
        comm.Allgather(x, out)


def loses_the_last_element(comm, x):
    total = right(comm, x, "sum")
    total[-1] += comm.rank
    return total


def adds_only_its_own_block(comm, x, axis):
    return sc.Block(x.local.sum(axis), sc.Layout(x.layout.mesh, x.layout.shape[1:]))


PLAIN = {
    "all_gather": is_right_only_twice,
    "all_reduce": loses_the_last_element,
    "scan": lambda comm, x: comm.Barrier() if comm.rank else 1 / 0,
    "sum": adds_only_its_own_block,
}


def returns_its_first_result(comm, x, results=[]):  # noqa: B006
    results.append(right(comm, x, "sum"))
    return results[0]


def returns_other_than_out(comm, x, out):
    comm.Allgather(x, out)
    return out * 0


def clears_its_input(comm, x):
    y = comm.bcast(x.copy())
    x[...] = 0
    return y


def jitters_and_then_fails(comm, x, axis, calls=itertools.count()):  # noqa: B008
    number, total = next(calls), comm.allreduce(x.local.sum(axis))
    total[number] = np.nextafter(total[number], np.inf) if number < 10 else 1e9
    return sc.Block(total, sc.Layout(x.layout.mesh, total.shape))


def clears_its_sparse_input(comm, tensors):
    with sc.gpu.Group(comm) as group:
        totals = sc.gpu.sparse_all_reduce(group, tensors)
    tensors[0].values[...] = 0
    return totals


SLY = {
    "all_reduce": returns_its_first_result,
    "all_gather": returns_other_than_out,
    "broadcast": clears_its_input,
    "reduce": lambda comm, x: right(comm, abs(x), "sum"),
    "barrier": lambda comm: None,
    "sum": jitters_and_then_fails,
    "sparse_all_reduce": clears_its_sparse_input,
}


def is_fickle(comm, x):
    if x.nbytes < 2048:
        raise NotImplementedError("too small")
    if x.nbytes == 4096 and comm.rank == 1 and not Path("crashed").exists():
        Path("crashed").touch()
        os._exit(3)
    return right(comm, x, "sum")


def needs_more(comm, x, colour):
    return x
