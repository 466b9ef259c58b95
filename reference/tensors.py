"""The ops on whole tensors, whose floats are already widened. No layout appears here."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shardcheck.reference.reductions import reduce_axes
from shardcheck.schema.dtypes import HostArray
from shardcheck.schema.errors import InputError
from shardcheck.schema.validate import axis_index, axis_set, integers


def sigmoid(x: HostArray) -> Any:
    return 1 / (1 + np.exp(-x))


UNARY: dict[str, Callable[[HostArray], Any]] = {
    "negative": np.negative,
    "abs": np.abs,
    "relu": lambda x: np.where(x < 0, 0, x),
    "exp": np.exp,
    "sqrt": np.sqrt,
}
BINARY: dict[str, Callable[[HostArray, HostArray], Any]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "maximum": np.maximum,
    "minimum": np.minimum,
}


def elementwise(xs: Sequence[HostArray], function: str) -> Any:
    table: dict[str, Any] = UNARY if len(xs) == 1 else BINARY if len(xs) == 2 else {}
    if function not in table:
        raise InputError(f"no elementwise function {function!r} takes {len(xs)} operands")
    return table[function](*xs)


def reduce(x: HostArray, axis: Any, keep_dim: bool, reduce: str) -> HostArray:
    return reduce_axes(x, reduce, axis_set(axis, x.ndim), keep_dim)


def argmax(x: HostArray, axis: int | None, keep_dim: bool) -> Any:
    return np.argmax(x, None if axis is None else axis_index(axis, x.ndim), keepdims=keep_dim)


def cumsum(x: HostArray, axis: int) -> HostArray:
    return np.cumsum(x, axis_index(axis, x.ndim), x.dtype)


def softmax(x: HostArray, axis: int) -> Any:
    powers = np.exp(x - x.max(axis_index(axis, x.ndim), keepdims=True, initial=-np.inf))
    return powers / powers.sum(axis, keepdims=True)


def swiglu(xs: Sequence[HostArray]) -> Any:
    x, y = np.split(xs[0], 2, axis=-1) if len(xs) == 1 else xs
    return x * sigmoid(x) * y


def transposed(x: HostArray, flag: bool) -> HostArray:
    return x.mT if flag and x.ndim > 1 else x


def matmul(x: HostArray, y: HostArray, trans_x: bool, trans_y: bool) -> Any:
    return transposed(x, trans_x) @ transposed(y, trans_y)


def transpose(x: HostArray, perm: Sequence[int]) -> HostArray:
    return x.transpose(integers(perm, "perm", -x.ndim))


def reshape(x: HostArray, shape: Sequence[int]) -> HostArray:
    return x.reshape(integers(shape, "shape", -1))


def concat(xs: Sequence[HostArray], axis: int) -> HostArray:
    return np.concatenate(xs, axis_index(axis, xs[0].ndim))


def unbind(x: HostArray, axis: int) -> list[HostArray]:
    return list(np.moveaxis(x, axis_index(axis, x.ndim), 0))
