"""Each hospital has its own baseline, and one whose labels cannot be right is left out."""

import numpy as np
import pandas as pd
import pytest
from scipy import special
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import roc_auc_score

from protocols.outcomes.classes import TwoClasses
from protocols.records.outcome import Outcome
from student import baselines
from tests import cohorts
from tests.cohorts import Federation, simulation

NAMES = ["Ash", "Birch", "Cedar", "Damson"]
SURVIVAL = {"duration": "days", "horizons": [60]}
DRUG = np.log(0.6)


def hospital(at, count=2500, *, treated=0.5, level=0.0, outcome="died"):
    """The drug lowers the score by log 0.6 everywhere."""
    rng = np.random.default_rng(at)
    table = cohorts.patients(count, seed=at, first_id=10**5 * at)[["patient", "age", "sex"]]
    drug = 1 * (rng.random(count) < treated)
    score = (table.age - 65) / 12 + DRUG * drug + level
    death, lost = 150 * rng.exponential(np.exp(-score)), rng.uniform(20, 180, count)
    labels = {
        "died": {"died": 1 * (rng.logistic(size=count) < score)},
        "days": {"died": 1 * (death < lost), "days": np.minimum(death, lost).round(1)},
        "number": {"died": score + rng.standard_normal(count)},
    }
    return table.assign(drug=drug, **labels[outcome])


def run(tables, **options):
    pool = hospital(9, 400)[["patient", "age", "sex", "drug"]]
    named = dict(zip(NAMES, tables, strict=False))
    return Federation(simulation(named, unlabeled=pool, rounds=None, epsilon=3, **options)).run()


def drug_effect(done, *, ratio=True):
    row = done.effects.set_index("column").loc["drug"]
    ends = row[["estimate", "lower", "upper"]].to_numpy(float)
    return np.log(ends) if ratio else ends


def alarms(done):
    return [name for name in NAMES if f"{name!r} failed the screening" in " ".join(done.notices)]


@pytest.mark.parametrize(
    ("outcome", "options"), [("died", {}), ("days", SURVIVAL), ("number", {"bounds": (-8, 8)})]
)
def test_effects_are_within_hospitals(outcome, options):
    pairs = zip((0.1, 0.25, 0.75, 0.9), (-1.4, -1, 0, 0.4), strict=True)
    tables = [
        hospital(at, treated=treated, level=level, outcome=outcome)
        for at, (treated, level) in enumerate(pairs)
    ]
    done, pooled = run(tables, **options), pd.concat(tables)
    estimate, lower, upper = drug_effect(done, ratio=outcome != "number")
    assert lower < DRUG < upper < 0 and not alarms(done)
    # Without the hospitals' baselines, the drug would seem to do harm.
    assert LinearRegression().fit(pooled[["drug", "age"]], pooled.died).coef_[0] > 0
    if outcome == "died":
        flags = np.eye(4).repeat(2500, axis=0)
        plain = LogisticRegression(C=1e6).fit(np.c_[pooled[["drug", "age"]], flags], pooled.died)
        assert estimate == pytest.approx(plain.coef_[0, 0], abs=0.1)
        treated, untreated = (done.student.predict_proba(pooled.assign(drug=d)) for d in (1, 0))
        assert treated[:, 1].mean() < untreated[:, 1].mean()
        assert done.student.predict_proba(pooled)[:, 1].mean() == pytest.approx(
            pooled.died.mean(), abs=0.01
        )


FAULTS = {
    "flipped": ("died", lambda table: table.assign(died=1 - table.died)),
    "no events": ("died", lambda table: table.assign(died=0)),
    "flipped event": ("days", lambda table: table.assign(died=1 - table.died)),
    "no events in time": ("days", lambda table: table.assign(died=0)),
    "months": ("days", lambda table: table.assign(days=table.days / 30)),
}


@pytest.mark.parametrize(("outcome", "spoil"), FAULTS.values(), ids=FAULTS)
def test_a_faulty_hospital_is_named_and_left_out(outcome, spoil):
    tables, options = [hospital(at, outcome=outcome) for at in range(4)], {}
    options |= SURVIVAL if outcome == "days" else {}
    done, without = run([*tables[:3], spoil(tables[3])], **options), run(tables[:3], **options)
    assert alarms(done) == ["Damson"]
    assert done.privacy.participation[-1].hospitals == tuple(NAMES[:3])
    _, lower, upper = drug_effect(done)
    assert lower < DRUG < upper
    test = hospital(7, outcome=outcome)
    ours, theirs = (
        each.student.predictions(test).filter(regex="p_1|risk_").iloc[:, 0]
        for each in (done, without)
    )
    assert roc_auc_score(test.died, ours) > roc_auc_score(test.died, theirs) - 0.01
    assert ours.mean() == pytest.approx(theirs.mean(), abs=0.02)


def test_most_hospitals_outvote_a_flipped_one_that_has_most_of_the_patients():
    tables = [hospital(at, 1500) for at in range(3)] + [hospital(3, 9000)]
    assert alarms(run([*tables[:3], tables[3].assign(died=1 - tables[3].died)])) == ["Damson"]


def test_a_hospital_that_is_small_or_unusual_stays():
    tables = [hospital(0), hospital(1, 30), hospital(2, level=-1.3), hospital(3, level=1.3)]
    assert not alarms(run(tables))


def test_a_faulty_hospital_stays_where_the_quorum_needs_it_and_the_student_says_so():
    tables = [hospital(0), hospital(1), hospital(2).assign(died=lambda own: 1 - own.died)]
    done = run(tables)
    assert alarms(done) == ["Cedar"]
    assert "Do not use" in " ".join(done.student.description.provenance.notes)


def test_values_are_shrunk_as_a_normal_model_would_and_to_nothing_if_hospitals_are_alike():
    rng = np.random.default_rng(0)
    variances = rng.uniform(0.05, 0.2, (2000, 1))
    seen = rng.normal(0, np.sqrt(variances + np.array([0, 0.3])))
    (values, left), tau2 = baselines.shrunk(baselines.Estimates(seen, variances.repeat(2, axis=1)))
    assert tau2 == pytest.approx([0, 0.3], rel=0.1) and not values[:, 0].any()
    np.testing.assert_allclose(values[:, 1], seen[:, 1] * 0.3 / (0.3 + variances[:, 0]), rtol=0.05)
    np.testing.assert_allclose(left[:, 1], 1 / (1 / 0.3 + 1 / variances[:, 0]), rtol=0.05)


def test_an_offset_gives_the_mean_residual_that_was_seen():
    logits, offsets = np.random.default_rng(0).normal(-2, 1.5, (400, 1)), np.array([[-1.5], [0.7]])
    seen = [[(special.expit(logits + each) - special.expit(logits)).mean()] for each in offsets]
    kind = TwoClasses(Outcome(classes=("0", "1")))
    curve = baselines.residual_curve(kind, logits, kind.flat_baseline())
    np.testing.assert_allclose(baselines.offsets_for(np.array(seen), curve), offsets, atol=0.01)


def test_made_up_patients_are_dealt_so_that_each_hospital_has_its_own_means():
    rng, means = np.random.default_rng(0), np.array([[-0.4, 0], [-0.25, 0], [0.25, 0], [0.4, 0]])
    features = np.c_[rng.random(8000) < 0.5, rng.standard_normal(8000)]
    own = baselines.Baselines(np.full(4, 0.25), np.zeros((4, 1)), means, np.zeros(2))
    dealt = pd.Series(features[:, 0]).groupby(own.dealt(features, rng))
    np.testing.assert_allclose(dealt.mean() - 0.5, means[:, 0], atol=0.03)
    np.testing.assert_allclose(dealt.size(), 2000, rtol=0.1)


def test_noise_alone_gives_no_hospital_a_case_mix():
    """In a small study of many features, the noise on a mean is several times a feature's spread."""
    generator, given = np.random.default_rng(0), []
    for deviation in np.repeat([0.1, 1, 6], 50):
        noise = deviation * generator.normal(size=(10, 200))
        seen = baselines.Estimates(noise, np.full(noise.shape, deviation**2))
        given.append(baselines.shrunk(seen)[0].values.any())
    assert np.mean(given) < 0.05


@pytest.mark.parametrize("options", [{}, {"exposure": "drug"}])
def test_a_column_that_each_hospital_fixes_has_no_effect_within_hospitals(options):
    done = run([hospital(at, treated=at % 2) for at in range(4)], **options)
    effects = done.effects.set_index("column")
    assert np.isnan(effects.estimate["drug"]) and "within hospitals" in effects.note["drug"]
    assert effects.lower["age"] > 1
