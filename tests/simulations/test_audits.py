import numpy as np
import pytest
import scipy
from fairlearn import metrics as fairlearn
from numpy.testing import assert_allclose
from scipy import optimize, special
from sklearn import metrics
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_curve

from protocols.errors import InputError
from simulations.audits.canaries import canary_bound, epsilon_from_guesses
from simulations.audits.fairness import fairness_gaps
from simulations.audits.influence import group_summary, logistic_influence, rerun_influence
from simulations.audits.membership import loss_attack, membership_inference
from simulations.audits.shift import detect_shift, gap_correlation, generalisation_gap, malignancy
from simulations.audits.utility import calibration_curve, utility


def cohort(records, seed=0):
    random = np.random.default_rng(seed)
    x = random.normal(size=(records, 5))
    risk = special.expit(x @ [1.2, -0.8, 0.5, 0, 0] - 2)
    return x, (random.random(records) < risk).astype(int), risk


def logistic(x, y):
    return LogisticRegression(solver="newton-cholesky", tol=1e-10).fit(x, y)


def test_utility_agrees_with_scikit_learn_under_ties():
    _, y, risk = cohort(2000)
    risk = risk.round(1)
    scores = utility(y, np.column_stack([1 - risk, risk]))
    assert scores["auroc"] == pytest.approx(metrics.roc_auc_score(y, risk))
    assert scores["auprc"] == pytest.approx(metrics.average_precision_score(y, risk))
    assert scores["brier"] == pytest.approx(metrics.brier_score_loss(y, risk))
    assert scores["accuracy"] == pytest.approx(metrics.accuracy_score(y, risk > 0.5))


def test_calibration_tells_true_risks_from_halved_ones():
    _, y, risk = cohort(20_000)
    assert utility(y, risk)["calibration_error"] < 0.01
    assert utility(y, risk / 2)["calibration_error"] == pytest.approx(y.mean() / 2, abs=0.01)
    assert len(calibration_curve(y, risk)) == 10
    assert len(calibration_curve(y, np.full(len(y), 0.2))) == 1


def test_classes_and_findings_are_scored_one_at_a_time():
    random = np.random.default_rng(0)
    risk = random.dirichlet(np.ones(3), 500)
    y = random.multinomial(1, risk).argmax(axis=1)
    assert utility(y, risk)["auroc"] == pytest.approx(
        metrics.roc_auc_score(y, risk, multi_class="ovr")
    )
    findings = np.column_stack([risk[:, 0] > 0.5, risk[:, 1] < 0.5, np.zeros(500)])
    scores = utility(findings, risk)
    assert (scores["best_auroc"], scores["auroc"], scores["worst_auroc"]) == (1, 0.5, 0)


@pytest.mark.parametrize(
    ("outcome", "risk"),
    [
        ([0, 1], [0.5]),
        ([0, 2], [0.5, 0.5]),
        ([0, 1], [0.5, np.nan]),
        (["a", "b"], [0, 1]),
        ([], []),
    ],
)
def test_malformed_predictions_are_refused(outcome, risk):
    with pytest.raises(InputError):
        utility(outcome, risk)


def test_gaps_agree_with_fairlearn():
    x, y, risk = cohort(3000)
    group, flagged = np.select([x[:, 0] > 1, x[:, 1] > 0.5], ["b", "c"], "a"), risk > 0.2
    rates = {
        "parity": fairlearn.selection_rate,
        "recall": fairlearn.true_positive_rate,
        "specificity": fairlearn.true_negative_rate,
    }
    given = {"y_true": y, "sensitive_features": group}
    theirs = fairlearn.MetricFrame(metrics=rates, y_pred=flagged, **given).by_group
    theirs["auroc"] = fairlearn.MetricFrame(
        metrics=metrics.roc_auc_score, y_pred=risk, **given
    ).by_group
    ours = fairness_gaps(y, risk, group, threshold=0.2).pivot(index="group", columns="gap")
    assert_allclose(ours["value"][theirs.columns], theirs - theirs.loc["a"], atol=1e-12)


def test_intervals_cover_a_true_gap_of_zero_though_patients_repeat():
    covered = []
    for seed in range(150):
        x, y, risk = cohort(800, seed)
        rows = np.repeat(np.arange(800), 3)
        gaps = fairness_gaps(y[rows], risk[rows], x[rows, 4] > 0.5, patients=rows)
        covered.append(gaps.query("group == 'True'").eval("low <= 0 <= high"))
    assert np.all(np.abs(np.mean(covered, axis=0) - 0.95) < 0.045)


def test_a_small_group_is_marked_and_not_scored():
    _, y, risk = cohort(1000)
    gaps = fairness_gaps(y, risk, ["rare"] * 15 + [None] * 300 + ["common"] * 685).set_index(
        "group"
    )
    assert not gaps.judged["rare"].any()
    assert gaps.loc["rare", ["score", "value", "low", "high"]].isna().all(axis=None)
    assert gaps.judged["(blank)"].all()


def test_influence_agrees_with_leaving_each_patient_out():
    (x, y, _), (test, truth, _) = cohort(400), cohort(50, seed=1)
    patients, model = np.arange(400) // 2, logistic(x, y)
    found = logistic_influence(
        model.coef_[0],
        model.intercept_[0],
        train=x,
        train_outcome=y,
        test=test,
        test_outcome=truth,
        patients=patients,
    )
    reruns = [logistic(x[patients != one], y[patients != one]) for one in range(60)]
    risk = model.predict_proba(test)
    true = np.transpose([rerun_influence(truth, risk, m.predict_proba(test)) for m in reruns])
    estimated = found.individual()[:, :60]
    assert np.corrcoef(true.ravel(), estimated.ravel())[0, 1] > 0.99
    assert np.std(estimated) / np.std(true) == pytest.approx(1, abs=0.15)
    assert_allclose(found.spread(), found.individual().std(axis=1))
    assert_allclose(found.of_groups(patients < 9)["True"], found.individual()[:, :9].sum(axis=1))
    assert group_summary(found.of_groups(y)[truth == 1]).most_helpful["1"] > 0.9


def test_clipped_influence_agrees_with_retraining_on_clipped_gradients():
    (x, y, _), (test, truth, _) = cohort(1500), cohort(30, seed=1)
    inputs = np.column_stack([x, np.ones(1500)])
    limit = 1 / np.linalg.norm(inputs, axis=1)

    def fit(kept):
        def gradient(theta):
            residual = np.clip(special.expit(inputs @ theta) - y, -limit, limit)
            return (residual * kept) @ inputs + np.append(theta[:-1], 0)

        return optimize.root(gradient, [1.2, -0.8, 0.5, 0, 0, -2], tol=1e-12).x

    theta, *reruns = (fit(np.arange(1500) != one) for one in range(-1, 40))
    risk, *others = (special.expit(test @ t[:-1] + t[-1]) for t in (theta, *reruns))
    true = np.transpose([rerun_influence(truth, risk, other) for other in others])
    found = logistic_influence(
        theta[:-1], theta[-1], train=x, train_outcome=y, test=test, test_outcome=truth, clip=1
    )
    assert np.corrcoef(true.ravel(), found.individual()[:, :40].ravel())[0, 1] > 0.99


def test_one_outlier_is_the_most_harmful_patient_for_most_of_those_like_it():
    x, y, _ = cohort(500)
    x[0], y[0] = [9, 0, 0, 0, 0], 0
    model, like = logistic(x, y), (y == 1) & (x[:, 0] > 1.5)
    found = logistic_influence(
        model.coef_[0],
        model.intercept_[0],
        train=x,
        train_outcome=y,
        test=x[like],
        test_outcome=y[like],
    )
    assert found.summary()["same_most_harmful"] > 0.8


def test_a_shift_is_found_and_its_records_are_named():
    (before, y, risk), (after, truth, later) = cohort(2000), cohort(1000, seed=1)
    after[:300, 3] += 4
    later[:300] = 1 - later[:300]
    shift = detect_shift(before, after)
    assert shift.p_value < 1e-4
    assert np.mean(shift.most_shifted < 300) > 0.95
    assert malignancy(truth, later, shift) > 0.7
    assert generalisation_gap(y, risk, truth, later) > 0.1


def test_the_shift_test_keeps_its_level_though_patients_repeat():
    rows, alarms = np.repeat(np.arange(200), 5), 0
    for seed in range(60):
        x = cohort(400, seed)[0]
        shift = detect_shift(x[rows], x[200 + rows], patients_before=rows, patients_after=rows)
        alarms += shift.p_value < 0.05
    assert alarms <= 6


def test_a_correlation_needs_three_varying_periods():
    assert gap_correlation([0.1, 0.2, 0.3, np.nan], [1, 2, 3, 4])[0] == pytest.approx(1)
    pairs = np.random.default_rng(0).normal(size=(2, 7))
    assert gap_correlation(*pairs) == pytest.approx(tuple(scipy.stats.pearsonr(*pairs)))
    assert np.isnan(gap_correlation([0.1, 0.2], [1, 2])).all()
    assert np.isnan(gap_correlation([0.1, 0.2, 0.3], [1, 1, 1])).all()


def test_membership_is_inferred_from_a_model_that_memorises_and_not_from_the_truth():
    x, y, risk = cohort(2000)
    member = np.arange(2000) < 1000
    forest = ExtraTreesClassifier(30, random_state=0).fit(x[member], y[member]).predict_proba(x)
    assert membership_inference(y, forest, member)["auroc_low"] > 0.7
    assert membership_inference(y, forest, member, reference_risk=risk)["auroc_low"] > 0.7
    blind = membership_inference(y, risk, member)
    assert blind["auroc_low"] < 0.5 < blind["auroc_high"]


def test_the_bound_matches_the_worked_examples_of_steinke_et_al():
    found = [
        epsilon_from_guesses(canaries, 100, 75, delta=delta, error=0.05)
        for canaries, delta in ((100, 0), (100, 1e-4), (1000, 1e-4))
    ]
    assert_allclose(found, [0.702, 0.699, 0.673], atol=0.001)


def test_the_bound_nears_the_true_epsilon_and_seldom_passes_it():
    random, bounds = np.random.default_rng(1), []
    for _ in range(100):
        coins = random.random(2000) < 0.5
        answers = coins ^ (random.random(2000) > special.expit(2))
        bounds.append(canary_bound(coins, answers, delta=0).epsilon)
    assert np.median(bounds) > 1.7
    assert np.mean(np.array(bounds) > 2) <= 0.1


@pytest.mark.parametrize("records", [60, 3000])
def test_the_members_found_at_one_per_cent_are_those_on_the_roc_curve(records):
    random = np.random.default_rng(0)
    member = random.random(records) < 0.5
    losses = random.normal(-1.0 * member).round(1)  # Rounding makes ties.
    false_alarms, found, _ = roc_curve(member, -losses, drop_intermediate=False)
    expected = found[false_alarms <= 0.01].max()
    assert loss_attack(losses, member)["found_at_1_percent"] == pytest.approx(expected)
