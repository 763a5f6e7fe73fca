"""Drafting the study that hospitals will approve, and checking it after a person has edited it."""

import os
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

from aggregator.deployment.state import State
from aggregator.planning.drafting import draft_study
from aggregator.validated import resolved_subject
from protocols.disk.atomic import replacing
from protocols.errors import InputError, raise_problems
from protocols.observer import Observer
from protocols.records.loading import load_records
from protocols.records.records import Records
from protocols.study.cards import host_and_port, party_problems
from protocols.study.plan_validation import plan_problems, simulation_only
from protocols.study.settings import Files, Running, Settings, validated
from protocols.study.study import Coordinator, Hospital, Study
from protocols.study.study_file import read_settings, study_text
from protocols.toml import read_toml

VALIDATION = 0.1
HEADING = """\
{drafted_by}
# Send this file to every hospital. It holds no secret.
# After changing a setting, and before anyone approves it, derive the rest again:
#     fedpate study init --from {name} --out {name}

"""


@dataclass(frozen=True)
class Basis:
    """What carries over from an earlier file. A simulation's seed, paths and roster never do."""

    settings: Settings = field(
        default_factory=lambda: Settings().with_options(validation=VALIDATION)
    )
    hospitals: tuple[Hospital, ...] = ()
    coordinator: Coordinator | None = None

    @classmethod
    def read(cls, path: Path) -> Self:
        fields: dict[str, Any] = read_toml(path)
        settings = read_settings(path).model_copy(update={"running": Running()})
        if "coordinator" in fields:
            hospitals = tuple(validated(Hospital, each) for each in fields.get("hospitals", ()))
            coordinator = validated(Coordinator, fields["coordinator"], str(path))
            return cls(settings, hospitals, coordinator)
        simulated = "id" in fields
        if simulated:
            data = settings.data
            ignore = (*data.ignore, *filter(None, [data.site]))
            data = data.model_copy(update={"site": None, "ignore": ignore})
            settings = settings.model_copy(update={"files": Files(), "data": data})
        stated = "validation" in fields or "validation" in fields.get("method", {})
        if simulated or not stated:
            settings = settings.with_options(validation=settings.method.validation or VALIDATION)
        return cls(settings)

    def roster(self, cards: Sequence[Hospital], without: Sequence[str]) -> list[Hospital]:
        """A new card takes the place of an earlier one with the same key."""
        keys = {card.key for card in cards}
        roster = [*(each for each in self.hospitals if each.key not in keys), *cards]
        if unknown := set(without) - {each.name for each in roster}:
            raise InputError(f"--without {min(unknown)!r} names no hospital on the roster.")
        if not (roster := [each for each in roster if each.name not in without]):
            raise InputError("Name the hospitals' cards, which `fedpate site init` writes.")
        return roster


def propose(
    settings: Settings,
    roster: Sequence[Hospital],
    coordinator: Coordinator,
    *,
    own_certificate: bool,
    out: Path,
    observer: Observer,
) -> Study:
    """Write a new study, under a new id, to `out`."""
    host_and_port(coordinator.address)
    settings = resolved_subject(settings, observer)
    raise_problems(simulation_only(settings))
    settings = settings.with_death_competing()
    competing = settings.data.censored and settings.data.positive
    if settings.data.takes_classes and not (settings.data.classes or competing):
        if settings.data.positive not in (None, "1") or settings.data.findings:
            raise InputError("List the values that the label takes, each with --class.")
        settings = settings.with_options(classes=("0", "1"))
        observer.notice("The label is taken to be 0 or 1. If not, list its values with --class.")
    if (settings.privacy.delta or 0) > 1 / sum(each.patients for each in roster):
        observer.notice("Leave out `delta` to have it set from the declared sizes.")
    pool, study_id = load_pool(settings, observer), secrets.token_hex(16)
    study = draft_study(
        settings, roster, pool, study_id=study_id, observer=observer, coordinator=coordinator
    )
    raise_problems(study_problems(study))
    if own_certificate:
        certificate = State.beside(out).new_certificate(study_id, coordinator.address)
        coordinator = coordinator.model_copy(update={"authority": certificate.chain.read_text()})
    files = _relative(study.files, out.parent)
    settled = {name: getattr(study, name) for name in Study.model_fields}
    study = validated(Study, settled | {"coordinator": coordinator, "files": files})
    with replacing(out) as draft:
        draft.write_text(
            HEADING.format(name=out.name, drafted_by=_drafted_by()) + study_text(study), "utf-8"
        )
    return study


def study_problems(study: Study) -> list[str]:
    """What every hospital would refuse."""
    return party_problems(study) + plan_problems(study) + simulation_only(study)


def load_pool(settings: Settings, observer: Observer) -> Records | None:
    files = settings.files
    if files.pool is None:
        return None
    return load_records(files.pool, settings.reading, role="pool", sources=files, observer=observer)


def stale_parts(study: Study, pool: Records | None, path: Path) -> list[str]:
    """Return a problem if the derived parts no longer follow from the settings, roster and pool.

    Another release's study is not judged: its defaults may differ, and it runs by the plan that it
    states.
    """
    if _drafted_by() not in path.read_text("utf-8-sig").splitlines():
        return []
    settings = Settings(**{name: getattr(study, name) for name in Settings.model_fields})
    fresh = draft_study(settings, study.hospitals, pool, study_id=study.id, observer=Observer())
    stale = [n for n in ("outcome", "plan", "encoding") if getattr(fresh, n) != getattr(study, n)]
    if not stale:
        return []
    return [
        f"The study's {' and '.join(stale)} no longer follow from its settings, roster and pool. "
        f"Undo the change, or draft it again for the hospitals to approve: "
        f"fedpate study init --from {path} --out {path}"
    ]


def _drafted_by() -> str:
    return f"# Drafted by fedpate {version('fedpate')}."


def _relative(files: Files, folder: Path) -> Files:
    """Paths as a study's file holds them: from its own folder."""
    moved = files.with_paths(lambda path: Path(os.path.relpath(path, folder)))
    return moved.model_copy(update={"records": (), "test": None})
