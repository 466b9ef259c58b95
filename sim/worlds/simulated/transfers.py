"""Sends and receives, and the memory that they own until their rank sees them complete."""

from __future__ import annotations

import sys

from shardcheck.schema.dtypes import HostArray
from shardcheck.sim.worlds.base import Misuse, Pending
from shardcheck.sim.worlds.calls.buffers import Buffer
from shardcheck.sim.worlds.calls.elements import PICKLE, Element
from shardcheck.sim.worlds.calls.library import mpi_error
from shardcheck.sim.worlds.calls.request import Envelope, Origin, Transfer, outermost_call
from shardcheck.sim.worlds.simulated.context import Seat
from shardcheck.sim.worlds.simulated.rank import SimulatedRank
from shardcheck.sim.worlds.simulated.schedule import NO_POISON


class Loan:
    """Memory that MPI owns. A receive buffer holds poison meanwhile."""

    __slots__ = ("before", "memory", "poison", "receives")

    def __init__(self, memory: HostArray, poison: int | None = None) -> None:
        self.memory, self.before, self.receives = memory, memory.tobytes(), poison is not None
        self.poison = None if poison == NO_POISON else poison
        if self.poison is not None:
            memory.fill(self.poison)

    def is_changed(self) -> bool:
        now = self.memory.tobytes()
        return now != (self.before if self.poison is None else bytes([self.poison]) * len(now))

    def restore(self, start: int = 0) -> None:
        if self.poison is not None and start < len(self.before):
            self.memory.data[start:] = self.before[start:]


class SimulatedTransfer(Transfer):
    endpoint: SimulatedRank
    # When it completes, by the virtual clock.
    time = 0.0
    loans: tuple[Loan, ...] = ()
    is_collected = is_cancelled = False

    def __init__(self, seat: Seat, depth: int = 2) -> None:
        """So many frames above this one are surely ours, and each that is looked at costs."""
        self.seat, self.endpoint = seat, seat.endpoint
        self.origin = Origin.of_call(outermost_call(sys._getframe(depth)))
        self.endpoint.open_transfers[self] = None

    def release(self) -> None:
        self.endpoint.open_transfers.pop(self, None)
        self.loans = ()

    def cancel(self) -> None:
        """MPI lets an attempt to cancel fail."""

    def describe(self) -> str:
        """For a timeline."""
        return ""

    def peers(self) -> object:
        """For a trace's hash."""
        return None

    def changed_loan(self) -> Loan | None:
        for loan in self.loans:
            if loan.is_changed():
                return loan
        return None

    def changed_buffer(self, loan: Loan, where: str) -> Misuse:
        rank, origin = self.endpoint.number, self.origin
        kind = "receive" if loan.receives else "send"
        message = (
            f"buffer changed while a request owns it: on rank {rank}, the {kind} buffer of "
            f"{origin.call} at {origin.line} was written {where}"
        )
        return Misuse("wrong", "buffer", message, (rank,))

    def _require_untouched(self, changed: Loan | None = None) -> None:
        if loan := changed or self.changed_loan():
            here = Origin.here()
            where = f"before it completed in {here.call} at {here.line}"
            self.endpoint.halt(self.changed_buffer(loan, where))


class Send(SimulatedTransfer):
    # When its first byte arrives, and how long the rest takes.
    arrival = duration = 0.0
    _changed: Loan | None = None

    def __init__(self, seat: Seat, buffer: Buffer, dest: int, tag: int, carried: bool) -> None:
        super().__init__(seat, depth=5)
        self.size, self.element, self.dest, self.tag = buffer.memory.size, buffer.element, dest, tag
        self.data: bytes | None = None
        self.start = self.time = self.arrival = seat.endpoint.clock
        if carried:
            loan = Loan(buffer.memory)
            self.data, self.loans = loan.before, (loan,)

    def fits(self, receive: Receive) -> bool:
        return receive.tag is None or receive.tag == self.tag

    def be_taken(self, when: float) -> None:
        if not self.ready:
            self.endpoint.notify(self, max(self.time, when))
        if self.loans:
            # It may have been put back by the time that its rank asks.
            self._changed = self.changed_loan()

    def collect(self) -> None:
        if not self.is_collected:
            self.is_collected = True
            self.endpoint.see_complete(self)
            self._require_untouched(self._changed)
            self.loans = ()

    def peers(self) -> object:
        return self.dest, self.tag

    def describe(self) -> str:
        peer = self.seat.context.members[self.dest]
        return f"{self.element.amount(self.size)} to rank {peer}, tag {self.tag}"

    def pending(self) -> Pending:
        peer = (self.seat.context.members[self.dest],)
        return Pending("send", peer, self.tag, self.origin.call, self.origin.line)


class Receive(SimulatedTransfer):
    """With no buffer it is a probe, which leaves the message where it is unless it `claims` it."""

    message: Send | None = None
    # Its place among the receives that wait in a mailbox.
    turn = 0

    def __init__(
        self, seat: Seat, buffer: Buffer | None, source: int | None, tag: int | None, claims: bool
    ) -> None:
        super().__init__(seat, depth=3)
        self.buffer, self.source, self.tag, self.claims = buffer, source, tag, claims
        self.start, network = seat.endpoint.clock, seat.endpoint.network
        if buffer is not None and network.carries(
            buffer.memory, buffer.memory.size, buffer.element
        ):
            self.loans = (Loan(buffer.memory, network.scheduler.schedule.poison),)

    def fits(self, send: Send) -> bool:
        return self.tag is None or self.tag == send.tag

    def take(self, send: Send) -> bool:
        """Whether the message is used up."""
        self.message = send
        self.endpoint.notify(self, send.arrival + send.duration)
        if self.buffer is not None:
            send.be_taken(self.start)
        return self.claims

    def collect(self) -> Envelope | None:
        send = self.message
        if not self.is_collected:
            self.is_collected = True
            self.endpoint.see_complete(self)
            self._require_untouched()
            self._fill()
        return Envelope(send.seat.rank, send.tag, send.size) if send else Envelope.of_cancelled()

    def cancel(self) -> None:
        if not self.ready:
            self.seat.context.mailboxes[self.seat.rank].withdraw(self)
            self.is_cancelled = True
            self.endpoint.notify(self, 0.0)

    def release(self) -> None:
        if self.ready:
            self.collect()
        elif self.buffer is None:
            self.cancel()
            super().release()

    def peers(self) -> object:
        return self.message and (self.message.seat.rank, self.message.tag)

    def describe(self) -> str:
        if (send := self.message) is None:
            return "cancelled" if self.is_cancelled else f"for {self.pending()}"
        return f"{send.element.amount(send.size)} from rank {send.endpoint.number}, tag {send.tag}"

    def pending(self) -> Pending:
        peers = () if self.source is None else (self.seat.context.members[self.source],)
        call, line = self.origin.call, self.origin.line
        return Pending("probe" if self.buffer is None else "receive", peers, self.tag, call, line)

    def _fill(self) -> None:
        send, buffer, loans, self.loans = self.message, self.buffer, self.loans, ()
        if buffer is None:
            return
        data = send.data if send and send.size <= buffer.memory.size else None
        for loan in loans:
            loan.restore(len(data or b""))
        if send and send.size and send.element.clashes_with(buffer.element):
            text = f"mistyped message: {self._both_ends(send, buffer.element, buffer.memory.size)}"
            ranks = tuple(sorted({self.endpoint.number, send.endpoint.number}))
            self.endpoint.halt(Misuse("wrong", "type", text, ranks))
        if send and send.size > buffer.memory.size:
            ends = self._both_ends(send, buffer.element, buffer.memory.size)
            if buffer.element is PICKLE:
                ends += "; give irecv a longer buffer, or use recv"
            raise mpi_error("ERR_TRUNCATE", f"message truncated: {ends}")
        if data:
            buffer.memory.data[: len(data)] = data

    def _both_ends(self, send: Send, element: Element, room: int) -> str:
        return (
            f"rank {send.endpoint.number} sends {send.element.amount(send.size)} in "
            f"{send.origin.call} at {send.origin.line}, but rank {self.endpoint.number} expects "
            f"{element.amount(room)} in {self.origin.call} at {self.origin.line}"
        )


def require_true_label(rank: SimulatedRank, element: Element, reduces: bool = False) -> None:
    """A datatype that belies its array miscounts it, and a reduction misreads it."""
    if element.held is not None and (reduces or element.held.itemsize != element.dtype.itemsize):
        here = Origin.here()
        text = (
            f"mistyped buffer: rank {rank.number} passes an array of {element.held} as "
            f"{element.name} to {here.call} at {here.line}"
        )
        rank.halt(Misuse("wrong", "type", text, (rank.number,)))
