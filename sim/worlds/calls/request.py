"""mpi4py's Request, over transfers that a world provides."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple, Protocol

from shardcheck.sim.worlds.base import Pending, short_path
from shardcheck.sim.worlds.calls.library import constant, loaded_mpi

_WORLDS = str(Path(__file__).parent.parent)


class Envelope(NamedTuple):
    source: int
    tag: int
    size: int

    def fill(self, status: Any) -> None:
        if status is not None:
            status.Set_source(self.source)
            status.Set_tag(self.tag)
            status.Set_elements(loaded_mpi().BYTE, self.size)


class Origin(NamedTuple):
    """The MPI call that a subject is making, and from where."""

    call: str
    file: str
    number: int

    @classmethod
    def here(cls, start: FrameType | None = None) -> Origin:
        frame, call = start or sys._getframe(1), ""
        while frame.f_code.co_filename.startswith(_WORLDS) and frame.f_back:
            frame, call = frame.f_back, frame.f_code.co_name
        return cls(call, frame.f_code.co_filename, frame.f_lineno)

    @property
    def line(self) -> str:
        return f"{short_path(self.file)}:{self.number}"


class Endpoint(Protocol):
    """One rank's way of waiting."""

    def block(self, transfers: Sequence[Any]) -> None:
        """Returns once one of them is ready."""

    def poll(self, transfers: Sequence[Any]) -> None:
        """Lets the world move on a little."""

    def choose(self, options: Sequence[int]) -> int:
        """One of several answers that MPI allows."""


class Transfer(ABC):
    """A send, receive, probe or collective that has been started."""

    endpoint: Endpoint
    ready = False

    @abstractmethod
    def collect(self) -> Envelope | None:
        """Takes effect for its rank, which has now seen it complete. May raise its error."""

    @abstractmethod
    def cancel(self) -> None:
        """Completes it without effect, if it has not been matched."""

    @abstractmethod
    def release(self) -> None:
        """Its rank will not ask about it again."""

    @abstractmethod
    def pending(self) -> Pending: ...

    def wait(self) -> Envelope | None:
        if not self.ready:
            self.endpoint.block([self])
        return self.collect()


class Request:
    def __init__(
        self, transfer: Transfer | None = None, decode: Callable[[Envelope], Any] | None = None
    ) -> None:
        self._transfer, self._decode = transfer, decode

    def __bool__(self) -> bool:
        return self._transfer is not None

    def wait(self, status: Any = None) -> Any:
        transfer, self._transfer = self._transfer, None
        envelope = transfer.wait() if transfer else None
        if envelope is None:
            return None
        envelope.fill(status)
        return self._decode(envelope) if self._decode else None

    def Wait(self, status: Any = None) -> bool:
        self.wait(status)
        return True

    def Get_status(self, status: Any = None) -> bool:
        if self._transfer:
            self._transfer.endpoint.poll([self._transfer])
        if self._transfer and self._transfer.ready and (envelope := self._transfer.collect()):
            envelope.fill(status)
        return self._transfer is None or self._transfer.ready

    def test(self, status: Any = None) -> tuple[bool, Any]:
        return (True, self.wait(status)) if self.Get_status() else (False, None)

    def Test(self, status: Any = None) -> bool:
        return self.test(status)[0]

    def Cancel(self) -> None:
        if self._transfer:
            self._transfer.cancel()

    def Free(self) -> None:
        transfer, self._transfer = self._transfer, None
        if transfer:
            transfer.release()

    cancel, free = Cancel, Free

    @classmethod
    def waitall(cls, requests: Sequence[Request], statuses: list[Any] | None = None) -> list[Any]:
        if statuses is not None:
            statuses += [loaded_mpi().Status() for _ in range(len(requests) - len(statuses))]
        return [
            request.wait(statuses[i] if statuses else None) if request else None
            for i, request in enumerate(requests)
        ]

    @classmethod
    def Waitall(cls, requests: Sequence[Request], statuses: list[Any] | None = None) -> bool:
        cls.waitall(requests, statuses)
        return True

    @classmethod
    def Testall(cls, requests: Sequence[Request], statuses: list[Any] | None = None) -> bool:
        active = _active(requests)
        return len(_ready(active, block=False)) == len(active) and cls.Waitall(requests, statuses)

    @classmethod
    def waitany(cls, requests: Sequence[Request], status: Any = None) -> tuple[int, Any]:
        if not (active := _active(requests)):
            return constant("UNDEFINED"), None
        ready = _ready(active, block=True)
        index = active[ready[0]].endpoint.choose(ready)
        return index, requests[index].wait(status)

    @classmethod
    def Waitany(cls, requests: Sequence[Request], status: Any = None) -> int:
        return cls.waitany(requests, status)[0]

    @classmethod
    def Testany(cls, requests: Sequence[Request], status: Any = None) -> tuple[int, bool]:
        if (active := _active(requests)) and not _ready(active, block=False):
            return constant("UNDEFINED"), False
        return cls.Waitany(requests, status), True

    @classmethod
    def Waitsome(
        cls, requests: Sequence[Request], statuses: list[Any] | None = None
    ) -> list[int] | None:
        return cls._finish_some(requests, statuses, block=True)

    @classmethod
    def Testsome(
        cls, requests: Sequence[Request], statuses: list[Any] | None = None
    ) -> list[int] | None:
        return cls._finish_some(requests, statuses, block=False)

    @classmethod
    def _finish_some(
        cls, requests: Sequence[Request], statuses: list[Any] | None, block: bool
    ) -> list[int] | None:
        if not (active := _active(requests)):
            return None
        ready = _ready(active, block)
        cls.waitall([requests[i] for i in ready], statuses)
        return ready


def _active(requests: Sequence[Request]) -> dict[int, Transfer]:
    # A null request may be the library's own MPI.REQUEST_NULL.
    return {i: r._transfer for i, r in enumerate(requests) if r and r._transfer}


def _ready(active: dict[int, Transfer], block: bool) -> list[int]:
    transfers = list(active.values())
    if transfers and not block:
        transfers[0].endpoint.poll(transfers)
    elif transfers and not any(transfer.ready for transfer in transfers):
        transfers[0].endpoint.block(transfers)
    return [i for i, transfer in active.items() if transfer.ready]


@contextmanager
def as_mpi_request() -> Iterator[None]:
    """Makes `MPI.Request.Waitall(...)` in a subject reach this class; the real one refuses it."""
    mpi = loaded_mpi()
    if mpi is None:
        yield
        return
    real, mpi.Request = mpi.Request, Request
    try:
        yield
    finally:
        mpi.Request = real
