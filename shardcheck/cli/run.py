"""`shardcheck run`."""

from __future__ import annotations

import dataclasses
import math
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from hypothesis.configuration import set_hypothesis_home_dir

from shardcheck.cli.session import Session, Settings
from shardcheck.cli.summary import warn
from shardcheck.gpu.devices import resolve_device
from shardcheck.gpu.devices.host_build import cache_folder
from shardcheck.schema.errors import InputError
from shardcheck.schema.limits import MAX_RANKS
from shardcheck.schema.mesh import Mesh
from shardcheck.schema.validate import integer, seconds
from shardcheck.sim.check import Check
from shardcheck.sim.checkers import checker_for
from shardcheck.sim.ops import OPS, match_ops
from shardcheck.sim.ops.base import Space
from shardcheck.sim.search import Budget
from shardcheck.sim.space import space_for, why_empty
from shardcheck.sim.subjects.base import Subject
from shardcheck.sim.verdict import Checker
from shardcheck.sim.worlds.base import DEFAULT_TIMEOUT
from shardcheck.sim.worlds.choose import most_ranks, open_world

_DEFAULT_EXAMPLES = 100
# Under load, a shorter deadline gives false hangs.
_SHORTEST_TIMEOUT = 5.0
_WORDS = {"true": True, "false": False, "none": None}


@dataclass(frozen=True)
class Plan:
    ranks: int | None
    mesh: str | None
    examples: int | None
    time: float | None
    seed: int
    only: Sequence[str]


def run_checks(globs: Sequence[str], settings: Settings, plan: Plan) -> int:
    budget = _budget(settings, plan)
    mesh = None if plan.mesh is None else Mesh.parse(plan.mesh)
    ranks = None if plan.ranks is None else integer(plan.ranks, "--ranks", 1, MAX_RANKS)
    if mesh and ranks and mesh.size > ranks:
        raise InputError(f"--mesh {mesh} needs {mesh.size} ranks, but --ranks is {ranks}")
    device, asked = resolve_device(settings.device), match_ops(globs)
    subject = _narrow(settings.load(asked), plan.only)
    ops = [OPS[name] for name in asked if name in subject.functions]
    if not ops:
        raise InputError(f"the subject {subject.name} has no function for {', '.join(asked)}")
    checks = []
    for name in settings.worlds:
        most = most_ranks(name, mesh.size if mesh else ranks)
        world = open_world(name, most, supervised=True)
        checkers = [checker_for(op, subject, world, device) for op in ops]
        checks += [(checker, space_for(checker, most, mesh)) for checker in checkers]
    checks = _with_cases(checks)

    # Hypothesis would otherwise leave its caches in the current folder.
    set_hypothesis_home_dir(cache_folder() / "hypothesis")
    session = Session(settings, len(checks))
    for done, (checker, space) in enumerate(checks):
        now = time.monotonic()
        if now >= budget.run_until and done:
            warn(f"--time ran out with {len(checks) - done} of {len(checks)} checks not started")
            break
        share = (budget.run_until - now) / (len(checks) - done)
        mine = dataclasses.replace(budget, draw_until=now + share)
        session.check(
            checker, partial(Check.search, space=space, budget=mine, on_case=session.count_case)
        )
    return session.finish()


def _with_cases(checks: list[tuple[Checker, Space]]) -> list[tuple[Checker, Space]]:
    """Leaves out the ops that take none of the dtypes, which is an error only if all do."""
    reasons = [why_empty(checker.op, space) for checker, space in checks]
    if all(reasons):
        raise InputError(reasons[0])
    for reason in dict.fromkeys(filter(None, reasons)):
        warn(f"{reason}; it is left out")
    return [check for check, reason in zip(checks, reasons, strict=True) if not reason]


def _budget(settings: Settings, plan: Plan) -> Budget:
    length = math.inf if plan.time is None else seconds(plan.time, "--time")
    examples = _DEFAULT_EXAMPLES if plan.time is None else sys.maxsize // 1000
    return Budget(
        examples if plan.examples is None else integer(plan.examples, "--examples", 1),
        integer(plan.seed, "--seed"),
        settings.timeout or min(DEFAULT_TIMEOUT, max(_SHORTEST_TIMEOUT, length / 3)),
        run_until=time.monotonic() + length,
    )


def _narrow(subject: Subject, only: Sequence[str]) -> Subject:
    lists: dict[str, list[Any]] = {}
    for flag in only:
        name, _, values = flag.partition("=")
        if not values:
            raise InputError(f"--only takes NAME=A,B, such as dtype=float32,int32, not {flag!r}")
        lists.setdefault(name, []).extend(
            int(value) if value.removeprefix("-").isdecimal() else _WORDS.get(value.lower(), value)
            for value in values.split(",")
        )
    dtypes = lists.pop("dtype", subject.dtypes)
    return dataclasses.replace(subject, dtypes=dtypes, arguments={**subject.arguments, **lists})
