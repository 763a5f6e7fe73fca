"""What a hospital's process has loaded by the time that it has answered a default study."""

from benchmarks.size import ROOT, loaded_by_a_hospital


def test_a_hospital_answers_without_the_analysts_code_or_torch(tmp_path):
    loaded = loaded_by_a_hospital(tmp_path)
    assert ROOT / "teacher_node/kernel/responder.py" in loaded
    for package in ("student", "aggregator", "simulations"):
        assert not [path for path in loaded if path.is_relative_to(ROOT / package)]
    assert not [path for path in loaded if path.match("torch/__init__.py")]
