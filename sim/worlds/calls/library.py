"""Living beside the real mpi4py, which a subject may or may not have imported."""

import sys
from typing import Any

# MPICH's values. Where mpi4py.MPI is loaded its own count, since MPI libraries differ.
_CONSTANTS = {"ANY_SOURCE": -2, "ANY_TAG": -1, "PROC_NULL": -1, "UNDEFINED": -32766}


def loaded_mpi() -> Any:
    return sys.modules.get("mpi4py.MPI")


def constant(name: str) -> int:
    mpi = sys.modules.get("mpi4py.MPI")
    return _CONSTANTS[name] if mpi is None else int(getattr(mpi, name))


def mpi_error(error_class: str, message: str) -> Exception:
    """The exception that mpi4py raises for an MPI error class, with a plainer message."""
    mpi = loaded_mpi()
    if mpi is None:
        return RuntimeError(message)
    kind = type("Exception", (mpi.Exception,), {"__str__": lambda _: message})
    error: Exception = kind(getattr(mpi, error_class))
    return error


def truncation_error(size: int, room: int) -> Exception:
    return mpi_error("ERR_TRUNCATE", f"message truncated: {size} bytes for {room}")
