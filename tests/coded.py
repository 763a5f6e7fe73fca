"""Made-up patients whose risk lies in their codes and notes."""

import numpy as np
import pandas as pd

FILLER = [f"{start}{end}" for start in ("lung", "renal", "pain", "stable") for end in "abcdefghij"]
CODES = np.array([f"{letter}{n // 10:02}.{n % 10}" for letter in "AEIJ" for n in range(250)])
#: A code that the pool lacks, and a family whose members are each too rare to learn
UNSEEN, FAMILY = "Z99.1", "I07"


def coded(count, *, seed=0, first_id=0, unseen=True):
    """Two diagnoses and a note for each. `sepsis`, `UNSEEN` and `FAMILY` raise the risk."""
    rng = np.random.default_rng(seed)
    first, second = rng.choice(CODES, (2, count)).astype(object)
    first[rng.random(count) < 0.12 * unseen] = UNSEEN
    family = rng.random(count) < 0.15
    second[family] = [f"{FAMILY}.{n}" for n in rng.integers(100, size=family.sum())]
    septic, age = rng.random(count) < 0.3, rng.normal(65, 10, count).round()
    findings = np.where(septic, "Sepsis.", rng.choice(["No sepsis.", "Well."], count))
    notes = [
        f'{" ".join(rng.choice(FILLER, 6))},\n"{rng.choice(FILLER)}" 発熱. {each}'
        for each in findings
    ]
    logits = -2.5 + 2.5 * (first == UNSEEN) + 2 * family + 2 * septic + (age - 65) / 20
    columns = {"patient": first_id + np.arange(count), "age": age, "dx1": first, "dx2": second}
    died = (rng.logistic(size=count) < logits).astype(int)
    return pd.DataFrame(columns | {"note": notes, "died": died})


def coded_pool(count=300):
    return coded(count, seed=99, first_id=900_000, unseen=False).drop(columns="died")


def code_list(*tables):
    """The diagnoses as a row for each code."""
    return pd.concat(tables).melt("patient", ["dx1", "dx2"], value_name="dx")[["patient", "dx"]]
