"""Runs a body on every rank, with a Group, and counts what it sends."""

from collections import Counter

import shardcheck as sc
from shardcheck.gpu.group import RESHARD_DATA_TAG


class Counting:
    """A communicator that counts the bytes that it is asked to send, by receiver."""

    def __init__(self, comm):
        self._comm, self.data, self.other = comm, Counter(), Counter()
        self.messages = 0

    def Dup(self):
        self._comm = self._comm.Dup()
        return self

    def Isend(self, buffer, dest, tag):
        self.messages += 1
        (self.data if tag == RESHARD_DATA_TAG else self.other)[dest] += memoryview(buffer).nbytes
        return self._comm.Isend(buffer, dest, tag)

    def __getattr__(self, name):
        return getattr(self._comm, name)


def results(body, ranks, world="sim"):
    def rank(comm):
        with sc.gpu.Group(comm) as group:
            return body(group)

    return sc.run_ranks(rank, ranks, world=world)


def traffic(body, ranks, world="sim"):
    """By rank: the body's result, the data bytes by receiver, and all other bytes."""

    def rank(comm):
        counting = Counting(comm)
        with sc.gpu.Group(counting) as group:
            return body(group), dict(counting.data), counting.other.total()

    return sc.run_ranks(rank, ranks, world=world)


def refusals(body, ranks, world="sim"):
    """The text of the ValueError on each rank. The group must still work afterwards."""

    def attempt(group):
        try:
            body(group)
        except ValueError as error:
            sc.gpu.barrier(group)
            return str(error)
        raise AssertionError("the call was accepted")

    return results(attempt, ranks, world)


def on_ring(body, ranks, world="sim"):
    """`body(comm)`, once ring 0 is made of all ranks."""

    def rank(comm):
        sc.training.create_ring(comm)
        result = body(comm)
        sc.training.close_rings()
        return result

    return sc.run_ranks(rank, ranks, world=world)
