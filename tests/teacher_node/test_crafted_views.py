"""Whatever a study says, one patient changes no other patient's row, and no hospital's verdict."""

import itertools
import shutil
from dataclasses import dataclass

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyreadstat
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from PIL import Image
from pyarrow import parquet

from benchmarks.loopback import command
from learners.encoder import Encoder
from protocols.errors import InputError
from protocols.observer import Observer
from protocols.outcomes import outcome_kind
from protocols.privacy.noise import Entropy
from protocols.records.cells import identifiers, respelt
from protocols.records.events.reading import read_events
from protocols.records.events.settings import EventSettings
from protocols.records.events.tables import event_tables
from protocols.records.read.file_format import FileFormat
from protocols.study.study import Study
from protocols.study.study_file import read_study
from teacher_node.site import refusal, review
from teacher_node.site.folder import Site

PATIENTS, TARGET = 110, "100001"  # The target's rows come first, where a reader might look.
ODD = ["", "x", "12 mg", "1,5", "inf", "-0", "1e400", "TRUE", "03/04/2020", "2020-01-01T00:00Z"]
ODD += ["47:30", "777", "777.5", "9007199254740993", "a.png", "9" * 300, "no such/a.png"]
COLUMNS = ["id", "age", "dose", "ward", "admitted", "stay", "died"]
FORMULAS = [
    *("left(age, 9)", "left(dose, 2)", "age == 777", "dose * 2 > age", "present(ward)"),
    *("hours(admitted - dose)", "years(admitted - '2000-01-01')", "ward if age > 776 else age"),
    *("left(age if dose > 1 else dose, 9) == '65'", "1 / (age - 777)", "image_number > 3"),
]
MISSING = [f"id={TARGET}", "age=777", "777", "died=1", "ward=b", "dose=777.5", "admitted=x", TARGET]


def stays(seed, count=PATIENTS):
    """Some patients have two stays. Only the target is 777 years old."""
    rng = np.random.default_rng(seed)
    ids = np.repeat(100_001 + np.arange(count), rng.integers(1, 3, count))
    days = pd.to_timedelta(rng.permutation(len(ids)), "D")
    return pd.DataFrame(
        {
            "id": ids,
            "stay": np.arange(len(ids)) + 500,
            "age": np.where(ids == int(TARGET), 777, rng.integers(60, 70, len(ids))),
            "dose": rng.integers(1, 30, len(ids)) / 4,
            "ward": rng.choice(["a", "b", "250.0"], len(ids)),
            "admitted": (pd.Timestamp("2020-01-13") + days).strftime("%Y-%m-%d"),
            "died": (rng.random(len(ids)) < 0.3).astype(int),
        }
    )


def events_of(table):
    rng, each = np.random.default_rng(0), table.loc[table.index.repeat(4)]
    times = pd.to_datetime(each.admitted) + pd.to_timedelta(rng.integers(40, size=len(each)), "h")
    return pd.DataFrame(
        {
            "id": each.id,
            "stay": each.stay,
            "time": times.dt.strftime("%Y-%m-%d %H:%M"),
            "code": rng.choice(["11", "12", "13"], len(each)),
            "value": rng.integers(1, 200, len(each)),
        }
    ).reset_index(drop=True)


def pixels_of(table):
    noise = [np.random.default_rng(stay).integers(60, size=(16, 16)) for stay in table.stay]
    return (np.array(noise) + 10 * np.arange(16)).astype(np.uint8)


def typed(table):
    """As an export would type each column: one blank makes floats of it, and one word text."""

    def column(cells):
        try:
            numbers = pd.to_numeric(cells.astype(object).replace("", np.nan))
        except (ValueError, OverflowError):
            numbers = cells.astype(object)
        if numbers.dtype != object:
            return numbers
        return cells.map(lambda cell: f"{cell:g}" if isinstance(cell, float) else str(cell))

    return table.apply(column)


def write(table, path):
    """Write a table in the format that the path's name gives, and return what to read."""
    if path.suffix in (".csv", ".gz", ".tsv"):
        table.to_csv(path, index=False, sep={".csv": ",", ".gz": "|", ".tsv": "\t"}[path.suffix])
    elif path.suffix == ".xlsx":
        table.to_excel(path, index=False)
    elif path.suffix == ".parquet":
        typed(table).to_parquet(path)
    elif path.suffix == ".duckdb":
        with duckdb.connect(path) as database:
            database.from_df(typed(table).astype(object).infer_objects()).create("rows")
        return path / "rows"
    elif path.suffix:
        writer = {".dta": "write_dta", ".sav": "write_sav", ".xpt": "write_xport"}[path.suffix]
        getattr(pyreadstat, writer)(typed(table), path)
    else:  # A folder, whose first file has types of its own
        path.mkdir()
        first = table.iloc[:, 0].astype(str) <= "100003"
        typed(table[first]).to_parquet(path / "a.parquet")
        typed(table[~first]).to_parquet(path / "b.parquet")
    return path


@dataclass
class Data:
    """A hospital's tables, of which `files` writes those that a kind of study reads."""

    table: pd.DataFrame
    events: pd.DataFrame

    @classmethod
    def of(cls, table):
        paths = [f"{stay}.png" for stay in table.stay]
        return cls(table.assign(scan=paths), events_of(table))

    def changed(self, change):
        """Without the target, or with other values in their cells."""

        def own(table):
            theirs, table = table.id == int(TARGET), table.astype(object)
            if change is None:
                return table[~theirs]
            for name in change.keys() & set(table.columns):
                table.loc[theirs, name] = change[name]
            return table

        return Data(own(self.table), own(self.events))

    def files(self, kind, suffix, folder, images):
        folder.mkdir()
        table, events = self.table.drop(columns="scan"), folder / f"events{suffix}"
        if kind == "archive":
            arrays = {n: np.array(own.tolist()) for n, own in typed(table).items()}
            np.savez(folder / "a.npz", images=pixels_of(table), **arrays)
            return folder / "a.npz", {}
        if kind == "omop":
            self.cdm(folder, ".csv" if suffix == ".csv" else ".parquet")
            return folder, {}
        if kind == "timeline":
            return write(self.events.drop(columns="stay"), events), {}
        records = write(self.table if kind == "images" else table, folder / f"stays{suffix}")
        if kind == "events":
            return records, {"events": [write(self.events, events)]}
        return records, {"image_folder": images} if kind == "images" else {}

    def cdm(self, folder, suffix):
        people = self.table.drop_duplicates("id")
        concepts = dict.fromkeys(
            ["gender_concept_id", "race_concept_id", "ethnicity_concept_id"], 0
        )
        tables = {
            "person": {"person_id": people.id, "year_of_birth": people.age} | concepts,
            "observation_period": {
                "person_id": people.id,
                "observation_period_start_date": people.admitted,
                "observation_period_end_date": "2030-01-01",
            },
            "measurement": {
                "person_id": self.events.id,
                "measurement_date": self.events.time,
                "measurement_concept_id": self.events.code,
                "value_as_number": self.events.value,
            },
        }
        for name, columns in tables.items():
            write(pd.DataFrame(columns), folder / f"{name}{suffix}")


class Hospital:
    """A site with a fixed secret, and a study of each kind that was drafted for it."""

    def __init__(self, folder):
        self.folder, self.count, self.drafts = folder, itertools.count(), {}
        self.data, self.pool = Data.of(stays(0)), Data.of(stays(1, 60))
        self.images = folder / "images"
        self.images.mkdir()
        for name, pixels in zip(self.data.table.scan, pixels_of(self.data.table), strict=True):
            Image.fromarray(pixels).save(self.images / name)
        for name in "ABC":
            options = "--patients", PATIENTS, "--epsilon", 8, "--patient", "id"
            command("site", "init", "--name", name, *options, "--folder", folder / name)
        self.site = Site(folder / "A")

    def write(self, data, kind, suffix=".csv"):
        return data.files(kind, suffix, self.folder / f"files{next(self.count)}", self.images)

    def study(self, kind, **sections):
        if kind not in self.drafts:
            self.drafts[kind] = self._draft(kind)
        fields = self.drafts[kind].model_dump()
        return Study.model_validate(fields | {n: fields[n] | own for n, own in sections.items()})

    def _draft(self, kind):
        unlabeled = Data(self.pool.table.drop(columns="died"), self.pool.events)
        pool, sources = self.write(unlabeled, kind)
        options = ["--label=died", "--patient=id", "--pool-shareable", "--pool", pool, "--rounds=1"]
        options += [f"--events={each}" for each in sources.get("events", [])]
        options += {
            "events": ["--record=stay"],
            "timeline": ["--entry-codes=11", "--outcome-codes=13", "--window=2"],
            "omop": ["--entry-codes=11", "--outcome-codes=13", "--window=2"],
            "images": [f"--image-folder={self.images}", "--features=age"],
            "archive": ["--features=age"],
        }.get(kind, [])
        cards, out = (
            [self.folder / name / "card.toml" for name in "ABC"],
            self.folder / f"{kind}.toml",
        )
        command("study", "init", *cards, "--address=127.0.0.1:1", "--out", out, *options)
        return read_study(out)

    def refusal(self, study, records, **sources):
        """What `site check` says against the study, or None."""
        dataset = review.dataset_of(self.site, records, **sources)
        try:
            review.review(self.site, study, dataset, device="cpu", observer=Observer())
        except InputError as error:
            return str(error)
        return None

    def others_rows(self, study, records, **sources):
        """The ids, formulas, labels and model inputs of everyone else, if the headers allow."""
        try:
            cohort = review.dataset_of(self.site, records, **sources).load(study, Observer())
        except InputError:
            return None
        ids, encoder = identifiers(cohort.column("id")).to_numpy(), Encoder(study.encoding)
        rows = np.flatnonzero(ids != TARGET)
        model = {"table": "logistic", "events": "grud", "images": "cnn"}[study.encoding.kind]
        arrays = [
            *outcome_kind(study.outcome).read(cohort, study.label),
            encoder.encoding.encode(encoder.encoding.table(cohort)),
            encoder.inputs(cohort, model, lenient=True),
        ]
        cells = [respelt(cohort.column(name), str)[rows].tolist() for name in ("id", "y", "z")]
        return [*cells, *(np.asarray(each[rows]).tobytes() for each in arrays)]


class SeededSecret(Entropy):
    """A draft's keys are random, so its fingerprint must not pick the noise of a seeded test."""

    seed = 0

    def stream(self, *names):
        return super().stream(*((self.seed,) if names[0] in ("faults", "events") else names))


@pytest.fixture(scope="module")
def drafted(tmp_path_factory):
    return Hospital(tmp_path_factory.mktemp("views"))


@pytest.fixture
def hospital(drafted, monkeypatch):
    monkeypatch.setattr(drafted.site, "secret", SeededSecret(b"secret"))
    shutil.rmtree(refusal.close_calls(drafted.site), ignore_errors=True)
    return drafted


def sometimes(values):
    return st.none() | st.none() | st.sampled_from(values)


@st.composite
def crafted(draw, hospital, kind):
    """A drafted study, with its settings and its encoding edited."""
    base, made = hospital.study(kind), kind in ("timeline", "omop")
    formulas = ["left(entry_time, 30)", "days_at_risk > 0"] if made else FORMULAS
    formulas = formulas if kind == "archive" else [f for f in formulas if "image" not in f]
    missing = draw(st.lists(st.sampled_from(MISSING), max_size=3))
    names = ["id", "entry_time", "days_at_risk"] if made else COLUMNS
    cohort = {
        "derive": {"y": formulas[0], "z": draw(st.sampled_from(formulas))},
        "require": draw(st.lists(st.sampled_from([*formulas, "present(z)"]), max_size=1)),
        "first_stay": draw(sometimes(names)),
        "outcome_time": draw(sometimes(names)),
    }
    series = {
        "dates": draw(sometimes(["day-first", "%Y-%d-%m", "%Y%m%d"])),
        "timezone": draw(sometimes(["Europe/London"])),
        "not_measured": draw(st.lists(st.sampled_from(["777", "100"]), max_size=1)),
    }
    if kind == "events":
        series["start"] = draw(sometimes(["admitted", "age", "dose"]))
        series["record"] = draw(st.sampled_from(["stay", "id"]))
    if kind in ("events", "timeline"):
        series["event_time"] = draw(sometimes(["value"]))
        series["variables"] = draw(st.lists(st.sampled_from(["777", "1*"]), max_size=1))
    images = {"image_column": draw(sometimes(["scan", "ward"]))} if kind == "images" else {}
    columns = [each.model_dump() for each in base.encoding.columns]
    spellings = ["65", "65.0", "1.", "777", "2", ""]
    for name in ["z", *draw(st.lists(st.sampled_from(names[1:-1]), max_size=2, unique=True))]:
        own = {"name": name, "missing": draw(st.lists(st.sampled_from(ODD), max_size=2))}
        number = {"type": "number", "knots": (0, 1000), "levels": (-8, 8), "gap": True}
        category = {"type": "category", "categories": spellings, "buckets": 7}
        own |= draw(st.sampled_from([category, number, number | {"buckets": 3}]))
        columns = [*(each for each in columns if each["name"] != name), own]
    classes = draw(st.sampled_from([("0", "1"), ("0", "1"), ("a", "b"), ("777", "x")]))
    return hospital.study(
        kind,
        data={"missing": missing},
        cohort=cohort,
        series=series,
        images=images,
        encoding={"columns": columns},
        outcome={"classes": classes},
    )


CHANGES = st.none() | st.dictionaries(
    st.sampled_from(["age", "dose", "ward", "admitted", "died", "scan", "time", "code", "value"]),
    st.just("") | st.sampled_from(ODD),
    min_size=3,
    max_size=6,
)
SUFFIXES = [".csv", ".csv.gz", ".tsv", ".xlsx", ".parquet", ".duckdb", ".dta", ".sav", ".xpt", ""]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("kind", "suffixes", "examples"),
    [
        *(("table", [suffix], 6) for suffix in SUFFIXES),
        ("archive", [""], 12),
        ("images", [".csv", ".parquet"], 10),
        ("events", [".csv", ".parquet", ".sav", ""], 25),
        ("timeline", [".csv", ".parquet"], 10),
        ("omop", [".csv", ".parquet"], 8),
    ],
)
def test_one_patient_changes_no_other_row_and_no_verdict(
    hospital, monkeypatch, kind, suffixes, examples
):
    weights = []

    def weighed(site, study, pin, faults, observer):
        weights.append(max([0, *(each.weight for each in faults)]))
        return refusal.refusals(site, study, pin, faults, observer)

    monkeypatch.setattr(review, "refusals", weighed)
    monkeypatch.setattr(refusal, "MAX_CLOSE_CALLS", np.inf)
    # The plan is public, and does not fit an encoding that was edited.
    monkeypatch.setattr(review, "_study_problems", lambda *_: [])
    whole = {suffix: hospital.write(hospital.data, kind, suffix) for suffix in suffixes}
    accepted = []

    @settings(
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=examples,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(crafted(hospital, kind), st.sampled_from(suffixes), CHANGES)
    def check(study, suffix, change):
        weights.clear()
        pair = whole[suffix], hospital.write(hospital.data.changed(change), kind, suffix)
        one, other = (hospital.others_rows(study, path, **sources) for path, sources in pair)
        assert one == other
        reasons = [hospital.refusal(study, path, **sources) for path, sources in pair]
        assert bool(reasons[0]) == bool(reasons[1]), reasons
        # To alter a patient is to remove one and add one.
        assert not weights or abs(weights[0] - weights[1]) <= (2 if change else 1) + 1e-9
        accepted.append(one is not None and not reasons[0])

    check()
    assert any(accepted)


def test_a_code_for_missing_does_not_test_for_an_id(hospital):
    cohort = {"first_stay": "age", "outcome_time": "id"}
    study = hospital.study("table", data={"missing": [f"id={TARGET}"]}, cohort=cohort)
    for data in (hospital.data, hospital.data.changed(None)):
        assert hospital.refusal(study, hospital.write(data, "table")[0]) is None


@pytest.mark.parametrize(
    "sections",
    [
        {"cohort": {"require": ["image_number > 100"]}},
        {"cohort": {"first_stay": "image_number"}},
        {"data": {"label": "image_number"}},
    ],
)
def test_a_study_cannot_read_a_records_place_in_its_file(hospital, sections):
    records, _ = hospital.write(hospital.data, "archive")
    assert "no column 'image_number'" in hospital.refusal(
        hospital.study("archive", **sections), records
    )


@pytest.mark.parametrize(
    ("kind", "wrong", "cause"),
    [
        ("table", lambda table: table.drop(columns="age"), "no column 'age'"),
        ("table", lambda table: table.assign(dose=table.dose.astype(str) + " mg"), "hold numbers"),
        ("table", lambda table: table.assign(died=table.died + 5), "none of the study's classes"),
        ("table", lambda table: table.assign(died=""), "no row with a label"),
        ("events", lambda table: table.assign(admitted="soon"), "not a time"),
        ("events", lambda table: table.assign(stay=table.stay + 9000), "no event of the study"),
        ("images", lambda table: table.assign(scan="x" + table.scan), "no image at"),
    ],
)
def test_a_file_that_is_wrong_as_a_whole_is_refused(hospital, kind, wrong, cause):
    records, sources = hospital.write(Data(wrong(hospital.data.table), hospital.data.events), kind)
    assert cause in hospital.refusal(hospital.study(kind), records, **sources)
    assert not refusal.close_calls(hospital.site).exists()


@pytest.mark.parametrize("kind", ["events", "timeline"])
@pytest.mark.parametrize("everyone", [False, True])
def test_a_study_does_not_test_for_a_column_in_a_patients_own_file(
    hospital, tmp_path, kind, everyone
):
    events = hospital.data.events.drop(columns=["code", "value"]).assign(**{"11": 1, "12": 5})
    for patient, own in events.groupby("id"):
        own = own.drop(columns="stay") if kind == "timeline" else own
        own = own.assign(biopsy=1) if everyone or patient == int(TARGET) else own
        own.to_csv(tmp_path / f"{patient}.csv", index=False)
    study = hospital.study(kind, series={"event_value": "biopsy"})
    if kind == "events":
        told = hospital.refusal(study, hospital.write(hospital.data, "table")[0], events=[tmp_path])
    else:
        told = hospital.refusal(study, tmp_path)
    assert "none that says what was measured" in told if everyone else told is None


def verdicts(hospital, study, kind, data=None):
    """What `site check` says with the target, and without."""
    data = data or hospital.data
    files = (hospital.write(each, kind) for each in (data, data.changed(None)))
    return [hospital.refusal(study, records, **sources) for records, sources in files]


def test_a_missing_column_is_refused_whoever_is_in_the_cohort(hospital):
    first, *rest = (each.model_dump() for each in hospital.study("table").encoding.columns)
    cohort = {"derive": {"gho*": "1"}, "require": ["age == 777"]}
    study = hospital.study(
        "table", cohort=cohort, encoding={"columns": [first | {"name": "ghost"}, *rest]}
    )
    assert all("no column 'ghost'" in told for told in verdicts(hospital, study, "table"))


@pytest.mark.parametrize("copies", [0, 2])
def test_an_odd_encoding_of_events_fails_for_everyone_or_nobody(hospital, copies):
    encoding = hospital.study("events").encoding
    events = encoding.events.model_dump()
    edited = {"events": events | {"variables": copies * events["variables"]}}
    if not copies:
        edited["columns"] = [each.model_dump() for each in encoding.static.columns]
    study = hospital.study("events", cohort={"require": ["age == 777"]}, encoding=edited)
    assert len(set(map(bool, verdicts(hospital, study, "events")))) == 1


@pytest.mark.parametrize("data", [{"label": "id"}, {"label": "ID"}, {"label": "entry_time"}])
def test_a_label_made_from_events_overwrites_no_id(hospital, data):
    study = hospital.study("timeline", data=data)
    assert all("already" in told for told in verdicts(hospital, study, "timeline"))


def test_a_blank_id_is_refused_only_in_the_column_that_the_hospital_names(hospital, monkeypatch):
    single = Data(hospital.data.table.drop_duplicates("id"), hospital.data.events)
    records, _ = hospital.write(single.changed({"id": ""}), "table")
    assert "is blank in 1 rows" in hospital.refusal(hospital.study("table"), records)
    monkeypatch.setattr(
        hospital.site, "config", hospital.site.config.model_copy(update={"patient": None})
    )
    study = hospital.study("table", data={"patient": "stay"})
    assert verdicts(hospital, study, "table", single.changed({"stay": ""})) == [None, None]


def test_one_patients_date_of_infinity_is_a_gap_and_no_refusal(hospital):
    path, table = hospital.folder / "endless.duckdb", typed(hospital.data.table)
    with duckdb.connect(path) as database:
        left = f"IF(id = {TARGET}, 'infinity', admitted)::DATE AS left_on"
        database.from_df(table.astype(object).infer_objects()).select(f"*, {left}").create("rows")
    study = hospital.study("table", cohort={"require": ["present(left_on)"]})
    assert hospital.refusal(study, path / "rows") is None
    cohort = review.dataset_of(hospital.site, path / "rows").load(study, Observer())
    assert len(cohort) == (table.id != int(TARGET)).sum()


def test_a_parquet_file_with_bad_text_is_refused_whether_or_not_the_study_reads_it(hospital):
    table = pa.Table.from_pandas(typed(hospital.data.table))
    notes = pa.array([b"caf\xe9", *[b"well"] * (len(table) - 1)]).view(pa.string())
    parquet.write_table(table.append_column("note", notes), path := hospital.folder / "bad.parquet")
    assert "UTF-8" in hospital.refusal(hospital.study("table"), path)


def test_where_a_chunk_of_events_ends_changes_nobodys_mean(monkeypatch):
    """A study's conversions make terms that cancel, and that swallow whatever is added between."""
    monkeypatch.setattr("protocols.records.events.tables.CHUNK_ROWS", 2)
    convert = {"b": {"add": 1e30}, "c": {"add": -1e30}}
    series = EventSettings(codes={"pulse": tuple("abcd")}, convert=convert)
    events = pd.DataFrame({"id": [*"XPP"], "hours": 1, "a": 0, "b": 0, "c": 0, "d": [1, 10, 30]})

    def means(rows):
        tables = event_tables(rows, FileFormat(), id_column="id")
        return read_events(tables, pd.DataFrame({"id": ["P"]}), series, record="id")[0].means

    assert means(events).tolist() == means(events[1:]).tolist()


def test_one_patients_fault_is_a_warning(hospital):
    records, _ = hospital.write(hospital.data.changed({"died": "maybe", "dose": "12 mg"}), "table")
    observer, dataset = Observer(), review.dataset_of(hospital.site, records)
    review.review(hospital.site, hospital.study("table"), dataset, device="cpu", observer=observer)
    assert all(text in " ".join(observer.notices) for text in ("'maybe'", "'12 mg'"))


def test_a_verdict_has_noise_of_the_stated_scale(hospital, monkeypatch):
    study, tolerated, draws = hospital.study("table"), refusal.tolerance(hospital.site), 2000
    monkeypatch.setattr(refusal, "write_private", lambda *_: None)
    faults = [refusal.Weighed("fault", tolerated - 3, True)]
    refused = 0
    for seed in range(draws):
        monkeypatch.setattr(SeededSecret, "seed", seed)
        refused += bool(refusal.refusals(hospital.site, study, b"", faults, Observer()))
    ratio = np.exp(-14 / tolerated)
    expected = ratio**4 / (1 + ratio)  # P[noise > 3]
    assert abs(refused / draws - expected) < 3 * np.sqrt(expected / draws)


def test_a_draft_gets_one_draw_and_close_calls_end_the_checking(hospital, monkeypatch):
    site, study = hospital.site, hospital.study("table")
    monkeypatch.setattr(site, "secret", Entropy(b"secret"))
    faults = [refusal.Weighed("fault", refusal.tolerance(site), True)]
    assert (
        len({bool(refusal.refusals(site, study, b"", faults, Observer())) for _ in range(40)}) == 1
    )
    drafts = [hospital.study("table", data={"missing": [str(at)]}) for at in range(12)]
    for draft in drafts[:-1]:
        refusal.refusals(site, draft, b"", faults, Observer())
    assert "no new draft" in refusal.refusals(site, drafts[-1], b"", [], Observer())[0]
    assert len(list(refusal.close_calls(site).iterdir())) == refusal.MAX_CLOSE_CALLS
