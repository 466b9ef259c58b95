"""Lays a verdict's case out as text, for its record."""

from typing import Any

import numpy as np

from shardcheck.reference.mesh import groups
from shardcheck.schema.case import StridedArray
from shardcheck.schema.record import Evidence, RankEvidence
from shardcheck.schema.sparse import SparseTensor
from shardcheck.sim.compare import number
from shardcheck.sim.on_rank import Foreign
from shardcheck.sim.verdict import Verdict

# The case file has the rest.
_MOST_RANKS, _MOST_VALUES = 16, 24


def evidence_of(verdict: Verdict) -> Evidence:
    case, fault = verdict.case, verdict.fault
    assert fault
    members = groups(case.mesh, case.axes)
    seats = {
        rank: (place, i) for i, group in enumerate(members) for place, rank in enumerate(group)
    }
    inputs = dict(zip(case.mesh.ranks, case.inputs, strict=True))
    blamed = set(fault.blamed)
    shown = sorted(sorted(seats, key=lambda rank: (rank not in blamed, rank))[:_MOST_RANKS])
    ranks = []
    for rank in shown:
        want = verdict.expected.get(rank)
        returned = rank in verdict.outputs and (want is None or want.value is not None)
        ranks.append(
            RankEvidence(
                rank,
                *seats[rank],
                blamed=rank in blamed,
                inputs="\n".join(_show(operand) for operand in inputs[rank]),
                got=_show(verdict.outputs[rank]) if returned else "",
                expected=_show(want.value, want.dtype) if want and returned else "",
            )
        )
    settings = ", ".join(f"{k}={v!r}"[:200] for k, v in {**case.args, **case.options}.items())
    call = f"{case.op}({settings})"
    if len(members) > 1 or list(case.axes) != sorted(case.axes):
        call += f" in groups along mesh axes {list(case.axes)}"
    hidden = (f"{len(seats) - len(shown)} more ranks are in the case file",) * (
        len(shown) < len(seats)
    )
    call += f", schedule {case.schedule}"
    return Evidence(case.mesh.shape, case.mesh.ranks, call, tuple(ranks), (*fault.notes, *hidden))


def _show(value: Any, dtype: Any = None) -> str:
    """`dtype` is the one to name, where the reference worked in a wider one."""
    if isinstance(value, list):
        return "\n".join(_show(item, dtype) for item in value[:_MOST_RANKS]) or "an empty list"
    if isinstance(value, SparseTensor):
        indices, values = _show(value.indices), _show(value.values, dtype)
        return f"sparse{list(value.shape)} indices {indices}\n  values {values}"
    if value is None or isinstance(value, Foreign):
        return "None" if value is None else value.description
    strides = ""
    if isinstance(value, StridedArray):
        strides = "" if value.is_contiguous else f" strides {list(value.strides)}"
        value = value.values
    formatter: Any = {"all": number}
    text = np.array2string(
        value, separator=", ", threshold=_MOST_VALUES, edgeitems=2, formatter=formatter
    )
    return f"{dtype or value.dtype}{list(value.shape)}{strides} {' '.join(text.split())}"
