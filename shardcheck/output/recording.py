"""Takes a check's records to a results folder, and holds them against the known failures."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from shardcheck.output.folder import Replayer, ResultsFolder, replay_command
from shardcheck.output.guardian import CRASH_MESSAGE, guarding
from shardcheck.output.scripts import Scripter, scripts_by_spec
from shardcheck.schema.case import Case
from shardcheck.schema.errors import InputError
from shardcheck.schema.known import KnownFailure
from shardcheck.schema.record import Record
from shardcheck.sim.check import Check
from shardcheck.sim.triage.findings import Found
from shardcheck.sim.verdict import Checker, Verdict


@dataclass
class Recorder:
    checker: Checker
    folder: ResultsFolder
    replayer: Replayer
    scripter: Scripter = lambda verdict: None
    known: Sequence[KnownFailure] = ()
    announce: Callable[[Record], None] = lambda record: None
    on_case: Callable[[], None] = lambda: None
    on_step: Callable[[Verdict], None] = lambda verdict: None

    @classmethod
    def by_spec(
        cls, checker: Checker, folder: ResultsFolder, spec: str, *flags: str, **more: Any
    ) -> Recorder:
        """For a subject that `--subject` can name."""
        replayer = replay_command(spec, checker.world.name, checker.device, *flags)
        return cls(checker, folder, replayer, scripts_by_spec(checker, spec, flags), **more)

    def guard(self, case: Case) -> AbstractContextManager[Any]:
        checker = self.checker
        names = checker.op.label, checker.subject.name, checker.world.name, checker.device
        crash = Record(*names, status="crash", cases=1, message=CRASH_MESSAGE)
        return guarding(self.folder, crash, self.replayer, case)

    def count_case(self) -> None:
        self.on_case()

    def hand_over(self, verdict: Verdict) -> None:
        self.on_step(verdict)

    def amend(self, old: Record, new: Record) -> None:
        self.folder.amend(old, new)

    def add(self, record: Record, found: Found | None) -> Record:
        case = script = None
        if found:
            case, script = found.verdict.case, found.script or self.scripter(found.verdict)
            reason = next((entry.reason for entry in self.known if entry.covers(record)), None)
            record = dataclasses.replace(record, known=reason)
        try:
            record = self.folder.add(record, case, self.replayer, script)
        finally:
            # On a full disk, the screen is all that is left.
            self.announce(record)
        return record


def try_known_cases(check: Check, known: Iterable[KnownFailure]) -> None:
    for entry in known:
        if entry.case and entry.case.op == check.checker.op.name and _concerns(entry, check):
            try:
                check.try_first(entry.case)
            except InputError as error:
                raise InputError(f"invalid case in {entry.name}: {error}") from None


def gone(known: Iterable[KnownFailure], checks: Sequence[Check]) -> Iterator[str]:
    """Says which known failures these checks should have met, and did not."""
    for entry in known:
        mine = [check for check in checks if _concerns(entry, check) and check.tally.cases]
        if entry.case:
            mine = mine if any(c.checker.op.name == entry.case.op for c in mine) else []
        records = [record for check in mine for record in check.records if record.is_finding]
        if mine and not any(map(entry.covers, records)):
            cases = sum(check.tally.cases for check in mine)
            seen = f"it was not seen in {cases:,} case{'s' * (cases != 1)}"
            seen += ", its own among them" * bool(entry.case)
            yield f"{entry.patterns['op']} ({entry.reason}): {seen}; remove {entry.name}"


def _concerns(entry: KnownFailure, check: Check) -> bool:
    checker = check.checker
    return entry.concerns(checker.op.label, checker.subject.name, checker.world.name)
