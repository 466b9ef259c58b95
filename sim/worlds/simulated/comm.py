"""The simulator's drop-in for mpi4py's Intracomm."""

from __future__ import annotations

import operator
import pickle
from typing import Any, NoReturn

from shardcheck.schema.errors import Unsupported
from shardcheck.sim.worlds.calls.buffers import message_bytes
from shardcheck.sim.worlds.calls.library import constant, loaded_mpi, mpi_error
from shardcheck.sim.worlds.calls.pairs import PointToPoint
from shardcheck.sim.worlds.calls.request import Transfer
from shardcheck.sim.worlds.simulated.network import Network, Seat


class SimulatedComm(PointToPoint):
    # MPICH's, over UCX.
    _largest_tag = 2**29 - 1

    def __init__(self, network: Network, seat: Seat) -> None:
        self._network, self._place, self._members = network, seat, seat.members
        self.rank, self.size = seat.rank, len(seat.members)
        self._collectives = 0
        self._freed = False

    def Get_rank(self) -> int:
        return self.rank

    def Get_size(self) -> int:
        return self.size

    def Barrier(self) -> None:
        self._meet("Barrier")

    barrier = Barrier

    def Bcast(self, buf: Any, root: int = 0) -> None:
        # Messages rather than a meeting: MPI lets root leave before the others have come.
        self._require_root(root)
        seat = self._seat._replace(context=(self._seat.context, "Bcast"))
        memory, turn = message_bytes(buf, writable=self.rank != root), self._next_turn()
        if self.rank != root:
            sent = self._network.receive(seat, memory, root, turn).wait()
            if sent and sent.size != memory.size:
                raise mpi_error("ERR_COUNT", f"Bcast of {sent.size} bytes into {memory.size}")
            return
        others = [rank for rank in range(self.size) if rank != root]
        for sending in [self._network.send(seat, memory, rank, turn, False) for rank in others]:
            sending.wait()

    def bcast(self, obj: Any, root: int = 0) -> Any:
        self._require_root(root)
        present = self._meet(("bcast", root), pickle.dumps(obj) if self.rank == root else None)
        return pickle.loads(present[root].value)

    def allgather(self, sendobj: Any) -> list[Any]:
        present = self._meet("allgather", pickle.dumps(sendobj))
        return [pickle.loads(present[rank].value) for rank in range(self.size)]

    def Dup(self, info: Any = None) -> SimulatedComm:
        self._meet("Dup")
        context = self._seat.context, self._collectives
        return SimulatedComm(self._network, self._seat._replace(context=context))

    Clone = Dup

    def Split(self, color: int = 0, key: int = 0) -> Any:
        color, key = operator.index(color), operator.index(key)
        if color < 0 and color != constant("UNDEFINED"):
            raise mpi_error("ERR_ARG", f"invalid color {color}")
        present = self._meet("Split", (color, key))
        if color == constant("UNDEFINED"):
            return loaded_mpi().COMM_NULL if loaded_mpi() else None
        # Whoever comes first sorts for all, so that a split is not quadratic in the ranks.
        if present[0].split is None:
            present[0].split = self._sort_into_parts({r: a.value for r, a in present.items()})
        rank, members = present[0].split[self.rank]
        context = self._seat.context, self._collectives, color
        return SimulatedComm(self._network, Seat(self._seat.endpoint, context, rank, members))

    def Free(self) -> None:
        self._place, self._freed = self._seat, True

    def free(self) -> None:
        self._freed = True

    def __bool__(self) -> bool:
        return not self._freed

    def __eq__(self, other: object) -> bool:
        return self is other or (not self and other is getattr(loaded_mpi(), "COMM_NULL", self))

    __hash__ = object.__hash__

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Lets `isinstance(comm, MPI.Comm)` hold. Compiled code looks at the real type."""
        return loaded_mpi().Intracomm if loaded_mpi() else type(self)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or (loaded_mpi() and not hasattr(loaded_mpi().Intracomm, name)):
            raise AttributeError(f"a communicator has no attribute {name!r}")
        raise Unsupported(f"the simulator has no comm.{name}: use the mpi world")

    @property
    def _seat(self) -> Seat:
        if self._freed:
            raise mpi_error("ERR_COMM", "invalid communicator: it was freed")
        return self._place

    def _post_send(self, buf: Any, dest: int, tag: int, synchronous: bool) -> Transfer:
        dest, tag = operator.index(dest), operator.index(tag)
        return self._network.send(self._seat, message_bytes(buf, False), dest, tag, synchronous)

    def _post_receive(self, buf: Any, source: int | None, tag: int | None) -> Transfer:
        source = None if source is None else operator.index(source)
        return self._network.receive(self._seat, message_bytes(buf, True), source, tag)

    def _post_probe(self, source: int | None, tag: int | None) -> Transfer:
        return self._network.receive(self._seat, None, source, tag)

    def _next_turn(self) -> int:
        self._collectives += 1
        return self._collectives

    def _meet(self, kind: Any, value: Any = None) -> Any:
        return self._network.meet(self._seat, (self._next_turn(), kind), value)

    def _require_root(self, root: int) -> None:
        if not 0 <= root < self.size:
            raise mpi_error("ERR_ROOT", f"invalid root {root} among {self.size} ranks")

    def _sort_into_parts(self, wishes: dict[int, tuple[int, int]]) -> dict[int, Any]:
        """For each old rank, its new rank and its part's members."""
        parts: dict[int, list[int]] = {}
        for rank in sorted(wishes, key=lambda rank: (wishes[rank][1], rank)):
            parts.setdefault(wishes[rank][0], []).append(rank)
        places = {}
        for part in parts.values():
            members = tuple(self._members[rank] for rank in part)
            places.update({old: (new, members) for new, old in enumerate(part)})
        return places
