import pytest

from shardcheck.gpu.devices import resolve_device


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
