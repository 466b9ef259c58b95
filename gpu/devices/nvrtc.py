"""Builds every kernel with NVRTC, with no GPU: `python -m shardcheck.gpu.devices.nvrtc`."""

from typing import NamedTuple

from shardcheck.gpu.devices.sources import MODULES, NVRTC_OPTIONS, Module

ARCHITECTURES = ("sm_80", "sm_90")


class Compiled(NamedTuple):
    cubin: bytes
    # Of each kernel.
    symbols: list[str]
    # With the assembler's account of registers and spills.
    log: str


def compile_cubin(module: Module, architecture: str) -> Compiled:
    from cupy_backends.cuda.libs import nvrtc

    program = nvrtc.createProgram(module.source(), module.path.name, [], [])
    # CuPy adds -ftz=true to every build.
    options = [*NVRTC_OPTIONS, "-ftz=true", f"-arch={architecture}", "--ptxas-options=-v"]
    try:
        for name in module.names:
            nvrtc.addNameExpression(program, name)
        try:
            nvrtc.compileProgram(program, options)
        except nvrtc.NVRTCError as error:
            raise RuntimeError(nvrtc.getProgramLog(program)) from error
        symbols = [nvrtc.getLoweredName(program, name) for name in module.names]
        return Compiled(nvrtc.getCUBIN(program), symbols, nvrtc.getProgramLog(program))
    finally:
        nvrtc.destroyProgram(program)


def main() -> None:
    for module in MODULES:
        for architecture in ARCHITECTURES:
            cubin, symbols, _ = compile_cubin(module, architecture)
            print(f"{module.path.name} {architecture}: {len(symbols)} kernels, {len(cubin)} bytes")


if __name__ == "__main__":
    main()
