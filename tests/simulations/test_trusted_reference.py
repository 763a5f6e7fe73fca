"""Agreement with the values that the PATE papers' own code gives."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from protocols.privacy.noise import Entropy
from protocols.privacy.trusted_noise import Consensus, NoisyArgmax
from simulations.trusted import renyi, sensitivity
from simulations.trusted.account import account_votes
from simulations.trusted.sanitising import Sanitiser, sanitise

CLOSE = {"rtol": 1e-8, "atol": 1e-12}


def assert_sensitivity(found, expected, votes):
    """With 10 teachers and 10 classes the cost jumps at q₀, and the reference rounds to the low
    side of the jump. We take the high side, which is the safe one."""
    if votes[0].sum() == votes.shape[1] == 10:
        assert expected * (1 - 1e-6) <= found <= expected * 1.04
    else:
        assert_allclose(found, expected, rtol=1e-6, atol=1e-12)


@pytest.fixture(scope="module")
def reference(pate_reference):
    return pate_reference


def votes_of(reference, *names):
    return np.array([reference["histograms"][name]["votes"] for name in names])


def assert_epsilon(rdp, expected):
    found = renyi.classic_epsilon(rdp, renyi.ORDERS, 1e-5)
    assert_allclose(found, (expected["epsilon"], expected["order"]), **CLOSE)


@pytest.mark.parametrize(("noise", "scale"), [("laplace", "scale"), ("gaussian", "sigma")])
def test_one_label(reference, noise, scale):
    for case in reference[noise]:
        release = NoisyArgmax(noise=noise, scale=case[scale], queries=1)
        log_q = renyi.log_q(votes_of(reference, case["histogram"]), release)
        assert_allclose(log_q, case["logq"], **CLOSE)
        orders = reference["orders"]
        assert_allclose(renyi.label_rdp(log_q, release, orders), case["rdp_dependent"], **CLOSE)
        assert_allclose(renyi.worst_rdp(release, orders), case["rdp_independent"], **CLOSE)
        for run in case["composed"]:
            assert_epsilon(
                run["k"] * renyi.label_rdp(log_q, release, renyi.ORDERS), run["dependent"]
            )
            assert_epsilon(run["k"] * renyi.worst_rdp(release, renyi.ORDERS), run["independent"])


def test_the_consensus_check(reference):
    for case in reference["threshold"]:
        check = Consensus(threshold=case["threshold"], sigma=case["sigma1"])
        top = votes_of(reference, case["histogram"]).max()
        assert_allclose(renyi.log_answered(top, check), case["log_pr_answered"], **CLOSE)
        cost = renyi.consensus_rdp(top, check, reference["orders"])
        assert_allclose(cost, case["rdp_dependent"], **CLOSE)


def test_smooth_sensitivity(reference):
    for case in reference["smooth_sensitivity"]:
        votes = votes_of(reference, case["histogram"])
        teachers, order = votes.sum(), case["order"]
        curve = sensitivity.GaussianCurve(case["sigma"], votes.shape[1], order)
        assert_allclose((curve.log_q0, curve.log_q1), (case["logq0"], case["logq1"]), **CLOSE)
        assert list(curve.conditions()) == case["conditions_c5_c6"]
        check = Consensus(threshold=case["threshold"], sigma=case["sigma1"])
        checks = sensitivity.consensus_at_distances(votes.max(axis=1), check, teachers, order)
        for prefix, (bounds,) in (
            ("", curve.at_distances(votes, teachers)),
            ("threshold_", checks),
        ):
            for distance, bound in case[f"{prefix}local_sensitivity_at"].items():
                # The reference stops one short of the furthest top count, and gives 0 there.
                if not prefix or int(distance) != max(votes.max(), teachers - votes.max()):
                    assert_sensitivity(bounds[int(distance)], bound, votes)
            smooth = sensitivity.smooth_sensitivity(bounds, case["beta"])
            assert_sensitivity(smooth, case[f"{prefix}smooth_sensitivity"], votes)


def test_the_cost_of_publishing(reference):
    for case in reference["release_cost"]:
        sanitiser = Sanitiser(order=case["order"], beta=case["beta"], sigma=case["sigma_ss"])
        assert_allclose(sanitiser.theorem_23, case["rdp"], **CLOSE)
        assert sanitiser.rdp >= sanitiser.theorem_23


def test_mixed_runs(reference):
    for case in reference["workloads"]:
        names = np.repeat(list(case["repeats"]), list(case["repeats"].values()))
        votes, confident = votes_of(reference, *names), case["confident"]
        for name, scale in (("lnmax", "scale"), ("gnmax", "sigma")):
            cost = account_votes(votes, mechanism=name, scale=case[name][scale])
            assert_allclose(cost.data_dependent_epsilon, case[name]["dependent"]["epsilon"])
            assert cost.epsilon < case[name]["independent"]["epsilon"]
        check = Consensus(threshold=confident["threshold"], sigma=confident["sigma1"])
        release = NoisyArgmax(
            noise="gaussian", scale=confident["sigma2"], queries=len(votes), consensus=check
        )
        chance = np.exp(renyi.log_answered(votes.max(axis=1), check))
        assert_allclose(chance.sum(), confident["expected_answered"])
        realised = np.isin(names, confident["answered"])
        for answered, key in ((chance, "epsilon_expected"), (realised, "epsilon_realised")):
            assert_epsilon(renyi.total_rdp(votes, release, answered, renyi.ORDERS), confident[key])


def test_sanitised_runs_agree_or_are_refused(reference):
    for case in reference["workloads"]:
        votes = votes_of(
            reference, *np.repeat(list(case["repeats"]), list(case["repeats"].values()))
        )
        wanted = case["gnmax"]["sanitised"]
        release = NoisyArgmax(noise="gaussian", scale=case["gnmax"]["sigma"], queries=len(votes))
        settings = {
            "answered": np.ones(len(votes), bool),
            "sanitiser": Sanitiser(
                order=wanted["order"], beta=wanted["beta"], sigma=wanted["sigma_ss"], margin=0
            ),
            "delta": 1e-5,
            "entropy": Entropy.for_simulation(0),
        }
        if not all(wanted["conditions_c5_c6"]):
            with pytest.raises(sensitivity.UnprovedError, match="C6"):
                sanitise(votes, release, **settings)
            continue
        found = sanitise(votes, release, **settings)
        beyond_the_theorem = settings["sanitiser"].rdp - settings["sanitiser"].theorem_23
        assert_allclose(found.mean - beyond_the_theorem, wanted["epsilon_mean"], **CLOSE)
        assert_sensitivity(found.deviation, wanted["noise_std"], votes)


def test_a_confident_run_is_priced_end_to_end(reference):
    for case in reference["workloads"]:
        names = np.repeat(list(case["repeats"]), list(case["repeats"].values()))
        votes, wanted = votes_of(reference, *names), case["confident"]
        cost = account_votes(
            np.vstack([votes, votes[:5]]),
            mechanism="confident",
            threshold=wanted["threshold"],
            sigma1=wanted["sigma1"],
            scale=wanted["sigma2"],
            queries=len(votes),
        )
        assert_allclose(cost.expected_answered, wanted["expected_answered"])
        assert_allclose(cost.data_dependent_epsilon, wanted["epsilon_expected"]["epsilon"])
