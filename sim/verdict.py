"""The core: from an op, a case, a subject and a world to a verdict."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from shardcheck.reference.mesh import groups
from shardcheck.schema.case import Case, StridedArray
from shardcheck.schema.errors import InputError, Unsupported
from shardcheck.sim.bounds import Precision
from shardcheck.sim.compare import Comparison, compare, same_bits
from shardcheck.sim.diagnosis import Fault, diagnose, left_over
from shardcheck.sim.expectation import Expected, expect
from shardcheck.sim.on_rank import RankTask, filler, identical, run_rank
from shardcheck.sim.ops.base import Op
from shardcheck.sim.strategies.values import strides_for
from shardcheck.sim.subjects.base import Parameters, Subject
from shardcheck.sim.worlds.base import DEFAULT_TIMEOUT, Job, Outcome, World, name_ranks

# Where a function that takes `out` is asked to put its result: the option "out" of a case.
OUT_FORMS = ("new", "contiguous", "in_place", "strided", "fortran")
_CHECK_ORDER = ("type", "dtype", "shape", "indices", "values")


@dataclass(frozen=True)
class Verdict:
    case: Case
    # None for a pass.
    fault: Fault | None
    # The largest error divided by its bound.
    ratio: float | None = None
    outputs: Mapping[int, Any] = field(default_factory=dict)
    expected: Mapping[int, Expected] = field(default_factory=dict)


class Checker:
    """Judges cases of one op, for one subject, in one world and on one device."""

    def __init__(self, op: Op, subject: Subject, world: World, device: str) -> None:
        self.op, self.subject, self.world, self.device = op, subject, world, device
        function = subject.functions[op.name]
        parameters = Parameters.of(function, op.positional)
        if parameters is None:
            raise InputError(f"the subject's function must be callable as {op.signature}")
        self.parameters = parameters
        self.precision = Precision(subject.accumulate, flushes_subnormals=device == "cuda")
        self._program = partial(run_rank, function, subject.connect, op.observer)

    @property
    def takes_out(self) -> bool:
        return "out" in self.parameters.named and self.op.operand == "x"

    def require_given(self, names: set[str]) -> None:
        if missing := self.parameters.required - names - {"out"}:
            raise InputError(
                f"the subject's function needs {min(missing)!r}, which the op does not give: "
                f"it is called as {self.op.signature}, with those names"
            )

    def judge(self, case: Case, timeout: float = DEFAULT_TIMEOUT) -> Verdict:
        expected = expect(self.op, case, self.precision)
        try:
            outcome = self.world.run(self._job(case, expected), timeout)
        except Unsupported as error:
            return Verdict(case, Fault("unsupported", "missing", str(error)))
        reports = {rank: report for rank, report in outcome.results.items() if report}
        outputs = {rank: report.output for rank, report in reports.items()}
        if case.refusal is not None:
            return Verdict(case, _judge_refusal(case, outcome), outputs=outputs)
        if fault := diagnose(outcome):
            return Verdict(case, fault, outputs=outputs, expected=expected)
        comparisons = _compare_all(outputs, expected)
        ratios = [one.ratio for one in comparisons.values() if one.ratio is not None]
        fault = next(self._faults(case, outcome, comparisons, expected), None)
        return Verdict(case, fault, max(ratios, default=None), outputs, expected)

    def _job(self, case: Case, expected: Mapping[int, Expected]) -> Job:
        members, keywords = groups(case.mesh, case.axes), self._keywords(case)
        inputs = dict(zip(case.mesh.ranks, case.inputs, strict=True))
        task = partial(RankTask, self.device, case.mesh, case.axes)
        tasks = {
            rank: task(
                number,
                place,
                inputs[rank],
                case.args,
                # A rank may change its own lists, as it could in a process of its own.
                copy.deepcopy(keywords),
                self._out(case, inputs[rank], expected.get(rank)),
            )
            for number, group in enumerate(members)
            for place, rank in enumerate(group)
        }
        if self.subject.connect:
            members = [list(range(case.mesh.world_size))]
            tasks = {rank: tasks.get(rank) or task(case.mesh.size, rank) for rank in members[0]}
        return Job(self._program, members, tasks, case.schedule, self.device)

    def _keywords(self, case: Case) -> dict[str, Any]:
        args = {} if self.op.observer else case.args
        keywords = {name: value for name, value in args.items() if self.parameters.takes(name)}
        declared = self.subject.options.get(self.op.name, {})
        for name, value in case.options.items():
            # A case may come from another subject, whose options mean nothing to this one.
            known = value in declared[name] if name in declared else name in self.parameters.named
            if known and name != "out" and name not in args:
                keywords[name] = value
        if self.takes_out:
            keywords["out"] = None
        self.require_given(set(keywords))
        return keywords

    def _out(self, case: Case, operands: Any, expected: Expected | None) -> StridedArray | bool:
        form = case.options.get("out", "new")
        if (
            not self.takes_out
            or form not in OUT_FORMS[1:]
            or not expected
            or expected.value is None
        ):
            return False
        shape = expected.value.shape
        if form == "in_place" and shape == operands[0].shape:
            return True
        layout = "contiguous" if form == "in_place" else form
        values = filler(math.prod(shape), expected.dtype, start=17).reshape(shape)
        return StridedArray(values, strides_for(layout, shape, np.random.default_rng(0)))

    def _faults(
        self,
        case: Case,
        outcome: Outcome,
        comparisons: Mapping[int, Comparison],
        expected: Mapping[int, Expected],
    ) -> Iterator[Fault]:
        """What is wrong with a run in which every rank returned, the gravest first."""
        for check in _CHECK_ORDER:
            if ranks := sorted(rank for rank, one in comparisons.items() if one.check == check):
                text = comparisons[ranks[0]].text
                notes: tuple[str, ...] = ()
                if self.op.observer:
                    text = f"{outcome.results[ranks[0]].output} others left before it had entered"
                elif check == "values":
                    notes = (f"bound: {expected[ranks[0]].bound.source}",)
                also = f" (also wrong on {name_ranks(ranks[1:])})" if ranks[1:] else ""
                yield Fault("wrong", check, f"rank {ranks[0]}: {text}{also}", tuple(ranks), notes)
        for group in groups(case.mesh, case.axes) if self.op.replicated else ():
            if odd := _odd_replicas({rank: outcome.results[rank].output for rank in group}):
                usual = next(rank for rank in group if rank not in odd)
                message = (
                    f"replicas differ: all are within the bound, but the bits on {name_ranks(odd)} "
                    f"are not those on rank {usual}"
                )
                yield Fault("wrong", "replicas", message, tuple(odd))
        for rank, report in sorted(outcome.results.items()):
            if report and report.damage:
                yield Fault("wrong", report.damage[0], f"rank {rank}: {report.damage[1]}", (rank,))
        if fault := left_over(outcome):
            yield fault


def _compare_all(
    outputs: Mapping[int, Any], expected: Mapping[int, Expected]
) -> dict[int, Comparison]:
    comparisons: dict[int, Comparison] = {}
    previous: tuple[Any, Any, Comparison] | None = None
    for rank, want in expected.items():
        got = outputs[rank]
        if want.value is None:
            continue
        if previous and previous[0] is want.value and identical(previous[1], got):
            # Replicas mostly are, and comparing them again would be most of a check's time.
            comparisons[rank] = previous[2]
        else:
            comparisons[rank] = compare(got, want.value, want.dtype, want.bound)
            previous = want.value, got, comparisons[rank]
    return comparisons


def _odd_replicas(outputs: Mapping[int, Any]) -> list[int]:
    """The ranks outside the largest set that agrees."""
    camps: list[list[int]] = []
    for rank, output in outputs.items():
        camp = next((camp for camp in camps if same_bits(outputs[camp[0]], output)), None)
        if camp is None:
            camps.append(camp := [])
        camp.append(rank)
    largest = max(camps, key=len)
    return sorted(outputs.keys() - largest)


def _judge_refusal(case: Case, outcome: Outcome) -> Fault | None:
    fault = diagnose(outcome)
    if fault and fault.status != "error" and fault.check != "declined":
        return fault
    for rank in case.mesh.ranks:
        failure = outcome.failures.get(rank)
        if not failure or failure.kind != "value_error" or str(case.refusal) not in failure.text:
            did = f"raised {failure}" if failure else "accepted an invalid call"
            message = f"rank {rank} {did}; expected a ValueError with {case.refusal!r}"
            return Fault("wrong", "refusal", message, (rank,))
    return left_over(outcome)
