"""Builds every kernel with NVRTC, with no GPU: `python -m shardcheck.gpu.devices.nvrtc`."""

from shardcheck.gpu.devices.sources import MODULES, NVRTC_OPTIONS, Module, source_text

ARCHITECTURES = ("sm_80", "sm_90")


def compile_cubin(module: Module, architecture: str) -> tuple[bytes, list[str]]:
    """The module's machine code, and the symbol of each kernel in it."""
    from cupy_backends.cuda.libs import nvrtc

    program = nvrtc.createProgram(source_text(module.path), module.path.name, [], [])
    try:
        for name in module.names:
            nvrtc.addNameExpression(program, name)
        try:
            # CuPy adds -ftz=true to every build.
            nvrtc.compileProgram(program, [*NVRTC_OPTIONS, "-ftz=true", f"-arch={architecture}"])
        except nvrtc.NVRTCError as error:
            raise RuntimeError(nvrtc.getProgramLog(program)) from error
        symbols = [nvrtc.getLoweredName(program, name) for name in module.names]
        return nvrtc.getCUBIN(program), symbols
    finally:
        nvrtc.destroyProgram(program)


def main() -> None:
    for module in MODULES:
        for architecture in ARCHITECTURES:
            cubin, symbols = compile_cubin(module, architecture)
            print(f"{module.path.name} {architecture}: {len(symbols)} kernels, {len(cubin)} bytes")


if __name__ == "__main__":
    main()
