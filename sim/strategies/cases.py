"""Whole cases of an op."""

from hypothesis import strategies as st

from shardcheck.reference.mesh import groups
from shardcheck.schema.case import Case
from shardcheck.sim.ops.base import GroupOp, Space
from shardcheck.sim.strategies.choices import draw_seed, pick
from shardcheck.sim.strategies.meshes import draw_group_axes, draw_mesh


@st.composite
def cases(draw: st.DrawFn, op: GroupOp, space: Space) -> Case:
    smallest = min(space.arguments.get("root", [0])) + 1
    most = max(smallest, space.draw_most_ranks(draw))
    mesh = space.mesh or draw_mesh(draw, 1 if op.is_local else most, smallest)
    axes = draw_group_axes(draw, mesh, smallest)
    members = groups(mesh, axes)
    drawn = op.strategy(draw, space, len(members[0]), mesh.size)
    inputs = {rank: drawn.operands(i) for group in members for i, rank in enumerate(group)}
    return Case(
        op.name,
        mesh,
        axes,
        [inputs[rank] for rank in mesh.ranks],
        drawn.args,
        options={name: pick(draw, values) for name, values in space.options.items()},
        schedule=draw_seed(draw),
    )
