"""A study's fingerprint: the SHA-256 of its file's content, in its format's canonical form.

Hospitals' ledgers hold these hashes, so a released format's canonical form never changes. It is
made from the parsed file alone, and not from today's classes or their defaults.
"""

import hashlib
import json
from copy import deepcopy

from protocols.formats import Document, format_of

# Format 1 hashed these values wherever a file left them out.
_FORMAT_1_DEFAULTS: Document = {
    "data": {
        "columns": {},
        **dict.fromkeys(("positive", "findings", "site", "patient", "most_rows")),
    },
    "series": {
        **dict.fromkeys(("dates", "timezone", "event_time", "event_variable", "event_value")),
        **dict.fromkeys(("record", "start")),
        "time_unit": "hours",
        "window": 24,
        "opens": 0.0,
        "lookback": 24,
        "most_variables": 100,
        "not_measured": [],
        "variables": [],
        "ignore_variables": [],
        "codes": {},
        "convert": {},
    },
    "cohort": {"first_stay": None, "require": [], "outcome_time": None, "gap": 0.0, "derive": {}},
    "images": {"image_column": None, "image_size": None, "backbone": "pool", "augment": None},
    "method": dict.fromkeys(
        ("student_model", "recipe", "rounds", "queries_per_round", "patients_per_teacher")
    ),
    "running": {"seed": None},
    "outcome": {"separator": None},
    "encoding": {"events": None, "images": None},
}


def fingerprint(document: Document) -> bytes:
    """Hash all that the parties share: everything but one machine's paths and device."""
    shared = {name: value for name, value in document.items() if name != "files"}
    shared["running"] = {k: v for k, v in shared.get("running", {}).items() if k != "device"}
    if format_of(document, "The study") == 1:
        shared = _as_format_1_hashed(shared)
    return hashlib.sha256(json.dumps(shared, sort_keys=True).encode()).digest()


def _as_format_1_hashed(document: Document) -> Document:
    """A copy with a value, often null, for everything that the TOML left out."""
    study = deepcopy(document)
    for name, defaults in _FORMAT_1_DEFAULTS.items():
        study[name] = defaults | study.get(name, {})

    def fill(table: Document | None, *names: str) -> None:
        if table is not None:
            table |= {name: table.get(name) for name in names}

    fill(study, "coordinator")
    fill(study["coordinator"], "authority")
    fill(study["encoding"]["images"], "white", "augment")
    for hospital in study["hospitals"]:
        fill(hospital, "node_key")
    for setting in study["data"]["columns"].values():
        fill(setting, "type", "range", "categories", "gap")
    for step in study["plan"]:
        if step["kind"] == "counts":
            fill(step, "group")
            fill(step["group"], "measured", "listed")
    for column in study["encoding"]["columns"]:
        fill(column, "measured")
        if column["type"] == "category":
            fill(column, "listed")
    return study
