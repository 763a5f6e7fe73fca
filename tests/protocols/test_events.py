import numpy as np
import pandas as pd
import pytest

from protocols.errors import InputError
from protocols.records.events import tables
from protocols.records.events.encoding import EventEncoding, Variable
from protocols.records.events.fitting import check_events, fit_events, fit_variable
from protocols.records.events.reading import read_events
from protocols.records.events.settings import EventSettings
from protocols.records.faults import raise_faults
from protocols.records.hourly import Hourly
from protocols.records.read.file_format import FileFormat
from protocols.records.settings import Sources
from simulations.synthetic_icu import synthetic_icu

ONE = pd.DataFrame({"stay": ["a"]})


@pytest.fixture(scope="module")
def cohort():
    return synthetic_icu(patients=60, hours=30, unfiltered=True)


def long(*rows):
    return pd.DataFrame(rows, columns=["stay", "time", "variable", "value"])


def load(events, stays=ONE, record="stay", patient=None, **settings):
    sources = events if isinstance(events, list) else [events]
    own = [t for each in sources for t in tables.event_tables(each, FileFormat(), id_column=record)]
    spelt = EventSettings(**settings)
    hourly, notes, faults = read_events(own, stays, spelt, record=record, patient=patient)
    raise_faults(faults)
    return hourly, notes


def entries(hourly, lookback=24):
    names = np.array(hourly.variables)[hourly.variable].tolist()
    keys = zip(hourly.record.tolist(), names, (hourly.hour - lookback).tolist(), strict=True)
    return dict(zip(keys, hourly.means.tolist(), strict=True))


def views(encoding, hourly):
    return encoding.summary(hourly).to_numpy(), encoding.sequences(
        hourly, np.ones((len(hourly), 1))
    ).held()


def assert_same(one, other):
    for left, right in zip(one, other, strict=True):
        np.testing.assert_array_equal(left, right)


def test_a_sequence_holds_filled_values_flags_and_times_since():
    events = long(("a", -2, "hr", 50), ("a", 1, "hr", 60), ("a", 1.9, "HR ", 80), ("a", 2, "k", 4))
    variables = [
        Variable(name="hr", low=0, high=200, centre=60, spread=10),
        Variable(name="k", low=0, high=9, centre=3),
    ]
    encoding = EventEncoding(window=4, lookback=24, variables=variables)
    summary, series = views(encoding, load(events, window=4)[0])
    assert series.dtype == np.float32
    assert series[0].T.tolist() == [
        [-1, 1, 1, 1],
        [0, 0, 1, 1],
        [0, 1, 0, 0],
        [0, 0, 1, 0],
        [0.5, 0, 0.25, 0.5],
        [0.25, 0.5, 0, 0.25],
        [1, 1, 1, 1],
    ]
    named = dict(zip(encoding.columns, summary[0], strict=True))
    assert [named[f"hr ({s})"] for s in ("mean", "last", "min", "max", "count")] == [
        60,
        70,
        50,
        70,
        2,
    ]


def test_hourly_means_agree_with_pandas(cohort, monkeypatch):
    monkeypatch.setattr(tables, "CHUNK_ROWS", 1_000)
    events = cohort.events.sample(frac=1, random_state=0)
    hourly, notes = load(events, cohort.stays)
    inside = events[events.hours < 24]
    keys = [inside.stay.cat.codes, inside.variable.astype(str), inside.hours.astype(int)]
    assert entries(hourly) == pytest.approx(inside.groupby(keys).value.mean().to_dict())
    assert f"{len(events) - len(inside):,} come after the window" in notes[0]


def test_nothing_after_the_window_reaches_a_feature_or_the_encoding(cohort):
    late = cohort.stays[["stay"]].assign(hours=24.0, variable="comfort care", value=1.0)
    changed = cohort.events.assign(value=lambda e: e.value.where(e.hours < 24, 1e6))
    changed = [changed, late, late.assign(variable="heart_rate")]
    one, other = (load(events, cohort.stays)[0] for events in (cohort.events, changed))
    encoding = fit_events(one, EventSettings())
    assert fit_events(other, EventSettings()) == encoding
    assert_same(views(encoding, one), views(encoding, other))


def test_one_patient_changes_no_other_patients_inputs(cohort):
    hourly, _ = load(cohort.events, cohort.stays)
    encoding, others = fit_events(hourly, EventSettings()), np.arange(1, len(hourly))
    first = cohort.stays.stay[0]
    wild = long((first, 1, "new code", 3), (first, 1, "heart_rate", 1e300), (first, 2, "ph", "?"))
    changed = views(encoding, load([wild, cohort.events], cohort.stays)[0])
    assert np.isfinite(changed[1]).all()
    assert_same([view[1:] for view in changed], views(encoding, hourly[others]))


def test_long_wide_timestamped_and_sharded_tables_agree(cohort, tmp_path):
    events = cohort.events.drop_duplicates(["stay", "hours", "variable"])
    expected = entries(load(events, cohort.stays)[0])
    wide = events.pivot(index=["stay", "hours"], columns="variable", values="value").reset_index()
    wide.merge(cohort.stays[["stay", "died"]]).to_csv(tmp_path / "wide.csv", index=False)
    assert entries(load(tmp_path / "wide.csv", cohort.stays)[0]) == expected

    # An event at midnight sharp could be one that has only a date.
    stays = cohort.stays.assign(admitted=cohort.stays.admitted + pd.Timedelta(seconds=17))
    joined = events.merge(stays)
    meds = pd.DataFrame(
        {
            "subject_id": joined.patient,
            "time": joined.admitted + pd.to_timedelta(joined.hours, unit="h"),
            "code": joined.code,
            "numeric_value": joined.value,
        }
    )
    (tmp_path / "meds/train").mkdir(parents=True)
    meds[::2].to_parquet(tmp_path / "meds/train/0.parquet")
    meds[1::2].to_csv(tmp_path / "meds/1.csv", date_format="%d.%m.%Y %H:%M:%S", index=False)
    codes = {name: (f"old_{name}", f"new_{name}") for name in events.variable.unique()}
    assert cohort.stays.patient.duplicated().any()
    found, _ = load(tmp_path / "meds", stays, "patient", "patient", start="admitted", codes=codes)
    assert entries(found) == expected


def test_a_meds_window_closes_at_the_prediction_time():
    labels = pd.DataFrame({"stay": ["a"], "prediction_time": ["2020-01-02 12:00"]})
    events = long(
        ("a", None, "GENDER//F", None),
        ("a", "2020-01-02 11:59", "DIAGNOSIS//I10", None),
        ("a", "2020-01-02 12:00", "MEDS_DEATH", None),
    )
    settings = EventSettings()
    hourly, notes = load(events, labels, **settings.model_dump(exclude={"record"}))
    assert list(entries(hourly)) == [(0, "diagnosis//i10", 23)]
    assert notes == ["Rows of events left out: 1 have no time; 1 come after the window."]
    summary = fit_events(hourly, settings).summary(hourly)
    assert summary.to_dict("list") == {"diagnosis//i10 (count)": [1]}


def test_codes_are_merged_converted_and_filtered():
    events = long(
        ("a", 0, "676", "36"),
        ("a", 0, "678", "100.4"),
        ("a", 0, "Na", "140"),
        ("a", 1, "Na", "-1"),
        ("a", 2, "Na", "haemolysed"),
        ("a", 0, "ventilated", "yes"),
        ("a", 0, "code status", "1"),
    )
    hourly, notes = load(
        events,
        codes={"temperature": (676, 678)},
        convert={"678": {"multiply": 5 / 9, "add": -160 / 9}},
        ignore_variables=("code*",),
        not_measured=(-1,),
    )
    found = entries(hourly.where(~np.isnan(hourly.means)))
    assert found == {(0, "temperature", 0): 37, (0, "na", 0): 140, (0, "ventilated", 0): 1}
    assert notes == ["1 values are not numbers, such as 'haemolysed'."]
    with pytest.raises(ValueError, match="both 'a' and 'b'"):
        EventSettings(codes={"a": (1,), "b": (1,)})


def test_a_sentinel_is_a_gap_only_where_the_pool_shows_it_to_be_one():
    assert fit_variable("weight", np.r_[-1, -1, np.linspace(50, 120, 99)]).gaps == (-1,)
    assert fit_variable("base excess", np.arange(-5.0, 5)).gaps == ()


def test_a_variable_that_never_changes_within_a_stay_is_one_column():
    stays = pd.DataFrame({"stay": range(60)})
    events = stays.merge(pd.DataFrame({"hour": range(3)}), how="cross")
    events = events.assign(age=20 + events.stay, pulse=60 + events.stay + events.hour)
    events.loc[0, "age"] -= 1  # a birthday
    encoding = fit_events(load(events, stays)[0], EventSettings())
    assert encoding.columns[:2] == ["age (mean)", "pulse (mean)"] and len(encoding.columns) == 6


def test_events_never_cross_patients_who_share_a_stay_number():
    stays = pd.DataFrame({"patient": ["p", "q"], "stay": [1, 1]})
    events = long((1, 0, "hr", 60), (1, 0, "hr", 90))
    with pytest.raises(InputError, match="not one patient's alone"):
        load(events, stays, patient="patient")
    hourly, _ = load(events.assign(patient=["q", "p"]), stays, patient="patient")
    assert entries(hourly) == {(0, "hr", 0): 90, (1, "hr", 0): 60}


@pytest.mark.parametrize(
    ("events", "stays", "settings", "message"),
    [
        (long(("a", "2020-01-01", "hr", 1)), ONE, {}, "--start"),
        (long(("a", "2020-01-01", "hr", 1)), ONE.assign(t=""), {"start": "t"}, "no start time"),
        (long(("a", 1, "hr", 1)), pd.concat([ONE, ONE]), {"patient": "stay"}, "--record"),
        (long(("a", 1, "hr", 1)).drop(columns="time"), ONE, {}, "no column of times"),
        (long(("a", 1, "hr", 1)).drop(columns="stay"), ONE, {}, "no column 'stay'"),
        (long(("a", 1, "hr", 1)).rename(columns={"variable": "x"}), ONE, {}, "what was measured"),
    ],
)
def test_events_that_cannot_be_placed_are_refused(events, stays, settings, message):
    with pytest.raises(InputError, match=message):
        load(events, stays, **settings)


def test_records_without_events_have_blank_summaries_and_finite_sequences(cohort):
    encoding = fit_events(load(cohort.events, cohort.stays)[0], EventSettings())
    hourly, notes = load(cohort.events)
    summary, series = views(encoding, hourly)
    assert "No event falls in the window" in notes[1]
    assert not np.nan_to_num(summary).any()
    assert np.isfinite(series).all()
    assert "no event of the study" in check_events(encoding, hourly, "a").doubts[0]


def test_sequences_made_on_demand_equal_the_array(cohort, monkeypatch):
    hourly, _ = load(cohort.events, cohort.stays)
    encoding, rows = fit_events(hourly, EventSettings()), np.array([9, 2, 9, 40])
    dense = views(encoding, hourly)[1]
    monkeypatch.setattr("protocols.batches.MAX_HELD_BYTES", 0)
    parts = [load(cohort.events[::-1], cohort.stays[:20])[0], hourly[np.arange(20, len(hourly))]]
    lazy = views(encoding, Hourly.joined(parts))[1]
    assert not isinstance(lazy, np.ndarray)
    assert lazy.shape == dense.shape
    np.testing.assert_array_equal(lazy[rows], dense[rows])


def test_a_stored_local_spelling_overrides_only_what_it_said():
    study = EventSettings(time_unit="minutes", codes={"pulse": 211, "rate": 7})
    stored = Sources(local={"codes": {"pulse": 7}}).model_dump_json()
    merged = study.as_spelt(Sources.model_validate_json(stored).local)
    assert (merged.time_unit, merged.variable_of) == ("minutes", {"211": "pulse", "7": "pulse"})


def test_one_patients_timestamp_does_not_move_anothers_offsets():
    stays = pd.DataFrame({"stay": ["a", "b"], "start": ["5", "2020-01-01"]})
    own = ("a", "6", "hr", 60)
    assert entries(load(long(own), stays)[0]) == {(0, "hr", 6): 60}
    both = entries(load(long(own, ("b", "2020-01-01 02:00", "hr", 70)), stays)[0])
    assert both == {(0, "hr", 6): 60, (1, "hr", 2): 70}


@pytest.mark.parametrize(
    ("number", "record", "patient"),
    [("row_id", "row_id", None), ("row_id", "row_id", "who"), ("id", "who", "who")],
)
def test_a_study_cannot_deal_one_patients_events_to_other_records(number, record, patient):
    stays = pd.DataFrame({"stay_id": ["a", "b", "c"], "row_id": [1, 2, 3], "who": [1, 2, 3]})
    events = pd.DataFrame({"stay_id": "a", number: [1, 2, 3], "time": 1, "pulse": 60})
    with pytest.raises(InputError, match="Use --record 'stay_id'"):
        load(events, stays, record=record, patient=patient)
    assert load(events, stays, record="stay_id", patient=patient)[0].record.max() == 0
