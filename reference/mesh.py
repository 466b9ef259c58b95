"""Groups of a mesh, and the two conventions for an uneven split."""

import math
from collections.abc import Sequence

import numpy as np

from shardcheck.schema.mesh import Mesh


def groups(mesh: Mesh, axes: Sequence[int]) -> list[list[int]]:
    """The ranks that differ only along `axes`, each group in row-major order of those axes."""
    others = [axis for axis in range(mesh.ndim) if axis not in axes]
    grid = np.reshape(mesh.ranks, mesh.shape).transpose([*others, *axes])
    return list(grid.reshape(-1, math.prod(mesh.shape[axis] for axis in axes)).tolist())


def chunk_counts(length: int, parts: int) -> list[int]:
    """Ceil chunks: 6 into 4 is 2, 2, 2, 0."""
    size = math.ceil(length / parts)
    return [len(range(length)[i * size : (i + 1) * size]) for i in range(parts)]


def balanced_counts(length: int, parts: int) -> list[int]:
    """As even as can be: 6 into 4 is 2, 2, 1, 1."""
    return [len(part) for part in np.array_split(np.arange(length), parts)]
