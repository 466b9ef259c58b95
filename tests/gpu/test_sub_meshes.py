import numpy as np
import pytest
from on_ranks import refusals, results, traffic

from shardcheck import Mesh, Partial, Replicate, Shard, dist
from shardcheck.reference import moe as reference

cut, join = dist.moe_sub_mesh_tensors, dist.moe_global_mesh_tensor
MESH = Mesh([3, 2], names=["expert", "tensor"])
X = np.arange(35.0).reshape(5, 7)
R, S0, S1 = Replicate(), Shard(0), Shard(1)


@pytest.mark.parametrize("placements", [[S0, S1], [S0, S0], [R, S1], [S1, Partial()]])
def test_cutting_and_joining_move_nothing(placements):
    def body(group):
        x = dist.from_full(group, X, MESH, placements)
        parts = cut(x, "expert")
        again = join(parts, MESH, placements, "expert")
        flags = [t.skip_check_mesh for t in (*parts, again)]
        return flags, again.layout == x.layout, np.array_equal(again.local, x.local)

    assert traffic(body, 6) == [(([True] * 3 + [False], True, True), {}, 0)] * 6


def dot(tensors, arrays):
    """Of the tensors that this rank's meshes hold."""
    return [
        (t.full() * a).sum() if t.in_mesh else None for t, a in zip(tensors, arrays, strict=True)
    ]


def whole(by_rank):
    return sum(next(v for v in values if v is not None) for values in zip(*by_rank, strict=True))


@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.parametrize("placements", [[S0, S1], [S0, S0], [R, R], [Partial(), Partial()]])
def test_each_is_the_other_s_gradient(placements, axis):
    """Both are linear, so a gradient must satisfy <f(x), g> = <x, gradient(g)>."""

    def body(group):
        x, rng = dist.from_full(group, X, MESH, placements), np.random.default_rng(0)
        parts = cut(x, axis)
        gs = [6.0 * rng.integers(-9, 9, part.shape) for part in parts]
        given = [dist.from_full(group, g, p.mesh, {1: S1}) for g, p in zip(gs, parts, strict=True)]
        of_cut = dot(parts, gs), dot(dist.gradient(cut, [x], given, mesh_axis=axis), [X])
        values = reference.cut(X, placements[axis], len(parts), "chunk")
        g = 6.0 * rng.integers(-9, 9, X.shape)
        args = {"mesh": MESH, "placements": placements, "mesh_axis": axis}
        grads = dist.gradient(join, parts, dist.from_full(group, g, MESH, [S1, R]), **args)
        return *of_cut, dot([join(parts, **args)], [g]), dot(grads, values)

    sums = [whole(by_rank) for by_rank in zip(*results(body, 6), strict=True)]
    assert (sums[0], sums[2]) == (sums[1], sums[3])
    assert 0 not in sums


def parts_of(group, *lengths):
    return [dist.from_full(group, X[:n], MESH.sub_mesh(0, i)) for i, n in enumerate(lengths)]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda g: cut(dist.from_full(g, X, MESH), 2), "mesh axis 2 is out of range"),
        (lambda g: join(parts_of(g, 1, 1), MESH, [S0, R], 0), "3 sub-meshes, but 2 tensors"),
        (lambda g: join(parts_of(g, 1, 1, 1)[::-1], MESH, [S0, R], 0), "has different mesh"),
        (lambda g: join(parts_of(g, 1, 3, 1), MESH, [S0, R], 0), "not the parts of one tensor"),
        (lambda g: join(parts_of(g, 2, 2, 1), MESH, [R, R], 0), "not the parts of one tensor"),
        (lambda g: join([], MESH, [R, R], 0), "non-empty list"),
    ],
)
def test_bad_input_is_one_error_on_every_rank(call, cause):
    (text,) = set(refusals(call, 6))
    assert cause in text
