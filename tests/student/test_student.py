"""A student with known weights, so that every prediction can be worked out by hand."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file, save_file
from scipy import special

from learners.architecture import Architecture
from protocols.errors import InputError
from protocols.observer import Observer
from protocols.records.encode.study import Encoding
from protocols.records.encode.table import Number
from protocols.records.outcome import Outcome
from student.calibration import Calibration
from student.description import Description, Provenance, model_card
from student.quality.estimate import Estimate
from student.quality.quality import Quality
from student.student import Student
from tests import cohorts

DOSES = pd.DataFrame({"dose": [-2.0, -0.5, 0.0, 1.0, np.nan, 50.0]})
LEVELS = np.array([-2, -0.5, 0, 1, 0, 4])  # A gap is 0, and a value beyond the knots is capped.


def student(slopes, classes, thresholds, *, label="outcome", separator=None):
    """One feature, the dose. Each class's logit is its slope times that."""
    heads = len(thresholds)
    description = Description(
        label=label,
        outcome=Outcome(classes=classes, separator=separator),
        calibration=Calibration(
            centre=[0] * heads,
            intercept=[0] * heads,
            slope=[1] * heads,
            bend=[0] * heads,
            threshold=thresholds,
        ),
        architecture=Architecture(
            name="logistic", input_shape=(1,), outputs=len(classes), multi_label=bool(separator)
        ),
        provenance=Provenance(study="0" * 32, hospitals=3, patients=900, guarantee="ε = 3."),
        encoding=Encoding(columns=[Number(name="dose", knots=(-4, 4), levels=(-4, 4))]),
    )
    weight = np.array(slopes, np.float32)[:, None]
    return Student(description, {"output.weight": weight, "output.bias": 0 * weight[:, 0]}, {})


def test_columns_follow_the_sorted_classes_and_the_threshold_decides():
    model = student([0, 1], ("survived", "died"), [0.3])
    assert model.classes_.tolist() == ["died", "survived"]
    assert model.predict_proba(DOSES)[:, 0] == pytest.approx(special.expit(LEVELS), abs=1e-4)
    assert model.predict(DOSES).tolist() == ["survived"] + ["died"] * 5


def test_of_several_classes_the_one_furthest_above_its_threshold_is_predicted():
    model = student([-1, 0, 1], ("1", "2", "10"), [0.45, 0.1, 0.45])
    expected = special.softmax(np.outer(LEVELS, [-1, 0, 1]), axis=1)
    assert model.predict_proba(DOSES) == pytest.approx(expected, abs=1e-4)
    assert model.predict(DOSES).tolist() == [1, 2, 2, 2, 2, 10]


def test_findings_are_judged_one_by_one():
    model = student([1, -1], ("Edema", "Mass"), [0.4, 0.4], separator="|")
    both = "Edema|Mass"
    found = model.predictions(DOSES)
    assert found.prediction.tolist() == ["Mass", "Mass", both, "Edema", both, "Edema"]
    assert found.p_Mass.tolist() == pytest.approx(special.expit(-LEVELS), abs=1e-4)


def test_a_card_keeps_the_coordinators_text_as_text():
    link = "![](figure.png)"
    scored = Quality(head=link, rows=1, measures={link: Estimate(value=1, low=0, high=2)})
    texts = dict.fromkeys(("study", "guarantee", "quality_source"), "`" + link)
    model = student([0, 1], ("0", "1"), [0.3]).with_provenance(quality=(scored,), **texts)
    assert link not in model_card(model.description)


def test_a_saved_student_is_the_same_and_its_card_keeps_users_text_as_text(tmp_path):
    model = student([0, 1], ("0", "1"), [0.3], label="<b>[died](x)")
    model.save(tmp_path / "student")
    assert Student.load(tmp_path).predictions(DOSES).equals(model.predictions(DOSES))
    card = (tmp_path / "student/MODEL_CARD.md").read_text("utf-8")
    assert r"\<b\>\[died\](x)" in card
    assert "ε = 3." in card
    with pytest.raises(InputError, match="already exists"):
        model.save(tmp_path / "student")


@pytest.mark.parametrize("name", ["student.json", "weights.safetensors"])
def test_a_truncated_student_is_refused(tmp_path, name):
    student([0, 1], ("0", "1"), [0.3]).save(tmp_path / "student")
    path = tmp_path / "student" / name
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match="does not hold a whole student"):
        Student.load(tmp_path)


def rewritten(folder, change, *, digest):
    """Change a saved student's arrays. Without its digest, it is as release 0.2 wrote it."""
    save_file(change(load_file(folder / "weights.safetensors")), folder / "weights.safetensors")
    if not digest:
        fields = json.loads((folder / "student.json").read_text("utf-8"))
        del fields["weights_sha256"]
        (folder / "student.json").write_text(json.dumps(fields))


def test_another_students_weights_are_refused_though_their_shapes_fit(tmp_path):
    student([0, 1], ("0", "1"), [0.3]).save(tmp_path / "own")
    student([0, 0.5], ("0", "1"), [0.3]).save(tmp_path / "other")
    shutil.copy(tmp_path / "other/weights.safetensors", tmp_path / "own")
    with pytest.raises(InputError, match="another student's"):
        Student.load(tmp_path / "own")


@pytest.mark.parametrize("digest", [True, False])
@pytest.mark.parametrize(
    "damage",
    [
        lambda arrays: {name: each * np.float32("nan") for name, each in arrays.items()},
        lambda arrays: {name: each[:1] for name, each in arrays.items()},
        lambda arrays: {name.replace("bias", "offset"): each for name, each in arrays.items()},
        lambda arrays: arrays | {"model/correction/share": np.ones(1, np.float32)},
    ],
)
def test_damaged_weights_are_refused_with_or_without_a_digest(tmp_path, damage, digest):
    student([0, 1], ("0", "1"), [0.3]).save(tmp_path / "student")
    rewritten(tmp_path / "student", damage, digest=digest)
    with pytest.raises(InputError, match="does not belong with"):
        Student.load(tmp_path)


def test_a_student_without_a_digest_opens_as_it_was(tmp_path):
    (model := student([0, 1], ("0", "1"), [0.3])).save(tmp_path / "student")
    rewritten(tmp_path / "student", dict, digest=False)
    assert Student.load(tmp_path).description == model.description


def test_a_calibration_for_other_classes_is_refused():
    with pytest.raises(ValueError, match="calibration does not fit"):
        student([0, 1, 2], ("0", "1", "2"), [0.3])


@pytest.mark.parametrize(
    ("name", "called"), [("logistic", "A linear model"), ("mlp", "A mlp model")]
)
def test_a_card_calls_only_the_linear_model_linear(name, called):
    stated = student([0, 1], ("0", "1"), [0.3]).description
    changes = {
        "outcome": Outcome(classes=("stay",), task="number", parameters={"bounds": (0, 9)}),
        "architecture": stated.architecture.model_copy(update={"name": name}),
    }
    assert called in model_card(stated.model_copy(update=changes))


def test_a_missing_column_is_named():
    with pytest.raises(InputError, match="no column 'dose'"):
        student([0, 1], ("0", "1"), [0.3]).predict(DOSES.rename(columns={"dose": "doses"}))


def test_one_row_gets_the_risk_and_the_warnings_that_it_gets_beside_a_twin():
    student = cohorts.Federation(cohorts.simulation()).run().student
    rows = cohorts.patients(4, seed=5).assign(age=[70, 7000, np.inf, np.nan])
    for table in (rows, rows.astype("str"), rows.rename(columns=str.upper)):
        for at in range(4):
            alone, twice = Observer(), Observer()
            score = student.scores(table.iloc[[at]], alone)
            assert score[0] == student.scores(table.iloc[[at, at]], twice)[0]
            assert len(alone.notices) == len(twice.notices) == (at in (1, 2))
