"""A custom torch op with its sharding rule for DTensor. It needs the torch extra."""

import torch
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

import shardcheck as sc


@torch.library.custom_op("example::row_dot", mutates_args=())
def row_dot(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return (x * y).sum(dim=1)


@row_dot.register_fake
def row_dot_shape(x, y):
    return x.new_empty(len(x))


@register_sharding(torch.ops.example.row_dot.default)
def row_dot_sharding(x, y):
    """Each entry: the output's placement, then the inputs'."""
    return [
        ([Replicate()], [Replicate(), Replicate()]),
        ([Shard(0)], [Shard(0), Shard(0)]),
        ([Partial("sum")], [Shard(1), Shard(1)]),
    ]


def call_row_dot(x, y):
    return row_dot(x, y)


ROW_DOT = sc.dtensor_op(call_row_dot, lambda x, y: (x * y).sum(axis=1), "n d, n d", name="row_dot")


def test_row_dot():
    sc.check(ROW_DOT, examples=60)
