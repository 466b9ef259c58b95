"""The `builtin` subject's expert ops: shardcheck.moe, called as a user would."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from shardcheck.gpu import Group
from shardcheck.gpu.devices import Array
from shardcheck.gpu.devices.sources import MOE_MMA, MOE_PLAIN, MOE_ROUTING, MOE_ROWS, WINT2_DECODE
from shardcheck.gpu.moe.ffn import moe_expert_ffn, moe_expert_ffn_wint2
from shardcheck.gpu.moe.layer import moe_layer
from shardcheck.gpu.moe.routing import moe_dispatch
from shardcheck.gpu.moe.wint2 import KERNELS, decode
from shardcheck.schema.expert_weights import MATRICES, SCALES


def _alone(op: Callable[..., Array], group: Group, *operands: Array, **args: Any) -> Array:
    return op(*operands, **args)


def _dispatch(
    group: Group, x: Array, logits: Array, bias: Array, local_experts: Sequence[int], **args: Any
) -> list[Array]:
    sent = moe_dispatch(group, x, logits, local_experts[group.rank], correction_bias=bias, **args)
    return [sent.experts, sent.weights, sent.permute_input, sent.tokens_expert_prefix_sum]


def _layer(
    group: Group,
    x: Array,
    logits: Array,
    correction_bias: Array,
    weights: Sequence[Array],
    bias: Array,
    **args: Any,
) -> list[Array]:
    named = dict(zip(MATRICES + SCALES, weights, strict=False), up_gate_proj_bias=bias)
    y, experts = moe_layer(group, x, logits, named, correction_bias=correction_bias, **args)
    return [experts, y]


MOE_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "wint2_decode": partial(_alone, decode),
    "moe_expert_ffn": partial(_alone, moe_expert_ffn),
    "moe_expert_ffn_wint2": partial(_alone, moe_expert_ffn_wint2),
    "moe_dispatch": _dispatch,
    "moe_layer": _layer,
}
_OF_FFN: dict[str, Sequence[Any]] = {"kernel": KERNELS, "check_counts": (True, False)}
MOE_OPTIONS: dict[str, dict[str, Sequence[Any]]] = {
    "wint2_decode": {"kernel": KERNELS},
    "moe_expert_ffn": _OF_FFN,
    "moe_expert_ffn_wint2": _OF_FFN,
    "moe_layer": {"kernel": KERNELS},
}
_GEMMS = (MOE_ROWS, MOE_MMA, MOE_PLAIN)
MOE_KERNELS = {
    "wint2_decode": (WINT2_DECODE,),
    "moe_expert_ffn": _GEMMS,
    "moe_expert_ffn_wint2": _GEMMS,
    "moe_dispatch": (MOE_ROUTING,),
    "moe_layer": (MOE_ROUTING, *_GEMMS),
}
