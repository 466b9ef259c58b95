"""The report's charts, as SVG from matplotlib."""

import base64
import io
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from shardcheck.reports.timeline import duration

_COLOURS = ["#2563a8", "#e08a1e", "#3f9b78", "#8d62b8", "#6b7280", "#b8567d"]
_MARKERS = "oDs^v<"
_LIMIT_COLOUR = "#c0322b"
_MOST_SERIES = 12


def styled() -> AbstractContextManager[None]:
    """A context in which to draw."""
    return matplotlib.rc_context(
        {
            "svg.fonttype": "none",
            "svg.hashsalt": "shardcheck",
            # Names come from subjects, and a dollar sign in one is not mathematics.
            "text.parse_math": False,
            "text.usetex": False,
            "font.size": 9,
            "axes.spines.top": False,
            "axes.spines.right": False,
            "axes.edgecolor": "#9ca3af",
            "legend.frameon": False,
        }
    )


def worst_ratio_chart(ratios: pd.DataFrame) -> str:
    axes = _axes(height=max(3.0, 1.2 + 0.27 * len(ratios)))
    rows = np.arange(len(ratios))
    # A finding may be past its bound by any factor; it is drawn at the edge.
    handles = [
        axes.plot(
            ratios[series].clip(upper=1.15),
            rows + 0.5 * ((i + 0.5) / len(ratios.columns) - 0.5),
            _MARKERS[i % len(_MARKERS)],
            color=_COLOURS[i % len(_COLOURS)],
            alpha=0.8,
        )[0]
        for i, series in enumerate(ratios.columns)
    ]
    axes.axvline(1, color=_LIMIT_COLOUR, linewidth=1)
    axes.set_yticks(rows, [_label(op) for op in ratios.index])
    axes.set_xticks([0, 0.25, 0.5, 0.75, 1, 1.15], ["0", "0.25", "0.5", "0.75", "1", "past"])
    axes.set(xlim=(-0.02, 1.2), ylim=(len(rows) - 0.5, -0.5), xlabel="largest error / bound")
    axes.grid(axis="y", color="#e5e7eb")
    labels = [_label(series) for series in ratios.columns]
    axes.figure.legend(handles[:12], labels[:12], loc="outside upper center", ncols=2)
    return _svg(axes)


def ratio_histogram_chart(counts: Sequence[int]) -> str:
    axes, width = _axes(), 1 / len(counts)
    axes.bar(np.arange(len(counts)) * width, counts, width * 0.92, align="edge", color=_COLOURS[0])
    axes.axvline(1, color=_LIMIT_COLOUR, linewidth=1)
    axes.set(xlim=(0, 1.05), xlabel="a case's largest error / bound", ylabel="cases")
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    return _svg(axes)


def mesh_chart(meshes: pd.DataFrame) -> str:
    axes, bottom = _axes(), np.zeros(len(meshes))
    for i, count in enumerate(meshes.columns):
        label = f"{count} mesh {'axis' if int(count) == 1 else 'axes'}"
        axes.bar(meshes.index, meshes[count], bottom=bottom, color=_COLOURS[i % 6], label=label)
        bottom = bottom + meshes[count].to_numpy()
    axes.set(xlabel="ranks in the mesh", ylabel="cases")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    axes.figure.legend(loc="outside upper center", ncols=3)
    return _svg(axes)


def dtype_chart(by_op: pd.DataFrame) -> str:
    axes, totals = _axes(), by_op.sum(axis=1)
    axes.barh(
        range(len(totals)), totals, color=_COLOURS[0], tick_label=list(map(_label, totals.index))
    )
    axes.invert_yaxis()
    axes.set(xlabel="cases")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return _svg(axes)


def step_chart(label: str, values: pd.Series) -> str:
    axes = _axes(height=2.4)
    axes.plot(values.index, values, "o-", color=_COLOURS[0], markersize=4)
    axes.set(xlabel="step", ylabel=_label(label))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.ticklabel_format(axis="y", useOffset=False)
    if label == "error/bound":
        axes.axhline(1, color=_LIMIT_COLOUR, linewidth=1)
        axes.set_ylim(bottom=0)
    return _svg(axes)


def sweep_chart(
    table: pd.DataFrame,
    order: Sequence[str],
    title: str,
    x_label: str,
    y_label: str,
    show: Callable[[int], str],
) -> str:
    """A line for each column. Its place in `order` gives its colour."""
    axes, handles = _axes(), []
    for name in sorted(table.columns, key=order.index)[:_MOST_SERIES]:
        line, i = table[name].dropna(), order.index(name)
        style = {"color": _COLOURS[i % 6], "marker": _MARKERS[(i + i // 6) % 6], "markersize": 4}
        handles += axes.plot(line.index, line, label=_label(name), **style)  # type: ignore[arg-type]
    axes.set_xscale("log", base=2)
    ticks = table.index[:: -(-len(table) // 6)]
    axes.set_xticks(ticks, [show(int(tick)) for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    if y_label == "time":
        axes.set_yscale("log")
        is_narrow = table.max().max() < 30 * table.min().min()
        axes.set_ylim(table.min().min() / 2, table.max().max() * 2)
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if is_narrow else (1,)))
        axes.yaxis.set_major_formatter(lambda seconds, _: duration(seconds))
        axes.yaxis.set_minor_locator(NullLocator())
    else:
        axes.set_ylim(bottom=0)
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.set_title(_label(title), loc="left", fontsize=9, fontweight="bold")
    axes.grid(color="#e5e7eb")
    labels = [str(handle.get_label()) for handle in handles]
    axes.figure.legend(handles, labels, loc="outside lower center", ncols=3)
    return _svg(axes)


def _axes(height: float = 3.0) -> Axes:
    return Figure(figsize=(5.4, height), layout="constrained").add_subplot()


def _label(text: object) -> str:
    shown = "".join(char if char.isprintable() else "?" for char in str(text))
    return shown if len(shown) <= 40 else "..." + shown[-37:]


def _svg(axes: Axes) -> str:
    """A data URL: as an image, no SVG can run a script or share ids with its neighbours."""
    figure, file = axes.get_figure(root=True), io.BytesIO()
    assert figure
    with warnings.catch_warnings():
        # The browser draws the text, with fonts of its own.
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(file.getvalue()).decode()
