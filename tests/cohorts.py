"""Made-up patients, and a federation whose parts a test can reach."""

from dataclasses import replace

import numpy as np
import pandas as pd

from aggregator.journal import Journal
from aggregator.rounds import run_study
from protocols.observer import Observer
from protocols.privacy.secure_sum import tally
from protocols.records.records import Records
from protocols.study.request import Request
from protocols.study.settings import Settings
from simulations.federation import approved_hospital
from simulations.preparing import prepare
from teacher_node.kernel.ledger import Ledger


def patients(count=3000, *, seed=0, visits=1, first_id=0):
    """About 15% die. A model that knew the true risk would have an AUROC near 0.83."""
    rng = np.random.default_rng(seed)
    patient = np.repeat(np.arange(count), rng.integers(1, visits + 1, count))
    rows = len(patient)
    age = rng.normal(65, 12, count).round()[patient]
    pressure, lactate = rng.normal(120, 20, rows).round(), rng.lognormal(0.5, 0.5, rows).round(2)
    ward = rng.choice(["medical", "surgical", "cardiac", "None"], rows)
    logit = (age - 65) / 14 - (pressure - 120) / 30 + 1.6 * (np.log(lactate) - 0.5)
    logit += 0.8 * (ward == "cardiac") - 2.5
    return pd.DataFrame(
        {
            "patient": [f"P{first_id + each:06d}" for each in patient],
            "age": age,
            "pressure": pressure,
            "lactate": np.where(rng.random(rows) < 0.1, np.nan, lactate),
            "ward": ward,
            "sex": rng.choice(["F", "M"], count)[patient],
            "died": (rng.random(rows) < 1 / (1 + np.exp(-logit))).astype(int),
        }
    )


def timed(table, *, seed=0):
    """The patients with `days` to death or censoring. Whole days make ties, and some are 0."""
    rng = np.random.default_rng(seed)
    hazard = np.exp((table.age - 65) / 14 + 0.8 * (table.ward == "cardiac"))
    death, lost = 90 * (rng.exponential(1 / hazard)) ** 1.3, rng.uniform(0, 120, len(table))
    return table.assign(died=(death <= lost).astype(int), days=np.minimum(death, lost).round())


CAUSES = {"positive": "1", "censored": "0"}


def competing(table, *, seed=0):
    """As `timed`, but `died` is 2 for another cause of death, whose hazard rises with age."""
    table, rng = timed(table, seed=seed), np.random.default_rng([seed, 2])
    other = np.ceil(rng.exponential(60 * np.exp((60 - table.age) / 20)))
    return table.assign(
        died=table.died.mask(other < table.days, 2), days=np.fmin(table.days, other)
    )


def stays(table, *, seed=0):
    """The patients with a skewed length of `stay`, in place of `died`."""
    typical = 1.5 + (table.age - 65) / 30 + 0.5 * (table.ward == "cardiac")
    stay = np.random.default_rng([seed, 1]).lognormal(typical, 0.5).round(1)
    return table.drop(columns="died").assign(stay=stay)


def pool(count=400, *, visits=1):
    return patients(count, seed=99, visits=visits, first_id=900_000).drop(columns="died")


def simulation(tables=None, *, unlabeled=None, **options):
    """Three hospitals, prepared but not yet run."""
    if tables is None:
        tables = {name: patients(300, seed=at, first_id=1000 * at) for at, name in enumerate("ABC")}
    options = {"label": "died", "patient": "patient", "seed": 0, "rounds": 2} | options
    unlabeled = pool() if unlabeled is None else unlabeled
    return prepare(Settings().with_options(**options), Observer(), records=tables, pool=unlabeled)


def with_table(prepared, name, table):
    """The same study, with other records at one hospital."""
    hospitals = prepared.data.hospitals | {name: Records.load(table)}
    return replace(prepared, data=replace(prepared.data, hospitals=hospitals))


class Federation:
    """Hospitals that answer directly unless they are `away`, with a record of every request."""

    def __init__(self, prepared):
        self.prepared, self.study = prepared, prepared.study
        self.ledgers = {name: Ledger() for name in prepared.data.hospitals}
        self.hospitals = {
            name: approved_hospital(prepared, name, ledger) for name, ledger in self.ledgers.items()
        }
        self.requests, self.away = [], set()

    def without_cells(self):
        """Load the cohorts and take their columns away, since no reply may wait for a parse."""
        for cohort in (each._cohort for each in self.hospitals.values()):
            cohort.load("cpu")
            memo, table = cohort.records.memo, cohort.records.table
            cohort.records = replace(cohort.records, table=table[[]])
            cohort.records.memo.update(memo)
        return self

    def present(self):
        return [name for name in self.hospitals if name not in self.away]

    def nonces(self, names):
        return b""

    def ask(self, request, names, what=""):
        self.requests.append(request)
        replies = [self.hospitals[name].answer(request) for name in names if name not in self.away]
        return replies if len(replies) == len(names) else None

    def exchange(self, request):
        return self.ask(request, self.hospitals)

    def total(self, request):
        """The noisy integers, as (copies, *shape)."""
        step = self.study.plan[Request.from_bytes(request).release]
        return tally(self.exchange(request), step.size).reshape(
            getattr(step, "copies", 1), *step.shape
        )

    def run(self, journal=None):
        return run_study(
            self.study,
            self.prepared.data.pool,
            journal=journal or Journal(self.study),
            exchange=self,
            observer=Observer(),
            simulated=True,
        )


def honest_requests(prepared):
    """What the aggregator sends in an undisturbed run, in the plan's order."""
    federation = Federation(prepared)
    federation.run()
    return federation.requests


def first_round(prepared):
    """The honest request of the first round."""
    place = next(at for at, step in enumerate(prepared.study.plan) if step.is_round)
    return honest_requests(prepared)[place]


def altered(request, **content):
    original = Request.from_bytes(request)
    return replace(original, content=original.content | content).to_bytes()
