import numpy as np
import pytest

import shardcheck as sc
from shardcheck import gpu


def on_groups(body, ranks, world, schedule=0):
    def rank(comm):
        with gpu.Group(comm) as group:
            return body(comm, group)

    return sc.run_ranks(rank, ranks, world=world, schedule=schedule)


def test_starting_never_waits_for_a_peer(world):
    def body(comm, group):
        # Rank 1 starts only after rank 0 has come back from starting.
        if comm.rank == 1:
            comm.Recv(bytearray(), 0)
        work = gpu.all_reduce.start(group, np.ones(2))
        if comm.rank == 0:
            assert not work.is_completed()
            assert not work.is_success()
            assert work.exception() is None
            with pytest.raises(RuntimeError, match="needs completed work"):
                work.result()
            comm.Send(b"", 1)
        work.synchronize()
        return work.is_completed(), work.is_success(), work.exception(), work.result().tolist()

    assert on_groups(body, 2, world) == [(True, True, None, [2, 2])] * 2


@pytest.mark.parametrize("schedule", range(6))
def test_work_on_several_groups_is_awaited_in_any_order(world, schedule):
    mesh = sc.Mesh([2, 3], names=["dp", "tp"])

    def body(comm, group):
        x = np.full(30_000, comm.rank)
        with gpu.Group.on_mesh(comm, mesh, "dp") as dp, gpu.Group.on_mesh(comm, mesh, "tp") as tp:
            works = [
                gpu.all_reduce.start(group, x, algorithm="ring"),
                gpu.all_reduce.start(dp, x),
                gpu.all_reduce.start(group, x, "max", algorithm="recursive_doubling"),
                gpu.broadcast.start(tp, x, root=2),
                gpu.scan.start(group, x),
            ]
            for i in np.random.default_rng([schedule, comm.rank]).permutation(len(works)):
                works[i].wait()
            return [np.unique(work.result()).tolist() for work in works]

    assert on_groups(body, 6, world, schedule) == [
        [[15], [2 * (r % 3) + 3], [5], [r // 3 * 3 + 2], [sum(range(r + 1))]] for r in range(6)
    ]


def test_messages_never_match_a_user_s_wildcard_receive(world):
    def body(comm, group):
        inbox = np.zeros(1)
        wildcard = comm.Irecv(inbox)
        gpu.all_reduce(group, np.ones(1))
        sending = gpu.send.start(group, np.ones(1), 1 - comm.rank)
        gpu.recv(group, np.zeros(1))
        sending.wait()
        assert not wildcard.Test()
        gpu.barrier(group)
        comm.Send(np.array([7.0]), 1 - comm.rank)
        wildcard.Wait()
        return inbox[0]

    assert on_groups(body, 2, world) == [7, 7]


@pytest.mark.parametrize("schedule", range(4))
def test_receives_from_any_rank_know_their_sources(world, schedule):
    def body(comm, group):
        if comm.rank:
            return gpu.send(group, np.full(3, comm.rank), 0)
        works = [gpu.recv.start(group, np.zeros(3, int)) for _ in range(3)]
        for work in reversed(works):
            work.wait()
        return sorted((work.source_rank(), work.result().tolist()) for work in works)

    assert on_groups(body, 4, world, schedule)[0] == [(r, [r] * 3) for r in (1, 2, 3)]


def test_result_and_source_rank_raise_where_they_do_not_apply():
    def body(comm, group):
        barrier, reduce = gpu.barrier.start(group), gpu.reduce.start(group, np.ones(1))
        barrier.wait()
        reduce.wait()
        with pytest.raises(RuntimeError, match="does not apply"):
            (reduce if comm.rank else barrier).result()
        with pytest.raises(RuntimeError, match="applies to recv"):
            reduce.source_rank()

    on_groups(body, 2, "sim")


def test_failed_work_holds_its_error_and_the_group_goes_on(world):
    def body(comm, group):
        bad = gpu.all_reduce.start(group, np.ones(1 + comm.rank))
        good = gpu.all_reduce(group, np.ones(1))
        with pytest.raises(ValueError, match="disagree on shape") as caught:
            bad.wait()
        return bad.is_completed(), bad.is_success(), bad.exception() is caught.value, good[0]

    assert on_groups(body, 2, world) == [(True, False, True, 2)] * 2


def test_closing_a_group_finishes_its_work(world):
    def body(comm, group):
        x = np.ones(2)
        gpu.all_reduce.start(group, x, out=x)
        group.close()
        with pytest.raises(ValueError, match="closed"):
            gpu.barrier(group)
        return x.tolist()

    assert on_groups(body, 3, world) == [[3, 3]] * 3
