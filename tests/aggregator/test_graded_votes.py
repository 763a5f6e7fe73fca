"""The default method learns what a model without privacy would, whatever the pool is like."""

import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import special
from sklearn.metrics import roc_auc_score

import fedpate
from learners.linear.queries import QueryProducts
from protocols.privacy.secure_sum import _checksum
from protocols.study.request import Request
from student.graded.aiming import triangular
from tests import cohorts
from tests.cohorts import Federation, simulation

PRIVATE, TEST = cohorts.patients(8000), cohorts.patients(8000, seed=1)
POOL = cohorts.pool(3000)


def run(records, pool=None, **options):
    with warnings.catch_warnings(action="ignore"):
        return fedpate.simulate(records, pool=pool, **{"label": "died", "seed": 0} | options)


def risks(student, records):
    with warnings.catch_warnings(action="ignore"):
        return student.predict_proba(records)[:, 1]


def true_logit(table):
    lactate = np.log(table.lactate).fillna(0.5)
    return (
        (table.age - 65) / 14
        - (table.pressure - 120) / 30
        + 1.6 * lactate
        + 0.8 * (table.ward == "cardiac")
    )


def normal_table(rows, logit, seed, columns=6):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((rows, columns)).round(2)
    table = pd.DataFrame(x).add_prefix("x")
    return table.assign(died=1 * (rng.logistic(size=rows) < logit(x.T))), logit(x.T)


POOLS = {
    "tiny": POOL[:30],
    "one sex": POOL[POOL.sex == "F"][:200],
    "only the old": POOL[POOL.age > 80],
    "one ward": POOL[POOL.ward == "medical"][:200],
    "a constant column": POOL[:200].assign(age=70),
    "a column of zeros": POOL[:200].assign(lactate=0),
    "an empty number": POOL[:200].assign(lactate=np.nan),
    "an empty category": POOL[:200].assign(ward=None),
}


@pytest.mark.parametrize(
    ("pool", "epsilon"),
    [*((name, 3) for name in POOLS), ("tiny", 1000), ("only the old", 1000)],
)
def test_a_poor_pool_costs_little(pool, epsilon):
    student = run(PRIVATE, POOLS[pool], patient="patient", epsilon=epsilon).student
    found, best = risks(student, TEST), roc_auc_score(TEST.died, true_logit(TEST))
    assert (roc_auc_score(TEST.died, found) - 0.5) / (best - 0.5) > 0.975
    assert found.mean() == pytest.approx(PRIVATE.died.mean(), abs=0.02)


def test_wards_that_the_pool_lacks_are_told_apart():
    student = run(PRIVATE, POOLS["one ward"], patient="patient").student
    cardiac, surgical = (
        special.logit(risks(student, TEST.assign(ward=ward))).mean()
        for ward in ("cardiac", "surgical")
    )
    assert cardiac - surgical == pytest.approx(0.8, abs=0.3)


@pytest.mark.parametrize(
    "logit",
    [lambda x: 2 * x[0] * x[1] + x[2] - 1, lambda x: 1.5 * np.sin(3 * x[0]) + x[1] / 2 - 1],
    ids=["an interaction", "a wave"],
)
def test_enough_patients_buy_shapes_and_interactions(logit):
    (table, _), (test, truth) = normal_table(16_000, logit, 0), normal_table(8000, logit, 1)
    found = risks(run(table).student, test)
    assert roc_auc_score(test.died, found) > roc_auc_score(test.died, truth) - 0.015


def test_few_patients_buy_none():
    assert run(PRIVATE[:700], POOL, patient="patient", epsilon=1).student.model.expansion.size == 0


def test_a_large_study_asks_about_one_feature_at_a_time(retune):
    retune(most_dense_work=0)
    done = run(PRIVATE, POOL, patient="patient")
    assert all(step.diagonal for step in done.study.rounds)
    best = roc_auc_score(TEST.died, true_logit(TEST))
    assert roc_auc_score(TEST.died, risks(done.student, TEST)) > best - 0.01


def test_many_heads_are_fitted_on_principal_axes(retune):
    retune(most_algebra=10**3)
    done = run(PRIVATE, POOL, patient="patient")
    assert done.study.rounds[0].queries == 11
    assert roc_auc_score(TEST.died, risks(done.student, TEST)) > 0.78


def wide_table(signal):
    """Sixty columns, of which forty share four factors, and the true logit."""
    rng = np.random.default_rng(0)
    factors, own = rng.standard_normal((8000, 4)), rng.standard_normal((8000, 60))
    table = pd.DataFrame(own + np.pad(factors.repeat(10, axis=1), ((0, 0), (0, 20)))).round(2)
    logit = {"factors": factors, "columns": own[:, -4:], "none": 0 * factors}[signal]
    logit = logit @ [1, -1, 0.5, 0] - 1
    return table.add_prefix("x").assign(died=(rng.logistic(size=8000) < logit).astype(int)), logit


@pytest.mark.parametrize("signal", ["factors", "columns"])
def test_a_wide_table_keeps_what_its_columns_share_and_what_they_do_not(retune, signal):
    retune(most_coordinates=20)
    table, logit = wide_table(signal)
    done, died = run(table[:5000]), table.died[5000:]
    assert all(step.diagonal for step in done.study.rounds)
    found = risks(done.student, table[5000:])
    assert roc_auc_score(died, found) > roc_auc_score(died, logit[5000:]) - 0.03
    assert found.mean() == pytest.approx(died.mean(), abs=0.03)
    assert len(done.queries) == len(done.labels)


def test_a_wide_table_without_a_signal_is_not_said_to_beat_chance(retune):
    retune(most_coordinates=20)
    notes = run(wide_table("none")[0]).student.description.provenance.notes
    assert any("better than chance" in note for note in notes)


def test_a_wide_table_has_a_student_of_each_outcome(retune):
    retune(most_coordinates=20)
    (table, logit), rng = wide_table("columns"), np.random.default_rng(1)
    cases = [
        ({"died": 50 + 10 * (logit + rng.standard_normal(8000))}, {"bounds": "0,100"}),
        (
            {"died": 1, "years": rng.exponential(np.exp(-logit))},
            {"duration": "years", "horizons": [1]},
        ),
        ({"died": np.digitize(logit + rng.logistic(size=8000), [-2, 0])}, {}),
    ]
    for columns, options in cases:
        own = table.assign(**columns)
        if "years" in own:
            own = own.assign(died=(own.years < 3).astype(int), years=own.years.clip(upper=3))
        done = run(own, **options)
        weights, names = done.student.model.rows[-1, 1:], np.array(done.study.encoding.names)
        assert set(names[np.argsort(-np.abs(weights))[:2]]) == {"x56", "x57"}


def test_many_classes():
    rng = np.random.default_rng(5)
    x = rng.standard_normal((15_000, 8)).round(2)
    logits = x @ rng.normal(0, 0.7, (8, 12))
    table = (
        pd.DataFrame(x)
        .add_prefix("x")
        .assign(died=(logits + rng.gumbel(size=logits.shape)).argmax(1))
    )
    named = run(table[:12_000]).student.predict_proba(table[12_000:]).argmax(1)
    best = (logits.argmax(1) == table.died)[12_000:].mean()
    assert (named == table.died[12_000:]).mean() > best - 0.025


def test_frequent_attenders_who_are_sicker_count_for_all_their_rows():
    rng = np.random.default_rng(4)
    visits = np.minimum(rng.pareto(1.1, 9000) + 1, 150).astype(int)
    patient = np.repeat(np.arange(len(visits)), visits)
    table, _ = normal_table(len(patient), lambda x: x[0] - 3 + np.log(visits[patient]) / 2, 2)
    found = risks(run(table.assign(id=patient), patient="id").student, table)
    assert table.died[visits[patient] == 1].mean() < table.died.mean() - 0.06
    assert found.mean() == pytest.approx(table.died.mean(), abs=0.025)


@pytest.mark.parametrize("epsilon", [1, 1000])
def test_a_study_that_learnt_nothing_says_so_everywhere(epsilon, tmp_path):
    shuffled = PRIVATE.assign(died=np.random.default_rng(0).permutation(PRIVATE.died))
    done = run(shuffled, POOL, patient="patient", epsilon=epsilon, out=tmp_path / "run")
    pages = [
        (tmp_path / "run" / name).read_text() for name in ("report.html", "student/MODEL_CARD.md")
    ]
    assert all("better than chance" in text for text in [" ".join(done.notices), *pages])


def test_a_sound_study_raises_no_alarm():
    assert run(PRIVATE, POOL, patient="patient", epsilon=1).notices == ()


def test_triangular_queries_keep_each_votes_length_and_give_the_same_products():
    rng = np.random.default_rng(0)
    queries, design = rng.normal(size=(260, 250)), rng.normal(size=(40, 260))
    queries[7] = 0
    turned = triangular(queries)
    assert not np.triu(turned, 1).any() and np.allclose(turned @ turned.T, queries @ queries.T)
    for matrix in (turned, queries, 0 * queries):
        assert np.allclose(
            QueryProducts(matrix, np.asarray, diagonal=False)(design), design @ matrix
        )
    assert triangular(long := 9 * queries) is long, "a hospital would cut such long weights"


@pytest.mark.parametrize("seed", range(3))
def test_votes_that_make_no_sense_are_noticed(seed):
    federation = Federation(simulation(rounds=6, epsilon=8))
    hospital, rng = federation.hospitals["A"], np.random.default_rng(seed)
    honest = hospital.answer

    def lying(request):
        words = np.frombuffer(honest(request), "<i8").copy()
        if (step := federation.study.plan[Request.from_bytes(request).release]).is_round:
            lie = np.tile(rng.integers(-(2**28), 2**28, step.queries), step.copies)
            words[: step.size] += lie
            words.view("<u8")[-1:] += _checksum(lie.astype("<u8"))
        return words.tobytes()

    hospital.answer = lying
    assert "disagree with the earlier ones" in " ".join(federation.run().notices)


@pytest.mark.parametrize(
    "options",
    [
        {"mechanism": "skellam"},
        {"mechanism": "gnmax", "votes": "graded"},
        {"mechanism": "lnmax", "votes": "graded"},
        {"delta": 0},
        {"queries": "synthetic"},
    ],
    ids=str,
)
def test_other_mechanisms_and_queries_work(options):
    done = run(PRIVATE, POOL, patient="patient", **options)
    assert set(done.labels.question) == {"graded"} and 2.98 < done.privacy.epsilon <= 3
    assert done.privacy.trusted_aggregator == ("votes" in options)
    best = roc_auc_score(TEST.died, true_logit(TEST))
    assert roc_auc_score(TEST.died, risks(done.student, TEST)) > best - 0.015
