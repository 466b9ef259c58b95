"""The functions of `import shardcheck as sc`."""

from __future__ import annotations

import dataclasses
import os
import shlex
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from shardcheck.gpu.devices import resolve_device
from shardcheck.gpu.devices.host_launch import check_kernels
from shardcheck.output.folder import Replayer, ResultsFolder, replay_command
from shardcheck.output.recording import record_check
from shardcheck.schema.case_file import load_case
from shardcheck.schema.errors import Finding, InputError, Unsupported
from shardcheck.schema.limits import MAX_RANKS
from shardcheck.schema.mesh import Mesh
from shardcheck.schema.record import Evidence, Record
from shardcheck.schema.validate import integer, seconds
from shardcheck.sim.check import Check
from shardcheck.sim.checkers import checker_for
from shardcheck.sim.diagnosis import diagnose, left_over
from shardcheck.sim.ops import get_op
from shardcheck.sim.ops.base import OF_LAYOUTS, Op
from shardcheck.sim.ops.tensor_op import TensorOp
from shardcheck.sim.search import Budget
from shardcheck.sim.space import space_for, why_empty
from shardcheck.sim.subjects.base import Parameters, Subject, listed
from shardcheck.sim.subjects.load import as_subject, load_subject, spec_of
from shardcheck.sim.verdict import Checker
from shardcheck.sim.worlds.base import DEFAULT_TIMEOUT, Job
from shardcheck.sim.worlds.choose import most_ranks, open_world, require_world
from shardcheck.sim.worlds.own_job import drive

T = TypeVar("T")


def check(
    op: str,
    subject: Any = "builtin",
    *,
    dtypes: Sequence[Any] | None = None,
    world: str = "sim",
    device: str = "auto",
    ranks: int | None = None,
    mesh: Mesh | str | None = None,
    examples: int = 200,
    seed: int = 0,
    accumulate: Any = None,
    timeout: float = DEFAULT_TIMEOUT,
    out: str | os.PathLike[str] = "out",
    **choices: Any,
) -> Record:
    """Checks a per-rank function against the reference of `op`, and returns the passing record.

    Any other keyword lists the values to draw for that argument of the op or of the function.
    Raises Finding with the minimal case, which is saved under `out`, or Unsupported if nothing
    could be checked.
    """
    __tracebackhide__ = True
    declared = get_op(op)
    narrowed = _narrow(_subject(subject, declared, accumulate), declared, dtypes, choices)
    if isinstance(mesh, str):
        mesh = Mesh.parse(mesh)
    elif mesh is not None and not isinstance(mesh, Mesh):
        mesh = Mesh(mesh)
    if ranks is not None:
        integer(ranks, "ranks", mesh.world_size if mesh else 1, MAX_RANKS)
    budget = Budget(
        integer(examples, "examples", 1), integer(seed, "seed"), seconds(timeout, "timeout")
    )

    def task() -> Record:
        most = most_ranks(world, mesh.world_size if mesh else ranks)
        checker = checker_for(declared, narrowed, open_world(world, most), resolve_device(device))
        space = space_for(checker, most, mesh)
        if reason := why_empty(declared, space):
            raise InputError(reason)
        return _record(checker, lambda c: c.search(space, budget, lambda: None), subject, out)

    return _raise_unless_passed(_in_world(world, task))


def replay(
    case: str | os.PathLike[str],
    subject: Any = "builtin",
    *,
    world: str = "sim",
    device: str = "auto",
    accumulate: Any = None,
    timeout: float = DEFAULT_TIMEOUT,
    out: str | os.PathLike[str] = "out",
) -> Record:
    """As `check`, for one saved case."""
    __tracebackhide__ = True
    limit = seconds(timeout, "timeout")

    def task() -> Record:
        saved = load_case(Path(case))
        op, place = get_op(saved.op), open_world(world, saved.mesh.world_size, echo=True)
        checker = checker_for(op, _subject(subject, op, accumulate), place, resolve_device(device))
        return _record(checker, lambda c: c.replay(saved, limit), subject, out)

    return _raise_unless_passed(_in_world(world, task))


def run_ranks(
    function: Callable[[Any], Any],
    ranks: int,
    *,
    world: str = "sim",
    device: str = "host",
    schedule: int = 0,
    timeout: float = DEFAULT_TIMEOUT,
) -> list[Any]:
    """Runs `function(comm)` on each of `ranks` ranks, and returns the results by rank.

    Raises Finding if a rank raises, hangs, dies or leaves a message or request behind.
    """
    __tracebackhide__ = True
    everyone = range(integer(ranks, "ranks", 1, MAX_RANKS))
    schedule, limit = integer(schedule, "schedule"), seconds(timeout, "timeout")
    job = Job(partial(_on_rank, function), [everyone], dict.fromkeys(everyone, schedule), schedule)

    def task() -> list[Any]:
        chosen = resolve_device(device)
        place = open_world(world, ranks, echo=True)
        outcome = place.run(dataclasses.replace(job, device=chosen), limit)
        if fault := diagnose(outcome) or left_over(outcome):
            evidence = Evidence((ranks,), tuple(everyone), f"schedule {schedule}", (), fault.notes)
            names = "run_ranks", _name_of(function), world, chosen
            _raise_unless_passed(
                Record(*names, fault.status, message=fault.message, evidence=evidence)
            )
        return [outcome.results[rank] for rank in everyone]

    return _in_world(world, task)


def _on_rank(function: Callable[[Any], Any], comm: Any, schedule: int) -> Any:
    check_kernels(schedule)
    return function(comm)


def _in_world(world: str, task: Callable[[], T]) -> T:
    __tracebackhide__ = True
    return drive(task) if require_world(world) == "mpi" else task()


def _name_of(thing: Any) -> str:
    if isinstance(thing, partial):
        return _name_of(thing.func)
    return str(getattr(thing, "__name__", None) or type(thing).__name__)


def _subject(thing: Any, op: Op, accumulate: Any) -> Subject:
    if isinstance(thing, str):
        subject = load_subject(thing, [op.name])
    else:
        subject = as_subject(thing, _name_of(thing), [op.name])
    if op.name not in subject.functions:
        raise InputError(f"the subject {subject.name} has no function for {op.name}")
    return subject if accumulate is None else dataclasses.replace(subject, accumulate=accumulate)


def _narrow(subject: Subject, op: Op, dtypes: Any, choices: dict[str, Any]) -> Subject:
    arguments, options = dict(subject.arguments), dict(subject.options.get(op.name, {}))
    parameters = Parameters.of(subject.functions[op.name], op.positional)
    for name, values in choices.items():
        if name in op.arguments or (name in OF_LAYOUTS and isinstance(op, TensorOp)):
            arguments[name] = values
        elif name in options or parameters is None or name in parameters.named:
            options[name] = listed(values, name)
        else:
            raise InputError(f"neither {op.signature} nor the function has an argument {name!r}")
    return dataclasses.replace(
        subject,
        dtypes=subject.dtypes if dtypes is None else dtypes,
        arguments=arguments,
        options={op.name: options},
    )


def _record(
    checker: Checker, work: Callable[[Check], None], given: Any, out: str | os.PathLike[str]
) -> Record:
    if not isinstance(out, str | os.PathLike):
        raise InputError(f"out must be the path of a folder, not {out!r}")
    folder = ResultsFolder.of_test_run or ResultsFolder(Path(out), keeps_records=False)
    return record_check(checker, work, folder, _replayer(checker, given))


def _replayer(checker: Checker, given: Any) -> Replayer:
    accumulate, world = checker.subject.accumulate, checker.world.name
    if spec := given if isinstance(given, str) else spec_of(given):
        flags = ["--accumulate", accumulate] if accumulate else []
        return replay_command(spec, world, checker.device, *flags)
    # No command line can name a closure, but its test is seeded.
    if test := os.environ.get("PYTEST_CURRENT_TEST"):
        return lambda case: shlex.join(["pytest", test.rpartition(" ")[0]])
    return lambda case: f"shardcheck.replay({str(case)!r}, {checker.subject.name}, world={world!r})"


def _raise_unless_passed(record: Record) -> Record:
    __tracebackhide__ = True
    if record.is_finding:
        raise Finding(record)
    if record.status == "unsupported":
        raise Unsupported(record.message)
    return record
