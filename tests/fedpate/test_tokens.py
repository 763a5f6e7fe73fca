"""Codes and notes, from the records to predictions, the report and an export."""

import sqlite3
from contextlib import closing

import numpy as np
import pandas as pd
import pytest
from scipy import special
from sklearn.metrics import roc_auc_score

import fedpate
from protocols.errors import InputError
from protocols.study.methods.tokens import TokenVotes
from student.export.computation import computation
from student.export.dialects import DIALECTS
from student.export.sql import to_sql
from tests.coded import FAMILY, UNSEEN, code_list, coded, coded_pool
from tests.cohorts import Federation, simulation
from tests.databases import SERVERS, NotInstalledError
from tests.student.test_export import in_onnxruntime, in_sqlite

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TRAIN, POOL, TEST = coded(3000), coded_pool(), coded(1500, seed=1, first_id=500_000)
#: Skellam noise is sent without copies, which makes these small studies several times quicker.
QUICK = {"hospitals": 2, "mechanism": "skellam", "seed": 0, "patient": "patient", "label": "died"}


def simulate(train=TRAIN, pool=POOL, **options):
    return fedpate.simulate(train, pool=pool, **QUICK | options)


def shift(student, **cells):
    """The mean change in the log odds when every test record is given these cells."""
    usual = TEST.assign(dx1="A00.1", dx2="A00.2", note="stablea lunga well")
    before, after = (student.predict_proba(each)[:, 1] for each in (usual, usual.assign(**cells)))
    return (special.logit(after) - special.logit(before)).mean()


@pytest.fixture(scope="module")
def run():
    return simulate(text="note")


@pytest.fixture(scope="module")
def listed(tmp_path_factory):
    """A run on a list of codes, with a dictionary, and its student."""
    folder = tmp_path_factory.mktemp("listed")
    code_list(TRAIN, POOL, TEST).to_csv(folder / "dx.csv", index=False)
    others = "".join(f"Q{n},Other\n" for n in range(30_000))
    (folder / "icd.csv").write_text(f"code,meaning\n{UNSEEN},On a <b>ventilator\n{others}")
    files = {"code_lists": [folder / "dx.csv"]}
    run = simulate(
        ignore=["dx?", "note"], dictionary=folder / "icd.csv", out=folder / "run", **files
    )
    return run, fedpate.load_student(folder / "run", **files)


def test_the_student_learns_words_families_and_a_code_that_the_pool_lacks(run):
    assert shift(run.student, dx1=UNSEEN) > 1.2
    assert shift(run.student, dx2=f"{FAMILY}.777") > 1
    assert shift(run.student, note="stablea lunga SEPSIS") > 1
    assert shift(run.student, note="stablea lunga no sepsis") < 0.5


def test_the_report_names_only_public_tokens(run):
    names = run.tokens.set_index("token")["weight"]
    assert names[f"{FAMILY.lower()}…"] > 0 and names.filter(like="sepsi").max() > 0
    assert "" in names.index[:5] and UNSEEN.lower() not in run.report.html().lower()
    assert len(names) < 15, "most tokens here are noise"
    assert run.effects["column"].unique().tolist() == ["age"]
    assert any("notes in 'note' are not protected" in each for each in run.notices)


def test_a_dictionary_names_the_code_that_fills_a_bucket_and_no_other(listed):
    run, student = listed
    assert run.tokens.set_index("token")["meaning"][f"dx {UNSEEN.lower()}"] == "On a <b>ventilator"
    assert "Other" not in set(run.tokens["meaning"]) and "&lt;b&gt;ventilator" in run.report.html()
    best = 2.5 * (TEST.dx1 == UNSEEN) + 2 * TEST.dx2.str.startswith(FAMILY) + TEST.age / 20
    found = roc_auc_score(TEST.died, student.predict_proba(TEST)[:, 1])
    assert found - 0.5 > 0.9 * (roc_auc_score(TEST.died, best) - 0.5)


def as_meds(table, folder):
    """Write the patients as a folder of MEDS, and return the options that read it."""
    codes = code_list(table).assign(time="2019-06-01", code=lambda own: "ICD10CM//" + own.dx)
    entered = table.assign(time="2020-01-01", code="ADMISSION")
    died = table[table.died == 1].assign(time="2020-02-01", code="RELAPSE")
    events = pd.concat([codes, entered, died]).rename(columns={"patient": "subject_id"})
    events = events[["subject_id", "code"]].assign(
        time=pd.to_datetime(events.time), numeric_value=np.nan
    )
    for name in ("data", "metadata"):
        (folder / name).mkdir(parents=True)
    events.to_parquet(folder / "data/0.parquet")
    listed = {"code": [f"ICD10CM//{UNSEEN}"], "description": "Ventilator"}
    pd.DataFrame(listed).to_parquet(dictionary := folder / "metadata/codes.parquet")
    cohort = {"entry_codes": "ADMISSION", "outcome_codes": "RELAPSE"}
    return cohort | {"patient": "subject_id", "dictionary": dictionary}


def as_omop(table, folder):
    """The same for a folder of OMOP's tables."""
    people, codes = table.patient.to_frame("person_id"), code_list(table)
    concepts = 4_000_000 + codes.dx.map(lambda code: int(code.replace(".", ""), 36))
    conditions = [
        pd.DataFrame({"person_id": ids, "condition_concept_id": own, "condition_start_date": day})
        for ids, own, day in (
            (codes.patient, concepts, "2019-06-01"),
            (table.patient, 1, "2020-01-01"),
            (table.patient[table.died == 1], 2, "2020-02-01"),
        )
    ]
    tables = {
        "person": people.assign(
            year_of_birth=1960, gender_concept_id=0, race_concept_id=0, ethnicity_concept_id=0
        ),
        "observation_period": people.assign(
            observation_period_start_date="2000-01-01", observation_period_end_date="2024-01-01"
        ),
        "condition_occurrence": pd.concat(conditions),
    }
    folder.mkdir()
    for name, own in tables.items():
        own.to_csv(folder / f"{name}.csv", index=False)
    (dictionary := folder / "CONCEPT.csv").write_text(
        "concept_id\tconcept_name\tdomain_id\n"
        '7\t"Ecstasy" poisoning\tCondition\n8\t5" needle\tDevice\n'
        f"{4_000_000 + int(UNSEEN.replace('.', ''), 36)}\tVentilator\tCondition\n"
    )
    return {"entry_codes": 1, "outcome_codes": 2, "patient": "person_id", "dictionary": dictionary}


@pytest.mark.parametrize("written", [as_meds, as_omop])
def test_a_code_that_the_pool_lacks_is_learnt_from_meds_and_omop(written, tmp_path):
    train, pool, test = (tmp_path / name for name in ("train", "pool", "test"))
    written(POOL.assign(died=0), pool), written(TEST, test)
    run = simulate(train, pool, lookback="1 year", follow_up="90 days", **written(TRAIN, train))
    assert "Ventilator" in set(run.tokens["meaning"][:5])
    risks, has = run.student.predict_proba(test)[:, 1], TEST.dx1 == UNSEEN
    assert risks[has].mean() > risks[~has].mean() + 0.25


def test_one_patients_name_is_in_no_request_reply_or_output(tmp_path):
    name, table = "zebedeequarlington", coded(600)
    table.loc[0, ["note", "dx1", "died"]] = f"Seen with {name}. " * 50, name, 1
    prepared = simulation(
        {"A": table[:300], "B": table[300:]}, unlabeled=POOL, text="note", epsilon=30
    )
    federation = Federation(prepared)
    federation.run().save(tmp_path / "run")
    replies = [reply for each in list(federation.requests) for reply in federation.exchange(each)]
    files = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert (tmp_path / "run/tokens.csv").is_file() and len(replies) > 40
    for data in (*federation.requests, *replies, *files):
        assert not any(
            name[:7].encode(each) in data for each in ("utf-8", "utf-16-le", "utf-32-le")
        )
    assert not any(b"sepsis" in each for each in federation.requests), "nor any word of the pool"


@pytest.mark.parametrize(
    "options",
    [
        {"votes": "rank", "warm_rounds": 0},
        {"bounds": (0, 1)},
        {"duration": "days", "horizons": 10},
        {"label": "state", "ignore": "died"},
    ],
    ids=["the ensemble", "a number", "a time to an event", "three classes"],
)
def test_words_alone_teach_every_method_and_outcome(options):
    septic = TEST.note.str.endswith("Sepsis.")
    state = np.where(TRAIN.died, "worse", np.where(TRAIN.index % 2, "better", "same"))
    train = TRAIN.assign(days=np.where(TRAIN.died, 1 + TRAIN.index % 9, 20), state=state)
    student = simulate(train, text="note", features="note", **options).student
    assert roc_auc_score(septic, student.scores(TEST)[:, -1]) > 0.95


def test_a_column_of_codes_gets_more_budget_the_more_patients_can_use_it():
    def share(patients):
        labs = {f"lab{at}": np.random.default_rng(at).normal(size=patients) for at in range(20)}
        table = coded(patients).drop(columns=["dx2", "note"]).assign(**labs)
        study = simulation({"A": table[300:]}, unlabeled=table[:300].drop(columns="died")).study
        return sum(1 / each.variance(1, 1) for each in study.steps(TokenVotes).values())

    assert share(20_000) > 2 * share(1_000)


def test_codes_that_do_not_matter_get_no_weight():
    run = simulate(TRAIN.assign(died=np.random.default_rng(0).permutation(TRAIN.died)), epsilon=30)
    assert run.tokens is None and shift(run.student, dx1=UNSEEN) == 0
    assert any("do not show that any code" in each for each in run.notices)
    assert any("looks like free text" in each and "--text 'note'" in each for each in run.notices)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"text": "letter"}, "matches no column"),
        ({"text": "patient"}, "names an id"),
        ({"text_encoder": "minilm"}, "Name one"),
        ({"text": "note", "queries": "synthetic"}, "needs --queries pool"),
        ({"dictionary": "absent.csv"}, "absent.csv"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        simulate(**options)


def test_a_table_without_the_notes_is_refused_and_so_is_their_export(run, tmp_path):
    with pytest.raises(InputError, match="'note'"):
        run.student.predict(TEST.drop(columns="note"))
    with pytest.raises(InputError, match="cannot read notes"):
        fedpate.export(run.student, tmp_path / "student.sql")


def test_columns_of_codes_export_to_sql_and_onnx(tmp_path):
    student, table = simulate(ignore="note").student, TEST[:200].drop(columns="note")
    table.loc[:3, "dx2"] = [f" {UNSEEN.lower()}", None, table.dx1[2], "250.0"]
    for kind in ("sql", "onnx"):
        fedpate.export(student, tmp_path / kind, format=kind)
    expected = student.predict_proba(table)[:, 1]
    for found in (
        in_sqlite((tmp_path / "sql").read_text(), table),
        in_onnxruntime(str(tmp_path / "onnx"), table),
    ):
        np.testing.assert_allclose(found["p_1"], expected, atol=1e-9)


def test_a_list_of_codes_exports_to_sql(listed, tmp_path):
    student, table = listed[1], TEST[["patient", "age"]][:200]
    fedpate.export(student, tmp_path / "student.sql")
    codes = code_list(TEST, TEST[:9]).rename(columns={"dx": "code"})
    with closing(sqlite3.connect(":memory:")) as database:
        table.to_sql("records", database, index=False)
        codes.to_sql("codes", database, index=False)
        found = pd.read_sql((tmp_path / "student.sql").read_text(), database)
    np.testing.assert_allclose(found["p_1"], student.predict_proba(table)[:, 1], atol=1e-9)


def test_a_list_of_codes_beside_a_column_of_codes_exports_to_sql(tmp_path):
    listed = pd.concat([TRAIN, POOL])[["patient", "dx1"]].rename(columns={"dx1": "icd"})
    listed.to_csv(tmp_path / "codes.csv", index=False)
    run = simulate(ignore=["note", "dx1"], code_lists=[tmp_path / "codes.csv"])
    assert fedpate.export(run.student, tmp_path / "student.sql").difference < 1e-9


@pytest.mark.parametrize("dialect", SERVERS)
def test_a_list_of_codes_in_a_server(listed, dialect):
    student, table = listed[1], TEST[["patient", "age"]][:50]
    try:
        with SERVERS[dialect]() as server:
            server.load(code_list(TEST[:50]).rename(columns={"dx": "code"}))
            server.run("ALTER TABLE records RENAME TO codes;")
            server.load(table)
            found = server.query(to_sql(computation(student), DIALECTS[dialect], ["patient"]))
    except NotInstalledError as error:
        pytest.skip(str(error))
    expected = student.predict_proba(table)[:, 1]
    np.testing.assert_allclose(found.sort_values("patient")["p_1"], expected, atol=1e-9)
