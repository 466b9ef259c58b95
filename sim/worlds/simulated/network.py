"""Messages, as unkind as MPI allows: late, unbuffered, and in any order between senders."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from shardcheck.gpu.devices.shapes import Hollow
from shardcheck.schema.cluster import Cluster
from shardcheck.schema.dtypes import HostArray
from shardcheck.sim.worlds.base import Failure, Misuse
from shardcheck.sim.worlds.calls.buffers import Buffer
from shardcheck.sim.worlds.calls.elements import PICKLE, Element
from shardcheck.sim.worlds.simulated.context import Context, Mailbox, Seat
from shardcheck.sim.worlds.simulated.costs import Costs
from shardcheck.sim.worlds.simulated.faults import Faults
from shardcheck.sim.worlds.simulated.meetings import Meeting
from shardcheck.sim.worlds.simulated.schedule import Schedule
from shardcheck.sim.worlds.simulated.scheduler import MANY_RANKS, Patience, Scheduler
from shardcheck.sim.worlds.simulated.tracer import STEP, Tracer
from shardcheck.sim.worlds.simulated.transfers import Receive, Send, require_true_label

# Headers and counts steer a program, so even a run of shapes only carries messages this short.
SHAPES_ONLY_BYTES = 256


@dataclass(frozen=True)
class Conditions:
    """How a job is simulated. Without a schedule, the job's seed decides."""

    schedule: Schedule | None = None
    faults: Faults = field(default_factory=Faults)
    cluster: Cluster | None = None
    shapes_only: bool = False
    name_of_world: str = "comm"
    patience: Patience = field(default_factory=Patience)
    # Hears which rank is about to run, so that a supervisor can blame it.
    on_switch: Callable[[int], None] | None = None


class Network:
    def __init__(self, conditions: Conditions, schedule: Schedule, ranks: int, traced: bool):
        if ranks > MANY_RANKS and schedule.order == "timed" and not conditions.cluster:
            schedule = replace(schedule, order="any")
        self.scheduler = Scheduler(schedule, ranks, conditions.patience)
        self.faults, self.on_switch = conditions.faults, conditions.on_switch
        self.costs = Costs(conditions.cluster, ranks) if conditions.cluster else None
        self.tracer = Tracer(is_modelled=bool(self.costs)) if traced else None
        self.is_timed = schedule.order == "timed"
        self.contexts: list[Context] = []
        # The rank that ended the run, and why.
        self.halted: tuple[int, Failure | Misuse] | None = None
        # Whether a rank gave up waiting, which leaves messages behind through no fault of its own.
        self.has_missed_deadline = False
        self._shapes_only, self._buffered_share = conditions.shapes_only, schedule.buffered_share

    def new_context(self, members: tuple[int, ...], name: str) -> Context:
        self.contexts.append(Context(members, name))
        return self.contexts[-1]

    def carries(self, memory: HostArray, size: int, element: Element) -> bool:
        """Whether data moves, in messages of `size` bytes."""
        if type(memory) is Hollow:
            return False
        return not self._shapes_only or size <= SHAPES_ONLY_BYTES or element is PICKLE

    def buffers(self) -> bool:
        share = self._buffered_share
        return share == 1 or (share > 0 and self.scheduler.random.random() < share)

    def send(self, seat: Seat, buffer: Buffer, dest: int, tag: int, synchronous: bool) -> Send:
        rank, context = seat.endpoint, seat.context
        rank.start_call()
        if buffer.is_counted:
            require_true_label(rank, buffer.element)
        memory, element, _ = buffer
        send = Send(seat, buffer, dest, tag, self.carries(memory, memory.size, element))
        send.ready = not synchronous and self.buffers()
        link = rank.number, context.members[dest]
        if self.tracer:
            self.tracer.started(send)
        if self.costs:
            send.arrival, send.duration = self.costs.depart(*link, send.size, rank.clock)
            send.time = send.arrival + send.duration
        elif self.tracer:
            send.arrival += STEP
        mailbox = context.mailboxes[dest]
        mailbox.under_way.setdefault(seat.rank, []).append(send)
        task = partial(self._deliver, mailbox, seat.rank, link[1])
        if self.faults.slow_links and (delay := self.faults.slow_links.get(frozenset(link))):
            send.arrival += delay
            self.scheduler.at(send.arrival, task)
        else:
            self.scheduler.soon(task, link, send.arrival)
        return send

    def receive(
        self, seat: Seat, buffer: Buffer | None, source: int | None, tag: int | None, claims: bool
    ) -> Receive:
        receive = self.start_receive(seat, buffer, source, tag, claims)
        seat.context.mailboxes[seat.rank].post(receive)
        if receive.ready and claims:
            self.scheduler.note_progress()
        return receive

    def start_receive(
        self, seat: Seat, buffer: Buffer | None, source: int | None, tag: int | None, claims: bool
    ) -> Receive:
        if buffer is None:
            return Receive(seat, None, source, tag, claims)
        seat.endpoint.start_call()
        if buffer.is_counted:
            require_true_label(seat.endpoint, buffer.element)
        receive = Receive(seat, buffer, source, tag, claims)
        if self.tracer:
            self.tracer.started(receive)
        return receive

    def halt(self, rank: int, cause: Failure | Misuse) -> None:
        self.halted, self.scheduler.is_halted = self.halted or (rank, cause), True

    def unreceived(self) -> Iterator[Send]:
        for context in self.contexts:
            for mailbox in context.mailboxes.values():
                for queue in mailbox.arrived.values():
                    yield from queue

    def unfinished_meetings(self) -> Iterator[Meeting]:
        for context in self.contexts:
            yield from context.meetings.values()

    def _deliver(self, mailbox: Mailbox, source: int, dest: int) -> None:
        send = mailbox.next_from(source)
        if self.costs and self.is_timed:
            send.arrival = self.costs.admit(dest, send.arrival, send.duration)
        mailbox.deliver(send)
