"""For code around the collectives: one rank's error becomes an error on all."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from shardcheck.gpu.call import Call
from shardcheck.gpu.group import RESHARD_CHECK_TAG, Group
from shardcheck.gpu.work import Work


@contextmanager
def agreeing(group: Group, name: str, members: Sequence[int] | None = None) -> Iterator[Call]:
    """Raises on every rank if the body raises on any, or if what it passes to `same` differs."""
    call = Call(group, name)
    if members is not None:
        call.restrict(members, RESHARD_CHECK_TAG)
    with call.checking():
        yield call
    Work(call, call.agree()).wait()


def refuse(group: Group, problem: Exception) -> Work[None]:
    """Stands in for this rank's next collective on the group, which then fails on every rank."""
    call = Call(group, "a refusal")
    with call.checking():
        raise problem
    return Work(call, call.agree())
