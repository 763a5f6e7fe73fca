"""What the time of a reply tells: a study that selects one patient, against one that selects none."""

import argparse
import statistics
import time
from contextlib import closing
from dataclasses import replace

import numpy as np
import pandas as pd

import fedpate
from benchmarks.manual import add_write_option, publish
from protocols.observer import Observer
from protocols.records.records import Records
from protocols.study.settings import Settings
from simulations.federation import approved_hospital
from simulations.preparing import Simulation, prepare
from teacher_node.handlers import handle
from teacher_node.kernel.cohort import Cohort
from teacher_node.kernel.ledger import Ledger
from teacher_node.kernel.responder import Responder
from tests import cohorts

REPEATS = 12


def image_study() -> Simulation:
    def images(count: int, seed: int) -> Records:
        pixels = np.random.default_rng(seed).integers(256, size=(count, 28, 28), dtype=np.uint8)
        ids = 1000 * seed + np.arange(count)
        return fedpate.image_records(pixels, died=np.arange(count) % 2, patient=ids)

    options = {"label": "died", "patient": "patient", "teacher_model": "cnn", "rounds": 1}
    records, pool = {"A": images(200, 0), "B": images(200, 1)}, images(100, 2).without("died")
    return prepare(Settings().with_options(**options), Observer(), records=records, pool=pool)


def table_study() -> Simulation:
    tables = {"A": cohorts.patients(10_000), "B": cohorts.patients(300, seed=1, first_id=10**5)}
    return cohorts.simulation(tables, seed=None)


def reply_seconds(study: Simulation, request: bytes, selected: int, *, hide_time: bool) -> float:
    """Hospital A's time to answer, when the study has selected so many of its patients."""
    whole = study.data.hospitals["A"]
    own = Cohort(
        replace(whole.take(np.arange(selected)), unfiltered=whole), study.study, study.entropy
    )
    with closing(Ledger()) as ledger:
        approved_hospital(study, "A", ledger)
        hospital = Responder(
            study.study,
            own,
            handler=handle,
            key=study.key("A"),
            ledger=ledger,
            entropy=study.entropy,
            device="cpu",
            hide_time=hide_time,
        )
        started = time.perf_counter()
        hospital.answer(request)
        return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_write_option(parser)
    args, rows = parser.parse_args(), []
    studies = {"CNN teachers, 200 images": image_study, "Graded votes, 10,000 rows": table_study}
    for name, make in studies.items():
        request = cohorts.first_round(study := make())
        for hide_time in (False, True):
            pairs = [
                [1000 * reply_seconds(study, request, n, hide_time=hide_time) for n in (0, 1)]
                for _ in range(REPEATS)
            ]
            none, one = (
                f"{statistics.median(ms):,.0f} ({min(ms):,.0f} to {max(ms):,.0f})"
                for ms in zip(*pairs, strict=True)
            )
            sent = "As it is sent" if hide_time else "If sent at once"
            rows.append({"Study": name, "Reply": sent, "No patient": none, "One": one})
    publish(pd.DataFrame(rows), "benchmarks.md", "reply time", write=args.write)


if __name__ == "__main__":
    main()
