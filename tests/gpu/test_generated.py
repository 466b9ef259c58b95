"""The main job: every op of the implementation against the reference, in both worlds."""

import pytest

import shardcheck as sc
from shardcheck.gpu import call
from shardcheck.sim.ops import OPS

COLLECTIVES = list(OPS)[: list(OPS).index("reshard")]


@pytest.mark.parametrize("op", OPS)
def test_op(op, world, device):
    # Beyond the collectives a case takes several times as long. `make soak` runs many more.
    examples = (150 if world == "sim" else 40) // (1 if op in COLLECTIVES else 3)
    record = sc.check(op, world=world, device=device, examples=examples, seed=1)
    assert (record.cases, record.invalid_calls) == (examples, len(OPS[op].invalid_calls))


@pytest.mark.parametrize("op", ["all_reduce", "scan", "reduce_scatter_v", "sparse_all_reduce"])
def test_more_ranks(op, device):
    assert sc.check(op, device=device, ranks=21, examples=20).cases == 20


@pytest.mark.parametrize("op", ["all_reduce", "all_to_all_v", "send_recv"])
def test_arrays_longer_than_one_message(op, device, monkeypatch):
    monkeypatch.setattr(call, "MESSAGE_BYTES", 101)
    assert sc.check(op, device=device, ranks=3, examples=30).cases == 30
