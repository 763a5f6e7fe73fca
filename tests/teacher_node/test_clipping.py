"""Each patient adds one integer vector of bounded norm, which no other patient can alter."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from protocols.privacy.copies import combine
from protocols.privacy.noise import noise_share
from protocols.privacy.releases import ClippedSum
from protocols.study.steps import CLIP, ClippedStep
from teacher_node.kernel import clipping
from teacher_node.kernel.parts import Products, Table


class AnyShape(ClippedStep):
    kind: str = "any"
    sizes: tuple[int, ...]

    @property
    def shape(self):
        return self.sizes


def total(left, right, patient, rows, norm=2, place=np.asarray):
    step = AnyShape(sizes=(left.shape[1], right.shape[1]), norm=norm)
    parts = Products(lambda own: (place(left[own]), place(right[own])))
    return clipping.exact_sum(step, parts, rows, patient)


def table(cell, value, patient, rows, size, norm=2):
    parts = Table(lambda own: (np.arange(len(own))[:, None], cell[own], value[own]))
    return clipping.exact_sum(AnyShape(sizes=(size,), norm=norm), parts, rows, patient)


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(
    st.integers(0, 99),
    st.sampled_from([1e-3, 0.3, 1, 30, 1e200]),
    st.integers(1, 4),
    st.sampled_from([1, 2]),
)
def test_a_sum_is_exactly_that_of_its_patients_and_none_is_too_long(seed, size, heads, norm):
    rng = np.random.default_rng(seed)
    patient = rng.integers(25, size=60)
    left, right = size * rng.standard_normal((60, heads)), rng.standard_normal((60, 7))
    left[0, 0], right[1, 0] = np.nan, np.inf
    cell = rng.integers(9, size=left.shape)
    for summed in (
        lambda rows: total(left, right, patient, rows, norm),
        lambda rows: table(cell, left, patient, rows, 9, norm),
    ):
        each = [summed(np.flatnonzero(patient == one)) for one in range(25)]
        assert (summed(rng.permutation(60)) == np.sum(each, axis=0)).all()
        assert max(sum(abs(v) ** norm for v in own.ravel().tolist()) for own in each) <= CLIP**norm


def test_short_votes_are_summed_as_they_are_in_any_batches(monkeypatch):
    rng = np.random.default_rng(0)
    left, right = rng.uniform(-0.2, 0.2, (900, 2)), rng.uniform(-0.3, 0.3, (900, 3))
    patient, rows = rng.integers(500, size=900), np.arange(900)
    whole = total(left, right, patient, rows)
    assert whole / CLIP == pytest.approx(left.T @ right, abs=0.01)
    monkeypatch.setattr(clipping, "VALUES_AT_ONCE", 1)
    monkeypatch.setattr(clipping, "LEAST_ROWS_AT_ONCE", 256)
    assert (total(left, right, patient, rows) == whole).all()


def test_a_frequent_attenders_weight_is_spread_over_all_their_rows():
    cell = np.repeat([[0], [1]], [30, 40], axis=0)
    found = table(cell, np.full((70, 1), 0.1), np.zeros(70, int), np.arange(70), 2)
    assert found / CLIP == pytest.approx([0.6, 0.8], abs=1e-5)


@pytest.mark.parametrize(("hospitals", "gain"), [(10, 1.35), (2, 1.05)])
def test_copies_give_an_unbiased_sum_with_less_noise_than_their_mean(hospitals, gain):
    release = ClippedSum(what="", scale=1e6, l2_sensitivity=6, l1_sensitivity=36, copies=36)
    stream = np.random.default_rng(0)
    noisy = sum(noise_share(release, 36 * 6000, hospitals - 1, stream) for _ in range(hospitals))
    copies = noisy.reshape(36, -1) + 10**7
    values, variance = combine(copies, release, hospitals, hospitals - 1)
    assert values.mean() == pytest.approx(1e7, rel=1e-3)
    assert values.var() == pytest.approx(variance, rel=0.06)
    assert copies.mean(axis=0).var() / values.var() > gain
