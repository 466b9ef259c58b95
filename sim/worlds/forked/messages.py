"""What a Gloo rank tells the driver."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

# By a process group's name and members: how many collectives this rank has started on it.
Counts: TypeAlias = Mapping[tuple[str, tuple[int, ...]], int]


@dataclass(frozen=True)
class Ended:
    # The pickled result or Failure.
    end: bytes
    counts: Counts


@dataclass(frozen=True)
class Glimpse:
    frames: tuple[str, ...]
    counts: Counts
    # Inside a call of torch, with no thread ready to run.
    is_asleep: bool
    # Processor time so far: of the rank's own thread, and of torch's threads.
    own_nanoseconds: int
    helper_seconds: float
