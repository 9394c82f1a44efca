"""A PostgreSQL and a Redis of the tests' own, which they are free to kill."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import psycopg
import redis

from tests.support.databases import missing
from tests.support.processes import until


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def program(name):
    # Debian keeps PostgreSQL's server programs off the PATH.
    found = shutil.which(name) or max(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"), default="")
    return str(found) or missing(f"{name} is not installed.")


class _Service:
    CRASH = signal.SIGKILL

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="fedval-test-"))
        self.port, self.process, self.user = free_port(), None, None

    def start(self):
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(
                self.command, cwd=self.folder, user=self.user, stdout=log, stderr=log
            )
        until(lambda: self.process.poll() is not None or self.answers())
        if self.process.poll() is not None:
            raise RuntimeError((self.folder / "log").read_text())

    def crash(self):
        if self.process:
            self.process.send_signal(self.CRASH)
            self.process.wait()

    def close(self):
        self.crash()
        shutil.rmtree(self.folder)


class Postgres(_Service):
    # Ends every backend at once with no checkpoint, so the next start recovers from the log.
    CRASH = signal.SIGQUIT

    def __init__(self):
        initdb = program("initdb")
        super().__init__()
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            self.user = "nobody"
            shutil.chown(self.folder, self.user)
        subprocess.run(
            [initdb, "data", "-U", "fedval", "-A", "trust", "-E", "UTF8", "--no-locale", "-N"],
            cwd=self.folder, user=self.user, check=True, capture_output=True,
        )  # fmt: skip
        postgres = Path(initdb).with_name("postgres")
        self.command = [postgres, "-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        self.url = f"postgresql://fedval@127.0.0.1:{self.port}/postgres"

    def answers(self):
        try:
            with psycopg.connect(self.url):
                return True
        except psycopg.OperationalError:
            return False


class Redis(_Service):
    """Keeps nothing on disk, so it always starts empty."""

    def __init__(self):
        command = program("redis-server")
        super().__init__()
        self.command = [command, "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self.url = f"redis://127.0.0.1:{self.port}/0"

    def answers(self):
        try:
            with redis.Redis.from_url(self.url, retry=None) as client:
                return client.ping()
        except redis.RedisError:
            return False
