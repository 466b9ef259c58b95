"""A sharding rule, checked alone and then as part of a function on blocks."""

import numpy as np

import shardcheck as sc
from shardcheck import dist


def squared_norms(x):
    return np.square(x).sum(axis=1)


# Rows stay split as they are. Split columns leave a Partial sum.
RULE = dist.Rule("squared_norms", squared_norms, lambda x: dist.Labels(["ij"], ["i"]))


def test_the_rule():
    sc.check_rule(RULE, [(4, 6)], examples=50)


def on_blocks(comm, x):
    follows = {sc.Shard(0): sc.Shard(0), sc.Shard(1): sc.Partial("sum")}
    placements = [follows.get(placement, placement) for placement in x.layout.placements]
    layout = x.layout.replace(shape=x.layout.shape[:1], placements=placements)
    return sc.Block(squared_norms(x.local), layout)


def test_the_function():
    # Squares do not pass through a Partial, so this function takes none.
    sc.check(sc.tensor_op(on_blocks, squared_norms, "n d"), partial=[None], device="host")
