"""One pass over many hospitals' records releases just what their own apps do."""

import numpy as np
import pytest

from aggregator.releases import SecureSums
from protocols.observer import Observer
from simulations import many_hospitals
from simulations.federation import federate
from simulations.running import run_simulation
from tests.cohorts import patients, simulation, timed

HOSPITALS = 6


def one_table():
    """The hospitals differ, share ids and repeat rows. One is flipped, and one has no labels."""
    table = patients(3000, visits=2).sample(frac=1.1, replace=True, random_state=0)
    site = np.random.default_rng(0).integers(HOSPITALS, size=len(table))
    died = table.died.mask(site == 1, 1 - table.died).mask((site == 2) | (table.age == 60))
    return table.assign(site=site, died=died, age=table.age + 3 * site)


def released(monkeypatch, engine, prepared):
    """Return each release's request and the integers that were summed for it."""
    found, summed = [], SecureSums._sum

    def noted(self, place, request, names):
        entry = summed(self, place, request, names)
        found.append((request, names, entry["sum"].tolist()))
        return entry

    with monkeypatch.context() as patch:
        patch.setattr(SecureSums, "_sum", noted)
        engine(prepared, Observer())
    return found


STUDIES = {
    "one table": lambda: simulation(one_table(), site="site", epsilon=20, validation=0.2),
    "no ids": lambda: simulation(one_table().drop(columns="patient"), site="site", patient=None),
    "an exposure": lambda: simulation(one_table(), site="site", exposure="sex"),
    "files": lambda: simulation(
        {name: timed(patients(200, seed=at)) for at, name in enumerate("CAB")},
        duration="days",
        horizons=[30],
    ),
}


@pytest.mark.parametrize("name", STUDIES)
def test_every_release_is_that_of_the_hospitals_apps_to_the_bit(monkeypatch, name):
    monkeypatch.setattr(many_hospitals, "MOST_APPS", 2)
    monkeypatch.setattr(many_hospitals, "SHARES_AT_ONCE", 2)
    prepared = STUDIES[name]()
    assert many_hospitals.suits(prepared)
    by_apps = released(monkeypatch, federate, prepared)
    assert len(by_apps) > 4
    assert released(monkeypatch, run_simulation, prepared) == by_apps
    if name == "one table":
        assert len(by_apps[-1][1]) < HOSPITALS, "the flipped hospital is left out"


def test_without_a_seed_one_noise_never_covers_two_sums():
    prepared = simulation(seed=None)
    hospitals, step = many_hospitals.AllHospitals(prepared, Observer()), prepared.study.plan[0]
    zeros = np.zeros(step.shape, np.int64)
    one, other = (hospitals._noised(step, 0, zeros + at, list("ABC")) - at for at in range(2))
    assert (one != other).mean() > 0.9


def test_few_hospitals_and_teachers_run_their_own_apps(monkeypatch):
    assert not many_hospitals.suits(simulation())
    monkeypatch.setattr(many_hospitals, "MOST_APPS", 2)
    assert not many_hospitals.suits(simulation(votes="class"))
