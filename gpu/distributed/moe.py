"""Sub-mesh tensors, for experts that each live on a slice of the mesh."""

from collections.abc import Sequence

from shardcheck.gpu.distributed.creation import if_inside
from shardcheck.gpu.distributed.tensor import DistTensor, require_fit, require_tensors
from shardcheck.gpu.splits import split_counts, with_length
from shardcheck.schema.errors import InputError
from shardcheck.schema.layout import SPLITS, Layout, Placements
from shardcheck.schema.mesh import Mesh
from shardcheck.schema.placements import Partial, Placement, Replicate, Shard


def moe_sub_mesh_tensors(x: DistTensor, mesh_axis: int | str = -1) -> list[DistTensor]:
    """One tensor for each sub-mesh along `mesh_axis`: its slice of x if that axis splits x, else x.

    They carry skip_check_mesh. No data moves, unless that axis is Partial or an inner split.
    """
    require_tensors("moe_sub_mesh_tensors", [x])
    (along,) = x.mesh.axis_indices([mesh_axis])
    cut = x.placements[along]
    placements = _replaced(x.placements, along, Replicate() if isinstance(cut, Partial) else cut)
    ready = x.reshard(_cut_first(x.layout.replace(placements=placements), along))
    return [
        DistTensor(x.group, if_inside(x.group, ready.local, layout), layout)
        for layout in _sub_layouts(ready.layout, along)
    ]


def moe_global_mesh_tensor(
    tensors: Sequence[DistTensor], mesh: Mesh, placements: Placements, mesh_axis: int | str = -1
) -> DistTensor:
    """Joins one tensor for each sub-mesh. The placement of `mesh_axis` says what they are.

    Shard: its slices. Partial: terms to reduce. Replicate: copies, which the caller keeps equal.
    """
    target, first = joined_layout(tensors, mesh, placements, mesh_axis), tensors[0]
    (along,) = mesh.axis_indices([mesh_axis])
    joined, cut = _cut_first(target, along), target.placements[along]
    if isinstance(cut, Partial):
        # The terms are whole values, so another kind of reduction may not wait until after theirs.
        waiting = {
            i: p for i, p in enumerate(joined.placements) if isinstance(p, Shard) or p == cut
        }
        joined = joined.replace(placements=waiting)
    parts = [x.reshard(to) for x, to in zip(tensors, _sub_layouts(joined, along), strict=True)]
    mine = next((part for part in parts if part.in_mesh), parts[0])
    return DistTensor(first.group, mine.local, joined).reshard(target)


def joined_layout(
    tensors: Sequence[DistTensor], mesh: Mesh, placements: Placements, mesh_axis: int | str
) -> Layout:
    first = require_tensors("moe_global_mesh_tensor", tensors)[0]
    like = Layout(mesh, first.shape, placements, split=first.layout.split)
    (along,) = mesh.axis_indices([mesh_axis])
    _require_one_for_each_sub_mesh(tensors, mesh, along)
    require_fit(first.group, like, first.dtype)
    return _whole_layout([x.shape for x in tensors], like, along)


def _replaced(placements: Sequence[Placement], along: int, new: Placement) -> list[Placement]:
    return [new if axis == along else placement for axis, placement in enumerate(placements)]


def _cut_first(layout: Layout, along: int) -> Layout:
    """Only the mesh axis that cuts first gives each sub-mesh one unbroken slice."""
    mapping = [sorted(axes, key=lambda axis: axis != along) for axes in layout.splitters]
    return Layout.from_dims_mapping(
        layout.mesh, layout.shape, mapping, layout.partial, split=layout.split
    )


def _sub_layouts(layout: Layout, along: int) -> list[Layout]:
    cut, count = layout.placements[along], layout.mesh.shape[along]
    shapes = [layout.shape] * count
    if isinstance(cut, Shard):
        lengths = split_counts(layout.split, layout.shape[cut.axis], count)
        shapes = [with_length(layout.shape, cut.axis, length) for length in lengths]
    placements = _replaced(layout.placements, along, Replicate())
    return [
        layout.replace(
            mesh=layout.mesh.sub_mesh(along, i),
            shape=shape,
            placements=placements,
            skip_check_mesh=True,
        )
        for i, shape in enumerate(shapes)
    ]


def _whole_layout(shapes: Sequence[tuple[int, ...]], like: Layout, along: int) -> Layout:
    cut, shape = like.placements[along], like.shape
    if isinstance(cut, Shard) and all(len(other) == like.ndim for other in shapes):
        shape = with_length(shape, cut.axis, sum(other[cut.axis] for other in shapes))
    for split in (like.split, *SPLITS):
        layout = like.replace(shape=shape, split=split)
        if [part.shape for part in _sub_layouts(layout, along)] == list(shapes):
            return layout
    raise InputError(
        f"shapes do not match: {[list(shape) for shape in shapes]} are not the parts of one "
        f"tensor under {cut!r}, by chunks or balanced"
    )


def _require_one_for_each_sub_mesh(tensors: Sequence[DistTensor], mesh: Mesh, along: int) -> None:
    if len(tensors) != mesh.shape[along]:
        raise InputError(
            f"mesh axis {along} has {mesh.shape[along]} sub-meshes, "
            f"but {len(tensors)} tensors are given"
        )
    for i, x in enumerate(tensors):
        if x.mesh != (wanted := mesh.sub_mesh(along, i)):
            raise InputError(
                f"tensor {i} has different mesh from sub-mesh {i}: "
                f"{x.mesh.describe()} against {wanted.describe()}"
            )
        if x.dtype != tensors[0].dtype or x.group is not tensors[0].group:
            raise InputError(f"tensor {i} differs from tensor 0 in its dtype or its Group")
