"""Studies that finish in spite of absences, and what each hospital has at the end."""

import hashlib
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file, save_file
from sklearn.metrics import roc_auc_score

from benchmarks.loopback import command
from fedpate.received import take_results
from protocols.errors import InputError
from protocols.study.request import Request
from protocols.study.steps import CountsRequest
from protocols.study.study_file import read_study
from student.student import Student
from teacher_node.kernel import pacing
from teacher_node.site import serving
from teacher_node.site.approved import approved_studies
from teacher_node.site.folder import Site
from tests.cohorts import patients
from tests.deployment.parties import STUDY, deployment, probes, start_probed


def serve(parties, name, patience=120):
    site = Site(parties.site_folder(name))
    serving.serve(
        site, None, take_results=take_results, device="cpu", health_port=None, patience=patience
    )


def states(parties, name):
    return [each["state"] for each in parties.ledger(name)["studies"]]


def own_folder(parties, name):
    return parties.site_folder(name) / "studies" / read_study(parties.study).id


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """Four hospitals. D is a process, killed for good as the second round reaches it."""
    folder = tmp_path_factory.mktemp("finishing")
    # A hospital's own secret picks whom it holds out, and every pick must have enough deaths.
    parties = deployment(folder, "--validation", 0.25, names="ABCD", count=1400)
    with parties, ThreadPoolExecutor() as threads:
        second = [at for at, step in enumerate(read_study(parties.study).plan) if step.is_round][1]
        (probes(parties, "D") / f"received-{second}").touch()
        start_probed(parties, "D")

        def kill():
            parties.wait_until((probes(parties, "D") / f"received-{second}.reached").exists)
            parties.kill("D")

        tasks = [threads.submit(kill), *(threads.submit(serve, parties, name) for name in "ABC")]
        command("aggregate", parties.study, "--out", parties.out, "--patience", 1)
        for task in tasks:
            task.result()
    return parties


def test_the_study_finishes_without_the_hospital_that_was_killed(finished):
    privacy, test = json.loads((finished.out / "privacy.json").read_text()), patients(3000, seed=50)
    assert privacy["epsilon"] <= 3
    assert [each["release"][:7] for each in privacy["participation"] if each["lost"]] == ["Votes 2"]
    assert privacy["participation"][-1]["hospitals"] == list("ABC")
    plan = read_study(finished.study).plan
    second = [at for at, step in enumerate(plan) if step.is_round][1]
    assert f"D took part in {second} of" in (finished.out / "report.html").read_text()
    assert roc_auc_score(test["died"], Student.load(finished.out).predict_proba(test)[:, 1]) > 0.78


def test_each_hospital_that_is_there_gets_the_student_and_nothing_of_the_pool(finished):
    test = patients(50)
    for name in "ABC":
        results = own_folder(finished, name) / "results"
        assert (
            Student.load(results)
            .predictions(test)
            .equals(Student.load(finished.out).predictions(test))
        )
        assert not [path for path in results.rglob("*.*") if b"P900" in path.read_bytes()]
        assert states(finished, name) == ["finished"]
        for table in ("effects.csv", "cohort.csv"):
            assert pd.read_csv(results / table).equals(pd.read_csv(finished.out / table))


def test_a_hospital_scores_the_student_on_its_held_out_patients_and_spends_nothing(finished):
    before, share = finished.ledger("A"), read_study(finished.study).method.validation
    (everyone,) = json.loads(
        finished.site("A", "score", finished.study, "--json", "--threshold", 0.2)
    )
    assert everyone["rows"] == pytest.approx(1400 * share, rel=0.3)
    assert finished.ledger("A") == before
    assert "ppv_at_0.2" in everyone
    with pytest.raises(InputError, match="no student yet"):
        finished.site("D", "score", finished.study)


def test_a_hospital_that_missed_only_the_end_does_not_wait_for_ever(finished, monkeypatch):
    (own_folder(finished, "A") / "closed").unlink()
    monkeypatch.setattr(serving, "LINGER_SECONDS", 0)
    serve(finished, "A", patience=10**6)
    assert states(finished, "A") == ["finished"]


def test_a_hospital_that_missed_more_says_how_to_close_the_study(finished):
    with pytest.raises(InputError, match=r"has not served it .* `fedpate site receive"):
        serve(finished, "D", patience=0)
    assert states(finished, "D") == ["open"]


def replaced(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def spoil_weights(run):
    arrays = load_file(path := run / "student/weights.safetensors")
    save_file({name: each * float("nan") for name, each in arrays.items()}, path)


def add_fitted_model(run):
    arrays = load_file(path := run / "student/weights.safetensors")
    before = hashlib.sha256(path.read_bytes()).hexdigest()
    save_file(arrays | {"model/skops": np.zeros(8, np.float32)}, path)
    replaced(run / "student/student.json", before, hashlib.sha256(path.read_bytes()).hexdigest())


@pytest.mark.parametrize(
    ("tamper", "reason"),
    [
        (lambda run: replaced(run / "student/student.json", '"age"', '"remark"'), "its columns"),
        (lambda run: replaced(run / "student/student.json", '"logistic"', '"mlp"'), r"model|read"),
        (lambda run: (run / "student/student.json").write_text("[" * 10**5), "cannot be read"),
        (lambda run: (run / "report.html").write_bytes(b"\xff"), "cannot be read"),
        (lambda run: (run / "privacy.json").unlink(), "not a run's folder"),
        (lambda run: (run / "cohort.csv").write_text('a\n"b'), "cannot be read"),
        (spoil_weights, "weights|read"),
        (add_fitted_model, "fitted scikit-learn"),
    ],
)
def test_results_that_do_not_fit_the_study_are_refused(finished, tmp_path, tamper, reason):
    tamper(run := shutil.copytree(finished.out, tmp_path / "run"))
    with pytest.raises(InputError, match=reason):
        finished.site("D", "receive", finished.study, run)
    assert not (own_folder(finished, "D") / "results").exists()


def test_a_hospital_that_was_away_takes_the_results_later_with_the_report_caged(finished, tmp_path):
    run = shutil.copytree(finished.out, tmp_path / "run")
    (run / "report.html").write_text('"></iframe><script>alert(1)</script>')
    (run / "effects.csv").write_text("column,estimate\n=1+2,-0.5\n")
    assert "fedpate site score" in finished.site("D", "receive", finished.study, run)
    page = (own_folder(finished, "D") / "results/report.html").read_text()
    assert "<script" not in page
    assert "\n'=1+2,-0.5" in (own_folder(finished, "D") / "results/effects.csv").read_text()
    assert page.index("default-src 'none'") < page.index("<iframe sandbox ")
    assert states(finished, "D") == ["finished"]


def test_two_studies_at_one_address_both_run(tmp_path, monkeypatch):
    monkeypatch.setattr(pacing, "MIN_SECONDS", 0.01)
    monkeypatch.setattr("protocols.transport.node.MAX_DELAY", 0.5)
    parties = deployment(tmp_path, "--rounds", 1, names="A")
    first, parties.study = parties.study, parties.study.with_name("second.toml")
    parties.draft(*STUDY, "--rounds", 1)
    parties.approve()
    with ThreadPoolExecutor() as threads:
        hospital = threads.submit(serve, parties, "A")
        command("aggregate", parties.study, "--out", tmp_path / "second")
        assert parties.ledger("A")["studies"][0]["releases"] == []
        assert states(parties, "A") == ["open", "finished"]
        command("aggregate", first, "--out", tmp_path / "first")
        hospital.result()
    assert states(parties, "A") == ["finished", "finished"]


def test_a_lost_journal_is_named(tmp_path, monkeypatch):
    parties = deployment(tmp_path, "--rounds", 1, names="A")
    study, over = read_study(parties.study), threading.Event()
    with Site(parties.site_folder("A")).ledger() as ledger:
        ledger.begin(study.id, study.fingerprint, 0, b"a request that the journal has forgotten")
    monkeypatch.setattr(serving._Session, "patience", lambda _: 0 if over.is_set() else 120)
    with ThreadPoolExecutor() as threads:
        threads.submit(serve, parties, "A")
        with pytest.raises(InputError, match=r"journal\.db was lost.*Put back"):
            command("aggregate", parties.study, "--out", parties.out)
        over.set()


def test_noise_is_the_same_for_the_same_question_even_if_every_ledger_is_rolled_back(tmp_path):
    """And it differs for another sum, which the same noise would give away exactly."""
    parties = deployment(tmp_path / "parties", names="AB")
    home, backup = parties.folder / "A", shutil.copytree(parties.folder / "A", tmp_path / "backup")
    study = read_study(parties.study)
    content = CountsRequest(np.ones((1, 2)), np.zeros((1, 0)), {}).content()

    def reply(dead=0):
        shutil.rmtree(home)
        shutil.copytree(backup, home)
        site = Site(parties.site_folder("A"))
        with site.ledger() as ledger:
            hospital = serving.responder_for(site, *approved_studies(site, ledger), ledger, "cpu")
            hospital._cohort.truth[:dead] = True
            request = Request(study.fingerprint, 0, content, quoted=ledger.approvals()[0].nonce)
            return np.frombuffer(hospital.answer(request.to_bytes()), "<i8")

    first = reply()
    assert (reply() == first).all()
    assert len(set((reply(dead=20) - first)[:-2])) == study.plan[0].size > 2


def test_a_hospital_that_fails_the_screening_gets_the_results_and_is_told(tmp_path, capsys):
    parties = deployment(tmp_path, "--rounds", 3, names="ABCD", count=2500, approved=False)
    flipped = pd.read_csv(parties.records("D"), keep_default_na=False)
    flipped.assign(died=1 - flipped["died"]).to_csv(parties.records("D"), index=False)
    screen = parties.site("D", "approve", parties.study, parties.records("D"), "--yes")
    unmasked = " ".join(screen.split("not masked")[1].split())
    assert "The coordinator learns its size" in unmasked and "graded votes" not in unmasked
    parties.approve("ABC")
    with ThreadPoolExecutor() as threads:
        tasks = [threads.submit(serve, parties, name) for name in "ABCD"]
        command("aggregate", parties.study, "--out", parties.out)
        for task in tasks:
            task.result()
    results = own_folder(parties, "D") / "results"
    (told,) = [
        each
        for each in capsys.readouterr().err.splitlines()
        if "this hospital's replies faulty" in each
    ]
    assert str(results) in told and states(parties, "D") == ["finished"]
    assert "'D' failed the screening" in " ".join(
        Student.load(results).description.provenance.notes
    )
    assert "failed the screening" in (results / "report.html").read_text()
    last = json.loads((results / "privacy.json").read_text())["participation"][-1]
    assert (last["hospitals"], last["faulty"]) == (list("ABC"), ["D"])
