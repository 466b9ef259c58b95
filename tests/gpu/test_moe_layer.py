import itertools

import numpy as np
import pytest
from on_ranks import refusals, results

import shardcheck as sc
import shardcheck.gpu.moe.layer
from shardcheck import moe

HALF = np.float16


def layer_arguments(experts=2, total=4):
    return {
        "x": np.ones((3, 2), HALF),
        "gate_logits": np.zeros((3, total), np.float32),
        "weights": {
            "up_gate_proj_weight": np.ones((experts, 2, 2), HALF),
            "down_proj_weight": np.ones((experts, 1, 2), HALF),
        },
        "top_k": 2,
    }


@pytest.mark.parametrize(
    ("odd", "cause"),
    [
        ({"top_k": 1}, "ranks disagree on top k"),
        ({"capacity": 9}, "ranks disagree on capacity"),
        ({"norm_topk_prob": True}, "ranks disagree on norm topk prob"),
        ({"routed_scaling_factor": "2"}, "on rank 1: routed_scaling_factor must be a number"),
        ({"gate_logits": np.zeros((2, 4), np.float32)}, "on rank 1: gate_logits must have the"),
        ({"correction_bias": np.zeros(4)}, "on rank 1: correction_bias must be float32"),
        ({"weights": [1]}, "on rank 1: weights must be a dict"),
        ({"weights": {"w1": 1}}, "on rank 1: 'w1' is not one of the experts' arrays"),
        ({"x": np.ones((3, 5), HALF)}, "on rank 1: up_gate_proj_weight has K = 2, but x has H = 5"),
        (layer_arguments(experts=3), "gate_logits has 4 experts, but the sub-meshes hold [2, 3]"),
    ],
)
def test_one_rank_s_bad_input_is_an_error_on_all(odd, cause, world):
    def body(group):
        moe.moe_layer(group, **layer_arguments() | (odd if group.rank else {}))

    first, second = refusals(body, 2, world)
    assert (cause in first, first) == (True, second)


def test_the_ranks_of_a_sub_mesh_hold_the_same_experts():
    def body(group):
        moe.moe_layer(group, **layer_arguments(4 - group.rank), sub_mesh_size=2)

    assert set(refusals(body, 2)) == {
        "rank 1 holds 3 experts, but rank 0 of the same sub-mesh holds 4"
    }


def test_outputs_of_another_shape_are_an_error_on_all():
    def body(group):
        sent = moe.moe_dispatch(group, np.ones((1, 2), HALF), np.zeros((1, 2), np.float32), 1, 2)
        moe.moe_combine(sent, sent.permute_input[group.rank :])

    assert set(refusals(body, 2)) == {"on rank 1: outputs must have the shape [2, 2], not [1, 2]"}


def test_logits_that_are_not_numbers_spoil_only_their_token():
    def body(group):
        given = layer_arguments()
        given["gate_logits"][:] = [[0, np.nan, 0, 1], [-np.inf] * 4, [0, 0, 0, 1]]
        return moe.moe_layer(group, **given)

    for y, experts in results(body, 2):
        assert experts.tolist() == [[0, 1], [0, 1], [3, 0]]
        assert np.isnan(y).tolist() == [[True, True], [True, True], [False, False]]


def test_each_row_crosses_once_to_each_rank_of_its_expert():
    x = np.arange(6, dtype=HALF).reshape(3, 2)

    def body(group):
        logits = np.eye(2, dtype=np.float32)[[1, 0, 1]]
        sent = moe.moe_dispatch(group, x + 10 * group.rank, logits, 1, 1, sub_mesh_size=2)
        y = moe.moe_combine(sent, sent.permute_input / HALF(2), norm_topk_prob=True)
        return sent.permute_input[:, 0].tolist(), y.tolist()

    rows, ys = zip(*results(body, 4), strict=True)
    assert rows == (*[[2, 12, 22, 32]] * 2, *[[0, 4, 10, 14, 20, 24, 30, 34]] * 2)
    assert list(ys) == [(x + 10 * rank).tolist() for rank in range(4)]


def test_arguments_that_no_mesh_fits_are_bad_usage():
    with pytest.raises(sc.InputError, match="no case can be drawn"):
        sc.check("moe_dispatch", mesh="3", sub_mesh_size=[2], examples=2)


@pytest.mark.parametrize("failing", ["layer.run_experts", "routing._places"])
def test_one_rank_out_of_memory_is_an_error_on_all(failing, monkeypatch):
    module, name = failing.split(".")
    real, calls = getattr(getattr(shardcheck.gpu.moe, module), name), itertools.count()

    def fails_once(*args):
        if not next(calls):
            raise MemoryError("out of memory")
        return real(*args)

    monkeypatch.setattr(f"shardcheck.gpu.moe.{failing}", fails_once)
    first, second = refusals(lambda group: moe.moe_layer(group, **layer_arguments()), 2)
    assert (first.endswith("out of memory"), first) == (True, second)


def test_numpy_integers_and_absent_scales_are_taken():
    def body(group):
        given = layer_arguments() | {"top_k": np.uint64(2), "capacity": np.uint64(6)}
        given["weights"]["up_gate_proj_scale"] = None
        return moe.moe_layer(group, **given).experts.tolist()

    assert results(body, 2) == [[[0, 1]] * 3] * 2
