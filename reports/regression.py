"""What changed since a baseline: findings that came or went, and points that got slower."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shardcheck.schema.record import Record

# Two runs of one program differ by more than the samples of either, as pages and cores fall anew.
_LEAST_SLOWDOWN = 1.4
# The median's standard error is about 0.93 of the interquartile range over the root of the samples.
_ERROR_OF_MEDIAN, _ERRORS = 0.93, 3


class Change(NamedTuple):
    old: Record
    new: Record
    # The ratio of their times that noise could explain.
    noise: float

    @property
    def ratio(self) -> float:
        return self.new.seconds / self.old.seconds

    def __str__(self) -> str:
        times = f"{1e3 * self.old.seconds:.4g} ms to {1e3 * self.new.seconds:.4g} ms"
        factor = max(self.ratio, 1 / self.ratio)
        return f"{self.new.point}: {times}, {factor:.2f} times (noise {self.noise:.2f})"


@dataclass(frozen=True)
class Comparison:
    new: Sequence[Record]
    fixed: Sequence[Record]
    # Findings of the baseline that the new run did not look for.
    unchecked: Sequence[Record]
    slower: Sequence[Change]
    faster: Sequence[Change]
    points: int
    warnings: Sequence[str]

    @property
    def has_regressed(self) -> bool:
        return bool(self.new or self.slower)

    def __str__(self) -> str:
        return (
            f"{len(self.new)} new and {len(self.fixed)} fixed findings; of {self.points} benchmark "
            f"points in both runs, {len(self.slower)} slower and {len(self.faster)} faster"
        )


def compare_runs(old: Sequence[Record], new: Sequence[Record]) -> Comparison:
    if not all(any(record.test for record in run) for run in (old, new)):
        old, new = (
            [dataclasses.replace(r, test=None) if r.test else r for r in run] for run in (old, new)
        )
    come, gone = list(_only_in(new, old)), list(_only_in(old, new))
    # A new finding may hide an old one.
    checked = _checked_again(old, new) - set(map(_place, come))
    before, after = _timed(old), _timed(new)
    pairs = [(before[place], after[place]) for place in after if place in before]
    changes = [Change(a, b, _noise(a, b)) for a, b in pairs]
    slower = [change for change in changes if min(_ratios(change)) > change.noise]
    faster = [change for change in changes if max(_ratios(change)) < 1 / change.noise]
    return Comparison(
        new=[record for record in come if record.is_new_finding],
        fixed=[record for record in gone if _place(record) in checked],
        unchecked=[record for record in gone if _place(record) not in checked],
        slower=sorted(slower, key=lambda change: -change.ratio),
        faster=sorted(faster, key=lambda change: change.ratio),
        points=len(pairs),
        warnings=list(_warnings(old, new, changes, len(before) - len(pairs))),
    )


def _place(r: Record) -> Hashable:
    where = r.kind, r.op, r.subject, r.world, r.device, r.test
    return (
        (*where, r.algorithm, r.dtype, r.ranks, r.bytes, r.workload) if r.kind == "bench" else where
    )


def _checked_again(old: Sequence[Record], new: Sequence[Record]) -> set[Hashable]:
    """The places at which the new run drew every dtype that the old one did."""
    was, now = defaultdict[Hashable, set[str]](set), defaultdict[Hashable, set[str]](set)
    for dtypes, run in ((was, old), (now, new)):
        for record in run:
            if record.status != "unsupported":
                dtypes[_place(record)].update(record.drawn.get("dtype", ()))
    return {place for place in now if was[place] <= now[place]}


def _only_in(these: Sequence[Record], those: Sequence[Record]) -> Iterator[Record]:
    """A finding's case, words and lines may change from run to run, so alike ones are counted."""
    mine, theirs = _findings(these), _findings(those)
    for kind, records in mine.items():
        groups = {record.group for record in theirs.get(kind, ())}
        unmatched_first = sorted(records, key=lambda record: record.group in groups)
        yield from unmatched_first[: max(0, len(records) - len(theirs.get(kind, ())))]


def _findings(records: Sequence[Record]) -> dict[Hashable, list[Record]]:
    by_kind: dict[Hashable, list[Record]] = defaultdict(list)
    for record in records:
        if record.is_finding:
            by_kind[_place(record), record.status, record.check].append(record)
    return by_kind


def _timed(records: Sequence[Record]) -> dict[Hashable, Record]:
    """Of several runs of a point, the middle one, or the faster of the middle two."""
    runs: dict[Hashable, list[Record]] = defaultdict(list)
    for record in records:
        if record.kind == "bench" and record.status == "pass" and record.seconds:
            runs[_place(record)].append(record)
    return {
        place: sorted(alike, key=lambda record: record.seconds)[(len(alike) - 1) // 2]
        for place, alike in runs.items()
    }


def _noise(*records: Record) -> float:
    errors = [_ERROR_OF_MEDIAN * (r.spread or 0) / math.sqrt(r.cases or 1) for r in records]
    return max(_LEAST_SLOWDOWN, 1 + _ERRORS * math.hypot(*errors))


def _ratios(change: Change) -> list[float]:
    """As timed, and with each of the machine's own changes of speed taken out."""
    was, now = change.old.control_seconds, change.new.control_seconds
    drifts = [now[kind] / was[kind] for kind in was if was[kind] and now.get(kind)]
    return [change.ratio / drift for drift in (1, *drifts)]


def _warnings(
    old: Sequence[Record], new: Sequence[Record], changes: Sequence[Change], missing: int
) -> Iterator[str]:
    for name in ("hardware", "software", "version"):
        was, now = (sorted({getattr(r, name) for r in run} - {None}) for run in (old, new))
        if was and now and was != now:
            yield f"the {name} differs: {'; '.join(was)} in the baseline, {'; '.join(now)} now"
    yield from _changed_looks(old, new)
    if excused := sum(change.ratio > change.noise >= min(_ratios(change)) for change in changes):
        yield f"{excused} points are slower, but so was the machine at their time: run them again"
    if missing:
        yield f"{missing} benchmark points of the baseline were not timed again"


def _changed_looks(old: Sequence[Record], new: Sequence[Record]) -> Iterator[str]:
    """The counts cannot tell whether these are the same faults."""
    before = _findings(old)
    for kind, records in _findings(new).items():
        was, now = ({r.group or "" for r in run} for run in (before.get(kind, []), records))
        if was - now and now - was:
            gone, come = ("; ".join(sorted(groups)) for groups in (was - now, now - was))
            yield f"{records[0].op} may fail in a new way: [{gone}] in the baseline, [{come}] now"
