"""The coordinator's commands, as docs/coordinator.md walks through them."""

import csv
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner

from fedval.cli import main
from tests.support.processes import until
from tests.support.scripted_sites import STUDY, ScriptedSite, finish, patients
from tests.support.services import free_port

ODD = "[bold]west[/bold]"


@pytest.fixture
def fedval(on_sqlite, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "study.toml").write_text(STUDY)
    own = {"FEDVAL_URL": on_sqlite.url, "FEDVAL_TOKEN": on_sqlite.token}
    own |= {"FEDVAL_DATA_DIR": str(tmp_path / "server"), "FEDVAL_DATABASE_URL": ""}

    def invoke(*arguments, status=0, **environment):
        result = CliRunner().invoke(main, arguments, env=own | environment, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return invoke


def test_from_invitation_to_report(fedval, on_sqlite, tmp_path):
    sites = []
    for name in ("north", "south", ODD):
        sites.append(ScriptedSite(on_sqlite.url, name, patients(len(sites))))
        sites[-1].enrol(fedval("sites", "invite", name).stdout.strip()).raise_for_status()
    assert fedval("sites", "list").stdout.count("online") == 3
    assert "What will leave each site" in fedval("studies", "check", "study.toml").stdout
    study = fedval("studies", "create", "study.toml", "--all-sites").stdout.strip()
    assert "0 of 3" in fedval("studies", "list").stdout

    def take_part():
        (run,) = until(on_sqlite.client.runs)
        return finish(sites, run.id).run

    with ThreadPoolExecutor(1) as pool:
        taking_part = pool.submit(take_part)
        followed = fedval("runs", "submit", "study.toml", "--all-sites", "--out", "first")
    run_id = taking_part.result()
    assert followed.stdout.startswith(run_id)
    assert f"Waiting for {ODD}, north and south to approve the study." in followed.stderr
    assert fedval("studies", "show", study).stdout.count("approved") == 3
    assert "synthetic data" in fedval("runs", "list", "--state", "done").stdout
    fedval("runs", "fetch", run_id, "--out", "again")
    assert json.loads((tmp_path / "again/run.json").read_text())["study"] == study
    first, again = ((tmp_path / name / "estimates.csv").read_text() for name in ("first", "again"))
    assert first == again
    assert next(csv.DictReader(first.splitlines()))["estimate"] in ("900", "900.0")


def test_a_cancelled_run_is_reported_with_its_reason_as_text(fedval, on_sqlite):
    run_id = fedval("runs", "submit", on_sqlite.offer(), "--detach").stdout.strip()
    assert "Waiting for north, south and west" in fedval("runs", "show", run_id).stdout
    fedval("runs", "cancel", run_id, "--reason", "\x1b[2JWrong")
    assert r"Cancelled by admin: \x1b[2JWrong" in fedval("runs", "follow", run_id, status=1).stderr
    assert "Revoked west" in fedval("sites", "revoke", "west").stdout


def test_backup_restore_and_migrate(fedval, on_sqlite, tmp_path):
    run_id = on_sqlite.client.submit(on_sqlite.offer()).id
    assert "Backed up" not in fedval("server", "migrate").stdout
    fedval("server", "backup", "copy.db")
    assert "already holds data" in fedval("server", "restore", "copy.db", status=1).stderr
    restored = fedval("server", "restore", "copy.db", FEDVAL_DATA_DIR=str(tmp_path / "new"))
    assert f"{run_id} was under way" in restored.stdout


@pytest.mark.parametrize(
    ("arguments", "environment", "message"),
    [
        (["runs", "list"], {"FEDVAL_TOKEN": ""}, "FEDVAL_TOKEN"),
        (["runs", "list"], {"FEDVAL_TOKEN": "wrong"}, "not valid"),
        (["runs", "show", "run-1"], {}, "no such run"),
        (["runs", "submit", "study.toml", "--site", "east"], {}, "No site is called 'east'"),
        (["studies", "create", "wrong.toml", "--site", "a"], {}, "wrong.toml: 'titel' is not"),
        (["worker"], {"FEDVAL_BROKER_URL": ""}, "Set FEDVAL_BROKER_URL"),
    ],
)
def test_mistakes_get_a_message(fedval, tmp_path, monkeypatch, arguments, environment, message):
    monkeypatch.setattr("server.logs.configure", lambda style: None)  # keep pytest's handlers
    (tmp_path / "wrong.toml").write_text(STUDY.replace("title", "titel"))
    assert message in fedval(*arguments, status=1, **environment).stderr


def test_a_coordinator_or_database_that_is_away_is_named(fedval):
    port = free_port()
    away = fedval("runs", "list", status=1, FEDVAL_URL=f"http://127.0.0.1:{port}")
    assert f"No coordinator answers at http://127.0.0.1:{port}" in away.stderr
    url = f"postgresql://fedval:hunter2@127.0.0.1:{port}/fedval"
    away = fedval("server", "migrate", status=1, FEDVAL_DATABASE_URL=url)
    assert "cannot be opened" in away.stderr and "hunter2" not in away.stderr
