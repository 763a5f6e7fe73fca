"""Each hospital enforces its own budget, and its own terms."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from protocols.errors import InputError
from protocols.privacy.accounting import gaussian_budget
from protocols.privacy.secure_sum import public_key
from protocols.study.request import RefusedError
from protocols.study.settings import validated
from protocols.study.study import Study
from teacher_node.kernel.budget import Budget, Charge, admit, affordable, most_spent
from teacher_node.kernel.ledger import Approval, Ledger
from teacher_node.kernel.policy import Policy, divergence, objections
from tests.cohorts import Federation, simulation

LIFETIME = Budget(5, 1e-4)


def approval(name, epsilon, patients, delta=1e-5):
    ids = None if patients is None else np.array(patients, np.uint64)
    return Approval(
        id=name, fingerprint=b"f", data=b"d", label="y", cost=Budget(epsilon, delta), patients=ids
    )


def test_studies_add_up_for_the_patients_that_they_share_across_restarts(tmp_path):
    Ledger(tmp_path / "ledger").approve(approval("one", 3, [1, 2]), LIFETIME)
    ledger = Ledger(tmp_path / "ledger")
    with pytest.raises(InputError, match="lifetime budget"):
        ledger.approve(approval("two", 3, [2, 3]), LIFETIME)
    ledger.approve(approval("new patients", 5, [3, 4]), LIFETIME)
    ledger.approve(approval("what is left", 2, [1, 2]), LIFETIME)
    assert ledger.spent() == Budget(5, 2e-5)


def admitted(ledger, epsilon, divergence_at, lifetime, patients=(1,)):
    """How many more such studies the ledger takes."""
    before = len(ledger.approvals())
    with pytest.raises(InputError, match="past their lifetime budget"):
        for number in range(before, before + 500):
            ledger.approve(approval(str(number), epsilon, patients), lifetime, divergence_at)
    return len(ledger.approvals()) - before


def gaussian(epsilon):
    """The Rényi divergence of the Gaussian mechanism that costs (`epsilon`, 1e-5)."""
    return lambda order: order * gaussian_budget(epsilon, 1e-5) ** 2 / 2


@pytest.mark.parametrize("validation", [0, 0.1])
def test_a_lifetime_of_8_holds_at_least_five_default_studies_at_3(validation):
    study, ledger = simulation(rounds=None, validation=validation).study, Ledger()
    assert admitted(ledger, 3, partial(divergence, study), Budget(8, 1e-4)) in (5, 6)
    assert 7 < ledger.spent(delta=1e-4).epsilon <= 8


@pytest.mark.parametrize(("epsilon", "lifetime"), [(3, 8), (1, 8), (0.5, 2), (4, 20)])
def test_the_filter_stops_short_of_the_exact_bound_and_not_far_short(epsilon, lifetime):
    exact = (gaussian_budget(lifetime, 1e-4) / gaussian_budget(epsilon, 1e-5)) ** 2
    count = admitted(Ledger(), epsilon, gaussian(epsilon), Budget(lifetime, 1e-4))
    assert int(0.8 * exact) <= count <= exact


def test_spending_without_a_divergence_counts_in_full_before_the_filter():
    ledger, lifetime = Ledger(), Budget(8, 1e-4)
    ledger.approve(approval("format 1", 3, [1]), lifetime)
    assert admitted(ledger, 3, gaussian(3), lifetime) == 2
    assert admitted(ledger, 3, gaussian(3), lifetime, patients=[2]) == 5


def test_the_order_is_fixed_by_the_first_study_whatever_the_budget_becomes():
    ledger = Ledger()
    admitted(ledger, 3, gaussian(3), Budget(8, 1e-4))
    assert admitted(ledger, 3, gaussian(3), Budget(16, 1e-4)) == 9
    assert len({each.order for each in ledger.approvals()}) == 1


@pytest.mark.parametrize("raised", [Budget(9, 1e-4), Budget(16, 1e-4), Budget(16, 1e-3)])
def test_a_raised_budget_covers_the_studies_from_before_it_too(raised):
    ledger = Ledger()
    count = admitted(ledger, 1, gaussian(1), Budget(4, 1e-4))
    count += (later := admitted(ledger, 1, gaussian(1), raised))
    exact = (gaussian_budget(raised.epsilon, raised.delta) / gaussian_budget(1, 1e-5)) ** 2
    assert later
    assert count <= exact
    assert admitted(ledger, 1, gaussian(1), Budget(4, 1e-4)) == 0, "lowering it undoes nothing"


def test_merged_copies_with_different_orders_are_judged_at_the_lowest():
    def charge(order):
        return Charge(cost=Budget(9, 1e-5), patients=None, order=order, divergence=1.0)

    mixed = most_spent([charge(20.0), charge(3.0)], None, 1e-4)
    assert mixed == most_spent([charge(3.0), charge(3.0)], None, 1e-4)


def test_a_study_may_be_added_plainly_only_before_the_filter_has_begun():
    ledger, heavy_tailed = Ledger(), lambda order: 100.0
    ledger.approve(approval("plain", 5, [1]), LIFETIME, heavy_tailed)
    assert ledger.spent(delta=1e-4) == Budget(5, 1e-5)
    assert admitted(Ledger(), 3, lambda order: 2.9, Budget(8, 1e-4)) == 2, "the filter holds one"
    ledger.approve(approval("filtered", 1, [2]), LIFETIME, gaussian(1))
    assert admitted(ledger, 1, heavy_tailed, LIFETIME, patients=[2]) == 0


def test_a_patient_pays_for_the_dearer_of_teaching_and_being_held_out():
    study = simulation(validation=0.2).study
    taught, held_out = [step for step in study.plan if not step.held_out], study.plan[-1]

    def cost(*steps):
        return divergence(study.model_copy(update={"plan": steps}), 3.0)

    for factor in (0.1, 10):
        step = held_out.model_copy(update={"scale": factor * held_out.scale})
        assert cost(*taught, step) == max(cost(*taught), cost(step))
        assert (cost(step) > cost(*taught)) == (factor < 1)


def test_whether_a_patient_can_afford_a_study_depends_on_nobody_else():
    ledger, lifetime = Ledger(), Budget(8, 1e-4)
    ledger.approve(approval("plain", 5, [1, 2]), lifetime)
    ledger.approve(approval("filtered", 1, [2, 3]), lifetime, gaussian(1))
    for divergence_at in (None, gaussian(1), gaussian(4), lambda order: 100.0):
        terms = divergence_at, lifetime
        together = affordable(ledger.charges(), approval("new", 4, [1, 2, 3, 4]), *terms)
        alone = [
            affordable(ledger.charges(), approval("new", 4, [n]), *terms) for n in (1, 2, 3, 4)
        ]
        assert together.tolist() == np.concatenate(alone).tolist() and together[3]
        admit(ledger.charges(), approval("new", 4, 1 + np.flatnonzero(together)), *terms)
        for patient in 1 + np.flatnonzero(~together):
            with pytest.raises(InputError, match="lifetime budget"):
                admit(ledger.charges(), approval("new", 4, [patient]), *terms)


def test_delta_adds_up_too():
    ledger = Ledger()
    ledger.approve(approval("one", 1, [1], delta=6e-5), LIFETIME)
    with pytest.raises(InputError, match="lifetime budget"):
        ledger.approve(approval("two", 1, [1], delta=6e-5), LIFETIME)


@pytest.mark.parametrize("order", [(None, [7]), ([7], None), (None, None)])
def test_patients_without_ids_may_be_anyone(order):
    ledger = Ledger()
    ledger.approve(approval("one", 3, order[0]), LIFETIME)
    with pytest.raises(InputError, match="lifetime budget"):
        ledger.approve(approval("two", 3, order[1]), LIFETIME)


def test_simultaneous_approvals_cannot_pass_the_budget(tmp_path):
    def attempt(number):
        try:
            Ledger(tmp_path / "ledger").approve(approval(str(number), 2, [1]), LIFETIME)
        except InputError:
            return False
        return True

    with ThreadPoolExecutor(8) as threads:
        assert sum(threads.map(attempt, range(8))) == 2


def test_only_a_study_that_sent_nothing_is_refunded_and_none_is_approved_twice():
    ledger = Ledger()
    for name in ("quiet", "begun"):
        ledger.approve(approval(name, 2, [1]), LIFETIME)
    ledger.begin("begun", b"f", 0, b"request")
    with pytest.raises(InputError, match="cost stands"):
        ledger.refund("begun")
    ledger.refund("quiet")
    assert ledger.spent().epsilon == 2
    with pytest.raises(RefusedError):
        ledger.begin("quiet", b"f", 0, b"request")
    with pytest.raises(InputError, match="approved once"):
        ledger.approve(approval("quiet", 2, [1]), LIFETIME)


def test_approval_charges_the_whole_study_and_hospitals_are_not_summed():
    federation = Federation(simulation(epsilon=2))
    before = [ledger.spent() for ledger in federation.ledgers.values()]
    run = federation.run()
    assert before == [ledger.spent() for ledger in federation.ledgers.values()]
    assert before == [Budget(2, 1e-5)] * 3
    assert 1.99 < run.privacy.epsilon <= 2


@pytest.fixture(scope="module")
def deployable():
    prepared = simulation(seed=None, pool_shareable=True)
    return prepared.study, public_key(prepared.key("A"))


def edited(study, **fields):
    first, votes, *rest = study.plan
    return study.model_copy(update={"plan": (first, votes.model_copy(update=fields), *rest)})


def widened(study):
    encoding = study.encoding.model_copy(update={"columns": study.encoding.columns * 2_000})
    return study.model_copy(update={"encoding": encoding})


@pytest.mark.parametrize(
    ("change", "objection"),
    [
        (lambda study: study.with_options(seed=1), "seed"),
        (lambda study: study.with_options(pool_shareable=False), "pool_shareable"),
        (lambda study: study.with_options(colluding_sites=0), "colluding"),
        (lambda study: study.with_options(patient=""), "one row a patient"),
        (lambda study: study.with_options(mechanism="gnmax"), "without noise"),
        (lambda study: study.model_copy(update={"hospitals": study.hospitals[1:]}), "key"),
        (lambda study: edited(study, scale=0.9 * study.plan[1].scale), "more than"),
        (lambda study: edited(study, copies=1, scale=study.plan[1].scale / 9), "more than"),
        (lambda study: edited(study, noise="skellam", scale=1e11), "cannot be drawn"),
        (widened, "the limit is 4,096"),
    ],
)
def test_a_hospital_objects_to_terms_that_weaken_the_guarantee(deployable, change, objection):
    study, key = deployable
    policy = Policy(epsilon=10, delta=1e-4)
    assert objections(study, policy, key) == []
    assert objection in " ".join(objections(change(study), policy, key))


def test_a_roster_with_a_repeated_key_is_no_study(deployable):
    study, _ = deployable
    twin = study.hospitals[0].model_copy(update={"name": "invented"})
    with pytest.raises(InputError, match="same key"):
        validated(Study, dict(study) | {"hospitals": [*study.hospitals, twin]})


@pytest.mark.parametrize("field", ["queries", "weight"])
def test_a_hospital_objects_to_more_class_votes_than_the_budget_buys(field):
    prepared = simulation(seed=None, pool_shareable=True, votes="class")
    study, key = prepared.study, public_key(prepared.key("A"))
    policy = Policy(epsilon=10, delta=1e-4)
    doubled = edited(study, **{field: 2 * getattr(study.plan[1], field)})
    assert objections(study, policy, key) == []
    assert "more than" in " ".join(objections(doubled, policy, key))
