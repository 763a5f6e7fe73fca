"""Open patient tables for the benchmarks, from the folder that FEDPATE_DATA names."""

import os
from pathlib import Path

import pandas as pd

DATA = Path(os.environ.get("FEDPATE_DATA", Path(__file__).resolve().parents[2] / "shared/data"))
DIED_OR_HOSPICE = (11, 13, 14, 19, 20, 21)
HEART_HOSPITALS = ("cleveland", "hungarian", "switzerland", "va")


def data(name: str) -> Path:
    if not (DATA / name).exists():
        raise SystemExit(f"Skipped: {DATA / name} is absent. See docs/benchmarks.md.")
    return DATA / name


def stroke() -> pd.DataFrame:
    """Death within 14 days. The nine largest countries are a hospital each, and the rest one."""
    table = pd.read_csv(data("stroke/patients.csv.gz"))
    country = table.pop("country")
    table["site"] = country.mask(country.isin(country.value_counts().index[9:]), "elsewhere")
    return table.drop(columns=["hospital", "year", "outcome_6m"])


def icu() -> pd.DataFrame:
    """Each stay, with the mean, last value, extremes and count of each variable over 48 hours."""
    if (DATA / "icu/summary.csv.gz").exists():
        return pd.read_csv(DATA / "icu/summary.csv.gz")
    return icu_summary()


def icu_summary() -> pd.DataFrame:
    events = pd.read_parquet(data("icu/events.parquet")).query("value >= 0 and variable != ''")
    values = events.sort_values("hours", kind="stable").groupby(["stay", "variable"])["value"]
    wide = values.agg(["mean", "last", "min", "max", "count"]).unstack().astype(float).round(3)
    wide.columns = [f"{variable}_{statistic}" for statistic, variable in wide.columns]
    wide = wide.loc[:, wide.nunique() > 1]  # Ventilation is recorded only when it is on.
    stays = (
        pd.read_csv(data("icu/stays.csv.gz")).drop(columns="length_of_stay").join(wide, on="stay")
    )
    return stays.fillna({name: 0 for name in stays if name.endswith("_count")})


def diabetes() -> pd.DataFrame:
    """Readmission within 30 days, for those who left alive and not to a hospice."""
    table = pd.read_csv(data("diabetes/encounters.csv.gz"), dtype=str, keep_default_na=False)
    table = table[~table["discharge_disposition_id"].astype(int).isin(DIED_OR_HOSPICE)]
    codes = {name: "code " + table[name] for name in table.filter(regex="_id$")}
    soon = (table["readmitted"] == "<30").astype(int)
    return table.assign(**codes, readmitted=soon).drop(columns="encounter_id")


def adult() -> pd.DataFrame:
    return pd.read_csv(data("adult/people.csv.gz"))


def heart() -> dict[str, pd.DataFrame]:
    return {name: pd.read_csv(data(f"heart/{name}.csv"), na_values="?") for name in HEART_HOSPITALS}
