"""mpi4py's collectives on objects. Each rank pickles and unpickles among its own modules."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from typing import Any

from shardcheck.sim.worlds.calls.buffers import Pickled
from shardcheck.sim.worlds.simulated import rounds
from shardcheck.sim.worlds.simulated.collectives import SUM, checked_root
from shardcheck.sim.worlds.simulated.context import Seat
from shardcheck.sim.worlds.simulated.meetings import Meeting, Part, Terms
from shardcheck.sim.worlds.simulated.reductions import as_op, fold, op_setting, prefix


class ObjectCollectives:
    @property
    def _seat(self) -> Seat:
        raise NotImplementedError

    def barrier(self) -> None:
        Part(self._seat, Terms("Barrier")).outcome()

    def bcast(self, obj: Any, root: int = 0) -> Any:
        terms = Terms("bcast", rounds.broadcast, checked_root(self._seat, root))
        meeting = self._meet(terms, [obj] if self._seat.rank == root else [])
        return pickle.loads(meeting.parts[root].value[0])

    def gather(self, sendobj: Any, root: int = 0) -> list[Any] | None:
        terms = Terms("gather", rounds.gather, checked_root(self._seat, root))
        meeting = self._meet(terms, [sendobj])
        return _column(meeting, 0) if self._seat.rank == root else None

    def scatter(self, sendobj: Any, root: int = 0) -> Any:
        seat = self._seat
        terms = Terms("scatter", rounds.scatter, checked_root(seat, root))
        given = one_each(sendobj, len(seat.context.members)) if seat.rank == root else []
        return pickle.loads(self._meet(terms, given).parts[root].value[seat.rank])

    def allgather(self, sendobj: Any) -> list[Any]:
        return _column(self._meet(Terms("allgather", rounds.all_gather), [sendobj]), 0)

    def alltoall(self, sendobj: Any) -> list[Any]:
        given = one_each(sendobj, len(self._seat.context.members))
        return _column(self._meet(Terms("alltoall", rounds.all_to_all), given), self._seat.rank)

    def reduce(self, sendobj: Any, op: Any = SUM, root: int = 0) -> Any:
        terms = Terms("reduce", rounds.reduce, checked_root(self._seat, root))
        meeting, combine = self._reduce(terms, sendobj, op)
        return pickle.loads(fold(meeting.values, combine)[0]) if self._seat.rank == root else None

    def allreduce(self, sendobj: Any, op: Any = SUM) -> Any:
        meeting, combine = self._reduce(Terms("allreduce", rounds.all_reduce), sendobj, op)
        return pickle.loads(meeting.once("total", lambda: fold(meeting.values, combine))[0])

    def scan(self, sendobj: Any, op: Any = SUM) -> Any:
        meeting, combine = self._reduce(Terms("scan", rounds.scan), sendobj, op)
        return pickle.loads(prefix(meeting, self._seat.rank + 1, combine)[0])

    def exscan(self, sendobj: Any, op: Any = SUM) -> Any:
        meeting, combine = self._reduce(Terms("exscan", rounds.scan), sendobj, op)
        rank = self._seat.rank
        return pickle.loads(prefix(meeting, rank, combine)[0]) if rank else None

    def _meet(self, terms: Terms, objects: Sequence[Any]) -> Meeting:
        pickles = [Pickled.of(obj) for obj in objects]
        part = Part(self._seat, terms, pickles, list(map(len, pickles)))
        part.outcome()
        return part.meeting

    def _reduce(self, terms: Terms, obj: Any, op: Any) -> tuple[Meeting, Callable[..., Any]]:
        op = as_op(op)

        def combine(x: list[bytes], y: list[bytes]) -> list[bytes]:
            # On fresh copies, since an op may change its operands.
            return [Pickled.of(op(pickle.loads(x[0]), pickle.loads(y[0])))]

        return self._meet(terms._replace(settings=(op_setting(op),)), [obj]), combine


def one_each(objects: Any, count: int) -> list[Any]:
    listed = [None] * count if objects is None else list(objects)
    if len(listed) != count:
        raise ValueError(f"expecting {count} items, got {len(listed)}")
    return listed


def _column(meeting: Meeting, i: int) -> list[Any]:
    return [pickle.loads(pickles[i]) for pickles in meeting.values]
