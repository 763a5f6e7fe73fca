"""A method is a list of stages, which follows from its settings, and each stage speaks for itself."""

import numpy as np
import pytest

from aggregator.journal import Journal
from aggregator.methods.method import methods_text, stages_of
from aggregator.methods.stage import Stage
from aggregator.pool import Pool
from aggregator.releases import SecureSums
from aggregator.rounds import run_rounds
from protocols.errors import InputError
from tests.cohorts import Federation, simulation


@pytest.mark.parametrize(
    ("options", "teaching", "said", "unsaid"),
    [
        (
            {},
            ["Graded"],
            ["2 rounds of graded votes", "calibrated"],
            ["rank", "teachers", "hashed"],
        ),
        (
            {"student_model": "mlp"},
            ["Graded", "NetworkCorrection"],
            ["2 rounds of graded votes", "6 more rounds", "network (mlp)"],
            ["rank"],
        ),
        (
            {"votes": "rank", "rounds": 1},
            ["Graded", "Ensemble"],
            ["6 rounds of graded votes", "rank votes on unlabeled records in 1 round,"],
            ["7 rounds"],
        ),
        ({"votes": "class"}, ["Ensemble"], ["class votes"], ["graded", "correction"]),
        ({"recipe": "textbook", "rounds": 1}, ["Ensemble"], ["3 teachers"], ["calibrated"]),
    ],
)
def test_the_methods_text_has_each_stages_own_sentence(options, teaching, said, unsaid):
    study = simulation(**options).study
    names = [type(each).__name__ for each in stages_of(study.method) if each.teaches]
    assert names == ["Tokens", *teaching]
    text = methods_text(study)
    assert [words for words in said if words not in text] == []
    assert [words for words in unsaid if words in text] == []


@pytest.mark.parametrize(
    "options",
    [
        {"validation": 0.3, "groups": ["sex"], "by_hospital": True},
        {"queries": "synthetic"},
        {"teachers": "dp-sgd", "rounds": 1, "warm_rounds": 1},
    ],
)
def test_the_stages_ask_for_every_step_once_in_the_plans_order(options):
    federation = Federation(simulation(**options))
    participation = federation.run().privacy.participation
    assert len(federation.requests) == len(participation) == len(federation.study.plan)
    asked = federation.ledgers["A"].releases(federation.study.id)
    assert [each.place for each in asked] == list(range(len(federation.study.plan)))


def test_a_stage_that_is_added_sees_what_the_earlier_ones_learnt():
    class Watching(Stage):
        def run(self, learning, released):
            seen.append((len(learning.rounds), np.shape(learning.baseline)))

    prepared, seen = simulation(), []
    study, stages = prepared.study, stages_of(prepared.study.method)
    sums = SecureSums(study, Journal(study), Federation(prepared))
    pool = Pool.open(study, prepared.data.pool)
    run_rounds(study, pool, sums, stages=[Watching(), *stages, Watching()])
    assert seen == [(0, ()), (2, (1, 2))]


def test_unknown_votes_are_refused():
    with pytest.raises(InputError, match="--votes must be auto or one of"):
        simulation(votes="invented")
