import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardcheck as sc
from shardcheck import Layout, Mesh, Partial, Replicate, Shard

MESH = Mesh.from_ranks([[[0, 1, 2], [3, 4, 5]], [[6, 7, 8], [9, 10, 11]]], ["dp", "pp", "tp"])


@settings(derandomize=True, deadline=None, database=None)
@given(st.data(), sc.strategies.meshes(), st.integers(0, 3))
def test_placements_and_dims_mapping_convert_both_ways(data, mesh, ndim):
    layout = Layout(mesh, [5] * ndim, data.draw(sc.strategies.placements(mesh, ndim)))
    assert (
        Layout.from_dims_mapping(mesh, layout.shape, layout.dims_mapping, layout.partial) == layout
    )


def test_a_dims_mapping_in_placements():
    layout = Layout.from_dims_mapping(MESH, [4, 5, 6], [-1, [2, 0], -1], {"pp": "max"})
    assert layout.placements == (Shard(1, order=1), Partial("max"), Shard(1))
    assert Layout(MESH, layout.shape, layout.placements).dims_mapping == [-1, [2, 0], -1]


def test_equal_layouts_are_equal_however_they_are_written():
    by_name = Layout(MESH, [4, 5], {"tp": Shard(-1, order=7)}, skip_check_mesh=True)
    listed = Layout(Mesh([2, 2, 3]), (4, 5), [Replicate(), Replicate(), Shard(1)])
    assert (by_name, hash(by_name)) == (listed, hash(listed))
    assert by_name != listed.replace(split="balanced")


def test_a_sub_mesh_keeps_its_axis_and_names():
    part = MESH.sub_mesh("tp", -1)
    assert (part, part.names) == (Mesh([2, 2, 1], [2, 5, 8, 11]), MESH.names)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: Layout.from_dims_mapping(MESH, [4], [0], {0: "sum"}), "used twice"),
        (lambda: Layout.from_dims_mapping(MESH, [4], [3]), "entry 3 is out of range"),
        (lambda: Layout.from_dims_mapping(MESH, [4], [0, 1]), "one entry for each axis"),
        (lambda: Layout(MESH, [], {0: Shard(0)}), "0-D tensor has no axes"),
        (lambda: Layout(MESH, [4], {0: Shard}), "invalid placement"),
        (lambda: Layout(MESH, [4], {"ep": Shard(0)}), "no axis named 'ep'"),
        (lambda: Layout(MESH, [4], split="even"), "'chunk' or 'balanced'"),
        (lambda: Layout([[0, 1]], [4]), "must be a Mesh"),
        (lambda: Mesh.from_ranks([[0, 1], [2]]), "equal lengths"),
        (lambda: MESH.sub_mesh(0, 2), "index 2 is out of range"),
    ],
)
def test_bad_input_is_named(call, cause):
    with pytest.raises(sc.InputError, match=cause):
        call()
