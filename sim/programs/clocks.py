"""The `time` module as a simulated rank sees it: a sleep takes no time, but the clocks count it."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable

from shardcheck.sim.worlds.base import is_users_own
from shardcheck.sim.worlds.simulated.rank import current_rank

_CLOCKS = ("time", "perf_counter", "monotonic")
# A rank that has polled so often in vain may be waiting for a time limit, so its clock runs fast.
_HURRY_AFTER, _HURRY_SECONDS = 1000, 0.01


def install_clocks(rate: float) -> None:
    """At a `rate` above 1 every duration comes out longer, which tells a time from a race."""
    real_sleep = time.sleep

    def sleep(seconds: float, /) -> None:
        rank, caller = current_rank(), sys._getframe(1).f_code.co_filename
        # A library, or a rank with threads, waits for something that the simulator does not see.
        if not rank or not is_users_own(caller) or threading.active_count() > 1 or not seconds >= 0:
            real_sleep(seconds)
        else:
            rank.sleep(float(seconds))

    time.sleep = sleep  # type: ignore[assignment]
    for name in _CLOCKS:
        clock = _virtual(getattr(time, name), rate)
        setattr(time, name, clock)
        setattr(time, f"{name}_ns", lambda clock=clock: int(1e9 * clock()))


def _virtual(real: Callable[[], float], rate: float) -> Callable[[], float]:
    start = real()

    def read() -> float:
        rank = current_rank()
        if rank and rank.polls > _HURRY_AFTER:
            rank.clock += _HURRY_SECONDS
        return start + rate * (real() - start + (rank.clock if rank else 0))

    return read
