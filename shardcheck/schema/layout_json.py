"""Meshes and layouts as JSON."""

from collections.abc import Sequence
from typing import Any

from shardcheck.schema.errors import InputError
from shardcheck.schema.json_input import json_object, of_type
from shardcheck.schema.layout import Layout
from shardcheck.schema.limits import MAX_MESH_AXES
from shardcheck.schema.mesh import Mesh


def mesh_to_json(mesh: Mesh) -> dict[str, Any]:
    names = {"names": list(mesh.names)} if mesh.names else {}
    return {"shape": list(mesh.shape), "ranks": list(mesh.ranks), **names}


def mesh_from_json(value: Any) -> Mesh:
    json_object(value, "mesh", ("shape",), ("ranks", "names"))
    names = of_type(value.get("names", []), list, "mesh names")
    return Mesh(value["shape"], value.get("ranks"), names)


def layout_to_json(layout: Layout, mesh: Mesh, with_shape: bool = True) -> dict[str, Any]:
    """Leaves out what is at its default, and the mesh if it is `mesh`."""
    value: dict[str, Any] = {"shape": list(layout.shape)} if with_shape else {}
    value["map"] = layout.dims_mapping
    if layout.partial:
        value["partial"] = {str(axis): reduce for axis, reduce in layout.partial.items()}
    if layout.split != "chunk":
        value["split"] = layout.split
    if layout.mesh != mesh:
        value["mesh"] = mesh_to_json(layout.mesh)
    if layout.skip_check_mesh:
        value["skip_check_mesh"] = True
    return value


def layout_from_json(value: Any, mesh: Mesh, shape: Sequence[int] | None = None) -> Layout:
    """A target of resharding has no shape of its own, but takes `shape`."""
    required = ("shape", "map") if shape is None else ("map",)
    json_object(value, "a layout", required, ("partial", "split", "mesh", "skip_check_mesh"))
    partial = of_type(value.get("partial", {}), dict, "partial")
    if not partial.keys() <= set(map(str, range(MAX_MESH_AXES))):
        raise InputError("the keys of partial must be mesh axes")
    return Layout.from_dims_mapping(
        mesh_from_json(value["mesh"]) if "mesh" in value else mesh,
        value["shape"] if shape is None else shape,
        of_type(value["map"], list, "map"),
        {int(axis): reduce for axis, reduce in partial.items()},
        split=value.get("split", "chunk"),
        skip_check_mesh=of_type(value.get("skip_check_mesh", False), bool, "skip_check_mesh"),
    )
