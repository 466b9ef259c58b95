"""A small op program, and the pass that rewrites all-reduce nodes into its instructions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from shardcheck.gpu.group import Group
from shardcheck.gpu.training.rings import ring_id_of
from shardcheck.schema.errors import InputError


@dataclass(frozen=True)
class Instruction:
    """`inputs` and `outputs` give the names of the variables in each of the op's slots."""

    type: str
    inputs: Mapping[str, Sequence[str]]
    outputs: Mapping[str, Sequence[str]]
    attrs: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class AllReduceNode:
    """A sum over `group`. An input of None is a placeholder, which only orders the graph."""

    inputs: Sequence[str | None]
    # None is a node without a communicator, which emits nothing.
    group: Group | None
    fused: bool = False


def rewrite_all_reduce(nodes: Sequence[AllReduceNode | Instruction]) -> list[Instruction]:
    program: list[Instruction] = []
    for number, node in enumerate(nodes):
        if isinstance(node, Instruction):
            program.append(node)
        elif not isinstance(node, AllReduceNode):
            raise InputError(f"node {number} is no AllReduceNode or Instruction: {node!r}")
        elif node.group is not None:
            program += _instructions(node, f"node {number}", emitted=len(program))
    return program


def _instructions(node: AllReduceNode, label: str, emitted: int) -> list[Instruction]:
    assert node.group is not None
    names = [name for name in node.inputs if name is not None]
    if isinstance(node.inputs, str) or not names or not all(isinstance(n, str) for n in names):
        raise InputError(f"{label} needs a list of one or more variables' names")
    ring_id = ring_id_of(node.group)
    if ring_id < 0:
        raise InputError(
            f"the communicator of {label}, over {names}, is in no ring of the registry in use: "
            "make it with create_ring"
        )
    backward = {"op_role": "backward"}
    whole = [f"fake_coalesce_{emitted}"] if node.fused else names[:1]
    attrs = {"ring_id": ring_id, "use_calc_stream": False, **backward}
    reduction = Instruction("c_allreduce_sum", {"X": whole}, {"Out": whole}, attrs)
    if not node.fused:
        return [reduction]
    return [
        Instruction("check_memory_continue", {"X": names}, {"Out": whole, "XOut": names}, backward),
        reduction,
        *(Instruction("depend", {"X": [name], "Dep": whole}, {"Out": [name]}) for name in names),
    ]
