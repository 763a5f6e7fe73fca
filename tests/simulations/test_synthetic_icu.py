import pandas as pd
import pytest

from fedpate.cli.simulate import synthesize
from protocols.errors import InputError
from simulations.synthetic_icu import VASOPRESSOR, synthetic_icu


def test_the_cohort_is_shaped_like_the_papers():
    cohort = synthetic_icu(hours=2)
    stays, shares = cohort.stays, cohort.stays.ethnicity.value_counts(normalize=True)
    assert (shares["White"], shares["Black"]) == pytest.approx((0.71, 0.077), abs=0.01)
    assert stays.died.mean() == pytest.approx(0.074, abs=0.01)
    assert stays.long_stay.mean() == pytest.approx(0.47, abs=0.03)
    assert set(stays.vasopressor) == set(VASOPRESSOR)
    assert set(stays.year) == set(range(2001, 2013))
    assert stays.eval("age > 15 and hours_in_icu >= 36").all()
    assert stays.patient.is_unique
    year = stays.year.to_numpy()[cohort.events.stay.cat.codes]
    assert (cohort.events.code.str.startswith("new_") == (year >= 2009)).all()


def test_the_files_say_that_they_are_synthetic_and_replace_nothing(tmp_path):
    synthesize(tmp_path, patients=30, seed=3)
    stays = pd.read_csv(tmp_path / "synthetic_stays.csv")
    assert stays.stay.str.startswith("synthetic").all()
    assert (tmp_path / "README.txt").read_text().startswith("SYNTHETIC")
    events = pd.read_parquet(tmp_path / "synthetic_events.parquet")
    assert events.value.equals(synthetic_icu(patients=30, seed=3).events.value)
    with pytest.raises(InputError, match="not empty"):
        synthesize(tmp_path)
