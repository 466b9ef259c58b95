import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
from commands import environment, run

from shardcheck.gpu.devices import resolve_device


def pytest_collection_modifyitems(items):
    # Last, so that their long commands run while the tests that need one core do.
    items.sort(key=lambda item: item.path.parent.name in ("front_door", "scenarios"))
    # Cases are many small objects, and the default threshold scans for cycles far too often.
    gc.set_threshold(50_000)


@pytest.fixture(scope="session", autouse=True)
def _long_commands(request, tmp_path_factory):
    """Runs the commands of `long_command` marks one by one, beside the other tests."""
    started, lane = {}, ThreadPoolExecutor(1)
    for item in request.session.items:
        if mark := item.get_closest_marker("long_command"):
            folder = tmp_path_factory.mktemp("command")
            # The environment is copied now, before any test changes it.
            started[item] = folder, lane.submit(run, mark.args, folder, environment())
    yield started
    lane.shutdown(cancel_futures=True)


@pytest.fixture
def done(request, _long_commands, monkeypatch):
    """How the test's `long_command` ended. The test runs in the command's folder."""
    folder, ending = _long_commands[request.node]
    monkeypatch.chdir(folder)
    return ending.result()


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["sim", pytest.param("mpi", marks=pytest.mark.real_mpi)])
def world(request):
    return request.param


@pytest.fixture(scope="session")
def device():
    """A GPU where there is one, and otherwise the host device that refuses what a GPU would."""
    return "cuda" if resolve_device("auto") == "cuda" else "strict-host"
