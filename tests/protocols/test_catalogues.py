"""A catalogue names its code in text, which neither a linter nor an import checks."""

import pytest

from learners.modalities import MODALITIES
from protocols.catalogue import Catalogue
from protocols.errors import InputError
from protocols.outcomes import BUILT_IN_KINDS
from protocols.records.encode.study import PARTS, Encoding
from protocols.records.encode.table import TableEncoding
from protocols.records.read.files import CONTAINERS, READERS
from protocols.study.plan import STEPS
from protocols.study.settings import validated
from student.tasks import BUILT_IN_TASKS
from teacher_node.handlers import HANDLERS


def test_only_a_lookup_imports():
    catalogue = Catalogue({"absent": "no_such_module:name"})
    assert "absent" in catalogue and list(catalogue) == ["absent"]
    assert catalogue.get("other") is None
    with pytest.raises(ModuleNotFoundError):
        catalogue["absent"]


def test_every_step_is_listed_under_its_kind_with_its_handler():
    assert list(STEPS) == [step.model_fields["kind"].default for step in STEPS.values()]
    assert {kind: handler.__annotations__["step"] for kind, handler in HANDLERS.items()} == STEPS


def test_every_outcome_is_listed_under_its_name():
    assert list(BUILT_IN_KINDS) == [kind.name for kind in BUILT_IN_KINDS.values()]
    assert list(BUILT_IN_TASKS) == [task.Kind.__name__ for task in BUILT_IN_TASKS.values()]


def test_every_part_of_an_encoding_has_its_class_and_its_modality():
    parts = Encoding.model_fields.keys() - TableEncoding.model_fields.keys()
    assert dict(PARTS).keys() == dict(MODALITIES).keys() == parts


def test_every_suffix_has_its_reader():
    assert all(map(callable, READERS.values()))
    assert all(each.table_names and each.read_named for each in CONTAINERS.values())


def test_a_part_of_an_encoding_is_stored_with_just_what_was_stated():
    """A study's fingerprint is the hash of that."""
    stated = {"events": {"window": 4, "lookback": 0, "variables": [{"name": "pulse", "high": 9.0}]}}
    encoding = Encoding.model_validate(stated)
    assert type(encoding.events) is PARTS["events"]
    assert encoding.model_dump(mode="json", exclude_unset=True) == stated
    whole = encoding.model_dump(mode="json", exclude_none=True)["events"]
    assert whole == encoding.events.model_dump(mode="json", exclude_none=True)
    assert Encoding.model_validate_json(encoding.model_dump_json()) == encoding


@pytest.mark.parametrize(
    ("events", "message"),
    [
        ({"window": 0, "lookback": 0, "variables": []}, "events.window: input should be greater"),
        ({"window": 1, "lookback": 0, "variables": [], "x": 1}, "events.x: there is no such"),
        ("hourly", "events: input should be a valid dictionary"),
    ],
)
def test_a_bad_part_of_an_encoding_is_named(events, message):
    with pytest.raises(InputError, match=message):
        validated(Encoding, {"events": events})
