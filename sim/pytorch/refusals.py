"""Tells an exception that torch raises on purpose from one that it stumbles into."""

from __future__ import annotations

import dataclasses
import dis
import re
from collections.abc import Callable
from typing import Any

from shardcheck.sim.worlds.base import Failure

# DTensor works out shapes on fake tensors, and these say that an op's depend on its values.
_NEEDS_VALUES = (
    *("DynamicOutputShapeException", "DataDependentOutputException"),
    *("UnsupportedOperatorException", "GuardOnDataDependentSymNode"),
)
_DECLINES = re.compile(
    r"not (yet |currently )?(implemented|supported)|unsupported|(does not|doesn't|do not) support"
    r"|only supports?|invalid scalar type|cannot use|(has to|must) be contiguous"
    r"|^ProcessGroupGloo::\w+: invalid|got mixed torch.Tensor and DTensor|data is not allocated",
    re.IGNORECASE,
)


def sorting_out_refusals(program: Callable[[Any, Any], Any], store: Any, task: Any) -> Any:
    """The program's result, or a Failure that names the first cause of what it raised."""
    try:
        return program(store, task)
    except Exception as raised:
        error: BaseException = raised
        while error.__cause__:
            error = error.__cause__
        failure = Failure.of(error)
        if failure.kind == "unsupported" or not _is_deliberate(error):
            return failure
        return dataclasses.replace(failure, kind="declined")


def _is_deliberate(error: BaseException) -> bool:
    if type(error).__name__ in _NEEDS_VALUES or _DECLINES.search(str(error)):
        return True
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None or not isinstance(error, RuntimeError | ValueError | AssertionError):
        return False
    # A `raise` with a message, in torch's distributed package itself.
    code = last.tb_frame.f_code
    is_statement = dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return is_statement and bool(str(error)) and "/torch/distributed/" in code.co_filename
