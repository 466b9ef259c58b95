"""Runs commands as a user would, each in a job of its own."""

import json
import os
import subprocess
import sys
import time
import uuid
from pathlib import Path

from shardcheck.sim.worlds.processes.launcher import find_launcher, local_environment

SUPPORT = Path(__file__).parent
ROOT = SUPPORT.parent.parent
SHARDCHECK = [sys.executable, "-m", "shardcheck"]


def environment(**settings):
    # A mark in the environment lets a test find the processes that it started.
    mark = {"STARTED_BY_TEST": uuid.uuid4().hex, "PYTHONPATH": str(SUPPORT)}
    inherited = {k: v for k, v in local_environment(8).items() if not k.startswith("PYTEST_")}
    return {**inherited, "MPIEXEC_TIMEOUT": "240", **mark, **settings}


def mpirun(ranks):
    return [*find_launcher(), "-n", str(ranks)]


def run(command, cwd=None, env=None, **settings):
    env = env or environment(**settings)
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert_nothing_left_running(env)
    return done


def shardcheck(*arguments, **settings):
    return run([*SHARDCHECK, *arguments], **settings)


def records(folder="out"):
    return [json.loads(line) for line in Path(folder, "results.jsonl").read_text().splitlines()]


def wait_for(condition, seconds=60):
    end = time.monotonic() + seconds
    while not (holds := condition()) and time.monotonic() < end:
        time.sleep(0.05)
    return holds


def processes_of(env):
    mark, found = env["STARTED_BY_TEST"].encode(), []
    for path in Path("/proc").glob("[0-9]*/environ"):
        try:
            if mark in path.read_bytes():
                found.append(int(path.parent.name))
        except OSError:
            continue
    return found


def assert_nothing_left_running(env):
    if not wait_for(lambda: not processes_of(env), 30):
        left = processes_of(env)
        for pid in left:
            os.kill(pid, 9)
        raise AssertionError(f"processes {left} outlived their command")
