import math
from functools import partial

import numpy as np
import pytest
from dp_accounting.pld import privacy_loss_distribution as pld
from pydantic import ValidationError
from scipy import stats

from protocols.errors import InputError
from protocols.privacy.accounting import (
    AccountingError,
    at_hospitals,
    dp_sgd_for_budget,
    epsilon,
    least_noise,
)
from protocols.privacy.releases import ClippedSum, DpSgd, NoisySum
from protocols.privacy.renyi import divergences


def votes(queries, scale, **fields):
    return NoisySum(**{"what": "votes", "sensitivity": 1} | fields, scale=scale, count=2 * queries)


def test_a_hundred_queries_at_scale_twenty_cost_what_the_histogram_costs():
    assert epsilon([votes(100, 20)], 1e-5) == pytest.approx(2.92, abs=0.005)


def test_discrete_laplace_agrees_with_the_exact_values_from_both_sides(accounting_reference):
    for row in accounting_reference["discrete_laplace_pair"]:
        found = epsilon([votes(row["k"], row["scale"])], 1e-5)
        assert row["exact"] * (1 - 1e-9) <= found <= row["exact"] * 1.001


def test_one_shift_agrees_with_randomised_response(accounting_reference):
    for row in accounting_reference["pure_dp"]:
        release = NoisySum(what="", scale=1 / row["eps0"], sensitivity=1, count=row["k"])
        assert row["exact"] * (1 - 1e-9) <= epsilon([release], 1e-5) <= row["exact"] * 1.001
        assert epsilon([release], 0) == pytest.approx(row["basic"])


def test_dp_sgd_agrees_with_the_reference_even_at_noise_of_a_tenth(accounting_reference):
    for row in accounting_reference["dpsgd"]:
        release = DpSgd(
            sampling_rate=row["batch"] / row["n"],
            noise_multiplier=row["noise_multiplier"],
            clip=1,
            steps=row["steps"],
        )
        assert epsilon([release], 1e-5) == pytest.approx(row["pld_upper"], rel=0.01)


def test_wide_skellam_noise_costs_what_gaussian_noise_does(accounting_reference):
    for row in accounting_reference["gaussian_pair"]:
        found = epsilon([votes(row["k"], row["sigma"], noise="skellam")], 1e-5)
        assert found == pytest.approx(row["exact"], rel=0.02 if row["sigma"] < 10 else 0.002)


@pytest.mark.parametrize(("scale", "sensitivity", "count"), [(3, 1, 1), (6, 2, 10), (40, 8, 4)])
def test_skellam_lies_between_the_bounds_from_its_mass_function(scale, sensitivity, count):
    outputs = np.arange(-12 * scale, 12 * scale)
    law = stats.skellam(scale**2 / 2, scale**2 / 2)
    masses = [dict(zip(outputs, law.logpmf(outputs - at), strict=True)) for at in (0, sensitivity)]
    low, high = (
        pld.from_two_probability_mass_functions(*masses, pessimistic, 1e-5)
        .self_compose(count)
        .get_epsilon_for_delta(1e-5)
        for pessimistic in (False, True)
    )
    release = NoisySum(what="", noise="skellam", scale=scale, sensitivity=sensitivity, count=count)
    assert low <= epsilon([release], 1e-5) <= high * 1.001


def test_cost_rises_with_queries_and_weight_and_falls_with_noise():
    usual = epsilon([votes(100, 30)], 1e-5)
    assert epsilon([votes(100, 31)], 1e-5) < usual < epsilon([votes(101, 30)], 1e-5)
    assert epsilon([votes(100, 30, sensitivity=2)], 1e-5) > 2 * usual


def test_rounds_add_up_in_any_order():
    table = NoisySum(what="calibration", scale=9, sensitivity=3, count=1)
    whole = epsilon([votes(300, 40), table], 1e-5)
    assert epsilon([table, votes(100, 40), votes(200, 40)], 1e-5) == pytest.approx(whole)
    assert whole > epsilon([votes(300, 40)], 1e-5)


def test_a_second_hospital_doubles_each_sensitivity_not_each_count():
    assert at_hospitals([votes(100, 20)], 2) == [votes(100, 20, sensitivity=2)]


@pytest.mark.parametrize("target", [0.05, 1, 3.54, 200])
@pytest.mark.parametrize("delta", [0, 1e-5])
def test_solved_noise_is_on_the_safe_side_and_no_more(target, delta):
    scale = least_noise(lambda b: [votes(50, b)], target=target, delta=delta, guess=30)
    assert 0.995 * target <= epsilon([votes(50, scale)], delta) <= target


@pytest.mark.parametrize("guess", [1e-3, 49, 51, 1e6])
@pytest.mark.parametrize("scale", [lambda x: x, lambda x: 50 * (x / 50) ** 0.2, math.ceil])
def test_solved_noise_is_safe_from_any_guess_even_where_the_cost_is_flat_or_jumps(scale, guess):
    level = least_noise(lambda at: [votes(50, scale(at))], target=2.01, delta=0, guess=guess)
    cost, less = (epsilon([votes(50, scale(at))], 0) for at in (level, 0.97 * level))
    assert cost <= 2.01 < less


@pytest.mark.parametrize("scale", [math.nan, math.inf, -1, 0])
def test_a_bad_scale_is_an_error_even_if_it_skipped_validation(scale):
    with pytest.raises((ValidationError, AccountingError, ZeroDivisionError)):
        epsilon([votes(10, 5).model_copy(update={"scale": scale})], 1e-5)


@pytest.mark.parametrize("noise", ["skellam", "discrete_laplace"])
@pytest.mark.parametrize("value", [math.nan, -1])
@pytest.mark.parametrize("field", ["noise_multiplier", "clip", "l2_sensitivity"])
def test_no_way_of_accounting_takes_a_release_that_skipped_validation(noise, value, field):
    clipped = ClippedSum(what="", noise=noise, scale=100, l2_sensitivity=9, l1_sensitivity=90)
    training = DpSgd(sampling_rate=0.1, noise_multiplier=2, clip=1, steps=9)
    releases = [clipped, training] if field in DpSgd.model_fields else [clipped]
    releases[-1] = releases[-1].model_copy(update={field: value})
    with pytest.raises(ValidationError):
        epsilon(releases, 1e-5)
    with pytest.raises(ValidationError):
        divergences(releases, np.array([2.0]))


def test_dp_sgd_takes_what_the_other_releases_leave_and_no_more():
    solve = partial(dp_sgd_for_budget, target=1, delta=1e-5, sampling_rate=0.1, steps=50, clip=1)
    others = (votes(10, 40),)
    assert 0.995 <= epsilon([*others, solve(beside=others)], 1e-5) <= 1
    with pytest.raises(InputError, match="leave nothing"):
        solve(beside=(votes(10, 2),))


@pytest.mark.parametrize("answer", [math.nan, -0.1])
def test_a_nan_or_negative_result_is_an_error_never_a_small_epsilon(monkeypatch, answer):
    monkeypatch.setattr(pld.PrivacyLossDistribution, "get_epsilon_for_delta", lambda *_: answer)
    with pytest.raises(AccountingError):
        epsilon([votes(10, 5)], 1e-5)


@pytest.mark.parametrize("delta", [math.nan, -1e-5, 1])
def test_a_bad_delta_is_an_error(delta):
    with pytest.raises(AccountingError):
        epsilon([votes(10, 5)], delta)
