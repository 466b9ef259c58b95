"""Stands in for CuPy's NCCL bindings, on host addresses and over MPI.

It shows that the subject passes the right addresses, counts and codes. It says nothing of NCCL.
"""

import ctypes
import uuid
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
from planted import fold

from shardcheck.reference.mesh import groups
from shardcheck.schema.dtypes import DTYPES
from shardcheck.sim.subjects import nccl

# The enums of nccl.h, in order.
KINDS = "int8 uint8 int32 uint32 int64 uint64 float16 float32 float64 bfloat16".split()  # noqa: SIM905
OPS = ["sum", "prod", "max", "min", "avg"]
STREAM = 7


def at(address, count, kind):
    dtype = DTYPES[KINDS[kind]]
    return np.frombuffer((ctypes.c_char * (count * dtype.itemsize)).from_address(address), dtype)


class Communicator:
    def __init__(self, comm, queued, ndev, commId, rank):
        assert (ndev, rank, len(set(comm.allgather(commId)))) == (comm.size, comm.rank, 1)
        self.comm, self.queued = comm, queued

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        at(recvbuf, count, datatype)[:] = fold(self.all(sendbuf, count, datatype, stream), OPS[op])

    def reduce(self, sendbuf, recvbuf, count, datatype, op, root, stream):
        total = fold(self.all(sendbuf, count, datatype, stream), OPS[op])
        if self.comm.rank == root:
            at(recvbuf, count, datatype)[:] = total

    def broadcast(self, sendbuff, recvbuff, count, datatype, root, stream):
        at(recvbuff, count, datatype)[:] = self.all(sendbuff, count, datatype, stream)[root]

    def allGather(self, sendbuf, recvbuf, count, datatype, stream):
        parts = self.all(sendbuf, count, datatype, stream)
        at(recvbuf, count * self.comm.size, datatype)[:] = np.concatenate(parts)

    def reduceScatter(self, sendbuf, recvbuf, recvcount, datatype, op, stream):
        total = fold(self.all(sendbuf, recvcount * self.comm.size, datatype, stream), OPS[op])
        at(recvbuf, recvcount, datatype)[:] = total.reshape(self.comm.size, -1)[self.comm.rank]

    def send(self, sendbuf, count, datatype, peer, stream):
        self.queued.append(lambda: self.comm.Isend(at(sendbuf, count, datatype).view("B"), peer))

    def recv(self, recvbuf, count, datatype, peer, stream):
        self.queued.append(lambda: self.comm.Irecv(at(recvbuf, count, datatype).view("B"), peer))

    def all(self, address, count, datatype, stream):
        assert stream == STREAM
        return self.comm.allgather(at(address, count, datatype).copy())


@contextmanager
def connect(comm, mesh, axes):
    places = {r: (n, i) for n, group in enumerate(groups(mesh, axes)) for i, r in enumerate(group)}
    part, queued = comm.Split(*places.get(comm.rank, (mesh.size, 0))), []
    bindings = SimpleNamespace(
        get_unique_id=lambda: uuid.uuid4().bytes,
        NcclCommunicator=lambda *args: Communicator(part, queued, *args),
        groupStart=queued.clear,
        groupEnd=lambda: [request.Wait() for request in [start() for start in queued]],
    )
    cuda = SimpleNamespace(
        Device=lambda: SimpleNamespace(pci_bus_id=comm.rank),
        get_current_stream=lambda: SimpleNamespace(ptr=STREAM, synchronize=lambda: None),
    )
    fakes = {"_bindings": lambda: bindings, "_cuda": lambda: cuda, "_communicators": {}}
    with mock.patch.multiple(nccl, **fakes), nccl.subject().connect(comm, mesh, axes) as clique:
        yield clique
