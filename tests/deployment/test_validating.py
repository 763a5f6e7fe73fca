"""Hospitals validate a published score over the network, with no pool."""

from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from benchmarks.loopback import Loopback, command
from student.student import Student
from tests.cohorts import pool
from tests.deployment.parties import tables
from tests.deployment.test_finishing import own_folder, serve

FORMULA = "1 / (1 + exp(2 - (age - 65) / 14 + (pressure - 120) / 30))"


def test_each_hospital_gets_the_figures_and_the_recalibrated_model(tmp_path):
    made = tables(count=2000)
    with Loopback(tmp_path, made, pool(), "--epsilon", "7") as parties, ThreadPoolExecutor() as run:
        cards = [parties.site_folder(name) / "card.toml" for name in made]
        where = "--address", f"127.0.0.1:{parties.port}", "--out", parties.study
        what = "--label", "died", "--patient", "patient", "--validate", FORMULA
        assert "validate" in command("study", "init", *cards, *where, *what)
        parties.approve()
        tasks = [run.submit(serve, parties, name) for name in made]
        command("aggregate", parties.study, "--out", parties.out)
        for task in tasks:
            task.result()
    results, everyone = own_folder(parties, "B") / "results", pd.concat(made.values())
    exact = roc_auc_score(everyone.died, everyone.age / 14 - everyone.pressure / 30)
    assert pd.read_csv(results / "validation.csv").estimate[0] == pytest.approx(exact, abs=0.015)
    risks = Student.load(results).predict_proba(everyone)[:, 1]
    assert risks.mean() == pytest.approx(everyone.died.mean(), abs=0.015)
