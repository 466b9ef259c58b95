import numpy as np
import pytest
from on_ranks import on_ring

import shardcheck as sc
from shardcheck import gpu, training
from shardcheck.gpu.training.rings import FLAG

both_registries = pytest.mark.parametrize("unified", [True, False], ids=["unified", "legacy"])


def error_of(call, *args):
    try:
        call(*args)
    except ValueError as error:
        return f"{type(error).__name__}: {error}"
    raise AssertionError("the call was accepted")


@both_registries
def test_overlapping_rings_work_at_once(unified, world):
    def rank(comm):
        training.use_unified_comm(unified)
        rings = {5: [0, 1, 2], 7: [3, 1], 0: None}
        groups = {ring: training.create_ring(comm, ring, ranks) for ring, ranks in rings.items()}
        mine = [ring for ring, group in groups.items() if group]
        x = np.array([10**comm.rank])
        works = {ring: gpu.all_reduce.start(training.resolve_ring(ring), x) for ring in mine}
        sums = {ring: works[ring].wait() and works[ring].result().item() for ring in mine[::-1]}
        assert [training.ring_id_of(groups[ring]) for ring in mine] == mine
        place = groups[7] and groups[7].rank
        training.close_rings()
        return sums, place

    assert sc.run_ranks(rank, 4, world=world) == [
        ({0: 1111, 5: 111}, None),
        ({0: 1111, 5: 111, 7: 1010}, 1),
        ({0: 1111, 5: 111}, None),
        ({0: 1111, 7: 1010}, 0),
    ]


@pytest.mark.parametrize(
    ("unified", "missing"),
    [(True, "not found in comm_context_manager"), (False, "has not been initialized")],
)
def test_a_missing_ring_and_a_rank_outside_one(unified, missing):
    def rank(comm):
        training.use_unified_comm(unified)
        training.create_ring(comm, 1, [0])
        outside = comm.rank and error_of(training.check_batch_num, 1, 1)
        unknown = training.ring_id_of(gpu.Group(comm))
        absent = error_of(training.resolve_ring, 2)
        training.use_unified_comm(not unified)
        return missing in absent, unknown, outside, "ring 1" in error_of(training.resolve_ring, 1)

    outside = "Unavailable: ring 1 is unavailable: this rank is outside it"
    assert sc.run_ranks(rank, 2) == [(True, -1, 0, True), (True, -1, outside, True)]


@both_registries
def test_creating_a_ring_again_keeps_it_or_replaces_it(unified):
    def rank(comm):
        training.use_unified_comm(unified)
        first, second = training.create_ring(comm), training.create_ring(comm, ranks=[1, 0])
        return second is first, training.resolve_ring(0) is second, training.ring_id_of(first)

    assert sc.run_ranks(rank, 2) == [(unified, True, 0 if unified else -1)] * 2


def test_inserting_a_key_twice_is_an_error():
    def rank(comm):
        group, table = training.create_ring(comm), training.registry()
        table.create("0", None)
        return table.get("0") is group, "already in" in error_of(table.insert, "0", group)

    assert sc.run_ranks(rank, 1) == [(True, True)]


def test_the_legacy_registry_is_keyed_by_device_too():
    def rank(comm):
        training.use_unified_comm(False)
        groups = [training.create_ring(comm, device_id=device) for device in (0, 2)]
        assert [training.resolve_ring(0, device) for device in (0, 2)] == groups
        return error_of(training.resolve_ring, 0, 1), error_of(training.resolve_ring, 0)

    ((absent, ambiguous),) = sc.run_ranks(rank, 1)
    assert "has not been initialized on device 1" in absent
    assert "on the devices [0, 2]" in ambiguous


@pytest.mark.parametrize(
    ("word", "chosen"),
    [("", "Unified"), ("True", "Unified"), ("0", "Legacy"), ("false", "Legacy"), ("maybe", FLAG)],
)
def test_the_flag_chooses_unless_the_setting_does(word, chosen, monkeypatch):
    monkeypatch.setenv(FLAG, word)

    def rank(comm):
        if comm.rank:
            training.use_unified_comm(True)
        try:
            return type(training.registry()).__name__
        except ValueError as error:
            return str(error)

    first, second = sc.run_ranks(rank, 2)
    assert (first.startswith(chosen), second) == (True, "UnifiedRegistry")


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda comm: training.create_ring(comm, comm.rank // 2), "disagree on ring id: rank 2"),
        (lambda comm: training.create_ring(comm, 1, [0, comm.rank // 2 + 1]), "disagree on ranks"),
        (lambda comm: training.create_ring(comm, 1, [0, 3]), "entry 3 is out of range"),
        (lambda comm: training.create_ring(comm, 1, [1, 1]), "duplicate rank 1"),
        (lambda comm: training.create_ring(comm, 1, []), "at least one rank"),
        (
            lambda comm: (training.use_unified_comm(comm.rank > 0), training.create_ring(comm, 1)),
            "disagree on registry: rank 0",
        ),
        (lambda comm: training.check_batch_num(None if comm.rank else 1), "rank 1: flag must be"),
    ],
)
def test_bad_input_is_one_error_on_every_rank(call, cause):
    (text,) = set(on_ring(lambda comm: error_of(call, comm), 3))
    assert cause in text


def test_ranks_stop_at_the_smallest_count(world, device):
    def loop(comm):
        sizes, steps = iter([3] * (2 + comm.rank)), 0
        while training.check_batch_num(next(sizes, 0), device=device):
            steps += 1
        return steps

    assert on_ring(loop, 3, world) == [2] * 3
