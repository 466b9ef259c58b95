"""The performance part of the report: a row for each point, and charts of time and bandwidth."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from shardcheck.reports import charts
from shardcheck.schema.record import Record
from shardcheck.schema.sizes import show_size

# Each takes a tenth of a second to draw.
MOST_CHARTS = 120
_MACHINE = ["device", "hardware"]
_FIELDS = [
    *("op", *_MACHINE, "dtype", "ranks", "bytes", "workload", "contender", "status", "seconds"),
    *("spread", "algorithm_bandwidth", "bus_bandwidth", "bandwidth_share", "message"),
]
_TEXTS = ["hardware", "dtype", "workload", "message"]
_NUMBERS = ["ranks", "bytes", *_FIELDS[-6:-1]]


def point_frame(points: Sequence[Record]) -> pd.DataFrame:
    """`relative` is a time over that of the builtin subject, or else the first, at its point."""
    rows = [[getattr(r, name) for name in _FIELDS] for r in points if r.status != "unsupported"]
    frame = pd.DataFrame(rows, columns=_FIELDS).astype(dict.fromkeys(_NUMBERS, float))
    frame = frame.fillna(dict.fromkeys(_TEXTS, "") | dict.fromkeys(_NUMBERS, 0))
    timed = frame["seconds"].where(frame["seconds"] > 0)
    point = [frame[name] for name in ("op", *_MACHINE, "dtype", "ranks", "bytes", "workload")]
    ours, first = (
        times.groupby(point).transform("first")
        for times in (timed.where(frame["contender"] == "builtin"), timed)
    )
    return frame.assign(relative=(timed / ours.fillna(first)).fillna(0))


def machines(points: Sequence[Record]) -> list[tuple[str | None, ...]]:
    return list(dict.fromkeys((r.hardware, r.software, r.commit) for r in points if r.hardware))


def chart_groups(frame: pd.DataFrame) -> list[tuple[str, str, list[tuple[str, str]]]]:
    """An op, what its charts share, and each chart's description and picture."""
    drawn = list(itertools.islice(_charts(frame), MOST_CHARTS))
    return [
        (op, shared, [entry[1:] for entry in entries])
        for (op, shared), entries in itertools.groupby(drawn, lambda entry: entry[0])
    ]


def _charts(frame: pd.DataFrame) -> Iterator[tuple[tuple[str, str], str, str]]:
    right = frame[(frame["status"] == "pass") & (frame["seconds"] > 0)]
    # A subject keeps its colour from chart to chart.
    order = list(right["contender"].unique())
    for (op, *shared), rows in right.groupby(["op", "dtype", *_MACHINE], sort=False):
        heading = str(op), " · ".join(str(word) for word in shared if word)
        for ranks, some in rows[rows["bytes"] > 0].groupby("ranks"):
            title = f"{ranks:g} rank{'s' * (ranks != 1)}"
            times = _table(some, "bytes", "seconds")
            picture = charts.sweep_chart(times, order, title, "size", "time", show_size)
            yield heading, f"{op}: time against size, {title}", picture
            for kind in ("bus", "algorithm"):
                if (some[f"{kind}_bandwidth"] > 0).all():
                    rates = _table(some, "bytes", f"{kind}_bandwidth") / 1e9
                    label = f"{kind} bandwidth, GB/s"
                    picture = charts.sweep_chart(rates, order, title, "size", label, show_size)
                    yield heading, f"{op}: bandwidth against size, {title}", picture
                    break
        if (rows["ranks"] > 0).all() and rows["ranks"].nunique() > 1:
            largest = rows[rows["bytes"] == rows.groupby("ranks")["bytes"].transform("max")]
            names = largest["workload"].unique()
            title = names[0] if len(names) == 1 else "the largest workload"
            times = _table(largest, "ranks", "seconds")
            picture = charts.sweep_chart(times, order, title, "ranks", "time", str)
            yield heading, f"{op}: scaling with ranks", picture


def _table(rows: pd.DataFrame, index: str, values: str) -> Any:
    return rows.pivot_table(index=index, columns="contender", values=values, aggfunc="median")
