import numpy as np
import pytest

import shardcheck as sc
from shardcheck import moe
from shardcheck.gpu.devices import get_device
from shardcheck.reference import wint2
from shardcheck.schema.dtypes import DTYPES


def round_trip(weights, dtype, device="host"):
    """Decoded by the reference, which shares nothing with the encoder."""
    device = get_device(device)
    encoded = map(device.to_host, moe.encode(device.from_host(weights), dtype))
    return np.array([wint2.decode(*expert) for expert in zip(*encoded, strict=True)], np.float64)


def relative_rms(decoded, weights):
    weights = weights.astype(np.float64)
    return np.linalg.norm(decoded - weights) / np.linalg.norm(weights)


@pytest.mark.parametrize(
    ("dtype", "depth", "size"),
    [
        ("bfloat16", 128, 0.02),
        ("float16", 1024, 0.02),
        ("float16", 256, 1e-4),
        ("float16", 256, 1e3),
        ("bfloat16", 256, 1e-30),
        ("bfloat16", 256, 1e30),
    ],
)
def test_gaussian_weights_come_back_within_the_target(dtype, depth, size, device):
    weights = np.random.default_rng(0).normal(0, size, (2, depth, 24)).astype(np.float32)
    assert relative_rms(round_trip(weights, dtype, device), weights) < 0.37


def test_each_column_and_group_gets_its_own_scale():
    rng = np.random.default_rng(1)
    sizes = np.repeat(rng.uniform(1, 4, (1, 4, 16)), 64, axis=1) * 10.0 ** rng.integers(-6, 6, 16)
    weights = (rng.standard_normal((1, 256, 16)) * sizes).astype(DTYPES["bfloat16"])
    assert relative_rms(round_trip(weights, "bfloat16") / sizes, weights / sizes) < 0.37


def test_zeros_stay_zero():
    weights = np.zeros((1, 128, 8), np.float32)
    weights[0, :64, 1] = 0.01
    assert np.array_equal(round_trip(weights, "float16") != 0, weights != 0)


def test_no_other_byte_or_local_scale_is_nearer():
    weights = np.random.default_rng(0).standard_t(3, (1, 128, 8))
    encoded = [array[0] for array in moe.encode(weights, "float16")]
    every = np.repeat(np.arange(256, dtype=np.uint8), 8).reshape(256, 8)
    fours = weights[0, wint2.row_of(np.arange(128))].reshape(32, 1, 4, 8)
    errors = []
    for m in range(16):
        choices = wint2.decode(every, np.full((8, 8), 17 * m, np.uint8), *encoded[2:])
        choices = choices[wint2.row_of(np.arange(1024))].reshape(256, 4, 8)
        errors.append(((fours - choices) ** 2).sum(2).min(1).reshape(2, 16, 8).sum(1))
    got = ((wint2.decode(*encoded) - weights[0]) ** 2).reshape(2, 64, 8).sum(1)
    # The search leaves out the two roundings to float16.
    np.testing.assert_allclose(got, np.min(errors, axis=0), rtol=2**-8)


@pytest.mark.parametrize("shape", [(2, 32, 8), (1, 96, 40), (0, 32, 8)])
def test_tiling_is_the_reference_s_and_untiling_undoes_it(shape, device):
    device = get_device(device)
    weight = np.random.default_rng(0).integers(0, 256, shape[::-1], np.uint8).T
    tiled = moe.tile(device.from_host(weight.T).T)
    assert device.to_host(tiled).tolist() == [wint2.tile(expert).tolist() for expert in weight]
    assert np.array_equal(device.to_host(moe.untile(tiled)), weight)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: moe.encode(np.ones((1, 64, 8))), "weights has K = 64, which must be a multiple"),
        (lambda: moe.encode(np.ones((1, 128, 4))), "weights has N = 4"),
        (lambda: moe.encode(np.ones((128, 8))), r"weights must have the shape \[E, K, N\]"),
        (lambda: moe.encode(np.ones((1, 128, 8), int)), "weights must be .* not int64"),
        (lambda: moe.encode(np.ones((1, 128, 8)), "bf16"), "dtype must be bfloat16 or float16"),
        (lambda: moe.encode(np.full((1, 128, 8), np.nan)), "weights must be finite"),
        (lambda: moe.encode(np.full((1, 128, 8), 6e4), "float16"), "at most 3.2.e.04 in size"),
        (lambda: moe.quantize_experts(np.ones((1, 128, 8)), None), "down_proj_weight is required"),
        (lambda: moe.tile(np.ones((1, 16, 8), np.uint8)), "weight has K = 64"),
        (lambda: moe.untile([1]), "weight must be an array, not list"),
        (lambda: moe.decode(np.ones((1, 32, 8), np.uint8), *[None] * 4), "local_scale is required"),
    ],
)
def test_bad_input_is_named(call, cause):
    with pytest.raises(sc.InputError, match=cause):
        call()
