"""A sparse tensor in coordinate (COO) form."""

from dataclasses import dataclass
from typing import Any

from shardcheck.schema.errors import InputError
from shardcheck.schema.validate import integers


@dataclass(frozen=True, eq=False)
class SparseTensor:
    """`indices` is int64 [sparse_dims, nnz] and `values` is [nnz, *dense shape].

    Indices may repeat and come in any order. The arrays may live on any device, so only their
    shapes are checked here; whoever reads the indices checks their range.
    """

    shape: tuple[int, ...]
    indices: Any
    values: Any

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", integers(self.shape, "sparse shape", 0, 2**63 - 1))
        for name in ("indices", "values"):
            if not hasattr(getattr(self, name), "dtype"):
                raise InputError(f"the {name} of a sparse tensor must be an array")
        if len(self.indices.shape) != 2 or self.indices.dtype != "int64":
            raise InputError(
                "sparse indices must be int64 of shape [sparse_dims, nnz], "
                f"not {self.indices.dtype} of shape {list(self.indices.shape)}"
            )
        if self.sparse_dims > len(self.shape):
            raise InputError(f"{self.sparse_dims} rows of indices for shape {list(self.shape)}")
        wanted = (self.nnz, *self.dense_shape)
        if tuple(self.values.shape) != wanted:
            raise InputError(
                f"sparse values must have shape {list(wanted)}, not {list(self.values.shape)}"
            )

    @property
    def dtype(self) -> Any:
        return self.values.dtype

    @property
    def sparse_dims(self) -> int:
        return int(self.indices.shape[0])

    @property
    def nnz(self) -> int:
        return int(self.indices.shape[1])

    @property
    def sparse_shape(self) -> tuple[int, ...]:
        return self.shape[: self.sparse_dims]

    @property
    def dense_shape(self) -> tuple[int, ...]:
        return self.shape[self.sparse_dims :]
