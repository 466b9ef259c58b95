"""Decides, by seed, which rank runs and which message arrives next."""

from __future__ import annotations

import random
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from greenlet import getcurrent, greenlet

from shardcheck.schema.errors import Unsupported
from shardcheck.sim.worlds.base import Abandoned, Stall, frames_from
from shardcheck.sim.worlds.calls.request import Origin, Transfer

# Ranks that only poll, with nothing changing, hang: after many polls, or fewer and slower ones.
_FUTILE_POLLS = 20_000
_FUTILE_SLOW_POLLS, _FUTILE_SECONDS = 100, 2.0


class Scheduler:
    def __init__(self, seed: int, on_switch: Callable[[int], None] | None = None) -> None:
        self.on_switch = on_switch
        self.random = random.Random(seed)
        # Seed 0, where shrinking ends, buffers nothing and reads every send buffer late.
        self.buffered_share = (0.0, 1.0, 0.5)[seed % 3]
        self.early_read_share = (0.0, 0.5)[seed // 3 % 2]
        # Newest first lets a rank run far ahead; oldest first keeps all in step.
        self._order = ("any", "newest", "oldest")[seed // 6 % 3]
        self.main = getcurrent()
        self.closed = False
        self._due: deque[Callable[[], Any]] = deque()
        self._pollers: deque[Callable[[], Any]] = deque()
        self._futile_polls = 0
        self._futile_since = 0.0

    def soon(self, task: Callable[[], Any]) -> None:
        self._due.append(task)

    def after_polling(self, task: Callable[[], Any]) -> None:
        self._pollers.append(task)

    def note_progress(self) -> None:
        self._futile_polls = 0

    def run(self) -> None:
        """Returns when nothing can happen any more."""
        due, chance = self._due, self.random.random
        while due or (self._pollers and not self._polling_is_futile()):
            if self._pollers and (not due or chance() < 0.25):
                self._pollers.popleft()()
                continue
            self._futile_polls = 0
            if self._order == "any" or chance() < 0.1:
                i = int(chance() * len(due))
                due[i], due[-1] = due[-1], due[i]
            elif self._order == "oldest":
                due.rotate(-1)
            due.pop()()

    def _polling_is_futile(self) -> bool:
        if not self._futile_polls:
            self._futile_since = time.monotonic()
        self._futile_polls += 1
        each = self._futile_polls / len(self._pollers)
        return (self._futile_polls > _FUTILE_POLLS and each > _FUTILE_SLOW_POLLS) or (
            self._futile_polls > _FUTILE_SLOW_POLLS + len(self._pollers)
            and time.monotonic() - self._futile_since > _FUTILE_SECONDS
        )


class SimulatedRank:
    def __init__(self, scheduler: Scheduler, number: int, body: Callable[[], None]) -> None:
        self.scheduler, self.number = scheduler, number
        self.greenlet = greenlet(body)
        # Started by this rank, and not yet seen by it to complete.
        self.open_transfers: dict[Transfer, None] = {}
        self._awaited: Sequence[Transfer] = ()
        self._asleep = False
        scheduler.soon(self._resume)

    def require_own_thread(self) -> None:
        if getcurrent() is not self.greenlet:
            raise Unsupported(
                "a simulated rank has one thread that may call MPI: use the mpi world"
            )

    def block(self, transfers: Sequence[Transfer]) -> None:
        self.require_own_thread()
        self._asleep = True
        self._pause(transfers)

    def poll(self, transfers: Sequence[Transfer]) -> None:
        self.require_own_thread()
        self.scheduler.after_polling(self._resume)
        self._pause(transfers)

    def choose(self, options: Sequence[int]) -> int:
        return self.scheduler.random.choice(options)

    def notify(self, transfer: Transfer) -> None:
        transfer.ready = True
        if self._asleep and transfer in self._awaited:
            self._asleep = False
            self.scheduler.soon(self._resume)

    def stall(self) -> Stall:
        frame = self.greenlet.gr_frame
        waits = tuple(transfer.pending() for transfer in self._awaited if not transfer.ready)
        return Stall(frames_from(frame), Origin.here(frame).call, waits)

    def _resume(self) -> None:
        if self.scheduler.on_switch:
            self.scheduler.on_switch(self.number)
        self.greenlet.switch()

    def _pause(self, transfers: Sequence[Transfer]) -> None:
        if self.scheduler.closed:
            raise Abandoned
        self._awaited = transfers
        self.scheduler.main.switch()
