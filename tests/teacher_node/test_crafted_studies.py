"""A study file that the coordinator has edited cannot make a patient count for more than is charged."""

import numpy as np
import pytest
from pydantic import ValidationError

from protocols.errors import InputError
from protocols.privacy.noise import Entropy
from protocols.study.methods.ensemble import Votes
from protocols.study.methods.networks import NetworkVotes
from protocols.study.request import RefusedError, Request
from teacher_node.data_checks import check_records
from teacher_node.handlers import handle
from teacher_node.kernel.cohort import Cohort
from teacher_node.kernel.work import Context
from tests import cohorts

SECRET = Entropy.for_simulation(0)


@pytest.fixture(scope="module")
def survival():
    tables = {n: cohorts.timed(cohorts.patients(200, seed=at)) for at, n in enumerate("AB")}
    prepared = cohorts.simulation(tables, duration="days", horizons=30)
    return prepared.study, prepared.data.hospitals["A"]


def test_network_votes_cannot_be_priced_by_a_norm_that_they_are_not_clipped_to():
    with pytest.raises(ValidationError, match="norm"):
        NetworkVotes(weights=100, norm=1)


def test_a_time_to_an_event_cannot_have_two_heads(survival):
    study, records = survival
    outcome = study.outcome.model_copy(update={"separator": "|"})
    study = study.model_copy(update={"outcome": outcome})
    assert "one event" in " ".join(check_records(records, study).faults)
    with pytest.raises(InputError, match="one event"):
        Cohort(records, study, SECRET)


def test_the_ensemble_does_not_vote_on_an_outcome_without_classes(survival):
    study, records = survival
    context = Context(study, study.hospitals[0], Cohort(records, study, SECRET), "cpu", SECRET)
    queries = np.zeros((1, len(study.encoding.names)), np.float32)
    with pytest.raises(RefusedError, match="not in the plan"):
        handle(
            Votes(question="class", queries=1, heads=1, answers=2),
            Request(b"", 0, {"queries": queries}),
            context,
        )
