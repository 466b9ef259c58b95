"""Reads what worker processes print, and keeps the end of it."""

import os
import selectors
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Hashable, Iterable
from contextlib import suppress

# Room for Python's traceback and, after it, the C one that Open MPI adds.
_KEPT_BYTES = 65536
# A subject that prints without end must not bury its own verdict.
_MOST_ECHOED_BYTES = 2**20


class OutputPump:
    def __init__(self, echo: bool) -> None:
        self.echo = echo
        self._selector = selectors.DefaultSelector()
        self._tails: defaultdict[Hashable, bytes] = defaultdict(bytes)
        self._echoed = 0
        self._open: set[int | None] = set()
        self._stopping = False
        self._thread = threading.Thread(target=self._pump, daemon=True)
        self._thread.start()

    def add(self, source: int | None, descriptor: int) -> None:
        """Takes a descriptor over. Source None is the launcher, whose banners are not echoed."""
        self._open.add(source)
        self._selector.register(descriptor, selectors.EVENT_READ, source)

    def tail(self, source: int | None) -> str:
        return self._tails[source].decode(errors="replace").strip()

    def last_words(self, source: int) -> str:
        """The tail of a process that has ended."""
        end = time.monotonic() + 1
        while source in self._open and time.monotonic() < end:
            time.sleep(0.001)
        return self.tail(source)

    def forget(self, sources: Iterable[int]) -> None:
        for source in sources:
            self._tails.pop(source, None)

    def finish(self) -> None:
        """Reads what is left, once the processes have ended."""
        self._stopping = True
        self._thread.join()
        # Bounded, since a process that a subject started may still be printing.
        for _ in range(256):
            self._read(0)
        for key in list(self._selector.get_map().values()):
            os.close(key.fd)
        self._selector.close()

    def _pump(self) -> None:
        while not self._stopping:
            self._read(0.05)

    def _read(self, timeout: float) -> None:
        for key, _ in self._selector.select(timeout):
            data = b""
            with suppress(OSError):
                data = os.read(key.fd, 65536)
            if not data:
                self._selector.unregister(key.fd)
                os.close(key.fd)
                self._open.discard(key.data)
                continue
            self._tails[key.data] = (self._tails[key.data] + data)[-_KEPT_BYTES:]
            if self.echo and key.data is not None and self._echoed <= _MOST_ECHOED_BYTES:
                self._echoed += len(data)
                cut = "\n[the ranks' further output is hidden]\n" * (
                    self._echoed > _MOST_ECHOED_BYTES
                )
                with suppress(OSError, ValueError):
                    print(data.decode(errors="replace"), end=cut, file=sys.stdout, flush=True)
