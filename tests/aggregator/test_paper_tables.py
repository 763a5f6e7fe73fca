"""effects.csv and cohort.csv, against effects and patients that are known."""

import numpy as np
import pandas as pd
import pytest
from sksurv.nonparametric import kaplan_meier_estimator

from benchmarks.effects import judged, study_effects
from tests import cohorts
from tests.cohorts import Federation, simulation


@pytest.mark.parametrize(
    ("outcome", "pool"), [("binary", "good"), ("survival", "shifted"), ("number", "tiny")]
)
def test_intervals_cover_known_effects_and_are_narrow(outcome, pool):
    found = judged(study_effects(outcome, pool, epsilon=2, seed=0, patients=10_000), outcome)
    if outcome == "number":  # It is twice the score.
        found[["estimate", "lower", "upper", "truth"]] /= 2
    assert len(found) == 9 and found.covered.sum() >= 8
    assert np.exp((found.upper - found.lower).median()) < (1.5 if pool == "good" else 1.8)
    assert (found.estimate - found.truth).abs().mean() < 0.1


def test_differences_are_not_shrunk_where_columns_multiply_a_skewed_number():
    runs = (study_effects("skewed", "good", 8, seed, patients=10_000) for seed in range(3))
    found = pd.concat(judged(each, "skewed") for each in runs).dropna(subset="estimate")
    slope = found.estimate @ found.truth / (found.truth @ found.truth)
    assert slope == pytest.approx(1, abs=0.08) and found.covered.mean() > 0.9


def test_the_hospitals_products_correct_a_pool_that_understates_a_strong_correlation():
    effects = study_effects("number", "shifted", epsilon=3, seed=0, patients=10_000, awkward=True)
    found = judged(effects, "number", awkward=True).set_index("column")
    assert found.covered.sum() >= 9
    pair = found.loc[["age", "pressure"]]  # Uncorrected, each falls short by about 0.8.
    assert pair.covered.sum() == 2 and (pair.estimate - pair.truth).abs().max() < 0.35


def test_numbers_move_between_the_cohorts_quartiles_and_categories_from_the_commonest(tmp_path):
    pool = cohorts.pool().assign(unit="adult")
    kept = "age > 68 and (ward == 'medical' or index % 2 == 0)"
    tables = {"A": cohorts.patients(12_000).assign(unit="adult").query(kept)}
    Federation(simulation(tables, unlabeled=pool, rounds=4)).run().save(tmp_path / "run")
    effects = pd.read_csv(tmp_path / "run/effects.csv", keep_default_na=False).set_index("column")
    assert list(effects) == ["from", "to", "estimate", "lower", "upper", "note"]
    quartiles = tables["A"].age.quantile([0.25, 0.75]).tolist()
    assert list(map(float, effects.loc["age"][:2])) == pytest.approx(quartiles, abs=2)
    assert set(effects["from"]["ward"]) == {"medical"} and len(effects.loc["ward"]) == 3
    assert effects.estimate["unit"] == "" and "too few different values" in effects.note["unit"]


@pytest.mark.parametrize(
    ("options", "why"),
    [
        (
            {"epsilon": 0.02, "rounds": 3, "tables": {"A": cohorts.patients(200)}},
            "too few patients",
        ),
        ({"votes": "rank", "warm_rounds": 0}, "graded votes"),
    ],
)
def test_an_effect_that_cannot_be_estimated_has_a_note_and_no_figure(options, why):
    effects = Federation(simulation(**options)).run().effects
    assert effects.estimate.isna().all() and effects.note.str.contains(why).all()


def test_the_cohort_table_describes_the_hospitals_patients_and_not_the_pool():
    table = cohorts.timed(cohorts.patients(12_000))
    pool = cohorts.pool(1500).query("age < 72 and (ward == 'medical' or index % 3 == 0)")
    options = {"duration": "days", "horizons": 30, "epsilon": 8}
    found = Federation(simulation({"A": table}, unlabeled=pool, **options)).run().cohort
    times, alive = kaplan_meier_estimator(table.died == 1, table.days)
    truths = {
        ("", "patients", ""): 12_000,
        ("age", "median", ""): table.age.median(),
        ("age", "upper quartile", ""): table.age.quantile(0.75),
        ("lactate", "lower quartile", ""): table.lactate.quantile(0.25),
        ("lactate", "missing", ""): table.lactate.isna().mean(),
        ("ward", "share", "medical"): (table.ward == "medical").mean(),
        ("died", "share", "event by 90"): (table.died * (table.days <= 90)).mean(),
        ("died", "survival", "3"): alive[times <= 3][-1],
        ("died", "survival", "30"): alive[times <= 30][-1],
    }
    rows = found.set_index(["column", "statistic", "value"]).loc[list(truths)]
    truth = np.array(list(truths.values()))
    assert ((rows.lower <= truth) & (truth <= rows.upper)).sum() >= len(truths) - 1
    assert np.allclose(rows.estimate, truth, rtol=0.03, atol=0.01)
    assert (rows.upper - rows.lower < 0.15 * truth + 0.01).all()


def test_a_patient_with_many_rows_counts_once_in_the_cohort_table():
    table = cohorts.patients(3000)
    table = pd.concat([table, *[table[table.sex == "F"]] * 3])
    found = Federation(simulation({"A": table}, epsilon=30)).run().cohort.set_index("value")
    assert found.estimate.iloc[0] == pytest.approx(3000, rel=0.01)
    assert found.estimate["F"] == pytest.approx(0.5, abs=0.03)
