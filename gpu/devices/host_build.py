"""Builds a CUDA source with the system's C++ compiler, once for all ranks of a machine."""

import ctypes
import fcntl
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from shardcheck.gpu.devices.sources import KERNEL_FOLDER, Module, source_text
from shardcheck.schema.errors import Unsupported

# Without contraction, results do not depend on whether the CPU has fused multiply-add.
_FLAGS = ("-std=c++17", "-O2", "-fPIC", "-shared", "-ffp-contract=off", "-fno-strict-aliasing")
_REMEDY = "install g++ or clang++, or name one in CXX"

Launcher = Callable[..., bytes | None]


def cache_folder() -> Path:
    if chosen := os.environ.get("SHARDCHECK_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shardcheck"


@functools.cache
def load_module(module: Module) -> dict[str, Launcher]:
    compiler, source = _compiler(), _host_source(module)
    identity = [source, *compiler, *_FLAGS, platform.machine(), *platform.libc_ver()]
    identity.append(str(Path(compiler[0]).stat().st_mtime_ns))
    name = f"{module.path.stem}-{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}.so"
    try:
        library = _load_or_build(cache_folder() / name, compiler, source)
    except OSError:
        # A read-only or full home must not stop the run.
        with tempfile.TemporaryDirectory() as scratch:
            library = _load_or_build(Path(scratch) / name, compiler, source)
    launchers: dict[str, Launcher] = {}
    for number, kernel in enumerate(module.names):
        function = library[f"launch_{number}"]
        function.restype = ctypes.c_char_p
        launchers[kernel] = function
    return launchers


def _compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if path := shutil.which(command[0]):
            return [path, *command[1:]]
    missing = f"CXX names {chosen[0]!r}, which was not found" if chosen else "none was found"
    raise Unsupported(f"host kernels need a C++ compiler, and {missing}: {_REMEDY}")


def _host_source(module: Module) -> str:
    entries = (
        f"HOST_ENTRY(launch_{number}, {kernel})" for number, kernel in enumerate(module.names)
    )
    return "\n".join([source_text(KERNEL_FOLDER / "host.h"), source_text(module.path), *entries])


def _load_or_build(path: Path, compiler: list[str], source: str) -> ctypes.CDLL:
    with suppress(OSError):
        return ctypes.CDLL(str(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("w") as lock:
        # The lock only saves work. Where a file system has none, the rename keeps builds whole.
        with suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
        with suppress(OSError):
            return ctypes.CDLL(str(path))
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch) / path.name
            command = [*compiler, *_FLAGS, "-x", "c++", "-", "-o", str(draft)]
            build = subprocess.run(command, input=source, capture_output=True, text=True)
            if build.returncode or not draft.exists():
                reason = build.stderr.strip()[:600] or f"exit status {build.returncode}"
                raise Unsupported(
                    f"the compiler {compiler[0]} cannot build host kernels ({reason}): {_REMEDY}"
                )
            draft.replace(path)
    return ctypes.CDLL(str(path))
