import pickle

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_score
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils.estimator_checks import parametrize_with_checks

from fedpate import classifier
from fedpate.classifier import BudgetWarning, PATEClassifier
from learners import plugins
from protocols.errors import InputError
from tests.cohorts import patients, pool

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
QUICK = {"hospitals": 3, "random_state": 0, "options": {"rounds": 3}}
TABLE, NEW = patients(2000, visits=2), patients(1000, seed=1)
X, Y = TABLE.drop(columns="died"), TABLE.died


def auroc(model):
    return roc_auc_score(NEW.died, model.predict_proba(NEW[X.columns])[:, 1])


@parametrize_with_checks([PATEClassifier(hospitals=1, random_state=0, options={"rounds": 1})])
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


def test_a_table_with_text_gaps_and_named_classes_gives_calibrated_risks():
    names = np.array(["NA", "none"])  # In a file, both would be gaps.
    with pytest.warns(BudgetWarning, match="its own ε, here 2.*pool are not protected"):
        model = PATEClassifier(epsilon=2, patient="patient", **QUICK).fit(X, names[Y])
    assert list(model.classes_) == list(names) and set(model.predict(X)) == set(names)
    assert auroc(model) > 0.78
    assert model.predict_proba(X)[:, 1].mean() == pytest.approx(Y.mean(), abs=0.02)
    record = model.privacy_
    assert (record.unit, record.hospitals) == ("patient", 3) and 1.95 < record.epsilon <= 2


@pytest.mark.parametrize(("given", "taught"), [(None, 1700), (pool(), 2000)])
def test_every_patient_is_wholly_in_the_pool_or_at_a_hospital(monkeypatch, given, taught):
    def stopped(simulation, _):
        raise KeyboardInterrupt(simulation.data)

    monkeypatch.setattr(classifier, "run_simulation", stopped)
    with pytest.raises(KeyboardInterrupt) as caught:
        PATEClassifier(patient="patient", site="sex").fit(X, Y, pool=given)
    (data,) = caught.value.args
    ids = data.together().table.patient
    assert set(data.hospitals) == {"F", "M"} and ids.nunique() == taught
    assert not ids.isin(data.pool.table.patient).any()


def test_arrays_go_through_a_pipeline_and_cross_validation():
    model = make_pipeline(SimpleImputer(strategy="constant"), PATEClassifier(**QUICK))
    numbers = X[["age", "pressure", "lactate"]].to_numpy()
    assert cross_val_score(clone(model), numbers, Y, cv=2, scoring="roc_auc").min() > 0.75


def test_estimators_teach_and_learn_and_a_pickle_needs_no_registry(monkeypatch):
    teacher, student = GaussianNB(), DecisionTreeClassifier(max_depth=4)
    model = PATEClassifier(teacher, student, epsilon=8, patient="patient", random_state=0).fit(X, Y)
    assert not hasattr(teacher, "classes_") and not hasattr(student, "classes_")
    assert model.student_.model.architecture.name.startswith("DecisionTreeClassifier")
    score, stored = auroc(model), pickle.dumps(model)
    monkeypatch.setattr(plugins, "_registered", {})
    assert auroc(pickle.loads(stored)) == score > 0.65


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"teacher": LinearRegression()}, "Give a scikit-learn classifier"),
        ({"student": LogisticRegression}, "Give a scikit-learn classifier"),
        ({"teacher": FrozenEstimator(GaussianNB().fit([[0], [1]], [0, 1]))}, "same object"),
        ({"options": {"seed": 1}}, "cannot hold 'seed'"),
        ({"options": {"round": 1}}, "no option named 'round'"),
        ({"epsilon": -1}, "epsilon"),
        ({"patient": "absent"}, "absent"),
        ({"patient": None}, "looks like a patient id"),
    ],
)
def test_bad_parameters_are_refused(given, words):
    with pytest.raises(InputError, match=words):
        PATEClassifier(**{"patient": "patient"} | given).fit(X, Y)
