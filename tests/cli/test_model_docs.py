import re
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

from fedval.cli import main
from fedval_core.models.model import load_model
from fedval_core.models.scoring import failed_tests
from fedval_core.study.study import load_study

DOCS = Path(__file__).parents[2] / "docs"
TEXT = "".join(
    (DOCS / f"{page}.md").read_text(encoding="utf-8")
    for page in ("models", "study-files", "sample-size")
)


@pytest.mark.parametrize("text", re.findall(r"(?s)```toml\n(.*?)```", TEXT), ids=lambda t: t[:20])
def test_the_files_in_the_docs_load(text):
    if "[models." in text:
        assert len(load_study(text).models) == text.count("[models.")
    else:
        assert load_model(text).file.tests
        assert failed_tests(load_model(text)) == {}


@pytest.mark.parametrize("line", re.findall(r"(?m)^fedval ((?:models|sample-size).*)", TEXT))
def test_the_commands_in_the_docs_run(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(main, shlex.split(line, comments=True))
    assert (result.exit_code, result.stderr) == (0, "")
