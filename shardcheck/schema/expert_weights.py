"""The names of the expert FFN's weight arguments, in FastDeploy's order."""

MATRICES = ("up_gate_proj_weight", "down_proj_weight")
# For 2-bit matrices only.
SCALES = (
    *("up_gate_proj_scale", "down_proj_scale"),
    *("up_gate_proj_local_scale", "up_gate_proj_code_scale", "up_gate_proj_code_zp"),
    *("down_proj_local_scale", "down_proj_code_scale", "down_proj_code_zp"),
)
