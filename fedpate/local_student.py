"""A student that reads one machine's files: through a hospital's mappings, or as options say."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from protocols.errors import InputError
from protocols.records.events.settings import EventSpelling
from protocols.records.read.headers import folded
from protocols.records.settings import LocalColumn, Sources
from protocols.study.settings import Data, validated
from student.student import Student
from teacher_node.site.config import CONFIG, FOLDER_VARIABLE, USUAL_FOLDER, SiteConfig


def local_student(
    student: Student,
    *,
    site: Path | str | Literal[False] | None,
    study: Path | str | None = None,
    **options: Any,
) -> Student:
    """The student, set to read new records as this machine stores them.

    `site` is a hospital's folder, whose site.toml then applies, or False for none. `study` is a file
    whose `[files]` apply. `options` override both: those of `[files]`, the spelling of events, and
    `missing`.
    """
    sources, columns = Sources(), dict[str, LocalColumn]()
    if site is None:
        _refuse_unchosen_mappings()
    elif site:
        config = SiteConfig.read(Path(site))
        sources, columns = config.files.with_paths(Path(site).joinpath), dict(config.columns)
    if study:
        from protocols.study.study_file import read_settings  # which imports the accountant

        stated = read_settings(Path(study)).files
        own = {n: v for n, v in stated if n in Sources.model_fields and v != getattr(Sources(), n)}
        sources = sources.model_copy(update=own)
    if student.description.encoding.kind != "events":  # those are for the hospital's other studies
        sources = sources.model_copy(update={"events": (), "code_lists": ()})
    given = {name: value for name, value in options.items() if value is not None}
    gaps = validated(Data, {"missing": given.pop("missing", ())})
    if spelling := {name: given.pop(name) for name in EventSpelling.model_fields if name in given}:
        given["local"] = (sources.model_dump()["local"] or {}) | spelling
    described = student.description
    features = described.encoding.given
    for name in {described.label, *features, *described.reading.cohort.formula_columns}:
        if missing := gaps.setting(name).missing:
            key = next((key for key in columns if folded(key) == folded(name)), name)
            local = columns.get(key, LocalColumn())
            columns[key] = local.model_copy(update={"missing": (*local.missing, *missing)})
    return replace(student, sources=validated(Sources, dict(sources) | given), columns=columns)


def _refuse_unchosen_mappings() -> None:
    for folder in map(Path, (os.environ.get(FOLDER_VARIABLE) or USUAL_FOLDER, USUAL_FOLDER, ".")):
        if (folder / CONFIG).is_file() and SiteConfig.read(folder).has_mappings:
            raise InputError(
                f"{folder / CONFIG} maps this hospital's columns, codes or units to a study's. If "
                f"the records are in the hospital's own terms, use --folder {folder}. If they are "
                f"in the study's, use --no-folder. In Python: site={str(folder)!r} or site=False."
            )
