"""Lets ranks with unequal amounts of data stop together."""

from numbers import Integral
from typing import cast

import numpy as np

from shardcheck.gpu.agreement import refuse
from shardcheck.gpu.collectives.reducing import all_reduce
from shardcheck.gpu.devices import get_device, resolve_device
from shardcheck.gpu.training.rings import rank_state, resolve_ring
from shardcheck.schema.errors import InputError


def check_batch_num(flag: int, ring_id: int = 0, device: str = "host") -> bool:
    """Whether `flag`, the size of the batch just read, is above 0 on every rank of the ring.

    Call it after every read, the empty one included, and leave the loop on False.
    """
    group, buffers = resolve_ring(ring_id), rank_state().flags
    try:
        on = get_device(resolve_device(device))
        if not isinstance(cast(object, flag), Integral | np.bool_):
            raise InputError(f"flag must be an integer, not {type(flag).__name__}")
    except InputError as problem:
        refuse(group, problem).wait()
    if on.name not in buffers:
        buffers[on.name] = on.from_host(np.array([0, 1, 0], np.float32))
    # The operand is a view of a resident constant, so nothing is uploaded.
    buffer, i = buffers[on.name], int(flag > 0)
    return bool(all_reduce(group, buffer[i : i + 1], "prod", out=buffer[2:])[0] > 0)
