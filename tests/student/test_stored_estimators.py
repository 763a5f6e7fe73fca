import json
import os
from types import SimpleNamespace

import numpy as np
import pytest
import skops.io
from safetensors.numpy import load_file, save_file
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from fedpate.received import take_results
from learners import plugins
from learners.specs import FITTED
from protocols.errors import InputError
from protocols.study.request import RefusedError
from protocols.study.results import UNFITTED, pack_results
from student.student import Student
from teacher_node.handlers.checks import checked_model
from tests import cohorts
from tests.cohorts import Federation, simulation


def saved(monkeypatch, folder, factory):
    monkeypatch.setitem(plugins._registered, "own", factory)
    student = Federation(simulation(student_model="own", rounds=1)).run().student
    student.save(folder / "student")
    return student, Student.load(folder / "student")


@pytest.mark.parametrize(
    "factory",
    [lambda _: RandomForestClassifier(3), lambda _: HistGradientBoostingClassifier(max_iter=3)],
)
def test_a_saved_estimator_is_fitted_and_holds_no_rows(monkeypatch, tmp_path, factory):
    student, loaded = saved(monkeypatch, tmp_path, factory)
    expected = student.predict_proba(cohorts.pool(50))
    assert set(loaded.weights) == {FITTED} and expected[:, 1].std() > 0
    changed = lambda kind: factory(kind).set_params(max_depth=1)  # noqa: E731
    monkeypatch.setitem(plugins._registered, "own", changed)
    np.testing.assert_array_equal(loaded.predict_proba(cohorts.pool(50)), expected)
    with pytest.raises(RefusedError):
        checked_model(loaded.weights, loaded.description.architecture, most_added=0)


def test_a_stored_estimator_cannot_bring_a_function_of_its_own(monkeypatch, tmp_path):
    _, loaded = saved(monkeypatch, tmp_path, lambda _: LogisticRegression())
    crafted = skops.io.dumps([make_pipeline(FunctionTransformer(os.getcwd), LogisticRegression())])
    loaded.weights[FITTED] = np.frombuffer(crafted, np.uint8)
    with pytest.raises(InputError, match="getcwd"):
        loaded.predict_proba(cohorts.pool(50))


def test_an_estimator_that_skops_cannot_hold_keeps_its_rows(monkeypatch, tmp_path):
    def factory(_):
        return make_pipeline(FunctionTransformer(lambda rows: -rows), LogisticRegression())

    student, loaded = saved(monkeypatch, tmp_path, factory)
    assert "inputs" in loaded.weights
    np.testing.assert_array_equal(*(s.predict_proba(cohorts.pool(50)) for s in (student, loaded)))


def test_a_hospital_fits_its_own_copy_of_a_student_and_takes_no_fitted_one(monkeypatch, tmp_path):
    monkeypatch.setitem(plugins._registered, "own", lambda _: RandomForestClassifier(3))
    run, sent = Federation(simulation(student_model="own", rounds=1)).run(), tmp_path / "run"
    run.save(sent)
    home = SimpleNamespace(
        study=lambda: run.study, folder=tmp_path, results=tmp_path / "results", state="finished"
    )
    honest, arrays = pack_results(sent), load_file(sent / UNFITTED)
    assert b"skops" not in honest and b"P900" not in honest

    save_file(arrays | {"model/shares": arrays["model/shares"][:3]}, sent / UNFITTED)
    with pytest.raises(InputError, match="cannot be read"):
        take_results(home, pack_results(sent))
    description = json.loads((sent / "student/student.json").read_text("utf-8"))
    (sent / "student/student.json").write_text(json.dumps(description | {"weights_sha256": []}))
    with pytest.raises(InputError, match="cannot be fitted"):
        take_results(home, pack_results(sent))
    (sent / UNFITTED).unlink()
    with pytest.raises(InputError, match=f"no fitted scikit-learn.*{UNFITTED}"):
        take_results(home, pack_results(sent))
    assert not home.results.exists()

    take_results(home, honest)
    kept, test = Student.load(home.results), cohorts.pool(50)
    assert set(kept.weights) == {FITTED}
    np.testing.assert_array_equal(kept.predict_proba(test), run.student.predict_proba(test))
