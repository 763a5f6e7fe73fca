"""The equations of docs/method.md, each against a closed form or a slow, plain solver."""

import math
from dataclasses import replace

import numpy as np
import pytest
from scipy import linalg, optimize, sparse, special, stats

from student.graded.aiming import Rehearsal, aimed_queries, water_filling
from student.graded.posterior import SIGNAL_SCALES, Observation, Posterior
from student.graded.prior import Prior
from student.tuning import Tuning

SIZE, ROWS, START = 5, 400, 0.3
# The loss of these tests is quadratic and its Hessian is known, so the filter can be exact.
EXACT = Tuning(diffuse_variance=1e7, forgetting=(0, 0), secant_deviations=math.inf, prior_steps=0)
RISES = np.triu(np.ones((SIZE, SIZE))).T[:, 3:]
B = np.column_stack([np.eye(SIZE), RISES])
FIRST = np.array([1, 0.5, 0.3, 0.2, 0.2, 0.1, 0.05])
GROUPS = np.array([[0, 1, 1, 1, 1, 1, 1], [0, 1, 1, 2, 2, 3, 3], [0, 1, 2, 3, 3, 4, 4]])


def prior(size=SIZE):
    own = slice(None if size == SIZE else size)
    groups = GROUPS[:, own]
    basis = sparse.csc_array(B[:size, own])
    return Prior(basis, FIRST[own], groups, np.ones(groups.shape), EXACT.prior_counts)


class LinearModel:
    """Outcomes are the features times the true weights, plus a standard normal error."""

    def __init__(self, seed=0):
        self.rng = rng = np.random.default_rng(seed)
        features = rng.normal(size=(ROWS, SIZE - 1)) @ rng.normal(0, 0.6, (SIZE - 1, SIZE - 1))
        self.X = np.column_stack([np.ones(ROWS), features])
        self.outcomes = self.X @ rng.normal(0, 0.7, SIZE) + rng.normal(size=ROWS)
        self.H, self.w0 = self.X.T @ self.X / ROWS, np.eye(SIZE)[0] * START

    def gradient(self, w):
        return self.X.T @ (self.outcomes - self.X @ w) / ROWS

    def round(self, head, *, queries=SIZE, precision=3.0, rows=ROWS, believed=1):
        """Return D, y and the weights, padded to the whole size, once `head` has seen them."""
        size = len(head.weights)
        w, D = np.pad(head.weights, (0, SIZE - size)), np.zeros((queries, SIZE))
        D[:, :size] = precision * self.rng.normal(size=(queries, size))
        y = D @ self.gradient(w) + self.rng.normal(size=queries)
        head.set_hessian(believed * self.H[:size, :size])
        head.observe(Observation(D[:, :size], y, rows))
        return D, y, w

    def all_at_once(self, rounds, rows, forgetting=0):
        """Return M, r and C, for which all the votes together are r ~ N(M θ, C)."""
        H, (Ds, _, ws) = self.H, zip(*rounds, strict=True)
        steps = np.diff(ws, axis=0)
        drifts = [forgetting * (s @ H @ s) / SIZE for s in steps]
        # Two rounds share the sampling error of the later one, and all the drift after it.
        shared = [1 / n + sum(drifts[t:]) for t, n in enumerate(rows)]
        later = np.maximum.outer(*2 * [np.arange(len(rounds))])
        D = linalg.block_diag(*Ds)
        C = D @ np.kron(np.take(shared, later), H) @ D.T + np.eye(len(D))
        r = np.concatenate([y + D @ H @ (w - self.w0) for D, y, w in rounds])
        return np.vstack(Ds) @ H @ B, r, C


def conditioned(M, r, C, variances):
    """Return the mean and covariance of θ ~ N(0, variances), given r ~ N(M θ, C)."""
    gain = np.diag(variances) @ M.T @ np.linalg.inv(M * variances @ M.T + C)
    return gain @ r, np.diag(variances) - gain @ M * variances


def log_evidence(M, r, C, variances):
    return stats.multivariate_normal(cov=M * variances @ M.T + C).logpdf(r)


def test_noiseless_votes_give_bayesian_linear_regression():
    model, head = LinearModel(), Posterior(START, prior(), 0, replace(EXACT, diffuse_variance=1e4))
    for _ in range(6):
        model.round(head, precision=1e4)
    X, precision = model.X, np.linalg.inv(B * FIRST @ B.T)
    covariance = np.linalg.inv(X.T @ X + precision)
    mean = model.w0 + covariance @ X.T @ (model.outcomes - X @ model.w0)
    assert head.weights == pytest.approx(mean, abs=1e-3)
    assert head.covariance == pytest.approx(covariance, rel=1e-3, abs=1e-7)
    assert head.degrees_of_freedom + 1 == pytest.approx(np.trace(X @ covariance @ X.T), rel=1e-4)


@pytest.mark.parametrize("forgetting", [0, 0.5])
@pytest.mark.parametrize("rows", [[400] * 4, [20, 20, 100, 400]], ids=["everyone", "a sample"])
@pytest.mark.parametrize("queries", [2, SIZE])
def test_round_by_round_is_the_same_as_all_votes_at_once(queries, rows, forgetting):
    tuning = replace(EXACT, forgetting=(0, 1), longest_step=math.inf)
    model, head = LinearModel(), Posterior(START, prior(), forgetting, tuning)
    rounds = [model.round(head, queries=queries, rows=n) for n in rows]
    mean, covariance = conditioned(*model.all_at_once(rounds, rows, forgetting), FIRST)
    assert head.weights == pytest.approx(model.w0 + B @ mean, abs=1e-4)
    assert head.covariance == pytest.approx(B @ covariance @ B.T, abs=1e-5)


def test_features_added_later_lose_nothing_of_the_earlier_votes():
    model, head = LinearModel(), Posterior(START, prior(3), 0, EXACT)
    rounds = [model.round(head) for _ in range(2)]
    head.grow(prior())
    rounds += [model.round(head) for _ in range(4)]
    mean, covariance = conditioned(*model.all_at_once(rounds, [ROWS] * 6), FIRST)
    assert head.weights == pytest.approx(model.w0 + B @ mean, abs=1e-4)
    assert head.covariance == pytest.approx(B @ covariance @ B.T, abs=1e-5)


def test_a_long_step_is_cut_to_the_longest_change_in_the_logits():
    model, head = LinearModel(), Posterior(START, prior(), 0, replace(EXACT, longest_step=0.1))
    model.round(head)
    assert np.sqrt(np.mean((model.X @ (head.weights - model.w0)) ** 2)) == pytest.approx(0.1)
    assert head.step_taken < 1


def test_the_bayes_factor_is_a_ratio_of_gaussian_densities():
    model, head = LinearModel(), Posterior(START, prior(), 0, EXACT)
    votes = model.all_at_once([model.round(head) for _ in range(3)], [ROWS] * 3)
    none, *some = (log_evidence(*votes, np.r_[1, k * FIRST[1:]]) for k in (0, *SIGNAL_SCALES))
    assert head.log_bayes_factor() == pytest.approx(max(some) - none, abs=1e-3)


def test_lost_rounds_leave_the_bayes_factor_as_it_was():
    head = Posterior(START, prior(3), 0, EXACT)
    assert head.log_bayes_factor() == 0
    LinearModel().round(head)
    before = head.log_bayes_factor()
    head.grow(prior())
    assert head.log_bayes_factor() == before != 0


@pytest.mark.parametrize("seed", range(3))
def test_the_priors_scales_maximise_the_penalised_marginal_likelihood(seed):
    model, fitted = LinearModel(seed), prior()
    head = Posterior(START, fitted, 0, replace(EXACT, prior_steps=200))
    votes = model.all_at_once([model.round(head) for _ in range(2)], [ROWS] * 2)
    sizes = GROUPS.max(axis=1)

    def variances(logs):
        levels = zip(np.split(logs, sizes.cumsum()[:-1]), GROUPS, strict=True)
        return FIRST * np.exp(sum(np.r_[0, own][group] for own, group in levels))

    def loss(logs):
        penalty = np.repeat(EXACT.prior_counts, sizes) @ (logs + np.exp(-logs)) / 2
        return penalty - log_evidence(*votes, variances(logs))

    best = variances(optimize.minimize(loss, np.zeros(sizes.sum())).x)
    assert fitted.variances == pytest.approx(best, rel=1e-3)
    assert not np.allclose(best, FIRST, rtol=0.1)


@pytest.mark.parametrize(("believed", "damped"), [(0.8, 0), (0.5, 0.15), (0.1, 1)])
def test_an_understated_hessian_is_raised_to_meet_the_secant_equation(believed, damped):
    model, tuning = LinearModel(), Tuning(forgetting=(1e-8, 0))
    head = Posterior(START, prior(), 0, tuning)
    model.round(head, precision=1e5, believed=believed)
    s = head.weights - model.w0
    model.round(head, precision=1e5, believed=believed)
    fall = model.gradient(model.w0) - model.gradient(model.w0 + s)
    assert head.hessian @ s == pytest.approx(fall * (1 + believed * damped), rel=0.01)


def test_a_true_hessian_is_seldom_raised_and_surprises_are_about_one():
    raised, surprises = [], []
    for seed in range(100):
        model = LinearModel(seed)
        head = Posterior(START, prior(), 0, Tuning(forgetting=(0, 0)))
        for _ in range(2):
            model.round(head, precision=30)
        raised.append(not np.array_equal(head.hessian, model.H))
        surprises.append(head.surprises[-1])
    assert np.mean(raised) < 0.07  # A normal passes two deviations 2.3% of the time.
    assert np.mean(surprises) == pytest.approx(1, abs=3 * math.sqrt(2 / SIZE / 100))


@pytest.mark.parametrize("information", [0.1, 5, 300])
def test_water_filling_leaves_the_least_variance(information):
    precisions = np.random.default_rng(0).lognormal(size=8)
    best = optimize.minimize(
        lambda shares: (1 / (precisions + information * shares)).sum(),
        np.full(8, 1 / 8),
        bounds=[(0, 1)] * 8,
        constraints=optimize.LinearConstraint(np.ones(8), 1, 1),
        tol=1e-14,
    ).x
    assert water_filling(precisions, information, 0) == pytest.approx(best, abs=1e-4)
    assert water_filling(precisions, information, 0.2) == pytest.approx(
        0.8 * best + 0.025, abs=1e-4
    )


@pytest.mark.parametrize("information", [10, 100])
def test_no_queries_of_the_same_size_leave_less_expected_loss(information):
    model, head = LinearModel(), Posterior(START, prior(), 0, EXACT)
    model.round(head, queries=3)
    H = model.H

    def expected_loss(queries):
        Q = queries.reshape(SIZE, SIZE)
        gained = information * H @ Q @ Q.T @ H / np.trace(Q.T @ H @ Q)
        return np.trace(H @ np.linalg.inv(np.linalg.inv(head.covariance) + gained))

    aimed = aimed_queries([head], information, SIZE, Tuning(even_share=0))
    best = optimize.minimize(expected_loss, np.eye(SIZE).ravel(), tol=1e-10).fun
    assert expected_loss(aimed) == pytest.approx(best, rel=1e-5)
    assert best < expected_loss(np.linalg.inv(np.linalg.cholesky(H)).T)


def test_a_rehearsal_gives_the_clipped_votes_mean_and_its_slope():
    rng, risk = np.random.default_rng(0), 0.1
    products = rng.normal(1, 2, (50, 3))
    norms = np.linalg.norm(products, axis=1)

    def mean_residual(true_logit):
        chance = special.expit(true_logit)
        return chance * np.minimum(1 - risk, 1 / norms) - (1 - chance) * np.minimum(risk, 1 / norms)

    outcomes = np.broadcast_to(np.eye(10)[0, :, None, None], (10, 50, 1))  # one event in ten
    rehearsal, logit = Rehearsal(outcomes - risk, products, np.arange(50)), special.logit(risk)
    assert rehearsal.bias[0] == pytest.approx(mean_residual(logit) @ products / 50)
    slopes = (mean_residual(logit + 1e-5) - mean_residual(logit - 1e-5)) / 2e-5
    assert rehearsal.gain == pytest.approx(np.average(slopes, weights=norms**2) / risk / (1 - risk))
