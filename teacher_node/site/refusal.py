"""Whether a study's faults make a hospital refuse it, decided so that one patient cannot tip it.

A study chooses what counts as a fault, and its author learns of a refusal. So each fault is weighed
in patients, the heaviest is compared with a tolerance T under discrete Laplace noise of scale
T / 14, and the noise follows from the hospital's secret, the study and the files. One patient moves
a weight by at most 1, so one verdict has ε = 14 / T, and asking again tells nothing new. A file
without events gets a verdict of its own, which has the ε of the least T at any hospital.

Each new draft does get new noise. But a patient can only matter to a draft whose noisy weight lands
next to T, and such a draft is far likelier to land merely near it. Those close calls are counted, and
after a few the hospital checks no new draft. Sound files and plainly wrong ones seldom use one up.
"""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from protocols.arrays import Floats
from protocols.disk.atomic import write_private
from protocols.observer import Observer
from protocols.privacy.noise import noise_share
from protocols.privacy.releases import NoisySum
from protocols.records.cells import identifiers
from protocols.records.faults import Fault
from protocols.records.records import Records
from protocols.study.study import Study
from teacher_node.site.folder import Site

#: T is this share of the size on the hospital's card, and at least so many patients.
TOLERATED_SHARE, LEAST_TOLERATED = 0.1, 40
#: T in scales of the noise. A sound file, or a wholly wrong one, is misjudged with chance e^-14 / 2.
SCALES = 14
MAX_CLOSE_CALLS = 5
#: A file should have this many patients with the event, if it has enough patients to tell.
FEWEST_EVENTS = 12
#: What each labelled patient adds to that fault, which so cannot refuse fewer than about 160.
EVENTLESS_WEIGHT = 0.25


@dataclass(frozen=True)
class Weighed:
    """A fault's message, and its `weight` in patients. If it is not refused, it may be `shown`.

    An `eventless` fault is weighed against the least tolerance, since events may be rare.
    """

    text: str
    weight: float
    shown: bool
    eventless: bool = False


def tolerance(site: Site) -> float:
    """Return T: about how many patients may have one fault."""
    return max(TOLERATED_SHARE * site.card.patients, LEAST_TOLERATED)


def close_calls(site: Site) -> Path:
    """Return the folder with a file for each close call. A restored backup does not reach it."""
    return site.mirror.with_suffix(".close_calls")


def row_shares(records: Records, patient: str | None) -> Floats:
    """Return each row's share of its patient."""
    if not (patient and records.has(patient)):
        return np.ones(len(records))
    numbers = pd.factorize(identifiers(records.column(patient)))[0]
    return np.asarray(1 / np.bincount(numbers)[numbers])


def weigh(faults: Iterable[Fault], shares: Floats, tolerated: float) -> list[Weighed]:
    """Return each fault's patients, up to twice the tolerance, less those who speak against it."""
    weighed = []
    for fault in faults:
        against = 0 if fault.against is None else shares[fault.against].sum()
        weight = min(shares[fault.rows].sum(), 2 * tolerated) - against
        weighed.append(Weighed(fault.text, float(weight), fault.stops))
    return weighed


def weigh_eventless(text: str, patients: float, events: float) -> Weighed:
    """Return the fault of a file in which hardly any of its labelled `patients` has the event."""
    weight = min(EVENTLESS_WEIGHT * patients, LEAST_TOLERATED + FEWEST_EVENTS) - events
    return Weighed(text, weight, shown=patients > 0 and events < 0.5, eventless=True)


def refusals(
    site: Site, study: Study, pin: bytes, faults: list[Weighed], observer: Observer
) -> list[str]:
    """Return the reasons to refuse the study, if any. The `observer` hears of the other faults.

    `pin` stands for the files, so that one noise never covers two weights.
    """
    tolerated, folder = tolerance(site), close_calls(site)
    question = hashlib.sha256(study.fingerprint + pin).hexdigest()
    marker = folder / question
    if not marker.exists() and len(list(folder.glob("*"))) >= MAX_CLOSE_CALLS:
        return [
            f"{MAX_CLOSE_CALLS} drafts have had about as many faulty records as this hospital "
            "tolerates. That is how a coordinator would test for one patient, so no new draft is "
            f"checked. If your privacy officer finds the drafts honest, delete {folder}."
        ]
    reasons = []
    for eventless, limit, near in (
        (False, tolerated, tolerated / 2),
        (True, LEAST_TOLERATED, FEWEST_EVENTS / 2),
    ):
        own = [each for each in faults if each.eventless == eventless]
        if (heaviest := max((each.weight for each in own), default=0)) <= 0:
            continue
        release = NoisySum(what="faults", scale=limit / SCALES, sensitivity=1, count=1)
        stream = site.secret.stream("events" if eventless else "faults", question)
        noisy = heaviest + noise_share(release, 1, 1, stream)[0]
        if noisy > limit:
            reasons += [each.text for each in own if each.weight >= heaviest / 2]
        if abs(noisy - limit) < near:
            write_private(marker, b"")
    for text in dict.fromkeys(each.text for each in faults if each.shown):
        if text not in reasons:
            observer.notice(text)
    return list(dict.fromkeys(reasons))
