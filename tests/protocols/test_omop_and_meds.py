"""OMOP and MEDS against their own specifications, and against a plain SQL query."""

from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pytest

import fedpate
from aggregator.results import manuscript
from protocols.errors import InputError
from tests.protocols.test_shapes import CDM, RECIPE, load, seen, write

DRUG, PRODUCT, DIAGNOSIS, TEST, GLUCOSE = 100, 101, 200, 333, 3004501
POSITIVE, NEGATIVE, MG_DL, MMOL_L = 9191, 9189, 8840, 8753
STUDY = {
    "patient": "person_id",
    "label": "infected",
    "entry_codes": DRUG,
    "outcome_codes": [DIAGNOSIS, TEST],
    "follow_up": "365 days",
    "lookback": "180 days",
    "codes": {"glucose": [f"{GLUCOSE}@{MG_DL}", f"{GLUCOSE}@{MMOL_L}"]},
    "convert": {f"{GLUCOSE}@{MMOL_L}": {"multiply": 18}},
}
TIMED = {"duration": "days_at_risk", "horizons": 300}
# Days count from the end of the day of entry. A period holds the whole of its last day.
COHORT = f"""
WITH entries AS (
  SELECT person_id, MIN(drug_exposure_start_date) AS entered,
    ARG_MIN(observation_period_end_date, drug_exposure_start_date) AS observed_until
  FROM drug_exposure JOIN observation_period USING (person_id)
  JOIN concept_ancestor ON descendant_concept_id = drug_concept_id AND ancestor_concept_id = {DRUG}
  WHERE drug_exposure_start_date BETWEEN observation_period_start_date AND observation_period_end_date
  GROUP BY person_id
), outcomes AS (
  SELECT person_id, MIN(day) AS day FROM (
    SELECT person_id, condition_start_date AS day FROM condition_occurrence
    WHERE condition_concept_id = {DIAGNOSIS}
    UNION ALL
    SELECT person_id, measurement_date FROM measurement
    WHERE measurement_concept_id = {TEST} AND value_as_concept_id = {POSITIVE}
  ) GROUP BY person_id
), days AS (
  SELECT person_id, entered, observed_until - entered AS observed,
    COALESCE(outcomes.day - entered - 1, 9999) AS outcome,
    COALESCE(death_date - entered - 1, 9999) AS death
  FROM entries LEFT JOIN outcomes USING (person_id) LEFT JOIN death USING (person_id)
), followed AS (
  SELECT *, LEAST(outcome, death, observed, 365) AS days_at_risk,
    CASE WHEN outcome < LEAST(observed, 365, death + 1) THEN 1
      WHEN death < LEAST(observed, 365) THEN 2 ELSE 0 END AS status
  FROM days WHERE outcome >= 0
)
SELECT person_id, days_at_risk, status,
  CASE WHEN observed >= 365 OR death < observed OR outcome = observed - 1
    THEN (status = 1)::INT END AS yes_or_no,
  (SELECT ARG_MAX(value_as_number * IF(unit_concept_id = {MMOL_L}, 18, 1), measurement_date)
   FROM measurement m WHERE m.person_id = followed.person_id AND measurement_concept_id = {GLUCOSE}
     AND measurement_date BETWEEN entered - 180 AND entered) AS glucose
FROM followed ORDER BY person_id
"""


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    """A CDM in the schema `cdm`. Each person has two periods, with a gap between them."""
    generator, people = np.random.default_rng(0), np.arange(1, 3001)

    def days(low, high, count=3000):
        return np.datetime64("2015-01-01") + generator.integers(low, high, count)

    def some(count):
        return generator.choice(people, count)

    dead, deaths, mmol = people[:450], days(900, 1500, 450), generator.random(9000) < 0.4
    ends = days(900, 1800)
    ends[:450] = np.minimum(ends[:450], deaths)
    glucose = {
        "person_id": some(9000),
        "measurement_concept_id": GLUCOSE,
        "measurement_date": days(0, 1100, 9000),
        "value_as_number": generator.integers(70, 200, 9000) / np.where(mmol, 18, 1),
        "unit_concept_id": np.where(mmol, MMOL_L, MG_DL),
    }
    tests = {
        "person_id": some(3000),
        "measurement_concept_id": TEST,
        "measurement_date": days(0, 2000),
        "value_as_concept_id": generator.choice([POSITIVE, NEGATIVE, NEGATIVE], 3000),
    }
    measurements = pd.concat([pd.DataFrame(glucose), pd.DataFrame(tests)])
    tables = {
        "person": {"person_id": people, "year_of_birth": 1930 + people % 50}
        | {
            "gender_concept_id": 8507 + people % 2 * 25,
            "race_concept_id": 0,
            "ethnicity_concept_id": 0,
        },
        "observation_period": {
            "person_id": np.r_[people, people],
            "observation_period_start_date": np.r_[days(0, 100), days(600, 800)],
            "observation_period_end_date": np.r_[days(200, 590), ends],
        },
        "concept_ancestor": {"ancestor_concept_id": DRUG, "descendant_concept_id": [DRUG, PRODUCT]},
        "drug_exposure": {
            "person_id": some(6000),
            "drug_concept_id": generator.choice([DRUG, PRODUCT, 999], 6000),
            "drug_exposure_start_date": days(300, 1100, 6000),
        },
        "condition_occurrence": {
            "person_id": some(3000),
            "condition_concept_id": generator.choice([DIAGNOSIS, 300], 3000),
            "condition_start_date": days(0, 2000),
        },
        "measurement": measurements.drop_duplicates(list(measurements)[:3]),
        "death": {"person_id": dead, "death_date": deaths},
    }
    path = tmp_path_factory.mktemp("omop") / "warehouse.duckdb"
    with duckdb.connect(path) as made:
        made.execute("CREATE SCHEMA cdm; USE cdm")
        for name, table in tables.items():
            columns = (f"{each}::DATE AS {each}" if "date" in each else each for each in table)
            made.from_df(pd.DataFrame(table)).select(", ".join(columns)).create(name)
        return path, made.execute(COHORT).df().astype(float)


def test_the_cohort_and_its_labels_are_those_of_a_plain_query(database):
    path, expected = database
    assert expected.yes_or_no.isna().sum() > 300 and expected.status.value_counts().min() > 30
    records, _ = load(path, **STUDY, **TIMED, censored=0, positive=1)
    assert records.table.person_id.astype(float).tolist() == expected.person_id.tolist()
    assert records.table.infected.tolist() == expected.status.tolist()
    assert records.table.days_at_risk.tolist() == expected.days_at_risk.tolist()
    glucose = [each.get("glucose", np.nan) for each in seen(records)]
    np.testing.assert_allclose(glucose, expected.glucose, rtol=1e-6)
    records, told = load(path, **STUDY)
    np.testing.assert_array_equal(records.table.infected, expected.yes_or_no)
    assert "--duration days_at_risk" in told


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_death_competes_and_the_methods_give_the_design(database):
    run = fedpate.simulate(database[0], **STUDY, **TIMED, rounds=2, seed=0)
    assert run.study.outcome.competing
    items = {each.number: each.answer for each in manuscript.checklist(run.report)}
    for item, text in (
        ("6b", "entered at their first event of code 100"),
        ("6b", "earlier than 24 hours after entry"),
        ("8a", "code 200 or 333 within 365 days"),
        ("8a", "Death was a competing event"),
        ("9b", "window of 24 hours that began at entry, and from a look-back of 180 days"),
    ):
        assert text in items[item] and text in manuscript.methods_paragraph(run.report)


def test_results_and_units_are_variables_of_their_own():
    measurement = (
        "person_id,measurement_concept_id,measurement_date,value_as_number,value_as_concept_id,"
        "unit_concept_id 1,333,2009-01-01,,9191,0 2,333,2009-01-01,,9189, 3,400,2009-01-01,5,0,8753 "
        "3,400,2009-02-01,90,,8840 2,333,2010-02-01,,9189, 3,333,2010-02-01,,9191,"
    )
    write(Path("cdm"), **CDM | {"measurement": measurement})
    records, _ = load("cdm", **RECIPE)
    assert [sorted(each.keys() - {"101", "300"}) for each in seen(records)[:3]] == [
        ["333=9191"],
        ["333=9189"],
        ["400@8753", "400@8840"],
    ]
    for code, labels in (("333", {"2": 0, "3": 1, "4": 0}), ("333=9189", {"1": 0, "3": 0, "4": 0})):
        table = load("cdm", **RECIPE | {"outcome_codes": code})[0].table.set_index("person_id")
        assert table.bleed.dropna().to_dict() == labels


@pytest.mark.parametrize(
    "name",
    ["condition_occurrence_0{}", "CDM_CONDITION_OCCURRENCE-00{}", "condition_occurrence/part{}"],
)
def test_a_table_may_be_in_shards(name):
    header, *rows = CDM["condition_occurrence"].split()
    Path("cdm", name).parent.mkdir(parents=True)
    shards = {name.format(at): " ".join([header, *rows[at::2]]) for at in (0, 1)}
    write(Path("cdm"), **{n: t for n, t in CDM.items() if n != "condition_occurrence"} | shards)
    np.testing.assert_array_equal(load("cdm", **RECIPE)[0].table.bleed, [1, 0, 0, np.nan])


def test_a_misnamed_or_absent_table_and_an_open_period_are_named():
    write(Path("cdm"), **CDM, more=CDM["condition_occurrence"])
    assert "more.csv looks like condition_occurrence" in load("cdm", **RECIPE)[1]
    write(Path("cdm"), observation_period=CDM["observation_period"] + " 7,2021-06-01,")
    with pytest.raises(InputError, match="start and end dates"):
        load("cdm", **RECIPE)
    Path("cdm/observation_period.csv").unlink()
    with pytest.raises(InputError, match="no table observation_period"):
        load("cdm", **RECIPE)


def test_a_visits_details_may_be_the_outcome():
    details = "person_id,visit_detail_concept_id,visit_detail_start_date 2,32037,2010-02-01"
    write(Path("cdm"), **CDM, visit_detail=details)
    assert load("cdm", **RECIPE | {"outcome_codes": 32037})[0].table.bleed[:3].tolist() == [0, 1, 0]


def test_codes_that_match_nothing_are_named(database):
    with pytest.raises(InputError, match="no event has the outcome code 777"):
        load(database[0], **STUDY | {"outcome_codes": 777})
    assert "outcome code 777" in load(database[0], **STUDY | {"outcome_codes": [777, TEST]})[1]


def test_a_date_without_a_time_is_not_read_before_its_day_is_over():
    drugs = (
        "person_id,drug_concept_id,drug_exposure_start_date,drug_exposure_start_datetime "
        "1,100,2010-01-01,2010-01-01T09:00"
    )
    measurement = (
        "person_id,measurement_concept_id,measurement_date,measurement_datetime,value_as_number "
        "1,1,2010-01-01,,1 1,2,2010-01-02,,2 1,3,2010-01-02,2010-01-02T00:00,3 "
        "1,4,2010-01-02,2010-01-02T08:00,4"
    )
    write(Path("cdm"), **CDM | {"drug_exposure": drugs, "measurement": measurement})
    assert seen(load("cdm", **RECIPE)[0]) == [{"100": None, "300": None, "1": 1, "4": 4}]


def test_a_newborn_has_its_age():
    person = (
        "person_id,gender_concept_id,race_concept_id,ethnicity_concept_id,year_of_birth,month_of_birth,"
        "day_of_birth 1,0,0,0,2010,, 2,0,0,0,2009,12,22 3,0,0,0,2009,7,"
    )
    write(Path("cdm"), **CDM | {"person": person})
    np.testing.assert_allclose(
        365.25 * load("cdm", **RECIPE)[0].table.age, [0, 10, 168.5], atol=0.3
    )


@pytest.fixture
def meds():
    """Subject 3 is held out."""
    rows = [
        (None, "GENDER//F", None),
        ("1960-01-01", "MEDS_BIRTH", None),
        ("2020-01-01 10:00", "ADMISSION", None),
        ("2020-01-01 12:00", "LAB//COVID", "Not detected"),
    ]
    events = [(subject, *row) for subject in (1, 2, 3) for row in rows]
    events += [(1, "2020-01-09 12:00", "LAB//COVID", "NEGATIVE")]
    events += [(2, "2020-01-09 12:00", "LAB//COVID", "Positive")]
    table = pd.DataFrame(events, columns=["subject_id", "time", "code", "text_value"])
    table = table.assign(time=pd.to_datetime(table.time, format="ISO8601"), numeric_value=np.nan)
    for split, subjects in (("train", [1]), ("tuning", [2]), ("held_out", [3])):
        Path("meds/data", split).mkdir(parents=True)
        table[table.subject_id.isin(subjects)].to_parquet(f"meds/data/{split}/0.parquet")
    Path("meds/metadata").mkdir()
    labels = {"subject_id": [1, 2, 3], "boolean_value": [False, True, True]}
    pd.DataFrame(labels).assign(prediction_time=pd.Timestamp("2020-01-01 12:00")).to_parquet(
        "labels.pq"
    )


@pytest.mark.usefixtures("meds")
@pytest.mark.parametrize("events", ["meds", "meds/data"])
def test_a_meds_label_table_keeps_sex_and_age_and_leaves_the_held_out(events):
    options = {"events": events, "patient": "subject_id", "label": "boolean_value"}
    records, told = load("labels.pq", **options)
    assert records.table.subject_id.tolist() == [1, 2] and "held_out" in told
    assert records.table.age.tolist() == [60, 60]
    assert seen(records)[0].keys() == {"gender//f", "admission", "lab//covid=not detected"}
    assert len(load("labels.pq", **options, splits="train")[0]) == 1
    assert len(load("labels.pq", "new", **options)[0]) == 3


@pytest.mark.usefixtures("meds")
def test_a_negative_text_value_is_no_outcome():
    codes = {"entry_codes": "ADMISSION", "outcome_codes": "LAB//COVID"}
    assert load("meds", patient="subject_id", label="y", **codes)[0].table.y.tolist() == [0, 1]


def test_subjects_come_in_the_order_of_their_numbers():
    events = {"subject_id": [10, 9, 100], "time": pd.Timestamp("2020-01-01"), "code": "ADMISSION"}
    pd.DataFrame(events).assign(numeric_value=np.nan).to_parquet("events.parquet")
    records, _ = load("events.parquet", "new", patient="subject_id", label="y", outcome_codes="X")
    assert records.table.subject_id.tolist() == ["9", "10", "100"]
