"""Meshes, groups of them, and placements on them."""

import functools
import math

import numpy as np
from hypothesis import strategies as st

from shardcheck.schema.dtypes import REDUCTIONS
from shardcheck.schema.limits import MAX_RANKS
from shardcheck.schema.mesh import Mesh
from shardcheck.schema.placements import Partial, Placement, Replicate, Shard
from shardcheck.schema.validate import integer
from shardcheck.sim.strategies.choices import Pick, draw_rng, pick


@functools.lru_cache(maxsize=1024)
def _shapes(size: int, ndim: int) -> list[tuple[int, ...]]:
    if ndim == 1:
        return [(size,)]
    sides = [side for side in range(1, size + 1) if size % side == 0]
    shapes = [(side, *rest) for side in sides for rest in _shapes(size // side, ndim - 1)]
    # Axes of size 1 are legal and drawn, but less often.
    return shapes + [shape for shape in shapes if 1 not in shape] * 2


def draw_mesh(draw: st.DrawFn, max_ranks: int, min_ranks: int = 1) -> Mesh:
    return pick_mesh(functools.partial(pick, draw), max_ranks, min_ranks)


def pick_mesh(pick: Pick, max_ranks: int, min_ranks: int = 1) -> Mesh:
    # Two draws and the larger, since most faults need several ranks.
    sizes = range(min_ranks, max_ranks + 1)
    size = max(pick(sizes), pick(sizes))
    size = min_ranks if pick(range(16)) == 15 else size
    shape = pick(_shapes(size, pick((1, 1, 2, 2, 3))))
    order = pick(("plain", "plain", "plain", "reversed", "subset", "any"))
    rng = np.random.default_rng(pick(range(2**32)))
    if order in ("plain", "reversed"):
        return Mesh(shape, range(size)[:: 1 if order == "plain" else -1])
    ranks = rng.choice(max_ranks, size, replace=False).tolist()
    return Mesh(shape, sorted(ranks) if order == "subset" else ranks)


def draw_group_axes(draw: st.DrawFn, mesh: Mesh, min_size: int = 1) -> tuple[int, ...]:
    """The mesh axes along which groups lie: half of the time all of them, in order."""
    whole, rng = pick(draw, (True, False)), draw_rng(draw)
    axes = tuple(rng.permutation(mesh.ndim)[: rng.integers(1, mesh.ndim + 1)].tolist())
    if whole or math.prod(mesh.shape[axis] for axis in axes) < min_size:
        return tuple(range(mesh.ndim))
    return axes


def meshes(max_ranks: int = 8) -> st.SearchStrategy[Mesh]:
    """Meshes of 1 to 3 axes over ranks below `max_ranks`, sub-meshes and permuted ones included."""
    return st.composite(draw_mesh)(integer(max_ranks, "max_ranks", 1, MAX_RANKS))


def placements(mesh: Mesh, ndim: int) -> st.SearchStrategy[tuple[Placement, ...]]:
    """One placement for each mesh axis, for a tensor of `ndim` axes."""
    shards = [Shard(axis) for axis in (*range(integer(ndim, "ndim")), *range(-ndim, 0))]
    kinds: list[list[Placement]] = [[Replicate()], [*shards], [Partial(r) for r in REDUCTIONS]]
    one = st.one_of([st.sampled_from(kind) for kind in kinds if kind])
    return st.tuples(*[one] * mesh.ndim)
