"""The WINT2 weight format, a step at a time."""

from typing import Any

import numpy as np

from shardcheck.schema.dtypes import HostArray


def row_of(position: Any) -> Any:
    """The row of the matrix that a stored position holds."""
    group, u, v, w = position // 64, position % 64 // 16, position % 16 // 2, position % 2
    return 64 * group + 8 * v + 2 * u + w


def _tiled_offsets(stored_rows: int, width: int) -> Any:
    r, n = np.ogrid[:stored_rows, :width]
    return ((n // 8 * (stored_rows // 16) + r // 16) * 8 + n % 8) * 16 + r % 16


def untile(tiled: HostArray) -> HostArray:
    """One expert's bytes, of [K/4, N]."""
    return np.asarray(tiled.reshape(-1)[_tiled_offsets(*tiled.shape)])


def tile(weight: HostArray) -> HostArray:
    flat = np.empty(weight.size, weight.dtype)
    flat[_tiled_offsets(*weight.shape)] = weight
    return flat.reshape(weight.shape)


@np.errstate(all="ignore")
def decode(
    weight: HostArray,
    local_scale: HostArray,
    code_scale: HostArray,
    code_zp: HostArray,
    super_scale: HostArray,
) -> HostArray:
    """One expert's matrix of [K, N], from untiled bytes, in the dtype of `super_scale`."""
    dtype, p = super_scale.dtype, np.arange(4 * len(weight))
    # In float64 the product is exact, as in a fused multiply-add.
    sums = weight * code_scale.astype(np.float64) + (code_zp + np.float32(0.5))
    code = np.floor(sums.astype(np.float32)).astype(np.int32)
    q = (code[p // 4] >> (9 - 3 * (p % 4)).astype(np.int32)[:, None] & 63) - 32
    g = np.arange(len(p) // 64)
    m = np.where(g[:, None] % 2 == 0, local_scale[g // 2] >> 4, local_scale[g // 2] & 15)
    # Both products are exact in float32.
    scale = (m * super_scale.astype(np.float32)).astype(dtype).astype(np.float32)
    matrix = np.empty(q.shape, dtype)
    matrix[row_of(p)] = (q.astype(np.float32) * scale[p // 64]).astype(dtype)
    return matrix
