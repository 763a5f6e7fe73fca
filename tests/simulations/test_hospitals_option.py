import pytest

from protocols.errors import InputError
from tests.cohorts import patients, simulation


@pytest.mark.parametrize(("asked", "dealt"), [(None, 10), (1, 1), (7, 7)])
def test_whole_patients_are_dealt_evenly_to_that_many_hospitals(asked, dealt):
    hospitals = simulation(patients(700, visits=3), hospitals=asked).data.hospitals
    assert [each.table.patient.nunique() for each in hospitals.values()] == [700 // dealt] * dealt


@pytest.mark.parametrize(
    ("tables", "options", "words"),
    [
        (patients(300), {"site": "ward"}, "--site names the hospitals already"),
        (None, {}, "Several files are the hospitals already"),
        (patients(30), {}, "more than the 30 patients"),
        (patients(30), {"hospitals": 0}, "hospitals"),
    ],
)
def test_hospitals_that_cannot_be_dealt_are_refused(tables, options, words):
    with pytest.raises(InputError, match=words):
        simulation(tables, **{"hospitals": 31} | options)
