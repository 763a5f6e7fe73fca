"""Codes and words: the student against a lasso without privacy, and what many codes cost.

python -m benchmarks.tokens codes
python -m benchmarks.tokens notes --notes sentences.csv.gz [--text-encoder minilm]
python -m benchmarks.tokens scale
"""

import argparse
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse, special
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import fedpate
from benchmarks import made_up
from benchmarks.commands import FEDPATE, cost
from benchmarks.manual import add_write_option, publish

POOL, TEST, TOPICS, MATTER = 300, 20_000, 20, 150
CASES = {
    "Independent codes": {},
    "Codes that follow age and each other": {"related": True},
    "Families of codes that act alike": {"families": True},
}


class Coded(NamedTuple):
    table: pd.DataFrame
    codes: pd.DataFrame
    matrix: sparse.csr_array


def coded(
    patients: int, codes: int, seed: int, related: bool = False, families: bool = False
) -> Coded:
    """Patients with about 25 codes each, by Zipf's law. 150 of the 3,000 commonest matter."""
    rng, frequencies = np.random.default_rng(seed), 1 / (10 + np.arange(codes))
    age = rng.standard_normal(patients)
    counts = 1 + rng.poisson(25 * (rng.gamma(2, 0.5, patients) if related else np.ones(patients)))
    row = np.repeat(np.arange(patients), counts)
    code = rng.choice(codes, len(row), p=frequencies / frequencies.sum())
    if related:
        topic = TOPICS * special.ndtr((age + rng.standard_normal(patients)) / 2**0.5)
        own = code // TOPICS * TOPICS + topic.astype(int)[row]
        code = np.where(rng.random(len(row)) < 0.6, own, code)
    matrix = sparse.csr_array((np.ones(len(row), bool), (row, code)), (patients, codes))
    numbers, weights = rng.permutation(codes), np.zeros(codes)
    weights[rng.choice(3_000, MATTER, replace=False)] = rng.normal(0.3 * related, 1.5, MATTER)
    if families:
        weights = (rng.normal(0, 1.2, codes) * (rng.random(codes) < 0.05))[numbers // 10]
    logits = matrix @ weights + 0.7 * related * age
    table = pd.DataFrame({"patient": np.arange(patients), "age": (60 + 15 * age).round()})
    table["died"] = (rng.logistic(size=patients) < logits - logits.mean() - 2.5).astype(int)
    names = np.array([f"{chr(65 + n // 1000)}{n // 10 % 100:02}.{n % 10}" for n in numbers])
    listed = pd.DataFrame({"patient": row, "code": pd.Categorical.from_codes(code, names)})
    return Coded(table, listed, matrix)


def codes_row(case: str, patients: int, seed: int) -> dict[str, float]:
    table, codes, matrix = coded(patients + POOL + TEST, 10_000, seed, **CASES[case])
    train, pool, test = table[:patients], table[patients:-TEST], table[-TEST:]
    with tempfile.TemporaryDirectory() as folder:
        codes.to_parquet(listed := Path(folder) / "codes.parquet")
        fedpate.simulate(
            train,
            pool=pool.drop(columns="died"),
            code_lists=[listed],
            label="died",
            patient="patient",
            seed=seed,
            out=Path(folder) / "run",
        )
        student = fedpate.load_student(Path(folder) / "run", code_lists=[listed])
        risks = student.predict_proba(test)[:, 1]
    design = sparse.csr_matrix(sparse.hstack([matrix, (table[["age"]] - 60) / 15], "csr", float))
    design.indices, design.indptr = design.indices.astype("i4"), design.indptr.astype("i4")
    lassos = (
        LogisticRegression(l1_ratio=1, C=each, solver="liblinear", tol=1e-2)
        .fit(design[:patients], train["died"])
        .decision_function(design[-TEST:])
        for each in (0.1, 0.25)
    )
    lasso = max(roc_auc_score(test["died"], each) for each in lassos)
    return {"Student": roc_auc_score(test["died"], risks), "Without privacy": lasso}


def notes_row(table: pd.DataFrame, encoder: str | None, seed: int) -> dict[str, float]:
    """Reports are split 70/15/15 into the hospitals' records, the pool and a test set."""
    reports = pd.factorize(table["report"])[0]
    part = np.random.default_rng(seed).random(reports.max() + 1)[reports]
    train, pool, test = table[part < 0.7], table[(part >= 0.7) & (part < 0.85)], table[part >= 0.85]
    run = fedpate.simulate(
        train,
        pool=pool.drop(columns="adverse_event"),
        label="adverse_event",
        patient="report",
        text="sentence",
        text_encoder=encoder,
        epsilon=3.54,
        seed=seed,
    )
    words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True).fit(train["sentence"])
    plain = LogisticRegression(C=30, solver="liblinear")
    plain.fit(words.transform(train["sentence"]), train["adverse_event"])
    scores = {
        "Student": run.student.predict_proba(test)[:, 1],
        "Without privacy": plain.decision_function(words.transform(test["sentence"])),
    }
    return {name: roc_auc_score(test["adverse_event"], own) for name, own in scores.items()}


def scale(patients: int, folder: Path) -> pd.DataFrame:
    table, codes, _ = coded(patients + POOL, 20_000, 0)
    table[:patients].assign(site=table["patient"] % 10).to_csv(folder / "coded.csv", index=False)
    table[patients:].drop(columns="died").to_csv(folder / "pool.csv", index=False)
    codes.to_csv(folder / "codes.csv", index=False)
    made_up.write(folder / "plain.csv", made_up.chunks(patients, 25))
    commands = {
        "25 columns": ["plain.csv"],
        "20,000 codes": ["coded.csv", "--pool=pool.csv", "--code-list=codes.csv"],
    }
    rows = []
    for at, (name, own) in enumerate(commands.items()):
        spent = cost(FEDPATE, "simulate", *own, *made_up.NAMED, f"--out=run{at}", cwd=folder)
        rows.append((name, f"{spent.seconds:.1f}", f"{spent.gigabytes:.2f}"))
    return pd.DataFrame(rows, columns=[f"{patients:,} patients", "Seconds", "GB"])


def summary(runs: dict[str, list[dict[str, float]]]) -> pd.DataFrame:
    means = pd.DataFrame({name: pd.DataFrame(own).mean() for name, own in runs.items()}).T
    means["Lift kept"] = (means["Student"] - 0.5) / (means["Without privacy"] - 0.5)
    means["Worst run"] = [min(each["Student"] for each in own) for own in runs.values()]
    return means.map("{:.3f}".format).rename_axis("AUROC").reset_index()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["codes", "notes", "scale"])
    parser.add_argument("--notes", type=Path, help="ADE corpus: report, sentence, adverse_event")
    parser.add_argument("--text-encoder")
    parser.add_argument("--patients", type=int)
    parser.add_argument("--seeds", type=int, nargs="+", default=[11, 12, 13])
    add_write_option(parser)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    if args.what == "scale":
        with tempfile.TemporaryDirectory() as folder:
            table = scale(args.patients or 200_000, Path(folder))
    elif args.what == "codes":
        size = args.patients or 100_000
        table = summary({c: [codes_row(c, size, seed) for seed in args.seeds] for c in CASES})
    else:
        notes, encoders = pd.read_csv(args.notes), dict.fromkeys([None, args.text_encoder])
        table = summary(
            {
                f"Words and {each}" if each else "Words": [
                    notes_row(notes, each, seed) for seed in args.seeds
                ]
                for each in encoders
            }
        )
    publish(table, "text.md", args.what, write=args.write)


if __name__ == "__main__":
    main()
