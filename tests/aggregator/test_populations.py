"""Each figure describes one stated set of hospitals, whoever is away."""

import re

import pandas as pd
import pytest

from benchmarks.absences import OUTCOMES, differing, mean_error, missed
from fedpate.cli.terminal import summarise
from protocols.study.request import Request
from protocols.study.steps import Counts
from student.description import model_card
from tests.cohorts import Federation, patients, pool, simulation, with_table

WITHOUT = "3 of the 4 hospitals (without Ash)"


class Absences(Federation):
    """Ash is away from the releases at some places, and leaves half-way through one that is `lost`."""

    def __init__(self, prepared, away, lost=None):
        super().__init__(prepared)
        self.places, self.lost = away, lost

    def present(self):
        gone = len(self.requests) in self.places
        return [name for name in self.hospitals if not (gone and name == "Ash")]

    def ask(self, request, names, what=""):
        replies = super().ask(request, names)
        return None if Request.from_bytes(request).release == self.lost else replies


def study(outcome, case, seed=0, *, flipped=None, **options):
    """The run, and the hospitals' tables."""
    tables, pool = differing(outcome, seed)
    if flipped:
        own = tables[flipped]
        tables[flipped] = (
            own.assign(stay=20 - own.stay) if "stay" in own else own.assign(died=1 - own.died)
        )
    options = OUTCOMES[outcome] | {"patient": None, "rounds": 6, "seed": seed} | options
    prepared = simulation(tables, unlabeled=pool, **options)
    plan = prepared.study.plan
    half, end = [at for at, step in enumerate(plan) if step.is_round][3], len(plan)
    (calibration,) = prepared.study.steps(Counts, "calibration")
    cases = {
        "stays": [()],
        "never comes": [range(end)],
        "leaves half-way": [range(half, end)],
        "joins half-way": [range(half)],
        "leaves before the calibration": [range(calibration, end)],
        "leaves during the calibration": [range(calibration + 1, end), calibration],
        "the calibration is lost": [(), calibration],
        "misses the validation": [range(calibration + 1, end)],
    }
    return Absences(prepared, *cases[case]).run(), tables


@pytest.mark.parametrize("outcome", OUTCOMES)
@pytest.mark.parametrize(
    ("case", "stated"),
    [
        ("never comes", WITHOUT),
        ("leaves half-way", WITHOUT),
        ("joins half-way", "4 hospitals"),
        ("leaves before the calibration", WITHOUT),
        ("leaves during the calibration", "4 hospitals"),
    ],
)
def test_the_figures_are_those_of_the_stated_population(outcome, case, stated):
    run, tables = study(outcome, case)
    own = pd.concat(each for name, each in tables.items() if name not in stated)
    origin = run.student.description.provenance
    assert origin.population.endswith(f" at {stated}")
    assert origin.patients == pytest.approx(len(own), rel=0.05)
    assert abs(mean_error(run.student, own)) < 0.01
    assert len(missed(run.cohort, tables)) <= 0.15 * len(run.cohort)
    assert (run.cohort.column == run.study.label).any()
    assert case == "leaves during the calibration" or run.effects.estimate.notna().all()


def test_the_terminal_the_card_and_the_report_say_whom_each_figure_covers(capsys, tmp_path):
    run, _ = study("risk", "leaves before the calibration")
    summarise(run, tmp_path)
    card = model_card(run.student.description)
    for text in (capsys.readouterr().out, card, run.methods, run.html().replace("&#39;", "'")):
        assert re.search(r"describes about [34],\d{3} rows at " + re.escape(WITHOUT), text)
        assert "Table 1's columns cover all 4 hospitals." in text
        assert "of which Ash voted in 6." in text
    sizes = run.cohort.query("statistic == 'rows'").set_index("without").estimate
    assert dict(sizes) == pytest.approx({"Ash": 4000, "": 12_000}, rel=0.05)


def test_a_validation_of_other_hospitals_says_so():
    run, _ = study("risk", "misses the validation", validation=0.2)
    assert f"The validation's scores cover {WITHOUT}." in run.population_notes


def test_patient_numbers_are_counted_and_not_declared():
    tables, pool = differing("risk", 0)
    prepared = simulation(tables, unlabeled=pool, patient=None)
    run = Federation(with_table(prepared, "Ash", tables["Ash"][:2000])).run()
    assert run.study.patients > 11_000
    assert run.student.description.provenance.patients == pytest.approx(6000, rel=0.03)
    assert run.cohort.estimate[0] == pytest.approx(6000, rel=0.03)
    assert f"{run.study.patients:,}" not in run.methods


@pytest.mark.parametrize("outcome", OUTCOMES)
def test_nothing_published_leans_on_a_hospital_that_failed_the_screening(outcome):
    run, tables = study(outcome, "stays", flipped="Birch", epsilon=8)
    assert run.population.endswith("3 of the 4 hospitals (without Birch).")
    assert set(run.cohort.without) == {"Birch"}
    assert len(missed(run.cohort, tables)) <= 0.15 * len(run.cohort)
    assert abs(mean_error(run.student, pd.concat(tables).drop(index="Birch"))) < 0.01


@pytest.mark.parametrize("outcome", OUTCOMES)
def test_nor_do_its_first_counts_stand_in_for_a_lost_calibration(outcome):
    run, tables = study(outcome, "the calibration is lost", flipped="Birch", epsilon=8)
    assert "(without Birch)" in run.population and "the votes alone" in " ".join(run.notices)
    assert not (run.cohort.column == run.study.label).any()
    assert abs(mean_error(run.student, pd.concat(tables).drop(index="Birch"))) < 0.05


def test_a_count_that_is_all_noise_is_not_stated_as_the_size():
    run = Federation(simulation(epsilon=0.02)).run()
    assert run.population.startswith("a declared 900 patients (too few to count")


@pytest.mark.parametrize("pool_has_ids", [True, False])
def test_patients_with_many_rows_do_not_bias_the_level_of_risk(pool_has_ids):
    """A bound on the length of a patient's counts takes most from those who have no event."""
    tables = {
        name: patients(2000, seed=at, visits=8, first_id=10**4 * at) for at, name in enumerate("AB")
    }
    unlabeled = pool(visits=8).drop(columns=[] if pool_has_ids else ["patient"])
    done = Federation(simulation(tables, unlabeled=unlabeled, rounds=4, epsilon=8)).run()
    everyone = pd.concat(tables.values())
    mean = done.student.predict_proba(everyone)[:, 1].mean()
    assert mean == pytest.approx(everyone.died.mean(), abs=0.01)
    assert done.effects.estimate.notna().any() or "with their ids" in done.effects.note[0]
