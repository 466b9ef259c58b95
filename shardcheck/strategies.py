"""Hypothesis strategies for your own property tests."""

from shardcheck.sim.strategies.meshes import meshes, placements
from shardcheck.sim.strategies.tensors import sparse_tensors, tensors

__all__ = ["meshes", "placements", "sparse_tensors", "tensors"]
