"""The per-rank implementation: collectives on CuPy or NumPy arrays, over mpi4py's p2p calls."""

from shardcheck.gpu.collectives.moving import (
    all_gather,
    all_gather_v,
    all_to_all,
    all_to_all_v,
    barrier,
    broadcast,
    gather,
    gather_v,
    scatter,
    scatter_v,
)
from shardcheck.gpu.collectives.pairs import recv, send
from shardcheck.gpu.collectives.reducing import (
    all_reduce,
    reduce,
    reduce_scatter,
    reduce_scatter_v,
    scan,
)
from shardcheck.gpu.collectives.sparse import sparse_all_reduce
from shardcheck.gpu.devices.own_kernels import CudaKernel
from shardcheck.gpu.group import Group
from shardcheck.gpu.work import Work

__all__ = [
    "CudaKernel",
    "Group",
    "Work",
    "all_gather",
    "all_gather_v",
    "all_reduce",
    "all_to_all",
    "all_to_all_v",
    "barrier",
    "broadcast",
    "gather",
    "gather_v",
    "recv",
    "reduce",
    "reduce_scatter",
    "reduce_scatter_v",
    "scan",
    "scatter",
    "scatter_v",
    "send",
    "sparse_all_reduce",
]
