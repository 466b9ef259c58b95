"""One check from start to record: of drawn cases, or of a saved one."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from shardcheck.schema.case import Case
from shardcheck.schema.record import Record
from shardcheck.sim.coverage import Coverage
from shardcheck.sim.evidence import evidence_of
from shardcheck.sim.ops.base import Space
from shardcheck.sim.search import Budget, Search
from shardcheck.sim.verdict import Checker, Verdict

# Entered around each case in a world where a crash would end this process too.
Guard = Callable[[Case], AbstractContextManager[Any]]


class Check:
    """`conclusion` says what is known so far, so an interrupted check loses no finding."""

    def __init__(self, checker: Checker, guard: Guard | None = None) -> None:
        self._checker, self._guard = checker, guard
        self._search: Search | None = None
        self._decided: Verdict | None = None
        self._seed: int | None = None
        self._invalid_calls = 0
        self._start = time.monotonic()

    def search(self, space: Space, budget: Budget, on_case: Callable[[], None]) -> None:
        self._seed = budget.seed
        self._search = search = Search(self._judge, budget, on_case)
        search.run(self._checker.cases(space), space.holds)
        if not search.found and self._checker.subject.refuses_invalid:
            self._try_invalid_calls(space, budget)

    def replay(self, case: Case, timeout: float) -> None:
        self._decided = self._judge(case, timeout)

    def conclusion(self) -> tuple[Record, Case | None]:
        """The record, and the case to keep if it is a finding."""
        checker, search, verdict = self._checker, self._search, self._decided
        coverage, count = Coverage(), 0
        if search:
            coverage, count = search.coverage, search.cases
            verdict = verdict or search.found or (None if count else search.last_declined)
        elif verdict and (not verdict.fault or verdict.fault.status != "unsupported"):
            count = 1
            if verdict.case.refusal is None:
                coverage.add(verdict.case, verdict.ratio)
        record = Record(
            checker.op.name,
            checker.subject.name,
            checker.world.name,
            checker.device,
            status="pass",
            cases=count,
            seconds=round(time.monotonic() - self._start, 3),
            seed=self._seed,
            declined=search.declined if search else 0,
            invalid_calls=self._invalid_calls,
            worst_ratio=coverage.worst_ratio,
            ratios=tuple(coverage.ratios) if any(coverage.ratios) else (),
            drawn={group: dict(counts) for group, counts in coverage.drawn.items() if counts},
        )
        if verdict is None or verdict.fault is None:
            return record, None
        record = dataclasses.replace(
            record, status=verdict.fault.status, message=verdict.fault.message
        )
        if not record.is_finding:
            return record, None
        return dataclasses.replace(record, evidence=evidence_of(verdict)), verdict.case

    def _judge(self, case: Case, timeout: float) -> Verdict:
        guarded = self._guard and not self._checker.world.survives_crashes
        with self._guard(case) if self._guard and guarded else nullcontext():
            return self._checker.judge(case, timeout)

    def _try_invalid_calls(self, space: Space, budget: Budget) -> None:
        for case in self._checker.invalid_cases():
            if case.mesh.size <= space.ranks and time.monotonic() < budget.run_until:
                verdict = self._judge(case, budget.timeout)
                if verdict.fault:
                    self._decided = verdict
                    return
                self._invalid_calls += 1
