"""Graded votes are the same integers whether NumPy or torch works them out, on any device."""

from functools import partial

import numpy as np
import pytest
import torch

from learners.linear.queries import uploader
from teacher_node.handlers import graded
from tests import cohorts
from tests.cohorts import Federation, honest_requests, simulation
from tests.teacher_node.test_clipping import total

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def upload(request):
    return uploader("cuda") if request.param == "cuda" else partial(torch.asarray, device="cpu")


@pytest.mark.parametrize(
    ("visits", "diagonal", "options"),
    [(1, False, {}), (3, False, {}), (1, True, {}), (1, False, {"delta": 0})],
)
def test_a_studys_sums_are_identical(upload, monkeypatch, retune, visits, diagonal, options):
    if diagonal:
        retune(most_dense_work=0)
    tables = {
        name: cohorts.patients(900, seed=at, visits=visits, first_id=10**4 * at)
        for at, name in enumerate("ABC")
    }
    prepared = simulation(tables, **options)
    requests, federation = honest_requests(prepared), Federation(prepared)
    expected, uploaded = [federation.total(each) for each in requests], []

    def watched(values):
        uploaded.append(upload(values))
        return uploaded[-1]

    monkeypatch.setattr(graded, "uploader", lambda device: watched)
    federation = Federation(prepared)
    for request, sums in zip(requests, expected, strict=True):
        np.testing.assert_array_equal(federation.total(request), sums)
    assert len(uploaded) > 3 * len(prepared.study.rounds)
    assert prepared.study.rounds[-1].diagonal == diagonal


@pytest.mark.parametrize("norm", [1, 2])
def test_wild_votes_are_clipped_alike(upload, norm):
    rng, rows = np.random.default_rng(0), np.arange(500)
    left, right = (rng.standard_cauchy((500, width)) for width in (3, 7))
    left[:3, 0], right[2:5, 1] = 2 * [[np.nan, np.inf, -np.inf]]

    sums = (total(left, right, rows, rows, norm, place) for place in (upload, np.asarray))
    np.testing.assert_array_equal(*sums)
