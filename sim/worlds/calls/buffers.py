"""mpi4py's buffer arguments: the same forms taken, and the same ones refused."""

import operator
from typing import Any

import numpy as np

from shardcheck.schema.dtypes import HostArray
from shardcheck.schema.errors import Unsupported


def message_bytes(spec: Any, writable: bool) -> HostArray:
    """The memory that `buffer` or `[buffer, count or (count, displacement), datatype]` names."""
    if not isinstance(spec, list | tuple):
        return _memory(spec, writable, typed=True)[0]
    if not 2 <= len(spec) <= 4:
        raise ValueError("message: expecting 2 to 4 items")
    buffer, *rest = spec
    datatype = rest.pop() if isinstance(rest[-1], str) or hasattr(rest[-1], "Get_extent") else None
    if buffer is None:
        return np.empty(0, np.uint8)
    memory, item_size = _memory(buffer, writable, typed=datatype is None)
    if datatype is not None:
        item_size = _datatype_size(datatype)
    if len(rest) == 1 and isinstance(rest[0], list | tuple):
        rest = list(rest[0])
    count, displacement = [*rest, None, None][:2]
    memory = memory[operator.index(displacement or 0) * item_size :]
    if count is None:
        if memory.size % item_size:
            raise ValueError(
                f"message: cannot infer count, buffer length {memory.size} is not a multiple of "
                f"datatype extent {item_size}"
            )
        return memory
    if not 0 <= operator.index(count) * item_size <= memory.size:
        raise ValueError(f"message: a count of {count} reaches outside the buffer")
    return memory[: count * item_size]


def _memory(buffer: Any, writable: bool, typed: bool) -> tuple[HostArray, int]:
    if isinstance(buffer, np.ndarray):
        flags = buffer.flags
        if not flags.c_contiguous and not flags.f_contiguous:
            raise BufferError("buffer is not contiguous")
        if buffer.dtype.kind == "O" or (typed and buffer.dtype.kind == "V"):
            raise BufferError(f"MPI has no datatype for {buffer.dtype}: send a view of its bytes")
        # MPI sees memory, not shape: a Fortran-ordered array goes column by column.
        memory = (buffer if flags.c_contiguous else buffer.T).reshape(-1).view(np.uint8)
        item_size = buffer.itemsize
    else:
        if hasattr(buffer, "__dlpack_device__"):
            if buffer.__dlpack_device__()[0] != _DLPACK_CPU:
                raise TypeError("a device buffer was handed to MPI, which is not CUDA-aware")
            return _memory(np.from_dlpack(buffer), writable, typed)
        try:
            view = memoryview(buffer)
        except TypeError:
            raise TypeError("message: expecting buffer or list/tuple") from None
        memory, item_size = np.frombuffer(view, np.uint8), view.itemsize
    if writable and not memory.flags.writeable:
        raise BufferError("buffer is not writable")
    return memory, item_size


_DLPACK_CPU = 1


def _datatype_size(datatype: Any) -> int:
    if isinstance(datatype, str):
        return np.dtype(datatype).itemsize
    if datatype.Get_extent() != (0, datatype.Get_size()):
        raise Unsupported(
            "a datatype with gaps works in the mpi world only, and there not in Sendrecv_replace"
        )
    return int(datatype.Get_size())
