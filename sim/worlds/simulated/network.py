"""Messages, as unkind as MPI allows: late, unbuffered, and in any order between senders."""

from __future__ import annotations

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from shardcheck.schema.dtypes import HostArray
from shardcheck.sim.worlds.base import Pending
from shardcheck.sim.worlds.calls.library import truncation_error
from shardcheck.sim.worlds.calls.request import Envelope, Origin, Transfer
from shardcheck.sim.worlds.simulated.scheduler import Scheduler, SimulatedRank

# Huge in every float type but float16, where it is NaN, and in every integer type.
POISON = 0x7E

T = TypeVar("T", bound="SimulatedTransfer")


class Seat(NamedTuple):
    """A rank's place in one communicator."""

    endpoint: SimulatedRank
    context: Hashable
    rank: int
    members: tuple[int, ...]


class SimulatedTransfer(Transfer):
    endpoint: SimulatedRank
    # When it joined a mailbox's queues.
    turn = 0

    def __init__(self, seat: Seat) -> None:
        self.seat, self.endpoint, self.origin = seat, seat.endpoint, Origin.here()
        self.endpoint.open_transfers[self] = None

    def collect(self) -> Envelope | None:
        self.endpoint.open_transfers.pop(self, None)
        return None

    def release(self) -> None:
        self.endpoint.open_transfers.pop(self, None)

    def cancel(self) -> None:
        """MPI lets an attempt to cancel fail."""


class Send(SimulatedTransfer):
    def __init__(self, seat: Seat, data: HostArray, dest: int, tag: int) -> None:
        super().__init__(seat)
        self.data, self.dest, self.tag = data, dest, tag
        self.was_read = False

    def read(self) -> HostArray:
        """The message. The buffer is read once, at the latest when either end sees completion."""
        if not self.was_read:
            self.data, self.was_read = self.data.copy(), True
        return self.data

    def collect(self) -> None:
        super().collect()
        self.read()

    def release(self) -> None:
        # Its buffer may be gone by the time that the message is received.
        self.collect()

    def pending(self) -> Pending:
        peer = (self.seat.members[self.dest],)
        return Pending("send", peer, self.tag, self.origin.call, self.origin.line)


class Receive(SimulatedTransfer):
    """With no buffer it is a probe, which leaves the message where it is."""

    def __init__(
        self, seat: Seat, buffer: HostArray | None, source: int | None, tag: int | None
    ) -> None:
        super().__init__(seat)
        self.buffer, self.source, self.tag = buffer, source, tag
        self.message: Send | None = None
        self.mailbox: Mailbox | None = None
        self._before = None
        if buffer is not None:
            self._before = buffer.copy()
            buffer[:] = POISON

    def matches(self, message: Send) -> bool:
        return self.source in (None, message.seat.rank) and self.tag in (None, message.tag)

    def collect(self) -> Envelope | None:
        super().collect()
        before, self._before = self._before, None
        size = self.message.data.size if self.message else 0
        if self.buffer is not None and before is not None:
            if size > self.buffer.size:
                raise truncation_error(size, self.buffer.size)
            if self.message:
                self.buffer[:size] = self.message.read()
            self.buffer[size:] = before[size:]
        if self.message is None:
            return Envelope.of_cancelled()
        return Envelope(self.message.seat.rank, self.message.tag, size)

    def cancel(self) -> None:
        if self.mailbox and not self.ready:
            self.mailbox.waiting[self.source].remove(self)
            self.endpoint.notify(self)

    def release(self) -> None:
        if self.buffer is None or self.ready:
            self.cancel()
            self.collect()

    def pending(self) -> Pending:
        peers = () if self.source is None else (self.seat.members[self.source],)
        call, line = self.origin.call, self.origin.line
        return Pending("probe" if self.buffer is None else "receive", peers, self.tag, call, line)


class Attendance(SimulatedTransfer):
    """One rank's part in a collective that ends when all have called it."""

    def __init__(self, seat: Seat, present: dict[int, Attendance], value: Any) -> None:
        super().__init__(seat)
        self.present, self.value = present, value
        # For Split: the new communicators, worked out once and kept with rank 0.
        self.split: Any = None

    def pending(self) -> Pending:
        absent = tuple(rank for i, rank in enumerate(self.seat.members) if i not in self.present)
        return Pending("collective", absent, None, self.origin.call, self.origin.line)


class Mailbox:
    """Queues are by sender, so that a match need not look through other senders' messages."""

    def __init__(self) -> None:
        self.arrived: defaultdict[int, deque[Send]] = defaultdict(deque)
        # Under None, the receives from any rank.
        self.waiting: defaultdict[int | None, deque[Receive]] = defaultdict(deque)
        # One sender's messages never overtake each other.
        self.under_way: defaultdict[int, deque[Send]] = defaultdict(deque)
        self._turns = itertools.count()

    def deliver_from(self, source: int) -> None:
        message = self.under_way[source].popleft()
        queues = self.waiting[source], self.waiting[None]
        while receive := _earliest(queues, lambda receive: receive.matches(message)):
            self.waiting[receive.source].remove(receive)
            if self._match(receive, message):
                return
        message.turn = next(self._turns)
        self.arrived[source].append(message)

    def post(self, receive: Receive) -> None:
        source = receive.source
        queues = self.arrived.values() if source is None else [self.arrived[source]]
        if message := _earliest(queues, receive.matches):
            if self._match(receive, message):
                self.arrived[message.seat.rank].remove(message)
            return
        receive.mailbox, receive.turn = self, next(self._turns)
        self.waiting[receive.source].append(receive)

    @staticmethod
    def _match(receive: Receive, message: Send) -> bool:
        """Whether the message is used up."""
        receive.message = message
        receive.endpoint.notify(receive)
        if receive.buffer is not None and not message.ready:
            message.endpoint.notify(message)
        return receive.buffer is not None


def _earliest(queues: Iterable[deque[T]], fits: Callable[[T], bool]) -> T | None:
    earliest = None
    for queue in queues:
        first = next(filter(fits, queue), None) if queue else None
        if first and (earliest is None or first.turn < earliest.turn):
            earliest = first
    return earliest


class Network:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._mailboxes: defaultdict[Hashable, Mailbox] = defaultdict(Mailbox)
        self._meetings: defaultdict[Hashable, dict[int, Attendance]] = defaultdict(dict)

    def send(self, seat: Seat, data: HostArray, dest: int, tag: int, synchronous: bool) -> Send:
        scheduler, message = self._scheduler, Send(seat, data, dest, tag)
        if scheduler.random.random() < scheduler.early_read_share:
            message.read()
        message.ready = not synchronous and scheduler.random.random() < scheduler.buffered_share
        mailbox = self._mailboxes[seat.context, dest]
        mailbox.under_way[seat.rank].append(message)
        scheduler.soon(lambda: mailbox.deliver_from(seat.rank))
        return message

    def receive(
        self, seat: Seat, buffer: HostArray | None, source: int | None, tag: int | None
    ) -> Receive:
        receive = Receive(seat, buffer, source, tag)
        self._mailboxes[seat.context, seat.rank].post(receive)
        if receive.ready and buffer is not None:
            self._scheduler.note_progress()
        return receive

    def meet(self, seat: Seat, occasion: Hashable, value: Any) -> dict[int, Attendance]:
        """Blocks until every member has come to the same occasion, and returns them by rank."""
        present = self._meetings[seat.context, occasion]
        present[seat.rank] = mine = Attendance(seat, present, value)
        if len(present) == len(seat.members):
            del self._meetings[seat.context, occasion]
            for attendance in present.values():
                attendance.endpoint.notify(attendance)
        mine.wait()
        return present

    def unreceived(self) -> Iterator[Send]:
        for mailbox in self._mailboxes.values():
            for queue in mailbox.arrived.values():
                yield from queue
