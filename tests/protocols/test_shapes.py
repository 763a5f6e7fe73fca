"""Joined tables, code lists, eICU's files, a file a stay, OMOP and MEDS give the right records."""

import duckdb
import numpy as np
import pandas as pd
import pytest

from protocols.errors import InputError
from protocols.observer import Observer
from protocols.records.events.fitting import fit_events
from protocols.records.loading import Table, load_records, load_tables
from protocols.study.settings import Settings


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(folder, **tables):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in tables.items():
        (folder / f"{name}.csv").write_text("\n".join(text.split()) + "\n")


def load(given, role="hospital", **options):
    settings = Settings().with_options(**options)
    observer = Observer()
    records = load_records(
        given, settings.reading, role=role, sources=settings.files, observer=observer
    )
    return records, " ".join(observer.notices)


def seen(records):
    """Each record's variables, with their last values."""
    hourly, found = records.hourly, [{} for _ in range(len(records))]
    for record, variable, mean in zip(hourly.record, hourly.variable, hourly.means, strict=True):
        found[record][hourly.variables[variable]] = None if np.isnan(mean) else float(mean)
    return found


THREE = {
    "admissions": "row_id,subject_id,hadm_id,died 1,a,10,0 2,a,11,1 3,b,12,0 4,c,13,1",
    "patients": "ROW_ID,SUBJECT_ID,GENDER 1,b,M 2,a,F 3,z,F",
    "diagnoses": "row_id,subject_id,hadm_id,seq_num,icd9_code 1,a,10,1,042 2,a,11,1,250.00 "
    "3,a,11,2,250.0 4,b,10,1,428",
}
JOINED = {"patient": "subject_id", "join": "patients.csv", "code_lists": "diagnoses.csv"}


def test_three_tables(tmp_path):
    write(tmp_path, **THREE)
    records, told = load("admissions.csv", **JOINED)
    assert records.column("gender").fillna("").tolist() == ["F", "F", "M", ""]
    assert [sorted(each) for each in seen(records)] == [
        ["icd9_code 042"],
        ["icd9_code 250.0", "icd9_code 250.00"],
        [],  # The row of patient b names another patient's admission.
        [],
    ]
    assert "1 of 4 rows of admissions.csv have no subject_id in patients.csv" in told


def test_a_hospital_names_its_own_keys_and_columns(tmp_path):
    write(
        tmp_path, **THREE | {"patients": "pat,sexe a,F b,M", "diagnoses": "sejour,cim,x 12,I10,1"}
    )
    tables = {
        "patients": {"columns": {"subject_id": "pat", "gender": "sexe"}},
        "diag*": {"columns": {"hadm_id": "sejour", "icd9_code": "cim"}},
    }
    records, _ = load("admissions.csv", **JOINED, tables=tables)
    assert records.column("gender").tolist()[:3] == ["F", "F", "M"]
    assert seen(records) == [{}, {}, {"icd9_code i10": None}, {}]


@pytest.mark.parametrize(
    ("other", "on", "message"),
    [
        ("subject_id,x a,1 a,2", (), "several rows for subject_id 'a'"),
        ("subject_id,x A1,1 B1,2", (), "letter for letter"),
        ("who,x a,1 b,2", (), "shares no column"),
        ("died,x 0,1 1,2", "died", "not one patient's alone"),
    ],
)
def test_a_join_that_could_mislead_or_cross_patients_is_refused(tmp_path, other, on, message):
    write(tmp_path, **THREE, other=other)
    with pytest.raises(InputError, match=message):
        load("admissions.csv", patient="subject_id", join="other.csv", tables={"other": {"on": on}})


def test_each_hospital_takes_the_tables_in_its_own_folder(tmp_path):
    write(tmp_path / "north", **THREE)
    other = {"patients": "subject_id,gender a,X b,Y", "diagnoses": "hadm_id,icd9_code 12,V10"}
    write(tmp_path / "south", **THREE | other)
    settings = Settings().with_options(
        patient="subject_id",
        join=["south/patients.csv", "north/patients.csv"],
        code_lists=["south/diagnoses.csv", "north/diagnoses.csv"],
    )
    tables = [Table(f"{name}/admissions.csv", "hospital") for name in ("north", "south")]
    north, south = load_tables(tables, settings.reading, settings.files)
    assert (north.column("gender")[0], south.column("gender")[0]) == ("F", "X")
    assert (seen(north)[2], seen(south)[2]) == ({}, {"icd9_code v10": None})


def test_event_files_with_their_own_column_names(tmp_path):
    write(tmp_path, patient="patientunitstayid,uniquepid 1,p 2,p")
    write(
        tmp_path / "events",
        lab="labid,patientunitstayid,labresultoffset,labname,labresult 9,1,90,sodium,140",
        vitalPeriodic="vitalperiodicid,patientunitstayid,observationoffset,heartrate "
        "500001,2,5,80 500002,2,1500,200",
    )
    options = {"patient": "uniquepid", "record": "patientunitstayid", "events": "events"}
    tables = {
        "lab": {"event_time": "labresultoffset"},
        "vital*": {"event_time": "observationoffset"},
    }
    with pytest.raises(InputError, match="none that says what was measured"):
        load("patient.csv", **options, tables=tables, time_unit="minutes")
    tables["lab"]["event_variable"] = "labname"
    records, _ = load("patient.csv", **options, tables=tables, time_unit="minutes")
    encoding = fit_events(records.hourly, Settings().series)
    assert [each.name for each in encoding.variables] == ["heartrate", "sodium"]
    assert (seen(records)[0], seen(records)[1]["heartrate"]) == ({"sodium": 140}, 80)


def test_a_file_a_stay(tmp_path):
    def stay(onset):
        return "ICULOS,HR,SepsisLabel " + " ".join(
            f"{hour},{70 + hour},{int(hour >= onset)}" for hour in range(1, 12)
        )

    write(tmp_path / "stays", never=stay(99), early=stay(2), soon=stay(6), late=stay(10))
    options = {"patient": "stay", "label": "sepsis", "event_time": "ICULOS", "window": 4}
    records, told = load("stays", **options, outcome_codes="SepsisLabel", follow_up=5)
    assert records.table.set_index("stay").sepsis.to_dict() == {"late": 0, "never": 0, "soon": 1}
    assert seen(records) == [{"hr": 73}] * 3
    assert "1 whose outcome comes before hour 4" in told


CDM = {
    "person": "person_id,gender_concept_id,year_of_birth,race_concept_id,ethnicity_concept_id "
    + " ".join(f"{at},8507,1960,0,0" for at in range(1, 8)),
    "observation_period": "person_id,observation_period_start_date,observation_period_end_date "
    + " ".join(f"{at},2000-01-01,2020-12-31" for at in (1, 2, 3, 4, 6, 7))
    + " 5,2000-01-01,2010-02-01 5,2015-01-01,2020-12-31",
    "concept_ancestor": "ancestor_concept_id,descendant_concept_id 100,100 100,101",
    "drug_exposure": "person_id,drug_concept_id,drug_exposure_start_date "
    + " ".join(f"{at},101,2010-01-01" for at in range(1, 6))
    + " 1,100,2012-01-01 6,999,2010-01-01",
    "condition_occurrence": "person_id,condition_concept_id,condition_start_date "
    "1,200,2010-03-01 2,200,2011-01-01 4,200,2009-01-01 6,200,2010-03-01 "
    "1,300,2007-01-01 2,300,2004-01-01 3,300,2010-01-02 3,0,2009-01-01",
    "measurement": "person_id,measurement_concept_id,measurement_date,measurement_datetime,"
    "value_as_number 3,400,2009-06-01,,7.5 3,400,2010-01-01,2010-01-01T23:00,9",
    "death": "person_id,death_date",
}
RECIPE = {
    "patient": "person_id",
    "label": "bleed",
    "entry_codes": 100,
    "outcome_codes": 200,
    "follow_up": "90 days",
    "lookback": "5 years",
}


@pytest.mark.parametrize("stored", ["cdm", "cdm.duckdb"])
def test_omop(tmp_path, stored):
    write(tmp_path / "cdm", **CDM)
    with duckdb.connect("cdm.duckdb") as database:
        for name in CDM:
            database.execute(f"CREATE TABLE {name.upper()} AS FROM 'cdm/{name}.csv'")
    records, _ = load(stored, **RECIPE)
    table = records.table
    # 4 had the outcome before, 6 and 7 never entered, and 5 was lost before the 90 days were over.
    assert table.person_id.tolist() == ["1", "2", "3", "5"]
    np.testing.assert_array_equal(table.bleed, [1, 0, 0, np.nan])
    assert table.days_at_risk.tolist() == [58, 90, 90, 31]
    assert table.age.tolist() == [49.5] * 4
    assert seen(records)[:3] == [{"101": None, "300": None}, {"101": None}, {"101": None, "400": 9}]
    assert len(records.unfiltered) == 7  # so that all are charged, whomever the codes select
    new, _ = load(stored, "new", **RECIPE)
    assert new.table.person_id.tolist() == list("12345") and not new.has("bleed")


def test_omop_events_join_on_the_patient_whatever_key_the_study_names(tmp_path):
    write(tmp_path / "cdm", **CDM)
    write(tmp_path, stays="who,bed,admitted,died 3,1,2010-01-01,0 1,3,2010-01-01,1")
    options = {"events": "cdm", "label": "died", "patient": "who", "start": "admitted"}
    assert [row.get("400") for row in seen(load("stays.csv", **options)[0])] == [9, None]
    with pytest.raises(InputError, match="bed"):
        load("stays.csv", **options, record="bed")


def test_an_omop_record_does_not_depend_on_other_patients(tmp_path):
    write(tmp_path / "all", **CDM)
    whole, _ = load("all", **RECIPE)
    own = {
        name: " ".join(row for row in text.split() if row[:2] not in ("1,", "2,"))
        for name, text in CDM.items()
    }
    write(tmp_path / "rest", **own)
    rest, _ = load("rest", **RECIPE)
    pd.testing.assert_frame_equal(rest.table, whole.table[2:].reset_index(drop=True))
    assert seen(rest) == seen(whole)[2:]


def test_a_patient_lost_to_follow_up_is_censored_in_a_time_to_an_event(tmp_path):
    write(tmp_path / "cdm", **CDM)
    records, _ = load("cdm", **RECIPE, duration="days_at_risk", horizons=60)
    lost = records.table.set_index("person_id").loc["5"]
    assert lost.bleed == 0 and 28 < lost.days_at_risk < 33


def test_meds_with_a_readmission_as_the_outcome(tmp_path):
    rows = [
        (1, None, "GENDER//F"),
        (1, "1960-01-01", "MEDS_BIRTH"),
        (1, "2019-06-01", "ICD10//I10"),
        (1, "2020-01-01", "ADMISSION//ER"),
        (1, "2020-01-20", "ADMISSION//PLANNED"),
        (2, "2020-01-01", "ADMISSION//ER"),
        (2, "2020-03-01", "ADMISSION//ER"),
    ]
    events = pd.DataFrame(rows, columns=["subject_id", "time", "code"]).astype({"time": "M8[us]"})
    for folder in ("data/train", "metadata"):
        (tmp_path / "meds" / folder).mkdir(parents=True)
    events.assign(numeric_value=np.nan).to_parquet("meds/data/train/0.parquet")
    events[["code"]].to_parquet("meds/metadata/codes.parquet")
    codes = {"entry_codes": "ADMISSION//*", "outcome_codes": "ADMISSION//*"}
    records, _ = load(
        "meds", patient="subject_id", label="again", **codes, follow_up="30 days", lookback="1 year"
    )
    assert records.table.again.tolist() == [1, 0]
    np.testing.assert_array_equal(records.table.age, [60, np.nan])
    assert seen(records) == [{"gender//f": None, "icd10//i10": None}, {}]
