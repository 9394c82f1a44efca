import time

import pytest
import requests
from waitress.trigger import trigger

from server.serving import Server
from server.settings import Settings


def test_stopping_survives_a_loop_that_a_request_has_just_woken(tmp_path, monkeypatch):
    server = Server(Settings(data_dir=tmp_path, database_url="", broker_url="", port=0))
    server.start()
    pull = trigger._physical_pull

    def pull_after_another(self):
        pull(self)
        time.sleep(0.2)  # as on a busy machine
        pull(self)

    monkeypatch.setattr(trigger, "_physical_pull", pull_after_another)
    server.stop()
    with pytest.raises(requests.ConnectionError):
        requests.get(server.url, timeout=5)
