"""Draws cases until one fails, then shrinks it."""

from __future__ import annotations

import hashlib
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import hypothesis
from hypothesis import HealthCheck, Phase
from hypothesis.errors import Unsatisfiable
from hypothesis.strategies import SearchStrategy

from shardcheck.schema.case import Case, arrays_in, tensors_in
from shardcheck.schema.errors import InputError
from shardcheck.sim.coverage import Coverage
from shardcheck.sim.simplify import simplify, weight
from shardcheck.sim.verdict import Verdict
from shardcheck.sim.worlds.base import DEFAULT_TIMEOUT

SHRINK_SECONDS = 60.0


@dataclass(frozen=True)
class Budget:
    examples: int = 200
    seed: int = 0
    # For one case.
    timeout: float = DEFAULT_TIMEOUT
    # On the monotonic clock: when to stop drawing, and when to stop shrinking too.
    draw_until: float = math.inf
    run_until: float = math.inf


class _Failed(Exception):
    pass


class _Enough(BaseException):
    """Ends Hypothesis at once, which lets anything but an Exception through."""


class Search:
    """What it has found stays readable if `run` is interrupted."""

    def __init__(
        self,
        judge: Callable[[Case, float], Verdict],
        budget: Budget,
        on_case: Callable[[], None] = lambda: None,
    ) -> None:
        self._judge, self._budget, self._on_case = judge, budget, on_case
        self.coverage = Coverage()
        self.cases = self.declined = 0
        # The simplest failure so far, or why nothing more can run.
        self.found: Verdict | None = None
        self.last_declined: Verdict | None = None
        self._known: dict[bytes, Verdict | None] = {}
        self._shrink_until, self._timeout, self._slowest = math.inf, budget.timeout, 0.0
        self._own_error: Exception | None = None

    def run(self, cases: SearchStrategy[Case], allowed: Callable[[Case], bool]) -> None:
        first: list[Verdict] = []

        @hypothesis.seed(self._budget.seed)
        @hypothesis.settings(
            max_examples=self._budget.examples,
            database=None,
            deadline=None,
            derandomize=False,
            phases=[Phase.generate, Phase.shrink],
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
            verbosity=hypothesis.Verbosity.quiet,
            print_blob=False,
        )
        @hypothesis.given(cases)
        def attempt(case: Case) -> None:
            try:
                failed = self._fails_alike(case) if first else self._explore(case, first)
            except Exception as error:
                # Not the subject's, which never gets this far: nothing to shrink.
                self._own_error = error
                raise _Enough from None
            if failed:
                raise _Failed

        with suppress(_Enough):
            try:
                attempt()
            except Unsatisfiable:
                raise InputError("no mesh that may be drawn fits the listed arguments") from None
            except _Failed:
                pass
            if self.found:
                simplify(self.found.case, lambda c: allowed(c) and self._valid_and_fails_alike(c))
        if self._own_error:
            raise self._own_error
        if first and self._timeout < self._budget.timeout:
            self._confirm(first[0])

    def _explore(self, case: Case, first: list[Verdict]) -> bool:
        start = time.monotonic()
        if start > self._budget.draw_until and (self.cases or self.declined):
            raise _Enough
        verdict = self._judge(case, self._timeout)
        self._on_case()
        fault = verdict.fault
        if fault and fault.check == "declined":
            self.declined, self.last_declined = self.declined + 1, verdict
            return False
        self.found = verdict if fault else None
        if fault and fault.status == "unsupported":
            raise _Enough
        self.cases += 1
        self.coverage.add(case, verdict.ratio)
        if not fault:
            # The first case pays for starting ranks and building kernels.
            self._slowest = max(self._slowest, time.monotonic() - start) if self.cases > 1 else 0
            return False
        first.append(verdict)
        self._known[_fingerprint(case)] = verdict
        self._shrink_until = min(time.monotonic() + SHRINK_SECONDS, self._budget.run_until)
        if fault.check == "deadline":
            # Every failing attempt costs the whole deadline, so shrink under a shorter one.
            self._timeout = min(self._timeout, max(0.5, 10 * self._slowest))
        return True

    def _fails_alike(self, case: Case) -> bool:
        """Each case is run once, so a fault that comes and goes cannot confuse the shrinker."""
        assert self.found
        assert self.found.fault
        key = _fingerprint(case)
        if key not in self._known:
            if time.monotonic() > self._shrink_until:
                raise _Enough
            verdict = self._judge(case, self._timeout)
            if verdict.fault and verdict.fault.check == "missing":
                raise _Enough
            self._known[key] = verdict if _alike(verdict, self.found) else None
        known = self._known[key]
        if known and weight(case)[:3] <= weight(self.found.case)[:3]:
            self.found = known
        return known is not None

    def _valid_and_fails_alike(self, case: Case) -> bool:
        try:
            return self._fails_alike(case)
        except InputError:
            return False

    def _confirm(self, first: Verdict) -> None:
        """A case shrunk under a short deadline stands only if it outlasts the full one too."""
        shrunk, self.found = self.found, first
        in_time = time.monotonic() + self._budget.timeout < self._budget.run_until
        if shrunk and shrunk is not first and in_time:
            again = self._judge(shrunk.case, self._budget.timeout)
            self.found = again if _alike(again, first) else first


def _alike(a: Verdict, b: Verdict) -> bool:
    return bool(
        a.fault and b.fault and (a.fault.status, a.fault.check) == (b.fault.status, b.fault.check)
    )


def _fingerprint(case: Case) -> bytes:
    shapes = [[tensor.shape for tensor in tensors_in(operands)] for operands in case.inputs]
    head = case.mesh, case.axes, case.args, case.options, case.schedule, case.layouts, shapes
    digest = hashlib.sha256(repr(head).encode())
    for array in arrays_in(case.inputs):
        digest.update(repr((array.dtype, array.shape, array.strides)).encode())
        digest.update(array.values.tobytes())
    return digest.digest()
