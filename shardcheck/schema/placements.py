"""What one mesh axis does to a tensor: split it, repeat it, or hold its unreduced parts."""

from dataclasses import dataclass
from typing import TypeAlias

from shardcheck.schema.dtypes import REDUCTIONS
from shardcheck.schema.errors import InputError
from shardcheck.schema.limits import MAX_ARRAY_DIMS
from shardcheck.schema.validate import axis_index, integer


@dataclass(frozen=True)
class Shard:
    axis: int
    # Among mesh axes that split one tensor axis, the lowest order cuts first; ties go by mesh axis.
    order: int = 0

    def __post_init__(self) -> None:
        axis_index(self.axis, MAX_ARRAY_DIMS, "invalid placement: Shard axis")
        integer(self.order, "invalid placement: Shard order")

    def __repr__(self) -> str:
        return f"Shard({self.axis}, order={self.order})" if self.order else f"Shard({self.axis})"


@dataclass(frozen=True)
class Replicate:
    pass


@dataclass(frozen=True)
class Partial:
    reduce: str = "sum"

    def __post_init__(self) -> None:
        if self.reduce not in REDUCTIONS:
            raise InputError(
                f"invalid placement Partial({self.reduce!r}); choose from {', '.join(REDUCTIONS)}"
            )

    def __repr__(self) -> str:
        return f"Partial({self.reduce!r})"


Placement: TypeAlias = Shard | Replicate | Partial
