"""Each input's gradient, given the output's, on whole tensors."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shardcheck.reference import tensors
from shardcheck.schema.dtypes import HostArray
from shardcheck.schema.errors import InputError
from shardcheck.schema.validate import axis_set


def share(x: HostArray, y: HostArray) -> Any:
    """The part of max(x, y)'s gradient that goes to x."""
    return np.where(x > y, 1, np.where(x == y, 0.5, 0))


_ELEMENTWISE: dict[str, Callable[..., list[Any]]] = {
    "negative": lambda dz, x: [-dz],
    "abs": lambda dz, x: [dz * np.where(x > 0, 1, np.where(x < 0, -1, 0))],
    "relu": lambda dz, x: [dz * (x > 0)],
    "exp": lambda dz, x: [dz * np.exp(x)],
    "sqrt": lambda dz, x: [dz / (2 * np.sqrt(x))],
    "add": lambda dz, x, y: [dz, dz],
    "subtract": lambda dz, x, y: [dz, -dz],
    "multiply": lambda dz, x, y: [dz * y, dz * x],
    "divide": lambda dz, x, y: [dz / y, -(dz / y) * (x / y)],
    "maximum": lambda dz, x, y: [dz * share(x, y), dz * share(y, x)],
    "minimum": lambda dz, x, y: [dz * share(y, x), dz * share(x, y)],
}


def broadcast_axes(shape: Sequence[int], wider: Sequence[int]) -> tuple[int, ...]:
    """The axes of `wider` along which a tensor of `shape` was repeated."""
    added = len(wider) - len(shape)
    return tuple(i for i, side in enumerate(wider) if i < added or shape[i - added] != side)


def _summed(grads: Sequence[Any], xs: Sequence[HostArray]) -> list[HostArray]:
    return [
        np.sum(grad, broadcast_axes(x.shape, np.shape(grad))).reshape(x.shape)
        for grad, x in zip(grads, xs, strict=True)
    ]


def _require_like(grad: HostArray, output: Any) -> None:
    if grad.shape != np.shape(output):
        raise InputError(f"the gradient has shape {grad.shape}, the output {np.shape(output)}")


def elementwise_grad(xs: Sequence[HostArray], dz: HostArray, function: str) -> list[HostArray]:
    _require_like(dz, tensors.elementwise(xs, function))
    return _summed(_ELEMENTWISE[function](dz, *xs), xs)


def swiglu_grad(xs: Sequence[HostArray], dz: HostArray) -> list[HostArray]:
    _require_like(dz, tensors.swiglu(xs))
    if len(xs) == 1:
        return [np.concatenate(swiglu_grad(np.split(xs[0], 2, axis=-1), dz), axis=-1)]
    (x, y), s = xs, tensors.sigmoid(xs[0])
    return _summed([dz * y * (s * (1 + x * (1 - s))), dz * x * s], xs)


def as_matrices(x: Any, y: Any, dz: Any) -> tuple[Any, Any, Any]:
    """A vector x becomes one row, and a vector y one column."""
    if y.ndim == 1:
        y, dz = y[:, None], dz[..., None]
    if x.ndim == 1:
        x, dz = x[None, :], dz[..., None, :]
    return x, y, dz


def matmul_grad(
    x: HostArray, y: HostArray, dz: HostArray, trans_x: bool, trans_y: bool
) -> list[HostArray]:
    a, b = tensors.transposed(x, trans_x), tensors.transposed(y, trans_y)
    _require_like(dz, a @ b)
    a, b, dz = as_matrices(a, b, dz)
    da, db = _summed([dz @ b.mT, a.mT @ dz], [a, b])
    return [
        tensors.transposed(da, trans_x).reshape(x.shape),
        tensors.transposed(db, trans_y).reshape(y.shape),
    ]


def reduce_grad(
    x: HostArray, dy: HostArray, axis: Any, keep_dim: bool, reduce: str
) -> list[HostArray]:
    _require_like(dy, tensors.reduce(x, axis, keep_dim, reduce))
    axes, y = axis_set(axis, x.ndim), tensors.reduce(x, axis, True, reduce)
    dy = np.broadcast_to(dy.reshape(y.shape), x.shape)
    if reduce in ("sum", "avg"):
        return [dy / (math.prod(x.shape[a] for a in axes) if reduce == "avg" else 1)]
    if reduce == "prod":
        others = np.empty_like(x)
        for index in np.ndindex(x.shape):
            rest = x.copy()
            rest[index] = 1
            others[index] = np.broadcast_to(rest.prod(axes, keepdims=True), x.shape)[index]
        return [dy * others]
    chosen = (x == y) | np.isnan(x)
    return [np.where(chosen, dy / chosen.sum(axes, keepdims=True), 0)]


def unbind_grad(x: HostArray, dys: Sequence[HostArray], axis: int) -> list[HostArray]:
    for dy, y in zip(dys, tensors.unbind(x, axis), strict=True):
        _require_like(dy, y)
    return [np.stack(dys, axis) if dys else x]
