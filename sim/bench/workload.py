"""A workload: the inputs of one benchmark point, the same for every subject."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from shardcheck.gpu.devices import Array, Device, get_device
from shardcheck.schema.dtypes import HostArray
from shardcheck.sim.bench.entries import Entry, Former
from shardcheck.sim.bench.ranks import on_real_ranks
from shardcheck.sim.bench.turns import Measured, Trial, time_in_turns

INPUT_CHANGED = "the input was changed"


class Workload(ABC):
    ranks: int
    dtype: str
    device: str
    # What bandwidths are counted in.
    bytes: int
    name: str
    # From algorithm bandwidth to that of a link, as in nccl-tests.
    bus_factor: float | None = None

    @abstractmethod
    def measure(self, entries: Sequence[Entry], seconds: float, timeout: float) -> list[Measured]:
        """One for each entry, and then the controls'. Raises RanksFailed."""


class SelfVerifying(Workload):
    """Each rank makes its own inputs and what it expects, so that no array crosses to it."""

    @abstractmethod
    def trial_maker(self, comm: Any) -> Callable[[Former], Trial]: ...

    def measure(self, entries: Sequence[Entry], seconds: float, timeout: float) -> list[Measured]:
        program = partial(self._on_rank, entries, seconds)
        measured: list[Measured] = on_real_ranks(program, self.ranks, self.device, timeout)[0]
        return measured

    def _on_rank(self, entries: Sequence[Entry], seconds: float, comm: Any) -> list[Measured]:
        make = self.trial_maker(comm)
        with ExitStack() as opened:
            trials = [make(opened.enter_context(entry.open(comm))) for entry in entries]
            measured = time_in_turns(comm, get_device(self.device), trials, self.bytes, seconds)
        return [] if comm.rank else measured


def changed_input(device: Device, copies: Sequence[tuple[Array, HostArray]]) -> str | None:
    """`copies` are the arrays that a subject was given, each with its source."""
    is_intact = all(device.to_host(copy).tobytes() == source.tobytes() for copy, source in copies)
    return None if is_intact else INPUT_CHANGED
