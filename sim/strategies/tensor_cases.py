"""Whole cases of an op on distributed tensors."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from hypothesis import strategies as st

from shardcheck.reference.layouts import distribute, terms_shape
from shardcheck.schema.case import Case, StridedArray
from shardcheck.schema.dtypes import HostArray
from shardcheck.schema.layout import Layout
from shardcheck.schema.mesh import Mesh
from shardcheck.sim.ops.base import Space
from shardcheck.sim.ops.tensor_op import Shape, TensorOp
from shardcheck.sim.strategies.choices import draw_seed, pick
from shardcheck.sim.strategies.layouts import Drawing, without_gaps
from shardcheck.sim.strategies.meshes import draw_mesh
from shardcheck.sim.strategies.tensors import draw_shape, draw_source

# The reference and its bound keep many wide copies of each tensor.
_WORKING_COPIES = 32


@st.composite
def tensor_cases(draw: st.DrawFn, op: TensorOp, space: Space) -> Case:
    mesh = space.mesh or draw_tensor_mesh(draw, space)
    mesh = mesh if space.mesh or space.forms_groups else without_gaps(mesh)
    drawing = Drawing(partial(pick, draw), space, mesh, pick(draw, op.dtypes_in(space)))
    axes = space.arguments.get("axis", [None])
    needed = min(0 if a is None else a + 1 if a >= 0 else -a for a in axes)
    shape = draw_shape(draw, max(op.min_ndim, needed), copies=mesh.size * _WORKING_COPIES)
    call = op.draw(drawing, _now_and_then_even_or_short(drawing, shape))
    layouts = [x if isinstance(x, Layout) else drawing.layout(x) for x in call.operands]
    layouts = _now_and_then_exempt(drawing, layouts, call.operands)
    meeting = pick(draw, (2, mesh.size, max((1, *shape)), max(1, math.prod(shape))))
    source = draw_source(draw, drawing.dtype, meeting)
    terms = [source.values(terms_shape(layout)) for layout in layouts]
    terms = terms[:1] * len(terms) if call.alike else terms
    lay_out = source.laid_out if space.forms_groups else alike_by_shape(source.laid_out)
    return Case(
        op.name,
        mesh,
        mesh.axis_indices(None),
        blocks_by_rank(mesh, layouts, terms, lay_out),
        call.args,
        options={name: pick(draw, values) for name, values in space.options.items()},
        schedule=draw_seed(draw),
        layouts=layouts,
    )


def alike_by_shape(
    lay_out: Callable[[HostArray], StridedArray],
) -> Callable[[HostArray], StridedArray]:
    """NumPy adds in the order of memory, so copies agree bit for bit only if they lie alike."""
    strides: dict[Shape, tuple[int, ...]] = {}
    return lambda x: StridedArray(x, strides.setdefault(x.shape, lay_out(x).strides))


def draw_tensor_mesh(draw: st.DrawFn, space: Space) -> Mesh:
    """Of two meshes, the one with more axes longer than 1: most layout faults need two."""
    ranks = space.draw_most_ranks(draw)
    first, second = draw_mesh(draw, ranks), draw_mesh(draw, ranks)
    richer = sum(side > 1 for side in second.shape) > max(1, sum(side > 1 for side in first.shape))
    mesh = second if richer else first
    if space.favours_small_meshes and (pick(draw, range(8)) < 7 or mesh.ndim > 2):
        # There, an axis of one rank costs as much as any other.
        return Mesh([side for side in mesh.shape if side > 1] or [1], mesh.ranks)
    return mesh


def blocks_by_rank(
    mesh: Mesh,
    layouts: Sequence[Layout],
    terms: Sequence[HostArray],
    lay_out: Callable[[HostArray], StridedArray] = StridedArray.contiguous,
) -> list[list[StridedArray]]:
    blocks = [distribute(layout, values) for layout, values in zip(layouts, terms, strict=True)]
    absent = [no_block(layout, values.dtype) for layout, values in zip(layouts, terms, strict=True)]
    return [
        [
            lay_out(held[rank]) if rank in held else none
            for held, none in zip(blocks, absent, strict=True)
        ]
        for rank in mesh.ranks
    ]


def no_block(layout: Layout, dtype: np.dtype) -> StridedArray:
    """What a rank outside the layout's mesh is given."""
    return StridedArray.contiguous(np.empty((0,) * max(layout.ndim, 1), dtype))


def _now_and_then_even_or_short(drawing: Drawing, shape: Shape) -> Shape:
    """Some rules keep a split only where it is even, which sides drawn alone seldom are.

    And an empty block that passes for zeros shows only beside a few values, which may all be less.
    """
    kind, step = (
        drawing.pick(("any",) * 5 + ("short", "short", "even", "even", "even")),
        drawing.mesh.size,
    )
    if kind != "even":
        return shape if kind == "any" else tuple(min(side, 1 + side % 2) for side in shape)
    return tuple(-(-side // step) * step if axis < 2 else side for axis, side in enumerate(shape))


def _now_and_then_exempt(
    drawing: Drawing, layouts: list[Layout], drawn: Sequence[Shape | Layout]
) -> list[Layout]:
    """Moves one of several operands to another mesh, where the mesh check lets it be."""
    if drawing.pick(range(8)) < 7 or len(layouts) < 2 or not drawing.space.forms_groups:
        return layouts
    i, mesh = drawing.pick(range(len(layouts))), drawing.mesh
    if isinstance(drawn[i], Layout):
        return layouts
    other = drawing.pick([Mesh([mesh.size], mesh.ranks[::-1]), mesh.sub_mesh(0, -1)])
    layouts[i] = drawing.layout(layouts[i].shape, other).replace(
        skip_check_mesh=layouts[i].ndim > 0
    )
    return layouts
