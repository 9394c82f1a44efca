"""A marker planted in every patient field must reach nothing outside the site."""

import base64
import logging
import re
import struct
import subprocess
import sys
from contextlib import ExitStack

import numpy as np

from fedval.coordinator import Coordinator
from fedval_core.study.study import load_study
from tests.support.relay import Relay
from tests.support.scripted_coordinator import agent_command, patients

WORD, DIGITS, DAY = "Zyxmarker", "739152846", "1987-06-05"
STUDY = """
outcome = "died"
include = ["age >= 18", "admitted > date('1900-01-01')"]
first_visit = { patient = "record", order = "admitted" }
subgroups = { sex = "sex" }
imputation = { sets = 2 }
variables = { admitted = "date" }
[models.equation]
intercept = -5.0
terms = { age = 0.04 }
extend = ["urea"]
[models.vendor]
predicted = "risk"
"""


def marked(seed):
    frame, rng = patients(200, seed), np.random.default_rng(seed)
    frame["risk"] = (frame.age / 200).round(2).map(f"{{:.2f}}{DIGITS}".format)
    frame["age"] = frame.age.map(f"{{}}.{DIGITS}".format)
    frame["urea"] = frame.urea.map(f"{{:.1f}}{DIGITS}".format)
    frame.loc[:3, "urea"] = [WORD, f"9{DIGITS}", f"<{DIGITS}{WORD}", ""]
    frame["record"] = frame["name"] = [f"{WORD}{row}" for row in frame.index]
    return frame.assign(admitted=DAY, sex=rng.choice(["male", "female"], len(frame)))


def needles(frames):
    values = {
        float(value) for frame in frames for value in [*frame.age, *frame.risk, *frame.urea[4:]]
    }
    texts = [WORD, DAY, DIGITS]
    return [text.encode() for text in texts] + [struct.pack("<d", value) for value in values]


def spoilt(frame):
    """Exports that stop the site, each with the marker where the fault is."""
    yield frame.assign(died=WORD).to_csv(index=False)
    yield frame.assign(sex=WORD).to_csv(index=False)
    yield frame.assign(age=WORD).to_csv(index=False)
    yield frame.assign(risk=f"1.{DIGITS}").to_csv(index=False)
    yield frame.rename(columns={"urea": WORD}).to_csv(index=False)
    yield frame.to_csv(index=False, header=False)


def test_no_patient_value_leaves_in_good_or_failing_runs(tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    frames = {name: marked(seed) for seed, name in enumerate(("north", "south", "east"))}
    (folder := tmp_path / "coordinator").mkdir()
    with ExitStack() as stack:
        coordinator = stack.enter_context(Coordinator(folder, rehearsal=False))
        wire = stack.enter_context(Relay(coordinator.url))
        for name, frame in frames.items():
            frame.to_csv(export := tmp_path / f"{WORD}-{name}.csv", index=False)
            invitation = coordinator.invite(name)
            agent_command(
                tmp_path / name, "enrol", wire.url, "--invitation", invitation, "--data", export
            )
            command = [
                sys.executable,
                "-P",
                "-m",
                "fedval",
                "agent",
                "run",
                "--home",
                tmp_path / name,
            ]
            log = stack.enter_context((tmp_path / f"{name}.log").open("w"))
            stack.callback(stack.enter_context(subprocess.Popen(command, stderr=log)).kill)
        study = coordinator.create_study(load_study(STUDY), list(frames))
        for name in frames:
            agent_command(tmp_path / name, "approve", study, "--yes")
        good = coordinator.wait(coordinator.submit(study), 60)
        assert good.state == "done", good.reason
        reasons = set()
        for text in spoilt(frames["east"]):
            export.write_text(text)
            failed = coordinator.wait(coordinator.submit(study), 60)
            assert failed.state == "failed"
            reasons.add(failed.reason)
        stored = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())

    assert "east has values that it cannot use in a variable (died)." in reasons
    assert "east has no column for a variable (urea)." in reasons
    sent = b"".join(wire.sent)
    payloads = [base64.urlsafe_b64decode(each) for each in re.findall(rb'"payload":"(.*?)"', sent)]
    assert len(payloads) >= 9
    assert b"equation" in stored
    outside = b"".join([sent, *payloads, stored, caplog.text.encode()])
    marks = needles(frames.values())
    assert [mark for mark in marks if mark in outside] == []
    # The same search does find the marker where it belongs.
    assert marks[0] in (tmp_path / "east.log").read_bytes()
