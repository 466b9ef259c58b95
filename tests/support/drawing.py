from shardcheck.sim.ops import OPS
from shardcheck.sim.ops.base import GroupOp, Space
from shardcheck.sim.strategies.cases import cases
from shardcheck.sim.strategies.tensor_cases import tensor_cases


def drawn_cases(op, **space):
    return (cases if isinstance(OPS[op], GroupOp) else tensor_cases)(OPS[op], Space(**space))
