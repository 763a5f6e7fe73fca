import numpy as np
import pytest

from protocols.observer import Observer
from protocols.study import steps
from simulations.audits.planting import audit_run
from simulations.running import run_simulation
from tests.cohorts import patients, pool, simulation


def widened(table, seed):
    labs = np.random.default_rng(seed).normal(size=(40, len(table))).round(2)
    return table.assign(**{f"lab{at}": values for at, values in enumerate(labs)})


@pytest.fixture(scope="module")
def prepared():
    """Graded votes have one direction a feature. With only a few, canaries hide one another."""
    tables = {
        name: widened(patients(300, seed=at, first_id=1000 * at), at)
        for at, name in enumerate("ABC")
    }
    return simulation(tables, unlabeled=widened(pool(), 9), epsilon=1)


def weaken(monkeypatch, factor):
    """A fault in the hospitals' own code, which the plan and the ledger know nothing of."""
    draw = steps.noise_share

    def weaker(release, *rest):
        return draw(release.model_copy(update={"scale": factor * release.scale}), *rest)

    monkeypatch.setattr(steps, "noise_share", weaker)


def test_a_sound_run_passes(prepared):
    audit = audit_run(prepared, canaries=100)
    assert audit.faults(1) == []
    assert audit.noise > 1 - 3 * audit.noise_error
    assert audit.reach > 0.99


def test_hospitals_of_any_size_and_one_that_is_left_out_are_audited(caplog):
    sizes = {"A": 1500, "B": 3, "C": 1200, "D": 900, "E": 1000}
    tables = {
        name: patients(size, seed=at, first_id=10_000 * at)
        for at, (name, size) in enumerate(sizes.items())
    }
    tables["E"]["died"] = 1 - tables["E"]["died"]
    prepared = simulation(tables, epsilon=8)
    assert any(
        "went on without it" in each for each in run_simulation(prepared, Observer()).notices
    )
    audit = audit_run(prepared, canaries=10)
    assert audit.faults(8) == []
    assert audit.noise == pytest.approx(1, abs=3 * audit.noise_error)
    assert "cards declare" not in caplog.text


def test_much_weaker_noise_gives_a_bound_above_the_stated_epsilon(prepared, monkeypatch):
    weaken(monkeypatch, 0.01)
    assert audit_run(prepared, canaries=100).bound.epsilon > 1


def test_noise_that_is_only_halved_shows_in_the_counts(monkeypatch):
    weaken(monkeypatch, 0.5)
    audit = audit_run(simulation(rounds=10), canaries=10)
    assert audit.noise == pytest.approx(0.5, abs=0.07)
    assert audit.faults(3) == ["too little noise"]


def test_a_missing_clip_is_caught(monkeypatch):
    monkeypatch.setattr(
        "teacher_node.kernel.clipping._shrinkage", lambda powers, _: np.ones_like(powers)
    )
    faults = audit_run(simulation(), canaries=20).faults(3)
    assert faults == ["a patient moved a sum further than was charged"]
