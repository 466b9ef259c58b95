"""`shardcheck replay`."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from shardcheck.cli.session import Session, Settings
from shardcheck.cli.summary import warn
from shardcheck.gpu.devices import resolve_device
from shardcheck.schema.case import Case
from shardcheck.schema.case_file import load_case
from shardcheck.schema.errors import InputError
from shardcheck.sim.check import Check
from shardcheck.sim.checkers import checker_for, require_valid
from shardcheck.sim.ops import OPS
from shardcheck.sim.worlds.base import DEFAULT_TIMEOUT
from shardcheck.sim.worlds.choose import open_world


def replay_cases(paths: Sequence[Path], settings: Settings) -> int:
    device = resolve_device(settings.device)
    cases = [_valid_case(file) for path in paths for file in _case_files(path)]
    ops = list(dict.fromkeys(case.op for case in cases))
    subject = settings.load(ops)
    if lacking := [op for op in ops if op not in subject.functions]:
        problem = f"the subject {subject.name} has no function for {', '.join(lacking)}"
        if lacking == ops:
            raise InputError(problem)
        warn(f"{problem}; those cases are left out")
    cases = [case for case in cases if case.op not in lacking]
    checks = [
        (
            checker_for(
                OPS[case.op], subject, open_world(name, 1, supervised=True, echo=True), device
            ),
            case,
        )
        for name in settings.worlds
        for case in cases
    ]
    # No progress bar: it would run into what the subject prints.
    session = Session(settings, len(checks), live=False)
    for checker, case in checks:
        timeout = settings.timeout or DEFAULT_TIMEOUT
        session.check(checker, partial(Check.replay, case=case, timeout=timeout))
    return session.finish()


def _case_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = sorted([*path.glob("*.json"), *path.glob("cases/*.json")])
    if not files:
        raise InputError(f"{path} holds no case file (*.json)")
    return files


def _valid_case(file: Path) -> Case:
    case = load_case(file)
    try:
        require_valid(case)
    except InputError as error:
        raise InputError(f"invalid case file {file}: {error}") from None
    return case
