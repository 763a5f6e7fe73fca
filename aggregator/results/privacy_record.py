"""privacy.json: what a study cost, in a form from which anyone can recompute it."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

from protocols.formats import Kind, Stored
from protocols.frozen import Frozen
from protocols.privacy import accounting
from protocols.study import plan
from protocols.study.formatting import counted
from protocols.study.study import Study

Described = tuple[dict[str, Any], ...]


class Bound(Frozen):
    """Releases that bound the same study's cost in another way."""

    epsilon: float
    releases: Described


class Participation(Frozen):
    """The hospitals that a release named. One that was `lost` gave no sum, and is charged in full.

    `faulty` names those that the screening or their own replies had shown to be faulty by then.
    """

    release: str
    hospitals: tuple[str, ...]
    lost: bool = False
    faulty: tuple[str, ...] = ()


class PrivacyRecord(Stored):
    """`releases` compose to `epsilon` at `delta`.

    A held-out patient is in `held_out_releases` and in no other, and those cost no more.
    `caveats` says where the guarantee does not hold as stated.
    """

    kind: ClassVar[Kind] = "privacy record"
    epsilon: float
    delta: float
    unit: str
    simulated: bool
    seeded: bool
    hospitals: int
    colluding_sites: int
    trusted_aggregator: bool = False
    epsilon_at_two_hospitals: float
    guarantee: str = ""
    caveats: tuple[str, ...] = ()
    releases: Described
    held_out_releases: Described = ()
    alternative_bounds: tuple[Bound, ...] = ()
    participation: tuple[Participation, ...] = ()

    def with_caveats(self, *caveats: str) -> "PrivacyRecord":
        """The record with these added, and its guarantee put into words."""
        record = self.model_copy(update={"caveats": (*self.caveats, *caveats)})
        return record.model_copy(update={"guarantee": " ".join([_promise(self), *record.caveats])})


def privacy_record(
    study: Study, *, simulated: bool, participation: Sequence[Participation] = ()
) -> PrivacyRecord:
    """Its ε is the plan's alone, so it is the same whatever the votes were, and whoever took part."""
    charged, *others = sorted(
        (
            Bound(
                epsilon=accounting.epsilon(releases, study.delta),
                releases=[release.model_dump() for release in releases],
            )
            for releases in plan.bounds(study.plan)
        ),
        key=lambda bound: bound.epsilon,
    )
    return PrivacyRecord(
        epsilon=plan.cost(study.plan, study.delta),
        delta=study.delta,
        unit=study.unit,
        simulated=simulated,
        seeded=study.running.seed is not None,
        hospitals=len(study.hospitals),
        colluding_sites=len(study.hospitals) - study.honest_hospitals,
        epsilon_at_two_hospitals=plan.cost(study.plan, study.delta, 2),
        releases=charged.releases,
        held_out_releases=[release.model_dump() for release in plan.held_out_releases(study.plan)],
        alternative_bounds=others,
        participation=participation,
    ).with_caveats()


def absences(study: Study, participation: Sequence[Participation]) -> list[str]:
    """Return who missed releases, and which were lost, in words."""
    found, summed = [], [set(each.hospitals) for each in participation if not each.lost]
    for hospital in study.hospitals:
        if (times := sum(hospital.name in names for names in summed)) < len(summed):
            found.append(f"{hospital.name} took part in {times} of the {len(summed)} releases.")
    if lost := [each.release for each in participation if each.lost]:
        found.append(f"Lost half-way, and still charged: {'; '.join(lost)}.")
    return found


def rounded_up(epsilon: float) -> str:
    """To three significant figures, never in our favour."""
    scale = 10.0 ** (2 - math.floor(math.log10(epsilon))) if epsilon else 1
    return f"{math.ceil(epsilon * scale - 1e-9) / scale:g}"


def _promise(record: PrivacyRecord) -> str:
    whose = "all the records of one patient" if record.unit == "patient" else "one row"
    allies = record.colluding_sites
    against = "even if the aggregator cheats"
    if record.trusted_aggregator:
        against = "provided that the aggregator is trusted with the exact votes"
    elif allies:
        against += f" together with {counted(allies, 'hospital')}"
    sentences = [
        f"Adding or removing {whose} at one hospital changes everything that leaves the hospitals "
        f"by at most ε = {rounded_up(record.epsilon)}, δ = {record.delta:.3g}, {against}.",
        f"For a patient seen at two hospitals, ε is {rounded_up(record.epsilon_at_two_hospitals)}.",
        "The pool is not protected.",
    ]
    if record.unit == "row":
        sentences.append("No patient column was named, so the unit is the row, not the patient.")
    if record.seeded:
        sentences.insert(
            0,
            "This run had a seed, so anyone can recompute its noise and it carries no guarantee. "
            "Without a seed, the following would hold.",
        )
    if record.simulated:
        sentences.append(
            "This was a simulation: scores on test records, and any tuning on real patients, are not "
            "charged or protected."
        )
    return " ".join(sentences)
