"""mpi4py programs with one fault each: `faulty_programs.py NAME`.

A diagnosis must name every line that ends in `# named`.
"""

import ctypes
import sys
import time
from pathlib import Path

import numpy as np
from mpi4py import MPI

FAULTY = {}


def fault(check, phrase, blamed, ranks=4, in_one_run=True):
    """`in_one_run`: one schedule shows it, with no comparison of output and no supervisor."""

    def register(program):
        FAULTY[program.__name__] = program, ranks, check, phrase, tuple(blamed), in_one_run
        return program

    return register


@fault("deadlock", "deadlock 0 -> 1 -> 2 -> 3 -> 0:", range(4))
def all_receive_first(comm):
    comm.recv(source=(comm.rank + 1) % 4)  # named
    comm.send(0, (comm.rank - 1) % 4)


@fault("deadlock", "0 -> 1 -> 0, only when sends are not buffered", [0, 1], ranks=2)
def both_send_first(comm):
    comm.Send(np.ones(1), 1 - comm.rank)  # named
    comm.Recv(np.ones(1), 1 - comm.rank)


@fault("deadlock", "deadlock 0 -> 1 -> 0:", [0, 1], ranks=2)
def both_send_synchronously(comm):
    comm.ssend("hello", 1 - comm.rank)  # named
    comm.recv()


@fault("deadlock", "only when sends are not buffered", [0, 1], ranks=2)
def tags_received_out_of_order(comm):
    if comm.rank == 0:
        comm.send("a", 1, tag=1)  # named
        comm.send("b", 1, tag=2)
    else:
        comm.recv(source=0, tag=2)  # named
        comm.recv(source=0, tag=1)


@fault("deadlock", "(tag 7), but rank 0 has returned", [0], ranks=2)
def wrong_tag(comm):
    if comm.rank == 0:
        comm.send("a", 1, tag=5)  # named
    else:
        comm.recv(source=0, tag=7)  # named


@fault("deadlock", "for rank 2 to call Barrier, but rank 2 has returned", [2])
def one_skips_the_barrier(comm):
    if comm.rank != 2:
        comm.Barrier()  # named


@fault("deadlock", "but ranks 0, 1, 2 have returned", [3])
def one_makes_a_step_too_many(comm):
    for _ in range(3 + (comm.rank == 3)):
        comm.allreduce(1)  # named


@fault("deadlock", "0 -> 37 -> 0: rank 37 waits in recv", [37], ranks=40)
def one_receives_while_the_rest_reduce(comm):
    if comm.rank == 37:
        comm.recv(source=0)  # named
    comm.allreduce(1)  # named


@fault("deadlock", "deadlock 0 -> 1 -> 0", [1])
def communicators_in_another_order(comm):
    twin = comm.Dup()
    if comm.rank == 1:
        twin.Barrier()  # named
    comm.Barrier()  # named


@fault("deadlock", "asked by Irecv", [0, 1], ranks=2)
def waits_before_it_sends(comm):
    request = comm.Irecv(np.ones(1), 1 - comm.rank)  # named
    MPI.Request.Waitall([request])  # named
    comm.Send(np.ones(1), 1 - comm.rank)


@fault("deadlock", "only when a collective waits for all of its ranks", [0, 1], ranks=2)
def needs_root_to_leave_early(comm):
    if comm.rank == 1:
        comm.recv(source=0)  # named
    comm.bcast("a")  # named
    if comm.rank == 0:
        comm.send("b", 1)


@fault("deadlock", "it matched the message from rank 2", [0], ranks=3)
def a_wildcard_takes_another_s_message(comm):
    if comm.rank:
        comm.isend("a", 0).wait()
    else:
        comm.recv()  # named
        comm.recv(source=2)  # named


@fault("deadlock", "polling without progress", [1], ranks=2)
def polls_for_ever(comm):
    while comm.rank == 0 and not comm.iprobe(source=1):  # named
        pass


@fault("kind", "rank 2 calls Bcast", [2])
def another_collective(comm):
    x = np.ones(2)
    if comm.rank == 2:
        comm.Bcast(x)  # named
    else:
        comm.Allreduce(MPI.IN_PLACE, x)  # named


@fault("kind", "kind or order: rank 0 calls reduce", [0])
def collectives_in_another_order(comm):
    if comm.rank == 0:
        comm.reduce(1)  # named
    comm.bcast(1)  # named
    if comm.rank != 0:
        comm.reduce(1)


@fault("kind", "rank 1 calls Ibarrier", [1])
def blocking_meets_nonblocking(comm):
    comm.Ibarrier().Wait() if comm.rank == 1 else comm.Barrier()  # named


@fault("root", "rank 3 has root 1 in Bcast", [3])
def another_root(comm):
    comm.Bcast(np.ones(2), root=int(comm.rank == 3))  # named


@fault("root", "rank 0 has root 0 in gather", [0])
def rank_0_has_the_odd_root(comm):
    comm.gather(1, root=2 * bool(comm.rank))  # named


@fault("root", "differ in root", [0, 1], ranks=2)
def each_is_its_own_root(comm):
    comm.bcast(1, root=comm.rank)  # named


@fault("op", "rank 1 has op MPI.MAX in Allreduce", [1])
def another_op(comm):
    comm.Allreduce(np.ones(2), np.ones(2), MPI.MAX if comm.rank == 1 else MPI.SUM)  # named


@fault("op", "rank 0 has op <lambda> in allreduce", [0])
def another_op_on_objects(comm):
    comm.allreduce(1, (lambda x, y: x + y) if comm.rank else (lambda x, y: x * y))  # named


@fault("count", "rank 2 has 3 x float64 in Iallreduce", [2])
def another_count(comm):
    comm.Iallreduce(MPI.IN_PLACE, np.ones(2 + (comm.rank == 2))).Wait()  # named


@fault("count", "rank 0 expects 3 x float64 in Gather", [0])
def root_expects_too_much(comm):
    comm.Gather(np.ones(2), np.ones(12))  # named


@fault("count", "rank 3 sends 3 x float64 in Gatherv", [3])
def one_block_differs(comm):
    comm.Gatherv(np.ones(2 + (comm.rank == 3)), [np.ones(8), [2] * 4])  # named


@fault("count", "rank 1 has the counts [2, 1, 1, 0]", [1])
def other_counts(comm):
    counts = [2, 1, 1, 0] if comm.rank == 1 else [1] * 4
    comm.Allgatherv(np.ones(1), [np.ones(4), counts])  # named


@fault("count", "rank 2 sends 2 x float64 in Alltoallv", [2])
def sends_more_than_the_others_expect(comm):
    comm.Alltoallv([np.ones(8), [1 + (comm.rank == 2)] * 4], [np.ones(4), [1] * 4])  # named


@fault("dtype", "rank 0 has 4 x int32 in Allreduce", [0])
def another_dtype_of_the_same_size(comm):
    comm.Allreduce(MPI.IN_PLACE, np.ones(4, "f4" if comm.rank else "i4"))  # named


@fault("topology", "rank 3 has dims [4, 1]", [3])
def another_grid(comm):
    comm.Create_cart([4, 1] if comm.rank == 3 else [2, 2])  # named


@fault("Exception", "message truncated: rank 0 sends 4 x float64", [1], ranks=2)
def truncated(comm):
    if comm.rank == 0:
        comm.Send(np.ones(4), 1)  # named
    else:
        comm.Recv(np.ones(3), 0)  # named


@fault("Exception", "truncated: rank 0 sends a pickled object", [1], ranks=2)
def too_long_for_irecv(comm):
    if comm.rank == 0:
        comm.send(bytes(10**5), 1)  # named
    else:
        comm.irecv(source=0).wait()  # named


@fault("Exception", "the buffers of Allreduce overlap", range(4))
def forgets_in_place(comm):
    comm.Allreduce(x := np.ones(2), x)  # named


@fault("type", "sends 2 x int64 in Send", [0, 1], ranks=2)
def mistyped(comm):
    if comm.rank == 0:
        comm.Send(np.arange(2), 1)  # named
    else:
        comm.Recv(np.ones(2), 0)  # named


@fault("type", "mistyped message: rank 0 sends a pickled object", [0, 1], ranks=2)
def an_object_into_an_array(comm):
    if comm.rank == 0:
        comm.send(np.ones(2), 1)  # named
    else:
        comm.Recv(np.ones(100), 0)  # named


@fault("type", "passes an array of int64 as float64", [0], ranks=1)
def a_datatype_that_belies_its_array(comm):
    comm.Allreduce([np.arange(2), MPI.DOUBLE], [np.ones(2), MPI.DOUBLE])  # named


@fault("buffer", "the send buffer of Isend", [0], ranks=2)
def reuses_a_send_buffer(comm):
    x = np.zeros(2)
    if comm.rank == 0:
        request = comm.Isend(x, 1)  # named
        x[0] = 1  # named
        request.Wait()  # named
    else:
        comm.Recv(x, 0)


@fault("buffer", "the receive buffer of Irecv", [1], ranks=2)
def clears_a_receive_buffer(comm):
    x = np.zeros(2)
    if comm.rank == 0:
        comm.Send(x, 1)
    else:
        request = comm.Irecv(x, 0)  # named
        x[:] = 0  # named
        request.Wait()


@fault("buffer", "the receive buffer of Irecv", [0], ranks=3)
def two_receives_share_a_buffer(comm):
    x = np.zeros(2)
    if comm.rank:
        comm.Send(x + comm.rank, 0)
    else:
        first = comm.Irecv(x, 1)  # named
        MPI.Request.Waitall([first, comm.Irecv(x, 2)])  # named


@fault("buffer", "the send buffer of Iallreduce", [2])
def changes_a_collective_s_buffer(comm):
    gradient = np.ones(2)
    request = comm.Iallreduce(gradient, np.ones(2))  # named
    gradient *= 1 + (comm.rank == 2)  # named
    request.Wait()


@fault("leftover", "its message to rank 1 (tag 3) was never received", [0], ranks=2)
def unreceived(comm):
    if comm.rank == 0:
        comm.send("a", 1, tag=3)  # named


@fault("leftover", "never completed the request of isend", [0], ranks=2)
def never_waits(comm):
    comm.isend("a", 1) if comm.rank == 0 else comm.recv()  # named


@fault("leftover", "never completed the request of Ibcast", [1])
def never_completes_a_collective(comm):
    request = comm.Ibcast(np.ones(1))  # named
    if comm.rank != 1:
        request.Wait()


@fault("leftover", "never completed the request of mprobe", [1], ranks=2)
def never_receives_what_it_probed(comm):
    comm.isend("a", 1).Free() if comm.rank == 0 else comm.mprobe()  # named


@fault("race", "race: rank 0 prints", [0], in_one_run=False)
def prints_in_the_order_of_arrival(comm):
    if comm.rank:
        comm.send(comm.rank, 0)  # named
    else:
        got = [comm.recv() for _ in range(3)]  # named
        print(got)  # named


@fault("race", "race: rank 0 prints", [0], in_one_run=False)
def a_race_beside_noise(comm):
    start = MPI.Wtime()
    if comm.rank:
        time.sleep(comm.rank)
        comm.send(comm.rank, 0)
    for _ in range(3 * (comm.rank == 0)):
        print(MPI.Wtime() - start, np.random.rand(), comm.recv())  # named


@fault("race", "race: rank 3 prints", [0], in_one_run=False)
def adds_floats_as_they_come(comm):
    total = 0.0
    if comm.rank:
        comm.send([1e16, 1.0, -1e16][comm.rank - 1], 0)
    else:
        total = sum(comm.recv(source=MPI.ANY_SOURCE) for _ in range(3))  # named
    total = comm.bcast(total)
    if comm.rank == 3:
        print(total)  # named


@fault("race", "race: rank 0 prints", [0], ranks=8, in_one_run=False)
def a_long_way_overtakes_a_short_one(comm):
    if comm.rank == 0:
        print(comm.recv(), comm.recv())  # named
    elif comm.rank == 1:
        requests = [comm.isend("direct", 0), comm.isend("relayed", 2)]
        MPI.Request.waitall(requests)
    else:
        comm.send(comm.recv(source=comm.rank - 1), (comm.rank + 1) % 8)


@fault("race", "waitany", [0], ranks=3, in_one_run=False)
def prints_the_first_to_complete(comm):
    if comm.rank:
        comm.send(comm.rank, 0)
    else:
        requests = [comm.irecv(source=source) for source in (1, 2)]
        print(MPI.Request.waitany(requests))  # named
        MPI.Request.waitall(requests)


@fault("race", "found nothing", [1], ranks=2, in_one_run=False)
def trusts_one_probe(comm):
    if comm.rank == 0:
        comm.send("a", 1)
    else:
        print(comm.iprobe(source=0))  # named
        comm.recv()


@fault("race", "reads the buffer of Irecv", [0], ranks=1, in_one_run=False)
def reads_before_it_waits(comm):
    x = np.zeros(1)
    request = comm.Irecv(x, 0)  # named
    comm.Send(np.ones(1), 0)
    print(x)  # named
    request.Wait()


@fault("race", "reads the buffer of Iallreduce", [0], ranks=1, in_one_run=False)
def tests_convergence_before_it_waits(comm):
    residual = np.zeros(1)
    request = comm.Iallreduce(np.ones(1), residual)  # named
    print(abs(residual).max() < 1e-6)  # named
    request.Wait()


@fault("race", "look for a file", [1], ranks=2, in_one_run=False)
def reads_a_file_without_a_barrier(comm):
    flag = Path("flag")
    flag.touch() if comm.rank == 0 else print(flag.exists())  # named
    comm.Barrier()
    flag.unlink(missing_ok=True)


@fault("AssertionError", "race: rank 0 raised AssertionError", [0], ranks=3)
def assumes_an_order(comm):
    if comm.rank:
        comm.send(comm.rank, 0)
    else:
        got = [comm.recv() for _ in range(2)]  # named
        assert got == [1, 2]  # named


@fault("KeyError", "which left ranks 0, 1, 3 waiting", [2])
def one_raises(comm):
    if comm.rank == 2:
        raise KeyError("lost")  # named
    comm.Barrier()  # named


@fault("SystemExit", "rank 1 raised SystemExit: 3", [1], ranks=2)
def one_exits_with_a_status(comm):
    sys.exit(3 * comm.rank)  # named


@fault("abort", "rank 1 called Abort(7)", [1])
def aborts(comm):
    if comm.rank == 1:
        comm.Abort(7)  # named
    comm.Barrier()


@fault("deadline", "rank 1 is still running", [1], in_one_run=False)
def loops_for_ever(comm):
    any(iter(lambda: comm.rank != 1, None))  # named


@fault("crash", "rank 2 died: Segmentation fault", [2], in_one_run=False)
def crashes(comm):
    if comm.rank == 2:
        ctypes.string_at(0)  # named


if __name__ == "__main__":
    FAULTY[sys.argv[1]][0](MPI.COMM_WORLD)
