"""What the time of a reply tells: a study that selects one patient, against one that selects none."""

import statistics
import time
from contextlib import closing
from dataclasses import replace

import numpy as np

import fedpate
from protocols.observer import Observer
from protocols.records.records import Records
from protocols.study.request import Request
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
    studies = {"CNN teachers, 200 images": image_study, "Graded votes, 10,000 rows": table_study}
    for name, make in studies.items():
        request = cohorts.first_round(study := make())
        print(f"{name}: release {Request.from_bytes(request).release + 1}")
        for hide_time in (False, True):
            pairs = [
                [
                    reply_seconds(study, request, selected, hide_time=hide_time)
                    for selected in (0, 1)
                ]
                for _ in range(REPEATS)
            ]
            for cohort, seconds in zip(("none", "one"), zip(*pairs, strict=True), strict=True):
                print(
                    f"  {'held back' if hide_time else 'at once':<9} cohort of {cohort:<4} median "
                    f"{1000 * statistics.median(seconds):7,.0f} ms, from {1000 * min(seconds):,.0f} "
                    f"to {1000 * max(seconds):,.0f}"
                )


if __name__ == "__main__":
    main()
