"""From float weights to WINT2, on their own device."""

from typing import Any

import ml_dtypes
import numpy as np

from shardcheck.gpu.devices import Array, Device
from shardcheck.gpu.devices.sources import HALF_TYPES
from shardcheck.gpu.moe.arguments import common_device, require_format_sides, shape_of
from shardcheck.gpu.moe.wint2 import GROUP_ROWS, Wint2, tile
from shardcheck.schema.dtypes import DTYPES, HostArray
from shardcheck.schema.errors import InputError

# A byte stands for four integers, and these two choose which 256 there are. They gave the least
# error on Gaussian weights in a random search, and with so few bits, no code needs rounding.
CODE_SCALE, CODE_ZP = 120.984375, 1313.0
# A group's best scale is near its RMS over the first; the second keeps its largest weight in reach.
_RMS_LEVELS, _PEAK_LEVELS = 16.0, 40.0
_LARGEST_M, _LARGEST_Q = 15, 32
# Groups that are searched at once: the scores take 16 KiB for each.
_BATCH = {"cuda": 2**14}
_HOST_BATCH = 2**6


def encode(weights: Array, dtype: Any = "bfloat16") -> Wint2:
    """Quantises [E, K, N]. For each group it tries every local scale and every byte."""
    floats = (*HALF_TYPES, "float32", "float64")
    experts, depth, width = shape_of(weights, "weights", floats, ("E", "K", "N"))
    require_format_sides("weights", depth, width)
    name = next((name for name in HALF_TYPES if dtype in (name, DTYPES[name])), None)
    if name is None:
        raise InputError(f"dtype must be bfloat16 or float16, not {dtype!r}")
    device = common_device({"weights": weights})
    xp = device.xp
    encoded = Wint2(
        xp.empty((experts, depth // 4, width), dtype=np.uint8),
        xp.empty((experts, depth // 128, width), dtype=np.uint8),
        xp.full((experts, width), CODE_SCALE, dtype=np.float32),
        xp.full((experts, width), CODE_ZP, dtype=np.float32),
        xp.empty((experts, width), dtype=DTYPES[name]),
    )
    for e in range(experts):
        # [N, groups, 64], each group in its stored order.
        rows = weights[e].astype(np.float32).reshape(-1, 8, 4, 2, width)
        groups = rows.transpose(4, 0, 2, 1, 3).reshape(width, -1, GROUP_ROWS)
        encoded.super_scale[e] = _super_scales(device, groups, name)
        units = encoded.super_scale[e].astype(np.float32).reshape(width, 1, 1)
        codes, m = _best_codes(device, (groups / units).reshape(-1, GROUP_ROWS))
        encoded.weight[e] = codes.reshape(width, -1).T
        nibbles = m.reshape(width, -1, 2)
        encoded.local_scale[e] = (nibbles[:, :, 0] * 16 + nibbles[:, :, 1]).T
    return encoded


def quantize_experts(
    up_gate_proj_weight: Array, down_proj_weight: Array, dtype: Any = "bfloat16"
) -> dict[str, Array]:
    """The ten weight arguments of moe_expert_ffn_wint2, tiled, from [E, H, 2I] and [E, I, H]."""
    arguments: dict[str, Array] = {}
    for name, weights in ("up_gate_proj", up_gate_proj_weight), ("down_proj", down_proj_weight):
        try:
            encoded = encode(weights, dtype)
        except InputError as error:
            raise InputError(str(error).replace("weights", f"{name}_weight", 1)) from None
        parts = encoded._replace(weight=tile(encoded.weight))._asdict()
        arguments |= {f"{name}_{part.removeprefix('super_')}": a for part, a in parts.items()}
    return arguments


def _super_scales(device: Device, groups: Array, dtype: str) -> Array:
    xp, info = device.xp, ml_dtypes.finfo(DTYPES[dtype])
    peaks = xp.max(xp.abs(groups), axis=2)
    # Any code must decode to a finite value, whatever the rounding.
    most = float(info.max) / _LARGEST_Q * _RMS_LEVELS * 0.98
    if not float(device.to_host(xp.max(peaks))) <= most:
        raise InputError(f"weights must be finite and at most {most:.3g} in size for {dtype}")
    relative = groups / xp.maximum(peaks, float(np.finfo(np.float32).tiny))[:, :, None]
    rms = xp.sqrt(xp.mean(relative * relative, axis=2)) * peaks
    largest = xp.max(xp.maximum(rms / _RMS_LEVELS, peaks / _PEAK_LEVELS), axis=1)
    # A GPU takes subnormal float32 for zero, and bfloat16 has the same range.
    least = info.smallest_subnormal if dtype == "float16" else info.smallest_normal
    return xp.maximum(largest / _LARGEST_M, float(least)).astype(DTYPES[dtype])


def _codebook() -> HostArray:
    codes = np.floor(np.arange(256) * CODE_SCALE + CODE_ZP + 0.5).astype(np.int64)
    return np.stack([(codes >> shift & 63) - 32 for shift in (9, 6, 3, 0)]).astype(np.float32)


def _best_codes(device: Device, groups: Array) -> tuple[Array, Array]:
    """Each group's 16 bytes and local scale; its weights are in units of the super scale."""
    xp, q = device.xp, _codebook()
    # |w|^2 - |w - m q|^2 is linear in [w, 1], so one product scores every byte for one m.
    scorers = [
        device.from_host(np.vstack([2 * m * q, -m * m * np.square(q).sum(axis=0)]))
        for m in range(1, _LARGEST_M + 1)
    ]
    codes = xp.zeros((len(groups), 16), dtype=np.uint8)
    scales = xp.zeros(len(groups), dtype=np.uint8)
    batch = _BATCH.get(device.name, _HOST_BATCH)
    for start in range(0, len(groups), batch):
        part = slice(start, start + batch)
        fours = groups[part].reshape(-1, 4)
        fours = xp.concatenate([fours, xp.ones((len(fours), 1), dtype=np.float32)], axis=1)
        # A scale of 0 gains nothing, and is where each group starts.
        best, every = xp.zeros(len(fours) // 16, dtype=np.float32), xp.arange(len(fours))
        for m, scorer in enumerate(scorers, start=1):
            scores = xp.matmul(fours, scorer)
            chosen = xp.argmax(scores, axis=1)
            gain = xp.sum(scores[every, chosen].reshape(-1, 16), axis=1)
            better, best = gain > best, xp.maximum(gain, best)
            chosen = chosen.astype(np.uint8).reshape(-1, 16)
            codes[part] = xp.where(better[:, None], chosen, codes[part])
            scales[part] = xp.where(better, np.uint8(m), scales[part])
    return codes, scales
