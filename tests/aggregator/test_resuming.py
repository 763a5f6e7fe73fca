import pytest

from aggregator.journal import Journal
from aggregator.rounds import run_study
from protocols.errors import InputError
from protocols.observer import Observer
from tests import cohorts
from tests.cohorts import Federation, simulation


def interrupted(federation, path, answered):
    """The aggregator dies just after the hospitals have answered that many requests."""

    def ask(*words):
        replies = Federation.ask(federation, *words)
        if len(federation.requests) == answered:
            raise KeyboardInterrupt
        return replies

    federation.ask = ask
    with pytest.raises(KeyboardInterrupt):
        federation.run(Journal(federation.study, path))


@pytest.mark.parametrize("votes", ["graded", "class"])
@pytest.mark.parametrize("answered", [1, 2, 3, 4])
def test_a_resumed_study_sends_the_journalled_request_again(tmp_path, votes, answered):
    federation = Federation(simulation(seed=None, votes=votes))
    interrupted(federation, tmp_path / "journal", answered)
    run = federation.run(Journal(federation.study, tmp_path / "journal"))
    assert federation.requests[answered] == federation.requests[answered - 1]
    assert len(set(federation.requests)) == len(federation.requests) - 1 == len(run.study.plan)


def test_the_finished_rounds_still_give_a_student(tmp_path):
    federation = Federation(simulation())
    first = min(at for at, step in enumerate(federation.study.plan) if step.is_round)
    interrupted(federation, tmp_path / "journal", first + 2)
    journal, pool = Journal(federation.study, tmp_path / "journal"), federation.prepared.data.pool
    run = run_study(
        federation.study, pool, journal=journal, exchange=None, observer=Observer(), simulated=True
    )
    assert set(run.labels["round"]) == {1}
    assert 0.05 < run.labelled_pool["p_1"].mean() < 0.35
    assert "before calibration" in run.notices[-1]


def test_a_resumed_study_gives_the_student_that_an_undisturbed_one_does(tmp_path):
    narrow = cohorts.pool(2000).query("age > 75")
    whole, broken = (Federation(simulation(unlabeled=narrow, epsilon=20, rounds=4)) for _ in "ab")
    interrupted(broken, tmp_path / "journal", 8)
    first, second = whole.run(), broken.run(Journal(broken.study, tmp_path / "journal"))
    assert first.student.description.encoding != first.study.encoding
    assert first.student.model.expansion.size
    assert first.labelled_pool.equals(second.labelled_pool)


def test_a_journal_serves_one_study(tmp_path):
    Journal(simulation().study, tmp_path / "journal")
    with pytest.raises(InputError, match="another study"):
        Journal(simulation(epsilon=1).study, tmp_path / "journal")
