"""Running a comparison through joblib, and keeping each finished job so that it can resume."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

import joblib
import pandas as pd

from protocols.disk.atomic import check_free, replacing
from protocols.errors import InputError
from protocols.observer import Observer
from protocols.records.loading import Events
from protocols.records.records import Source
from protocols.records.writing import write_csv
from protocols.study.settings import Settings
from simulations.audits.shift import gap_correlation
from simulations.comparison.design import Design, Job
from simulations.comparison.options import Options
from simulations.comparison.report.page import write_report
from simulations.comparison.results import COLUMNS, JobResult, Results, in_arm_order
from simulations.preparing import prepare
from simulations.splitting import Given

FINISHED = "finished-jobs"


def run_comparison(
    settings: Settings,
    options: Options,
    observer: Observer,
    *,
    records: Given | None = None,
    pool: Source | None = None,
    test: Source | None = None,
    events: Events | None = None,
    out: Path | None = None,
) -> Results:
    """Run every job and collect the results. With `out`, save each job and write the report."""
    if out and not (out / FINISHED).is_dir():
        check_free(out)
    split = partial(prepare, records=records, pool=pool, test=test, events=events)
    design = Design(options, settings, observer, split)
    store = _open_store(out, design) if out else None
    done: dict[str, JobResult] = {}
    names: list[str] = []
    progress, expected = observer.progress("Comparing"), design.expected_jobs()

    def unfinished() -> Iterator[Job]:
        """Yield the jobs still to run, loading one split at a time."""
        for number in range(options.seeds):
            for job in list(design.jobs(number)):
                names.append(job.name)
                if store and (path := store / f"{job.name}.json").exists():
                    done[job.name] = JobResult.model_validate_json(path.read_bytes())
                else:
                    yield job

    parallel = joblib.Parallel(
        options.jobs or -1, return_as="generator_unordered", batch_size=1, max_nbytes=None
    )
    for result in parallel(joblib.delayed(_run)(job) for job in unfinished()):
        done[result.name] = result
        if store:
            with replacing(store / f"{result.name}.json") as draft:
                draft.write_text(result.model_dump_json(), "utf-8")
        progress(len(done), max(expected, len(names)))

    results = _results([done[name] for name in names], design, observer)
    if out:
        with replacing(out / "results.csv") as draft:
            write_csv(draft, [results.table])
        write_report(results, out)
    return results


def _run(job: Job) -> JobResult:
    # Only workers need the audits, and they start sooner if their parent has not imported those.
    from simulations.comparison.auditing import run_job

    return run_job(job)


def _open_store(out: Path, design: Design) -> Path:
    """The folder of finished jobs, keyed by a hash of the data and their shared settings."""
    split = design.first.data
    shared = design.settings.model_dump(
        mode="json", exclude={"files": True, "privacy": {"epsilon"}, "running": {"device"}}
    )
    data = [
        (pd.util.hash_pandas_object(each.table.astype("str")).to_numpy(), each.attachments_digest())
        for each in [*split.hospitals.values(), split.pool, split.test]
        if each
    ]
    store = (
        out / FINISHED / str(joblib.hash((version("fedpate"), shared, design.options.time, data)))
    )
    if (out / FINISHED).is_dir() and not store.is_dir():
        raise InputError(
            f"{out} holds a comparison of other data or settings. Choose another --out; nothing "
            "was changed."
        )
    store.mkdir(parents=True, exist_ok=True)
    return store


def _results(jobs: list[JobResult], design: Design, observer: Observer) -> Results:
    table = pd.DataFrame([row for job in jobs for row in job.rows], columns=COLUMNS)
    notes = list(dict.fromkeys(note for job in jobs for note in job.notes))
    if not (table["audit"] == "utility").any():
        raise InputError(f"No arm could be trained. {' '.join(notes[:1])}")
    asked = {"time": design.options.time, "hospital": design.left_out}
    notes += [
        f"The {audit} audit had too few patients on one side or the other."
        for audit in asked
        if asked[audit] and audit in design.audits and not (table["audit"] == audit).any()
    ]
    for note in notes:
        observer.notice(note)
    setup = replace(design.setup, notes=tuple(dict.fromkeys(observer.notices)))
    rows = [*table.itertuples(index=False, name=None), *_correlations(Results(table, setup))]
    table = pd.DataFrame(rows, columns=COLUMNS).astype({"seed": "Int64"})
    return Results(in_arm_order(table).reset_index(drop=True), setup)


def _correlations(results: Results) -> Iterator[tuple[object, ...]]:
    """Correlate the generalisation gap with malignancy, on their means over seeds."""
    for audit in ("time", "hospital"):
        malignancies = results.summary(audit, "malignancy")[["group", "period", "mean"]]
        gaps = results.summary(audit, "gap").merge(malignancies, on=["group", "period"])
        for (arm, epsilon), rows in gaps.groupby(["arm", "epsilon"]):
            r, p = gap_correlation(rows["mean_x"], rows["mean_y"])
            if pd.notna(r):
                yield arm, epsilon, None, audit, "pearson_r", "", "", r
                yield arm, epsilon, None, audit, "pearson_p", "", "", p
