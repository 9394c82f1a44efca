from click.testing import CliRunner

from fedval.cli import main


def run(line):
    return CliRunner().invoke(main, ["sample-size", *line.split()])


def test_validation_gives_each_criterion_and_the_largest():
    result = run("validation --event-rate 0.112 --auc 0.78 --normal -2.49 1.15 --threshold 0.04 "
                 "--sensitivity 0.95 --specificity 0.25")  # fmt: skip
    assert [line.split()[-1] for line in result.stdout.splitlines()[1:5]] == [
        "3,049", "4,424", "822", "410",
    ]  # fmt: skip
    assert "4,424 patients, with 496 events" in result.stdout
    assert result.stderr == ""


def test_a_distribution_at_odds_with_the_event_rate_is_warned_of():
    result = run("validation --event-rate 0.018 --auc 0.8 --normal -5 2.5")
    assert result.exit_code == 0
    assert "mean risk is 0.052" in result.stderr


def test_the_distribution_may_be_left_out():
    result = run("validation --event-rate 0.018 --auc 0.8")
    assert (result.exit_code, result.stderr) == (0, "")
    assert "Calibration slope" in result.stdout


def test_development():
    result = run("development --parameters 20 --event-rate 0.112 --r2 0.1043")
    assert "1,624 patients, with 182 events" in result.stdout


def test_a_percentage_is_refused():
    result = run("development --parameters 20 --event-rate 11 --auc 0.78")
    assert result.exit_code == 1
    assert "below 1, not 11" in result.stderr
