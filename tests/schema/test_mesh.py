import pytest

import shardcheck as sc


def test_meshes_are_equal_by_shape_and_rank_order_but_not_names():
    assert sc.Mesh([2, 2], names=["dp", "tp"]) == sc.Mesh.parse("2x2")
    assert sc.Mesh([2], [1, 0]) != sc.Mesh([2])
    assert sc.Mesh([1, 2]) != sc.Mesh([2])


def test_axes_by_name_or_from_the_end():
    assert sc.Mesh([2, 3, 1], names=["a", "b", "c"]).axis_indices(["b", -1, 0]) == (1, 2, 0)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: sc.Mesh([2], [1, 1]), "duplicate rank 1"),
        (lambda: sc.Mesh([2], [0]), "needs 2 ranks, not 1"),
        (lambda: sc.Mesh([2], [0, -1]), "-1 is out of range"),
        (lambda: sc.Mesh([2, 0]), "0 is out of range"),
        (lambda: sc.Mesh([2.0]), "must be an integer"),
        (lambda: sc.Mesh([]), "1 to 8 axes"),
        (lambda: sc.Mesh([9999, 9999]), "past the limit"),
        (lambda: sc.Mesh([2, 2], names=["a", "a"]), "distinct axis names"),
        (lambda: sc.Mesh.parse("2x"), "invalid mesh"),
        (lambda: sc.Mesh([2, 2]).axis_indices([0, -2]), "used twice"),
        (lambda: sc.Mesh([2]).axis_indices("tp"), "no axis named 'tp'"),
        (lambda: sc.Partial("median"), "invalid placement"),
        (lambda: sc.Shard("0"), "invalid placement"),
    ],
)
def test_invalid_values_name_their_cause(make, cause):
    with pytest.raises(sc.InputError, match=cause):
        make()
