"""An op's declaration, and the space from which its cases are drawn."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hypothesis import strategies as st

from shardcheck.schema.case import Operand, StridedArray
from shardcheck.schema.dtypes import DTYPES, REDUCTIONS, reductions_for
from shardcheck.schema.mesh import Mesh
from shardcheck.sim.bounds import EXACT, Bound, Precision
from shardcheck.sim.on_rank import Observer
from shardcheck.sim.strategies.choices import pick

# The arguments that a subject may narrow, and their values where it does not take them.
DEFAULT_ARGUMENTS = {"reduce": "sum", "root": 0, "axis": 0}


@dataclass(frozen=True)
class Space:
    ranks: int = 8
    # Set to draw this mesh alone.
    mesh: Mesh | None = None
    dtypes: Sequence[str] = tuple(DTYPES)
    arguments: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    options: Mapping[str, Sequence[Any]] = field(default_factory=dict)

    def reductions(self, dtype: str) -> list[str]:
        allowed = self.arguments.get("reduce", REDUCTIONS)
        return [reduce for reduce in reductions_for(DTYPES[dtype]) if reduce in allowed]

    def draw_root(self, draw: st.DrawFn, size: int) -> int:
        return int(pick(draw, [r for r in self.arguments.get("root", range(size)) if r < size]))


class Drawn(NamedTuple):
    """An op's own part of a case."""

    args: dict[str, Any]
    # Makes the operands of a rank, given its rank in its group.
    operands: Callable[[int], list[Operand]]


class InvalidCall(NamedTuple):
    """A call on one group that every rank must refuse with a ValueError holding `phrase`."""

    phrase: str
    inputs: Sequence[Operand]
    args: Mapping[str, Any]


class Cost(NamedTuple):
    """Of one group: the bytes of all its results, and the arithmetic that they need."""

    bytes: int
    flops: int


def no_rounding(xs: Sequence[Any], precision: Precision, **args: Any) -> list[Bound]:
    return [EXACT] * len(xs)


@dataclass(frozen=True)
class Op:
    name: str
    summary: str
    # What a per-rank function is given after `comm`: its operand, if any, then by keyword.
    operand: str | None
    arguments: tuple[str, ...]
    # Each of these takes one group: the operands by rank, and the arguments by keyword.
    reference: Callable[..., Sequence[Any]]
    cost: Callable[[Sequence[Any]], Cost]
    strategy: Callable[[st.DrawFn, Space, int, int], Drawn]
    bound: Callable[..., Sequence[Bound]] = no_rounding
    invalid_calls: Sequence[InvalidCall] = ()
    operand_type: type = StridedArray
    # Whether all ranks of a group get one result, which must then have the same bits.
    replicated: bool = False
    observer: Observer | None = None

    @property
    def positional(self) -> int:
        """How many arguments a per-rank function is given by position."""
        return 2 if self.operand else 1

    @property
    def signature(self) -> str:
        given = [] if self.observer else [self.operand, *self.arguments]
        return f"{self.name}({', '.join(map(str, ['comm', *given]))})"
