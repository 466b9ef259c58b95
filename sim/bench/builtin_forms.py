"""The builtin ops on distributed tensors, whose operands are wrapped before the timing starts."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from shardcheck.sim.bench.entries import Entry, Form, Former, connected
from shardcheck.sim.subjects.builtin_tensors import ON_TENSORS, on_blocks


@contextmanager
def former(entry: Entry, comm: Any) -> Iterator[Former]:
    def form(operands: Sequence[Any], out: None, args: Mapping[str, Any]) -> Form:
        tensors = on_blocks(lambda *wrapped: wrapped, group, *operands)
        return Form(partial(ON_TENSORS[entry.op], *tensors, **args))

    with connected(entry, comm) as group:
        yield form
