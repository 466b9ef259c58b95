"""What one mesh axis does to a tensor: split it, repeat it, or hold its unreduced parts."""

from dataclasses import dataclass
from typing import TypeAlias

from shardcheck.schema.dtypes import REDUCTIONS
from shardcheck.schema.errors import InputError
from shardcheck.schema.limits import MAX_ARRAY_DIMS
from shardcheck.schema.validate import axis_index


@dataclass(frozen=True)
class Shard:
    axis: int

    def __post_init__(self) -> None:
        axis_index(self.axis, MAX_ARRAY_DIMS, "invalid placement: Shard axis")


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


Placement: TypeAlias = Shard | Replicate | Partial
