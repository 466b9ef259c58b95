"""What the reference says that each rank of a case must return."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from shardcheck.reference.mesh import groups
from shardcheck.schema.case import Case, map_arrays, tensors_in
from shardcheck.schema.dtypes import DTYPES, DType
from shardcheck.schema.errors import InputError
from shardcheck.schema.limits import MAX_RESULT_BYTES
from shardcheck.schema.sparse import SparseTensor
from shardcheck.sim.bounds import Precision
from shardcheck.sim.ops.base import GroupOp


@dataclass(frozen=True)
class Expected:
    # None where a rank's result is not defined, as off the root of a reduce.
    value: Any
    dtype: DType
    # For a list, one bound for all its items, or a list of bounds.
    bound: Any


def expect(op: GroupOp, case: Case, precision: Precision) -> dict[int, Expected]:
    """Empty for a call that must be refused. Raises InputError if the case is not one of `op`."""
    op.require_arguments(case.args)
    if case.layouts:
        raise InputError(f"{op.name} is a collective, whose operands have no layouts")
    operands = dict(
        zip(case.mesh.ranks, (_operand(op, given) for given in case.inputs), strict=True)
    )
    by_group = [
        (group, [operands[rank] for rank in group]) for group in groups(case.mesh, case.axes)
    ]
    if sum(op.cost(xs).bytes for _, xs in by_group) > MAX_RESULT_BYTES:
        raise InputError(f"its results would be past the limit of {MAX_RESULT_BYTES} bytes")
    expected = {}
    for group, xs in by_group:
        try:
            values = op.reference(xs, **case.args)
        except InputError:
            if case.refusal is None:
                raise
            continue
        if case.refusal is not None:
            raise InputError("it names a refusal, but the reference finds the call valid")
        dtype = next(tensors_in(xs)).dtype if op.operands else DTYPES["int64"]
        dtype = DTYPES[op.result_dtype] if op.result_dtype else dtype
        for rank, value, bound in zip(
            group, values, op.bound(xs, precision, **case.args), strict=True
        ):
            expected[rank] = Expected(value, dtype, bound)
    return expected


def _operand(op: GroupOp, given: Sequence[Any]) -> Any:
    if not op.operands and not given:
        return None
    if len(op.operands) > 1:
        if len(given) != len(op.operands) or any(
            isinstance(x, SparseTensor) for x in tensors_in(given)
        ):
            raise InputError(f"each rank of {op.name} takes the dense {', '.join(op.operands)}")
        return map_arrays(given, lambda array: array.values)
    if not op.operands or len(given) != 1 or not isinstance(given[0], op.operand_type):
        wanted = "one list of tensors" if op.operand_type is list else "one array"
        raise InputError(f"each rank of {op.name} takes {wanted if op.operands else 'no input'}")
    return map_arrays(given[0], lambda array: array.values)
