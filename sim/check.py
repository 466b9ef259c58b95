"""One check from start to record: of drawn cases, or of a saved one."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from shardcheck.schema.case import Case
from shardcheck.schema.dtypes import DTYPES, REDUCTIONS
from shardcheck.schema.errors import InputError
from shardcheck.schema.limits import MAX_ARRAY_DIMS
from shardcheck.schema.mesh import Mesh
from shardcheck.schema.record import Record
from shardcheck.schema.validate import integers
from shardcheck.sim.coverage import Coverage
from shardcheck.sim.evidence import evidence_of
from shardcheck.sim.ops.base import DEFAULT_ARGUMENTS, Space
from shardcheck.sim.search import Budget, Search
from shardcheck.sim.strategies.cases import cases
from shardcheck.sim.verdict import OUT_FORMS, Checker, Verdict

# Entered around each case in a world where a crash would end this process too.
Guard = Callable[[Case], AbstractContextManager[Any]]


def space_for(checker: Checker, ranks: int, mesh: Mesh | None) -> Space:
    """The cases that the subject says it takes."""
    op, subject = checker.op, checker.subject
    for name in subject.arguments.keys() - DEFAULT_ARGUMENTS.keys():
        raise InputError(f"{name!r} cannot be narrowed; only {', '.join(DEFAULT_ARGUMENTS)} can")
    arguments = {name: values for name, values in subject.arguments.items() if name in op.arguments}
    for name, default in DEFAULT_ARGUMENTS.items():
        unnamed = name in op.arguments and not checker.parameters.takes(name)
        if unnamed and len(arguments.setdefault(name, [default])) > 1:
            raise InputError(f"several values of {name!r} are listed, but the function takes none")
    for reduce in arguments.get("reduce", ()):
        if reduce not in REDUCTIONS:
            raise InputError(f"unknown reduction {reduce!r}; choose from {', '.join(REDUCTIONS)}")
    if "axis" in arguments:
        most = MAX_ARRAY_DIMS
        arguments["axis"] = integers(arguments["axis"], "axis", -most, most - 1)
    if "root" in arguments:
        arguments["root"] = integers(
            arguments["root"], "root", 0, (mesh.size if mesh else ranks) - 1
        )
    options = dict(subject.options.get(op.name, {}))
    if checker.takes_out:
        options.setdefault("out", OUT_FORMS)
    checker.require_given({*options, *(() if op.observer else op.arguments)})
    space = Space(ranks, mesh, subject.dtypes or tuple(DTYPES), arguments, options)
    if "reduce" in op.arguments and not any(map(space.reductions, space.dtypes)):
        raise InputError(
            f"no dtype of {list(space.dtypes)} has a reduction of {list(arguments['reduce'])}"
        )
    return space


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
        search.run(cases(self._checker.op, space))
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
        op = self._checker.op
        for call in op.invalid_calls:
            mesh, inputs = Mesh([len(call.inputs)]), [[operand] for operand in call.inputs]
            if mesh.size <= space.ranks and time.monotonic() < budget.run_until:
                case = Case(op.name, mesh, (0,), inputs, call.args, refusal=call.phrase)
                verdict = self._judge(case, budget.timeout)
                if verdict.fault:
                    self._decided = verdict
                    return
                self._invalid_calls += 1
