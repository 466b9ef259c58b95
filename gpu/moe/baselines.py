"""The expert FFN on the array library's own GEMM, which on a GPU is cuBLAS: what to beat."""

from collections.abc import Callable, Sequence

import numpy as np

from shardcheck.gpu.devices import Array, Device
from shardcheck.gpu.devices.sources import MOE_ROWS, Out
from shardcheck.gpu.moe.arguments import kernel_for
from shardcheck.gpu.moe.experts import PROJECTIONS, Experts
from shardcheck.gpu.moe.wint2 import decode

# From a projection's name and an expert's number to its matrix.
Matrices = Callable[[str, int], Array]


def decoding_each_time(experts: Experts) -> Matrices:
    def matrix(projection: str, e: int) -> Array:
        return decode(*(array[e : e + 1] for array in experts.matrices(projection)), tiled=True)[0]

    return matrix


def decoded_beforehand(experts: Experts) -> Matrices:
    decoded = {p: decode(*experts.matrices(p), tiled=True) for p in PROJECTIONS}
    return lambda projection, e: decoded[projection][e]


def library_ffn(
    device: Device, x: Array, rows: Sequence[slice], inner: int, matrices: Matrices
) -> Callable[[], Array]:
    """One GEMM for each expert that has rows. Its buffers and the counts are ready beforehand."""
    xp, sizes = device.xp, (np.int64(len(x)), np.int64(inner))
    fc1, act, out = (xp.empty((len(x), n), dtype=x.dtype) for n in (2 * inner, inner, x.shape[1]))
    first, second = (
        [(e, source[own], target[own]) for e, own in enumerate(rows) if own.stop > own.start]
        for source, target in ((x, fc1), (act, out))
    )
    swiglu = kernel_for(MOE_ROWS, "activate_stored<{}>", x)

    def run() -> Array:
        for e, source, target in first:
            xp.dot(source, matrices("up_gate_proj", e), out=target)
        device.launch_over(swiglu, act.size, fc1, *sizes, Out(act))
        for e, source, target in second:
            xp.dot(source, matrices("down_proj", e), out=target)
        return out

    return run
