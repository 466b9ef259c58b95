"""The `builtin` subject's training ops: shardcheck.training, called as a user would."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from shardcheck.gpu import Group, broadcast
from shardcheck.gpu.devices import Array, device_of
from shardcheck.gpu.training import rings as ring_table
from shardcheck.gpu.training.batches import check_batch_num
from shardcheck.gpu.training.data_norm import data_norm, data_norm_backward
from shardcheck.gpu.training.data_parallel import DataParallel
from shardcheck.gpu.training.executor import execute
from shardcheck.gpu.training.fusing import fused_zeros
from shardcheck.gpu.training.layers import DenseMMNet
from shardcheck.gpu.training.program import AllReduceNode, rewrite_all_reduce
from shardcheck.reference.dense_mm_net import NAMES


@contextmanager
def _rings(group: Group, unified: bool, members: Sequence[Any] = (None,)) -> Iterator[list[Any]]:
    ring_table.use_unified_comm(unified)
    try:
        yield [ring_table.create_ring(group._comm, i, ranks) for i, ranks in enumerate(members)]
    finally:
        ring_table.close_rings()


def _check_batch_num(group: Group, flags: Array, unified: bool = True) -> Array:
    device = device_of(flags)
    with _rings(group, unified):
        answers = [check_batch_num(flag, device=device.name) for flag in device.to_host(flags)]
    return device.from_host(np.array(answers, bool))


def _all_reduce_program(
    group: Group,
    tensors: Sequence[Array],
    rings: Any,
    nodes: Any,
    unified: bool = True,
    fuse: bool = True,
    algorithm: str = "auto",
) -> list[Array]:
    arrays = fused_zeros([x.shape for x in tensors], tensors[0].dtype, device_of(tensors[0]).name)
    for array, x in zip(arrays, tensors, strict=True):
        array[...] = x
    with _rings(group, unified, rings) as groups:
        graph = []
        for node in nodes:
            names, fused = [f"g{i}" for i in node["inputs"]], node["fused"] and fuse
            runs = [names] if fused else [[name] for name in names]
            graph += [AllReduceNode([*run, None], groups[node["ring"]], fused) for run in runs]
        variables = {f"g{i}": array for i, array in enumerate(arrays)}
        execute(rewrite_all_reduce(graph), variables, algorithm=algorithm)
    return arrays


def _data_norm(
    group: Group, x: Array, dy: Array, summary: Array, unified: bool = True, **args: Any
) -> list[Array]:
    with _rings(group, unified):
        step = data_norm_backward(x, dy, summary, **args)
    return [data_norm(x, summary).y, *step]


def _data_parallel_step(
    group: Group,
    parameters: Sequence[Array],
    velocities: Sequence[Array],
    x: Array,
    labels: Array,
    unified: bool = True,
    **args: Any,
) -> list[Array]:
    with _rings(group, unified):
        trainer = DataParallel(DenseMMNet(dict(zip(NAMES, parameters, strict=True))), **args)
        for name, velocity in zip(NAMES, velocities, strict=True):
            broadcast(group, velocity, out=trainer.velocities[name])
        loss = trainer.step(x, labels)
    return [loss, *trainer.parameters.values(), *trainer.velocities.values()]


TRAINING_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "check_batch_num": _check_batch_num,
    "all_reduce_program": _all_reduce_program,
    "data_norm": _data_norm,
    "data_parallel_step": _data_parallel_step,
}
_REGISTRIES = {"unified": (True, False)}
TRAINING_OPTIONS: dict[str, dict[str, Sequence[Any]]] = {
    **{name: {**_REGISTRIES} for name in TRAINING_FUNCTIONS},
    "all_reduce_program": {
        **_REGISTRIES,
        "fuse": (True, True, False),
        "algorithm": ("auto", "ring", "recursive_doubling"),
    },
    "data_parallel_step": {**_REGISTRIES, "bucket_bytes": (2**25, 2**25, 0, 1024)},
}
