"""Whether the MPI library takes GPU buffers, so that no message need be staged."""

import ctypes
import functools
import os
import sys
from typing import Any

SWITCH = "SHARDCHECK_CUDA_AWARE"


def takes_gpu_buffers(comm: Any) -> bool:
    """A simulated communicator does not, nor one that copies its messages for a deadline."""
    mpi = sys.modules.get("mpi4py.MPI")
    is_real = mpi is not None and hasattr(type(comm), "py2f") and issubclass(type(comm), mpi.Comm)
    return is_real and _library_is_aware()


@functools.cache
def _library_is_aware() -> bool:
    if (chosen := os.environ.get(SWITCH)) in ("0", "1"):
        return chosen == "1"
    # Open MPI and MPICH have this query, and mpi4py's module has loaded the library.
    library = ctypes.CDLL(sys.modules["mpi4py.MPI"].__file__)
    return hasattr(library, "MPIX_Query_cuda_support") and library.MPIX_Query_cuda_support() == 1
