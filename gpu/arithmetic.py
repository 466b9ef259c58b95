"""Reduction arithmetic on the device. MPI's own lacks bfloat16 and mishandles NaN and int8."""

import numpy as np

from shardcheck.gpu.devices import Array, Device
from shardcheck.schema.dtypes import DType, is_inexact


@np.errstate(all="ignore")
def combine(device: Device, reduce: str, left: Array, right: Array, out: Array) -> None:
    """`out = left (reduce) right`. Ranks that must get the same bits keep the same order."""
    xp, boolean = device.xp, out.dtype.kind == "b"
    if boolean and reduce in ("any", "sum", "max"):
        xp.logical_or(left, right, out=out)
    elif boolean:
        xp.logical_and(left, right, out=out)
    elif reduce == "max":
        xp.maximum(left, right, out=out)
    elif reduce == "min":
        xp.minimum(left, right, out=out)
    elif reduce == "prod":
        xp.multiply(left, right, out=out)
    else:
        xp.add(left, right, out=out)


@np.errstate(all="ignore")
def conclude(device: Device, reduce: str, total: Array, terms: int) -> None:
    """Turns the flat running `total` of `terms` terms into the result."""
    if reduce != "avg" or not total.size:
        return
    xp = device.xp
    if total.itemsize == 2:
        # A 16-bit float cannot hold every number of ranks.
        total[...] = xp.divide(total.astype(np.float32), terms).astype(total.dtype)
    else:
        parts = total.view(np.float32) if total.dtype.kind == "c" else total
        xp.divide(parts, terms, out=parts)


def identity(device: Device, reduce: str, dtype: DType) -> Array:
    """The 0-D value that leaves any other as it is under `reduce`, which is not avg."""
    value: float
    if dtype.kind == "b":
        value = reduce in ("all", "prod", "min")
    elif reduce in ("sum", "prod"):
        # -0.0, since 0.0 would turn a -0.0 into 0.0.
        value = -0.0 if reduce == "sum" else 1
    elif is_inexact(dtype):
        value = -np.inf if reduce == "max" else np.inf
    else:
        value = np.iinfo(dtype).min if reduce == "max" else np.iinfo(dtype).max
    return device.from_host(np.array(value).astype(dtype))
