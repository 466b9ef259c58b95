"""The last lines of a command, and its exit status."""

import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from shardcheck.schema.record import STATUSES, Record


def warn(message: str) -> None:
    print(f"shardcheck: {message}", file=sys.stderr, flush=True)


def conclude(records: Sequence[Record], report: Path) -> int:
    counts = Counter(record.status for record in records)
    tally = ", ".join(f"{counts[status]} {status}" for status in STATUSES if counts[status])
    cases = sum(record.cases for record in records)
    print(f"{tally or 'no records'}; {cases:,} case{'s' * (cases != 1)}")
    print(f"report: {report.absolute()}", flush=True)
    if any(record.is_finding for record in records):
        return 1
    if not counts["pass"]:
        warn("nothing was checked")
        return 2
    return 0
