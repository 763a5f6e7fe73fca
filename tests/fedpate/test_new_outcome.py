"""An outcome that is defined outside the source, with its own options, works in every command."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pydantic import create_model
from sklearn.linear_model import PoissonRegressor
from sklearn.metrics import d2_tweedie_score

import fedpate
from protocols import outcomes
from protocols.study.settings import Settings
from protocols.study.study_file import read_study
from student import tasks
from tests import cohorts
from tests.count_outcome import Count, CountOptions, CountTask

FEATURES = ["x0", "x1", "x2", "x3"]
OPTIONS = {"label": "visits", "most_events": 15, "observed_for": "years"}


@pytest.fixture(autouse=True)
def unregistered_afterwards(monkeypatch):
    monkeypatch.setattr(outcomes, "_registered", {})
    monkeypatch.setattr(tasks, "_registered", {})


@pytest.fixture
def registered():
    fedpate.register_outcome(CountTask)


def visits(rows, seed=0):
    rng = np.random.default_rng(seed)
    x, years = rng.standard_normal((rows, 4)).round(2), rng.uniform(0.3, 1, rows).round(2)
    counts = rng.poisson(years * np.exp(0.3 + x @ [0.5, -0.3, 0.2, 0])).clip(0, 15)
    return pd.DataFrame(x, columns=FEATURES).assign(years=years, visits=counts)


def d2(table, rates):
    return d2_tweedie_score(table.visits / table.years, rates, sample_weight=table.years, power=1)


def test_its_student_is_near_a_poisson_regression_without_privacy(registered, tmp_path):
    table, new = visits(10_000), visits(4_000, seed=1)
    run = fedpate.simulate(table, test=new, seed=0, out=tmp_path / "run", **OPTIONS)
    plain = PoissonRegressor(alpha=0).fit(table[FEATURES], table.visits / table.years, table.years)
    expected = plain.predict(new[FEATURES])
    found = fedpate.load_student(tmp_path / "run").predictions(new[FEATURES])["rate"]
    assert np.abs(np.log(found / expected)).mean() < 0.1
    assert d2(new, found) > 0.95 * d2(new, expected)
    assert run.test[0].estimates["d2"].value == pytest.approx(d2(new, found))
    assert [column.name for column in run.study.encoding.columns] == FEATURES
    assert 2.99 < run.privacy.epsilon <= 3
    stored = read_study(tmp_path / "run/study.toml")
    assert stored.data.most_events == 15 and stored.fingerprint == run.study.fingerprint
    assert "D²" in (tmp_path / "run/report.html").read_text("utf-8")
    with pytest.raises(fedpate.InputError, match="cannot be recalibrated"):
        fedpate.recalibrate(run.student, new)
    assert "A Poisson model" in (tmp_path / "run/student/MODEL_CARD.md").read_text("utf-8")


def test_plan_takes_its_flag_and_forecasts_its_measure(registered, cli):
    small, large = (
        json.loads(cli("plan", "--sizes", sizes, "--features=20", "--most-events=15", "--json")[1])
        for sizes in ("100,100,100", "9000,9000,9000")
    )
    assert (small["measure"], small["chance"]) == ("D²", 0)
    assert small["kept"] < 0.9 < 0.99 < large["kept"] < 1


def test_compare_scores_each_arm_by_its_measure_in_other_processes(registered, tmp_path):
    options = OPTIONS | {"epsilon": 3, "seeds": 2, "jobs": 2, "rounds": 6, "skip": "size"}
    scores = fedpate.compare(visits(5_000), out=tmp_path, **options).overall("utility", "d2")[
        "mean"
    ]
    assert {"pooled", "alone", "fedpate", "central-dp-sgd"} <= set(scores.index)
    best = d2(new := visits(20_000, seed=1), np.exp(0.3 + new[FEATURES] @ [0.5, -0.3, 0.2, 0]))
    assert scores.pooled == pytest.approx(best, abs=0.06)
    assert scores.fedpate > 0.9 * scores.pooled
    assert "D²" in (tmp_path / "report.html").read_text("utf-8")


def test_an_installed_package_provides_it_through_entry_points(tmp_path):
    (package := tmp_path / "counts-1.0.dist-info").mkdir()
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: counts\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text(
        "[fedpate.outcomes]\ncount = tests.count_outcome:Count\n"
        "[fedpate.tasks]\ncount = tests.count_outcome:CountTask\n"
    )
    visits(2_000).to_csv(tmp_path / "visits.csv", index=False)
    words = "simulate visits.csv --label visits --most-events 15 --observed-for years --rounds 3"
    subprocess.run(
        [sys.executable, "-m", "fedpate", *words.split(), "--seed=0", "--out=run"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{Path(__file__).parents[2]}"},
        check=True,
    )
    assert "rate" in pd.read_csv(tmp_path / "run/labelled_pool.csv")
    with pytest.raises(fedpate.InputError, match="no outcome named 'count'"):
        fedpate.load_student(tmp_path / "run").predictions(visits(5))
    with pytest.raises(fedpate.InputError, match=r"data\.most_events: there is no such setting"):
        read_study(tmp_path / "run/study.toml")


def test_it_changes_no_other_study():
    before = cohorts.simulation().study
    fedpate.register_outcome(CountTask)
    assert cohorts.simulation().study.fingerprint == before.fingerprint


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"most_events": 0}, "most_events: input should be greater"),
        ({"observed_for": "years"}, "--observed-for needs --most-events"),
        ({"most_events": 9, "positive": "1"}, "the label is a count. Leave out --positive"),
        ({"most_events": 9, "bounds": "0,9"}, "Leave out --most-events"),
        (OPTIONS | {"observed_for": "visits"}, "--observed-for cannot be the label"),
    ],
)
def test_its_options_are_checked_like_any_others(registered, options, message):
    with pytest.raises(fedpate.InputError, match=message):
        Settings().with_options(**options)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": "survival"}, "name of a built-in"),
        ({"switch": "bounds"}, "an option of its own"),
        ({"Options": create_model("A", __base__=CountOptions, rounds=(int, 1))}, "is taken"),
        ({"Options": create_model("B", __base__=CountOptions, size=(int, ...))}, "no default"),
    ],
)
def test_an_outcome_that_would_be_ambiguous_is_refused(changes, message):
    with pytest.raises(fedpate.InputError, match=message):
        fedpate.register_outcome(
            type("Own", (CountTask,), {"Kind": type("Own", (Count,), changes)})
        )
    assert not tasks.registered_outcomes()
