"""data_norm, check_batch_num and all-reduce programs, on arrays that are already widened."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from shardcheck.schema.dtypes import HostArray


def check_batch_num(flags: Sequence[HostArray]) -> HostArray:
    """For each call, whether every rank had data."""
    return np.asarray(np.all(np.stack(flags) > 0, axis=0))


def data_norm_forward(x: HostArray, summary: HostArray) -> list[HostArray]:
    """y, the means and the scales."""
    size, total, square_sum = summary
    means, scales = total / size, np.sqrt(size / square_sum)
    return [(x - means) * scales, means, scales]


def batch_statistics(x: HostArray, means: HostArray, epsilon: float) -> HostArray:
    if not len(x):
        return np.zeros((3, len(means)), x.dtype)
    spread = ((x - means) ** 2).mean(axis=0) + float(np.float32(epsilon))
    return np.stack([np.ones_like(means), x.mean(axis=0), spread])


def data_norm(
    ranks: Sequence[Sequence[HostArray]], epsilon: float, decay: float, sync_stats: bool
) -> list[list[HostArray]]:
    """From each rank's x, dy and summary to its y, dx, statistics and next summary."""
    forward = [data_norm_forward(x, summary) for x, _, summary in ranks]
    own = [batch_statistics(r[0], f[1], epsilon) for r, f in zip(ranks, forward, strict=True)]
    used = [np.sum(own, axis=0)] * len(ranks) if sync_stats else own
    return [
        [y, dy * scales, statistics, summary * float(np.float32(decay)) + statistics]
        for (_, dy, summary), (y, _, scales), statistics in zip(ranks, forward, used, strict=True)
    ]


def all_reduce_program(
    lists: Sequence[Sequence[Any]],
    rings: Sequence[Sequence[int]],
    nodes: Sequence[Mapping[str, Any]],
    add: Any = lambda terms: np.add.reduce(terms, dtype=terms[0].dtype),
) -> list[list[Any]]:
    """Each node in turn replaces its tensors, on the ranks of its ring, by their sums there."""
    result = [list(tensors) for tensors in lists]
    for node in nodes:
        for i in node["inputs"]:
            total = add([result[rank][i] for rank in rings[node["ring"]]])
            for rank in rings[node["ring"]]:
                result[rank][i] = total
    return result
