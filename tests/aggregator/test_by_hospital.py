"""Each hospital's published score stands alone, within the study's one ε."""

import numpy as np
import pandas as pd
import pytest

import fedpate
from protocols.privacy.secure_sum import GarbledSumError, tally
from protocols.study.formatting import release_lines
from protocols.study.plan import cost
from protocols.study.request import Request
from tests.cohorts import Federation, altered, honest_requests, patients, pool, simulation

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
PLANNED = {"validation": 0.4, "by_hospital": True}


def test_one_reply_carries_the_whole_noise_and_no_other_reply_can_be_read():
    prepared = simulation(**PLANNED)
    (*_, summed, alone), step = honest_requests(prepared), prepared.study.plan[-1]
    hospital, weights = (
        Federation(prepared).hospitals["A"],
        Request.from_bytes(alone).content["weights"],
    )
    noise = tally([hospital.answer(altered(alone, weights=0 * weights))], step.size)
    # A share of the noise, as in a sum over three hospitals, would have half this variance.
    assert np.abs(noise).mean() == pytest.approx(step.scale, rel=0.12)
    with pytest.raises(GarbledSumError):
        tally([hospital.answer(summed)], prepared.study.plan[-2].size)


def test_it_is_on_the_approval_screen_and_paid_for_by_the_held_out_patients():
    study, without = simulation(**PLANNED).study, simulation(validation=0.4).study
    assert "name the hospital" in "".join(release_lines(study))
    held_out = tuple(step for step in study.plan if step.held_out)
    assert cost(held_out[:-1], study.delta) < 2.2 < 2.9 < cost(held_out, study.delta) <= 3
    assert study.plan[:-5] == without.plan[:-4]


def test_each_hospital_gets_its_own_figures(tmp_path):
    tables = {name: patients(3000, seed=at, first_id=5000 * at) for at, name in enumerate("ABC")}
    tables["B"]["died"] = np.random.default_rng(0).permutation(tables["B"]["died"])
    run = fedpate.simulate(
        tables, pool=pool(), label="died", patient="patient", seed=0, rounds=4, **PLANNED
    )
    found = {each.group: each.auroc for each in run.by_hospital}
    assert found["B"].low < 0.5 < found["B"].high < min(found["A"].low, found["C"].low)
    run.save(tmp_path / "run")
    assert pd.read_csv(tmp_path / "run/by_hospital.csv")["hospital"].tolist() == list("ABC")
    assert ">B</text>" in (tmp_path / "run/figures/hospitals.svg").read_text()


def test_a_hospital_that_is_away_is_left_out_under_no_other_name():
    tables = {name: patients(200 + 900 * at, seed=at) for at, name in enumerate("ABCD")}
    federation = Federation(simulation(tables, epsilon=20, **PLANNED))
    federation.away = {"B"}
    rows = {each.group: each.rows for each in federation.run().by_hospital}
    assert rows == pytest.approx({"A": 80, "C": 800, "D": 1160}, rel=0.25)


def test_it_is_refused_without_held_out_patients():
    with pytest.raises(fedpate.InputError, match="--validation"):
        simulation(by_hospital=True)
