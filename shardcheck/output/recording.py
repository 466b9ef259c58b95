"""A check whose conclusion reaches a results folder however it ends."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from shardcheck.output.folder import Replayer, ResultsFolder
from shardcheck.output.guardian import CRASH_MESSAGE, guarding
from shardcheck.schema.record import Record
from shardcheck.sim.check import Check
from shardcheck.sim.verdict import Checker


def record_check(
    checker: Checker,
    work: Callable[[Check], None],
    folder: ResultsFolder,
    replayer: Replayer,
    announce: Callable[[Record], None] = lambda record: None,
) -> Record:
    names = checker.op.name, checker.subject.name, checker.world.name, checker.device
    crash = Record(*names, status="crash", cases=1, message=CRASH_MESSAGE)
    check = Check(checker, partial(guarding, folder, crash, replayer))

    def conclude() -> Record:
        record, case = check.conclusion()
        try:
            record = folder.add(record, case, replayer)
        finally:
            # On a full disk, the screen is all that is left.
            announce(record)
        return record

    try:
        work(check)
    except (KeyboardInterrupt, OSError):
        if check.conclusion()[0].is_finding:
            conclude()
        raise
    return conclude()
