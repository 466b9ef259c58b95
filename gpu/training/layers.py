"""Layers: small parts that hold parameters, and networks made of them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from shardcheck.gpu.devices import Array, get_device, resolve_device
from shardcheck.gpu.training import tape
from shardcheck.gpu.training.data_norm import data_norm, data_norm_backward, require_constants
from shardcheck.gpu.training.rings import resolve_ring
from shardcheck.gpu.training.tape import Parameter, Value
from shardcheck.schema.dtypes import DTYPES, dtype_name
from shardcheck.schema.errors import InputError
from shardcheck.schema.validate import integer


class Layer(ABC):
    """Its parts are the parameters and layers in its attributes, or in lists there."""

    @abstractmethod
    def __call__(self, x: Any) -> Value: ...

    def parameters(self) -> dict[str, Parameter]:
        """By dotted name. One that is shared comes once."""
        found = {part: name for name, part in self.parts() if isinstance(part, Parameter)}
        return {name: part for part, name in found.items()}

    def parts(self, prefix: str = "") -> Iterator[tuple[str, Parameter | Layer]]:
        for attribute, held in vars(self).items():
            many = isinstance(held, list | tuple)
            for i, part in enumerate(held if many else [held]):
                name = f"{prefix}{attribute}.{i}" if many else prefix + attribute
                if isinstance(part, Parameter | Layer):
                    yield name, part
                if isinstance(part, Layer):
                    yield from part.parts(f"{name}.")


class Dense(Layer):
    """x @ weight.T + bias, with a weight of [out, in]. The arrays are copied."""

    def __init__(self, weight: Array, bias: Array, relu: bool = True) -> None:
        self.weight, self.bias, self.relu = Parameter(weight), Parameter(bias), relu

    def __call__(self, x: Any) -> Value:
        y = tape.add(tape.matmul(x, self.weight, trans_y=True), self.bias)
        return tape.relu(y) if self.relu else y


class Embedding(Layer):
    """Turns ids of [N, S] into [N, S * width]. Its gradient is sparse."""

    def __init__(self, table: Array) -> None:
        self.table = Parameter(table, sparse=True)
        if table.ndim != 2:
            raise InputError(f"a table is [rows, width], not {list(table.shape)}")

    def __call__(self, x: Any) -> Value:
        return tape.lookup(self.table, tape.as_value(x).data)


class DataNorm(Layer):
    """Its `summary` starts at size 1e4, sum 0 and square sum 1e4. Each backward pass moves it."""

    def __init__(
        self,
        channels: int,
        dtype: Any = "float32",
        device: str = "host",
        *,
        epsilon: float = 1e-5,
        decay: float = 0.9999999,
        sync_stats: bool = False,
        ring_id: int = 0,
    ) -> None:
        start = np.repeat([[1e4], [0], [1e4]], integer(channels, "channels"), axis=1)
        self.summary = get_device(resolve_device(device)).from_host(
            start.astype(DTYPES[dtype_name(dtype)])
        )
        self.epsilon, self.decay = require_constants(epsilon, decay)
        self.sync_stats, self.ring_id = bool(sync_stats), ring_id

    def __call__(self, x: Any) -> Value:
        value, used = tape.as_value(x), self.summary
        if self.sync_stats:
            # Now, so that a missing ring fails before any rank has begun its backward pass.
            resolve_ring(self.ring_id)

        def backward(dy: Array) -> list[Array]:
            if self.summary is not used:
                raise InputError("a DataNorm may be used once in a step")
            dx, _, self.summary = data_norm_backward(
                value.data,
                dy,
                used,
                epsilon=self.epsilon,
                decay=self.decay,
                sync_stats=self.sync_stats,
                ring_id=self.ring_id,
            )
            return [dx]

        return Value(data_norm(value.data, used).y, [value], backward)


class Sequential(Layer):
    def __init__(self, *layers: Layer) -> None:
        self.layers = layers

    def __call__(self, x: Any) -> Value:
        for layer in self.layers:
            x = layer(x)
        return tape.as_value(x)


class DenseMMNet(Layer):
    """MindSpore's test network, from the arrays `fc1.weight`, `fc1.bias` and so on to `fc4`."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        try:
            self.fc1, self.fc2, self.fc3, self.fc4 = (
                Dense(arrays[f"fc{i}.weight"], arrays[f"fc{i}.bias"]) for i in range(1, 5)
            )
        except KeyError as error:
            raise InputError(f"DenseMMNet lacks the array {error}") from None

    def __call__(self, x: Any) -> Value:
        return self.activations(x)[-1]

    def activations(self, x: Any) -> list[Value]:
        """The output of each relu; the last is the logits."""
        q, k, v = self.fc1(x), self.fc2(x), self.fc3(x)
        c = tape.relu(tape.matmul(q, k, trans_y=True))
        s = tape.relu(tape.matmul(c, v))
        return [q, k, v, c, s, self.fc4(s)]
