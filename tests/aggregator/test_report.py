"""The report gives what a paper needs, from test records and from private validation."""

import math
from dataclasses import replace
from xml.etree import ElementTree

import pandas as pd
import pytest

import fedpate
from aggregator.results import charts, figures, manuscript
from simulations.federation import contexts
from tests.cohorts import Federation, patients, pool, simulation, stays

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SVG, HOSTILE = "{http://www.w3.org/2000/svg}", "</text><script>\x01&"


def simulated(make=lambda table: table, label="died", **options):
    tables = {"A": make(patients()), "B": make(patients(seed=1, first_id=5000))}
    given = {"pool": pool(), "test": make(patients(seed=2, first_id=9000)), "validation": 0.3}
    return fedpate.simulate(
        tables, label=label, patient="patient", seed=0, rounds=4, **given | options
    )


@pytest.fixture(scope="module")
def run():
    return simulated(thresholds=[0.125])


def texts(svg):
    return [each.text for each in ElementTree.fromstring(svg).iter(f"{SVG}text")]


def test_both_kinds_of_scoring_give_figures_and_the_chosen_threshold(run, tmp_path):
    run.save(tmp_path / "run")
    page = (tmp_path / "run/report.html").read_text("utf-8")
    assert page.count('<td class="n">12.5%</td>') == 2
    for source, (quality, *_) in {"validation": run.validation, "test": run.test}.items():
        calibration, decisions = (
            (tmp_path / f"run/figures/{name}-{source}.svg").read_text("utf-8")
            for name in ("calibration", "decision-curve")
        )
        assert f"Slope {quality.risks.slope():z.2f}" in texts(calibration)
        assert "Net benefit" in texts(decisions)
        assert calibration in page


def test_private_figures_at_a_threshold_are_near_the_exact_ones_on_the_same_patients():
    tables = {"A": patients(), "B": patients(seed=1, first_id=5000)}
    prepared = simulation(tables, validation=0.4, rounds=4)
    run, cohorts = Federation(prepared).run(), [each.cohort for each in contexts(prepared)]
    held_out = pd.concat([each.records.table[each.held_out] for each in cohorts])
    exact = fedpate.evaluate(run.student, held_out, thresholds=[0.125]).iloc[0]
    private = run.validation[0].risks.decision(0.125)
    for name in ("sensitivity", "specificity", "ppv", "npv"):
        found = getattr(private, name)
        assert found.low < exact[f"{name}_at_0.125"] < found.high < found.low + 0.12


def test_no_records_risk_or_outcome_is_saved_with_the_student(run):
    assert "cases" not in run.student.description.model_dump_json()


def test_a_number_is_plotted_in_its_own_units_and_has_no_thresholds():
    report = simulated(stays, "stay", bounds=(0, 200), by_hospital=True, epsilon=8).report
    assert not any("%" in text for text in texts(report.figures["calibration-validation"]) if text)
    assert not [name for name in report.figures if name.startswith("decision")]
    r2 = report.by_hospital[0].measures["R2"]
    assert {"R² for “stay” (95% interval)", f"{r2:.3f}"} <= set(texts(report.figures["hospitals"]))
    assert "a number from 0 to 200" in report.methods
    assert "PPV" not in report.html()


def test_the_checklist_claims_only_what_the_run_did(run):
    def answers(own):
        return {each.number: each for each in manuscript.checklist(own.report)}

    scored, unscored = answers(run), answers(replace(run, validation=(), test=()))
    assert len(scored) == 52
    assert (scored["17"].answer, scored["17"].open) == ("", True)
    assert "held out 30%" in scored["12a"].answer
    assert (scored["23a"].open, unscored["23a"].open) == (False, True)
    assert "no guarantee" in run.report.methods


def test_the_methods_paragraph_tells_each_stage_with_its_own_votes_and_rounds():
    run = Federation(simulation(votes="rank", warm_rounds=6, rounds=2)).run()
    graded, ranked = (
        next(each for each in run.report.methods.split(". ") if f"{votes} votes" in each)
        for votes in ("graded", "rank")
    )
    assert "6 rounds" in graded and "rank" not in graded
    assert "2 rounds" in ranked and "8 rounds" not in run.report.methods
    assert run.report.methods.index(graded) < run.report.methods.index(ranked)


def test_a_forest_plot_places_ratios_on_a_log_scale_and_keeps_text_as_text():
    rows = [
        ("halved", 1.0, 2.0, 0.5, 0.4, 0.6),
        ("same", "a", "b", 1.0, 1e-9, math.inf),
        ("doubled", 1.0, 2.0, 2.0, 1.5, 3.0),
        (HOSTILE, "a", "", math.nan, math.nan, math.nan),
    ]
    effects = pd.DataFrame(rows, columns=["column", "from", "to", "estimate", "lower", "upper"])
    svg = figures.effects_plot(effects, "odds ratio")
    low, one, high = (float(e.get("cx")) for e in ElementTree.fromstring(svg).iter(f"{SVG}circle"))
    assert one - low == pytest.approx(high - one, abs=0.2)
    assert {"</text><script> &: missing vs a", "not estimable", "◂", "▸"} <= set(texts(svg))


@pytest.mark.parametrize(
    "values", [[0.8, 0.8], [0, 0], [-3e-7, 2e-7], [5, math.inf, math.nan, 1e9], [math.nan]]
)
def test_an_axis_holds_its_finite_values_and_no_two_ticks_read_alike(values):
    axis = charts.Axis.linear("", values)
    assert all(axis.low <= each <= axis.high for each in filter(math.isfinite, values))
    assert 2 <= len({label for _, label in axis.ticks}) == len(axis.ticks) <= 8


def test_a_line_chart_skips_gaps_and_keeps_text_as_text_wherever_it_stands():
    series = charts.Series(charts.Style(HOSTILE), [0, 1, 2], [1, math.nan, 3], [0, 0, math.nan], 4)
    x, y = charts.Axis.of_names(HOSTILE, [HOSTILE, "b", "c"]), charts.Axis.linear(HOSTILE, [0, 4])
    svg = charts.line_chart([series], x, y, notes=[HOSTILE])
    assert texts(svg).count("</text><script> &") == 5 and "nan" not in svg
    first, last, _legend = (e.get("cy") for e in ElementTree.fromstring(svg).iter(f"{SVG}circle"))
    assert float(first) - float(last) == pytest.approx(280 / 2)


@pytest.mark.parametrize("threshold", [0, 1, 20])
def test_a_threshold_that_is_no_risk_is_refused(run, threshold):
    with pytest.raises(fedpate.InputError, match="thresholds"):
        fedpate.evaluate(run.student, patients(200), thresholds=[threshold])
