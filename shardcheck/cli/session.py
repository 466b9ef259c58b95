"""What `run` and `replay` share: their flags, the progress bar and the verdict lines."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from rich import progress
from rich.console import Console

from shardcheck.cli.summary import conclude
from shardcheck.output.folder import ResultsFolder, replay_command
from shardcheck.output.recording import record_check
from shardcheck.schema.record import Record
from shardcheck.schema.validate import seconds
from shardcheck.sim.check import Check
from shardcheck.sim.ops import get_op
from shardcheck.sim.subjects.base import Subject
from shardcheck.sim.subjects.load import load_subject
from shardcheck.sim.verdict import Checker
from shardcheck.sim.worlds.choose import WORLDS, require_world

Work = Callable[[Check], None]


@dataclass(frozen=True)
class Settings:
    subject: str
    world: str | None
    device: str
    accumulate: str | None
    timeout: float | None
    out: Path

    def __post_init__(self) -> None:
        if self.timeout is not None:
            seconds(self.timeout, "--timeout")
        if self.world is not None:
            require_world(self.world)

    @property
    def worlds(self) -> Sequence[str]:
        return [self.world] if self.world else WORLDS

    def load(self, ops: Sequence[str]) -> Subject:
        subject = load_subject(self.subject, ops)
        for name in subject.functions:
            get_op(name)
        return dataclasses.replace(subject, accumulate=self.accumulate or subject.accumulate)


class Session:
    """Runs checks one after another, and ends with the report."""

    def __init__(self, settings: Settings, checks: int, live: bool = True) -> None:
        self._settings = settings
        self.folder = ResultsFolder(settings.out)
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TextColumn("checks, {task.fields[cases]:,} cases"),
            progress.TimeElapsedColumn(),
            console=Console(stderr=True),
            transient=True,
            # Redirected, verdict lines would be wrapped to the terminal's width.
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not (live and sys.stderr.isatty()),
        )
        self._task = self._bar.add_task("", total=checks, cases=0)
        self._cases = 0

    def count_case(self) -> None:
        self._cases += 1
        self._bar.update(self._task, cases=self._cases)

    def check(self, checker: Checker, work: Work) -> Record:
        settings, world = self._settings, checker.world.name
        flags = ["--accumulate", settings.accumulate] if settings.accumulate else []
        flags += ["--timeout", str(settings.timeout)] if settings.timeout else []
        replayer = replay_command(settings.subject, world, checker.device, *flags)
        self._bar.update(self._task, description=f"{checker.op.name} in {world}")
        if not self._bar.disable:
            self._bar.start()
        try:
            return record_check(checker, work, self.folder, replayer, self._announce)
        finally:
            self._hide_bar()
            self._bar.advance(self._task)

    def finish(self) -> int:
        return conclude(self.folder.records, self.folder.write_report())

    def _announce(self, record: Record) -> None:
        self._hide_bar()
        print(record.describe(), flush=True)

    def _hide_bar(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
