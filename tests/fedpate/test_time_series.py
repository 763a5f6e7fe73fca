import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.tree import DecisionTreeClassifier

import fedpate
from protocols.errors import InputError
from protocols.observer import Observer
from protocols.privacy.noise import Entropy
from protocols.records.loading import load_records
from protocols.records.settings import Sources
from protocols.study.settings import Settings
from protocols.study.study_file import read_study
from simulations.preparing import prepare
from simulations.synthetic_icu import synthetic_icu
from teacher_node.data_checks import check_records
from teacher_node.kernel.cohort import Cohort

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
COLUMNS = ["stay", "patient", "admitted", "age", "sex", "hours_in_icu", "hours_to_death"]
STUDY = {"record": "stay", "patient": "patient", "window": 4, "seed": 0, "epsilon": 50}


@pytest.fixture(scope="module")
def cohort():
    return synthetic_icu(patients=1200, hours=5, unfiltered=True)


@pytest.fixture(scope="module")
def pulses():
    """Stays whose label only their events can tell: the pulse is high."""
    rng = np.random.default_rng(0)
    high = rng.random(700) < 0.4
    stays = pd.DataFrame({"stay": [f"s{n}" for n in range(700)], "label": high.astype(int)})
    events = stays[["stay"]].loc[stays.index.repeat(4)].assign(hours=np.tile(np.arange(4), 700))
    pulse = rng.normal(80, 15, 2800) + 14 * high.repeat(4)
    return stays.assign(patient=stays.stay), events.assign(pulse=pulse)


def test_a_cohort_study_runs_from_files_and_its_student_reads_raw_events(cli, cohort, tmp_path):
    cohort.stays[COLUMNS].to_csv("stays.csv", index=False)
    cohort.events.to_parquet("events.parquet")
    status, _, err = cli(
        *("simulate", "stays.csv", "--events=events.parquet", "--record=stay", "--patient=patient"),
        *("--label=long", "--derive=long=hours_in_icu > 72", "--first-stay=admitted"),
        *("--require=hours_in_icu >= 3", "--require=age > 15", "--outcome-time=hours_to_death"),
        *("--gap=30", "--window=4", "--variables=*_rate", "--rounds=1", "--seed=0", "--out=run"),
    )
    assert status == 0, err
    assert "not the patient's first" in " ".join(err.split())
    study = read_study(tmp_path / "run/study.toml")
    assert [column.name for column in study.encoding.static.columns] == ["age", "sex"]
    assert not {"long", "hours_in_icu", "hours_to_death"} & set(
        pd.read_csv("run/labelled_pool.csv")
    )

    new = cohort.stays[["stay", "age", "sex"]][::-7]
    new.to_csv("new.csv", index=False)
    assert "--events" in cli("predict", "run", "new.csv", "--out=p.csv")[2]
    words = ["fedpate", "predict", "run", "new.csv", "--events=events.parquet", "--out=p.csv"]
    script = (
        f"import atexit, sys; sys.argv = {words}; from fedpate.cli.main import main\n"
        "atexit.register(lambda: print('torch' in sys.modules)); main()"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert done.stdout.split()[-1] == "False"
    late = cohort.events.assign(value=lambda e: e.value.where(e.hours < 4, 999))
    expected = fedpate.load_student("run").predict_proba(new, events=late)[:, 1]
    np.testing.assert_allclose(pd.read_csv("p.csv").p_1, expected)
    assert cli("evaluate", "run", "stays.csv", "--events=events.parquet")[0] == 0
    assert cli("student", "fit", "run", "--model=cnn1d")[0] == 0
    assert cli("simulate", "run/study.toml", "--out=again")[0] == 0
    assert (tmp_path / "again/labels.csv").read_bytes() == (
        tmp_path / "run/labels.csv"
    ).read_bytes()


@pytest.mark.parametrize(
    "method",
    [
        {"teacher_model": "grud", "student_model": "logistic"},
        {"teacher_model": "cnn1d", "votes": "class"},
        {"teacher_model": "mlp"},
        {"student_model": "grud", "rounds": 1},
        {"teacher_model": "stump", "student_model": "logistic"},
        {"teachers": "dp-sgd"},
    ],
    ids=str,
)
def test_every_model_learns_from_events(pulses, method):
    fedpate.register_model("stump", lambda _: DecisionTreeClassifier(max_depth=2))
    stays, events = pulses
    parts = [stays[:350], stays[350:]]
    run = fedpate.simulate(parts, events=events, label="label", **STUDY, **method)
    assert run.test[0].auroc.value > 0.75


def test_a_plug_in_student_learns_from_events(pulses):
    fedpate.register_model("stump", lambda _: DecisionTreeClassifier(max_depth=2))
    stays, events = pulses
    parts = [stays[:350], stays[350:]]
    run = fedpate.simulate(parts, events=events, label="label", **STUDY, teacher_model="stump")
    assert run.test[0].auroc.low > 0.5  # two splits can read only some of the hours


def test_hospitals_that_share_ids_take_a_file_of_events_each(pulses):
    stays, events = pulses
    settings, other = Settings().with_options(label="label", **STUDY), events.assign(pulse=1.0)
    with pytest.raises(InputError, match="occurs in more than one table"):
        prepare(settings, Observer(), records=[stays, stays], events=events)
    data = prepare(settings, Observer(), records=[stays, stays], events=[events, other]).data
    assert [set(each.hourly.means) == {1} for each in data.hospitals.values()] == [False, True]


def test_a_hospital_maps_its_own_codes_and_units(pulses):
    stays, events = pulses
    settings = Settings().with_options(label="label", **STUDY)
    study = prepare(settings, Observer(), records=stays, events=events).study
    own = pd.DataFrame({"stay": events.stay, "t": events.hours * 60, "HZ": events.pulse / 60})

    def loaded(events, **local):
        sources = Sources(local=local)
        return load_records(stays, study.reading, role="hospital", sources=sources, events=events)

    assert "ids and codes" in check_records(loaded(own), study).faults[0]
    local = {"time_unit": "minutes", "codes": {"pulse": "hz"}}
    assert "another unit" in check_records(loaded(own, **local), study).doubts[0]
    mapped = loaded(own, **local, convert={"hz": {"multiply": 60}})
    np.testing.assert_allclose(mapped.hourly.means, loaded(events).hourly.means, rtol=1e-6)


def test_without_patient_ids_a_row_is_hashed_with_all_of_its_events(pulses):
    """Two stays with one summary but different sequences must not be numbered as copies, and
    the order in which one stay's events name the variables must not move another."""
    stays, events = pulses
    settings = Settings().with_options(label="label", record="stay", window=4, ignore="patient")
    both = events.assign(breaths=events.pulse / 5)
    study = prepare(settings, Observer(), records=stays, events=both).study
    twins = stays[:2].assign(label=1)
    pulse = events[:8].assign(pulse=[70, 80, 90, 85, 90, 80, 70, 85])
    breaths = pulse[::4].rename(columns={"pulse": "breaths"}).assign(breaths=16)

    def teachers(table, own):
        records = load_records(table, study.reading, role="hospital", events=own)
        return Cohort(records, study, Entropy.for_simulation(0)).teacher(10**9)

    with_first = teachers(twins, [breaths[:1], pulse, breaths[1:]])
    assert with_first[1] == teachers(twins[1:], [pulse[4:], breaths[1:]])[0]


def test_the_documented_mimic_study_runs_on_made_up_files_in_its_layout(cli, cohort):
    page = (Path(__file__).parents[2] / "docs/paper-tasks.md").read_text()
    Path("mimic.toml").write_text(page.split("```toml")[1].split("```")[0])
    stays = cohort.stays
    left = stays.admitted + pd.to_timedelta(stays.hours_in_icu, unit="h").dt.round("s")
    ids = {"SUBJECT_ID": stays.patient, "HADM_ID": stays.stay}
    born = stays.admitted - pd.to_timedelta(stays.age * 365 + 99, unit="D")
    people = pd.DataFrame({"SUBJECT_ID": stays.patient, "DOB": born, "GENDER": stays.sex})
    for name, table in {
        "ICUSTAYS": ids | {"INTIME": stays.admitted, "OUTTIME": left},
        "ADMISSIONS": ids
        | {"DEATHTIME": left.where(stays.died == 1), "ETHNICITY": stays.ethnicity},
        "PATIENTS": people.drop_duplicates("SUBJECT_ID"),
    }.items():
        pd.DataFrame(table).to_csv(f"{name}.csv.gz", index=False)
    for name, codes in (("CHARTEVENTS", (211, 220045)), ("LABEVENTS", (50813, 50813))):
        own = cohort.events.query("variable == 'heart_rate' and hours < 2").merge(stays)
        columns = {
            "SUBJECT_ID": own.patient,
            "ITEMID": np.where(own.year < 2009, *codes),
            "CHARTTIME": own.admitted + pd.to_timedelta(own.hours, unit="h").dt.round("s"),
            "VALUE": "see note",
            "VALUENUM": own.value,
        }
        pd.DataFrame(columns).to_csv(f"{name}.csv.gz", index=False)
    status, _, err = cli("simulate", "mimic.toml", "--label=died", "--rounds=1", "--out=run")
    assert status == 0, err
    encoding = read_study(Path("run/study.toml")).encoding
    assert [each.name for each in encoding.events.variables] == ["50813", "heart rate"]
    assert [each.name for each in encoding.static.columns] == ["age", "ETHNICITY", "GENDER"]


def test_meds_files_need_no_more_than_the_label_and_the_patient(pulses, tmp_path):
    stays, events = pulses
    noon = pd.Timestamp("2020-01-01 12:00")
    labels = {"subject_id": stays.index, "prediction_time": noon, "boolean_value": stays.label == 1}
    data = {
        "subject_id": events.index,
        "time": noon - pd.to_timedelta(1 + events.hours, unit="h"),
        "code": "LAB//220045//bpm",
        "numeric_value": events.pulse.astype(np.float32),
    }
    pd.DataFrame(labels).to_parquet(tmp_path / "labels.parquet")
    options = {"label": "boolean_value", "patient": "subject_id", "epsilon": 50, "seed": 0}
    run = fedpate.simulate(
        tmp_path / "labels.parquet", events=pd.DataFrame(data), rounds=1, **options
    )
    assert run.test[0].auroc.value > 0.75
