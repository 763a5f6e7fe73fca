"""Competing events, delayed entry, the curves, and the checks of an outcome's columns."""

import numpy as np
import pandas as pd
import pytest
from sksurv.metrics import concordance_index_censored
from sksurv.nonparametric import cumulative_incidence_competing_risks, kaplan_meier_estimator

import fedpate
from protocols.errors import InputError
from protocols.observer import Warner
from protocols.study.settings import Settings
from simulations.preparing import prepare
from student.quality import metrics

OPTIONS = {"label": "status", "duration": "days", "horizons": [365], "patient": "id", "seed": 0}
CAUSES = {"positive": "1", "censored": "0"}
START_STOP = {"entry": "start", "duration": "stop"}


def followed(rows=6000, *, other=0.0, later=0.5):
    """The drug's hazard ratio is 0.5 until day 300, and then `later`. `other` is a competing rate."""
    rng = np.random.default_rng(0)
    age, drug = rng.integers(30, 90, rows), rng.integers(0, 2, rows)
    usual, wait = np.exp(0.04 * (age - 60)) / 1100, rng.exponential(size=rows)
    early, late = usual * 0.5**drug, usual * later**drug
    event = np.where(wait < 300 * early, wait / early, 300 + (wait - 300 * early) / late)
    rival = rng.exponential(np.exp(0.06 * (60 - age))) / (other + 1e-12)
    times = np.column_stack([rng.uniform(100, 1500, rows), event, rival])
    columns = {"id": np.arange(rows), "age": age, "drug": drug, "status": times.argmin(axis=1)}
    return pd.DataFrame(columns | {"days": np.ceil(times.min(axis=1))})


def in_pieces(table):
    starts = range(0, 1500, 180)
    rows = pd.concat(table[table.days > start].assign(start=start) for start in starts)
    rows["stop"] = np.minimum(rows.days, rows.start + 180)
    return rows.assign(status=rows.status * (rows.stop == rows.days)).drop(columns="days")


def simulate(table, **options):
    return fedpate.simulate(
        table, **OPTIONS | {"epsilon": 8, "rounds": 5, "hospitals": 3} | options
    )


def checked(table, **options):
    return prepare(Settings().with_options(**OPTIONS | options), Warner(), records=table)


def curve(run, name):
    rows = run.cohort[run.cohort.statistic == name]
    assert len(rows) and rows.estimate.between(rows.lower, rows.upper).all()
    return rows.value.astype(float).to_numpy(), rows.estimate.to_numpy()


def aalen_johansen(table, at):
    times, risks = cumulative_incidence_competing_risks(table.status.to_numpy(), table.days)
    return risks[1, np.searchsorted(times, at, "right") - 1]


@pytest.mark.parametrize("pieces", [False, True])
def test_competing_events_give_incidences_and_cause_specific_hazard_ratios(pieces, tmp_path):
    table, options = followed(other=1 / 700), CAUSES | (START_STOP if pieces else {})
    run = simulate(in_pieces(table) if pieces else table, out=tmp_path, **options)
    risks = run.student.predictions(table).risk_365
    for _, own in table.groupby(table.age > 70):
        assert risks[own.index].mean() == pytest.approx(aalen_johansen(own, 365), abs=0.02)
    times, incidence = curve(run, "cumulative incidence")
    assert incidence == pytest.approx(aalen_johansen(table, times), abs=0.02)
    if pieces:  # The measures do not depend on how follow-up is cut.
        whole = table.assign(start=0, stop=table.days)
        cut, uncut = (
            fedpate.evaluate(run.student, each).iloc[0] for each in (in_pieces(table), whole)
        )
        for name in ("c_index", "auroc", "brier_score", "observed"):
            assert cut[name] == pytest.approx(uncut[name], abs=0.002)
    drug = run.effects.set_index("column").loc["drug"]
    assert 0.35 < drug.lower < 0.5 < drug.upper < 0.7
    page = (tmp_path / "report.html").read_text()
    assert "Aalen-Johansen" in page and "The hazards look proportional" in page


def test_delayed_entry_does_not_flatter_survival():
    table = followed()
    late = table.assign(start=np.random.default_rng(1).uniform(-200, 600, len(table)).clip(0))
    run = simulate(late[late.start < late.days], entry="start")
    times, alive = curve(run, "survival")
    at, exact = kaplan_meier_estimator(table.status == 1, table.days)
    assert alive == pytest.approx(exact[np.searchsorted(at, times, "right") - 1], abs=0.03)
    risk = run.student.predictions(table).risk_365.mean()
    assert risk == pytest.approx(1 - exact[at <= 365][-1], abs=0.03)


def test_a_drug_that_is_begun_during_follow_up_keeps_its_hazard_ratio():
    """The cohort's hazard falls as more take it. Against that hazard, its ratio would be 0.7."""
    rng, rows = np.random.default_rng(0), 8000
    wait, begun = rng.exponential(1100, rows), np.ceil(rng.exponential(400, rows))
    event, end = np.where(wait < begun, wait, 2 * wait - begun), rng.uniform(300, 1500, rows)
    table = pd.DataFrame({"id": range(rows), "age": rng.integers(30, 90, rows)})
    table = table.assign(stop=np.ceil(np.minimum(event, end)), status=1 * (event < end))
    takes = begun < table.stop
    before = table.assign(stop=table.stop.clip(upper=begun), status=table.status * ~takes)
    table = pd.concat([before.assign(start=0, drug=0), table.assign(start=begun, drug=1)[takes]])
    options = START_STOP | {"horizons": [730], "rounds": None}
    drug = simulate(table, **options).effects.set_index("column").loc["drug"]
    assert 0.35 < drug.lower < 0.5 < drug.upper < 0.7
    for effect in simulate(table, exposure="drug", **options).exposure.effects[:2].itertuples():
        assert 0.35 < effect.lower < 0.5 < effect.upper < 0.7


def test_with_age_as_the_time_the_interval_covers_a_column_that_rises_with_age():
    rng, rows = np.random.default_rng(0), 8000
    start = 50 + rng.gamma(2, 7, rows).clip(0, 45)
    level, end = (start - 64) / 14 + rng.normal(0, 0.7, rows), start + rng.uniform(6, 14, rows)
    wait = rng.exponential(7.5 * np.exp(-0.4 * level))  # Gompertz's law, with a slope of 0.09
    death = 64 + np.log(np.exp(0.09 * (start - 64)) + wait) / 0.09
    table = pd.DataFrame({"id": range(rows), "level": level, "start": start})
    table = table.assign(stop=np.minimum(death, end), status=1 * (death < end))
    run = simulate(table, **START_STOP, horizons=[90], contrasts=["level=0,1"], rounds=None)
    assert 1 < run.effects.lower[0] < np.exp(0.4) < run.effects.upper[0]


def test_measures_do_not_depend_on_how_follow_up_is_cut():
    table = followed(800)
    rows = in_pieces(table)
    whole = concordance_index_censored(table.status == 1, table.days, table.age)[0]
    stop, event, age, start = (
        each.to_numpy() for each in (rows.stop, rows.status == 1, rows.age, rows.start)
    )
    assert metrics.concordance(stop, event, age, start)[0] == pytest.approx(whole)
    weighted = metrics.censoring_weights(stop, event, 365, start) * (event & (stop <= 365))
    at, alive = kaplan_meier_estimator(table.status == 1, table.days)
    assert weighted.mean() == pytest.approx(1 - alive[at <= 365][-1])


def test_hazards_that_cross_are_reported():
    run = simulate(followed(later=1.5))
    assert run.trends.changing == ["drug"] and "do not look proportional" in run.trends.verdict
    assert "changes over time" in run.effects.set_index("column").note["drug"]


@pytest.mark.parametrize("end", [365, 500])
def test_the_curve_and_table_one_end_where_the_records_do(end):
    table = followed(4000)
    table = table.assign(status=table.status * (table.days <= end), days=table.days.clip(upper=end))
    run = simulate(table, epsilon=3)
    times, alive = curve(run, "survival")
    at, exact = kaplan_meier_estimator(table.status == 1, table.days)
    assert times.max() == 365 and alive[-1] == pytest.approx(exact[at <= 365][-1], abs=0.04)
    assert set(run.cohort.query("column == 'drug'").value) == {"0", "1"}
    ages = run.cohort.query("column == 'age'").loc[:, "estimate":"upper"].to_numpy()[:3]
    assert (ages == ages.round()).all()


def test_events_that_the_noise_hides_get_a_warning():
    with pytest.warns(UserWarning, match="too few events for this budget"):
        simulate(followed(300), epsilon=0.3)


def test_the_median_of_a_number_that_is_mostly_zero_is_zero():
    table = followed(3000).assign(status=lambda t: t.status * np.ceil(t.days / 100))
    run = simulate(table.drop(columns="days"), duration=None, horizons=(), bounds=(0, 100))
    assert run.cohort.set_index(["column", "statistic"]).estimate["status", "median"] == 0


SMALL = followed(1500)
EVERY_TENTH = SMALL.index % 10 == 0


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (followed(1500, other=0.001), {"positive": "1"}, "--censored"),
        (SMALL.rename(columns={"status": "CNSR"}), {"label": "CNSR"}, "--positive 0"),
        (SMALL.assign(days=SMALL.days.mask(EVERY_TENTH, 9999)), {}, "days=9999"),
        (SMALL.assign(days=SMALL.days.mask(EVERY_TENTH, 999)), {}, "days=999'"),
        (SMALL.assign(days=SMALL.days.astype(str).mask(EVERY_TENTH, "1,221")), {}, "--decimal"),
        (
            SMALL.assign(
                status=SMALL.status.map({0: "alive", 1: "dead"}).mask(EVERY_TENTH, "Lost")
            ),
            {"positive": "dead", "censored": "alive"},
            "add --censored 'Lost'",
        ),
        (SMALL.assign(days=SMALL.days.mask(EVERY_TENTH, 8888)), {}, "days=8888"),
        (SMALL.assign(status=SMALL.status.mask(EVERY_TENTH, 9)), CAUSES, "'9' in 'status'"),
        (SMALL.assign(last_age=SMALL.age + SMALL.days / 365), {}, "--ignore 'last_age'"),
        (in_pieces(SMALL).assign(start=lambda t: t.start // 2), START_STOP, "count twice"),
        (SMALL.assign(months=(SMALL.days / 30.4).round()), {}, "--ignore 'months'"),
        (SMALL.assign(days=pd.to_datetime(SMALL.days, unit="D")), {}, "'days' holds dates"),
        (in_pieces(SMALL).rename(columns={"start": "a"}), {"duration": "stop"}, "--entry 'a'"),
        (SMALL.assign(enrol_day=SMALL.id % 2), {}, "--entry 'enrol_day'"),
        (SMALL.rename(columns={"status": "living"}), {"label": "living"}, "--positive 0"),
        (SMALL.assign(status=SMALL.status.replace(0, np.nan)), {}, "--censored ''"),
        (SMALL.assign(days=SMALL.days.where(SMALL.status == 1)), {}, "100% of the censored"),
        (SMALL.assign(days=SMALL.days * SMALL.status), {}, "100% of the censored"),
        (
            SMALL.assign(days=SMALL.days.mask(SMALL.status * SMALL.id % 2 == 1)),
            {},
            "0% of the censored",
        ),
        (SMALL.assign(last_year=2015 + SMALL.days // 365), {}, "--ignore 'last_year'"),
        (
            SMALL.assign(band=pd.cut(SMALL.days, [0, 90, 365, 9999]).astype(str)),
            {},
            "--ignore 'band'",
        ),
        (SMALL.assign(entry_time=SMALL.id % 2), {}, "--entry 'entry_time'"),
        (
            SMALL.assign(days=SMALL.days.mask(EVERY_TENTH, 9999)),
            {"label": "days", "duration": None, "horizons": (), "bounds": (0, 10_000)},
            "days=9999",
        ),
    ],
)
def test_a_column_that_would_be_misread_is_refused(table, options, message):
    with pytest.raises(InputError, match=message):
        checked(table, **options)


@pytest.mark.parametrize(
    ("table", "options"),
    [
        (SMALL.assign(days=SMALL.days.mask(EVERY_TENTH, 999)), {"confirm": "days"}),
        (SMALL.assign(days=pd.to_timedelta(SMALL.days, "D")), {}),
        (SMALL[SMALL.status == 1], {}),
        (SMALL.assign(status=SMALL.status.replace(0, np.nan)), {"censored": ""}),
        (SMALL.assign(days=SMALL.days.mask(SMALL.status * SMALL.id % 2 == 1, 0)), {}),
        (SMALL.assign(same=SMALL.age, months=SMALL.age * 12), {}),
        (SMALL.assign(recruited=-SMALL.days.mask(SMALL.status == 1, SMALL.id)), {}),
        (in_pieces(SMALL).assign(visit=lambda t: t.start / 180), START_STOP),
    ],
)
def test_sound_columns_pass_in_silence(table, options, recwarn):
    checked(table, **options)
    assert not [each for each in recwarn if each.category is UserWarning]


def test_a_hospital_whose_event_is_flipped_is_named():
    table = followed(4000).assign(site=list("ABCD") * 1000)
    with pytest.warns(UserWarning, match="At D, .* flipped"):
        checked(table.assign(status=table.status ^ (table.site == "D")), site="site")


@pytest.mark.parametrize(("column", "factor"), [("days", 1 / 7), ("days", 24), ("age", 12)])
def test_a_hospital_with_another_unit_is_named(column, factor):
    table = followed(4000).assign(site=list("ABCD") * 1000)
    table[column] *= np.where(table.site == "D", factor, 1)
    with pytest.warns(UserWarning, match=f"At D, '{column}' .* another unit") as told:
        checked(table, site="site")
    assert not [each for each in told if "At A" in str(each.message)]


def test_neither_case_mix_nor_a_cohort_rule_is_taken_for_another_unit(recwarn):
    table = followed(4000)
    checked(table.assign(site=np.where(table.age < 36, "young", table.id % 2)), site="site")
    checked(table, require="age >= 75")
    assert not [each for each in recwarn if "another unit" in str(each.message)]


NUMBER = {"duration": None, "horizons": (), "bounds": (0, 10)}


def test_the_quartiles_of_a_scale_have_intervals_that_hold_its_points():
    table = followed(3000).assign(status=lambda t: (t.age + t.id % 30) // 20)
    rows = simulate(table.drop(columns="days"), **NUMBER).cohort.query("column == 'status'")
    exact = table.status.quantile([0.25, 0.5, 0.75]).to_numpy()
    assert ((rows.lower <= exact) & (exact <= rows.upper) & (rows.upper - rows.lower < 1.5)).all()


@pytest.mark.parametrize(
    ("label", "message"),
    [(SMALL.status, "only two values"), ((7 + SMALL.id % 29 / 10) * ~EVERY_TENTH, "status=0")],
)
def test_a_number_that_is_a_flag_or_has_zero_for_unknown_is_doubted(label, message):
    with pytest.warns(UserWarning, match=message):
        checked(SMALL.assign(status=label).drop(columns="days"), **NUMBER)
