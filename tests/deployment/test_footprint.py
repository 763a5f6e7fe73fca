"""What a hospital's process has loaded by the time that it has answered a default study."""

import re

import pytest

from benchmarks.size import ROOT, loaded_by_a_hospital

#: The code of methods, outcomes and formats that a default study on a CSV table does not use.
UNUSED = re.compile(
    r"ensemble|exposure|hazards|network|token|text_encoder|surviv|life_table|outcomes/number"
    r"|hourly|omop|dicom|statistical|typed|times|data_checks|mistakes"
    r"|(arrays|events|images)/(?!settings|__init__)"
)
PACKAGES = [ROOT / name for name in ("protocols", "learners", "teacher_node")]


@pytest.fixture(scope="module")
def before_and_after(tmp_path_factory):
    return loaded_by_a_hospital(tmp_path_factory.mktemp("footprint"))


def own(files):
    inside = (path for path in files if any(map(path.is_relative_to, PACKAGES)))
    return sorted(path.relative_to(ROOT).as_posix() for path in inside)


def test_a_hospital_answers_without_the_analysts_code_or_torch(before_and_after):
    _, loaded = before_and_after
    assert ROOT / "teacher_node/kernel/responder.py" in loaded
    for package in ("student", "aggregator", "simulations"):
        assert not [path for path in loaded if path.is_relative_to(ROOT / package)]
    assert not [path for path in loaded if path.match("torch/__init__.py")]


def test_a_hospital_loads_no_code_of_other_studies(before_and_after):
    assert not list(filter(UNUSED.search, own(before_and_after[1])))


def test_no_reply_waits_for_an_import_of_ours(before_and_after):
    before, after = before_and_after
    assert own(before) == own(after)
