import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import requests
import tomli_w

from tests.support.pages import MODEL, copy_of

DOCS = Path(__file__).parents[2] / "docs" / "api.md"


def operations(served):
    paths = requests.get(f"{served.url}/api/openapi.json", timeout=30).json()["paths"]
    return {f"{method.upper()} {path}" for path, methods in paths.items() for method in methods}


def test_the_description_and_the_manual_have_every_route(served):
    routes = {
        f"{method} {re.sub(r'<(?:int:)?([a-z_]+)>', lambda name: '{' + name[1] + '}', rule.rule)}"
        for rule in served.app.url_map.iter_rules()
        for method in rule.methods - {"HEAD", "OPTIONS"}
        if rule.rule.startswith("/api/") and rule.rule != "/api/openapi.json"
    }
    assert operations(served) == routes
    assert set(re.findall(r"^\| `((?:GET|POST) \S+)`", DOCS.read_text("utf-8"), re.M)) == routes


def test_a_refusal_names_the_field_and_does_not_repeat_its_value(served):
    headers = {"Authorization": f"Bearer {served.history.tokens['admin']}"}
    response = served.app.test_client().post("/api/runs", json={"study": "<b>"}, headers=headers)
    assert response.status_code == 422
    assert response.json["error"].startswith("study:") and "<b>" not in response.text


# Between them, these roles may use every route.
@pytest.mark.parametrize(
    ("user", "kind", "paths"),
    [
        ("admin", "postgresql", "^/api/"),
        ("approver", "sqlite", "/(adopt|reject|withdraw)$"),
        ("auditor", "sqlite", "transcript"),
    ],
)
def test_schemathesis_finds_no_server_error(history, tmp_path, user, kind, paths):
    # Random ids would only ever be "not found", so most requests get real ones.
    real = {
        "run_id": [history.run, history.cancelled, history.waiting],
        "study_id": [history.study],
        "version_id": [1, 2, 3],
        "name": ["estimates.csv", "roc.svg", MODEL],
        "model": [MODEL],
        "first": [history.run],
        "second": [history.second, history.cancelled],
    }
    configuration = {
        "dictionaries": {name: {"values": values} for name, values in real.items()},
        # Waiting is no fault, but takes time.
        "parameters": {name: {"dictionary": name, "probability": 0.7} for name in real}
        | {"wait": 0},
    }
    (tmp_path / "schemathesis.toml").write_text(tomli_w.dumps(configuration), encoding="utf-8")
    checks = "not_a_server_error,status_code_conformance,response_schema_conformance"
    with copy_of(history, tmp_path / "server", kind) as served:
        finished = subprocess.run(
            [
                sys.executable, "-m", "schemathesis.cli", "run", f"{served.url}/api/openapi.json",
                "--header", f"Authorization: Bearer {history.tokens[user]}",
                "--checks", checks, "--include-path-regex", paths, "--phases", "fuzzing",
                "--seed", os.environ.get("FEDVAL_TEST_SEED", "1"),
                "--max-examples", os.environ.get("FEDVAL_TEST_EXAMPLES", "15"),
                "--suppress-health-check", "all", "--generation-database", "none",
            ],
            cwd=tmp_path, capture_output=True, text=True, check=False,
        )  # fmt: skip
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert re.search(r"[1-9]\d* generated, \d+ passed", finished.stdout), finished.stdout
