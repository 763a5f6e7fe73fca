"""One study that suffers every kill, a partition and a failure, with real processes throughout."""

import itertools
import json
import os
import shutil
import signal
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from aggregator.deployment.proposal import load_pool
from aggregator.journal import Journal
from aggregator.rounds import run_study
from benchmarks.loopback import COORDINATOR
from protocols.observer import Observer
from protocols.study.study_file import read_study
from student.student import Student
from teacher_node.site.approved import approved_studies
from teacher_node.site.folder import Site
from teacher_node.site.screens import ledger_record
from teacher_node.site.serving import responder_for
from tests.cohorts import patients
from tests.deployment.parties import MARKER, deployment, https_proxy, probes, start_probed

SUPERLINK = "superlink"
#: Each phase of a round, and the process that is in it.
PHASES = {
    "journaled": COORDINATOR,
    "received": "A",
    "drawn": "A",
    "stored": "A",
    "collected": COORDINATOR,
}
#: Release 0 is the prevalence. Each one after it has one mishap.
KILLS = dict(enumerate(itertools.product(["A", COORDINATOR, SUPERLINK], PHASES), 1))
PARTITION, FAILURE = len(KILLS) + 1, len(KILLS) + 2


@pytest.fixture(scope="module")
def troubled(tmp_path_factory):
    options = "--rounds", FAILURE - 3, "--epsilon", 6
    with (
        deployment(
            tmp_path_factory.mktemp("recovery"), *options, names="AB", count=1000
        ) as parties,
        https_proxy(parties.port) as proxy,
    ):
        state = parties.study.with_suffix(".state") / read_study(parties.study).id
        for name in parties.names:
            twin = shutil.copytree(parties.folder / name, parties.folder / f"twin {name}")
            config = twin / "site/site.toml"
            config.write_text(config.read_text().replace(str(parties.folder / name), str(twin)))

        def start(name):
            start_probed(parties, name, **{"HTTPS_PROXY": proxy.url} if name == "A" else {})

        def reach(phase, release):
            reached = probes(parties, PHASES[phase]) / f"{phase}-{release}.reached"
            parties.wait_until(reached.exists)
            return reached

        for release, (_, phase) in [*KILLS.items(), (PARTITION, (None, "stored"))]:
            (probes(parties, PHASES[phase]) / f"{phase}-{release}").touch()
        (probes(parties, "A") / f"fail-{FAILURE}").write_text(MARKER)
        for name in (COORDINATOR, *parties.names):
            start(name)

        for release, (victim, phase) in KILLS.items():
            reached = reach(phase, release)
            if victim == SUPERLINK:
                os.kill(int((state / "superlink/superlink.pid").read_text()), signal.SIGKILL)
            else:
                parties.kill(victim)
                start(victim)
            reached.unlink()

        reached = reach("stored", PARTITION)
        proxy.cut.set()
        attempts = len(proxy.asked)
        reached.unlink()
        parties.wait_until(lambda: len(proxy.asked) >= attempts + 2)
        assert len(parties.ledger("B")["studies"][0]["releases"]) <= PARTITION + 1
        proxy.cut.clear()

        assert parties.processes.pop(COORDINATOR).wait(300) == 1
        start(COORDINATOR)
        parties.finish()
        yield parties


def totals(site):
    """A ledger, less its times and the hashes of its randomly drawn requests."""
    record = ledger_record(site)
    for study in record["studies"]:
        del study["state"]
        study["releases"] = [(r["release"], r["what"], r["bytes_sent"]) for r in study["releases"]]
    return record


def test_the_ledgers_are_those_of_an_undisturbed_run(troubled, monkeypatch):
    monkeypatch.setattr("teacher_node.kernel.responder.paced", lambda work, rehearsal: work())
    study, twins = (
        read_study(troubled.study),
        [Site(troubled.folder / f"twin {n}/site") for n in "AB"],
    )
    with ExitStack() as stack:
        responders, nonces = [], b""
        for twin in twins:
            ledger = stack.enter_context(twin.ledger())
            nonces += ledger.approvals()[0].nonce
            responders.append(responder_for(twin, *approved_studies(twin, ledger), ledger, "cpu"))
        run_study(
            study,
            load_pool(study, Observer()),
            journal=stack.enter_context(closing(Journal(study))),
            exchange=SimpleNamespace(
                present=lambda: "AB",
                nonces=lambda _: nonces,
                ask=lambda request, *_: [each.answer(request) for each in responders],
            ),
            observer=Observer(),
            simulated=False,
        )
    for name, twin in zip(troubled.names, twins, strict=True):
        assert totals(Site(troubled.site_folder(name))) == totals(twin)
        assert totals(twin)["most_spent"]["epsilon"] == 6
        assert len(totals(twin)["studies"][0]["releases"]) == len(study.plan)


def test_no_release_left_a_hospital_with_two_draws_of_noise(troubled):
    for name in troubled.names:
        sent = [tuple(line.split()) for line in (probes(troubled, name) / "sent").open()]
        assert len(sent) > len(set(sent)), "some replies were asked for again"
        assert len(set(sent)) == len(dict(sent)) == len(read_study(troubled.study).plan)


def test_the_student_is_as_good_as_ever(troubled):
    from sklearn.metrics import roc_auc_score

    test = patients(3000, seed=50)
    risks = np.asarray(Student.load(troubled.out).predict_proba(test))[:, 1]
    assert roc_auc_score(test["died"], risks) > 0.75
    privacy = json.loads((troubled.out / "privacy.json").read_text())
    assert privacy["epsilon"] <= 6
    assert not privacy["simulated"]
    assert not [each for each in privacy["participation"] if each["lost"]]


def test_a_failure_reaches_the_coordinator_as_a_fixed_code(troubled):
    assert "Hospital A refused a request: it failed" in troubled.log(COORDINATOR)
    assert "failed with KeyError" in troubled.log("A")


def test_no_marker_and_no_plain_count_reaches_the_coordinator(troubled):
    files = {path: path.read_bytes() for path in troubled.home.rglob("*") if path.is_file()}
    assert {"journal.db", "superlink.log", "log"} <= {path.name for path in files}
    counts = [path.read_bytes() for path in (troubled.folder / "probes").glob("*/counts-*")]
    assert len(counts) == 2 * len(read_study(troubled.study).plan)
    secrets = [MARKER.encode(), *(each for each in counts if len(each) > 16 and any(each))]
    assert not [path for path, held in files.items() if any(each in held for each in secrets)]


def test_no_marker_is_in_a_hospitals_log_or_folder(troubled):
    for name in troubled.names:
        assert MARKER in troubled.records(name).read_text()
        assert MARKER not in troubled.log(name)
        for path in filter(Path.is_file, troubled.site_folder(name).rglob("*")):
            assert MARKER.encode() not in path.read_bytes()
