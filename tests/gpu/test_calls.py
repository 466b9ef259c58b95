"""Ways of calling that generated cases do not reach."""

import numpy as np
import pytest

import shardcheck as sc
from shardcheck import gpu
from shardcheck.gpu.splits import split_counts
from shardcheck.reference.mesh import balanced_counts, chunk_counts

X = np.ones((3, 2))


def results(body, ranks=3, world="sim"):
    return sc.run_ranks(lambda comm: body(gpu.Group(comm)), ranks, world=world)


def test_split_conventions_match_the_reference():
    for length in range(30):
        for parts in range(1, 10):
            assert split_counts("chunk", length, parts) == chunk_counts(length, parts)
            assert split_counts("balanced", length, parts) == balanced_counts(length, parts)


def test_uneven_splits_are_ceil_chunks_unless_asked():
    def body(group):
        x = np.arange(6) if group.rank == 0 else np.arange(0)
        return gpu.scatter_v(group, x).size, gpu.scatter_v(group, x, "balanced").size

    assert results(body, 4) == [(2, 2), (2, 2), (2, 1), (0, 1)]


def test_input_and_output_may_overlap():
    def body(group):
        whole, mine = np.zeros(3), slice(group.rank, group.rank + 1)
        whole[mine] = group.rank + 1
        gpu.all_gather(group, whole[mine], out=whole)
        gathered, shifted = whole.tolist(), np.arange(4.0)
        gpu.reduce_scatter(group, whole, out=whole[mine])
        gpu.all_reduce(group, shifted[:3], out=shifted[1:])
        return gathered, whole[group.rank], shifted.tolist()

    assert results(body) == [([1, 2, 3], 3 * (r + 1), [0, 0, 3, 6]) for r in range(3)]


def test_scalars_are_gathered_into_a_vector():
    assert results(lambda g: gpu.all_gather(g, np.array(g.rank)).tolist()) == [[0, 1, 2]] * 3


def test_out_is_what_is_returned():
    def body(group):
        out = np.zeros((2, 3)).T
        return gpu.all_reduce(group, X, out=out) is out

    assert results(body) == [True] * 3


@pytest.mark.parametrize(
    ("odd", "usual", "cause"),
    [
        (lambda g: gpu.all_gather(g, X, 1), lambda g: gpu.all_gather(g, X), "axis: rank 1 has 1"),
        (lambda g: gpu.scan(g, X, X), lambda g: gpu.scan(g, X), "unsupported reduction"),
        (lambda g: gpu.gather(g, X, X), lambda g: gpu.gather(g, X), "root must be an integer"),
        (lambda g: gpu.all_reduce(g, X, algorithm=X), lambda g: gpu.all_reduce(g, X), "rank 1"),
        (gpu.barrier, lambda g: gpu.scan(g, X), "the collective: rank 1 has barrier"),
        (lambda g: gpu.scan(g, X, "max"), lambda g: gpu.scan(g, X), "reduce: rank 1 has max"),
        (lambda g: gpu.gather(g, X, 1), lambda g: gpu.gather(g, X), "root: rank 1 has 1"),
        (lambda g: gpu.gather(g, X, "a"), lambda g: gpu.gather(g, X), "root must be an integer"),
        (lambda g: gpu.scan(g, [1]), lambda g: gpu.scan(g, X), "rank 1: x must be a NumPy"),
        (lambda g: gpu.scan(g, X.astype("u4")), lambda g: gpu.scan(g, X), "unsupported dtype"),
        (lambda g: gpu.scan(g, X, out=X.T), lambda g: gpu.scan(g, X), "rank 1: out must be"),
        (lambda g: gpu.scatter(g, X, out=X), lambda g: gpu.scatter(g, X), "rank 1: out must be"),
        (
            lambda g: gpu.scan(g, X, out=np.broadcast_to(0.0, X.shape)),
            lambda g: gpu.scan(g, X),
            "read-only",
        ),
        (
            lambda g: gpu.all_reduce(g, X, algorithm="ring"),
            lambda g: gpu.all_reduce(g, X),
            "algorithm: rank 1 has ring",
        ),
    ],
)
def test_one_rank_s_mistake_is_one_error_on_every_rank(odd, usual, cause, world):
    def body(group):
        with pytest.raises(ValueError, match=cause) as caught:
            (odd if group.rank == 1 else usual)(group)
        return str(caught.value)

    assert len(set(results(body, 3, world))) == 1


def test_a_receive_of_the_wrong_shape_fails_at_both_ends(world):
    def body(group):
        with pytest.raises(ValueError, match=r"sends float64\[3, 2\].*receives float64\[2, 3\]"):
            gpu.recv(group, X.T.copy()) if group.rank else gpu.send(group, X, 1)

    results(body, 2, world)


@pytest.mark.parametrize("algorithm", ["all_gather", "index_range"])
def test_sparse_indices_that_would_collide_in_64_bits(algorithm, world):
    def body(group):
        indices = np.array([[(2**32, 0, 2**40 - 1)[group.rank]], [5], *[[0]] * 5])
        x = sc.SparseTensor((2**40, 2**32, 1, 1, 1, 1, 1), indices, np.array([group.rank + 1]))
        work = gpu.sparse_all_reduce.start(group, [x, x], algorithm=algorithm)
        work.wait()
        first, second = work.result()
        assert not np.shares_memory(first.values, second.values)
        return second.indices[0].tolist(), second.values.tolist()

    assert results(body, 3, world) == [([0, 2**32, 2**40 - 1], [4, 2, 6])] * 3
