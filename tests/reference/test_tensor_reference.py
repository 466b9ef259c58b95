"""The reference for distributed tensors, against values worked out apart from it."""

from functools import partial

import numpy as np
import pytest

from shardcheck import Layout, Mesh, Partial, Shard
from shardcheck.reference import gradients, tensors
from shardcheck.reference.layouts import collect, distribute, value_of


def test_blocks_follow_the_mesh_s_order_and_the_convention():
    layout = Layout(Mesh([2, 2], [3, 2, 1, 0]), [5], [Shard(0), Shard(0)])
    blocks = distribute(layout, np.arange(5))
    assert {rank: b.tolist() for rank, b in blocks.items()} == {3: [0, 1], 2: [2], 1: [3], 0: [4]}
    assert collect(layout, blocks).tolist() == [0, 1, 2, 3, 4]


def test_the_last_partial_axis_is_reduced_first():
    layout = Layout(Mesh([2, 2]), [], [Partial("sum"), Partial("max")])
    blocks = dict(enumerate(map(np.array, [1, 5, 7, 2])))
    assert value_of(layout, collect(layout, blocks)) == 5 + 7


def test_a_reduction_of_one_term_is_that_term():
    for reduce, term in ("sum", -0.0), ("prod", complex(1, -np.inf)):
        layout = Layout(Mesh([1]), [], [Partial(reduce)])
        assert repr(type(term)(value_of(layout, np.array([term])))) == repr(term)


def test_swiglu_and_softmax_at_known_points():
    ln3 = np.log(3)
    assert tensors.swiglu([np.array([ln3, 0, 4, 9])]) == pytest.approx([3 * ln3, 0])
    assert tensors.softmax(np.array([1000, 1000 + ln3]), -1) == pytest.approx([0.25, 0.75])


def of_list(forward, backward, **args):
    return lambda *xs: forward(xs, **args), lambda dz, *xs: backward(xs, dz, **args)


def of_operands(forward, backward, **args):
    return partial(forward, **args), lambda dz, *xs: backward(*xs, dz, **args)


elementwise = partial(of_list, tensors.elementwise, gradients.elementwise_grad)
swiglu = of_list(tensors.swiglu, gradients.swiglu_grad)
matmul = partial(of_operands, tensors.matmul, gradients.matmul_grad)
reduce = partial(of_operands, tensors.reduce, gradients.reduce_grad)
CALLS = [
    *((elementwise(function=name), [(2, 3)]) for name in tensors.UNARY),
    *((elementwise(function=name), [(2, 1, 3), (4, 1)]) for name in tensors.BINARY),
    (swiglu, [(2, 6)]),
    (swiglu, [(3,), (2, 1)]),
    (matmul(trans_x=True, trans_y=False), [(2, 1, 4, 3), (5, 4, 2)]),
    (matmul(trans_x=True, trans_y=True), [(4,), (2, 3, 4)]),
    (matmul(trans_x=False, trans_y=True), [(2, 3, 4), (4,)]),
    (matmul(trans_x=False, trans_y=False), [(4,), (4,)]),
    *(
        (reduce(axis=[0, -1], keep_dim=False, reduce=name), [(2, 3, 2)])
        for name in ("sum", "avg", "prod", "max", "min")
    ),
]


@pytest.mark.parametrize(("pair", "shapes"), CALLS)
def test_gradients_match_finite_differences(pair, shapes):
    (forward, backward), rng, step = pair, np.random.default_rng(0), 1e-6
    xs = [rng.standard_normal(shape) for shape in shapes]
    with np.errstate(invalid="ignore"):
        xs = xs if np.isfinite(forward(*xs)).all() else [np.abs(x) for x in xs]
    dz = rng.standard_normal(np.shape(forward(*xs)))
    for x, grad in zip(xs, backward(dz, *xs), strict=True):
        for index in np.ndindex(x.shape):
            x[index] += step
            above = (forward(*xs) * dz).sum()
            x[index] -= 2 * step
            below = (forward(*xs) * dz).sum()
            x[index] += step
            assert grad[index] == pytest.approx((above - below) / (2 * step), rel=1e-6, abs=1e-8)


def test_ties_share_and_a_zero_factor_gets_the_others_product():
    x, dy = np.array([3.0, 0, 3, 2]), np.array(8.0)
    assert gradients.reduce_grad(x, dy, None, False, "max")[0].tolist() == [4, 0, 4, 0]
    assert gradients.reduce_grad(x, dy, None, False, "prod")[0].tolist() == [0, 144, 0, 0]
