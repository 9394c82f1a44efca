import pytest

from tests.support.scripted_coordinator import Hospital, ScriptedCoordinator


@pytest.fixture
def site(tmp_path):
    with ScriptedCoordinator() as coordinator:
        yield Hospital(coordinator, tmp_path)
