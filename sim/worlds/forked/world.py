"""Runs a job on forked Gloo ranks, and tells a hang from slow work without a long wait."""

from __future__ import annotations

import atexit
import functools
import itertools
import pickle
import time
from collections.abc import Mapping
from typing import Any

from shardcheck.schema.errors import Unsupported
from shardcheck.sim.worlds.base import DEFAULT_TIMEOUT, Failure, Job, Outcome, Pending, Stall, World
from shardcheck.sim.worlds.forked.crew import Crew, the_server
from shardcheck.sim.worlds.forked.messages import Counts, Ended, Glimpse
from shardcheck.sim.worlds.processes.driver import Died
from shardcheck.sim.worlds.processes.local_pool import MAX_LAUNCHED_RANKS
from shardcheck.sim.worlds.processes.messages import Look, Program, Start, pack_program

# Each idle rank and each group has a thread that wakes a hundred times a second.
_MOST_KEPT_RANKS, _MOST_GROUPS = 18, 16
_FIRST_LOOK, _NEXT_LOOK = 0.25, 0.01
# How long all must sleep where no count shows that one waits for a call that never came.
_QUIET_SECONDS = 0.5
# Of a processor, what Gloo's threads use while they move no data.
_IDLE_SHARE = 0.1
_ANSWER_SECONDS = 3.0
_order_numbers = itertools.count()


class GlooWorld(World):
    # In records, `mpi` stands for real processes.
    name = "mpi"

    def __init__(self) -> None:
        # By size, the one used last at the end.
        self._crews: dict[int, Crew] = {}
        self._pack = functools.lru_cache(maxsize=8)(pack_program)
        self._is_stale = False
        self.echo = False
        atexit.register(self.close)

    def refresh(self) -> None:
        self._is_stale = True

    def close(self) -> None:
        while self._crews:
            self._crews.popitem()[1].end()

    def run(self, job: Job, timeout: float = DEFAULT_TIMEOUT) -> Outcome:
        program, crew = self._pack(job.program), self._take(job.world_size)
        crew.server.output.echo, is_sound = self.echo, False
        try:
            run = _Run(crew, program, job.payloads)
            outcome = run.see_through(timeout)
            is_sound = run.left_no_trace(outcome)
            return outcome
        except Died as death:
            return Outcome(crash=death.crash)
        finally:
            if is_sound:
                self._crews[crew.size] = crew
            else:
                crew.end()

    def _take(self, size: int) -> Crew:
        if size > MAX_LAUNCHED_RANKS:
            raise Unsupported(f"{size} ranks are more than the {MAX_LAUNCHED_RANKS} that it starts")
        crew, is_stale, self._is_stale = self._crews.pop(size, None), self._is_stale, False
        if crew and not is_stale and crew.server is the_server():
            return crew
        if crew:
            crew.end()
        while self._crews and sum(self._crews) + size > _MOST_KEPT_RANKS:
            self._crews.pop(max(self._crews)).end()
        return Crew(size)


class _Run:
    def __init__(self, crew: Crew, program: Program, payloads: Mapping[int, Any]) -> None:
        self._crew, self._number = crew, next(_order_numbers)
        self._ended: dict[int, Ended] = {}
        self._ends: dict[int, Any] = {}
        self._seen: dict[int, Glimpse] = {}
        self._look_number: int | None = None
        for rank in range(crew.size):
            crew.send(rank, (self._number, Start(program, payloads[rank])))

    def see_through(self, timeout: float) -> Outcome:
        in_time = self._watch(timeout)
        failures = {rank: end for rank, end in self._ends.items() if isinstance(end, Failure)}
        return Outcome(
            results={rank: end for rank, end in self._ends.items() if rank not in failures},
            failures=failures,
            stalls={rank: self._stall(rank, in_time) for rank in self._busy()},
            deadline=None if in_time else timeout,
        )

    def left_no_trace(self, outcome: Outcome) -> bool:
        """Whether the ranks can take another job."""
        broken = any("gloo" in failure.text for failure in outcome.failures.values())
        crowded = any(len(end.counts) > _MOST_GROUPS for end in self._ended.values())
        return not (outcome.stalls or broken or crowded or any(map(self._awaited, self._ended)))

    def _busy(self) -> list[int]:
        return [rank for rank in range(self._crew.size) if rank not in self._ended]

    def _watch(self, timeout: float) -> bool:
        """Waits for the end, or until the ranks that are left sleep for good."""
        start = looked = quiet_since = time.monotonic()
        while self._busy():
            age = time.monotonic() - start
            # Once one has ended, the others soon end or never will.
            soon = self._ended or quiet_since < looked
            pause = (_NEXT_LOOK if soon else _FIRST_LOOK) + age / 8
            if (left := looked + pause - time.monotonic()) > 0:
                self._listen(left)
                continue
            before, then = self._seen, looked
            self._look()
            looked = time.monotonic()
            if not self._slept(before, looked - then):
                quiet_since = looked
            elif any(map(self._awaited, self._busy())) or looked - quiet_since > _QUIET_SECONDS:
                return True
            if age > timeout:
                return not self._busy()
        return True

    def _listen(self, timeout: float) -> None:
        for rank, (number, answer) in self._crew.receive(timeout):
            if number == self._number:
                self._ended[rank], self._ends[rank] = answer, pickle.loads(answer.end)
            elif number == self._look_number and isinstance(answer, Glimpse):
                self._seen[rank] = answer

    def _look(self) -> None:
        self._look_number, self._seen = next(_order_numbers), {}
        for rank in self._busy():
            self._crew.send(rank, (self._look_number, Look()))
        end = time.monotonic() + _ANSWER_SECONDS
        while set(self._busy()) - self._seen.keys() and (left := end - time.monotonic()) > 0:
            self._listen(left)

    def _slept(self, before: Mapping[int, Glimpse], seconds: float) -> bool:
        """Whether no rank that is left has done anything between two looks."""
        return all(
            (old := before.get(rank))
            and (new := self._seen.get(rank))
            and old.is_asleep
            and new.is_asleep
            and old.own_nanoseconds == new.own_nanoseconds
            and new.helper_seconds - old.helper_seconds < _IDLE_SHARE * seconds
            for rank in self._busy()
        )

    def _counts(self, rank: int) -> Counts:
        known = self._ended.get(rank) or self._seen.get(rank)
        return known.counts if known else {}

    def _awaited(self, rank: int) -> list[int]:
        """The ranks that have not entered a collective that this one has."""
        return sorted(
            {
                peer
                for group, count in self._counts(rank).items()
                for peer in group[1]
                if self._counts(peer).get(group, count) < count
            }
        )

    def _stall(self, rank: int, is_certain: bool) -> Stall:
        seen = self._seen.get(rank)
        if not seen or not (is_certain or seen.is_asleep):
            return Stall(seen.frames if seen else ())
        others = [peer for peer in range(self._crew.size) if peer != rank]
        awaited = self._awaited(rank)
        call = "the same collective" if awaited else "a matching collective"
        pending = Pending("collective", tuple(awaited or others), None, call, "")
        return Stall(seen.frames, "Gloo", (pending,))


@functools.cache
def gloo_world(purpose: str = "ranks") -> GlooWorld:
    """Each purpose has processes of its own."""
    return GlooWorld()
