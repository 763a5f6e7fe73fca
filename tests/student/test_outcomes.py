"""A time to an event and a number, from the options to the measures."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import mean_absolute_error, r2_score
from sksurv.metrics import brier_score, concordance_index_censored, cumulative_dynamic_auc
from sksurv.nonparametric import kaplan_meier_estimator
from sksurv.util import Surv

import fedpate
from protocols.errors import InputError
from student.quality import metrics
from tests import cohorts

TIMED = {"label": "died", "duration": "days", "horizons": [30, 7.5]}
STAYS = {"label": "stay", "bounds": (0, 200)}
NEW = cohorts.patients(6000, seed=7, first_id=500_000)


def run(table, **options):
    options = {"patient": "patient", "seed": 0, "rounds": 5, "validation": 0.3} | options
    halves = {"A": table[::2], "B": table[1::2]}
    return fedpate.simulate(halves, pool=cohorts.pool(1000), **options)


@pytest.fixture(scope="module")
def timed():
    return run(cohorts.timed(cohorts.patients(12_000)), **TIMED)


@pytest.fixture(scope="module")
def stays():
    return run(cohorts.stays(cohorts.patients(12_000)), **STAYS)


def test_survival_measures_agree_with_scikit_survival(timed):
    table = cohorts.timed(NEW[:1500], seed=1)
    found = fedpate.evaluate(timed.student, table).iloc[0]
    risk, event = timed.student.predictions(table)["risk_7.5"], table.died == 1
    # scikit-survival weighs an event by the censoring at its own time too, so break those ties.
    truth = Surv.from_arrays(event, table.days + 0.01 * ~event)
    assert found.c_index == pytest.approx(concordance_index_censored(event, table.days, risk)[0])
    assert found.auroc == pytest.approx(cumulative_dynamic_auc(truth, truth, risk, 7.5)[1])
    assert found.brier_score == pytest.approx(brier_score(truth, truth, 1 - risk, 7.5)[1][0])
    times, alive = kaplan_meier_estimator(event, table.days)
    assert found.observed == pytest.approx(1 - alive[times <= 7.5][-1])


def test_the_interval_of_harrells_c_matches_its_spread():
    rng, values, errors = np.random.default_rng(0), [], []
    for _ in range(300):
        score = rng.integers(0, 5, 200)
        time, event = rng.exponential(9 / (1 + score)).round(), rng.random(200) < 0.6
        value, terms = metrics.concordance(time, event, score)
        values.append(value), errors.append(np.linalg.norm(terms))
    assert np.mean(errors) == pytest.approx(np.std(values), rel=0.15)


def test_risks_are_calibrated_at_each_horizon_and_lie_on_the_survival_curve(timed):
    table = cohorts.timed(NEW, seed=1)
    found = fedpate.evaluate(timed.student, table)
    assert (found.calibration_error < 0.03).all() and found.c_index[0] > 0.72
    risks = timed.student.predictions(table)
    curve = timed.student.predict_survival(table, [0, 7.5, 20, 30, 90])
    assert list(risks) == ["risk_7.5", "risk_30"]
    assert np.allclose(1 - curve[:, [1, 3]], risks) and (np.diff(curve) < 0).all()
    assert "days" not in [each.name for each in timed.study.encoding.columns]


def test_a_skewed_number_gets_its_mean_and_a_range_that_holds_nine_in_ten(stays):
    table = cohorts.stays(NEW, seed=1)
    found, told = fedpate.evaluate(stays.student, table).iloc[0], stays.student.predictions(table)
    assert list(told) == ["prediction", "lower", "upper"]
    assert found.r2 == pytest.approx(r2_score(table.stay, told.prediction))
    assert found.mae == pytest.approx(mean_absolute_error(table.stay, told.prediction))
    assert found.r2 > 0.37  # The true means score 0.391.
    assert told.prediction.mean() == pytest.approx(table.stay.mean(), rel=0.04)
    inside = table.stay.between(told.lower, told.upper)
    assert inside.mean() == pytest.approx(0.9, abs=0.02)
    assert np.allclose(inside.groupby(pd.qcut(told.prediction, 3)).mean(), 0.9, atol=0.04)


@pytest.mark.parametrize("kind", ["timed", "stays"])
def test_private_validation_agrees_with_new_patients(kind, request):
    done = request.getfixturevalue(kind)
    exact = fedpate.evaluate(done.student, getattr(cohorts, kind)(NEW, seed=1)).iloc[-1]
    private = done.validation[-1].flat()
    for name in {"timed": ["c_index", "auroc", "brier_score"], "stays": ["r2", "mae"]}[kind]:
        assert private[name] == pytest.approx(exact[name], rel=0.06, abs=0.04)
        assert private[f"{name}_low"] < exact[f"{name}_high"]
        assert private[f"{name}_high"] > exact[f"{name}_low"]


def test_recalibration_follows_a_hospital_with_other_outcomes(timed, stays):
    for student, table, column in (
        (timed.student, cohorts.timed(NEW), "days"),
        (stays.student, cohorts.stays(NEW), "stay"),
    ):
        table[column] *= 2
        before, after = (
            fedpate.evaluate(each, table).calibration_error.max()
            for each in (student, fedpate.recalibrate(student, table))
        )
        assert after < before / 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": "stay"}, "--bounds LOW,HIGH"),
        ({"label": "stay", "bounds": "9,1"}, "lower limit, and then a higher"),
        ({"label": "stay", "bounds": "9"}, "two numbers"),
        (STAYS | {"positive": "1"}, "With --bounds the label is a number"),
        (STAYS | {"votes": "rank"}, "Use graded votes"),
        ({"label": "sex", "duration": "stay"}, "needs a --horizon"),
        (TIMED | {"findings": "|"}, "Leave out --findings"),
        (TIMED | {"bounds": "0,9"}, "Leave out --bounds"),
        (TIMED | {"duration": "DIED"}, "--duration cannot be the label"),
        ({"label": "sex", "horizons": 3}, "needs --duration"),
        (TIMED | {"label": "ward", "duration": "stay"}, "Name the event with --positive"),
        (TIMED | {"label": "sex", "positive": "F", "duration": "age"}, "holds the"),
    ],
)
def test_options_that_cannot_work_say_what_to_pass(options, message):
    with pytest.raises(InputError, match=message):
        run(cohorts.stays(NEW[:2000]), **options)


def test_the_commands_take_bad_cells_and_name_them(cli, tmp_path):
    table = cohorts.timed(cohorts.patients(1500)).drop(columns="patient")
    table.loc[:29, "days"] = -1
    table["died"] = table.died.map({0: "alive", 1: "dead"})
    table.to_csv(tmp_path / "timed.csv", index=False)
    options = "--label died --duration days --horizon 30 --rounds 2 --seed 0 --out run"
    told = " ".join(cli("simulate", "timed.csv", *options.split())[2].split())
    assert "'days' is blank, negative or not a number in 30 rows" in told
    for _ in range(2):  # Earlier predictions may be replaced.
        assert cli("predict", "run/student", "timed.csv", "--out", "risks.csv")[0] == 0
    assert list(pd.read_csv(tmp_path / "risks.csv")) == ["risk_30"]
    assert "days" not in pd.read_csv(tmp_path / "run/labelled_pool.csv")
    assert "C index" in cli("evaluate", "run/student", "timed.csv")[1]


@pytest.mark.parametrize(("kind", "metric"), [("timed", "c_index"), ("stays", "r2")])
def test_compare_scores_each_arm_by_the_outcomes_own_measures(kind, metric, tmp_path):
    table, options = getattr(cohorts, kind)(NEW[:3000]), TIMED if kind == "timed" else STAYS
    options = options | {"epsilon": 3, "seeds": 1, "jobs": 1, "rounds": 4, "skip": "size"}
    results = fedpate.compare(table, patient="patient", groups="sex", out=tmp_path, **options)
    scores = results.overall("utility", metric)["mean"]
    assert " ".join(scores.index) == "pooled fedavg alone fedpate dp-fedavg central-dp-sgd"
    assert scores.pooled > results.setup.task.chance + 0.2 and scores.alone < scores.pooled
    assert scores.fedpate == pytest.approx(scores.pooled, abs=0.06)
    assert scores["central-dp-sgd"] == pytest.approx(scores.pooled, abs=0.03)
    spent = results.overall("privacy", "epsilon_spent")["mean"]
    assert spent[["fedpate", "central-dp-sgd"]].between(2.97, 3).all()
    assert "sex: F" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("words", "measure"),
    [("--horizon 5 --c-index 0.8", "Harrell's C"), ("--bounds 0,9 --r2 0.3", "R²")],
)
def test_plan_forecasts_in_the_outcomes_own_measure(cli, words, measure):
    small, large = (
        json.loads(cli("plan", "--sizes", sizes, "--features", 20, "--json", *words.split())[1])
        for sizes in ("100,100,100", "9000,9000,9000")
    )
    assert small["measure"] == measure and small["kept"] < 0.9 < 0.99 < large["kept"] < 1


def test_a_small_study_of_a_number_still_has_a_range_that_holds_most_outcomes():
    table = cohorts.stays(NEW, seed=1)
    student = run(cohorts.stays(cohorts.patients(700)), **STAYS, epsilon=1, validation=0).student
    assert 0.8 < fedpate.evaluate(student, table).range_coverage[0] < 0.99
