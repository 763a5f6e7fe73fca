"""Between which values effects.csv gives each effect, and what it says where it can give none."""

import numpy as np
import pandas as pd
import pytest

from protocols.errors import InputError
from protocols.records.encode.table import Category
from student.effects.moves import declared_moves
from tests import cohorts
from tests.cohorts import Federation, simulation

POOL = 500


def table(rows=10_000, **columns):
    """Each of `columns` gives some values, their shares, and the odds ratio of each."""
    rng = np.random.default_rng(0)
    found = pd.DataFrame({"age": rng.integers(20, 90, rows), "weight": rng.normal(80, 15, rows)})
    logit = 0.03 * (found.age - 55) + 0.03 * (found.weight - 80) - 1.2
    for name, (values, shares, ratios) in columns.items():
        drawn = rng.choice(len(values), rows, p=shares)
        found[name], logit = np.array(values, object)[drawn], logit + np.log(ratios)[drawn]
    return found.infer_objects().assign(died=1 * (rng.logistic(size=rows) < logit))


def run(patients, in_pool="age > 0", **options):
    pool = patients[:POOL].query(in_pool).drop(columns="died")
    options = {"patient": None, "rounds": 6, "epsilon": 8} | options
    return Federation(simulation({"A": patients[POOL:]}, unlabeled=pool, **options)).run()


def holds(row, ratio):
    return row.lower < ratio < row.upper


@pytest.mark.parametrize("options", [{}, {"queries": "synthetic"}, {"delta": 0}], ids=str)
def test_contrasts_lie_within_the_cohorts_rules(options):
    patients = table(20_000, ward=(["a", "b", "c"], [0.6, 0.25, 0.15], [1, 1, 1]))
    found = run(patients, require=["age >= 75", "ward != 'a'"], **options)
    effects = found.effects.set_index("column")
    assert list(map(float, effects.loc["age"][:2])) == pytest.approx([78, 86], abs=1.5)
    assert list(effects.loc["ward"][:2]) == ["b", "c"]


@pytest.mark.parametrize(
    "values", [[0, 1], ["no", "yes"], ["N", "Y"], [False, True], ["Negative", "Positive"]], ids=str
)
def test_a_yes_or_no_column_goes_from_no_to_yes_though_yes_is_commoner(values):
    row = (
        run(table(4000, drug=(values, [0.2, 0.8], [1, 2]))).effects.set_index("column").loc["drug"]
    )
    assert [row["from"], row["to"]] == list(map(str, values)) and row.estimate > 1.4


@pytest.mark.parametrize(("values", "seen"), [(["no", "yes"], 0), (["no", "yes"], 1), ([0, 1], 0)])
def test_it_does_so_though_the_pool_has_only_one_of_them(values, seen):
    effects = run(table(drug=(values, [0.6, 0.4], [1, 3])), f"drug == {values[seen]!r}").effects
    (row,) = effects.query("column == 'drug'").itertuples(index=False)
    assert list(row[1:3]) == list(map(str, values)) and holds(row, 3)


def test_declared_contrasts_replace_a_columns_own():
    patients = table(grade=(["mild", "bad, stable", "worse"], [0.5, 0.3, 0.2], [1, 2, 3]))
    asked = ["Age=60,70", "age=80,120", "grade=worse,bad, stable"]
    effects = run(patients, contrasts=asked).effects.query("column != 'weight'")
    ends = effects[["from", "to"]].to_numpy().tolist()
    assert ends == [["60", "70"], ["80", "120"], ["worse", "bad, stable"]]
    assert holds(effects.iloc[0], np.exp(0.3)) and holds(effects.iloc[2], 2 / 3)
    assert ["beyond" in each for each in effects.note] == [False, True, False]


@pytest.mark.parametrize(
    ("contrast", "why"),
    [
        *((each, "COL=FROM,TO") for each in ("age", "age=60", "")),
        *((each, "no such column") for each in ("height=1,2", "died=0,1")),
        *(
            (each, "two numbers")
            for each in ("age=old,70", "age=60,inf", "age=50,60,70", "age=,60")
        ),
        *((each, "are the same") for each in ("age=60,60.0", "sex=F,f")),
        ("sex=F,X", "two of 'F', 'M'"),
        ("age=30,60", "--require"),
    ],
)
def test_a_bad_contrast_is_refused_as_the_study_is_drafted(contrast, why):
    with pytest.raises(InputError, match=why):
        simulation(contrasts=[contrast], require=["age >= 40"], unlabeled=cohorts.pool(60))


def test_a_contrast_may_name_the_missing_value():
    column = Category(name="a=b", categories=("", "x"), buckets=4)
    assert declared_moves(["a=b=x,missing"], [column])[0][0].values == (1, 0)


@pytest.mark.parametrize("listed", [2, 12])
def test_a_category_that_the_pool_lacks_gets_its_own_row(listed):
    values = [*"abcdefghijkl"[:listed], "severe"]
    shares = [0.2, *[0.7 / (listed - 1)] * (listed - 1), 0.1]
    patients = table(grade=(values, shares, [1] * listed + [4]))
    found = run(patients, "grade != 'severe'")
    rows = found.effects.query("column == 'grade'")
    row = rows.iloc[-1]
    assert len(rows) == listed and row["to"].startswith("unlisted") and holds(row, 4)
    assert "a category that the pool lacks" in row.note and row.note in found.html()
    share = found.cohort.set_index("value").loc[row["to"]]
    assert share.estimate == pytest.approx(0.1, abs=0.02)


def test_two_such_categories_are_told_apart():
    grades = ["a", "b", "severe", "benign"], [0.4, 0.3, 0.15, 0.15], [1, 1, 4, 0.25]
    rows = run(table(grade=grades), "grade in ('a', 'b')").effects.query("note != ''")
    low, high = rows.sort_values("estimate").itertuples()
    assert holds(low, 0.25) and holds(high, 4)


def test_a_missing_value_that_the_pool_lacks_is_not_left_out_in_silence():
    patients = table(grade=(["a", "b", None], [0.5, 0.3, 0.2], [1, 1, 2]))
    row = run(patients, "grade in ('a', 'b')").effects.query("column == 'grade'").iloc[-1]
    assert row["to"] == "any other" and "no value" in row.note


def test_one_fact_in_two_columns_gives_a_note_and_no_halved_effects():
    patients = table(smoker=([0, 1], [0.6, 0.4], [1, 3]), eyes=([1, 2, 3, 4], [0.25] * 4, [1] * 4))
    speech = np.random.default_rng(1).normal(size=len(patients)).round(1)
    patients = patients.assign(
        pounds=(patients.weight * 2.2).round(),
        habit=np.where(patients.smoker, "current", "never"),
        speech=speech,
        total=patients.eyes + speech,
    )
    effects = run(patients, number="eyes").effects.set_index("column")
    assert effects.estimate.notna().to_dict() == {name: name == "age" for name in effects.index}
    assert "'pounds'" in effects.note["weight"] and "'smoker'" in effects.note["habit"]
    assert "'eyes' and 'speech'" in effects.note["total"]
