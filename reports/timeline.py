"""Lays a timeline out for drawing: a lane for each rank, a box for each call."""

from typing import Any

from shardcheck.schema.timeline import CLOCKS, Timeline

_LANE, _LEFT, _WIDTH, _STEP, _LETTER = 30, 64, 1020, 64, 6.8
_FAMILIES = (("sendrecv", "send"), ("send", "send"), ("recv", "receive"), ("probe", "receive"))


def lay_out(timeline: Timeline) -> dict[str, Any] | None:
    spans = timeline.spans
    if not spans:
        return None
    lanes = {rank: i * _LANE for i, rank in enumerate(sorted({span.rank for span in spans}))}
    first, last = min(span.start for span in spans), max(span.end for span in spans)
    length = last - first or 1
    # Steps keep room for a call's name, and the picture scrolls.
    roomy = min(max(_WIDTH, _STEP * length), 2 * _STEP * length, 20 * _WIDTH)
    width = roomy if timeline.clock == "steps" else _WIDTH

    def x(time: float) -> float:
        return round(_LEFT + width * (time - first) / length, 1)

    boxes = [
        {
            "x": x(span.start),
            "y": lanes[span.rank],
            "width": (room := max(2, round(x(span.end) - x(span.start) - 1, 1))),
            "style": _family(span.call) if span.state == "done" else span.state,
            "label": _fitting(room, f"{span.call} {span.line.rpartition('/')[2]}", span.call),
            "span": span,
        }
        for span in spans
    ]
    arrows = [
        (x(sent) + 2, lanes[source] + _LANE / 2, x(received) - 2, lanes[dest] + _LANE / 2)
        for source, sent, dest, received in timeline.arrows
        if source in lanes and dest in lanes and source != dest
    ]
    ticks = [] if timeline.clock == "steps" else [first + length * i / 5 for i in range(6)]
    return {
        "width": _LEFT + width + 40,
        "height": len(lanes) * _LANE + 22 * bool(ticks),
        "lanes": lanes,
        "boxes": boxes,
        "arrows": arrows,
        "ticks": [(x(time), duration(time)) for time in ticks],
        "clock": CLOCKS[timeline.clock],
        "omitted": timeline.omitted,
    }


def duration(seconds: float) -> str:
    factor, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * factor:.4g} {unit}"


def _family(call: str) -> str:
    name = call.lower()
    if name.startswith(("wait", "test", "get_status")):
        return "wait"
    return next((family for word, family in _FAMILIES if word in name), "collective")


def _fitting(room: float, *labels: str) -> str:
    return next((label for label in labels if len(label) * _LETTER + 6 <= room), "")
