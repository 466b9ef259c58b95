"""From ops, subjects and what to sweep to benchmark records."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardcheck.schema.case import Case, arrays_in
from shardcheck.schema.case_file import case_to_text
from shardcheck.schema.errors import InputError
from shardcheck.schema.mesh import Mesh
from shardcheck.schema.record import Record
from shardcheck.schema.sizes import parse_sizes, show_size
from shardcheck.sim.bench import machine
from shardcheck.sim.bench.checked import CheckedWorkload
from shardcheck.sim.bench.contenders import Contender
from shardcheck.sim.bench.dense import DenseWorkload
from shardcheck.sim.bench.entries import Entry
from shardcheck.sim.bench.ranks import RanksFailed
from shardcheck.sim.bench.recipes import has_recipe, largest_size, sized_case
from shardcheck.sim.bench.sparse import DEFAULT_TABLES, SparseWorkload, table_of_size
from shardcheck.sim.bench.turns import CONTROLS, Measured
from shardcheck.sim.bench.workload import Workload
from shardcheck.sim.ops.base import GroupOp, Op, Space
from shardcheck.sim.ops.dense import DENSE_OPS
from shardcheck.sim.ops.sparse import SPARSE_ALL_REDUCE
from shardcheck.sim.search import Budget, Search
from shardcheck.sim.space import space_for
from shardcheck.sim.verdict import Checker

_DENSE_SIZES, _OTHER_SIZES = parse_sizes("1K:64M"), parse_sizes("16K:256K")
_USUAL_DTYPES = ("float32", "bfloat16")
_DRAWS = 50


@dataclass(frozen=True)
class Sweep:
    ranks: Sequence[int]
    # None for each op's own defaults.
    sizes: Sequence[int] | None
    dtypes: Sequence[str] | None
    algorithms: Sequence[str]
    device: str
    # For one subject at one point, and for all of them at it.
    seconds: float
    timeout: float
    warn: Callable[[str], None]

    def run(self, op: Op, contenders: Sequence[Contender], ranks: int) -> Iterator[Record]:
        taken = op.dtypes_in(Space())
        usual = [next((dtype for dtype in _USUAL_DTYPES if dtype in taken), taken[0])]
        # A barrier has no dtype.
        for dtype in usual if not op.operands else self.dtypes or usual:
            able = []
            for contender in contenders:
                reason = contender.why_not(op, dtype, self.device)
                able += [] if reason else [contender]
                if reason:
                    yield self._blank(Entry(contender.name, op.label), ranks, dtype, message=reason)
            entries = [entry for one in able for entry in one.entries(op, self.algorithms)]
            for workload in self._workloads(op, able, ranks, dtype) if entries else ():
                yield from self._measure(workload, entries)
                if not entries:
                    break

    def _workloads(
        self, op: Op, able: Sequence[Contender], ranks: int, dtype: str
    ) -> Iterator[Workload]:
        names = set()
        for workload in self._all_workloads(op, able, ranks, dtype):
            # Sizes may round to the same.
            if workload.name not in names:
                names.add(workload.name)
                yield workload

    def _all_workloads(
        self, op: Op, able: Sequence[Contender], ranks: int, dtype: str
    ) -> Iterator[Workload]:
        if op is SPARSE_ALL_REDUCE:
            tables = [table_of_size(size, dtype) for size in self.sizes or ()] or DEFAULT_TABLES
            yield from (SparseWorkload(ranks, dtype, self.device, table) for table in tables)
            return
        if isinstance(op, GroupOp) and any(op is dense for dense in DENSE_OPS):
            for size in self.sizes or _DENSE_SIZES:
                yield DenseWorkload(op, ranks, dtype, self.device, size)
            return
        checkers = {one.name: one.checker(op, self.device) for one in able}
        if not has_recipe(op):
            yield CheckedWorkload(*_largest_drawn(checkers[able[0].name], ranks, dtype), checkers)
            return
        sizes, largest = self.sizes or _OTHER_SIZES, largest_size(op)
        if max(sizes) > largest:
            self.warn(f"{op.label} is verified, and so timed, up to {show_size(largest)} only")
        for size in sorted({min(size, largest) for size in sizes}):
            yield CheckedWorkload(*sized_case(op, ranks, dtype, size), checkers)

    def _measure(self, workload: Workload, entries: list[Entry]) -> Iterator[Record]:
        """Drops from `entries` those that did not come back."""
        try:
            measured = workload.measure(entries, self.seconds, self.timeout)
        except RanksFailed as failure:
            if len(entries) == 1:
                fault = failure.fault
                yield self._about(entries.pop(), workload, fault.status, fault.message)
                return
            # Only alone can each show whether it was the cause.
            alone = [[entry] for entry in entries]
            records = [record for own in alone for record in self._measure(workload, own)]
            entries[:] = itertools.chain(*alone)
            yield from records
            return
        medians = [float(np.median(one.seconds)) for one in measured[len(entries) :]]
        control = dict(zip(CONTROLS, medians, strict=True))
        for entry, one in zip(entries, measured, strict=False):
            yield self._timed(entry, workload, one, control)

    def _timed(
        self, entry: Entry, workload: Workload, one: Measured, control: dict[str, float]
    ) -> Record:
        low, median, high = np.percentile(one.seconds, [25, 50, 75]).tolist()
        bandwidth, factor = workload.bytes / median, workload.bus_factor
        return dataclasses.replace(
            self._about(entry, workload, "wrong" if one.problem else "pass", one.problem),
            cases=len(one.seconds),
            seconds=median,
            spread=(high - low) / median,
            algorithm_bandwidth=bandwidth,
            bus_bandwidth=None if factor is None else bandwidth * factor,
            control_seconds=control,
        )

    def _about(self, entry: Entry, workload: Workload, status: str, message: str | None) -> Record:
        point = {"bytes": workload.bytes, "workload": workload.name, "message": message}
        return self._blank(entry, workload.ranks, workload.dtype, status, **point)

    def _blank(
        self, entry: Entry, ranks: int, dtype: str, status: Any = "unsupported", **fields: Any
    ) -> Record:
        return Record(
            *(entry.op, entry.subject, "mpi", self.device, status),
            kind="bench",
            ranks=ranks,
            dtype=dtype,
            algorithm=entry.algorithm,
            version=entry.version,
            hardware=machine.hardware(self.device),
            software=machine.software(self.device),
            commit=machine.commit(),
            **fields,
        )


def _largest_drawn(checker: Checker, ranks: int, dtype: str) -> tuple[Case, str]:
    """For an op of the user's own, whose sizes only its own strategies know."""
    space = dataclasses.replace(space_for(checker, ranks, Mesh([ranks])), dtypes=[dtype])
    cases: list[Case] = []
    Search(checker.draws(space, 0), Budget(_DRAWS), cases.append, False).next_failure(np.inf)
    for case in sorted(cases, key=lambda c: -sum(x.values.size for x in arrays_in(c.inputs))):
        try:
            checker.require_valid(case)
        except InputError:
            continue
        digest = hashlib.sha256(case_to_text(case).encode()).hexdigest()[:8]
        return case, f"{dtype} drawn case {digest}"
    raise InputError(f"no valid case of {checker.op.label} was drawn on {ranks} ranks")
