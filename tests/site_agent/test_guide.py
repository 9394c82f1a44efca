"""Runs the commands of docs/hospital-guide.md against a real coordinator."""

import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from string import Template

from click.testing import CliRunner

from fedval.cli import main
from fedval.coordinator import Coordinator
from fedval_core.study.study import load_study
from tests.support.scripted_coordinator import STUDY, agent_command, patients

GUIDE = Path(__file__).parents[2] / "docs/hospital-guide.md"


def test_the_guide_works_as_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FEDVAL_AGENT_HOME", "own")
    Path("study.toml").write_text(STUDY)
    patients().to_csv("export.csv", index=False)
    lines = "".join(re.findall(r"```sh\n(.*?)```", GUIDE.read_text("utf-8"), re.S)).splitlines()
    said, peers = {}, ["east", "west"]
    with ExitStack() as stack:
        coordinator = stack.enter_context(Coordinator(tmp_path, rehearsal=False))
        names = {"COORDINATOR": coordinator.url, "INVITATION": coordinator.invite("own")}
        for seed, peer in enumerate(peers, 1):
            patients(seed=seed).to_csv(f"{peer}.csv", index=False)
            options = ["--invitation", coordinator.invite(peer), "--data", f"{peer}.csv"]
            agent_command(peer, "enrol", coordinator.url, *options)
            command = [sys.executable, "-P", "-m", "fedval", "agent", "run", "--home", peer]
            stack.callback(stack.enter_context(subprocess.Popen(command)).kill)
        for line in lines:
            words = shlex.split(Template(line).substitute(names))[1:]
            done = CliRunner().invoke(main, words, "y\n", catch_exceptions=False)
            assert done.exit_code == 0, f"{line}\n{done.output}"
            said[line.removeprefix("fedval agent ")] = done.output
            if "enrol" in words:
                names["STUDY"] = coordinator.create_study(load_study(STUDY), ["own", *peers])
                names["RUN"] = coordinator.submit(names["STUDY"])
                for peer in peers:
                    agent_command(peer, "approve", names["STUDY"], "--yes")
        result = coordinator.result(names["RUN"])

    adults = [int((patients(seed=seed).age >= 18).sum()) for seed in range(3)]
    assert result.estimate("simple", "n").estimate == sum(adults)
    assert names["STUDY"] in said["review"]
    assert re.search(rf"{names['RUN']} +done", said["status"])
    assert f"left after step 1: {adults[0]}" in said["ledger show 7"]
    assert "Mortality" in Path("pooled/report.html").read_text("utf-8")
    assert {"masked", "NOT masked"} == set(
        re.findall(r"; ((?:NOT )?masked)", Path("ledger/numbers.csv").read_text("utf-8"))
    )
