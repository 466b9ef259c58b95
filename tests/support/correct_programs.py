"""mpi4py programs for 4 ranks that must raise no alarm: `correct_programs.py NAME ...`.

Each checks its own results, so a run under a real MPI shows that the program is right.
"""

import array
import datetime
import logging
import os
import random
import sys
import time
import warnings
from dataclasses import dataclass

import numpy as np
from mpi4py import MPI
from mpi4py.util import dtlib

CORRECT = {}
steps_taken = []


def correct(program):
    CORRECT[program.__name__] = program
    return program


@correct
def passes_objects(comm):
    if comm.rank == 0:
        comm.send({"step": 7}, dest=1, tag=11)
        comm.isend([2 + 3j], dest=1, tag=12).wait()
    elif comm.rank == 1:
        assert comm.recv(source=0, tag=11) == {"step": 7}
        assert comm.irecv(source=0, tag=12).wait() == [2 + 3j]


@correct
def passes_buffers(comm):
    x, y = np.arange(500, dtype="i"), array.array("d", [1.5, 2.5])
    if comm.rank == 0:
        comm.Send([x, MPI.INT], dest=1, tag=77)
        comm.Ssend(y, dest=1)
        comm.Send([np.ones(2), MPI.BYTE], dest=1)
    elif comm.rank == 1:
        got, pair = np.empty(500, "i"), np.empty(2)
        comm.Recv([got, 500, MPI.INT], source=0, tag=77)
        comm.Recv(pair, 0)
        assert (got.tolist(), pair.tolist()) == (x.tolist(), [1.5, 2.5])
        comm.Recv(pair, 0)


@correct
def scatters_and_gathers(comm):
    squares = [n * n for n in range(4)]
    assert comm.scatter(squares if comm.rank == 0 else None) == comm.rank**2
    assert comm.gather(comm.rank**2) == (None if comm.rank else squares)
    rows, row = np.repeat(np.arange(4, dtype="i"), 5).reshape(4, 5), np.empty(5, "i")
    comm.Scatter(None if comm.rank else rows, row, root=0)
    back = None if comm.rank else np.empty_like(rows)
    comm.Gather(row, back, root=0)
    assert comm.rank or (back == rows).all()


@correct
def multiplies_a_matrix(comm):
    whole, matrix = np.zeros(8), np.arange(64.0).reshape(8, 8)
    comm.Allgather([np.full(2, float(comm.rank)), MPI.DOUBLE], [whole, MPI.DOUBLE])
    print(matrix[2 * comm.rank :][:2] @ whole)


@correct
def integrates(comm):
    steps = np.array(100 * (comm.rank == 0), "i")
    comm.Bcast([steps, MPI.INT], root=0)
    points = (np.arange(comm.rank, steps, comm.size) + 0.5) / steps
    pi = np.array(0.0)
    comm.Reduce([np.array((4 / (1 + points**2)).sum() / steps), MPI.DOUBLE], [pi, MPI.DOUBLE])
    assert comm.rank or abs(pi - np.pi) < 1e-4


@correct
def orders_its_sends_by_parity(comm):
    right, left = (comm.rank + 1) % 4, (comm.rank - 1) % 4
    if comm.rank % 2:
        comm.send(comm.rank, right)
    assert comm.recv(source=left) == left
    if not comm.rank % 2:
        comm.send(comm.rank, right)


@correct
def sums_what_any_rank_sends(comm):
    if comm.rank:
        comm.send(comm.rank, 0, tag=comm.rank)
    else:
        print(sum(comm.recv(source=MPI.ANY_SOURCE, tag=MPI.ANY_TAG) for _ in range(3)))


@correct
def hands_out_tasks(comm):
    status = MPI.Status()
    if comm.rank:
        comm.send(None, 0)
        while (task := comm.recv(source=0)) is not None:
            comm.send((task, task**2), 0)
        return
    tasks, results = iter(range(10)), []
    for _ in range(13):
        results.append(comm.recv(status=status))
        comm.send(next(tasks, None), status.Get_source())
    print(sorted(filter(None, results)))


@correct
def sizes_its_buffer_by_a_probe(comm):
    if comm.rank:
        return comm.Send(np.ones(comm.rank, "f"), 0)
    lengths, status = {}, MPI.Status()
    for _ in range(3):
        comm.Probe(status=status)
        lengths[status.source] = status.Get_count(MPI.FLOAT)
        comm.Recv(np.empty(lengths[status.source], "f"), status.source, status.tag)
    assert lengths == {1: 1, 2: 2, 3: 3}
    return None


@correct
def takes_matched_messages(comm):
    sends = [comm.isend(comm.rank, 0), comm.Isend(np.ones(2), 1)]
    if comm.rank == 0:
        assert sorted(comm.mprobe().recv() for _ in range(4)) == [0, 1, 2, 3]
    for _ in range(4 * (comm.rank == 1)):
        while not (message := comm.Improbe()):
            pass
        message.Recv(got := np.zeros(2))
        assert got.all()
    MPI.Request.Waitall(sends)


@correct
def polls_while_a_peer_sleeps(comm):
    if comm.rank == 0:
        time.sleep(0.05)
        MPI.Request.waitall([comm.isend("late", peer) for peer in (1, 2, 3)])
        return
    request = comm.irecv(source=0)
    while not (answer := request.test())[0]:
        if comm.rank == 1:
            time.sleep(0.001)
    print(answer[1])


@correct
def gives_up_polling_in_time(comm):
    request, end = comm.Irecv(np.zeros(1), tag=9), MPI.Wtime() + 0.2
    while MPI.Wtime() < end and not request.Test():
        pass
    request.Cancel()
    request.Wait(status := MPI.Status())
    assert status.Is_cancelled()


@correct
def completes_in_any_order(comm):
    got = np.zeros((4, 1))
    requests = [comm.Irecv(got[peer], peer) for peer in range(4)]
    requests += [comm.Isend(np.full(1, float(comm.rank)), peer) for peer in range(4)]
    MPI.Request.Waitany(requests)
    while MPI.Request.Waitsome(requests) is not None:
        pass
    print(got.ravel())


@correct
def prints_times(comm):
    start, wall = MPI.Wtime(), datetime.datetime.now()
    comm.Barrier()
    time.sleep(0.002 * comm.rank)
    comm.Barrier()
    took = MPI.Wtime() - start
    print(f"{took} {took:.3f} {took:.2f} {1000 * took:.0f} ms", time.time(), wall, os.getpid())


@correct
def prints_the_slowest_rank(comm):
    start = MPI.Wtime()
    comm.Barrier()
    print(np.argmax(comm.allgather(MPI.Wtime() - start)))


@correct
def sleeps_by_the_calendar(comm):
    start, wall = time.monotonic(), datetime.datetime.now()
    time.sleep(0.03)
    assert min(time.monotonic() - start, (datetime.datetime.now() - wall).total_seconds()) >= 0.029


@correct
def shares_one_array_between_blocks_that_lie_apart(comm):
    x = np.arange(8.0)
    comm.Alltoallv([x, [1] * 4, [0, 2, 4, 6], MPI.DOUBLE], [x, [1] * 4, [1, 3, 5, 7], MPI.DOUBLE])
    assert x[1::2].tolist() == [2 * comm.rank] * 4


@correct
def prints_coin_tosses(comm):
    for _ in range(3):
        print(random.random() < 0.5, np.random.randint(2), np.random.default_rng().random())
        comm.Barrier()
    print(*["again\n"] * random.randrange(3), object())


@correct
def seeds_global_generators_by_rank(comm):
    random.seed(comm.rank)
    np.random.seed(comm.rank)
    own, numpy_s = random.Random(comm.rank), np.random.RandomState(comm.rank)
    for _ in range(3):
        comm.Barrier()
        assert (random.random(), np.random.randn()) == (own.random(), numpy_s.randn())


@correct
def keeps_state_in_modules(comm):
    logging.basicConfig(stream=sys.stdout, format=f"{comm.rank}: %(message)s", level="INFO")
    os.environ["MY_RANK"] = str(comm.rank)
    steps_taken.append(comm.rank)
    warnings.warn("shown once in a process", stacklevel=1)
    comm.Barrier()
    logging.getLogger("solver").info("done")
    assert (steps_taken, os.environ["MY_RANK"]) == ([comm.rank], str(comm.rank))


@dataclass
class Particle:
    mass: int


@correct
def sends_its_own_classes(comm):
    assert comm.allgather(Particle(comm.rank)) == [Particle(mass) for mass in range(4)]


@correct
def exchanges_halos(comm):
    grid = comm.Create_cart(MPI.Compute_dims(comm.size, 2), periods=[False, True])
    u = np.full((4, 3), float(grid.rank))
    up, down = grid.Shift(0, 1)
    for _ in range(3):
        requests = [grid.Irecv(u[0], up), grid.Irecv(u[-1], down)]
        requests += [grid.Isend(u[1], up), grid.Isend(u[-2], down)]
        MPI.Request.Waitall(requests)
        u[1:-1] = (u[:-2] + u[2:]) / 2
    row = grid.Sub([False, True])
    assert isinstance(row, MPI.Cartcomm)
    print(grid.coords, row.allreduce(u.sum()))


@correct
def overlaps_collectives(comm):
    total, top = np.zeros(2), np.full(1, comm.rank)
    requests = [comm.Iallreduce(np.ones(2), total), comm.Iallreduce(MPI.IN_PLACE, top, MPI.MAX)]
    requests.append(comm.Ibarrier())
    comm.Barrier()
    while not MPI.Request.Testall(requests[::-1]):
        pass
    assert (total.tolist(), top.tolist()) == ([4, 4], [3])


@correct
def cuts_unevenly(comm):
    counts, starts = (1, 0, 3, 2), (5, 0, 2, 0)
    datatype, mine = dtlib.from_numpy_dtype(np.int64), np.zeros(counts[comm.rank], np.int64)
    comm.Scatterv([np.arange(6), counts, starts, datatype] if comm.rank == 1 else None, mine, 1)
    comm.Allgatherv(mine, [whole := np.zeros(6, np.int64), (counts, starts), MPI.INT64_T])
    assert whole.tolist() == list(range(6))
    assert dtlib.to_numpy_dtype(datatype) == np.int64


@correct
def reduces_in_rank_order(comm):
    def compose(first, second, datatype):
        a, b = (np.frombuffer(x, np.int64).reshape(2, 2) for x in (first, second))
        b[...] = a @ b

    op, matrices = MPI.Op.Create(compose), [np.array([[1, r], [r % 2, 1]]) for r in range(4)]
    comm.Allreduce(matrices[comm.rank], product := np.zeros((2, 2), np.int64), op)
    op.Free()
    assert (product == np.linalg.multi_dot(matrices)).all()
    assert comm.scan("abcd"[comm.rank], lambda x, y: x + y) == "abcd"[: comm.rank + 1]


@correct
def works_in_groups(comm):
    everyone = comm.Get_group()
    ends = MPI.Group.Union(everyone.Incl([3]), everyone.Excl([1, 2, 3]))
    outer = comm.Create(ends)
    assert (outer == MPI.COMM_NULL) == (comm.rank in (1, 2))
    if outer:
        assert outer.allgather(comm.rank) == comm.Create_group(ends).allgather(comm.rank) == [3, 0]
        outer.Free()
    half = comm.Split(comm.rank % 2)
    assert half.bcast(comm.rank, root=comm.rank % 2) == 3 * (comm.rank % 2)


@correct
def calls_one_collective_from_two_lines(comm):
    if comm.rank == 0:
        comm.Reduce(MPI.IN_PLACE, total := np.ones(1, "l"))
        comm.barrier()
        assert total == 4
    else:
        comm.Reduce([np.ones(1, "l"), MPI.LONG], None)
        comm.Barrier()


@correct
def reuses_buffers_once_they_are_its_own(comm):
    x, items = np.zeros(1), [comm.rank]
    for step in range(3):
        x[0] = step
        comm.Sendrecv_replace(x, (comm.rank + 1) % 4, source=(comm.rank - 1) % 4)
        request = comm.isend(items, comm.rank)
        items.append(step)
        assert len(comm.recv(source=comm.rank)) == step + 1
        request.wait()


@correct
def handles_an_error(comm):
    try:
        comm.send(1, dest=comm.size)
    except MPI.Exception as error:
        print(error.Get_error_class() == MPI.ERR_RANK)
    print(hasattr(MPI, "Win"), hasattr(comm, "Spawn"), hasattr(comm, "Sendall"))


if __name__ == "__main__":
    for name in sys.argv[1:]:
        CORRECT[name](MPI.COMM_WORLD.Dup())
