"""Gradients, composed of the ops themselves, so that each step reshards as its rule demands."""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from shardcheck.gpu.distributed import moe, ops
from shardcheck.gpu.distributed.execution import as_tensors, mesh_of
from shardcheck.gpu.distributed.registry import get_rule
from shardcheck.gpu.distributed.tensor import DistTensor, require_tensors
from shardcheck.gpu.splits import with_length
from shardcheck.schema.errors import InputError
from shardcheck.schema.layout import Layout, Placements
from shardcheck.schema.mesh import Mesh
from shardcheck.schema.placements import Partial, Replicate, Shard
from shardcheck.schema.validate import axis_set

Gradients = list[DistTensor]


def gradient(op: Any, inputs: Sequence[Any], grad: Any, **args: Any) -> Gradients:
    """For each of the `inputs` of `op(*inputs, **args)`, its gradient, given that of the output.

    `grad` is a list if the output is. A gradient has the layout that its last step leaves, which
    may be Partial, so that the caller chooses how to reduce it.
    """
    name = str(getattr(op, "__name__", op))
    if name not in _GRADIENTS:
        raise InputError(f"{name} has no gradient; these have: {', '.join(_GRADIENTS)}")
    if not isinstance(inputs, list | tuple):
        raise InputError(f"gradient takes the inputs of {name} as a list")
    try:
        inspect.signature(_GRADIENTS[name]).bind(grad, *inputs, **args)
    except TypeError as error:
        raise InputError(f"the gradient of {name}: {error}") from None
    if not name.startswith("moe_"):
        grad, inputs = _on_the_ops_mesh(name, grad, inputs, args)
    return _GRADIENTS[name](grad, *inputs, **args)


def _on_the_ops_mesh(
    name: str, grad: Any, inputs: Sequence[Any], args: dict[str, Any]
) -> tuple[Any, Gradients]:
    """Later steps each see only some inputs, so an exempt one must not choose their mesh."""
    mesh, grads = mesh_of(name, inputs), grad if name == "unbind" else [grad]
    if not isinstance(grads, list | tuple):
        raise InputError("the gradient of unbind takes a list, with one entry for each output")
    given = as_tensors(name, ops.of_one_dtype("gradient", [*inputs, *grads]))
    tensors = [x if x.mesh == mesh else x.reshard(mesh=mesh) for x in given]
    inputs, grads = tensors[: len(inputs)], tensors[len(inputs) :]
    outputs = get_rule(name).forward(*(x.layout for x in inputs), **args).outputs
    got, wanted = ([list(y.shape) for y in group] for group in (grads, outputs))
    if got != wanted:
        raise InputError(f"shapes do not match: {name} makes {wanted}, but its gradient is {got}")
    return (grads if name == "unbind" else grads[0]), inputs


def _summed_to(grad: DistTensor, shape: Sequence[int]) -> DistTensor:
    """Undoes broadcasting."""
    padded = (1,) * (grad.ndim - len(shape)) + tuple(shape)
    axes = [axis for axis, side in enumerate(padded) if side != grad.shape[axis]]
    return _shaped(ops.sum(grad, axes, keep_dim=True) if axes else grad, shape)


def _shaped(x: DistTensor, shape: Sequence[int]) -> DistTensor:
    return x if x.shape == tuple(shape) else ops.reshape(x, shape)


def _binary(terms: Callable[..., Gradients], dz: DistTensor, x: Any, y: Any) -> Gradients:
    dx, dy = terms(dz, x, y)
    return [_summed_to(dx, x.shape), _summed_to(dy, y.shape)]


def _divide(dz: DistTensor, x: DistTensor, y: DistTensor) -> Gradients:
    # Not dz * x / y^2, whose square overflows first.
    dx = dz / y
    return [dx, -(dx * (x / y))]


def _larger(dz: DistTensor, x: DistTensor, y: DistTensor) -> Gradients:
    return [dz * ops.apply("share_of_larger", x, y), dz * ops.apply("share_of_larger", y, x)]


def _swiglu(dz: DistTensor, x: DistTensor, y: DistTensor | None = None) -> Gradients:
    if y is None:
        return [ops.apply("swiglu_halves_grad", x, dz)]
    return _binary(lambda *_: [dz * y * ops.apply("silu_grad", x), ops.swiglu(x, dz)], dz, x, y)


def _reduce_base(
    dy: DistTensor, x: DistTensor, *, axis: Any = None, keep_dim: bool = False, reduce: str = "sum"
) -> Gradients:
    if reduce in ("any", "all"):
        raise InputError(f"{reduce} has no gradient")
    if reduce not in ("sum", "avg"):
        return [ops.apply("reduce_grad", dy, x, axis=axis, keep_dim=keep_dim, reduce=reduce)]
    # These need only x's shape, so x is not gathered.
    axes = axis_set(axis, x.ndim)
    if reduce == "avg":
        dy = dy / math.prod(x.shape[i] for i in axes)
    dy = _shaped(dy, [1 if i in axes else side for i, side in enumerate(x.shape)])
    return [ops.apply("broadcast_to", dy, shape=x.shape)]


def _reduction(reduce: str) -> Callable[..., Gradients]:
    def backward(dy: DistTensor, x: DistTensor, *, axis: Any = None, keep_dim: bool = False) -> Any:
        return _reduce_base(dy, x, axis=axis, keep_dim=keep_dim, reduce=reduce)

    return backward


def _matmul(
    dz: DistTensor, x: DistTensor, y: DistTensor, *, trans_x: bool = False, trans_y: bool = False
) -> Gradients:
    # A vector becomes a matrix of one row or one column.
    a, trans_x = (x, trans_x) if x.ndim > 1 else (ops.reshape(x, [1, *x.shape]), False)
    b, trans_y = (y, trans_y) if y.ndim > 1 else (ops.reshape(y, [*y.shape, 1]), False)
    batch = dz.shape[: dz.ndim - (x.ndim > 1) - (y.ndim > 1)]
    dz = _shaped(dz, [*batch, a.shape[-1 if trans_x else -2], b.shape[-2 if trans_y else -1]])
    da = ops.matmul(b, dz, trans_y, True) if trans_x else ops.matmul(dz, b, False, not trans_y)
    db = ops.matmul(dz, a, True, trans_x) if trans_y else ops.matmul(a, dz, not trans_x, False)
    return [_shaped(_summed_to(da, a.shape), x.shape), _shaped(_summed_to(db, b.shape), y.shape)]


def _unbind(dys: Gradients, x: DistTensor, *, axis: int = 0) -> Gradients:
    if not dys:
        return [ops.apply("broadcast_to", x, shape=x.shape)]
    shape = with_length(x.shape, axis % x.ndim, 1)
    return [ops.concat([ops.reshape(dy, shape) for dy in dys], axis)]


def _cut(dys: Gradients, x: DistTensor, *, mesh_axis: int | str = -1) -> Gradients:
    """Joins. Where every sub-mesh had all of x, their gradients add up."""
    require_tensors("the gradient of moe_sub_mesh_tensors", [x])
    (along,) = x.mesh.axis_indices([mesh_axis])
    placements = [p if isinstance(p, Shard) else Replicate() for p in x.placements]
    summed = [Partial() if i == along and p == Replicate() else p for i, p in enumerate(placements)]
    dx = moe.moe_global_mesh_tensor(dys, x.mesh, summed, along)
    if dx.shape != x.shape:
        raise InputError(f"shapes do not match: the gradients join to {list(dx.shape)}")
    return [dx]


def _join(
    dy: DistTensor,
    *parts: DistTensor,
    mesh: Mesh,
    placements: Placements,
    mesh_axis: int | str = -1,
) -> Gradients:
    """Cuts. Copies of one value share its gradient, as the terms of an average do."""
    require_tensors("the gradient of moe_global_mesh_tensor", [dy, *parts])
    joined = moe.joined_layout(parts, mesh, placements, mesh_axis)
    (along,) = mesh.axis_indices([mesh_axis])
    cut = joined.placements[along]
    if isinstance(cut, Partial) and cut.reduce not in ("sum", "avg"):
        raise InputError(f"joining under {cut!r} has no gradient")
    whole = [p if isinstance(p, Shard) else Replicate() for p in joined.placements]
    dy = dy.reshard(Layout(mesh, joined.shape, whole, split=joined.split))
    if cut in (Replicate(), Partial("avg")):
        dy = dy / len(parts)
    return moe.moe_sub_mesh_tensors(dy, along)


_GRADIENTS: dict[str, Callable[..., Gradients]] = {
    "add": partial(_binary, lambda dz, x, y: [dz, dz]),
    "subtract": partial(_binary, lambda dz, x, y: [dz, -dz]),
    "multiply": partial(_binary, lambda dz, x, y: [dz * y, dz * x]),
    "divide": partial(_binary, _divide),
    "maximum": partial(_binary, _larger),
    "minimum": partial(_binary, lambda dz, x, y: _larger(dz, y, x)),
    "negative": lambda dy, x: [-dy],
    "abs": lambda dy, x: [dy * ops.apply("sign", x)],
    "relu": lambda dy, x: [dy * ops.apply("is_positive", x)],
    "exp": lambda dy, x: [dy * ops.exp(x)],
    "sqrt": lambda dy, x: [dy / (2 * ops.sqrt(x))],
    "swiglu": _swiglu,
    "matmul": _matmul,
    "unbind": _unbind,
    "reduce_base": _reduce_base,
    "mean": _reduction("avg"),
    **{reduce: _reduction(reduce) for reduce in ("sum", "max", "min", "prod")},
    "moe_sub_mesh_tensors": _cut,
    "moe_global_mesh_tensor": _join,
}
