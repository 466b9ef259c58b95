"""Times a checked recursive-doubling allreduce on ever more simulated ranks."""

import argparse
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np

import shardcheck as sc
from shardcheck.reference import collectives as reference


def operand(rank: int) -> Any:
    return np.arange(4) * rank + 1


def plain(comm: Any) -> Any:
    x, theirs = operand(comm.rank), np.empty(4, np.int64)
    for bit in range(comm.size.bit_length() - 1):
        partner = comm.rank ^ (1 << bit)
        comm.Sendrecv(x, partner, recvbuf=theirs, source=partner)
        x += theirs
    return x


def builtin(comm: Any) -> Any:
    """Twice the messages, since the ranks first compare their arguments."""
    with sc.gpu.Group(comm) as group:
        return sc.gpu.all_reduce(group, operand(comm.rank), algorithm="recursive_doubling")


def measure(program: Any, ranks: int) -> tuple[float, int]:
    """Seconds, and the process's peak memory in MiB."""
    sc.run_ranks(program, 2)
    start = time.perf_counter()
    results = sc.run_ranks(program, ranks)
    expected = reference.all_reduce([operand(rank) for rank in range(ranks)], "sum")
    if not np.array_equal(results, expected):
        raise SystemExit(f"{program.__name__} is wrong on {ranks} ranks")
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--powers", type=int, nargs="+", default=[8, 10, 12, 14], help="of 2")
    powers = parser.parse_args().powers
    print("program   ranks  messages  seconds  us/message   MiB")
    for program, passes in ((plain, 1), (builtin, 2)):
        for power in powers:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                seconds, memory = fresh.submit(measure, program, 2**power).result()
            messages = passes * power * 2**power
            print(
                f"{program.__name__:<8}{2**power:>7,}{messages:>10,}{seconds:>9.2f}"
                f"{1e6 * seconds / messages:>12.0f}{memory:>6}",
                flush=True,
            )


if __name__ == "__main__":
    main()
