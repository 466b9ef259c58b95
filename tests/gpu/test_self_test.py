import numpy as np
import pytest
from kernel_sources import mutated

from shardcheck.gpu.devices import get_device
from shardcheck.gpu.devices.self_test import (
    registers,
    require_modelled_instructions,
    run_instructions,
)
from shardcheck.gpu.devices.sources import SELF_TEST
from shardcheck.schema.dtypes import DTYPES


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_mma_has_the_layout_of_the_ptx_manual(dtype, device):
    given = registers(DTYPES[dtype], 0)
    halves, sums = given[:, :6].copy().view(DTYPES[dtype]), given[:, 6:].copy().view(np.float32)
    group, thread, i = np.arange(32)[:, None] >> 2, np.arange(32)[:, None] % 4, np.arange(8)
    a, b, c = np.zeros((16, 16)), np.zeros((16, 8)), np.zeros((16, 8))
    a[group + 8 * np.isin(i, [2, 3, 6, 7]), 2 * thread + (i & 1) + 8 * (i >= 4)] = halves[:, :8]
    i = i[:4]
    b[2 * thread + (i & 1) + 8 * (i >= 2), group] = halves[:, 8:]
    of_c = group + 8 * (i >= 2), 2 * thread + (i & 1)
    c[of_c] = sums
    for results in run_instructions(get_device(device), dtype, given):
        assert np.array_equal(results[:, :4].copy().view(np.float32), (a @ b + c)[of_c])


def test_the_self_test_passes(device):
    assert require_modelled_instructions(get_device(device)) is None


def test_a_model_that_is_not_the_instruction_fails_it(tmp_path, device):
    wrong = "b[2 * t + 8 * i + half][g]", "b[4 * t + 2 * i + half][g]"
    module = mutated(tmp_path, SELF_TEST, "instruction_models.cuh", *wrong)
    with pytest.raises(RuntimeError, match=r"self-test: mma\.sync on bfloat16 gives lane 0"):
        require_modelled_instructions(get_device(device), module)
