"""Whole studies, small, large, wide, many and deployed, each by turns with what it is held against."""

import argparse
import statistics
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import pandas as pd
from sklearn.metrics import roc_auc_score

import fedpate
import protocols.transport  # noqa: F401  (switches Flower's telemetry off for the children too)
from benchmarks import made_up
from benchmarks.commands import CHECKOUT, FEDPATE, RELEASE, Cost, cost, median, released_source
from benchmarks.deployed_study import DELTA, EPSILON, LABEL, split
from benchmarks.manual import add_write_option, publish_rows
from benchmarks.tasks import stroke

IMPORTS = "import torch, pandas, flwr.serverapp, dp_accounting"
PIPELINE = sys.executable, Path(__file__).with_name("pooled_pipeline.py")
SCORED_ROWS = 20_000
SPLITS = range(10, 15)
STOCK = "stock Flower with Opacus"

Row = dict[str, str]


class Bench:
    """A folder to work in, and how often each command runs."""

    def __init__(self, folder: Path, *, repeats: int, share: float) -> None:
        self.folder, self.repeats, self._share = folder, repeats, share
        self.run = partial(cost, cwd=folder)

    def table(self, name: str, rows: int, numbers: int, **more: int) -> int:
        """Write a made-up table, and new patients of the same kind as new.csv. Return its rows."""
        rows = round(rows * self._share)
        made_up.write(self.folder / name, made_up.chunks(rows, numbers, **more))
        new = made_up.chunks(SCORED_ROWS, numbers, new_patients=True, **more)
        made_up.write(self.folder / "new.csv", new)
        return rows

    def simulate(self, name: str, *words: str, **where: Path) -> Cost:
        """The latest run's folder is `latest`."""
        self.latest = Path(tempfile.mkdtemp(dir=self.folder))
        return self.run(FEDPATE, "simulate", name, *words, f"--out={self.latest}", **where)

    def auroc(self, *predict: object, **where: Path) -> str:
        """Score the new patients by a command that writes risks.csv, or else by the latest run."""
        (self.folder / "risks.csv").unlink(missing_ok=True)
        self.run(
            *predict or (FEDPATE, "predict", self.latest, "new.csv", "--out=risks.csv"), **where
        )
        died = pd.read_csv(self.folder / "new.csv", usecols=["died"])
        return f"{roc_auc_score(died, pd.read_csv(self.folder / 'risks.csv')['p_1']):.3f}"

    def row(
        self, work: str, ours: Callable[[], Cost], rival: str, theirs: Callable[[], Cost]
    ) -> Row:
        turns = [(theirs(), ours()) for _ in range(self.repeats)]
        other, own = map(median, zip(*turns, strict=True))
        ratio = f"{own.seconds / other.seconds:.2f}"
        return {"Work": work, "fedpate": f"{own}", "Beside": f"{rival}: {other}", "Ratio": ratio}


def small(bench: Bench) -> Iterator[Row]:
    stroke().to_csv(bench.folder / "stroke.csv", index=False)
    yield bench.row(
        "`simulate` on stroke",
        partial(bench.simulate, "stroke.csv", "--label=dead_14d", "--site=site", "--epsilon=3.54"),
        "Importing torch, pandas, Flower and dp-accounting",
        partial(bench.run, sys.executable, "-c", IMPORTS),
    )


def large(bench: Bench) -> Iterator[Row]:
    rows = bench.table("a.csv", 1_000_000, 100, hospitals=100)
    learning = bench.row(
        f"`simulate`, {rows:,} rows of 100 columns at 100 hospitals",
        partial(bench.simulate, "a.csv", *made_up.NAMED),
        "The pooled pipeline",
        partial(bench.run, *PIPELINE, "fit", "a.csv", "pipeline"),
    )
    theirs = bench.auroc(*PIPELINE, "predict", "new.csv", "pipeline")
    yield learning | {"AUROC": f"{bench.auroc()} beside {theirs}"}
    yield bench.row(
        f"`predict`, {rows:,} rows",
        partial(bench.run, FEDPATE, "predict", bench.latest, "a.csv", "--out=p.csv"),
        "The pooled pipeline",
        partial(bench.run, *PIPELINE, "predict", "a.csv", "pipeline"),
    )


def many(bench: Bench) -> Iterator[Row]:
    for hospitals in (10, 1_000):
        rows = bench.table(f"{hospitals}.csv", 200_000, 20, categories=5, hospitals=hospitals)
    yield bench.row(
        f"`simulate`, 1,000 hospitals, {rows:,} rows",
        partial(bench.simulate, "1000.csv", *made_up.NAMED),
        "Ten hospitals",
        partial(bench.simulate, "10.csv", *made_up.NAMED),
    )


def wide(bench: Bench) -> Iterator[Row]:
    """The release is slow, so each side runs once."""
    rows = bench.table("a.csv", 20_000, 1_495, categories=5)
    bench.repeats, aurocs = 1, []

    def scored(**where: Path) -> Cost:
        spent = bench.simulate("a.csv", *made_up.NAMED, **where)
        aurocs.append(bench.auroc(**where))
        return spent

    with released_source() as source:
        work = f"`simulate`, 1,500 columns, {rows:,} rows"
        row = bench.row(work, scored, RELEASE, partial(scored, source=source))
    yield row | {"AUROC": " beside ".join(reversed(aurocs))}


def deployed(bench: Bench) -> Iterator[Row]:
    """Each side runs once. A round of stock Flower takes longer than the whole of ours."""
    from benchmarks import stock_flower

    def study(source: Path) -> list[float]:
        run = cost(sys.executable, CHECKOUT / "benchmarks/deployed_study.py", source=source)
        return [float(word) for word in run.output.split()[-2:]]

    def beside(rival: str, other_seconds: float, other_auroc: float) -> Row:
        return {
            "Work": f"A deployed stroke study, beside {rival}",
            "fedpate": f"{seconds:.1f} s",
            "Beside": f"{other_seconds:.1f} s",
            "Ratio": f"{seconds / other_seconds:.2f}",
            "AUROC": f"{auroc:.3f} beside {other_auroc:.3f}",
        }

    seconds, auroc = study(CHECKOUT)
    with released_source() as source:
        yield beside(RELEASE.lower(), *study(source))
    yield beside(STOCK, *stock_flower.run(*split()))


def accurate(bench: Bench) -> Iterator[Row]:
    """The two deployed studies on more splits. Ours holds out a tenth, as a deployment does."""
    from benchmarks import stock_flower

    def simulated(seed: int) -> float:
        tables, pool, test = split(seed)
        options = {"epsilon": EPSILON, "delta": DELTA, "validation": 0.1, "seed": seed}
        student = fedpate.simulate(tables, pool=pool, label=LABEL, **options).student
        return float(roc_auc_score(test[LABEL], student.predict_proba(test)[:, 1]))

    ours = statistics.mean(map(simulated, SPLITS))
    theirs = statistics.mean(stock_flower.auroc_in_one_process(*split(seed)) for seed in SPLITS)
    yield {
        "Work": f"That study and {STOCK}, in one process: the mean of {len(SPLITS)} more splits",
        "AUROC": f"{ours:.3f} beside {theirs:.3f}",
    }


CASES = {case.__name__: case for case in (small, large, many, wide, deployed, accurate)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--share", type=float, default=1, help="of each made-up table's rows")
    add_write_option(parser)
    options, failures = parser.parse_args(), list[str]()
    warnings.simplefilter("ignore")
    for name in options.only:
        with tempfile.TemporaryDirectory() as folder:
            bench = Bench(Path(folder), repeats=options.repeats, share=options.share)
            try:
                for row in CASES[name](bench):
                    publish_rows([row], "benchmarks.md", "speed", write=options.write)
            except SystemExit as failure:
                failures.append(f"{name}: {failure}")
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
