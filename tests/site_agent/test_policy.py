"""The site's own rules, against a coordinator that breaks them."""

import errno
import shutil
import sqlite3
import stat
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from fedval_core.protocol.messages import Ended, Question, Start
from fedval_core.protocol.queries import MAX_ROUNDS, Context, Count, Key, Population, Round
from site_agent import policy, runs
from site_agent.agent import Agent
from site_agent.data.errors import DataError
from tests.support.scripted_coordinator import (
    OTHER_ROUND,
    ROUND,
    Hospital,
    ScriptedCoordinator,
    patients,
)

START = Start(run="r1", study="s1")
FLOW = [300, int((patients().age >= 18).sum())]


@pytest.fixture
def site(tmp_path):
    with ScriptedCoordinator() as coordinator:
        yield Hospital(coordinator, tmp_path)


def said(replies):
    return [getattr(r, "code", None) or getattr(r, "state", r.kind) for r in replies]


def test_an_approved_run_is_answered_with_masked_sums(site):
    joins = site.joined(site.approved())
    (answer,) = site.ask(1, joins)
    assert site.pooled(answer, joins)["flow"].tolist() == FLOW
    assert not set(np.frombuffer(answer.payload, "<u4")) & set(FLOW)


def test_nothing_is_answered_before_approval(site):
    assert said(site.give(site.offer())) == ["reviewing"]
    assert site.give(START) == []
    assert site.ask(1) == []
    site.command("approve", "s1", "--yes")
    assert said(site.give(START)) == ["join"]


def test_a_declined_study_is_not_joined(site):
    site.give(site.offer())
    site.command("decline", "s1", "--reason", "No consent")
    assert (site.coordinator.replies[-1].state, site.coordinator.replies[-1].reason) == (
        "declined",
        "No consent",
    )
    assert said(site.give(START)) == ["not_approved"]


def test_withdrawal_stops_a_run_and_its_stored_answers(site):
    joins = site.joined(site.approved())
    site.ask(1, joins)
    site.command("withdraw", "s1")
    assert site.snapshots() == []
    site.command("approve", "s1", "--yes")
    assert said(site.ask(1, joins) + site.ask(2)) == ["not_approved"] * 2


@pytest.mark.parametrize("change", [{"peers": ("east", "far")}, {"text": "# \n"}])
def test_approval_does_not_pass_to_another_text_or_roster(site, change):
    offer = site.approved()
    changed = site.offer(peers=change.get("peers", ("east", "west")))
    changed = changed.model_copy(update={"text": change.get("text", "") + offer.text})
    assert said(site.give(changed)) == ["reviewing"]
    assert site.give(START) == []
    assert "changed since you reviewed" in site.command("approve", "s1", "--yes", ok=False)


def test_a_small_roster_cannot_be_approved(site):
    site.give(site.offer(peers=["east"]))
    assert "2 of the 3 sites" in site.command("approve", "s1", "--yes", ok=False)
    site.set(min_sites=2)
    site.command("approve", "s1", "--yes")
    site.set(min_sites=3)
    assert said(site.give(START)) == ["not_approved"]


def test_one_key_cannot_stand_for_two_sites(site):
    site.keys["west"] = site.keys["east"]
    site.give(site.offer())
    assert "twice" in site.command("approve", "s1", "--yes", ok=False)


def test_a_roster_must_list_this_site_with_its_key(site):
    offer = site.offer(peers=("east", "west", "far"))
    site.give(offer.model_copy(update={"roster": offer.roster[1:]}))
    assert "its own key" in site.command("approve", "s1", "--yes", ok=False)


@pytest.mark.parametrize("fault", ["stranger", "other run", "other study", "lower min_group"])
def test_a_run_key_must_be_signed_by_its_site_for_this_run(site, fault):
    offer = site.approved()
    joins = site.joined(offer)
    joins["east"] = {
        "stranger": site.peer_join(offer, "east", signer=Ed25519PrivateKey.generate()),
        "other run": site.peer_join(offer, "east", "r0"),
        "other study": site.peer_join(site.offer(peers=["east"]), "east"),
        "lower min_group": joins["east"].model_copy(update={"min_group": 1}),
    }[fault]
    assert said(site.ask(1, joins)) == ["peer_key"]


def test_a_run_never_goes_on_without_a_site(site):
    joins = site.joined(site.approved(peers=("east", "west", "far")))
    del joins["far"]
    assert said(site.ask(1, joins)) == ["not_approved"]


@pytest.mark.parametrize(("own", "peer"), [(5, 20), (20, 1)])
def test_the_strictest_min_group_applies(site, own, peer, monkeypatch):
    site.set(min_group=own)
    offer, used, real = site.approved(), [], policy.checked_answer
    joins = site.joined(offer) | {"east": site.peer_join(offer, "east", min_group=peer)}
    monkeypatch.setattr(policy, "checked_answer", lambda *a, **k: used.append(k) or real(*a, **k))
    site.ask(1, joins)
    assert used == [{"min_group": 20, "position": 0, "sites": 3}]


def test_each_run_has_a_fresh_key_even_after_a_restore(site, tmp_path):
    offer = site.approved()
    backup = shutil.copytree(site.home, tmp_path / "backup")
    joins = [site.joined(offer)["own"], site.joined(offer, "r2")["own"]]
    joins += site.give(START, home=backup)
    assert len({join.run_key for join in joins}) == 3
    assert site.give(START) == joins[:1]


def test_a_repeated_round_gets_the_stored_bytes(site, monkeypatch):
    joins = site.joined(site.approved())
    first = site.ask(1, joins)
    site.ask(2)
    monkeypatch.setattr(policy, "checked_answer", None)
    assert site.ask(1, joins) == first
    assert site.rows("SELECT count(*) FROM ledger WHERE kind = 'answer'") == [(2,)]


def test_an_answer_is_on_disk_before_it_is_sent(site, monkeypatch):
    joins, seen, receive = site.joined(site.approved()), [], site.coordinator.receive

    def look(replies):
        seen.extend(site.rows("SELECT payload FROM answers") for _ in replies)
        receive(replies)

    monkeypatch.setattr(site.coordinator, "receive", look)
    (answer,) = site.ask(1, joins)
    assert seen == [[(answer.payload,)]]


def test_a_second_version_of_a_round_ends_the_run(site):
    joins = site.joined(site.approved())
    site.ask(1, joins)
    assert said(site.ask(1, joins, OTHER_ROUND) + site.ask(2)) == ["out_of_order"] * 2


def test_no_round_is_skipped(site):
    site.ask(1, site.joined(site.approved()))
    assert site.ask(3) == []
    site.set(lost_state_seconds=0)
    assert said(site.ask(3)) == ["state_lost"]


def test_rounds_are_bounded(site):
    joins = site.joined(site.approved())
    with Agent(site.home) as agent:
        for number in range(1, MAX_ROUNDS + 1):
            agent.policy.answer(Question(run="r1", number=number, round=ROUND, joins=joins))
    assert said(site.ask(MAX_ROUNDS + 1)) == ["out_of_order"]


def test_a_finished_run_is_never_reopened(site):
    joins = site.joined(site.approved())
    site.give(Ended(run="r1", state="done"))
    assert site.give(START) + site.ask(1, joins) == []


@pytest.mark.parametrize(
    "text", ["{}", Round(Context(), {"q": Count(Population(), (Key("name", 4),))}).to_json()]
)
def test_a_round_outside_the_study_is_refused(site, text):
    assert said(site.ask(1, site.joined(site.approved()), text)) == ["outside_study"]


class TestRestoredAgent:
    @pytest.fixture
    def restored(self, site, tmp_path):
        """A backup from just before round 1, that round's joins, and the answer given since."""
        self.offer = site.approved()
        joins = site.joined(self.offer)
        backup = shutil.copytree(site.home, tmp_path / "backup")
        (answer,) = site.ask(1, joins)
        patients(seed=1).to_csv(site.export, index=False)
        return backup, joins, answer

    def test_gives_the_same_bytes_for_the_same_round(self, site, restored):
        backup, joins, answer = restored
        assert site.ask(1, joins, home=backup) == [answer]

    @pytest.mark.parametrize("other", ["round", "min_group"])
    def test_masks_any_other_answer_afresh(self, site, restored, other):
        backup, joins, answer = restored
        if other == "min_group":
            join = joins["east"].model_copy(update={"min_group": 50})
            signed = join.signed_bytes(site="east", offer_digest=self.offer.digest)
            joins["east"] = join.model_copy(update={"signature": site.keys["east"].sign(signed)})
        (again,) = site.ask(1, joins, OTHER_ROUND if other == "round" else ROUND, home=backup)
        assert not np.any(
            np.frombuffer(answer.payload, "<u4") == np.frombuffer(again.payload, "<u4")
        )

    @pytest.mark.parametrize("damage", ["removed", "altered"])
    def test_never_answers_from_other_data(self, site, restored, damage):
        backup, joins, _ = restored
        (snapshot,) = (backup / "snapshots").iterdir()
        snapshot.write_bytes(bytes(8) + snapshot.read_bytes()[8:])
        if damage == "removed":
            snapshot.unlink()
        assert said(site.ask(1, joins, home=backup)) == ["data_changed"]

    def test_never_answers_with_other_software(self, site, restored, monkeypatch):
        backup, joins, _ = restored
        monkeypatch.setattr(policy, "SOFTWARE", "fedval 9")
        assert said(site.ask(1, joins, home=backup)) == ["state_lost"]


def test_a_copy_that_joined_second_leaves_the_run_to_the_first(site, tmp_path):
    offer = site.approved()
    copy = shutil.copytree(site.home, tmp_path / "copy")
    joins = site.joined(offer)
    site.give(START, home=copy)
    assert site.ask(1, joins, home=copy) == []
    assert said(site.ask(1, joins)) == ["answer"]


def test_copies_on_one_folder_give_one_join_and_one_answer(site):
    offer = site.approved()

    def reply(step, task):
        with Agent(site.home) as agent:
            getattr(agent.policy, step)(task)
            return agent.policy.outbox[0]

    with ThreadPoolExecutor(4) as pool:
        (own,) = set(pool.map(reply, ["join"] * 4, [START] * 4))
        joins = {"own": own} | {name: site.peer_join(offer, name) for name in ("east", "west")}
        question = Question(run="r1", number=1, round=ROUND, joins=joins)
        assert len(set(pool.map(reply, ["answer"] * 4, [question] * 4))) == 1
    assert site.rows("SELECT kind FROM ledger WHERE subject = 'r1'") == [("join",), ("answer",)]


def test_a_changed_export_does_not_change_the_approved_run(site):
    offer = site.approved()
    patients(299).to_csv(site.export, index=False)
    joins = site.joined(offer)
    answers = site.ask(1, joins)
    site.export.unlink()
    for answer in answers + site.ask(2):
        assert site.pooled(answer, joins)["flow"].tolist() == FLOW


def test_a_later_run_on_changed_data_needs_a_new_approval(site):
    offer = site.approved()
    for run in ("r1", "r2"):
        site.joined(offer, run)
        site.give(Ended(run=run, state="done"))
    patients(200).to_csv(site.export, index=False)
    assert said(site.give(Start(run="r3", study="s1"))) == ["reviewing"]
    site.command("approve", "s1", "--yes")
    joins = site.joined(offer, "r3")
    assert site.pooled(site.ask(1, joins, run="r3")[0], joins)["flow"][0] == 200


def test_the_imputation_seed_follows_the_site_and_its_data(site, tmp_path, monkeypatch):
    seeds, real = [], runs.Engine
    monkeypatch.setattr(runs, "Engine", lambda *a, seed: seeds.append(seed) or real(*a, seed=seed))
    (tmp_path / "other").mkdir()
    other = Hospital(site.coordinator, tmp_path / "other")
    for each, run, rows in [
        (site, "r1", 300),
        (site, "r2", 300),
        (site, "r3", 99),
        (other, "r1", 300),
    ]:
        patients(rows).to_csv(each.export, index=False)
        each.ask(1, each.joined(each.approved(), run), run=run)
    assert seeds[0] == seeds[1]
    assert len(set(seeds)) == 3


def test_keys_answers_and_snapshots_go_when_the_run_ends(site):
    site.ask(1, site.joined(site.approved()))
    ((key,),) = site.rows("SELECT private_key FROM runs")
    assert len(site.snapshots()) == 1
    with Agent(site.home):  # a second process keeps the write-ahead log in place
        assert said(site.give(Ended(run="r1", state="done"))) == ["closed"]
        assert site.snapshots() == site.rows("SELECT * FROM answers") == []
        assert not any(key in path.read_bytes() for path in site.home.glob("*.sqlite3*"))


def test_a_snapshot_that_no_run_came_for_expires(site):
    site.approved()
    site.give()
    assert len(site.snapshots()) == 1
    site.rows("UPDATE studies SET decided_at = '2020-01-01T00:00:00Z'")
    site.give()
    assert site.snapshots() == []
    assert said(site.give(START)) == ["join"]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such modes")
def test_only_the_owner_can_read_the_folder(site):
    site.joined(site.approved())
    site.home.chmod(0o755)
    with Agent(site.home):
        modes = {stat.S_IMODE(path.stat().st_mode) for path in [site.home, *site.home.rglob("*")]}
    assert modes == {0o600, 0o700}


@pytest.mark.parametrize(
    ("error", "code"),
    [(ValueError("Mrs X, 91"), "internal"), (OSError(errno.ENOSPC, "Mrs X"), "disk_full")],
)
def test_an_error_leaves_as_a_code_and_spares_other_runs(site, monkeypatch, error, code):
    offer, real, faults = site.approved(), policy.checked_answer, [error]
    questions = [
        Question(run=run, number=1, round=ROUND, joins=site.joined(offer, run)) for run in "ab"
    ]

    def faulty(*arguments, **options):
        if faults:
            raise faults.pop()
        return real(*arguments, **options)

    monkeypatch.setattr(policy, "checked_answer", faulty)
    replies = site.give(*questions)
    assert said(replies) == [code, "answer"]
    assert "Mrs X" not in replies[0].model_dump_json()
    assert "Mrs X" in site.command("status")


@pytest.mark.parametrize(("named", "sent"), [("urea", "urea"), ("MrsX", None)])
def test_a_failure_names_only_a_variable_of_the_study(site, monkeypatch, named, sent):
    joins = site.joined(site.approved())
    monkeypatch.setattr(policy, "checked_answer", Mock(side_effect=DataError("", variable=named)))
    assert site.ask(1, joins)[0].variable == sent


def test_a_full_disk_is_reported_although_it_cannot_be_recorded(site, monkeypatch):
    joins = site.joined(site.approved())
    with Agent(site.home) as agent:
        agent.home.db.execute("PRAGMA max_page_count = 1")
        with pytest.raises(sqlite3.OperationalError, match="full"):
            agent.home.db.execute("INSERT INTO seed VALUES (zeroblob(100000))")
        record = policy.ledger.append
        monkeypatch.setattr(
            policy.ledger, "append", lambda *a, **k: record(*a, **k, padding="x" * 100_000)
        )
        site.coordinator.tasks = [Question(run="r1", number=1, round=ROUND, joins=joins)]
        site.coordinator.replies = []
        agent.once()
    assert said(site.coordinator.replies) == ["disk_full"]


def test_an_answer_too_large_to_deliver_ends_only_its_own_run(site):
    offer = site.approved()
    large = Round(Context(), {str(at): Round.from_json(ROUND).queries["flow"] for at in range(999)})
    questions = [
        Question(run=run, number=1, round=text, joins=site.joined(offer, run))
        for run, text in (("a", large.to_json()), ("b", ROUND))
    ]
    site.coordinator.max_bytes = 2000
    assert said(site.give(*questions)) == ["unsendable", "answer"]
