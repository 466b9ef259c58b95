"""The declaration of an op on distributed tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias, TypeVar

from shardcheck.schema.dtypes import DTYPES
from shardcheck.schema.errors import InputError
from shardcheck.schema.layout import Layout
from shardcheck.schema.mesh import Mesh
from shardcheck.sim.ops.base import Op, Space
from shardcheck.sim.strategies.layouts import Drawing

T = TypeVar("T")
Shape: TypeAlias = tuple[int, ...]


class Call(NamedTuple):
    """A drawn call. An operand that is given by its shape alone gets any layout."""

    operands: Sequence[Shape | Layout]
    args: dict[str, Any]
    # Whether the operands must be copies of one value.
    alike: bool = False


class Meaning(NamedTuple):
    """A case's arguments, read in the light of its operands' layouts."""

    for_subject: Mapping[str, Any]
    for_reference: Mapping[str, Any]
    # For each output, the layout or the mesh that it must have. Empty leaves them to the subject.
    demands: Sequence[Layout | Mesh] = ()


class Refused(NamedTuple):
    """A call on float32 operands, split over two ranks, that every rank must refuse."""

    phrase: str
    shapes: Sequence[Shape]
    args: Mapping[str, Any]


def total_elements(shapes: Sequence[Shape], **args: Any) -> int:
    return sum(map(math.prod, shapes))


def plain_meaning(layouts: Sequence[Layout], args: Mapping[str, Any]) -> Meaning:
    return Meaning(args, args)


@dataclass(frozen=True, kw_only=True)
class TensorOp(Op):
    """An operand whose name ends in "s" is a list, of all the tensors that the others leave."""

    operands: tuple[str, ...] = ("x",)
    arguments: tuple[str, ...] = ()
    defaults: Mapping[str, Any] = field(default_factory=dict)
    # From a shape for the first operand, which it may change, to a whole call.
    draw: Callable[[Drawing, Shape], Call] = lambda drawing, shape: Call([shape], {})
    min_ndim: int = 0
    takes: Callable[[str, Space], bool] = lambda dtype, space: dtype in DTYPES
    # On whole tensors: the output, or a list of them.
    reference: Callable[..., Any] = lambda x: x
    # The same on estimates, after an Arithmetic. None if the op only moves values.
    bound: Callable[..., Any] | None = None
    # The elements of the largest array that the reference makes, from the operands' shapes.
    cost: Callable[..., int] = total_elements
    meaning: Callable[[Sequence[Layout], Mapping[str, Any]], Meaning] = plain_meaning
    # Whether it is made of other ops. Its reference is then told the dtype, to check theirs.
    is_composite: bool = False
    returns_list: bool = False
    output_dtype: str | None = None
    invalid_calls: Sequence[Refused] = ()

    def dtypes_in(self, space: Space) -> list[str]:
        return [dtype for dtype in space.dtypes if self.takes(dtype, space)]

    def grouped(self, tensors: Sequence[T]) -> list[T | list[T]]:
        """A case's tensors as the operands that a function takes."""
        at = next((i for i, name in enumerate(self.operands) if name.endswith("s")), None)
        spare = len(tensors) - len(self.operands) + 1
        if not tensors or spare < 0 or (at is None and spare != 1):
            raise InputError(f"{len(tensors)} tensors do not fit {self.signature}")
        if at is None:
            return list(tensors)
        return [*tensors[:at], list(tensors[at : at + spare]), *tensors[at + spare :]]


def of_dtypes(names: Sequence[str]) -> Callable[[str, Space], bool]:
    return lambda dtype, space: dtype in names
