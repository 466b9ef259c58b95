"""A results folder being filled."""

from __future__ import annotations

import dataclasses
import shlex
from collections.abc import Callable
from pathlib import Path

from shardcheck.schema.case import Case
from shardcheck.schema.record import Record
from shardcheck.schema.results import append_record, save_case, start_results

# From the path of a saved case to the one command that replays it.
Replayer = Callable[[Path], str]


class ResultsFolder:
    # Set by the pytest plugin, so that every `sc.check` of a test run adds to one report.
    of_test_run: ResultsFolder | None = None

    def __init__(self, path: Path, keeps_records: bool = True) -> None:
        self.shown, self.path = path, path.absolute()
        self.keeps_records = keeps_records
        self.records: list[Record] = []
        if keeps_records:
            start_results(self.path)

    def add(self, record: Record, case: Case | None, replayer: Replayer) -> Record:
        if case is not None:
            record = self.with_case(record, save_case(self.path, case), replayer)
        if self.keeps_records:
            append_record(self.path, record)
            self.records.append(record)
        return record

    def with_case(self, record: Record, relative: str, replayer: Replayer) -> Record:
        base = self.shown if self.shown.absolute() == self.path else self.path
        return dataclasses.replace(record, case=relative, replay=replayer(base / relative))

    def write_report(self) -> Path:
        from shardcheck.reports import write_report

        return write_report([(self.path, self.records)], self.path)


def replay_command(spec: str, world: str, device: str, *flags: str) -> Replayer:
    def command(case: Path) -> str:
        words = ["shardcheck", "replay", str(case), "--subject", spec, "--world", world]
        # Into a folder of its own, so that the run's results stay.
        out = case.parent.parent / "replay"
        return shlex.join([*words, "--device", device, *flags, "--out", str(out)])

    return command
