"""What each release stored keeps opening. Never write these folders again: add a migration instead.

Release 0.1 (commit 913709a) wrote everything in folder 1, and release 0.2 (commit 4886644) folder 2,
from made-up patients. Only absolute paths were then made relative, the made-up hospitals' keys moved
into one file, and the coordinator's TLS files left out.
"""

import hashlib
import json
import shutil
import sqlite3
import tomllib
from contextlib import ExitStack, closing
from pathlib import Path

import pandas as pd
import pytest
from pydantic import create_model
from sklearn.metrics import roc_auc_score
from sklearn.tree import DecisionTreeClassifier

import fedpate
from aggregator.app import aggregate
from aggregator.deployment.coordination import Coordination
from aggregator.deployment.state import State
from protocols import formats
from protocols.disk.atomic import write_private
from protocols.disk.database import Database, stored_format
from protocols.observer import Observer
from protocols.study import study_file
from protocols.study.cards import card_fingerprint, read_card, spoken
from protocols.study.fingerprint import fingerprint
from protocols.study.request import RefusedError
from protocols.study.settings import Privacy
from protocols.study.study import Study
from protocols.study.study_file import read_settings, read_study, read_summary, study_text
from protocols.transport.local_grid import LocalGrid
from teacher_node.app import client_app
from teacher_node.kernel.ledger import Ledger
from teacher_node.site.approved import find_approved
from teacher_node.site.folder import Site
from teacher_node.site.serving import responder_for
from tests.cohorts import patients, simulation

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
FORMATS = {version: Path(__file__).parent / str(version) for version in (1, 2)}
TABLE, IMAGES = {"records": "table.csv"}, {"records": "images.npz"}
SERIES = {"records": "stays.csv", "events": "events.csv"}
INPUTS = dict.fromkeys(["series", "grud", "cnn1d"], SERIES) | {"images": IMAGES, "cnn": IMAGES}
KINDS = [
    (version, name)
    for version, folder in FORMATS.items()
    for name in json.loads((folder / "studies/fingerprints.json").read_text())
]
every_format = pytest.mark.parametrize("version", FORMATS)


@pytest.fixture
def version():
    """The format under test, where the test does not name its own."""
    return 1


@pytest.fixture
def stored(version, tmp_path):
    return shutil.copytree(FORMATS[version], tmp_path / "stored")


@pytest.fixture
def hospital(cli, version, stored, monkeypatch):
    """The command line at a hospital with one finished study, and `study.toml` only approved.

    In format 2 it has also answered half of `begun.toml`, one release more than hospital `other`.
    """
    monkeypatch.chdir(stored / "deployed")
    monkeypatch.setenv("XDG_STATE_HOME", str(stored / "state"))
    for name, key in json.loads(Path("made-up-keys.json").read_text()).items():
        write_private(Path("site" if version == 1 else "", name), bytes.fromhex(key))
    return cli


def assert_same_predictions(found, path):
    expected = pd.read_csv(path, dtype=found.dtypes.to_dict())
    pd.testing.assert_frame_equal(found, expected, atol=1e-5, rtol=0, check_dtype=False)


def assert_holds(found, stated):
    """Whatever was `stated` is still there. A later release may have added fields."""
    if isinstance(stated, dict):
        for name, value in stated.items():
            assert_holds(found[name], value)
    elif isinstance(stated, list):
        for each, value in zip(found, stated, strict=True):
            assert_holds(each, value)
    else:
        assert found == (pytest.approx(stated) if isinstance(stated, float) else stated)


@pytest.mark.parametrize("model", ["logistic", "mlp"])
def test_a_table_student_gives_the_risks_that_it_gave(stored, model):
    risks = fedpate.load_student(stored / model).predict_proba(stored / "records.csv")[:, 1]
    assert risks == pytest.approx(pd.read_csv(stored / "records.csv")[model], abs=1e-5)


@pytest.mark.parametrize(("version", "name"), KINDS)
def test_a_student_of_any_kind_predicts_what_it_did_and_saves_in_todays_format(
    stored, name, tmp_path
):
    fedpate.register_model("tree", lambda _: DecisionTreeClassifier(max_depth=3))
    fedpate.load_student(stored / "students" / name).save(tmp_path / "again")
    assert json.loads((tmp_path / "again/student.json").read_text())["format"] == formats.FORMAT
    files = {role: stored / "inputs" / file for role, file in INPUTS.get(name, TABLE).items()}
    for folder in (stored / "students" / name, tmp_path / "again"):
        student = fedpate.load_student(folder)
        found = student.predictions(student.read(**files))
        assert_same_predictions(found, stored / f"students/{name}.csv")


@pytest.mark.parametrize(("version", "name"), [kind for kind in KINDS if kind[0] == 2])
def test_nothing_that_a_student_or_its_study_states_is_dropped(stored, name, tmp_path):
    fedpate.register_model("tree", lambda _: DecisionTreeClassifier(max_depth=3))
    folder, path = stored / "students" / name, stored / f"studies/{name}.toml"
    fedpate.load_student(folder).save(again := tmp_path / "again")
    assert_holds(*(json.loads((each / "student.json").read_text()) for each in (again, folder)))
    assert tomllib.loads(study_text(read_study(path))) == tomllib.loads(path.read_text("utf-8"))


@every_format
def test_a_run_predicts_and_is_refitted(cli, stored):
    first = fedpate.load_student(stored / "run")
    assert_same_predictions(first.predictions(stored / "inputs/table.csv"), stored / "run.csv")
    assert cli("student", "fit", stored / "run", "--model=mlp")[0] == 0
    second, pool = fedpate.load_student(stored / "run/student-mlp"), stored / "inputs/pool.csv"
    assert second.predictions(pool).p_1.corr(first.predictions(pool).p_1) > 0.9


@every_format
def test_a_privacy_record_still_says_what_it_said(stored):
    text = (stored / "run/privacy.json").read_text("utf-8")
    record = fedpate.PrivacyRecord.model_validate_json(text).model_dump(mode="json")
    said = {name: value for name, value in json.loads(text).items() if name != "format"}
    assert_holds(record, said)


def test_a_run_is_rerun_with_todays_default(stored):
    rerun = fedpate.simulate(study=stored / "run/study.toml")
    options = {"label": "died", "patient": "patient", "site": "hospital", "epsilon": 8, "seed": 0}
    new = fedpate.simulate(
        stored / "inputs/labelled.csv", pool=stored / "inputs/pool.csv", **options
    )
    assert (rerun.study.method, rerun.study.plan) == (new.study.method, new.study.plan)
    assert rerun.labels.equals(new.labels)


@pytest.mark.parametrize("name", ["classes", "dp-sgd", "scikit-learn"])
def test_a_method_that_still_exists_keeps_its_settings(stored, name):
    path = stored / f"studies/{name}.toml"
    stated, method = tomllib.loads(path.read_text("utf-8"))["method"], read_settings(path).method
    assert method.model_dump(mode="json", include=set(stated)) == stated


@pytest.mark.parametrize(("version", "name"), KINDS)
def test_a_study_of_any_kind_keeps_its_fingerprint(stored, name):
    approved = json.loads((stored / "studies/fingerprints.json").read_text())[name]
    assert read_summary(stored / f"studies/{name}.toml").fingerprint.hex() == approved


def test_a_ledger_still_holds_its_study_and_its_spent_releases(stored):
    study = read_summary(stored / "study.toml")
    with closing(Ledger(stored / "ledger.db")) as ledger:
        (approval,) = ledger.approvals()
        assert (approval.id, approval.fingerprint) == (study.id, study.fingerprint)
        sent = ledger.releases(study.id)
        assert len(sent) == len(study.releases)
        assert len(ledger.begin(study.id, study.fingerprint, 1, sent[1].request)) == sent[1].size
        with pytest.raises(RefusedError):
            ledger.begin(study.id, study.fingerprint, 1, b"another request")


@every_format
def test_a_hospitals_ledger_shows_what_it_showed(hospital, version):
    shown = json.loads(Path("ledger.json").read_text())
    if version == 1:  # It added every study's ε, where the filter now gives a better bound.
        shown = {"studies": shown["studies"]}
    assert_holds(json.loads(hospital("site", "ledger", "--json")[1]), shown)


def finished(name):
    """Run an approved study to its end, from wherever it had got to, and hand out the results."""
    path, observer = Path(name), Observer()
    study = read_study(path.absolute())
    with ExitStack() as stack:
        apps = {}
        for site in map(Site, [Path("site"), Path("other")]):
            ledger = stack.enter_context(site.ledger())
            responder = responder_for(site, find_approved(site, ledger, name), ledger, "cpu")
            apps[site.config.name] = client_app(responder.answer)
        coordination = Coordination(study=study, path=path, state=State.beside(path))
        journal, pool = stack.enter_context(coordination.resumed(observer))
        grid = LocalGrid(apps)
        return aggregate(study, pool, grid, journal=journal, observer=observer, simulated=False)


@pytest.mark.parametrize(("version", "name"), [(2, "study.toml"), (2, "begun.toml")])
def test_a_study_that_hospitals_approved_runs_to_its_end_at_no_further_cost(hospital, name):
    before, run = json.loads(Path("ledger.json").read_text()), finished(name)
    asked = [step for step in run.study.plan if not step.held_out]
    assert [each.lost for each in run.privacy.participation] == [False] * len(asked)
    assert any("--validate" in each for each in run.notices)
    assert run.privacy.epsilon <= run.study.privacy.epsilon
    unseen = patients(2000, seed=50)
    assert roc_auc_score(unseen.died, run.student.predict_proba(unseen)[:, 1]) > 0.65
    run.save(Path("run"))
    assert hospital("site", "receive", name, "run")[0] == 0
    after = json.loads(hospital("site", "ledger", "--json")[1])
    assert after["most_spent"] == pytest.approx(before["most_spent"])
    for was, now in zip(before["studies"], after["studies"], strict=True):
        assert now["releases"][: len(was["releases"])] == was["releases"]


@pytest.mark.parametrize("version", [2])
def test_every_mirror_that_the_folder_had_under_any_name_is_carried_over(hospital):
    """The folder is from before its last study, and was once used under its new name."""
    shown, (mirror,) = json.loads(Path("ledger.json").read_text()), Path().glob("site.mirror-*")
    Path("site").rename("restored")
    with closing(sqlite3.connect("restored/ledger.db", isolation_level=None)) as database:
        database.execute("DELETE FROM studies WHERE id = ?", [shown["studies"][-1]["id"]])
    shutil.copy("restored/ledger.db", mirror.name.replace("site", "restored"))
    shutil.copytree("restored", "elsewhere/site")
    assert_holds(json.loads(hospital("site", "ledger", "--json", "--folder=restored")[1]), shown)
    assert "mirror" in hospital("site", "ledger", "--folder=elsewhere/site")[2]
    with Site(Path("restored")).ledger():
        pass
    assert [each.name[:5] for each in Path().glob("*.mirror-*")] == ["other"]
    _, out, _ = hospital("site", "ledger", "--json", "--folder=elsewhere/site")
    assert_holds(json.loads(out), shown)


@pytest.mark.parametrize("version", [2])
@pytest.mark.parametrize("damaged", ["site/ledger.db", "site.mirror-*"])
def test_damage_from_before_there_were_checksums_shows_against_the_other_copy(hospital, damaged):
    (path,) = Path().glob(damaged)
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.execute("UPDATE studies SET epsilon = 0.5 WHERE epsilon = 2")
    status, _, err = hospital("site", "ledger")
    assert status == 1
    assert "disagree about study" in " ".join(err.split())


@pytest.mark.parametrize("version", [2])
def test_a_hospital_scores_the_student_that_it_kept(hospital):
    status, out, _ = hospital("site", "score", "finished.toml", "--json")
    assert status == 0
    assert json.loads(out)[0]["rows"] > 0


def test_a_hospital_reads_a_study_that_it_cannot_run(hospital):
    status, out, _ = hospital("study", "check", "study.toml")
    card = card_fingerprint(read_card(Path("site/card.toml")))
    assert status == 0
    assert card in Path("site/card.toml").read_text()
    for text in (
        read_summary(Path("study.toml")).id,
        card,
        spoken(read_summary(Path("study.toml")).fingerprint),
    ):
        assert text in out
    for words in [
        ("site", "run"),
        ("site", "approve", "study.toml", "records.csv", "--yes"),
        ("aggregate", "study.toml", "--out=run"),
    ]:
        status, _, err = hospital(*words)
        assert status == 1
        assert "cannot run. The coordinator proposes it again" in " ".join(err.split())


def test_a_study_is_withdrawn_and_proposed_again_and_patients_keep_their_spending(hospital):
    assert hospital("study", "init", "--from=study.toml", "--out=new.toml", "--epsilon=3.9")[0] == 0
    old, new = read_summary(Path("study.toml")), read_study(Path("new.toml"))
    assert (new.hospitals, new.coordinator.address) == (old.hospitals, old.coordinator.address)
    assert new.id != old.id
    assert hospital("study", "init", "--from=study.toml", "--out=dear.toml", "--epsilon=7")[0] == 0

    def approves(study):
        status, _, err = hospital("site", "approve", study, "records.csv", "--yes")
        assert not status or "lifetime budget" in " ".join(err.split())
        return not status

    assert not approves("dear.toml")
    assert "refunded" in hospital("site", "withdraw", "study.toml")[1]
    assert not approves("dear.toml")  # ε = 3 of 7 stays spent on the finished study.
    assert approves("new.toml")
    others = pd.read_csv("records.csv")
    others.assign(patient="new" + others.patient).to_csv("records.csv", index=False)
    assert approves("dear.toml")


def test_an_edited_study_is_not_the_one_that_was_approved(hospital):
    path = Path("study.toml")
    path.write_text(path.read_text("utf-8").replace("epsilon = 2.0", "epsilon = 1.0"), "utf-8")
    assert "has changed" in hospital("site", "withdraw", path)[2]
    path.write_text(path.read_text("utf-8").partition("[[plan]]")[0], "utf-8")
    assert "damaged" in hospital("study", "check", path)[2]


def test_a_database_that_fails_to_migrate_is_left_as_it_was(stored, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    before = (stored / "ledger.db").read_bytes()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Database, "rows", interrupted)
        Ledger(stored / "ledger.db")
    assert (stored / "ledger.db").read_bytes() == before
    Ledger(stored / "ledger.db").close()
    assert stored_format(stored / "ledger.db") == formats.FORMAT


def test_the_canonical_form_is_sorted_json_without_paths_or_device():
    document = {"id": "é", "format": 2, "files": {"pool": "a"}, "running": {"device": "cpu"}}
    canonical = rb'{"format": 2, "id": "\u00e9", "running": {}}'
    assert fingerprint(document) == hashlib.sha256(canonical).digest()


def test_new_settings_and_defaults_change_neither_a_stored_study_nor_its_copy(
    tmp_path, monkeypatch
):
    study, path = simulation().study, tmp_path / "study.toml"
    path.write_text(text := study_text(study), "utf-8")
    privacy = create_model("Later", __base__=Privacy, added=(int, 7), colluding_sites=(int, 2))
    later = create_model("Later", __base__=Study, privacy=(privacy, ...), extra=(str, "default"))
    monkeypatch.setattr(study_file, "Study", later)
    read = read_study(path)
    assert (read.privacy.added, read.fingerprint) == (7, study.fingerprint)
    assert read.document().keys() == study.document().keys()
    assert "added = 7" not in study_text(read)
    path.write_text(text.replace("[privacy]", "[privacy]\nadded = 8"), "utf-8")
    assert read_study(path).fingerprint != study.fingerprint


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        ("99", r"format 99\. Upgrade"),
        ('"1"', "'1', but .* without quotes"),
        ("true", "whole number"),
    ],
)
def test_an_unknown_format_is_named_and_not_misread(stored, stated, message):
    for opens, name, old in [
        (read_study, "study.toml", "format = 1"),
        (read_settings, "run/study.toml", "format = 1"),
        (lambda path: fedpate.load_student(path.parent), "mlp/student.json", '"format": 1'),
    ]:
        path = stored / name
        path.write_text(path.read_text("utf-8").replace(old, old[:-1] + stated), "utf-8")
        with pytest.raises(fedpate.InputError, match=message):
            opens(path)


def test_a_ledger_of_a_later_format_is_refused(stored):
    with closing(sqlite3.connect(stored / "ledger.db")) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(fedpate.InputError, match=r"format 99\. Upgrade"):
        Ledger(stored / "ledger.db")
