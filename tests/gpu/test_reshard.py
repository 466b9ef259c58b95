"""What a reshard sends. Generated cases check its values."""

import itertools

import numpy as np
import pytest
from on_ranks import traffic

from shardcheck import Layout, Mesh, Partial, Replicate, Shard, dist
from shardcheck.reference.layouts import indices

R, P, S0, S1 = Replicate(), Partial(), Shard(0), Shard(1)
X = np.arange(8 * 12, dtype=np.float32).reshape(8, 12)
N, ROW = X.nbytes, Mesh([4])
# The ranks' agreement on the call: 9 bytes in each of log2(4) rounds.
AGREEMENT = 18


def sent(source, target, mesh=ROW, to=None, x=X, world="sim"):
    def body(group):
        dist.from_full(group, x, mesh, source).reshard(target, to)

    ranks = max(mesh.world_size, (to or mesh).world_size)
    return [(data, other) for _, data, other in traffic(body, ranks, world)]


def to_each_peer(size):
    return [({p: size for p in range(4) if p != rank}, AGREEMENT) for rank in range(4)]


@pytest.mark.parametrize(
    ("source", "target", "each"),
    [
        pytest.param(S0, S1, N // 16, id="all_to_all"),
        pytest.param(S0, R, N // 4, id="all_gather"),
        pytest.param(P, S1, N // 4, id="reduce_scatter"),
        pytest.param(P, R, N // 2, id="all_reduce"),
    ],
)
def test_each_pair_sends_what_its_collective_does(source, target, each, world):
    assert sent([source], [target], world=world) == to_each_peer(each)


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ([R, R], [S0, S1]),
        ([S0, R], [S0, S0]),
        ([R, R], [P, Partial("max")]),
        ([R, S0], [Partial("avg"), S0]),
        ([S0, S1], [Partial("prod"), P]),
        ([P, R], [P, S1]),
        ([P, S0], [P, P]),
        ([R, P], [Partial("avg"), P]),
    ],
)
def test_these_send_nothing_at_all(source, target):
    assert sent(source, target, Mesh([2, 2])) == [({}, 0)] * 4


def test_an_uneven_reduce_scatter_sends_each_its_own_part():
    x = np.ones(6, np.int8)
    parts = {0: 2, 1: 2, 2: 2}
    got = [data for data, _ in sent([P], [S0], x=x)]
    assert got == [{p: n for p, n in parts.items() if p != rank} for rank in range(4)]


@pytest.mark.parametrize("stays", [R, P, S1])
@pytest.mark.parametrize(("source", "target"), [(S0, R), (P, R), (P, S0)])
def test_nothing_crosses_a_mesh_axis_that_stays(stays, source, target):
    by_rank = sent([stays, source], [stays, target], Mesh([2, 2]))
    assert [list(data) for data, _ in by_rank] == [[1], [0], [3], [2]]


def test_a_copy_is_sliced_before_it_is_reduced():
    by_rank = sent([R, P], [S0, S1], Mesh([2, 2]))
    assert [data for data, _ in by_rank] == [{peer: N // 4} for peer in (1, 0, 3, 2)]


def test_a_sub_mesh_takes_its_part_of_a_copy_without_a_message():
    assert sent([R], [S0], to=Mesh([2], [3, 1])) == [({}, 0)] * 4


def test_copies_share_the_sending_across_meshes():
    by_rank = sent([R], [R], Mesh([2]), to=Mesh([2], [2, 3]))
    assert [data for data, _ in by_rank] == [{2: N}, {3: N}, {}, {}]
    by_rank = sent([R], [S0], Mesh([2]), to=Mesh([2], [2, 3]))
    assert [data for data, _ in by_rank] == [{2: N // 2}, {3: N // 2}, {}, {}]


def test_each_rank_receives_exactly_the_elements_that_it_lacks():
    x = np.zeros((5, 7), np.int8)
    meshes = Mesh([2, 3]), Mesh([2, 2], [6, 1, 0, 4])
    choices = list(itertools.product([R, S0, S1, Shard(0, order=1)], [R, S0, S1]))
    for source, target, to in itertools.product(choices, choices[::2], meshes):
        had, needs = np.zeros((2, 7, *x.shape), bool)
        for mask, layout in (
            (had, Layout(meshes[0], x.shape, source)),
            (needs, Layout(to, x.shape, target)),
        ):
            for rank, index in indices(layout).items():
                mask[rank][index] = True
        by_rank = sent(source, target, meshes[0], to, x)
        received = [sum(data.get(rank, 0) for data, _ in by_rank) for rank in range(7)]
        assert received == (needs & ~had).sum(axis=(1, 2)).tolist(), (source, target, to)


def test_ranks_outside_the_meshes_need_not_take_part():
    def body(group):
        x = dist.from_full(group, X, Mesh([2], [3, 1]), [S0])
        return dist.sum(x * x).full().item() if x.in_mesh else None

    total = float((X * X).sum())
    assert [result for result, *_ in traffic(body, 4)] == [None, total, None, total]


def test_a_partial_sum_of_booleans_is_a_partial_any():
    assert sent([P], [Partial("any")], x=X > 5) == [({}, 0)] * 4


def test_a_gradient_is_scaled_before_it_is_reduced():
    def body(group):
        w, dw = (dist.from_full(group, X, ROW, [placement]) for placement in (S0, P))
        return (w - 0.5 * dw).local.tolist()

    halves = np.split(X / 2, 4)
    expected = [(halves[rank].tolist(), *to_each_peer(N // 4)[rank]) for rank in range(4)]
    assert traffic(body, 4) == expected


def test_a_mean_of_uneven_shards_moves_nothing():
    def body(group):
        return dist.mean(dist.from_full(group, X[:7], ROW, [S0]), 0).placements

    assert traffic(body, 4) == [((P,), {}, 0)] * 4
