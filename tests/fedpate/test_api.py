import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from sklearn.calibration import CalibrationDisplay
from sklearn.metrics import ConfusionMatrixDisplay, RocCurveDisplay, get_scorer, roc_auc_score

import fedpate
from tests import cohorts

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TABLE, NEW = cohorts.patients(5000), cohorts.patients(3000, seed=8, first_id=500_000)


def simulate(records=TABLE, **options):
    return fedpate.simulate(records, **{"label": "died", "patient": "patient", "seed": 0} | options)


def auroc(run):
    return roc_auc_score(NEW.died, run.student.predict_proba(NEW)[:, 1])


@pytest.mark.parametrize(
    ("spelling", "positive"),
    [([0, 1], None), ([False, True], None), (["survived", "dead"], "dead")],
)
def test_the_student_works_with_scikit_learn(spelling, positive, tmp_path):
    spelt = np.array(spelling)
    run = simulate(TABLE.assign(died=spelt[TABLE.died]), positive=positive, out=tmp_path / "run")
    student, truth, axes = fedpate.load_student(tmp_path / "run"), spelt[NEW.died], Figure().gca()
    np.testing.assert_array_equal(student.predict_proba(NEW), run.student.predict_proba(NEW))
    assert student.classes_.tolist() == sorted(spelling)
    assert get_scorer("roc_auc")(student, NEW, truth) > 0.79
    assert get_scorer("balanced_accuracy")(student, NEW, truth) > 0.7
    assert RocCurveDisplay.from_estimator(student, NEW, truth, ax=axes).roc_auc > 0.79
    curve = CalibrationDisplay.from_estimator(student, NEW, truth, strategy="quantile", ax=axes)
    assert np.abs(curve.prob_true - curve.prob_pred).mean() < 0.03
    assert ConfusionMatrixDisplay.from_estimator(
        student, NEW, truth, ax=axes
    ).confusion_matrix.all()


@pytest.mark.parametrize(
    "options", [{"mechanism": "skellam"}, {"queries": "synthetic"}, {"delta": 0, "epsilon": 8}]
)
def test_each_variant_of_the_method_learns(options):
    assert auroc(simulate(**options)) > 0.78


def test_several_classes_get_probabilities_that_add_up():
    def graded(table):
        frail = table.age + np.random.default_rng(41).normal(0, 12, len(table)) > 70
        return table.assign(died=np.where(table.died, "dead", np.where(frail, "frail", "well")))

    run = simulate(graded(TABLE))
    shares = run.student.predict_proba(NEW)
    np.testing.assert_allclose(shares.sum(axis=1), 1)
    assert roc_auc_score(graded(NEW).died, shares, multi_class="ovr") > 0.75
    assert set(run.student.predict(NEW)) == set(run.labels.about) == {"dead", "frail", "well"}
    assert fedpate.evaluate(run.student, graded(NEW)).calibration_error.max() < 0.05


def test_class_votes_label_real_pool_records():
    unlabeled = cohorts.pool()
    old = TABLE.age + np.random.default_rng(41).normal(0, 8, len(TABLE)) > 65
    run = simulate(TABLE.assign(died=old.astype(int)), pool=unlabeled, votes="class")
    asked = unlabeled.iloc[run.labels.pool_row]
    assert set(run.labels.question) == {"class"} and run.study.teachers > 100
    assert ((run.labels.label == "1").to_numpy() == (asked.age > 65)).mean() > 0.8


def test_the_textbook_recipe_is_the_hospital_scenario_to_the_letter():
    run = simulate(recipe="textbook")
    assert run.study.teachers == len(run.study.hospitals) == 10
    assert [each["what"] for each in run.privacy.releases] == ["votes"]
    assert set(zip(run.labels["round"], run.labels.question, strict=True)) == {(1, "class")}


def test_private_validation_holds_the_true_auroc_in_its_interval():
    run = simulate(validation=0.3, groups=["sex"], pool=cohorts.pool(1000))
    everyone, women, men = run.validation
    assert everyone.auroc.low < auroc(run) < everyone.auroc.high
    assert everyone.rows == pytest.approx(1500, rel=0.1) == women.rows + men.rows
    assert everyone.auroc.high - everyone.auroc.low < women.auroc.high - women.auroc.low


def test_patients_at_two_hospitals_or_in_the_pool_are_not_promised_the_stated_epsilon():
    tables = {"north": TABLE[:1500], "south": TABLE[1000:2500]}
    run = simulate(tables, pool=TABLE[2400:2800].drop(columns="died"), rounds=1)
    spanning, pooled = run.privacy.caveats
    assert spanning.startswith("Some patient ids occur at more than one hospital, and at up to 2.")
    assert pooled.startswith("Some patient ids occur in the pool as well as at a hospital.")
    assert spanning in run.student.description.provenance.guarantee


def test_set_aside_patients_are_at_no_hospital_and_unlabelled_rows_are_counted():
    table = cohorts.patients(1500, visits=3)
    table = table.assign(
        site=np.where(table.age > 65, "NA", "EU"), died=table.died.mask(table.index < 7)
    )
    with pytest.warns(UserWarning, match="7 rows have no label"):
        run = simulate(table, site="site", rounds=1)
    assert [each.name for each in run.study.hospitals] == ["EU", "NA"]
    assert run.privacy.caveats == ()


def test_a_runs_folder_quotes_no_cell_and_no_order_of_a_hospitals_rows(tmp_path):
    table = TABLE.astype({"lactate": object}).sort_values("died", ascending=False)
    table.iloc[0, table.columns.get_loc("lactate")] = "secret remark"
    with pytest.warns(UserWarning, match="secret remark"):
        run = simulate(table, pool=cohorts.pool(), rounds=1, out=tmp_path / "run")
    assert run.study.data.classes == ("0", "1")
    assert not [path for path in tmp_path.rglob("*.*") if b"secret remark" in path.read_bytes()]


def test_without_a_seed_the_noise_differs_from_run_to_run():
    first, second = (
        simulate(TABLE[:600], seed=None, rounds=1, pool=cohorts.pool()) for _ in range(2)
    )
    assert first.study.id != second.study.id
    # The noisy means decide how many queries there are, so only the first few are sure to exist.
    assert (first.labels.margin[:8] != second.labels.margin[:8]).mean() > 0.9


def test_a_misspelt_option_is_named():
    with pytest.raises(fedpate.InputError, match="no option named 'epsilonn'"):
        simulate(epsilonn=1)
    with pytest.raises(fedpate.InputError, match="no rows"):
        simulate(pd.DataFrame())
