"""The checker for each kind of op."""

from shardcheck.schema.case import Case
from shardcheck.sim.bounds import Precision
from shardcheck.sim.expectation import expect
from shardcheck.sim.group_checker import GroupChecker
from shardcheck.sim.ops import get_op
from shardcheck.sim.ops.base import GroupOp, Op
from shardcheck.sim.ops.tensor_op import TensorOp
from shardcheck.sim.subjects.base import Subject
from shardcheck.sim.tensors.checker import TensorChecker
from shardcheck.sim.tensors.expectation import expect_tensors
from shardcheck.sim.verdict import Checker
from shardcheck.sim.worlds.base import World


def checker_for(op: Op, subject: Subject, world: World, device: str) -> Checker:
    return (GroupChecker if isinstance(op, GroupOp) else TensorChecker)(op, subject, world, device)


def require_valid(case: Case) -> None:
    op = get_op(case.op)
    if isinstance(op, GroupOp):
        expect(op, case, Precision())
    elif isinstance(op, TensorOp):
        expect_tensors(op, case, Precision())
