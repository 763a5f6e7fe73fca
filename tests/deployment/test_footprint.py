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


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    return loaded_by_a_hospital(tmp_path_factory.mktemp("footprint"))


def test_a_hospital_answers_without_the_analysts_code_or_torch(loaded):
    assert ROOT / "teacher_node/kernel/responder.py" in loaded
    for package in ("student", "aggregator", "simulations"):
        assert not [path for path in loaded if path.is_relative_to(ROOT / package)]
    assert not [path for path in loaded if path.match("torch/__init__.py")]


def test_a_hospital_loads_no_code_of_other_studies(loaded):
    packages = [ROOT / name for name in ("protocols", "learners", "teacher_node")]
    own = [path for path in loaded if any(map(path.is_relative_to, packages))]
    assert not [path for path in own if UNUSED.search(path.relative_to(ROOT).as_posix())]
