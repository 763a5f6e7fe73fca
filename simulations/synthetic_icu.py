"""Synthetic ICU cohorts. No real patient is in them, and they support no clinical claim.

The years, the ethnicity mix and the outcome rates follow table 6 of Suriyakumar, Papernot,
Goldenberg and Ghassemi 2021. The physiology is invented.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

from protocols.arrays import Bools, Floats, Ints
from protocols.disk.atomic import new_folder
from protocols.errors import raise_problems
from protocols.limits import MAX_HOSPITALS

MAX_PATIENTS = 500_000
MAX_HOURS = 240

VASOPRESSOR = ("stay off", "onset", "wean", "stay on")
SWITCH_YEAR = 2009
ETHNICITIES = ("Asian", "Black", "Hispanic", "Other", "White")
STAYS_BY_YEAR = {
    2001: (5, 48, 7, 217, 319),
    2002: (23, 102, 25, 520, 937),
    2003: (34, 116, 45, 465, 1203),
    2004: (31, 134, 38, 353, 1236),
    2005: (50, 142, 48, 279, 1323),
    2006: (60, 160, 62, 215, 1434),
    2007: (58, 170, 73, 235, 1645),
    2008: (69, 162, 90, 136, 1691),
    2009: (53, 150, 70, 180, 1612),
    2010: (55, 177, 71, 303, 1568),
    2011: (63, 191, 89, 268, 1622),
    2012: (42, 127, 55, 276, 945),
}
DEATH_LOG_ODDS = np.array([0.1, -0.5, -0.5, 0.7, 0.0]) - 3.4  # by ethnicity, at average health
HEART, LUNGS, KIDNEYS, INFECTION, BRAIN = range(5)
NOTICE = """\
SYNTHETIC DATA, made by `fedpate synthesize`. No real patient is in these files.

synthetic_stays.csv       one row a stay
synthetic_events.parquet  measurements: stay, hours since admission, variable, code, value
synthetic_codes.csv       the variable that each code of the two record systems stands for

The labels are died, long_stay (over 3 days) and vasopressor (its course from hour 30 to 34).
They, hours_in_icu and hours_to_death give each other away, so ignore all but your label:

fedpate simulate synthetic_stays.csv --events synthetic_events.parquet --record stay \\
    --patient patient --site hospital --label died --out run --ignore long_stay \\
    --ignore vasopressor --ignore 'hours_*' --ignore admitted
"""


class Sign(NamedTuple):
    """A variable. `link` is its correlation with its organ's failure."""

    organ: int
    link: float
    usual: float
    spread: float
    hourly_chances: tuple[float, float]  # of a measurement, in the old and the new system
    skewed: bool = False
    ceiling: float = np.inf
    new_bias: float = 0.0  # in spreads


SIGNS = {
    "heart_rate": Sign(HEART, 0.45, 86, 16, (0.9, 0.95)),
    "systolic_pressure": Sign(HEART, -0.5, 120, 20, (0.85, 0.9), new_bias=0.2),
    "mean_pressure": Sign(HEART, -0.6, 79, 13, (0.85, 0.9), new_bias=-0.4),
    "lactate": Sign(HEART, 0.7, 1.9, 0.55, (0.05, 0.09), skewed=True),
    "respiratory_rate": Sign(LUNGS, 0.5, 19, 0.25, (0.85, 0.95), skewed=True, new_bias=0.3),
    "oxygen_saturation": Sign(LUNGS, -0.45, 97, 2.4, (0.85, 0.9), ceiling=100),
    "inspired_oxygen": Sign(LUNGS, 0.6, 0.48, 0.3, (0.2, 0.08), skewed=True, ceiling=1),
    "ph": Sign(LUNGS, -0.5, 7.38, 0.07, (0.12, 0.08)),
    "creatinine": Sign(KIDNEYS, 0.75, 1.05, 0.55, (0.08, 0.08), skewed=True),
    "urea_nitrogen": Sign(KIDNEYS, 0.7, 21, 0.6, (0.08, 0.08), skewed=True),
    "urine_output": Sign(KIDNEYS, -0.45, 75, 0.8, (0.55, 0.35), skewed=True, new_bias=0.5),
    "potassium": Sign(KIDNEYS, 0.3, 4.1, 0.55, (0.11, 0.1)),
    "temperature": Sign(INFECTION, 0.5, 37, 0.7, (0.35, 0.28)),
    "white_cells": Sign(INFECTION, 0.6, 11, 0.45, (0.07, 0.07), skewed=True),
    "platelets": Sign(INFECTION, -0.4, 190, 0.45, (0.07, 0.07), skewed=True),
    "glucose": Sign(INFECTION, 0.2, 132, 0.3, (0.25, 0.15), skewed=True),
    "coma_scale": Sign(BRAIN, -0.8, 12.5, 2.8, (0.3, 0.1), ceiling=15, new_bias=0.6),
    "sodium": Sign(BRAIN, 0.15, 139, 4.5, (0.08, 0.09)),
    "vasopressor_rate": Sign(HEART, 0.5, 0.1, 0.6, (0.9, 0.9), skewed=True),
}
CODES = [f"{system}_{name}" for system in ("old", "new") for name in SIGNS]


@dataclass(frozen=True)
class SyntheticCohort:
    """A row for each stay, and their measurements as a long table."""

    stays: pd.DataFrame
    events: pd.DataFrame

    def save(self, folder: Path) -> None:
        """Write the tables, and a notice that they are synthetic, into a new or empty folder."""
        codes = pd.DataFrame({"code": CODES, "variable": 2 * list(SIGNS)})
        with new_folder(folder) as draft:
            self.stays.to_csv(draft / "synthetic_stays.csv", index=False)
            self.events.to_parquet(draft / "synthetic_events.parquet", index=False)
            codes.to_csv(draft / "synthetic_codes.csv", index=False)
            (draft / "README.txt").write_text(NOTICE, encoding="utf-8")


def synthetic_icu(
    *,
    patients: int = 21_877,
    hospitals: int = 10,
    hours: int = 24,
    unfiltered: bool = False,
    seed: int = 0,
) -> SyntheticCohort:
    """First stays of at least 36 hours, in patients over 15, with `hours` of measurements.

    `unfiltered` adds what cohort rules are there to remove: later stays, short ones and children.

    Example:
        >>> cohort = synthetic_icu(patients=100)
        >>> list(cohort.events)
        ['stay', 'hours', 'variable', 'code', 'value']
    """
    ranges = {
        "patients": (patients, MAX_PATIENTS),
        "hospitals": (hospitals, MAX_HOSPITALS),
        "hours": (hours, MAX_HOURS),
    }
    problems = [
        f"{name} must be from 1 to {most:,}."
        for name, (value, most) in ranges.items()
        if not 0 < value <= most
    ]
    if seed < 0:
        problems.append("The seed must not be negative.")
    raise_problems(problems)
    random = np.random.default_rng(seed)
    stays = _admissions(patients, hospitals, unfiltered, random)
    failure = _organ_failure(stays, max(hours, 35), random)
    pressor = failure[HEART] + 0.4 * failure[INFECTION] > 0.6
    stays = stays.assign(
        **_outcomes(stays, failure, unfiltered, random),
        vasopressor=np.array(VASOPRESSOR)[2 * pressor[:, 30] + _pressor_later(pressor)],
    )
    return SyntheticCohort(stays, _measurements(stays, failure, pressor, hours, random))


def _admissions(
    patients: int, hospitals: int, unfiltered: bool, random: np.random.Generator
) -> pd.DataFrame:
    mix = np.array(list(STAYS_BY_YEAR.values())).ravel()
    year, ethnicity = np.divmod(random.choice(len(mix), patients, p=mix / mix.sum()), 5)
    sizes = np.linspace(2, 1, hospitals)
    hospital = random.choice(hospitals, patients, p=sizes / sizes.sum())
    age = 16 + 76 * random.beta(3.2, 1.9, patients)
    age[random.random(patients) < 0.03 * unfiltered] *= 0.15
    male = random.random(patients) < 0.57
    first = pd.to_datetime((year + min(STAYS_BY_YEAR)).astype(str), format="%Y")
    first += pd.to_timedelta(random.integers(365 * 24 * 60, size=patients), unit="min")
    patient = np.repeat(np.arange(patients), random.geometric(0.8 if unfiltered else 1, patients))
    days_later = 200 * (np.arange(len(patient)) - np.searchsorted(patient, patient))
    admitted = first[patient] + pd.to_timedelta(days_later, unit="D")
    return pd.DataFrame(
        {
            "stay": [f"synthetic-s{number}" for number in range(len(patient))],
            "patient": [f"synthetic-p{number}" for number in patient],
            "hospital": [f"synthetic-h{number + 1}" for number in hospital[patient]],
            "admitted": admitted,
            "year": admitted.year,
            "record_system": np.where(admitted.year < SWITCH_YEAR, "old", "new"),
            "ethnicity": np.array(ETHNICITIES)[ethnicity[patient]],
            "sex": np.where(male[patient], "male", "female"),
            "age": (age[patient] + days_later / 365).astype(int),
        }
    )


def _organ_failure(stays: pd.DataFrame, hours: int, random: np.random.Generator) -> Floats:
    """(organs, stays, hours), about standard normal: shared severity, each organ's, and drift."""
    count = len(stays)
    hospital, names = pd.factorize(stays["hospital"])
    case_mix = 0.15 * random.standard_normal(len(names))[hospital]
    severity = random.standard_normal(count) + case_mix + 0.02 * (stays["year"].to_numpy() - 2007)
    drift = random.standard_normal((5, count, hours), np.float32)
    for hour in range(1, hours):
        drift[..., hour] = 0.95 * drift[..., hour - 1] + np.sqrt(1 - 0.95**2) * drift[..., hour]
    drift *= 0.6
    drift += (0.5 * severity + 0.62 * random.standard_normal((5, count)))[..., None]
    return drift


def _outcomes(
    stays: pd.DataFrame, failure: Floats, unfiltered: bool, random: np.random.Generator
) -> dict[str, Floats | Ints]:
    count = len(stays)
    organs = failure[..., 18:35].mean(2)
    ethnicity = pd.Index(ETHNICITIES).get_indexer(pd.Index(stays["ethnicity"]))
    burden = np.array([0.45, 0.4, 0.35, 0.25, 0.55]) @ organs
    shock = 0.25 * np.maximum(organs[HEART], 0) * np.maximum(organs[KIDNEYS], 0)
    log_odds = DEATH_LOG_ODDS[ethnicity] + burden + shock + 0.02 * (stays["age"].to_numpy() - 64)
    died = random.random(count) < expit(log_odds)
    length = 36 + np.exp(3.5 + 0.38 * burden + 0.9 * random.standard_normal(count))
    short = random.random(count) < 0.25 * unfiltered
    length = np.where(short, random.uniform(2, 36, count), length).round(1)
    return {
        "hours_in_icu": length,
        "hours_to_death": np.where(died, length, np.nan),
        "died": died.astype(int),
        "long_stay": (length > 72).astype(int),
    }


def _pressor_later(pressor: Bools) -> Ints:
    """1 where a vasopressor that was off at hour 30 starts by hour 34, or one that was on stays."""
    later = pressor[:, 31:35]
    return np.where(pressor[:, 30], later.all(1), later.any(1)).astype(int)


def _measurements(
    stays: pd.DataFrame, failure: Floats, pressor: Bools, hours: int, random: np.random.Generator
) -> pd.DataFrame:
    new = (stays["record_system"] == "new").to_numpy().astype(int)
    present = np.arange(1, hours + 1) <= stays["hours_in_icu"].to_numpy()[:, None]
    parts = []
    for number, (name, sign) in enumerate(SIGNS.items()):
        organ = failure[sign.organ, :, :hours]
        chance = np.array(sign.hourly_chances)[new, None] ** np.exp(-0.1 * organ)  # sicker, oftener
        if name == "vasopressor_rate":
            chance *= pressor[:, :hours]
        stay, hour = np.nonzero(present & (random.random(present.shape) < chance))
        own = 0.75 * random.standard_normal(len(stays))[stay] + random.normal(0, 0.66, len(stay))
        score = sign.link * organ[stay, hour] + np.sqrt(1 - sign.link**2) * own
        change = sign.spread * (score + sign.new_bias * new[stay])
        value = sign.usual * np.exp(change) if sign.skewed else sign.usual + change
        minute = random.integers(60, size=len(stay))
        code = number + len(SIGNS) * new[stay]
        parts.append((stay, hour + minute / 60, code, value.clip(0, sign.ceiling)))
    stay, time, code, value = (np.concatenate(column) for column in zip(*parts, strict=True))
    order = np.argsort(stay * float(hours) + time, kind="stable")
    return pd.DataFrame(
        {
            "stay": pd.Categorical.from_codes(stay[order], pd.Index(stays["stay"])),
            "hours": time[order].round(3),
            "variable": pd.Categorical.from_codes(code[order] % len(SIGNS), pd.Index(list(SIGNS))),
            "code": pd.Categorical.from_codes(code[order], pd.Index(CODES)),
            "value": value[order].round(2),
        }
    )
