"""Mixture-of-experts: 2-bit weights, the expert FFN, and the expert-parallel layer."""

from shardcheck.gpu.moe.encoding import encode, quantize_experts
from shardcheck.gpu.moe.experts import ArraySpec
from shardcheck.gpu.moe.ffn import infer_moe_expert_ffn, moe_expert_ffn, moe_expert_ffn_wint2
from shardcheck.gpu.moe.layer import moe_layer
from shardcheck.gpu.moe.routing import moe_combine, moe_dispatch
from shardcheck.gpu.moe.wint2 import Wint2, decode, tile, untile

__all__ = [
    "ArraySpec",
    "Wint2",
    "decode",
    "encode",
    "infer_moe_expert_ffn",
    "moe_combine",
    "moe_dispatch",
    "moe_expert_ffn",
    "moe_expert_ffn_wint2",
    "moe_layer",
    "quantize_experts",
    "tile",
    "untile",
]
