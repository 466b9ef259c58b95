"""What each rank did in a run, and when."""

from __future__ import annotations

import reprlib
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from shardcheck.schema.errors import InputError
from shardcheck.schema.json_input import of_type
from shardcheck.schema.validate import integer, number

# What the times count, and how to say so.
CLOCKS = {"steps": "steps, in causal order", "modelled": "modelled time", "measured": "wall time"}
# `waiting` never ended; `fault` is where a rank raised, died or broke a rule.
STATES = ("done", "waiting", "fault")
_EXCERPT_RANKS, _EXCERPT_SPANS = 16, 400


class Span(NamedTuple):
    """One call. Times are seconds, or steps."""

    rank: int
    start: float
    end: float
    call: str
    line: str
    detail: str = ""
    state: str = "done"


class Arrow(NamedTuple):
    """One message, from its send to where its receiver saw it."""

    source: int
    sent: float
    dest: int
    received: float


@dataclass(frozen=True)
class Timeline:
    clock: str
    # Each rank's are in order.
    spans: tuple[Span, ...]
    arrows: tuple[Arrow, ...] = ()
    # Calls of the run that are not here.
    omitted: int = 0

    def excerpt(self, blamed: Collection[int] = ()) -> Timeline:
        """Few enough ranks and calls for a record: the blamed ranks first, and the last calls."""
        everyone, first = {span.rank for span in self.spans}, set(sorted(blamed)[:8])
        ranks = set(sorted(everyone, key=lambda rank: (rank not in first, rank))[:_EXCERPT_RANKS])
        spans = [span for span in self.spans if span.rank in ranks]
        ends = sorted(span.end for span in spans)[-_EXCERPT_SPANS:]
        since = ends[0] if len(ends) < len(spans) else 0.0
        kept = [span for span in spans if span.end >= since or span.state != "done"]
        kept = kept[-2 * _EXCERPT_SPANS :]
        arrows = [a for a in self.arrows if a.sent >= since and {a.source, a.dest} <= ranks]
        omitted = self.omitted + len(self.spans) - len(kept)
        return Timeline(self.clock, tuple(kept), tuple(arrows[-_EXCERPT_SPANS:]), omitted)


def read_timeline(value: Any, name: str) -> Timeline:
    def rows(key: str, length: int) -> list[list[Any]]:
        given = value.get(key, [])
        found: list[Any] = list(given) if isinstance(given, tuple) else of_type(given, list, name)
        if any(not isinstance(row, list | tuple) or len(row) != length for row in found):
            raise InputError(f"each entry of {name}.{key} must be a list of {length} items")
        return found

    def one_of(word: Any, words: Collection[str]) -> str:
        if of_type(word, str, name) not in words:
            raise InputError(f"{name} has {reprlib.repr(word)}, not one of {', '.join(words)}")
        return str(word)

    def span(rank: Any, start: Any, end: Any, *texts: Any) -> Span:
        call, line, detail, state = (of_type(text, str, name) for text in texts)
        times = number(start, name, 0), number(end, name, 0)
        return Span(integer(rank, name), *times, call, line, detail, one_of(state, STATES))

    def arrow(source: Any, sent: Any, dest: Any, received: Any) -> Arrow:
        end = integer(dest, name), number(received, name, 0)
        return Arrow(integer(source, name), number(sent, name, 0), *end)

    of_type(value, dict, name)
    return Timeline(
        one_of(value.get("clock"), CLOCKS),
        tuple(span(*row) for row in rows("spans", len(Span._fields))),
        tuple(arrow(*row) for row in rows("arrows", len(Arrow._fields))),
        integer(value.get("omitted", 0), name),
    )
