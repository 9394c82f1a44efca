import pytest

from server.serving import Server
from tests.support.consortium import Consortium
from tests.support.databases import database, settings, settings_for  # noqa: F401


def _serve(settings):  # noqa: F811
    server = Server(settings)
    server.start()
    yield Consortium(server.url, server.database)
    server.stop()


@pytest.fixture
def consortium(settings):  # noqa: F811
    """On each kind of database."""
    yield from _serve(settings)


@pytest.fixture
def on_sqlite(tmp_path):
    yield from _serve(settings_for(tmp_path / "server"))
