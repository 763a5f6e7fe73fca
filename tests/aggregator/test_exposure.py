"""`--exposure`: each figure against a plain fit to the pooled records, and what it refuses."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats
from sklearn.linear_model import HuberRegressor, LogisticRegression

from aggregator.journal import Journal
from aggregator.releases import SecureSums
from aggregator.results.exposure import ExposureResults
from aggregator.rounds import run_study
from benchmarks.effects import parts
from benchmarks.exposure import learnt, patients
from protocols.errors import InputError
from protocols.observer import Observer
from protocols.study.methods.exposure import ArmOutcomes, ExposureScore, ExposureStep
from protocols.study.request import RefusedError, Request
from student.exposure.estimates import between_deviation
from tests import cohorts
from tests.cohorts import Federation, altered, honest_requests, simulation

LITTLE_NOISE = 30


@cache
def studied(outcome, effects=-0.8):
    table = patients(outcome, 8_000, np.random.default_rng(0), effects)
    learning = learnt(table, outcome, poor=True, seed=0, epsilon=LITTLE_NOISE)
    return table, ExposureResults.of(learning)


def figure(results, measure):
    (row,) = results.effects.query("measure == @measure").itertuples()
    return np.array([row.estimate, row.lower, row.upper])


def design(table):
    """The exposure first, then each column's true term and a flag for each hospital but one."""
    flags = pd.get_dummies(table.hospital, drop_first=True)
    return np.column_stack([table.treated, parts(table).drop(columns="height"), flags]).astype(
        float
    )


def logistic(x, y):
    """Return the fit, and the standard error of its first weight."""
    fit = LogisticRegression(C=1e8, solver="newton-cholesky").fit(x, y)
    risk, x = fit.predict_proba(x)[:, 1], np.column_stack([x, np.ones(len(x))])
    return fit, np.linalg.inv(x.T * (risk * (1 - risk)) @ x)[0, 0] ** 0.5


def cox(x, table):
    """Return the first weight, its standard error, and everyone's risk by 5 years as a function."""
    order = np.argsort(-table.years.to_numpy())
    x, event, years = x[order], table.outcome.to_numpy()[order] == 1, table.years.to_numpy()[order]
    weights = np.zeros(x.shape[1])
    for _ in range(10):
        ratio = np.exp(x @ weights)
        at_risk = ratio.cumsum()
        means = ((x * ratio[:, None]).cumsum(axis=0) / at_risk[:, None])[event]
        hazard = (event / at_risk)[::-1].cumsum()[::-1]
        covariance = np.linalg.inv(x.T * (ratio * hazard) @ x - means.T @ means)
        weights += covariance @ (x[event] - means).sum(axis=0)
    by_five = (event / at_risk)[years <= 5].sum()
    return weights[0], covariance[0, 0] ** 0.5, lambda x: -np.expm1(-by_five * np.exp(x @ weights))


def with_exposure(x, value):
    return np.column_stack([np.full(len(x), value), x[:, 1:]])


def assert_agrees(found, value, error):
    """Within half a standard error of the plain fit, with an interval about as wide."""
    assert found[0] == pytest.approx(value, abs=error / 2)
    assert (found[2] - found[1]) / 3.92 == pytest.approx(error, rel=0.15)


def test_odds_ratios_and_the_risk_difference_are_those_of_a_logistic_regression():
    table, results = studied("binary")
    (adjusted, error), (crude, crude_error) = (
        logistic(x, table.outcome) for x in (design(table), design(table)[:, :1])
    )
    assert crude.coef_[0, 0] - adjusted.coef_[0, 0] > 5 * error, "the crude effect is confounded"
    assert_agrees(np.log(figure(results, "adjusted odds ratio")), adjusted.coef_[0, 0], error)
    assert_agrees(np.log(figure(results, "crude odds ratio")), crude.coef_[0, 0], crude_error)
    risks = [adjusted.predict_proba(with_exposure(design(table), a))[:, 1] for a in (0, 1)]
    difference = np.mean(risks[1] - risks[0])
    scale = difference / adjusted.coef_[0, 0]
    assert_agrees(figure(results, "difference in risk"), difference, error * scale)


def test_hazard_ratios_and_the_risk_difference_are_those_of_a_cox_model():
    table, results = studied("survival")
    value, error, risk = cox(design(table), table)
    assert_agrees(np.log(figure(results, "adjusted hazard ratio")), value, error)
    crude = cox(design(table)[:, :1], table)
    assert_agrees(np.log(figure(results, "crude hazard ratio")), *crude[:2])
    difference = np.mean(np.subtract(*(risk(with_exposure(design(table), a)) for a in (1, 0))))
    assert_agrees(
        figure(results, "difference in risk by 5"), difference, error * difference / value
    )


def test_differences_in_a_number_are_those_of_a_robust_regression():
    table, results = studied("number")
    name = results.effects.measure[0].removeprefix("adjusted ")
    for measure, x in {"adjusted": design(table), "crude": design(table)[:, :1]}.items():
        ones, limit = np.column_stack([x, np.ones(len(x))]), 2 * table.outcome.std()
        start = HuberRegressor(epsilon=5).fit(x, table.outcome)
        fit = optimize.least_squares(
            lambda weights, ones=ones: ones @ weights - table.outcome,
            np.r_[start.coef_, start.intercept_],
            loss="huber",
            f_scale=limit,
        )
        error = fit.fun.std() * np.linalg.inv(ones.T @ ones)[0, 0] ** 0.5
        assert_agrees(figure(results, f"{measure} {name}"), fit.x[0], error)


def test_each_arm_has_its_own_table_curve_and_numbers_at_risk():
    table, results = studied("survival")
    for arm, own in table.groupby("treated"):
        rows = results.arms[results.arms.arm == results.names[arm]]
        found = rows.set_index(["column", "statistic", "value"]).estimate
        assert found["", "rows", ""] == pytest.approx(len(own), rel=0.01)
        assert found["sex", "share", "M"] == pytest.approx((own.sex == "M").mean(), abs=0.01)
        assert found["age", "median", ""] == pytest.approx(own.age.median(), abs=3)
        events = own.outcome == 1
        curve = stats.ecdf(stats.CensoredData(own.years[events], right=own.years[~events])).sf
        for time in (2.5, 5):
            survival, at_risk = (
                found["outcome", name, f"{time:g}"] for name in ("survival", "at risk")
            )
            assert survival == pytest.approx(curve.evaluate(time), abs=0.01)
            assert at_risk == pytest.approx((own.years >= time).sum(), rel=0.05)
    assert "treated" not in set(results.arms.column)
    assert "<svg" in results.curves("years") and len(results.at_risk_rows) == 2


def test_the_spread_between_hospitals_is_that_of_a_regression_with_an_effect_for_each():
    table, results = studied("binary", (-1.2, 0.4, -0.9, 0.3))
    own = pd.get_dummies(table.hospital).to_numpy() * table[["treated"]].to_numpy()
    fits = [
        logistic(np.column_stack([np.roll(own, -at, axis=1), design(table)[:, 1:]]), table.outcome)
        for at in range(4)
    ]
    effects = np.array([fit.coef_[0, 0] for fit, _ in fits])
    spread = np.sqrt(effects.var(ddof=1) - np.mean([error**2 for _, error in fits]))
    value, low, _ = np.log(figure(results, "spread between hospitals"))
    assert value == pytest.approx(spread, rel=0.25) and low > 0


def test_one_effect_everywhere_shows_no_spread():
    _, results = studied("binary")
    assert figure(results, "spread between hospitals")[1] == 1


def test_the_interval_of_the_spread_holds_it_95_times_in_100():
    rng, variances = np.random.default_rng(0), np.linspace(0.02, 0.3, 8)
    found = [
        between_deviation(rng.normal(0, np.sqrt(variances + 0.16)), variances) for _ in range(400)
    ]
    assert np.mean([each.low <= 0.4 <= each.high for each in found]) == pytest.approx(
        0.95, abs=0.025
    )


def test_repeating_every_row_of_a_patient_does_not_narrow_the_interval():
    table = patients("binary", 2_000, np.random.default_rng(1)).reset_index(names="patient")
    once, thrice = (
        learnt(each, "binary", poor=False, seed=0, epsilon=LITTLE_NOISE, patient="patient").exposure
        for each in (table, pd.concat([table] * 3))
    )
    widths = [each.adjusted.high - each.adjusted.low for each in (once, thrice)]
    assert widths[1] == pytest.approx(widths[0], rel=0.1)


def test_a_run_writes_the_effect_and_is_replayed_from_its_journal(tmp_path):
    prepared = simulation(exposure="ward", contrasts=["ward=medical,cardiac"], epsilon=20)
    run = Federation(prepared).run(journal := Journal(prepared.study))
    run.save(tmp_path / "run")
    effects, own = (pd.read_csv(tmp_path / f"run/{name}.csv") for name in ("effects", "exposure"))
    (row,) = effects.query("column == 'ward' and to == 'cardiac'").to_dict("records")
    assert (row["from"], row["estimate"]) == ("medical", own.estimate[0])
    assert row["lower"] < np.exp(0.8) < row["upper"]
    assert "ward = cardiac" in (tmp_path / "run/report.html").read_text()
    again = run_study(
        prepared.study,
        prepared.data.pool,
        journal=journal,
        exchange=None,
        observer=Observer(),
        simulated=True,
    )
    pd.testing.assert_frame_equal(again.exposure.effects, run.exposure.effects)


@pytest.mark.parametrize("lost", [ArmOutcomes, ExposureScore, ExposureStep])
def test_a_lost_release_blanks_only_what_rests_on_it(lost, monkeypatch):
    def obtain(releases, place, ask, whole=SecureSums.obtain):
        return None if isinstance(releases.study.plan[place], lost) else whole(releases, place, ask)

    monkeypatch.setattr(SecureSums, "obtain", obtain)
    run = Federation(simulation(exposure="sex", epsilon=20)).run()
    adjusted, crude = run.exposure.effects.estimate[:2].isna()
    assert (adjusted, crude) == (issubclass(ExposureScore, lost), issubclass(ArmOutcomes, lost))
    assert "The effect of sex" in run.html()


def test_a_yes_or_no_exposure_needs_no_exposed_patient_in_the_pool():
    rng, tables = np.random.default_rng(0), {}
    for at, name in enumerate("AB"):
        table = cohorts.patients(1500, seed=at, first_id=10_000 * at)
        drug = 1 * (rng.random(len(table)) < special.expit((table.age - 70) / 12))
        tables[name] = table.assign(drug=drug)
    run = Federation(
        simulation(tables, unlabeled=cohorts.pool().assign(drug=0), exposure="drug", epsilon=10)
    ).run()
    (row,) = run.effects.query("column == 'drug'").to_dict("records")
    assert (row["from"], row["to"]) == ("0", "1") and 0.6 < row["lower"] < 1 < row["upper"] < 1.6
    assert figure(run.exposure, "crude odds ratio")[1] > 1


def test_an_exposure_that_another_column_repeats_has_no_adjusted_effect():
    tables = {"A": cohorts.patients(1000).assign(male=lambda table: 1 * (table.sex == "M"))}
    pool = cohorts.pool().assign(male=lambda table: 1 * (table.sex == "M"))
    run = Federation(simulation(tables, unlabeled=pool, exposure="sex", epsilon=20)).run()
    assert "the same fact is in 'male'" in run.exposure.headline


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"exposure": "age"}, "read as a number"),
        ({"exposure": "ward"}, "--contrast 'ward=FROM,TO'"),
        ({"exposure": "smoker"}, "one of the study's features"),
        ({"exposure": "died"}, "one of the study's features"),
        ({"exposure": "sex", "votes": "rank"}, "graded votes"),
        ({"exposure": "sex", "delta": 0}, "δ above 0"),
        ({"exposure": "sex", "label": "ward"}, "one outcome"),
    ],
)
def test_what_cannot_be_estimated_is_refused_as_the_study_is_drafted(options, why):
    pool = cohorts.pool().drop(columns=options.get("label", []))
    with pytest.raises(InputError, match=why):
        simulation(unlabeled=pool, **options)


def test_a_hospital_refuses_a_request_that_does_not_fit():
    prepared = simulation(exposure="sex")
    request = honest_requests(prepared)[min(prepared.study.steps(ExposureScore))]
    content = Request.from_bytes(request).content
    for name, values in {
        "limits": 0 * content["limits"],
        "offsets": content["offsets"][1:],
        "student": np.tile(content["student"], 2),
    }.items():
        with pytest.raises(RefusedError):
            Federation(prepared).exchange(altered(request, **{name: values}))


def test_a_plan_cannot_ask_more_than_its_settings_and_its_words_say():
    study = simulation(exposure="sex").study
    step = next(each for each in study.steps(ExposureStep).values() if each.stands_alone)

    def problems(step, settings=study):
        return " ".join(step.problems(settings, study.outcome, study.encoding, []))

    assert not problems(step)
    assert "more than its levels" in problems(step.model_copy(update={"queries": 50}))
    for name in (None, "ward"):
        other = study.method.model_copy(update={"exposure": name})
        assert "`exposure`" in problems(step, study.model_copy(update={"method": other}))
