"""Puts a crash, a hang or an exception into words."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from shardcheck.schema.record import Status
from shardcheck.sim.worlds.base import Failure, Outcome, Stall, name_ranks

_MOST_LINES, _MOST_WORDS = 16, 5
_VARYING = re.compile(r"\[.*\]|\(.*\)|'[^']*'|\S*\d\S*|-?\binf\b")


@dataclass(frozen=True)
class Fault:
    status: Status
    # Which check failed. Shrinking keeps to one status and check.
    check: str
    message: str
    blamed: tuple[int, ...] = ()
    notes: tuple[str, ...] = ()
    # For an exception or a crash, what tells it from others of its check. Shrinking keeps it.
    detail: str = ""
    # Whether only some ranks raised. Shrinking keeps that too, as it is what strands the others.
    is_partial: bool = False


def diagnose(outcome: Outcome) -> Fault | None:
    """Why not every rank returned, or None if all did."""
    if crash := outcome.crash:
        who, blamed = (
            ("a rank", ()) if crash.rank is None else (f"rank {crash.rank}", (crash.rank,))
        )
        notes: tuple[str, ...] = (crash.output,) if crash.output else ()
        message = f"{who} died: {crash.cause}"
        return Fault("crash", "crash", message, blamed, notes, crash.cause.partition(" at ")[2])
    for failure in outcome.failures.values():
        if failure.kind == "unsupported":
            return Fault("unsupported", "missing", failure.text)
    if not outcome.failures:
        return _hang(outcome) if outcome.stalls else None
    raisers = tuple(sorted(outcome.failures))
    first = outcome.failures[raisers[0]]
    if not outcome.stalls and all(f.kind == "declined" for f in outcome.failures.values()):
        return Fault("unsupported", "declined", str(first), raisers)
    alike = [rank for rank in raisers if str(outcome.failures[rank]) == str(first)]
    place = f" at {first.frames[0]}" if first.frames else ""
    message, notes = f"{name_ranks(alike)} raised {first}{place}", _tracebacks(outcome.failures)
    if not outcome.stalls:
        # A rank outside the mesh returns None.
        partial = any(result is not None for result in outcome.results.values())
        return Fault("error", first.type_name, message, raisers, notes, _origin(first), partial)
    message += f", which left {name_ranks(outcome.stalls)} waiting"
    notes = (*notes, _waits(outcome))
    return Fault("hang", first.type_name, message, raisers, notes, _origin(first), True)


def _origin(failure: Failure) -> str:
    """The user's own line; or, in a library, its words without what varies from case to case."""
    if failure.frames and failure.is_users_own:
        return f"raised at {failure.frames[0]}"
    words = _VARYING.sub("_", failure.text.partition("\n")[0])
    return " ".join(words.split()[:_MOST_WORDS]) or "no message"


def left_over(outcome: Outcome) -> Fault | None:
    if not outcome.leftovers:
        return None
    rank, text = outcome.leftovers[0]
    return Fault("wrong", "leftover", f"rank {rank}: {text}", (rank,))


def _hang(outcome: Outcome) -> Fault:
    stalls, notes = outcome.stalls, (_waits(outcome),)
    if outcome.deadline is not None:
        busy = tuple(sorted(rank for rank, stall in stalls.items() if not stall.waits_for))
        rank = (busy or sorted(stalls))[0]
        message = f"no end after {outcome.deadline:.3g} s: {_describe(rank, stalls[rank], outcome)}"
        return Fault("hang", "deadline", message, busy, notes)
    polling = any("test" in s.call.lower() or "iprobe" in s.call.lower() for s in stalls.values())
    # A rank that polls might have given up some day, so that is no proven deadlock.
    kind = "polling without progress" if polling else "deadlock"
    path = [min(stalls)]
    while path[-1] in stalls and path.count(path[-1]) == 1:
        peers = [peer for pending in stalls[path[-1]].waits_for for peer in pending.peers]
        if not peers:
            break
        path.append(min(peers, key=lambda peer: peer in stalls))
    if path.count(path[-1]) > 1:
        cycle = path[path.index(path[-1]) :]
        arrows = " -> ".join(map(str, cycle[:_MOST_LINES])) + " ..." * (len(cycle) > _MOST_LINES)
        first = _describe(cycle[0], stalls[cycle[0]], outcome)
        return Fault("hang", "deadlock", f"{kind} {arrows}: {first}", tuple(cycle[:-1]), notes)
    waiter = path[-1] if path[-1] in stalls else path[-2]
    message = f"{kind}: {_describe(waiter, stalls[waiter], outcome)}"
    return Fault("hang", "deadlock", message, (path[-1],), notes)


def _describe(rank: int, stall: Stall, outcome: Outcome) -> str:
    place = f" at {stall.frames[0]}" if stall.frames else ""
    if not stall.waits_for:
        return f"rank {rank} is still running{place}" if place else f"rank {rank} does not answer"
    waits = [
        f"{pending}{_fate(pending.peers, outcome)}" for pending in dict.fromkeys(stall.waits_for)
    ]
    more = f" and {len(waits) - 3} more" if len(waits) > 3 else ""
    call = stall.call or stall.waits_for[0].call
    return f"rank {rank} waits in {call}{place} for {', and '.join(waits[:3])}{more}"


def _fate(peers: tuple[int, ...], outcome: Outcome) -> str:
    if len(peers) == 1 and peers[0] in outcome.failures:
        return f", but rank {peers[0]} has raised"
    if len(peers) == 1 and peers[0] in outcome.results:
        return f", but rank {peers[0]} has returned"
    return ""


def _waits(outcome: Outcome) -> str:
    lines, shown = [], set()
    for rank, stall in sorted(outcome.stalls.items())[:_MOST_LINES]:
        lines.append(_describe(rank, stall, outcome))
        if stall.frames not in shown:
            lines += [f"  called from {frame}" for frame in stall.frames[1:]]
        shown.add(stall.frames)
    if len(outcome.stalls) > _MOST_LINES:
        lines.append(f"and {len(outcome.stalls) - _MOST_LINES} more ranks")
    return "\n".join(lines)


def _tracebacks(failures: Mapping[int, Failure]) -> tuple[str, ...]:
    alike = defaultdict(list)
    for rank, failure in sorted(failures.items()):
        alike[failure].append(rank)
    return tuple(
        "\n".join([f"{name_ranks(ranks)} raised {failure}", *(f"  at {f}" for f in failure.frames)])
        for failure, ranks in list(alike.items())[:4]
    )
