"""`--validate` gives what the same patients would give without noise, and a recalibrated model."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import fedpate
from benchmarks.validation import COMPETING, TIMED, Case, measured
from student.quality.risk_table import RecordRisks
from tests.cohorts import Federation, competing, patients, simulation, stays

COLUMNS = ["group", "metric", "estimate", "lower", "upper"]
TABLE = Case("", 0, 0.1, 1).table(8000, seed=3)


def validated(table, named, **options):
    options = {"epsilon": 2, "seed": 0, "hospitals": 3} | options
    return fedpate.simulate(table, validate=named, **options)


def everyone(run):
    table = run.validation_table
    return table[table["group"] == "Everyone"].set_index("metric")["estimate"]


@pytest.mark.parametrize(
    "options", [{}, TIMED, COMPETING, TIMED | {"entry": "since"}], ids=lambda own: "-".join(own)
)
def test_the_headline_measures_are_those_of_the_same_patients(options):
    found = measured(Case("", 8000, 0.2, 3, {"validate": "risk"} | options), runs=2)
    assert found.query("figure in ['AUROC', 'C']")["error"].abs().max() < 0.006
    assert found["same"].all()


def test_a_column_of_risks_is_scored_on_all_patients_and_recalibrated(tmp_path):
    options = {"label": "died", "groups": "sex", "by_hospital": True, "thresholds": 0.1}
    table = TABLE.assign(risk=TABLE["risk"] / 2)
    run = validated(table, "risk", out=tmp_path / "run", **options)
    saved, found = pd.read_csv(tmp_path / "run/validation.csv"), everyone(run)
    assert list(saved) == COLUMNS
    assert saved.iloc[0, :2].tolist() == ["Everyone", "auroc"]
    assert {"sex: F", "hospital: hospital 3"} <= set(saved["group"])
    assert "sex: any other" not in set(saved["group"])
    assert found["rows"] == pytest.approx(len(table), rel=0.02)
    assert found["auroc"] == pytest.approx(roc_auc_score(table.died, table.risk), abs=0.012)
    flagged = table.risk[table.died == 1] >= 0.1
    assert found["sensitivity_at_0.1"] == pytest.approx(flagged.mean(), abs=0.03)
    exact = RecordRisks.of(table.risk.values, table.died.values == 1, np.arange(len(table)))
    assert found["calibration_intercept"] == pytest.approx(exact.intercept().value, abs=0.05)
    assert found["calibration_slope"] == pytest.approx(exact.slope().value, abs=0.1)
    sensitivities = [run.validation[0].risks.decision(t).sensitivity.value for t in table.risk[:40]]
    assert (np.diff(np.array(sensitivities)[np.argsort(table.risk[:40])]) <= 0).all()
    assert (
        fedpate.evaluate(fedpate.load_student(tmp_path / "run"), table).calibration_error[0] < 0.015
    )
    assert not any(step.held_out or step.is_round for step in run.study.plan)
    assert not run.notices
    assert "teacher" not in run.html()


def test_points_keep_their_ties_and_get_a_risk_and_a_sensitivity_each():
    run = validated(TABLE, "points", label="died")
    found, high = everyone(run), TABLE.points >= 7
    assert found["auroc"] == pytest.approx(roc_auc_score(TABLE.died, TABLE.points), abs=0.008)
    assert found["sensitivity_at_score_7"] == pytest.approx(high[TABLE.died == 1].mean(), abs=0.025)
    assert found["risk_at_score_7"] == pytest.approx(TABLE.died[TABLE.points == 7].mean(), abs=0.03)
    assert "calibration_slope" not in found


def test_a_formula_that_falls_with_risk_or_has_gaps_is_pointed_out():
    table = TABLE.assign(age=TABLE.age.mask(TABLE.index % 4 == 0))
    with pytest.warns(UserWarning, match="no score|lower outcome") as caught:
        run = validated(table, "-age / 7", label="died")
    assert len(caught) == 2
    kept = table.dropna()
    assert everyone(run)["auroc"] == pytest.approx(roc_auc_score(kept.died, -kept.age), abs=0.015)
    assert roc_auc_score(kept.died, run.student.predict_proba(kept)[:, 1]) > 0.65


def test_a_group_for_each_age_is_pointed_out():
    with pytest.warns(UserWarning, match="group of its own"):
        run = validated(TABLE, "risk", label="died", groups="age")
    assert "age: any other" in set(run.validation_table["group"])


def test_every_row_of_a_frequent_attender_counts():
    table = patients(4000, visits=6)
    found = everyone(
        validated(
            table, "lactate if present(lactate) else 0", label="died", patient="patient", epsilon=8
        )
    )
    assert found["rows"] == pytest.approx(len(table), rel=0.03)
    assert found["observed"] == pytest.approx(table.died.mean(), abs=0.005)


@pytest.mark.parametrize(
    ("make", "options", "keys"),
    [
        (
            competing,
            {"duration": "days", "horizons": 30, "positive": 1, "censored": 0},
            ["c_index"],
        ),
        (stays, {"label": "stay", "bounds": (0, 200)}, ["r2", "range_coverage"]),
    ],
)
def test_an_earlier_student_brings_its_outcome_and_is_recalibrated(make, options, keys, tmp_path):
    options = {
        "label": "died",
        "seed": 0,
        "rounds": 3,
        "hospitals": 3,
        "ignore": "patient",
    } | options
    student = fedpate.simulate(make(patients()), out=tmp_path / "first", **options).student
    table = make(patients(6000, seed=4)).assign(age=lambda own: own.age - 8)
    run = validated(table, tmp_path / "first", epsilon=5)
    exact, after = (fedpate.evaluate(each, table).iloc[0] for each in (student, run.student))
    assert everyone(run)[keys].tolist() == pytest.approx(exact[keys].tolist(), abs=0.025)
    assert everyone(run)["predicted"] == pytest.approx(exact["predicted"], rel=0.03)
    assert after["calibration_error"] < exact["calibration_error"] / 2


def test_several_classes_are_ranked_by_their_probabilities(tmp_path):
    def graded(table):
        return table.assign(died=np.where(table.died, 2, table.index % 3 * table.pressure > 200))

    options = {"label": "died", "patient": "patient", "seed": 0, "rounds": 2, "hospitals": 3}
    first = fedpate.simulate(graded(patients()), out=tmp_path / "first", **options)
    table = graded(patients(6000, seed=4))
    run = validated(table, tmp_path / "first", epsilon=20)
    exact = fedpate.evaluate(first.student, table)["auroc"]
    assert [each.auroc.value for each in run.validation] == pytest.approx(exact.tolist(), abs=0.004)
    assert everyone(run)["auroc"] == pytest.approx(exact.mean(), abs=0.004)


def test_sums_of_other_hospitals_are_not_joined_to_the_surveys():
    tables = {name: patients(1500, seed=at, first_id=2000 * at) for at, name in enumerate("ABCD")}
    federation = Federation(simulation(tables, validate="age", rounds=None, epsilon=8))
    answer = federation.hospitals["A"].answer

    def leaving_after_the_surveys(request):
        leaving_after_the_surveys.asked += 1
        federation.away = {"D"} if leaving_after_the_surveys.asked >= 3 else set()
        return answer(request)

    leaving_after_the_surveys.asked, federation.hospitals["A"].answer = 0, leaving_after_the_surveys
    run, stayed = federation.run(), pd.concat(tables[name] for name in "ABC")
    assert everyone(run)["rows"] == pytest.approx(len(stayed), rel=0.02)
    assert everyone(run)["auroc"] == pytest.approx(roc_auc_score(stayed.died, stayed.age), abs=0.01)
    assert "without D" in run.population


def test_too_few_patients_are_not_judged():
    with pytest.warns(UserWarning, match="too few"):
        run = validated(TABLE[:60], "risk", label="died", epsilon=0.5)
    assert np.isnan(everyone(run)["auroc"])


@pytest.mark.parametrize(
    ("named", "options", "message"),
    [
        ("died * 2", {}, "part of the outcome"),
        ("./nowhere", {}, "holds no student"),
        ("riks", {}, "no column 'riks'"),
        ("sex", {"category": "sex"}, "points in a formula"),
        ("age +", {}, "is not a formula"),
        ("risk", {"duration": "age", "horizons": [60, 70]}, "only that --horizon"),
        ("risk", {"label": "points"}, "--positive"),
    ],
)
def test_what_cannot_be_validated_is_refused(named, options, message):
    with pytest.raises(fedpate.InputError, match=message):
        validated(TABLE[:500], named, **{"label": "died"} | options)


@pytest.mark.parametrize("risk", [0, 0.2, TABLE["risk"] / 1e7])
def test_scores_that_cannot_be_told_apart_are_no_better_than_chance(risk):
    run = validated(TABLE.assign(risk=risk), "risk", label="died")
    assert everyone(run)["auroc"] == pytest.approx(0.5, abs=0.05)
    assert "turn the score round" not in " ".join(run.notices)
