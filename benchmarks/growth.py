"""Time and peak memory of each command at its usual size, and at ten times that."""

import dataclasses
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from shardcheck.schema.record import Record
from shardcheck.schema.results import read_records, rewrite_records

SCRIPT = """
import sys
from mpi4py import MPI
for step in range(int(sys.argv[1])):
    MPI.COMM_WORLD.allreduce(step)
"""


def measure(folder: Path, *arguments: object) -> tuple[float, int]:
    """Seconds, and the MiB of the largest process that the command waited for."""
    command, start = [sys.executable, "-m", "shardcheck", *map(str, arguments)], time.monotonic()
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) > 1:
        raise SystemExit(f"{' '.join(command)} failed")
    return time.monotonic() - start, usage.ru_maxrss >> 10


def many_records(folder: Path, count: int) -> list[object]:
    """Real checks and points under many names, and one finding in ten."""
    measure(folder, "run", "scan", "--world", "sim", "--out", "check")
    measure(folder, "bench", "scan", "--ranks", 2, "--sizes", "1K", "--out", "point")
    check, point = (read_records(folder / name, print)[0] for name in ("check", "point"))

    def varied(i: int) -> Record:
        if i % 2:
            return dataclasses.replace(point, op=f"op{i % 7}", bytes=i, workload=f"{i} B")
        finding = (
            {} if i % 10 else {"status": "wrong", "message": f"wrong {i}", "group": f"{i % 99}"}
        )
        return dataclasses.replace(check, op=f"op{i}", **finding)  # type: ignore[arg-type]

    rewrite_records(folder / "many", map(varied, range(count)))
    return ["report", "many", "--baseline", "many"]


COMMANDS: dict[str, tuple[int, Callable[[Path, int], list[object]]]] = {
    "run, cases": (300, lambda _, n: ["run", "all_reduce", "--world", "sim", "--examples", n]),
    "simulate, steps": (500, lambda _, n: ["simulate", "-n", 8, "--schedules", 2, "steps.py", n]),
    "bench, MiB": (64, lambda _, n: ["bench", "all_reduce", "--ranks", 2, "--sizes", f"{n}M"]),
    "bench sparse, MiB": (
        5,
        lambda _, n: ["bench", "sparse_all_reduce", "--ranks", 2, "--sizes", f"{n}M"],
    ),
    # Last, since a child's peak memory starts at its parent's.
    "report, records": (10_000, many_records),
}


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).joinpath("steps.py").write_text(SCRIPT)
        for label, (usual, arguments) in COMMANDS.items():
            for size in (usual, 10 * usual):
                seconds, memory = measure(folder, *arguments(folder, size))
                print(f"{label:<18}{size:>8,}{seconds:>8.1f} s{memory:>7} MiB", flush=True)


if __name__ == "__main__":
    main()
