"""FastDeploy's WINT2 weight format: tiling and decoding."""

from typing import NamedTuple

import numpy as np

from shardcheck.gpu.devices import Array, device_of
from shardcheck.gpu.devices.sources import HALF_TYPES, WINT2_DECODE, Out
from shardcheck.gpu.moe.arguments import (
    DEPTH_UNIT,
    common_device,
    kernel_for,
    loadable,
    require_format_sides,
    shape_of,
)
from shardcheck.schema.errors import InputError

GROUP_ROWS = 64
KERNELS = ("mma", "plain")


class Wint2(NamedTuple):
    """Matrices of [E, K, N] as a checkpoint holds them, so `weight` is not tiled."""

    weight: Array
    local_scale: Array
    code_scale: Array
    code_zp: Array
    super_scale: Array


def tile(weight: Array) -> Array:
    """The bytes in the order that the op takes, under the same shape. Shard first, then tile."""
    experts, depth, width = _sides(weight)
    blocks = weight.reshape(experts, depth // GROUP_ROWS, 16, width // 8, 8)
    return _copy(blocks.transpose(0, 3, 1, 4, 2)).reshape(weight.shape)


def untile(weight: Array) -> Array:
    experts, depth, width = _sides(weight)
    blocks = weight.reshape(experts, width // 8, depth // GROUP_ROWS, 8, 16)
    return _copy(blocks.transpose(0, 2, 4, 1, 3)).reshape(weight.shape)


def decode(
    weight: Array,
    local_scale: Array,
    code_scale: Array,
    code_zp: Array,
    super_scale: Array,
    *,
    tiled: bool = False,
    kernel: str = "mma",
) -> Array:
    """The matrices [E, K, N] in the dtype of `super_scale`, by the decoder of that GEMM kernel."""
    given = Wint2(weight, local_scale, code_scale, code_zp, super_scale)
    experts, depth, width = _sides(weight)
    require_scales(given, Wint2._fields, tuple(HALF_TYPES))
    device = common_device(given._asdict())
    is_plain = str(require_kernel(kernel) == "plain").lower()
    stored = (loadable(device, a) for a in (weight if tiled else tile(weight), *given[1:]))
    out = device.xp.empty((experts, depth, width), dtype=super_scale.dtype)
    device.launch_over(
        kernel_for(WINT2_DECODE, f"decode_matrices<{{}}, {is_plain}>", out),
        out.size // GROUP_ROWS,
        *(*stored, np.int64(experts), np.int32(depth), np.int32(width), Out(out)),
    )
    return out


def require_scales(matrices: Wint2, names: tuple[str, ...], dtypes: tuple[str, ...]) -> None:
    """They must fit `weight`, which has been checked."""
    experts, stored_rows, width = matrices.weight.shape
    local_rows = 4 * stored_rows // DEPTH_UNIT
    shape_of(matrices.local_scale, names[1], ["uint8"], (experts, local_rows, width))
    shape_of(matrices.code_scale, names[2], ["float32"], (experts, width))
    shape_of(matrices.code_zp, names[3], ["float32"], (experts, width))
    shape_of(matrices.super_scale, names[4], dtypes, (experts, width))


def require_kernel(kernel: str) -> str:
    if not isinstance(kernel, str) or kernel not in KERNELS:
        raise InputError(f"kernel must be {' or '.join(map(repr, KERNELS))}, not {kernel!r}")
    return kernel


def _sides(weight: Array) -> tuple[int, int, int]:
    experts, stored_rows, width = shape_of(weight, "weight", ["uint8"], ("E", "K/4", "N"))
    device_of(weight, "weight")
    require_format_sides("weight", 4 * stored_rows, width)
    return experts, 4 * stored_rows, width


def _copy(array: Array) -> Array:
    return array.copy(order="C")
