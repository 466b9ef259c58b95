"""A collective is a meeting: each rank brings its part, and leaves once it has what it needs."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from shardcheck.sim.worlds.base import Pending
from shardcheck.sim.worlds.calls.elements import Element
from shardcheck.sim.worlds.simulated import rounds
from shardcheck.sim.worlds.simulated.context import Context, Seat
from shardcheck.sim.worlds.simulated.tracer import STEP
from shardcheck.sim.worlds.simulated.transfers import SimulatedTransfer

_FROM_ROOT = (rounds.broadcast, rounds.scatter)
_TO_ROOT = (rounds.gather, rounds.reduce)


class Amount(NamedTuple):
    size: int
    element: Element
    # What the rank does with it, for a diagnosis: "sends", "expects", "has".
    verb: str

    def fits(self, other: Amount) -> bool:
        clash = self.size and self.element.clashes_with(other.element)
        return self.size == other.size and not clash

    def __str__(self) -> str:
        return self.element.amount(self.size)


class Setting(NamedTuple):
    """Something that all ranks must agree on."""

    name: str
    value: Hashable
    # If the value itself does not read well.
    shown: str | None = None


class Delivery(NamedTuple):
    """One block of a vector collective, as each end describes it."""

    sender: Part
    sent: Amount
    receiver: Part
    expected: Amount


class Terms(NamedTuple):
    kind: str
    algorithm: rounds.Algorithm = rounds.barrier
    root: int | None = None
    settings: tuple[Setting, ...] = ()
    # All of these must be equal, on all ranks.
    amounts: tuple[Amount, ...] = ()
    # Or else what must be equal for a rank, once those that it needs have come.
    deliveries: Callable[[Part], Iterable[Delivery]] | None = None


class Part(SimulatedTransfer):
    meeting: Meeting
    result: Any = None

    def __init__(
        self,
        seat: Seat,
        terms: Terms,
        value: Any = None,
        sizes: Sequence[int] = (),
        finish: Callable[[Part], Any] = lambda part: None,
    ) -> None:
        """`value` is for the others, in blocks of `sizes`. `finish` runs on this rank."""
        seat.endpoint.start_call()
        super().__init__(seat)
        self.terms, self.value, self.sizes, self._finish = terms, value, sizes, finish
        self.start = seat.endpoint.clock

    def join(self) -> Part:
        context, rank = self.seat.context, self.seat.rank
        if tracer := self.endpoint.network.tracer:
            tracer.started(self)
        turn = context.turns[rank] = context.turns[rank] + 1
        if turn not in context.meetings:
            context.meetings[turn] = Meeting(context, turn, self.terms)
        self.meeting = context.meetings[turn]
        self.meeting.admit(self)
        return self

    def outcome(self) -> Any:
        self.join().wait()
        return self.result

    def collect(self) -> None:
        if not self.is_collected:
            self.is_collected = True
            self.endpoint.see_complete(self)
            self._require_untouched()
            for loan in self.loans:
                loan.restore()
            self.loans = ()
            self.result = self._finish(self)

    def peers(self) -> object:
        return self.terms.root

    def describe(self) -> str:
        terms = self.terms
        words = [str(amount) for amount in terms.amounts[:1]]
        words += [f"root {terms.root}"] * (terms.root is not None)
        return ", ".join([*words, f"on {self.seat.context.name}"])

    def pending(self) -> Pending:
        return Pending("collective", self.meeting.absent, None, self.origin.call, self.origin.line)


class Meeting:
    def __init__(self, context: Context, turn: int, first: Terms) -> None:
        self.context, self.turn = context, turn
        self.parts: dict[int, Part] = {}
        # Once the ranks differ nobody leaves, and the others may still come and make a majority.
        self.is_broken = False
        self._first, self._typed = first, next(iter(first.amounts), None)
        self._early: list[Part] = []
        self._shared: dict[Hashable, Any] = {}

    @cached_property
    def absent(self) -> tuple[int, ...]:
        """To be asked when the run has ended."""
        return tuple(rank for i, rank in enumerate(self.context.members) if i not in self.parts)

    @property
    def values(self) -> list[Any]:
        return self.once("values", lambda: [self.parts[i].value for i in range(len(self.parts))])  # type: ignore[no-any-return]

    def once(self, key: Hashable, work: Callable[[], Any]) -> Any:
        """The first rank to ask works for all, so that a collective is not quadratic."""
        if key not in self._shared:
            self._shared[key] = work()
        return self._shared[key]

    def admit(self, part: Part) -> None:
        self.parts[part.seat.rank] = part
        self.is_broken = self.is_broken or not self._agrees(part.terms)
        network, root = part.endpoint.network, part.terms.root
        network.scheduler.note_progress()
        if self.is_broken:
            return
        if len(self.parts) == len(self.context.members):
            self._end()
        elif root is not None and not network.is_timed:
            algorithm = part.terms.algorithm
            can_leave = algorithm in _FROM_ROOT or (
                algorithm in _TO_ROOT and part.seat.rank != root
            )
            if can_leave and network.buffers():
                self._early.append(part)
            if algorithm in _TO_ROOT or root in self.parts:
                since = self.parts[root].start if algorithm in _FROM_ROOT else 0.0
                leaving, self._early = self._early, []
                self._release(leaving, [since + STEP] * len(leaving))

    def _agrees(self, terms: Terms) -> bool:
        first = self._first
        if (terms.kind, terms.root) != (first.kind, first.root):
            return False
        if [one.value for one in terms.settings] != [one.value for one in first.settings]:
            return False
        for amount in terms.amounts:
            assert self._typed
            if not amount.fits(self._typed):
                return False
            self._typed = self._typed if self._typed.element.name else amount
        return True

    def _end(self) -> None:
        parts = [self.parts[i] for i in range(len(self.parts))]
        starts, network = [part.start for part in parts], parts[0].endpoint.network
        if network.costs and not any(map(misfits, parts)):
            plan = self._first.algorithm([part.sizes for part in parts], self._first.root or 0)
            times = network.costs.play(self.context.members, starts, plan)
        else:
            times = [max(starts) + STEP * bool(network.tracer)] * len(parts)
        self._release(parts, times)
        if not self.is_broken:
            del self.context.meetings[self.turn]

    def _release(self, parts: Sequence[Part], times: Sequence[float]) -> None:
        self.is_broken = any(misfits(part) for part in parts if not part.ready)
        for part, time in zip(parts, times, strict=True):
            if not part.ready and not self.is_broken:
                part.endpoint.notify(part, time)


def misfits(part: Part) -> list[Delivery]:
    deliveries = part.terms.deliveries(part) if part.terms.deliveries else ()
    return [one for one in deliveries if not one.sent.fits(one.expected)]
