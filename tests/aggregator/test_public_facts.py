"""Settings, the plan and the stated ε owe nothing to private records."""

import json

import numpy as np
import pandas as pd
import pytest
from dp_accounting.pld import privacy_loss_distribution as pld

from aggregator.planning.drafting import draft_study
from aggregator.results.privacy_record import privacy_record, rounded_up
from protocols.observer import Observer
from protocols.records.records import Records
from protocols.study import plan
from protocols.study.request import Request
from protocols.study.settings import Settings
from protocols.study.study import Hospital, declared_size
from tests import cohorts
from tests.cohorts import Federation, honest_requests, simulation


def drafted(sizes=(5000, 3000), **options):
    roster = [Hospital(name=str(at), patients=n, key=f"{at:064x}") for at, n in enumerate(sizes)]
    settings = Settings().with_options(label="died", classes=[0, 1], patient="patient", **options)
    pool = Records.load(cohorts.pool())
    return draft_study(settings, roster, pool, study_id="0" * 32, observer=Observer())


def gaussian_limit(releases, delta, hospitals=1):
    """What Gaussian noise of the same scale would cost. No valid bound undercuts it."""
    assert all(each["noise"] == "discrete_laplace" for each in releases)
    mu = hospitals * np.linalg.norm([each["l2_sensitivity"] / each["scale"] for each in releases])
    return pld.from_gaussian_mechanism(1 / mu).get_epsilon_for_delta(delta)


def test_an_outlier_or_a_new_category_at_a_hospital_leaves_the_study_unchanged():
    tables = {"A": cohorts.patients(300), "B": cohorts.patients(300, seed=1, first_id=1000)}
    wild = tables["A"].head(20).assign(patient="X", age=1e9, ward="moon", died=1)
    changed = tables | {"A": pd.concat([tables["A"], wild])}
    assert simulation(changed).study == simulation(tables).study


def test_sizes_are_declared_roundly():
    assert [declared_size(n) for n in (2, 3, 7, 8)] == [1, 5, 5, 10]
    assert [declared_size(n) for n in (94, 303, 4449, 123_456)] == [90, 300, 4400, 120_000]


def test_delta_is_the_smaller_of_its_ceiling_and_one_over_the_declared_patients():
    assert drafted().delta == 1e-5
    assert drafted(sizes=[300_000, 200_000]).delta == 2e-6


@pytest.mark.parametrize("epsilon", [0.3, 1, 3.54, 20])
def test_anyone_can_recompute_epsilon_from_the_privacy_record(epsilon):
    record = json.loads(privacy_record(drafted(epsilon=epsilon), simulated=True).model_dump_json())
    assert 0.995 * epsilon <= record["epsilon"] <= epsilon
    for hospitals, stated in enumerate([record["epsilon"], record["epsilon_at_two_hospitals"]], 1):
        assert 1 < stated / gaussian_limit(record["releases"], record["delta"], hospitals) < 1.02


def test_the_stated_cost_is_the_same_whatever_the_votes():
    prepared = simulation()
    flipped = prepared.data.hospitals["A"].table.assign(died=lambda table: 1 - table.died)
    runs = [
        Federation(each).run() for each in (prepared, cohorts.with_table(prepared, "A", flipped))
    ]
    assert not runs[0].labels.equals(runs[1].labels)
    assert runs[0].privacy == runs[1].privacy


def test_a_query_is_two_shifts_for_each_finding_and_classes_cost_nothing_more():
    def shifts(**options):
        roster = drafted().hospitals
        settings = Settings().with_options(
            label="y", patient="patient", votes="class", queries_per_round=50, **options
        )
        pool = Records.load(cohorts.pool())
        study = draft_study(settings, roster, pool, study_id="0" * 32, observer=Observer())
        return study.rounds[0].release.count

    assert shifts(classes=[0, 1]) == shifts(classes=["c", "b", "a"]) == 100
    assert shifts(classes=["a", "b", "c"], findings="|") == 300


def test_without_delta_the_cost_is_plain_composition():
    study = drafted(delta=0, epsilon=4)
    releases = [step.release for step in study.plan]
    assert 3.99 < sum(each.l1_sensitivity / each.scale for each in releases) <= 4


def test_dp_sgd_teachers_state_both_bounds_and_charge_the_smaller():
    record = privacy_record(drafted(teachers="dp-sgd", warm_rounds=0), simulated=True)
    (other,) = record.alternative_bounds
    assert {each["what"] for each in record.releases} == {
        "prevalence",
        "training",
        "cohort",
        "calibration",
    }
    assert {each["what"] for each in other.releases} == {
        "prevalence",
        "votes",
        "cohort",
        "calibration",
    }
    assert 2.98 < record.epsilon <= 3 < other.epsilon


def test_held_out_patients_have_a_budget_of_their_own_which_is_enforced():
    study = drafted(validation=0.2, groups=["sex"])
    record = privacy_record(study, simulated=True)
    assert len(record.held_out_releases) == 5
    assert gaussian_limit(record.held_out_releases, 1e-5) <= 3.001
    weakened = (
        *study.plan[:-1],
        study.plan[-1].model_copy(update={"scale": study.plan[-1].scale / 10}),
    )
    assert plan.cost(weakened, study.delta) > 10


def test_the_pools_identifiers_never_travel():
    unlabeled = cohorts.pool().assign(accession=range(7_654_000, 7_654_400))
    unlabeled["patient"] = np.where(unlabeled.index % 2, "P900001", "P900002")  # like a category
    prepared = simulation(unlabeled=unlabeled, votes="class", category=["patient"])
    assert not {"patient", "accession"} & {
        column.name for column in prepared.study.encoding.columns
    }
    for request in honest_requests(prepared):
        assert b"P9000" not in request
        assert "pool_rows" not in Request.from_bytes(request).content


def test_synthetic_queries_owe_nothing_to_the_pool_once_the_columns_are_declared():
    first = simulation(queries="synthetic", most_rows=1)
    other_pool = cohorts.patients(90, seed=5, first_id=800_000).drop(columns="died")
    columns = first.study.data.columns
    second = simulation(unlabeled=other_pool, queries="synthetic", most_rows=1, columns=columns)
    assert honest_requests(first) == honest_requests(second)


def test_epsilon_is_never_rounded_down_for_a_person():
    assert [rounded_up(e) for e in (2.9991, 3.0, 3.001, 0.12341)] == ["3", "3", "3.01", "0.124"]
