"""Kernels written or changed by a test."""

import shutil

from shardcheck.gpu.devices.sources import KERNEL_FOLDER, Module


def module_of(folder, source, *names):
    """It may include the project's headers."""
    shutil.copytree(KERNEL_FOLDER, folder, dirs_exist_ok=True)
    (folder / "mine.cu").write_text(source)
    return Module(folder / "mine.cu", names)


def mutated(folder, module, file, old, new, names=None):
    shutil.copytree(KERNEL_FOLDER, folder, dirs_exist_ok=True)
    text = (folder / file).read_text()
    assert text.count(old) == 1
    (folder / file).write_text(text.replace(old, new))
    return Module(folder / module.path.name, names or module.names)
