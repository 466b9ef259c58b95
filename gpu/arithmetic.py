"""Reduction arithmetic on the device. MPI's own lacks bfloat16 and mishandles NaN and int8."""

import numpy as np

from shardcheck.gpu.devices import Array, Device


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
