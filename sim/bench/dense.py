"""The dense collectives' workloads: sums of small integers, so that every result is exact.

An input is rows of equal length laid end to end, and each row repeats with a prime period. The
reference then runs on one period, whatever the size.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from shardcheck.gpu.devices import Array, get_device
from shardcheck.gpu.devices.base import as_bytes
from shardcheck.schema.dtypes import DTYPES, HostArray
from shardcheck.schema.sizes import show_size
from shardcheck.sim.bench.entries import Former
from shardcheck.sim.bench.turns import Trial
from shardcheck.sim.bench.workload import SelfVerifying
from shardcheck.sim.bounds import EXACT
from shardcheck.sim.compare import compare
from shardcheck.sim.on_rank import to_host
from shardcheck.sim.ops.base import DEFAULT_ARGUMENTS, GroupOp

_PERIOD = 4099
_POISON = 0x7E
# No sum may pass what int8 or bfloat16 holds exactly.
_LARGEST_NARROW_SUM, _LARGEST_VALUE = 127, 1000
_ONE_PATH = ("reduce", "broadcast", "scan", "send_recv")


class DenseWorkload(SelfVerifying):
    def __init__(self, op: GroupOp, ranks: int, dtype: str, device: str, size: int) -> None:
        """`size` is that of the largest buffer on a rank, and is rounded to whole rows."""
        self.ranks, self.dtype, self.device, self._reference = ranks, dtype, device, op.reference
        self._rows, counts = _rows_and_counts(op.name, ranks)
        ring = [(rank + 1) % ranks for rank in range(ranks)]
        known = {**DEFAULT_ARGUMENTS, "counts": counts, "destinations": ring}
        self._args = {name: known[name] for name in op.keywords}
        most = sum(self._rows) if "gather" in op.name else max(self._rows)
        row_bytes = most * DTYPES[dtype].itemsize
        self._length = max(1, size // row_bytes) if most else 0
        self.bytes = self._length * row_bytes
        self.name = f"{dtype} {show_size(self.bytes)}" if most else "no data"
        share = (ranks - 1) / ranks
        self.bus_factor = 1 if op.name in _ONE_PATH else share * (1 + (op.name == "all_reduce"))

    def trial_maker(self, rank: int) -> Callable[[Former], Trial]:
        if not self.bytes:
            return lambda former: Trial(former([], None, {}).call)
        device, dtype = get_device(self.device), DTYPES[self.dtype]
        periods = [self._period(other) for other in range(self.ranks)]
        results = [
            y if y is None else y.astype(dtype) for y in self._reference(periods, **self._args)
        ]
        expected = results[rank]
        master = device.from_host(self._repeated(periods[rank]))
        rows = len(periods[rank] if expected is None else expected)
        x, out = master.copy(), device.xp.empty(rows * self._length, dtype=dtype)
        args = dict(self._args)
        if "counts" in args:
            args["counts"] = (self._length * np.array(args["counts"])).tolist()

        def make(former: Former) -> Trial:
            form = former([x], out, args)

            def reset() -> None:
                if form.result is out:
                    as_bytes(out)[...] = _POISON
                x[...] = master

            def verify(returned: Any) -> str | None:
                got = form.read(returned) if form.result is None else form.result
                return None if expected is None else self._problem(got, expected)

            return Trial(form.call, reset, verify)

        return make

    def _period(self, rank: int) -> HostArray:
        rng, dtype = np.random.default_rng(rank), DTYPES[self.dtype]
        top = _LARGEST_VALUE if dtype.itemsize > 2 else _LARGEST_NARROW_SUM // self.ranks
        shape = self._rows[rank], min(_PERIOD, self._length)
        if top and dtype.kind != "b":
            return rng.integers(0, top + 1, shape).astype(dtype)
        return (rng.random(shape) < 1 / (self.ranks + 1)).astype(dtype)

    def _repeated(self, periods: HostArray) -> HostArray:
        whole = np.tile(periods, -(-self._length // periods.shape[1]))
        return np.ascontiguousarray(whole[:, : self._length]).reshape(-1)

    def _problem(self, got: Array, expected: HostArray) -> str | None:
        is_on_host = self.device == "host" and isinstance(got, np.ndarray)
        got = got if is_on_host else to_host(get_device(self.device), got)
        wanted = expected.dtype, (len(expected) * self._length,)
        is_alike = isinstance(got, np.ndarray) and (got.dtype, got.shape) == wanted
        if is_alike and all(
            map(partial(_repeats, self._length), np.split(got, len(expected)), expected)
        ):
            return None
        return compare(got, self._repeated(expected), expected.dtype, EXACT).text or None


def _repeats(length: int, row: HostArray, period: HostArray) -> bool:
    row, period = (array.view(f"u{array.itemsize}") for array in (row, period))
    whole = length - length % len(period)
    body, tail = row[:whole].reshape(-1, len(period)), row[whole:]
    return bool((body == period).all() and (tail == period[: len(tail)]).all())


def _rows_and_counts(op: str, ranks: int) -> tuple[list[int], Any]:
    """Each rank's rows. Uneven parts are of one row and of three in turn."""
    uneven = [1 + 2 * (rank % 2) for rank in range(ranks)]
    if op == "all_to_all_v":
        return [sum(uneven)] * ranks, [uneven[rank:] + uneven[:rank] for rank in range(ranks)]
    if op.endswith("_v"):
        return uneven if "gather" in op else [sum(uneven)] * ranks, uneven
    is_cut = "scatter" in op or op == "all_to_all"
    return [ranks if is_cut else int(op != "barrier")] * ranks, None
