import pytest
from click.testing import CliRunner

from fedval.cli import main
from tests.support.scripted_coordinator import patients

POINTS = 'points = { "urea > 7" = 1, "age >= 65" = 1 }\nrisk = { 0 = 0.1, 1 = 0.3, 2 = 0.6 }'


@pytest.fixture
def local(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(model="first", source=POINTS, out="out", change=lambda rows: rows):
        study = f'outcome = "died"\n[models.{model}]\n{source}\n'
        (tmp_path / "study.toml").write_text(study)
        change(patients()).to_csv("a.csv", index=False)
        arguments = ["local", "study.toml", "--site", "a=a.csv", "--out", out]
        return CliRunner().invoke(main, arguments, catch_exceptions=False)

    return run


def test_a_second_run_removes_the_earlier_models_and_nothing_else(local, tmp_path):
    local()
    (tmp_path / "out/models/mine.toml").write_text("")
    assert local(model="second").exit_code == 0
    stems = {path.stem.split("-")[0] for path in (tmp_path / "out/models").iterdir()}
    assert stems == {"mine", "second"}


def test_a_model_file_that_was_edited_or_that_the_study_reads_is_kept(local, tmp_path):
    local()
    edited = tmp_path / "out/models/first-intercept.toml"
    edited.write_text(edited.read_text() + "# checked\n")
    local(model="second")
    assert edited.is_file()
    read = "out/models/second-recalibration.toml"
    assert local(model="third", source=f'file = "{read}"').exit_code == 0
    assert (tmp_path / read).is_file()


def test_an_unwritable_folder_is_refused_before_the_data_are_read(local):
    refused = local(out="a.csv/out", change=lambda rows: rows.drop(columns="urea"))
    assert refused.exit_code == 1
    assert "a.csv (Not a directory). Choose another folder" in refused.output


def test_the_summary_says_why_a_measure_is_blank(local):
    done = local(change=lambda rows: rows.assign(died=0))
    assert done.exit_code == 0
    assert "first: not estimable: " in done.output
