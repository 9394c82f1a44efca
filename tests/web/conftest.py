import pytest

from tests.support.pages import copy_of, make_history


@pytest.fixture(scope="session")
def history(tmp_path_factory):
    return make_history(tmp_path_factory.mktemp("history"))


@pytest.fixture
def served(history, tmp_path):
    """A copy of its own, on SQLite."""
    with copy_of(history, tmp_path / "server") as served:
        yield served


@pytest.fixture(params=["sqlite", "postgresql"])
def either(request, history, tmp_path):
    with copy_of(history, tmp_path / "server", request.param) as served:
        yield served


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def shared(request, history, tmp_path_factory):
    """For tests that leave the runs and versions as they are."""
    with copy_of(history, tmp_path_factory.mktemp("shared"), request.param) as served:
        yield served
