import numpy as np
import pandas as pd
import pytest

from protocols.errors import InputError
from protocols.observer import Observer
from protocols.records.events.settings import EventSettings
from protocols.records.loading import Table, load_records, view_tables
from protocols.records.read.times import Clock
from protocols.records.records import Records
from protocols.records.select import members as select
from protocols.records.select.cohort import CohortRules
from protocols.records.select.formulas import Formula
from protocols.study.settings import Settings
from simulations.synthetic_icu import synthetic_icu

NAN = np.nan
TABLE = pd.DataFrame(
    {
        "Age Years": ["15", ">89", ""],
        "unit": ["MICU", " ccu", "NICU"],
        "vented": ["yes", "no", "TRUE"],
        "intime": ["2150-01-01 00:00"] * 3,
        "deathtime": ["", "2150-01-02 05:00", "2150-01-02 06:00"],
    }
)
PAPER = CohortRules(first_stay="admitted", require=("hours_in_icu >= 36", "age > 15"))


def members(cohort, table, patient="patient", **events):
    records = Records.load(table)
    kept, note = select.members(
        records, cohort, EventSettings(**events), patient=patient, observer=Observer()
    )
    return np.flatnonzero(kept), [note]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("`age years` > 15", [0, 1, NAN]),
        ("10 < `age years` * 2 - 1 <= 29", [1, 0, NAN]),
        ("`age years` == 15", [1, 0, NAN]),
        ("unit not in ['nicu', 'CCU']", [1, 0, 0]),
        ("not vented", [0, 1, 0]),
        ("vented or `age years` > 99", [1, 0, 1]),
        ("hours(deathtime - intime)", [NAN, 29, 30]),
        ("abs(sqrt(`Age Years` + 1) - 10) ** 2 == 36", [1, 0, NAN]),
        ("exp(log(`Age Years` - 15)) > 73.9", [NAN, 1, NAN]),
        ("`Age Years` ** 0 + (0 - vented) ** 0.5", [NAN, 1, NAN]),
        ("present(deathtime) and days(deathtime - intime) < 1.25", [0, 1, 0]),
    ],
)
def test_formulas(text, expected):
    np.testing.assert_array_equal(Formula(text).values(TABLE), expected)


def test_a_formula_can_name_classes():
    bands = Formula("'child' if `age years` < 16 else 'adult'").values(TABLE)
    assert bands.tolist() == ["child", "adult", None]


@pytest.mark.parametrize("text", ["age = 3", "open('x')", "age.real", "2 % age", "", "a[0]"])
def test_anything_else_is_refused_when_the_study_is_read(text):
    with pytest.raises(ValueError, match="is not a formula"):
        CohortRules(require=(text,))


@pytest.mark.parametrize(
    "text", ["unit > 3", "hours(unit - intime)", "hours(intime - `age years`)"]
)
def test_what_cannot_be_read_is_blank_with_a_notice(text):
    observer = Observer()
    assert Formula(text).values(TABLE, observer=observer).isna().all()
    assert observer.notices


@pytest.mark.parametrize(
    ("start", "end", "message", "option"),
    [
        ("03/04/2020", "03/25/2020", "--dates", {"dates": "month-first"}),
        (43894, 43915, "--time-unit", {"time_unit": "days"}),
        (20200229, 20200321, "%Y%m%d", {"dates": "%Y%m%d"}),
    ],
)
@pytest.mark.parametrize("rule", [{"derive": "stay=days(b - a)"}, {"require": "days(b - a) == 21"}])
def test_dates_in_doubt_stop_a_formula_until_an_option_settles_them(
    start, end, message, option, rule
):
    table, settings = pd.DataFrame({"a": [start], "b": [end]}), Settings().with_options(**rule)
    with pytest.raises(InputError, match=message):
        load_records(table, settings.reading, role="hospital")
    (view,) = view_tables([Table(table, "hospital")], settings.reading)
    assert not any(fault.rows.any() for fault in view.faults)  # So no hospital refuses.
    read = load_records(table, settings.with_options(**option).reading, role="hospital").table
    assert len(read) == 1 and ("require" in rule or read.stay[0] == 21)


def test_the_papers_cohort_is_first_stays_that_then_pass_the_rules():
    stays = synthetic_icu(patients=400, hours=1, unfiltered=True).stays
    stays = stays.sample(frac=1, random_state=0).reset_index(drop=True)
    first = stays.admitted == stays.groupby("patient").admitted.transform("min")
    rows, (note,) = members(PAPER, stays)
    assert (
        rows.tolist() == stays.index[first & stays.eval("hours_in_icu >= 36 and age > 15")].tolist()
    )
    assert f"{(~first).sum()} that are not the patient's first" in note
    for patient in stays.patient[stays.patient.duplicated()][:10]:
        own = stays.index[stays.patient == patient]
        assert own[members(PAPER, stays.loc[own])[0]].tolist() == np.intersect1d(rows, own).tolist()


def test_outcomes_before_the_windows_end_plus_the_gap_are_left_out_and_counted():
    rows, (note,) = members(CohortRules(outcome_time="deathtime", gap=6), TABLE, start="intime")
    assert rows.tolist() == [0, 2]
    assert "1 whose outcome comes before hour 30" in note


def test_a_pool_gets_the_derived_columns_whose_sources_it_has():
    cohort = CohortRules(derive={"days": "los / 24", "long": "days > 3", "old": "age > 80"})
    assert cohort.sources("long") == ["days", "los"]
    pool = Records.load(pd.DataFrame({"age": [90]}))
    assert select.with_derived(pool, cohort, Clock(), Observer(), partial=True).table.to_dict(
        "list"
    ) == {
        "age": [90],
        "old": [1],
    }
    with pytest.raises(InputError, match="no column 'los'"):
        select.with_derived(pool, cohort, Clock(), Observer())
