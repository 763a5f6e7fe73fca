"""Whatever numbers a study states, no input to a model is large."""

import numpy as np
import pytest

from learners.encoder import Encoder
from learners.linear.fixed_point import LARGEST
from protocols.records.encode.study import Encoding
from protocols.records.encode.table import Category, Number
from protocols.records.events.encoding import EventEncoding, Variable
from protocols.records.events.fitting import fit_variable
from protocols.records.images.encoding import ImageEncoding
from protocols.records.images.pictures import Pictures

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
EXTREMES = [5e-324, 1e-300, 1e-40, 1e-6, 1e30, 1e39, 1e300]
COLUMNS = (
    Number(name="x", knots=(-1e308, 0, 5e-324, 1e308), levels=(-8, -8, 8, 8), bend=True),
    Category(name="c", categories=("a", "")),
)


def series(window=4, **numbers):
    variable = Variable(name="pulse", **{"low": -1e300, "high": 1e300} | numbers)
    events = EventEncoding(window=window, lookback=2, variables=(variable,))
    return Encoding(columns=COLUMNS, events=events)


@pytest.mark.parametrize("model", ["grud", "logistic"])
@pytest.mark.parametrize("field", ["centre", "spread", "low"])
@pytest.mark.parametrize("value", EXTREMES)
def test_sequences_and_tables(model, field, value):
    records = Encoder(series()).made_up(20, np.random.default_rng(0))
    inputs = Encoder(series(**{field: value})).inputs(records, model)
    assert 0 < np.abs(inputs).max() <= LARGEST


def test_the_rarest_value_of_a_pool_is_not_clipped():
    values = np.r_[np.random.default_rng(0).normal(0, 1e-3, 9_989), np.full(11, 1e6)]
    learnt = fit_variable("pulse", values)
    encoding = series(**learnt.model_dump(exclude={"name"}))
    records = Encoder(encoding).made_up(5, np.random.default_rng(0))
    records.hourly.means[:] = 1e6
    largest = Encoder(encoding).inputs(records, "grud")[..., 0].max()
    assert largest == pytest.approx((1e6 - learnt.centre) / learnt.spread) and largest > 30


def test_an_event_past_the_encodings_window_breaks_nothing():
    records = Encoder(series(window=9)).made_up(20, np.random.default_rng(0))
    assert Encoder(series(window=4)).inputs(records, "grud").shape[:2] == (20, 4)


@pytest.mark.parametrize("white", EXTREMES)
def test_pixels(white):
    pixels = np.random.default_rng(0).choice([0, 1, -1e38, 3e38, np.nan, np.inf], (3, 20, 20, 3))
    encoding = ImageEncoding(colours=3, height=16, width=16, white=white)
    images = encoding.rows(Pictures.of(pixels))[np.arange(3)]
    assert 0 <= images.min() <= images.max() <= 1.001


def test_made_up_images_have_the_encodings_shape():
    encoding = Encoding(images=ImageEncoding(colours=1, height=16, width=20))
    records = Encoder(encoding).made_up(130, np.random.default_rng(0))
    assert Encoder(encoding).inputs(records, "cnn")[np.arange(130)].shape == (130, 1, 16, 20)
