"""Data-parallel training: rings, the all-reduce pass, data_norm, layers and the trainer."""

from shardcheck.gpu.training.batches import check_batch_num
from shardcheck.gpu.training.data_norm import data_norm, data_norm_backward
from shardcheck.gpu.training.data_parallel import DataParallel
from shardcheck.gpu.training.executor import execute
from shardcheck.gpu.training.fusing import fused_zeros
from shardcheck.gpu.training.layers import DataNorm, Dense, DenseMMNet, Embedding, Layer, Sequential
from shardcheck.gpu.training.program import AllReduceNode, Instruction, rewrite_all_reduce
from shardcheck.gpu.training.registries import Unavailable
from shardcheck.gpu.training.rings import (
    close_rings,
    create_ring,
    registry,
    resolve_ring,
    ring_id_of,
    use_unified_comm,
)
from shardcheck.gpu.training.tape import Parameter, Value, add, matmul, relu, softmax_cross_entropy

__all__ = [
    "AllReduceNode",
    "DataNorm",
    "DataParallel",
    "Dense",
    "DenseMMNet",
    "Embedding",
    "Instruction",
    "Layer",
    "Parameter",
    "Sequential",
    "Unavailable",
    "Value",
    "add",
    "check_batch_num",
    "close_rings",
    "create_ring",
    "data_norm",
    "data_norm_backward",
    "execute",
    "fused_zeros",
    "matmul",
    "registry",
    "relu",
    "resolve_ring",
    "rewrite_all_reduce",
    "ring_id_of",
    "softmax_cross_entropy",
    "use_unified_comm",
]
