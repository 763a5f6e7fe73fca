"""A network learns from graded votes as a correction to the linear student."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score
from sklearn.tree import DecisionTreeClassifier

from aggregator.journal import Journal
from learners import plugins
from learners.architecture import Architecture
from learners.model import Model
from protocols.errors import InputError
from protocols.records.encode.study import Encoding
from protocols.study.methods.networks import NetworkVotes
from protocols.study.request import RefusedError, Request
from student.graded.network_fit import NetworkFit, Verdict, best_rounds
from student.student import Student
from student.tasks import task_of
from tests import cohorts
from tests.aggregator.test_resuming import interrupted
from tests.cohorts import Federation, altered, honest_requests, simulation


def three_way(rows, seed):
    """No sum of splines and pairs comes near this logit."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((rows, 3)).round(2)
    died = rng.logistic(size=rows) < 3 * x.prod(axis=1) - 0.5
    return pd.DataFrame(x, columns=list("abc")).assign(died=died.astype(int))


@pytest.fixture(autouse=True)
def own_models(monkeypatch):
    def tanh(model):
        layers = torch.nn.Linear(model.features, 32), torch.nn.Tanh()
        return torch.nn.Sequential(*layers, torch.nn.Linear(32, model.outputs))

    registered = {"tanh": tanh, "tree": lambda _: DecisionTreeClassifier(max_depth=2)}
    monkeypatch.setattr(plugins, "_registered", registered)


@pytest.mark.parametrize("options", [{"student_model": "mlp"}, {"teacher_model": "tanh"}])
def test_a_network_adds_what_the_linear_student_misses(tmp_path, options):
    prepared = simulation(
        {"A": three_way(2500, 0), "B": three_way(2500, 1)},
        unlabeled=three_way(600, 2).drop(columns="died"),
        **options | {"patient": None, "epsilon": 10, "rounds": 5},
    )
    run, test = Federation(prepared).run(), three_way(2000, 3)
    run.save(tmp_path / "run")
    student = Student.load(tmp_path / "run")
    linear = student.model.base.scores(student.encoder.inputs(student.read(test)))
    assert roc_auc_score(test.died, linear) < 0.6
    assert roc_auc_score(test.died, student.predict_proba(test)[:, 1]) > 0.72
    assert run.privacy.epsilon <= 10 and (run.labels.question == "network").sum() == 15


def test_a_network_that_adds_nothing_is_left_out():
    run = Federation(simulation(student_model="mlp", rounds=5)).run()
    model, inputs = run.student.model, run.student.encoder.inputs(run.pool)
    assert model.architecture.name == "mlp" and model.share == 0
    np.testing.assert_array_equal(model.scores(inputs), model.base.scores(inputs))
    assert any("leaves its correction out" in notice for notice in run.notices)


def test_judges_keep_the_best_rounds_and_only_a_clear_gain():
    def verdicts(*slopes):
        return [Verdict(slope, 400, 1, 1, dispersion=1) for slope in slopes]

    rounds, share = best_rounds(verdicts(0, 0, 0, 200, 200, 100, -50, -50))
    assert rounds == slice(3, 5) and share == pytest.approx(0.467, abs=0.002)
    assert best_rounds(verdicts(900))[1] == 1
    assert best_rounds(verdicts(45, -300))[1] == best_rounds([])[1] == 0


@pytest.mark.parametrize(
    ("options", "votes", "teacher"),
    [
        ({"student_model": "mlp", "votes": "graded"}, "graded", "mlp"),
        ({"teacher_model": "mlp", "student_model": "tanh"}, "graded", "tanh"),
        ({"teacher_model": "mlp", "student_model": "tree"}, "graded", "mlp"),
        ({"student_model": "tree"}, "graded", "logistic"),
        ({"student_model": "mlp", "delta": 0}, "graded", "logistic"),
        ({"teacher_model": "mlp", "delta": 0}, "rank", "mlp"),
        ({"teacher_model": "tree", "student_model": "mlp"}, "rank", "tree"),
        ({"teacher_model": "mlp", "votes": "class"}, "class", "mlp"),
    ],
)
def test_graded_votes_teach_whichever_named_model_can_learn_from_them(options, votes, teacher):
    study = simulation(**options).study
    assert (study.method.votes, study.method.teacher_model) == (votes, teacher)
    taught = any(isinstance(step, NetworkVotes) for step in study.plan)
    assert taught == (votes == "graded" and teacher != "logistic")


def test_teachers_without_gradients_cannot_cast_graded_votes():
    with pytest.raises(InputError, match="'tree' cannot cast graded votes"):
        simulation(teacher_model="tree", votes="graded")


@pytest.mark.parametrize(
    ("outcome", "options"),
    [
        (cohorts.timed, {"duration": "days", "horizons": 30}),
        (cohorts.stays, {"label": "stay", "bounds": (0, 30)}),
    ],
)
def test_a_network_learns_any_tasks_loss(outcome, options):
    tables = {n: outcome(cohorts.patients(400, seed=at)) for at, n in enumerate("AB")}
    run = Federation(simulation(tables, student_model="mlp", epsilon=10, **options)).run()
    predicted = run.student.predictions(cohorts.pool()).iloc[:, 0]
    assert np.corrcoef(predicted, cohorts.pool().age)[0, 1] > 0.5


def test_a_resumed_study_sends_the_requests_that_an_undisturbed_one_does(tmp_path):
    whole, broken = (Federation(simulation(student_model="mlp")) for _ in "ab")
    interrupted(broken, tmp_path / "journal", len(whole.study.plan) - 5)
    whole.run()
    broken.run(Journal(broken.study, tmp_path / "journal"))
    sent = [[Request.from_bytes(r).content for r in each.requests[-4:]] for each in (whole, broken)]
    np.testing.assert_equal(*sent)


def test_a_request_that_does_not_fit_the_network_is_refused():
    prepared = simulation(student_model="mlp", rounds=1)
    steps = zip(honest_requests(prepared), prepared.study.plan, strict=True)
    request = next(each for each, step in steps if isinstance(step, NetworkVotes))
    hospital = Federation(prepared).hospitals["A"]
    for name in Request.from_bytes(request).content:
        for wrong in (np.zeros((3, 3, 3), np.float32), np.full(1, np.nan, np.float32)):
            with pytest.raises(RefusedError, match="does not fit"):
                hospital.answer(altered(request, **{name: wrong}))


def test_noise_alone_cannot_blow_up_a_layer_that_hardly_moves_the_logits():
    """GRU-D's recurrent weights are such a layer at the start."""
    rng, outcome = np.random.default_rng(0), simulation().study.outcome
    series = Architecture(name="grud", input_shape=(12, 8), variables=2, outputs=2, hidden=16)
    linear = Architecture(name="logistic", input_shape=(3,), outputs=2)
    pool = {kind.name: rng.random((50, *kind.input_shape), np.float32) for kind in (series, linear)}
    base, baseline = Model.linear(linear, np.ones((1, 4))), np.array([[0.8, 0.2]])
    facts = {"baseline": baseline, "encoding": Encoding(), "device": "cpu"}
    fit = NetworkFit(task_of(outcome).kind, series, base, pool=pool.get, **facts)
    size = 2 + sum(map(math.prod, series.spec.shapes(series).values()))
    for _ in range(3):
        fit.learn(Request(b"", 0, fit.request().content()), rng.normal(size=size), 1, radius=0.1)
    assert fit.request().student["gates.weight"].std() < 0.4
