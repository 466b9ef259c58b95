"""Runs a job on simulated ranks, in this process."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from shardcheck.sim.worlds.base import (
    DEFAULT_TIMEOUT,
    Abandoned,
    Failure,
    Job,
    Outcome,
    World,
    describe_open_request,
    describe_unreceived,
    run_program,
)
from shardcheck.sim.worlds.calls.library import loaded_mpi
from shardcheck.sim.worlds.calls.request import as_mpi_request
from shardcheck.sim.worlds.simulated.comm import SimulatedComm
from shardcheck.sim.worlds.simulated.network import Network, Seat
from shardcheck.sim.worlds.simulated.scheduler import Scheduler, SimulatedRank


class SimulatedWorld(World):
    """Has no deadline, so that a debugger can stop in a rank for as long as it likes."""

    name = "sim"

    def __init__(self, on_switch: Callable[[int], None] | None = None) -> None:
        """`on_switch` hears which rank is about to run, so that a supervisor can blame it."""
        self._on_switch = on_switch

    def run(self, job: Job, timeout: float = DEFAULT_TIMEOUT) -> Outcome:
        had_mpi = loaded_mpi()
        with as_mpi_request():
            outcome = self._simulate(job)
        # A subject that imported mpi4py midway changed the wildcards' values under the run.
        return outcome if loaded_mpi() is had_mpi else self.run(job)

    def _simulate(self, job: Job) -> Outcome:
        scheduler = Scheduler(job.schedule, self._on_switch)
        network, ranks = Network(scheduler), {}
        seats: dict[int, Seat] = {}
        ends: dict[int, Any] = {}

        def body(number: int) -> None:
            with suppress(Abandoned):
                comm = SimulatedComm(network, seats[number])
                end = run_program(job.program, comm, job.payloads[number])
                if not scheduler.closed:
                    ends[number] = end

        for context, members in enumerate(map(tuple, job.groups)):
            for place, number in enumerate(members):
                ranks[number] = SimulatedRank(scheduler, number, partial(body, number))
                seats[number] = Seat(ranks[number], context, place, members)
        try:
            scheduler.run()
            failures = {rank: end for rank, end in ends.items() if isinstance(end, Failure)}
            return Outcome(
                results={rank: end for rank, end in ends.items() if rank not in failures},
                failures=failures,
                stalls={number: ranks[number].stall() for number in ranks if number not in ends},
                leftovers=[
                    *(
                        (message.endpoint.number, describe_unreceived(message.pending()))
                        for message in network.unreceived()
                    ),
                    *(
                        (number, describe_open_request(transfer.pending()))
                        for number in ends
                        for transfer in ranks[number].open_transfers
                    ),
                ],
            )
        finally:
            scheduler.closed = True
            for rank in ranks.values():
                if rank.greenlet:
                    rank.greenlet.throw(Abandoned)
