"""The expert-parallel layer."""

from collections.abc import Mapping
from typing import NamedTuple

from shardcheck.gpu.agreement import agreeing
from shardcheck.gpu.devices import Array
from shardcheck.gpu.devices.sources import HALF_TYPES
from shardcheck.gpu.group import Group
from shardcheck.gpu.moe.arguments import common_device, shape_of
from shardcheck.gpu.moe.experts import Experts
from shardcheck.gpu.moe.ffn import holds_wint2, run_experts
from shardcheck.gpu.moe.routing import agree_on_weighting, moe_combine, moe_dispatch
from shardcheck.gpu.moe.wint2 import require_kernel
from shardcheck.schema.errors import InputError


class MoeOutput(NamedTuple):
    y: Array
    # Each token's experts, best first.
    experts: Array


def moe_layer(
    group: Group,
    x: Array,
    gate_logits: Array,
    weights: Mapping[str, Array],
    top_k: int,
    *,
    correction_bias: Array = None,
    capacity: int | None = None,
    sub_mesh_size: int = 1,
    norm_topk_prob: bool = False,
    routed_scaling_factor: float = 1.0,
    kernel: str = "mma",
) -> MoeOutput:
    """Gates, dispatches, runs this rank's experts, and combines.

    `weights` holds the weight arguments of either FFN op. A `capacity` selects low-latency mode.
    """
    with agreeing(group, "moe_layer") as call:
        shape_of(x, "x", HALF_TYPES, ("S", "H"))
        if not isinstance(weights, Mapping):
            raise InputError(f"weights must be a dict of arrays, not {type(weights).__name__}")
        experts = Experts.checked(weights, holds_wint2(weights), x, "x")
        device = common_device({"x": x, **weights})
        require_kernel(kernel)
        agree_on_weighting(call, norm_topk_prob, routed_scaling_factor)
    sent = moe_dispatch(
        *(group, x, gate_logits, experts.count, top_k),
        correction_bias=correction_bias,
        capacity=capacity,
        sub_mesh_size=sub_mesh_size,
    )
    rows, counts = sent.permute_input, sent.tokens_expert_prefix_sum
    with agreeing(group, "moe_layer"):
        outputs = run_experts(device, rows, counts, experts, capacity is not None, kernel)
    y = moe_combine(
        sent, outputs, norm_topk_prob=norm_topk_prob, routed_scaling_factor=routed_scaling_factor
    )
    return MoeOutput(y, sent.experts)
