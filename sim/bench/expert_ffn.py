"""moe_expert_ffn_wint2 beside a bfloat16 GEMM, and beside decoding and then that GEMM."""

import functools
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from shardcheck.gpu.devices import Array, Device
from shardcheck.gpu.moe.baselines import decoded_beforehand, decoding_each_time, library_ffn
from shardcheck.gpu.moe.experts import Experts
from shardcheck.gpu.moe.ffn import moe_expert_ffn_wint2
from shardcheck.reference import experts as reference
from shardcheck.schema.dtypes import DTYPES, HostArray
from shardcheck.schema.expert_weights import MATRICES, SCALES
from shardcheck.schema.record import Record
from shardcheck.sim.bench.machine import hardware
from shardcheck.sim.bench.timing import memory_bandwidth, time_calls
from shardcheck.sim.compare import Comparison, compare
from shardcheck.sim.expert_bounds import expert_bound
from shardcheck.sim.strategies.experts import in_op_order, wint2_matrices

TOKENS = (1, 16, 64, 1024)
_DTYPE = DTYPES["bfloat16"]


class Model(NamedTuple):
    hidden: int
    inner: int
    experts: int
    top_k: int


# ERNIE-4.5-300B-A47B's. Its bfloat16 copy takes 11 GB.
FULL_SIZE, SMALL = Model(8192, 3584, 64, 8), Model(256, 128, 8, 2)


def bench_expert_ffn(device: Device) -> Iterator[Record]:
    is_gpu = device.name == "cuda"
    model, library = (FULL_SIZE, "cublas") if is_gpu else (SMALL, "numpy")
    hidden, inner, count, top_k = model
    bandwidth, stored = memory_bandwidth(device), _random_weights(model)
    weights = dict(zip(MATRICES + SCALES, map(device.from_host, stored), strict=True))
    experts = Experts(weights, True, count, hidden, inner)
    ready = decoded_beforehand(experts)
    expert_of = functools.cache(reference.experts_of(stored, None))
    packed, unpacked = sum(array.nbytes for array in stored) // count, 6 * hidden * inner

    for tokens in TOKENS:
        # The first token goes to the same experts each time, so the reference decodes only two.
        rng = np.random.default_rng(0)
        chosen = np.argsort(rng.random((tokens, count)), axis=1)[:, :top_k]
        totals = np.cumsum(np.bincount(chosen.reshape(-1), minlength=count))
        rows = reference.live_rows(totals, (), low_latency=False)
        on_host = rng.standard_normal((tokens * top_k, hidden), np.float32).astype(_DTYPE)
        x, used = device.from_host(on_host), len(np.unique(chosen))
        ours = partial(
            moe_expert_ffn_wint2, x, device.from_host(totals), check_counts=False, **weights
        )
        theirs = partial(library_ffn, device, x, rows, inner)
        # Each with the bytes that it must move for one expert.
        contenders: dict[str, tuple[Callable[[], Array], int]] = {
            "builtin": (ours, packed),
            f"bfloat16-{library}": (theirs(ready), unpacked),
            f"decode-then-{library}": (theirs(decoding_each_time(experts)), packed + 2 * unpacked),
        }
        timings = time_calls(device, {name: call for name, (call, _) in contenders.items()})
        sampled = [(rows[e], expert_of(e)) for e in (chosen[0].min(), chosen[0].max())]
        for name, timing in timings.items():
            found = [_verify(device, on_host, timing.result, *sample) for sample in sampled]
            problem = next((one.text for one in found if one.check), None)
            yield Record(
                op="moe_expert_ffn_wint2",
                subject=name,
                world="none",
                device=device.name,
                status="wrong" if problem else "pass",
                kind="bench",
                cases=timing.samples,
                seconds=timing.median,
                message=problem and f"among the sampled rows, {problem}",
                worst_ratio=max(one.ratio or 0 for one in found),
                ranks=1,
                bytes=used * packed + 2 * x.nbytes,
                workload=f"tokens={tokens} H={hidden} I={inner} E={count} top-{top_k}",
                spread=timing.spread,
                bytes_moved=used * contenders[name][1] + 2 * x.nbytes,
                memory_bandwidth=bandwidth,
                hardware=hardware(device.name),
                dtype=_DTYPE.name,
            )


def _random_weights(model: Model) -> list[HostArray]:
    """In the op's order. Random bytes need no tiling."""
    rng, (hidden, inner, count, _) = np.random.default_rng(1), model
    shapes = (count, hidden, 2 * inner), (count, inner, hidden)
    return in_op_order(*(wint2_matrices(rng, shape, _DTYPE) for shape in shapes))


def _verify(
    device: Device, x: HostArray, out: Array, rows: slice, expert: reference.Expert
) -> Comparison:
    """The first, a middle and the last row of one expert."""
    sample = np.unique(np.linspace(rows.start, rows.stop - 1, 3).astype(np.int64))

    def run(r: reference.Roundings) -> HostArray:
        return np.asarray(reference.ffn_steps(x[sample], expert, r)[-1])

    bound = expert_bound(run, _DTYPE)
    return compare(device.to_host(out)[sample], run(reference.Roundings(_DTYPE)), _DTYPE, bound)
