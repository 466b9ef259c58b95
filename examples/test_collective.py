"""A hand-written collective: the mean of all ranks' rows, where each rank has its own number."""

import numpy as np

import shardcheck as sc


def mean_of_rows(comm, x, scale):
    total, count = x.sum(axis=0), np.array(len(x))
    parts = comm.allgather((total, count))
    return scale * sum(total for total, _ in parts) / int(sum(count for _, count in parts))


def reference(xs, scale):
    return scale * np.concatenate(xs).mean(axis=0)


# The starred length differs from rank to rank.
MEAN_OF_ROWS = sc.rank_op(mean_of_rows, reference, "rows* width", arguments={"scale": [1, 0.5]})


def test_mean_of_rows():
    sc.check(MEAN_OF_ROWS, device="host")
