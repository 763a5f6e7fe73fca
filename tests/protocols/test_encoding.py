import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from protocols.observer import Observer
from protocols.outcomes.classes import Classes, ClassOptions
from protocols.records import cells
from protocols.records.check.drift import check_table
from protocols.records.check.mistakes import leaks, repeated_ids
from protocols.records.encode.column_types import ColumnSetting
from protocols.records.encode.fitting import fit_encoding
from tests import cohorts

ROWS = 2000
TABLE = cohorts.patients(ROWS)
RNG = np.random.default_rng(0)


def fitted(table, **stated):
    observer = Observer()
    encoding = fit_encoding(table, {n: stated.get(n, ColumnSetting()) for n in table}, observer)
    return encoding, " ".join(observer.notices)


ENCODING, _ = fitted(TABLE[["age", "lactate", "ward"]])
CELL = st.one_of(
    st.none(),
    st.floats().map(str),
    st.from_regex(r"[ <>+\-]?\d{0,4}[.,eE x]?\d{0,4} ?", fullmatch=True),
    st.sampled_from(["medical", "NONE", "?", "0x1F", "1_000", "inf", "١٢"]),
    st.text(max_size=4),
)


@settings(derandomize=True, database=None, deadline=None, max_examples=120)
@given(st.lists(st.tuples(CELL, CELL, CELL), min_size=1, max_size=4))
def test_a_rows_features_are_bounded_and_depend_on_that_row_alone(rows):
    table = pd.DataFrame(rows, columns=["age", "lactate", "ward"], dtype="str")
    together, (low, high) = ENCODING.encode(table), ENCODING.bounds.T
    assert ((low - 1e-6 <= together) & (together <= high + 1e-6)).all()
    for at in range(len(table)):
        np.testing.assert_array_equal(ENCODING.encode(table.iloc[[at]])[0], together[at])


def test_numbers_as_laboratories_write_them():
    spelt = [
        ">89",
        "<0.1",
        " 1e3 ",
        "1,5",
        "1,234.5",
        "1 234",
        "−2",
        "45%",
        "0,125",
        "1,234",
        "n/a",
    ]
    expected = [89, 0.1, 1000, 1.5, 1234.5, 1234, -2, 45, 0.125, np.nan, np.nan]
    np.testing.assert_array_equal(cells.numbers(pd.Series(spelt)), expected)


def test_censored_values_and_a_few_words_leave_a_column_numeric():
    age = TABLE.age.astype(str).mask(TABLE.age > 89, ">89").mask(TABLE.index < 9, "pending")
    encoding, _ = fitted(pd.DataFrame({"age": age}))
    assert encoding.columns[0].type == "number"
    assert "'pending' in 9" in check_table(encoding, pd.DataFrame({"age": age}), "a").doubts[0]


def test_none_is_a_real_category():
    assert "ward is None" in ENCODING.names


@pytest.mark.parametrize(
    "column",
    [
        np.arange(ROWS) * 7 + 100,
        RNG.permutation(4 * ROWS)[:ROWS],
        [f"MRN-{at}" for at in range(ROWS)],
        pd.date_range("2020-01-01", periods=50).repeat(ROWS // 50),
        *(
            pd.date_range("2020-01-01", periods=50).repeat(ROWS // 50).strftime(spelling)
            for spelling in (
                "%d/%m/%Y",
                "%d.%m.%y",
                "%d-%b-%Y",
                "%B %d, %Y",
                "%Y%m%d",
                "%Y-%m-%dT%H:%M",
            )
        ),
    ],
)
def test_an_id_or_a_date_does_not_slip_in(column):
    encoding, notices = fitted(pd.DataFrame({"age": TABLE.age, "other": column}))
    assert [each.name for each in encoding.columns] == ["age"]
    assert "'other' looks like" in notices


def test_codes_and_sentinels_are_pointed_out_and_can_be_set():
    table = pd.DataFrame(
        {
            "ward_type": RNG.integers(1, 9, ROWS),
            "height": np.where(TABLE.index % 9, RNG.normal(170, 9, ROWS), -1),
            "weight": np.where(TABLE.index % 9, RNG.normal(70, 9, ROWS), 999),
        }
    )
    notices = fitted(table)[1]
    assert all(fix in notices for fix in ("--category 'ward_type'", "height=-1", "weight=999"))
    encoding, notices = fitted(
        table,
        ward_type=ColumnSetting(type="category"),
        height=ColumnSetting(missing=("-1",)),
        weight=ColumnSetting(missing=("999.0",)),
    )
    assert {"ward_type is 3", "height is missing", "weight is missing"} <= set(encoding.names)
    assert not notices


@pytest.mark.parametrize(
    ("change", "doubt"),
    [
        ({"lactate": TABLE.lactate * 9.008}, "another unit"),
        ({"ward": TABLE.ward.replace("medical", "med")}, "such as 'med'"),
        ({"lactate": TABLE.lactate.where(TABLE.index % 10 == 0)}, "against 9"),
    ],
)
def test_a_table_unlike_the_pool_is_doubted(change, doubt):
    assert check_table(ENCODING, cohorts.patients(500, seed=4), "a").doubts == []
    (found,) = check_table(ENCODING, TABLE.assign(**change), "a").doubts
    assert doubt in found


@pytest.mark.parametrize(
    "leak",
    [
        np.where(TABLE.died, "morgue", RNG.choice(["home", "rehab"], ROWS)),
        np.where(TABLE.died & (RNG.random(ROWS) < 0.5), "hospice", "ward"),
        np.where(TABLE.died, np.nan, RNG.normal(size=ROWS)),
        np.where(TABLE.died, 0, RNG.integers(1, 99, ROWS)),
        4 * TABLE.died + RNG.normal(size=ROWS),
    ],
)
def test_a_column_that_gives_the_outcome_away_is_found_and_a_strong_predictor_is_not(leak):
    table = TABLE[["age", "ward"]].assign(leak=leak, score=2 * TABLE.died + RNG.normal(size=ROWS))
    (found,) = leaks(fitted(table)[0].columns, table, TABLE[["died"]].to_numpy(bool))
    assert "--ignore 'leak'" in found


def test_a_repeated_id_is_found_by_name_or_by_shape_and_measurements_are_not():
    people = RNG.integers(0, ROWS // 3, ROWS)
    ids = {
        "patient_nbr": people,
        "a": [f"K{each:05d}" for each in people],
        "b": RNG.integers(10**6, 10**9, ROWS)[people],
        "c": np.sort(people),
    }
    others = {
        "age": TABLE.age,
        "platelets": RNG.normal(250, 90, ROWS).round().clip(5),
        "cost": RNG.lognormal(8, 1, ROWS).round(),
        "charges": RNG.lognormal(10, 1, ROWS).round(-2),
        "hospital_id": RNG.integers(0, 12, ROWS),
        "diagnosis": [f"I{each}" for each in RNG.zipf(1.3, ROWS) % 900],
        "encounter_id": np.arange(ROWS),
        "patient_age": TABLE.age,
    }
    table = pd.DataFrame(ids | others)
    assert [name for name in table if repeated_ids(table, [name])] == list(ids)


def test_classes_are_declared_in_order_with_the_positive_one_last():
    def declare(values, positive=None, separator=None):
        return Classes.declare(
            "y", ClassOptions(classes=values, positive=positive, findings=separator)
        )

    assert declare(["Yes", "no", "yes", ""]).classes == ("no", "Yes")
    assert declare(["10", "2", "1"]).classes == ("1", "2", "10")
    assert declare(["dead", "survived"], "DEAD").classes == ("survived", "dead")
    assert declare(["Mass|Edema", "No Finding"], separator="|").classes == ("Edema", "Mass")
    lumped = declare(["NO", "<30", ">30"], "<30")
    labelled, truth = Classes.of(lumped).read_column(pd.Series(["<30", ">30", None, "new"]))
    assert (labelled.tolist(), truth[:, 0].tolist()) == ([1, 1, 0, 1], [1, 0, 0, 0])


def test_the_word_missing_and_a_blank_are_two_categories():
    table = pd.DataFrame({"smoker": ["never", "missing", ""] * 100})
    encoding, _ = fitted(table)
    assert encoding.names[:3] == ["smoker is missing", "smoker is 'missing'", "smoker is never"]
    assert (encoding.encode(table[:3]) > 0).argmax(axis=1).tolist() == [2, 1, 0]


@pytest.mark.parametrize(
    ("name", "kind"), [("CD4", "number"), ("base_cd8", "number"), ("dx_cd4", "category")]
)
def test_a_count_of_cells_is_no_code(name, kind):
    encoding, _ = fitted(pd.DataFrame({name: np.arange(ROWS) % 30 * 10}))
    assert encoding.columns[0].type == kind


@pytest.mark.filterwarnings("error")
def test_a_gap_from_r_is_a_gap_like_any_other():
    gaps = np.full(3, 0x7FF00000000007A2, np.uint64).view(float)
    from_r, plain = (ENCODING.encode(TABLE[:3].assign(lactate=each)) for each in (gaps, np.nan))
    assert np.array_equal(from_r, plain)
