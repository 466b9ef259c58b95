"""Values that remember how they were made, and the steps that networks are built of."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shardcheck.gpu.devices import Array, device_of
from shardcheck.schema.errors import InputError
from shardcheck.schema.sparse import SparseTensor


class Value:
    """An array. `backward(grad)` gives one gradient for each of the `sources` that made it."""

    def __init__(
        self,
        data: Array,
        sources: Sequence[Value] = (),
        backward: Callable[[Array], Sequence[Any]] | None = None,
    ) -> None:
        device_of(data, "a Value's data")
        self.data, self.sources, self.backward = data, sources, backward

    @property
    def is_constant(self) -> bool:
        """Whether nothing needs its gradient."""
        return self.backward is None and not isinstance(self, Parameter)


class Parameter(Value):
    """A value that training changes. A `sparse` one gets its gradient as rows."""

    def __init__(self, data: Array, sparse: bool = False) -> None:
        device = device_of(data, "a parameter")
        if data.dtype.name not in ("float32", "float64"):
            raise InputError(f"a parameter must be float32 or float64, not {data.dtype}")
        super().__init__(device.xp.array(data, order="C"))
        self.sparse = sparse


def as_value(x: Any) -> Value:
    return x if isinstance(x, Value) else Value(x)


@np.errstate(all="ignore")
def gradients(loss: Value) -> dict[Value, list[Any]]:
    """For each parameter that `loss` depends on, the terms of the gradient of its sum."""
    order: dict[Value, None] = {}
    # Depth first and without recursion. All ranks get one order, as a step may be collective.
    stack = [(loss, False)]
    while stack:
        value, ready = stack.pop()
        if ready:
            order[value] = None
        elif value not in order:
            stack += [(value, True), *((source, False) for source in value.sources)]
    terms = {loss: [device_of(loss.data).xp.ones_like(loss.data)]}
    for value in reversed(order):
        if value.backward and value in terms:
            first, *others = terms.pop(value)
            grads = value.backward(sum(others, first))
            for source, grad in zip(value.sources, grads, strict=True):
                if not source.is_constant:
                    terms.setdefault(source, []).append(grad)
    return terms


def matmul(x: Any, y: Any, trans_y: bool = False) -> Value:
    x, y = as_value(x), as_value(y)
    a, b = x.data, y.data.T if trans_y else y.data
    _require_alike("matmul", a, b, a.ndim == b.ndim == 2 and a.shape[1] == b.shape[0])
    xp = device_of(a).xp

    def backward(dz: Array) -> list[Any]:
        dx = None if x.is_constant else xp.matmul(dz, b.T)
        return [dx, xp.matmul(dz.T, a) if trans_y else xp.matmul(a.T, dz)]

    return Value(xp.matmul(a, b), [x, y], backward)


def add(x: Any, y: Any) -> Value:
    """Of equal shapes, or of a matrix and one row."""
    x, y = as_value(x), as_value(y)
    a, b = x.data, y.data
    _require_alike("add", a, b, a.ndim == 2 and b.shape in (a.shape, a.shape[1:]))
    xp = device_of(a).xp
    return Value(a + b, [x, y], lambda dz: [dz, dz if b.ndim == 2 else xp.sum(dz, axis=0)])


def relu(x: Any) -> Value:
    x = as_value(x)
    xp = device_of(x.data).xp
    y = xp.maximum(x.data, 0)
    return Value(y, [x], lambda dy: [xp.where(y > 0, dy, 0)])


def lookup(table: Parameter, ids: Array) -> Value:
    """For ids of [N, S], each row's S rows of the table, side by side."""
    device, (rows, width) = device_of(table.data), table.data.shape
    if device_of(ids, "ids") is not device or ids.dtype.kind not in "iu" or ids.ndim != 2:
        raise InputError(f"ids must be integers of shape [N, S] on {device.name}")
    xp, flat = device.xp, ids.astype(np.int64).reshape(-1)
    if xp.any(xp.logical_or(flat < 0, flat >= rows)):
        raise InputError(f"an id is out of range: the table has {rows} rows")

    def backward(dy: Array) -> list[SparseTensor]:
        return [
            SparseTensor((rows, width), flat.reshape(1, flat.size), dy.reshape(flat.size, width))
        ]

    return Value(table.data[flat].reshape(len(ids), ids.shape[1] * width), [table], backward)


def softmax_cross_entropy(logits: Any, labels: Array) -> Value:
    """One loss for each row of dense labels.

    Its gradient is MindSpore's softmax - labels, the true one only where a row of labels sums to 1.
    """
    logits = as_value(logits)
    z = logits.data
    _require_alike(
        "the loss", z, labels, z.ndim == 2 and z.shape[1] > 0 and labels.shape == z.shape
    )
    xp = device_of(z).xp
    shifted = z - xp.max(z, axis=1, keepdims=True) if z.size else z
    powers = xp.exp(shifted)
    total = xp.sum(powers, axis=1, keepdims=True)
    loss = xp.sum(labels * (xp.log(total) - shifted), axis=1)
    return Value(loss, [logits], lambda dl: [dl.reshape(len(z), 1) * (powers / total - labels)])


def _require_alike(name: str, a: Array, b: Array, shapes_fit: bool) -> None:
    if (
        device_of(a) is not device_of(b, f"an operand of {name}")
        or a.dtype != b.dtype
        or not shapes_fit
    ):
        texts = (f"{x.dtype}{list(x.shape)} on {device_of(x).name}" for x in (a, b))
        raise InputError(f"{name} cannot take {' and '.join(texts)}")
