"""Studies of waveforms, volumes and vectors."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from sklearn.metrics import roc_auc_score

import fedpate
from learners.encoder import Encoder
from protocols.errors import InputError
from protocols.records.arrays.fitting import fit_arrays
from protocols.records.arrays.stored import Arrays
from protocols.records.encode.study import Encoding
from protocols.records.faults import raise_faults
from student.graded import head_start
from tests.cohorts import Federation, honest_requests, simulation, with_table
from tests.teacher_node.test_one_patient import assert_charged

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
STUDY = {"seed": 0, "epsilon": 50, "rounds": 2, "hospitals": 2}


@pytest.fixture(autouse=True)
def brief_head_start(monkeypatch):
    monkeypatch.setattr(head_start, "STEPS", 150)


def spikes(count, seed, shape=(2, 80)):
    """Noise in microvolts. The ill have one spike, anywhere."""
    rng = np.random.default_rng(seed)
    ill, values = rng.integers(2, size=count), rng.normal(500, 100, (count, *shape))
    flat = values.reshape(count, -1)
    flat[np.arange(count), rng.integers(flat.shape[1], size=count)] += 900 * ill
    return values.astype(np.float32), ill


def trained(shape=(2, 80), **options):
    values, ill = spikes(300, 0, shape)
    records = fedpate.array_records(values, labels=ill, patient=np.arange(300) // 2)
    return fedpate.simulate(records, pool=spikes(100, 1, shape)[0], **STUDY | options)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 80), {"student_model": "cnn1d"}),
        ((80, 2), {"votes": "rank"}),
        ((6, 5, 7), {}),
    ],
    ids=["cnn1d", "an ensemble, with the leads last", "volumes"],
)
def test_a_student_learns_from_arrays_and_survives_saving(shape, options, tmp_path):
    run = trained(shape, **options)
    run.save(tmp_path / "run")
    values, ill = spikes(100, 2, shape)
    risks = fedpate.load_student(tmp_path / "run").predict_proba(values)
    np.testing.assert_allclose(risks, run.student.predict_proba(fedpate.array_records(values)))
    assert roc_auc_score(ill, risks[:, 1]) > 0.9


def test_a_network_stands_in_for_the_summaries_and_leaves_the_other_columns(monkeypatch):
    values, spiked = spikes(600, 0)
    old = np.arange(600) % 3 == 0
    records = fedpate.array_records(values[:500], labels=(spiked | old)[:500], old=old[:500])
    pool = fedpate.array_records(values[500:], old=old[500:])
    monkeypatch.setattr("student.graded.network_fit.best_rounds", lambda _: (slice(0, 1), 1.0))
    student = fedpate.simulate(records, pool=pool, student_model="cnn1d", **STUDY).student
    names = np.array(student.description.encoding.names)
    assert set(names[student.model.base.rows[1, 1 : 1 + len(names)] != 0]) <= {*names[:2]}
    risks = student.predict_proba(pool)[:, 1]
    for others, cause in ((old, spiked), (spiked == 1, old)):
        assert roc_auc_score(cause[500:][~others[500:]], risks[~others[500:]]) > 0.9


def test_one_patients_wild_waveforms_move_no_release_by_more_than_is_charged():
    def records(values, first=0):
        ids = np.arange(first, 120) // 2
        return fedpate.array_records(values[first:], died=ill[first:], patient=ids)

    values, ill = spikes(120, 0)
    values[0], values[1, 0] = 3e38, np.nan
    pool = spikes(50, 1)[0]
    prepared = simulation(
        dict.fromkeys("AB", records(values)), unlabeled=pool, student_model="cnn1d", rounds=1
    )
    parties = Federation(prepared), Federation(with_table(prepared, "A", records(values, 2)))
    moves = [
        (step, parties[0].total(request) - parties[1].total(request))
        for step, request in zip(prepared.study.plan, honest_requests(prepared), strict=True)
    ]
    assert any(moved.any() for step, moved in moves if step.kind == "network votes")
    for step, moved in moves:
        assert_charged(step.release, moved)


def test_a_plug_in_gets_the_arrays_as_they_are():
    seen = []

    class Peak(torch.nn.Linear):
        def forward(self, volumes):
            seen.append(volumes)
            return super().forward(volumes.flatten(1).amax(1, keepdim=True) / 500)

    fedpate.register_model("peak", lambda architecture: Peak(1, architecture.outputs))
    run = trained((3, 4, 5), teacher_model="peak", votes="class", rounds=1, warm_rounds=0)
    values = spikes(7, 2, (3, 4, 5))[0]
    run.student.predict_proba(values)
    np.testing.assert_array_equal(seen[-1], values)


def test_columns_of_lists_are_read_beside_the_other_columns(cli):
    values, ill = spikes(500, 0)
    lists = pd.ArrowDtype(pa.list_(pa.float32(), 80))
    leads = {name: pd.array(values[:, at].tolist(), lists) for at, name in enumerate(["I", "II"])}
    table = pd.DataFrame(leads | {"age": np.arange(500) % 70, "ill": ill})
    table.to_parquet("ecg.parquet")
    words = ["ecg.parquet", "--label=ill", "--epsilon=50", "--rounds=2", "--seed=0", "--out=run"]
    assert cli("simulate", *words)[0] == 0
    encoding = fedpate.load_student("run").description.encoding
    assert encoding.arrays.shape == (2, 80)
    assert [column.name for column in encoding.static.columns] == ["age"]
    assert cli("predict", "run", "ecg.parquet", "--out=p.csv")[0] == 0
    assert roc_auc_score(ill, pd.read_csv("p.csv").p_1) > 0.9
    np.savez("ecg.npz", arrays=values, age=table.age.to_numpy())
    assert cli("predict", "run", "ecg.npz", "--out=q.csv")[0] == 0
    np.testing.assert_array_equal(pd.read_csv("q.csv").p_1, pd.read_csv("p.csv").p_1)


@pytest.mark.parametrize(("lengths", "shape"), [((200, 200), (2, 200)), ((300, 7), (307,))])
def test_every_entry_of_a_column_of_vectors_is_a_feature(lengths, shape):
    rng = np.random.default_rng(0)
    columns = {n: pd.Series(list(rng.normal(size=(30, lengths[at])))) for at, n in enumerate("ab")}
    encoding = fit_arrays(Arrays.of_columns(columns), "The pool")
    assert (encoding.shape, encoding.cells) == (shape, shape[-1:])


def test_no_array_changes_what_a_model_reads_of_another():
    values = spikes(40, 0)[0]
    encoding = fit_arrays(Arrays.of(values), "The pool")
    wild = [[[np.inf, np.nan, 1e300, -1e30] * 20] * 2, [[1.0], [2.0, 3.0]], "text", None, 4]
    beside = Arrays.of_columns({"ecg": pd.Series([*wild, *values[:3]], dtype=object)})
    for read in (encoding.folded, encoding.values, lambda each: encoding.summary(each).to_numpy()):
        np.testing.assert_array_equal(read(beside)[len(wild) :], read(Arrays.of(values))[:3])
        assert np.isfinite(read(beside)).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [(lambda values: values / 1000, "units"), (lambda values: values.mT, r"shape \(80, 2\)")],
)
def test_arrays_unlike_the_pool_are_refused(change, message):
    values = spikes(40, 0)[0] - 500
    encoder = Encoder(Encoding(arrays=fit_arrays(Arrays.of(values), "The pool")))
    with pytest.raises(InputError, match=message):
        raise_faults(encoder.check(fedpate.array_records(change(values))).found)


def test_arrays_of_different_shapes_are_refused():
    with pytest.raises(InputError, match="one shape"):
        fedpate.array_records([np.zeros((2, 5)), np.zeros((2, 6))])


@pytest.mark.parametrize("made", [fedpate.array_records, fedpate.image_records])
@pytest.mark.parametrize("ids", [np.arange(2), 7, np.zeros((3, 1, 1))])
def test_a_column_that_does_not_fit_the_records_is_refused(made, ids):
    with pytest.raises(InputError, match=r"subject has the shape .* one entry a record"):
        made(np.zeros((3, 16, 16)), subject=ids)
