"""Data-parallel training with Momentum: each rank has all parameters and its own batch."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from shardcheck.gpu.agreement import agreeing
from shardcheck.gpu.collectives.moving import broadcast
from shardcheck.gpu.collectives.sparse import sparse_all_reduce
from shardcheck.gpu.devices import Array
from shardcheck.gpu.training import tape
from shardcheck.gpu.training.executor import execute
from shardcheck.gpu.training.fusing import fused_zeros, padded
from shardcheck.gpu.training.layers import DataNorm, Layer
from shardcheck.gpu.training.program import AllReduceNode, rewrite_all_reduce
from shardcheck.gpu.training.rings import resolve_ring
from shardcheck.schema.errors import InputError
from shardcheck.schema.sparse import SparseTensor
from shardcheck.schema.validate import integer, number


class DataParallel:
    """Every rank of the ring makes one together, and so takes the parameters of its first rank.

    `parameters`, `velocities` and `gradients` hold arrays by name, and each step changes them.
    """

    def __init__(
        self,
        net: Layer,
        learning_rate: float = 0.1,
        momentum: float = 0.9,
        *,
        gradients_mean: bool = True,
        ring_id: int = 0,
        bucket_bytes: int = 2**25,
        loss: Callable[[tape.Value, Any], tape.Value] = tape.softmax_cross_entropy,
    ) -> None:
        self._group, self._net, self._loss = resolve_ring(ring_id), net, loss
        with agreeing(self._group, "DataParallel") as call:
            if not isinstance(net, Layer) or not net.parameters():
                raise InputError("the network must be a Layer with at least one Parameter")
            self.learning_rate = number(learning_rate, "learning_rate", 0)
            self._momentum, self._mean = number(momentum, "momentum", 0), bool(gradients_mean)
            self._named, most = net.parameters(), integer(bucket_bytes, "bucket_bytes")
            self.parameters = {name: part.data for name, part in self._named.items()}
            norms = {name: part for name, part in net.parts() if isinstance(part, DataNorm)}
            state = self.parameters | {f"{name}.summary": n.summary for name, n in norms.items()}
            call.same(parameters=list(state), momentum=self._momentum, gradients_mean=self._mean)
            call.same(bucket_bytes=most, sparse=[n for n, p in self._named.items() if p.sparse])
            call.same(sync_stats=[norm.sync_stats for norm in norms.values()])
            for name, array in state.items():
                call.adopt(array, name)
                call.same(
                    **{f"the shape of {name}": array.shape, f"the dtype of {name}": array.dtype}
                )
        self._device = call.device
        # One at a time, since a layer that is used twice has its arrays here twice.
        for array in state.values():
            broadcast(self._group, array, out=array)
        xp = self._device.xp
        self.velocities = {name: xp.zeros_like(array) for name, array in self.parameters.items()}
        self.gradients: dict[str, Any] = {}
        nodes = []
        for names in self._buckets(most):
            shapes = [self.parameters[name].shape for name in names]
            arrays = fused_zeros(shapes, self.parameters[names[0]].dtype, self._device.name)
            self.gradients.update(zip(names, arrays, strict=True))
            nodes.append(AllReduceNode(names, self._group, fused=len(names) > 1))
        self.program = rewrite_all_reduce(nodes)

    @np.errstate(all="ignore")
    def step(self, x: Array, labels: Array) -> Array:
        """Trains on this rank's batch, and returns its loss from before the update."""
        with agreeing(self._group, "step") as call:
            rate = number(self.learning_rate, "learning_rate", 0)
            call.same(learning_rate=rate)
            loss = self._loss(self._net(x), labels)
            if not isinstance(loss, tape.Value):
                raise InputError(f"loss must return a Value, not {type(loss).__name__}")
        # Apart from the forward pass, since a layer's backward step may itself be collective.
        terms = tape.gradients(loss)
        for name, parameter in self._named.items():
            self._gather(name, parameter, terms.get(parameter, []))
        execute(self.program, self.gradients)
        for name, weight in self.parameters.items():
            self._update(weight, self.velocities[name], self.gradients[name], rate)
        return loss.data

    def _buckets(self, most: int) -> Iterator[list[str]]:
        """Runs of one dtype, from the last parameter to the first."""
        bucket, size = list[str](), 0
        for name in reversed([name for name, part in self._named.items() if not part.sparse]):
            array = self.parameters[name]
            size += padded(array.nbytes)
            if bucket and (size > most or array.dtype != self.parameters[bucket[0]].dtype):
                yield bucket
                bucket, size = [], padded(array.nbytes)
            bucket.append(name)
        if bucket:
            yield bucket

    def _gather(self, name: str, parameter: tape.Parameter, terms: list[Any]) -> None:
        """A parameter that this rank's batch did not reach has a gradient of zero."""
        xp, data = self._device.xp, parameter.data
        if not parameter.sparse:
            self.gradients[name][...] = sum(terms[1:], terms[0]) if terms else 0
            return
        no_rows = xp.empty((1, 0), dtype=np.int64), xp.empty((0, *data.shape[1:]), dtype=data.dtype)
        given = terms or [SparseTensor(data.shape, *no_rows)]
        self.gradients[name] = sparse_all_reduce(self._group, given)[0]

    def _update(self, weight: Array, velocity: Array, gradient: Any, rate: float) -> None:
        values = gradient.values if isinstance(gradient, SparseTensor) else gradient
        if self._mean:
            values *= 1 / self._group.size
        velocity *= self._momentum
        velocity[gradient.indices[0] if isinstance(gradient, SparseTensor) else ...] += values
        weight -= rate * velocity
