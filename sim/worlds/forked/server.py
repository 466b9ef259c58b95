"""The program of the process that imports torch and forks ranks: `server.py DESCRIPTOR`."""

import faulthandler
import gc
import importlib
import logging
import os
import signal
import socket
import sys
import traceback
import warnings
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from shardcheck.sim.worlds.processes.child import SocketLink, die_with_parent
from shardcheck.sim.worlds.processes.launcher import remove_files


def main(descriptor: str) -> None:
    line, channel = Connection(int(descriptor)), socket.socket(fileno=os.dup(int(descriptor)))
    # DTensor has advice on speed for most cases, which would bury a crash's last words.
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    stores: set[str] = set()
    while True:
        try:
            verb, *arguments = line.recv()
        except (EOFError, OSError):
            # The driver has gone without tidying up. The ranks die with this process.
            remove_files(list(stores))
            os._exit(0)
        answer: Any
        if verb == "import":
            answer = _import(*arguments)
        elif verb == "end":
            answer = _end(*arguments)
        else:
            stores = {*filter(os.path.exists, stores), arguments[-1]}
            descriptors = socket.recv_fds(channel, 1, 2)[1]
            if not (answer := os.fork()):
                line.close()
                channel.close()
                _be_rank(*descriptors, *arguments)
            for each in descriptors:
                os.close(each)
        line.send(answer)


def _import(module: str) -> str | None:
    """Why it failed, if so."""
    try:
        importlib.import_module(module)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    # A collection in a rank would write to, and so copy, every page of torch's objects.
    gc.freeze()
    return None


def _end(pids: list[int]) -> list[int]:
    """Each one's exit status. Until it is waited for here, its number cannot pass to another."""
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    return [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]


def _be_rank(orders: int, output: int, *place: Any) -> NoReturn:
    try:
        die_with_parent()
        os.dup2(output, 1)
        os.dup2(output, 2)
        faulthandler.enable(all_threads=False)
        from shardcheck.sim.worlds.forked.worker import GlooWorker

        GlooWorker(SocketLink(orders), *place).serve()
    except BaseException:
        traceback.print_exc()
    os._exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
