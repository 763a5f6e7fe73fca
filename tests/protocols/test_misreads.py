"""Inputs that would give a confident wrong model are read rightly, or refused by name."""

import numpy as np
import pandas as pd
import pytest

from protocols.errors import InputError
from protocols.observer import Observer
from protocols.outcomes.classes import Classes, ClassOptions, stray_classes
from protocols.records.check.drift import check_table
from protocols.records.check.mistakes import against_the_rest
from protocols.records.encode import fitting
from protocols.records.encode.column_types import ColumnSetting
from protocols.records.encode.fitting import fit_encoding
from protocols.records.encode.inference import infer_type
from protocols.records.events import reading
from protocols.records.events.fitting import fit_variable, variable_doubts
from protocols.records.images.fitting import fit_images, image_faults
from protocols.records.images.pictures import Pictures
from protocols.records.images.settings import ImageSettings
from protocols.records.loading import load_records
from protocols.records.read.times import Clock, parse_times
from protocols.records.select.formulas import Formula
from protocols.study.settings import Settings
from tests import cohorts
from tests.protocols.test_events import load as load_events

ROWS = 600
RNG = np.random.default_rng(0)
TABLE = cohorts.patients(40)
MEASURED = pd.Series(RNG.lognormal(0.5, 0.5, ROWS).round(2))


def loaded(given, **options):
    settings = Settings().with_options(**{"label": "died", "patient": "patient"} | options)
    observer = Observer()
    records = load_records(
        given, settings.reading, role="hospital", sources=settings.files, observer=observer
    )
    return records.table, " ".join(observer.notices)


def inferred(name, column):
    observer = Observer()
    return infer_type(name, pd.Series(column), ColumnSetting(), observer), " ".join(
        observer.notices
    )


def declared(*values, positive=None):
    return Classes.declare("y", ClassOptions(classes=values, positive=positive)).classes


@pytest.mark.parametrize(
    "pair", [("Checked", "Unchecked"), ("Died", "Survived"), ("1", "2"), ("case", "control")]
)
def test_the_alphabet_does_not_choose_the_event(pair):
    with pytest.raises(InputError, match="--positive"):
        declared(*pair)
    assert declared(*pair, positive=pair[0]) == pair[::-1]


@pytest.mark.parametrize("pair", [("0", "1"), ("No", "Yes"), ("-1", "1"), ("Alive", "Dead")])
def test_an_event_that_is_certain_needs_no_option(pair):
    assert declared(*pair[::-1]) == pair


def test_a_formula_takes_the_start_of_a_code():
    groups = Formula("left(`dx`, 3)").values(pd.DataFrame({"dx": ["I10.9", "042", "NA", None]}))
    assert groups.tolist() == ["I10", "042", "", ""]


def test_a_code_for_unknown_is_no_class():
    assert stray_classes(["0", "1", "-1", "NA"]) == ["-1"]
    assert stray_classes(["Alive", "Dead", "Unknown"]) == ["Unknown"]
    assert stray_classes(["1", "2", "3", "9"]) == ["9"]
    assert stray_classes(list("0123456789")) == stray_classes(["-1", "1"]) == []
    table = TABLE.assign(died=TABLE.died.mask(TABLE.index < 3, -1))
    with pytest.raises(InputError, match="--missing 'died=-1'"):
        cohorts.simulation({"A": table.assign(died=table.died.mask(table.index == 5, 1))})
    assert loaded(table, missing="died=-1")[0].died.isna().tolist() == [True] * 3 + [False] * 37


def test_formulas_see_a_code_for_missing_as_blank():
    table = pd.DataFrame({"patient": list("abc"), "days": [-1, 2, 5], "age": [50, 999, 60]})
    options = {"label": "long", "derive": "long=days > 3", "missing": ["days=-1", "999"]}
    np.testing.assert_array_equal(loaded(table, **options)[0].long, [np.nan, 0, 1])
    assert loaded(table, **options, require="age > 18")[0].patient.tolist() == ["a", "c"]


def test_a_study_cannot_blank_one_patients_id_or_start():
    table = pd.DataFrame({"patient": ["7", "8"], "start": ["3", "4"], "died": [0, 1]})
    options = {"outcome_time": "patient", "missing": ["7", "3"], "derive": "z=start", "window": 1}
    found, _ = loaded(table, **options)
    assert (found.patient.tolist(), found.start.tolist()) == (["7", "8"], ["3", "4"])


@pytest.mark.parametrize("row", ["Id,Age,BP,Lactate,Ward,Sex,Died?", ",years,mmHg,,,,"])
def test_a_second_header_is_refused_or_skipped(tmp_path, row):
    clean = TABLE.to_csv(index=False)
    (tmp_path / "clean.csv").write_text(clean)
    (tmp_path / "a.csv").write_text(clean.replace("\n", f"\n{row}\n", 1))
    with pytest.raises(InputError, match="--second-header"):
        loaded(tmp_path / "a.csv")
    for name in ("a.csv", "clean.csv"):
        found, _ = loaded(tmp_path / name, second_header=True)
        assert found.patient.tolist() == TABLE.patient.tolist()


def test_a_table_of_text_loses_no_row_to_second_header(tmp_path):
    TABLE[["patient", "sex"]].to_csv(tmp_path / "a.csv", index=False)
    assert len(loaded(tmp_path / "a.csv", second_header=True)[0]) == len(TABLE)


def test_a_total_is_no_patient():
    total = pd.DataFrame({"patient": ["Grand Total"], "age": [2600], "died": [1]})
    found, told = loaded(pd.concat([TABLE, total]))
    assert len(found) == len(TABLE) and "Grand Total" in told
    with pytest.raises(InputError, match="ends in a row 'Grand Total'"):
        loaded(pd.concat([TABLE, total]).rename(columns={"patient": "who"}), patient=None)
    knees = pd.DataFrame({"surgery": ["Total", "Partial", "Total"], "died": [0, 1, 0]})
    assert len(loaded(knees, patient=None)[0]) == 3


@pytest.mark.parametrize(
    "ids",
    [
        [f"{4e11 + 377_777 * at:.5E}" for at in range(40)],
        [f"{123456789012345 + at}000" for at in range(40)],
        np.arange(40.0) + 2**54,
        (np.arange(40) + 2**25).astype(np.float32),
    ],
)
def test_rounded_ids_are_refused(ids):
    with pytest.raises(InputError, match="has rounded"):
        loaded(TABLE.assign(patient=ids))


def test_long_exact_ids_are_not():
    for ids in (np.arange(40) + 2**54, [str(10**17 + at) for at in range(40)]):
        assert loaded(TABLE.assign(patient=ids))[0].patient.nunique() == 40


@pytest.mark.parametrize(
    ("name", "column", "expected"),
    [
        ("x", MEASURED.astype(str).mask(MEASURED.index % 4 == 0, ".a"), "number"),
        ("x", MEASURED.astype(str).mask(MEASURED.index % 4 == 0, "refused"), "number"),
        ("x", RNG.choice(["1", "2", "3", "unknown"], ROWS), "category"),
        ("x", RNG.choice(["042", "0389", "389", "4280"], ROWS), "category"),
        ("x", pd.Categorical(RNG.integers(1, 25, ROWS)), "category"),
        ("primary_dx", RNG.choice([250.01, 401.9, 428.0], ROWS), "category"),
        ("admission_type_id", RNG.integers(1, 9, ROWS), "category"),
        ("wardid", RNG.integers(1, 99, ROWS), "category"),
        ("uric_acid", RNG.integers(200, 500, ROWS), "number"),
        ("admit_date", RNG.integers(45_000, 45_300, ROWS), None),
        ("number_diagnoses", RNG.integers(1, 9, ROWS), "number"),
        ("visit_number", RNG.integers(1, 9, ROWS), "number"),
        ("shock_index", MEASURED, "number"),
        ("income", RNG.lognormal(11, 0.4, ROWS).round(), "number"),
        ("EncounterNo", RNG.integers(5_000, 5_100, ROWS), None),
        ("uniquepid", [f"002-{at // 9}" for at in range(ROWS)], None),
        ("x", RNG.permutation(10**6)[:ROWS] + 10**6, None),
        ("x", RNG.permutation(90_000)[:ROWS] + 10**4, None),
        ("x", [f"{at % 24}:30:00" for at in range(ROWS)], None),
        ("x", [f"{at % 12 + 1}:05 PM" for at in range(ROWS)], None),
        ("arrival_time", [f"{at % 24:02}30" for at in range(ROWS)], None),
    ],
)
def test_types(name, column, expected):
    assert inferred(name, column)[0] == expected


def test_numbers_with_their_units_are_not_categories():
    with pytest.raises(InputError, match="mmol/L"):
        inferred("x", [f"{each} mmol/L" for each in MEASURED])


@pytest.mark.parametrize(
    ("change", "doubt"),
    [
        (lambda x: 17.1 * x, "another unit"),
        (lambda x: x / 17.1, "another unit"),
        (lambda x: x.mask(x.index % 20 == 0, -9), "x=-9"),
        (lambda x: x.mask(x.index % 20 == 0, 9999), "x=9999"),
    ],
)
def test_a_skewed_column_in_another_unit_or_with_a_new_sentinel(change, doubt):
    pool, own = (pd.DataFrame({"x": RNG.lognormal(0.1, 1.2, ROWS).round(2)}) for _ in range(2))
    encoding = fit_encoding(pool, {"x": ColumnSetting()}, Observer())
    assert check_table(encoding, own, "a").doubts == []
    (found,) = check_table(encoding, own.assign(x=change(own.x)), "a").doubts
    assert doubt in found
    variable = fit_variable("x", pool.x.to_numpy())
    assert variable_doubts(variable, own.x.to_numpy()) == []
    assert doubt.removeprefix("x") in variable_doubts(variable, change(own.x).to_numpy())[0]


def test_summer_time_holds_in_the_years_of_deidentified_dates():
    local = pd.Series(["2150-07-01 12:00", "2150-01-01 12:00", "9999-12-31 23:59", ""])
    zoned = pd.Series(["2150-07-01T16:00Z", "2150-01-01T17:00Z"])
    found = parse_times(local, Clock(timezone="America/New_York"), "").seconds
    assert found[:2].tolist() == parse_times(zoned, Clock(), "").seconds.tolist()


def test_durations_past_a_day():
    spelt = pd.Series(
        ["1 days 02:00:00", "2 days, 0:30:00", "-1 days +22:00:00", "3 days", "50:15"]
    )
    assert (parse_times(spelt, Clock(), "").seconds / 3600).tolist() == [26, 48.5, -2, 72, 50.25]


def test_minutes_are_not_taken_for_hours():
    stays = pd.DataFrame({"stay": [1]})
    events = pd.DataFrame({"stay": 1, "offset": np.arange(0, 1440, 60), "pulse": 70})
    with pytest.raises(InputError, match="--time-unit"):
        load_events(events, stays)
    for unit, hours in (("minutes", 24), ("hours", 1)):
        hourly, _ = load_events(events, stays, time_unit=unit)
        assert len(hourly.keys) == hours


def test_more_events_than_the_machine_can_hold_are_refused(monkeypatch):
    monkeypatch.setattr(reading, "memory_bytes", lambda: 8_000)
    events = pd.DataFrame({"stay": 1, "hours": np.zeros(101), "pulse": 70})
    with pytest.raises(InputError, match="--variables"):
        load_events(events, pd.DataFrame({"stay": [1]}))


def test_images_of_another_depth_and_inverted_ones():
    shade = (0.15 + np.mgrid[:20, :20][0] / 40 + RNG.normal(0, 0.05, (60, 20, 20))).clip(0, 1)

    def faults(pool, own):
        encoding = fit_images(Pictures.of(pool), ImageSettings())
        return " ".join(
            each.text for each in image_faults(encoding, Pictures.of(own)) if each.stops
        )

    eight, twelve, sixteen = (
        (shade * white).astype(kind) for white, kind in ((255, "u1"), (4095, "u2"), (65535, "u2"))
    )
    assert faults(twelve, twelve[:9]) == faults(twelve, eight) == faults(eight, sixteen) == ""
    for pool, own in ((twelve, sixteen), (sixteen, twelve), (eight, twelve)):
        assert "bit depth" in faults(pool, own)
    assert "Invert" in faults(eight, 255 - eight)
    assert "Invert" in faults(eight, 255 - eight[:1])


def test_a_hospital_whose_label_runs_against_the_others_is_named():
    features = RNG.normal(size=(4, ROWS, 5))
    truth = features[..., 0] + RNG.normal(size=(4, ROWS)) > 1
    samples = {name: (features[at], truth[at]) for at, name in enumerate("ABCD")}
    assert against_the_rest(samples) == []
    assert against_the_rest(samples | {"C": (features[2], ~truth[2])}) == ["C"]


def test_codes_keep_their_zeros_and_floats_still_find_their_category():
    def category(*spellings):
        pool = pd.DataFrame({"x": list(spellings) * 50})
        return fit_encoding(pool, {"x": ColumnSetting(type="category")}, Observer()).columns[0]

    codes = category("250", "250.0", "250.00", "042", "42", "428.0")
    assert codes.categories == ("042", "250", "250.0", "250.00", "42", "428.0")
    assert codes.places(pd.Series(["250.00", "250.0", "250", "042", "428"])).tolist() == [
        3,
        2,
        1,
        0,
        5,
    ]
    wards = category("1", "1.0", "2")
    assert wards.categories == ("1", "2")
    assert wards.places(pd.Series(["2.0", "1.00"])).tolist() == [1, 0]


def test_a_very_wide_table_is_encoded_leanly_with_advice(monkeypatch):
    monkeypatch.setattr(fitting, "MAX_FEATURES", 12)
    monkeypatch.setattr(fitting, "MANY_COLUMNS", 8)
    pool, observer = pd.DataFrame(RNG.normal(size=(99, 13))).add_prefix("x"), Observer()
    settings = dict.fromkeys(pool, ColumnSetting())
    with pytest.raises(InputError, match=r"limit is 12\. Choose columns with --features"):
        fit_encoding(pool, settings, Observer())
    settings.popitem()
    assert len(fit_encoding(pool, settings, observer).names) == 12
    assert "--code-list" in observer.notices[0]


def test_a_wide_table_keeps_its_gaps_and_has_no_bends(monkeypatch):
    pool = pd.DataFrame(RNG.normal(size=(99, 3))).add_prefix("x")
    pool.loc[:9, "x0"] = np.nan
    settings = dict.fromkeys(pool, ColumnSetting())
    assert len(fit_encoding(pool, settings, Observer()).names) == 7
    monkeypatch.setattr(fitting, "MANY_COLUMNS", 2)
    columns = fit_encoding(pool, settings, Observer()).columns
    assert [(each.bend, each.gap) for each in columns] == [(False, True), *[(False, False)] * 2]
