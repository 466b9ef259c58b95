"""`shardcheck bench`."""

from collections.abc import Sequence
from pathlib import Path

from shardcheck.cli.summary import conclude, warn
from shardcheck.gpu.devices import get_device, resolve_device
from shardcheck.output.folder import ResultsFolder
from shardcheck.schema.errors import InputError, Unsupported
from shardcheck.schema.record import Record
from shardcheck.sim.bench.expert_ffn import bench_expert_ffn
from shardcheck.sim.ops import match_ops

_BENCHMARKS = {"moe_expert_ffn_wint2": bench_expert_ffn}


def run_benchmarks(globs: Sequence[str], device_name: str, out: Path) -> int:
    device, asked = get_device(resolve_device(device_name)), match_ops(globs)
    ops = [op for op in asked if op in _BENCHMARKS]
    if not ops:
        raise InputError(f"{asked[0]} has no benchmark; only {', '.join(_BENCHMARKS)} has one")
    folder = ResultsFolder(out)
    if device.name != "cuda":
        warn("the host device emulates kernels at small shapes; these times say nothing of a GPU")
    print(device.hardware(), flush=True)
    for op in ops:
        try:
            for record in _BENCHMARKS[op](device):
                print(folder.add(record, None, str).verdict_line(), flush=True)
        except (Unsupported, MemoryError) as missing:
            names, why = (op, "builtin", "none", device.name), str(missing) or "out of memory"
            record = Record(*names, "unsupported", kind="bench", message=why)
            print(folder.add(record, None, str).verdict_line(), flush=True)
    return conclude(folder.records, folder.write_report())
