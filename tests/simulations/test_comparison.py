import csv
import html
import os
import re
import subprocess
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from sklearn.tree import DecisionTreeClassifier

from aggregator.results.charts import Style
from fedpate import compare
from learners.plugins import register_model
from protocols.errors import InputError
from protocols.study.methods.graded import GradedVotes
from protocols.study.settings import Settings
from simulations.comparison import auditing
from simulations.comparison.arms import ARMS, Arm
from simulations.comparison.fitted import Fitted
from simulations.comparison.report import fairness, influence, robustness
from simulations.comparison.report.page import verdicts
from simulations.comparison.results import COLUMNS, Results
from simulations.comparison.scenarios import Variations
from simulations.comparison.trial import JoinedSplit, Trial
from tests.cohorts import patients, simulation, stays

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
MARKUP, FORMULA = "<script>alert($x^$)</script>", "=cmd|sex"
COMMON = {"label": "died", "patient": "patient", "jobs": 1, "seeds": 1, "epsilon": 3, "rounds": 2}
QUICK = COMMON | {
    "arms": ["fedpate"],
    "skip": ["rarity", "size", "hospital", "influence", "canary"],
}


def cohort(count=3000):
    """Pressure is read 25 higher from 2003. One group is tiny, and one is named in markup."""
    table, random = patients(count, visits=2), np.random.default_rng(0)
    person = pd.factorize(table["patient"])[0]
    table["year"] = random.integers(2001, 2005, count)[person]
    table["site"] = random.choice(["north", "south", "east"], count)[person]
    table["pressure"] += 25 * (table["year"] >= 2003)
    table["sex"] = table["sex"].replace("F", MARKUP).where(person % 100 > 0, "unknown")
    return table.rename(columns={"sex": FORMULA})


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """Every default arm and every audit, on two splits."""
    out = tmp_path_factory.mktemp("comparison")
    options = {"seeds": 2, "audit_seeds": 1, "epsilon": [3, 1], "groups": [FORMULA], "time": "year"}
    return compare(cohort(), site="site", out=out, **COMMON | options), out


def test_the_table_is_long_and_has_every_arm_and_audit(whole):
    table = pd.read_csv(whole[1] / "results.csv")
    assert list(table.columns) == COLUMNS
    assert not table.duplicated(COLUMNS[:-1]).any()
    defaults = {name for name, arm in ARMS.items() if arm.default}
    for audit in ("utility", "fairness", "membership"):
        assert set(table.arm[table.audit == audit]) == defaults
    assert {"rarity", "size", "time", "hospital", "influence", "canary"} <= set(table.audit)
    for audit in ("influence", "group_influence", "time"):
        assert {"pooled", "fedpate", "paper-low", "paper-high"} <= set(
            table.arm[table.audit == audit]
        )


def test_a_tight_clip_shifts_influence_to_the_majority_and_the_report_says_who_leans(whole):
    results, survivors = whole[0], "group == 'died=0' and period == ''"
    shares = results.means("group_influence", "share").query(survivors).set_index("arm")["share"]
    assert shares["paper-high"] - 0.05 > shares["pooled"] == pytest.approx(0.5, abs=0.08)
    own = results.table.eval(f"arm == 'fedpate' and metric == 'share' and {survivors}")
    for gain, words in ((0.2, "lean more on the majority with died = 0"), (0, "on no majority")):
        table = results.table.assign(value=results.table.value.mask(own, shares["pooled"] + gain))
        assert words in influence.influence(Results(table, results.setup)).conclusion
    assert "High preset leans more on the majority with died = 0" in verdicts(results)[-1]


def test_only_the_arm_that_says_so_casts_graded_votes(whole):
    def planned(trial, settings):
        raise KeyboardInterrupt(trial.draft(settings))

    assert "fedpate, graded votes" in (whole[1] / "figures/headline.svg").read_text()
    trial = Trial.of(
        simulation(), Settings().with_options(label="died", patient="patient", classes=["0", "1"])
    )
    for arm in (arm for arm in ARMS.values() if arm.options):
        with pytest.raises(KeyboardInterrupt) as caught:
            replace(arm.fit, run=planned)(trial, 3)
        assert not caught.value.args[0].steps(GradedVotes)


def test_each_private_arm_spends_its_budget_and_no_more(whole):
    spent = whole[0].rows("privacy", "epsilon_spent", every_epsilon=True)
    budgeted = spent[spent.arm.map(lambda arm: ARMS[arm].budgeted)]
    assert (budgeted.value / budgeted.epsilon).between(0.97, 1).all()
    true = spent.groupby("arm").value.max()
    assert true["paper-high"] < 20 < 100 < true["paper-low"] < true["pooled"]


def test_the_baselines_are_strong(whole):
    auroc = whole[0].overall("utility", "auroc")["mean"]
    assert auroc["pooled"] > max(0.75, auroc["alone"], auroc["fedpate"])
    assert auroc["central-dp-sgd"] > auroc["pooled"] - 0.03


def test_the_report_says_plainly_who_wins(whole):
    table = whole[0].table
    scores = (table.audit == "utility") & (table.metric == "auroc")

    def verdict(central):
        fixed = table.value.mask(scores, 0.7)
        fixed = fixed.mask(scores & (table.arm == "central-dp-sgd"), table.seed.map(central.get))
        found = verdicts(Results(table.assign(value=fixed.astype(float)), whole[0].setup))
        return next(each for each in found if each.startswith("Central"))

    assert "does better than fedpate" in verdict({0: 0.8, 1: 0.801})
    assert "does worse than fedpate" in verdict({0: 0.6, 1: 0.601})
    assert "not clearly better or worse" in verdict({0: 0.8, 1: 0.6})


def test_the_verdict_on_later_periods_gives_the_scores_and_not_only_their_drop(whole):
    later = whole[0].rows("time", "auroc").groupby("arm").value.mean()
    conclusion = robustness.over_time(whole[0]).conclusion
    assert f"{later['fedpate']:.3f} for fedpate, {later['pooled']:.3f} without" in conclusion


def test_the_shift_is_found_in_its_year_and_not_on_shuffled_years(whole):
    drift = robustness.drift(whole[0], "time", "period")
    assert drift.domain_accuracy.idxmax() == "2003"
    assert drift.real.to_dict() == {"2002": False, "2003": True, "2004": True}
    table = cohort()
    person = pd.factorize(table["patient"])[0]
    year = np.random.default_rng(1).integers(2001, 2005, 3000)[person]
    dated = table.assign(year=[f"{each}-06-15" for each in year])
    shuffled = compare(dated, time="year", **QUICK | {"arms": ["pooled"]})
    assert robustness.drift(shuffled, "time", "period").real.tolist() == [False] * 3


def test_a_small_group_is_marked_and_not_scored(whole):
    rows = whole[0].table.query("audit == 'fairness'")
    assert set(rows.metric[rows.group == f"{FORMULA}=unknown"]) == {"records", "too_small"}
    assert "Too small to judge: unknown" in fairness.fairness(whole[0], FORMULA, 1).conclusion


def test_the_canaries_catch_the_control_and_pass_the_real_run(whole):
    bound = whole[0].rows("canary", "epsilon_lower_bound").set_index("group").value
    assert bound[""] < 3 < bound["noise=0.01"]


def test_users_text_stays_text_and_no_id_is_shown(whole):
    page = (whole[1] / "report.html").read_text()
    assert MARKUP not in page
    assert html.escape(MARKUP) in page
    assert "is not private" in page
    assert not re.search(r"""(src|href)=["'](?!data:|#)""", page)
    with (whole[1] / "results.csv").open() as file:
        assert not any(cell.startswith("=") for row in csv.reader(file) for cell in row)
    for path in whole[1].rglob("*.*"):
        assert not re.search(r"\bP00\d{4}\b", path.read_text())
    for path in (whole[1] / "figures").iterdir():
        assert not any("script" in each.tag for each in ElementTree.parse(path).iter())


@pytest.mark.browser
def test_the_report_fits_a_phone_and_a_desk_in_a_browser(whole, tmp_path):
    source = html.escape((whole[1] / "report.html").read_text())
    frames = "".join(f'<iframe width={width} srcdoc="{source}"></iframe>' for width in (360, 1280))
    (tmp_path / "frames.html").write_text(
        f"""<meta charset=utf-8>{frames}<script>onload = () => document.body.textContent =
        [...document.querySelectorAll("iframe")].map(({{contentDocument: page}}) => {{
          page.querySelectorAll("details").forEach(each => each.open = true);
          const root = page.documentElement;
          const drawn = [...page.querySelectorAll("svg")].filter(image => image.clientWidth > 300);
          return `overflow ${{root.scrollWidth - root.clientWidth}} figures ${{drawn.length}}`;
        }}).join("; ")</script>"""
    )
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --dump-dom"
    flags += " --no-sandbox" if os.geteuid() == 0 else ""
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path / 'profile'}"]
    shown = subprocess.run(
        [*command, (tmp_path / "frames.html").as_uri()], capture_output=True, text=True, timeout=120
    )
    fits = f"overflow 0 figures {len(list((whole[1] / 'figures').iterdir()))}"
    assert f"<body>{fits}; {fits}" in shown.stdout


def test_an_interrupted_comparison_resumes_and_other_settings_are_refused(tmp_path, monkeypatch):
    table, options, ran, run = patients(800), QUICK | {"seeds": 3}, [], auditing.run_job

    def interrupted(job):
        ran.append(job.seed)
        if ran == [0, 1]:
            raise KeyboardInterrupt
        return run(job)

    undisturbed = compare(table, **options)
    monkeypatch.setattr(auditing, "run_job", interrupted)
    with pytest.raises(KeyboardInterrupt):
        compare(table, out=tmp_path, **options)
    resumed = compare(table, out=tmp_path, **options)
    assert ran == [0, 1, 1, 2]
    pd.testing.assert_frame_equal(resumed.table, undisturbed.table)
    page = (tmp_path / "report.html").read_text()
    for data, more in ((table.assign(age=table.age + 1), {}), (table, {"ignore": "ward"})):
        with pytest.raises(InputError, match="other data or settings"):
            compare(data, out=tmp_path, **options | more)
    assert (tmp_path / "report.html").read_text() == page


def test_no_patient_is_on_both_sides_of_a_shift():
    table = patients(3000, visits=3)
    table["year"] = np.random.default_rng(0).integers(2001, 2004, len(table))
    prepared = simulation({"A": table[::2], "B": table[1::2]}, ignore="year")
    vary = Variations(prepared, "time")
    found = list(vary.later(JoinedSplit.of(prepared.data), "year", np.array([2001, 2002, 2003])))
    assert [scenario.period for scenario in found] == ["2002", "2003"]
    for scenario in found:
        train = scenario.data.records.table
        assert train.year.max() < int(scenario.period)
        for other in (scenario.data.test, scenario.shifted):
            assert not other.table.patient.isin(train.patient).any()


def test_findings_get_a_best_a_worst_and_a_mean(tmp_path):
    table = patients(1500)
    coin = np.random.default_rng(0).random(1500) < 0.3
    table["died"] = np.char.add(np.where(table.died, "dead|", "none|"), np.where(coin, "coin", ""))
    results = compare(table, findings="|", groups=["sex"], out=tmp_path, **QUICK)
    best, mean, worst = (
        results.overall("utility", name)["mean"]["pooled"]
        for name in ("best_auroc", "auroc", "worst_auroc")
    )
    assert best > 0.7 > 0.6 > worst
    assert mean == pytest.approx((best + worst) / 2)
    assert f"{best:.3f} (dead)" in (tmp_path / "report.html").read_text()


def test_a_plug_in_reaches_the_workers_and_an_arm_that_cannot_use_it_is_noted(tmp_path):
    register_model("compared-tree", lambda _: DecisionTreeClassifier(max_depth=3, random_state=0))
    table = patients(900)
    table["died"] = np.select([table.died == 1, table.age > 75], ["dead", "frail"], "well")
    arms = {
        "arms": ["fedpate", "objective-perturbation", "gnmax"],
        "student_model": "compared-tree",
    }
    results = compare(
        table, groups=["sex"], out=tmp_path, **QUICK | arms | {"jobs": 2, "rounds": None}
    )
    assert set(results.table.arm) == {"pooled", "fedpate", "gnmax"}
    assert results.overall("utility", "best_auroc")["mean"]["pooled"] > 0.8
    assert "Objective perturbation was left out" in (tmp_path / "report.html").read_text()


def test_an_arm_is_one_object(tmp_path, monkeypatch):
    def by_age(trial, epsilon):
        return Fitted.of(lambda part: (part.records.table[["age"]].to_numpy(float) - 90) / 14)

    arm = Arm(
        "age", Style("Age alone", "#000", "up"), "The old are at risk.", by_age, budgeted=False
    )
    monkeypatch.setitem(ARMS, arm.name, arm)
    options = {"arms": ["age"], "epsilon": [3, 1], "groups": ["sex"]}
    results = compare(patients(), out=tmp_path, **QUICK | options)
    auroc = results.overall("utility", "auroc")["mean"]
    assert 0.6 < auroc["age"] < auroc["pooled"]
    assert "The old are at risk." in (tmp_path / "report.html").read_text()
    assert "Age alone" in (tmp_path / "figures/auroc-by-epsilon.svg").read_text()


def test_a_number_gets_the_same_audits_in_its_own_measure(tmp_path):
    table = stays(cohort())
    table["stay"] *= table["site"].map({"north": 1, "south": 1, "east": 4})
    options = {"label": "stay", "bounds": (0, 400), "site": "site", "time": "year"}
    options |= {"arms": ["fedpate", "alone", "textbook"], "groups": [FORMULA]}
    results = compare(table, out=tmp_path, **COMMON | options)
    for audit in ("utility", "size", "time", "hospital", "fairness"):
        assert {"pooled", "fedpate"} <= set(results.rows(audit, "r2").arm)
    assert set(results.table.audit[results.table.metric == "auroc"]) == {"membership"}
    assert robustness.drift(results, "time", "period").real.tolist() == [False, True, True]
    # Only a patient's own hospital's model knows how long stays are there.
    r2 = results.overall("utility", "r2")["mean"]
    assert r2["alone"] > r2["pooled"] + 0.1
    page = (tmp_path / "report.html").read_text()
    assert "Textbook PATE was left out" in page and "Too small to judge: unknown" in page
    assert set(re.findall(r"AUROC.{0,14}", page)) == {"AUROC of the attack"}


def test_the_command_marks_a_grid_search_as_uncharged(cli):
    patients(800).to_csv("records.csv", index=False)
    words = (
        "--label died --patient patient --seeds 1 --jobs 1 --epsilon 2 --skip size --skip rarity"
    )
    status, shown, _ = cli(
        "compare",
        "records.csv",
        *words.split(),
        "--arm=objective-perturbation",
        "--grid-search",
        "--skip=rerun",  # an audit of release 0.2
        "--out=c",
    )
    assert status == 0
    assert "not private" in shown
    assert "objective-perturbation-tuned" in set(pd.read_csv("c/results.csv").arm)
    with open("c/report.html") as page:  # noqa: PTH123
        assert "uncharged" in page.read()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"arms": ["best"]}, "no arm 'best'"),
        ({"seeds": 0}, "seeds"),
        ({"epsilon": [1, -1]}, "epsilon"),
        ({"groups": ["patient"]}, "patient id"),
        ({"groups": ["lactate"]}, "bands"),
        ({"groups": ["absent"]}, "absent"),
        ({"time": "absent"}, "absent"),
        ({"time": "lactate"}, "periods"),
        ({"time": "ward"}, "ward"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(tmp_path, options, words):
    with pytest.raises(InputError, match=words):
        compare(patients(500), out=tmp_path / "c", **QUICK | options)
    assert not (tmp_path / "c").exists()


def test_an_interval_of_a_share_stays_within_0_and_1(whole):
    rows = [
        ("fedpate", 3.0, seed, "utility", "auroc", "", "", v) for seed, v in enumerate([0.99, 0.9])
    ]
    results = Results(pd.DataFrame(rows, columns=COLUMNS), whole[0].setup)
    (found,) = results.summary("utility", "auroc").itertuples()
    assert (found.low, found.high) == (pytest.approx(0.373, abs=1e-3), 1)
