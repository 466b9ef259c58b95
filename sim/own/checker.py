"""What the checkers of a user's own ops share."""

from __future__ import annotations

import warnings
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from shardcheck.schema.case import Case
from shardcheck.schema.errors import InputError
from shardcheck.sim.diagnosis import Fault
from shardcheck.sim.ops.base import Space
from shardcheck.sim.ops.tensor_op import Shape
from shardcheck.sim.own.declaration import Declaration
from shardcheck.sim.triage.neighbours import Neighbour, with_argument
from shardcheck.sim.verdict import Checker, Verdict
from shardcheck.sim.worlds.base import DEFAULT_TIMEOUT, Failure

PREFIX = "own:"


class OwnChecker(Checker):
    @property
    def declared(self) -> Declaration:
        declared: Declaration = vars(self.op)["declared"]
        return declared

    @property
    def shrinks_choices(self) -> bool:
        """Nothing else can shrink what the user's strategies drew."""
        return True

    @abstractmethod
    def _shapes(self, case: Case) -> Sequence[Sequence[Shape]]:
        """Of each rank's operands, or of the whole tensors."""

    @abstractmethod
    def _given_values(self, case: Case) -> list[Any]:
        """Those that the user's own functions made, in a form that can be compared."""

    def judge(self, case: Case, timeout: float = DEFAULT_TIMEOUT) -> Verdict:
        """Only the reference knows which calls are valid, so it may refuse drawn ones."""
        try:
            self.require_valid(case)
        except InputError as error:
            return Verdict(case, Fault("unsupported", "declined", str(error)))
        return super().judge(case, timeout)

    def may_change(self, case: Case, other: Case, space: Space) -> bool:
        declared = self.declared
        changed = [(name, value) for name, value in other.args.items() if value != case.args[name]]
        if not all(declared.takes(*item) for item in changed):
            return False
        if not declared.fits(self._shapes(other)) or not super().may_change(case, other, space):
            return False
        was, now = ((c.group_size, self._shapes(c), self._given_values(c)) for c in (case, other))
        return not declared.is_rigid or was == now

    def different(self, case: Case, space: Space) -> Iterator[Neighbour]:
        for name, given in self.declared.arguments.items():
            for value in given if isinstance(given, list | tuple | range) else ():
                yield with_argument(case, name, value)
        yield from super().different(case, space)

    def _call_reference(self, case: Case, *operands: Any) -> Any:
        """Its result, or a Failure."""
        assert self.declared.reference
        try:
            with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
                return self.declared.reference(*operands, **case.args)
        except Exception as error:
            return Failure.of(error)


def refusal(failure: Failure) -> str:
    return f"the reference raised {failure}{''.join(f' at {f}' for f in failure.frames[:1])}"
