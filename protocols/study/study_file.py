"""study.toml, read and written."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomlkit

from protocols.errors import InputError
from protocols.formats import FORMAT, Document, format_of, migrated
from protocols.study.fingerprint import fingerprint
from protocols.study.settings import Files, Settings, validated
from protocols.study.study import Coordinator, Hospital, Study
from protocols.toml import read_toml

DERIVED = {
    "coordinator": "Where the hospitals connect.",
    "hospitals": "The roster, with the size that each hospital declares.",
    "outcome": "What follows is derived from the settings above and the pool.",
    "plan": "Every release, in order, with its noise.",
    "encoding": "How cells become features.",
}


@dataclass(frozen=True, kw_only=True)
class StudySummary:
    """What can be read of a resolved study of any format, even one that can no longer run.

    `settings` are migrated, `fingerprint` is the one that hospitals approved, and `releases` names
    each step of the plan.
    """

    format: int
    id: str
    fingerprint: bytes
    settings: Settings
    hospitals: tuple[Hospital, ...]
    coordinator: Coordinator | None
    releases: tuple[str, ...]


def read_study(path: Path) -> Study:
    """A resolved study that this release can run, exactly as it was written."""
    document = _document(path)
    if (version := format_of(document, path)) < FORMAT:
        raise InputError(outdated(path, version))
    return validated(Study, document, str(path)).as_stored()


def read_summary(path: Path) -> StudySummary:
    """A resolved study of any format. An older plan and encoding are hashed, but not interpreted."""
    document = _document(path)
    version, settings = format_of(document, path), read_settings(path)
    try:
        if version == FORMAT:
            study = read_study(path)
            digest, releases = study.fingerprint, [step.release.what for step in study.plan]
        else:
            digest = fingerprint(document)
            releases = [step.get("what", step["kind"]) for step in document["plan"]]
        study_id, roster = str(document["id"]), list(document["hospitals"])
    except (KeyError, TypeError, AttributeError):
        raise InputError(
            f"{path} lacks a study's id, roster, plan or encoding, or one of them is damaged. Put "
            "back the file that `fedpate study init` wrote."
        ) from None
    coordinator = document.get("coordinator")
    return StudySummary(
        format=version,
        id=study_id,
        fingerprint=digest,
        settings=settings,
        hospitals=tuple(validated(Hospital, each, str(path)) for each in roster),
        coordinator=validated(Coordinator, coordinator, str(path)) if coordinator else None,
        releases=tuple(releases),
    )


def outdated(path: Path, version: int) -> str:
    """Why a study of an older format cannot run, and what to do about it."""
    return (
        f"{path} is a study of format {version}, which this release can read but cannot run. The "
        f"coordinator proposes it again with `fedpate study init --from {path.name} --out "
        "new.toml`. A hospital that approved the old one leaves it with `fedpate site withdraw`, "
        "which refunds it if it has sent nothing."
    )


def read_settings(path: Path) -> Settings:
    """The settings in a study file of any format, whether it is resolved or holds only a few."""
    derived = Study.model_fields.keys() - Settings.model_fields.keys()
    document = migrated("settings", _document(path), path)
    fields = {name: value for name, value in document.items() if name not in derived}
    sections = {name: value for name, value in fields.items() if name in Settings.model_fields}
    loose = {name: value for name, value in fields.items() if name not in sections}
    return validated(Settings, sections, str(path)).with_options(**loose)


def settings_from(path: Path | str | None, **options: Any) -> Settings:
    """A study file's settings, or the defaults, with options laid over them."""
    return (read_settings(Path(path)) if path else Settings()).with_options(**options)


def study_text(study: Settings) -> str:
    """TOML, with each setting explained by a comment."""
    fields = study.document()
    parts = [tomlkit.dumps({name: fields[name] for name in ("format", "id") if name in fields})]
    for name, described in Settings.sections().items():
        if name not in fields:
            continue
        table = tomlkit.table()
        nested_last = sorted(fields[name].items(), key=lambda item: isinstance(item[1], dict))
        for key, value in nested_last:
            if comment := described[key].description:
                table.add(tomlkit.comment(comment))
            table.add(key, value)
        parts.append(tomlkit.dumps({name: table}))
    for name, comment in DERIVED.items():
        if name in fields:
            parts.append(f"# {comment}\n{tomlkit.dumps({name: fields[name]})}")
    return "\n".join(parts)


def _document(path: Path) -> Document:
    """The file's content, with its paths taken from the file's own folder."""
    fields = read_toml(path, "a study")

    def anchored(value: object) -> object:
        if isinstance(value, list):
            return [anchored(each) for each in value]
        return str(path.parent / value) if isinstance(value, str) else value

    for section in (fields, fields.get("files")):
        if isinstance(section, dict):
            for name in section.keys() & set(Files.PATHS):
                section[name] = anchored(section[name])
    return fields
