import numpy as np
import pytest
from randomgen import ChaCha
from scipy import stats

from protocols.privacy.noise import (
    MAX_SKELLAM_SCALE,
    Entropy,
    gradient_noise,
    honest_hospitals,
    noise_share,
    poisson_sample,
    summed_variance,
)
from protocols.privacy.releases import DpSgd, NoisySum

DRAWS = 40_000
LAWS = {
    "discrete_laplace": lambda scale: stats.dlaplace(1 / scale),
    "skellam": lambda scale: stats.skellam(scale**2 / 2, scale**2 / 2),
}


def summed(release, hospitals, shares):
    entropy = Entropy.for_simulation(0)
    return sum(noise_share(release, DRAWS, shares, entropy.stream(at)) for at in range(hospitals))


def fit(sample, law):
    edges = np.unique(law.ppf(np.linspace(0.02, 0.98, 25)))
    expected = np.diff(np.r_[0, law.cdf(edges), 1]) * len(sample)
    return stats.chisquare(np.bincount(np.searchsorted(edges, sample)), expected).pvalue


@pytest.mark.parametrize("noise", LAWS)
@pytest.mark.parametrize(("scale", "shares"), [(2, 1), (20, 9), (150, 99)])
def test_the_honest_shares_fit_the_accounted_scale_and_reject_one_30_percent_off(
    noise, scale, shares
):
    release = NoisySum(what="votes", noise=noise, scale=scale, sensitivity=1, count=2)
    sample = summed(release, shares, shares)
    assert fit(sample, LAWS[noise](scale)) > 0.001
    assert max(fit(sample, LAWS[noise](off * scale)) for off in (0.7, 1.3)) < 1e-12


@pytest.mark.parametrize("noise", LAWS)
def test_the_aggregator_knows_the_variance_of_all_the_shares(noise):
    release = NoisySum(what="votes", noise=noise, scale=8, sensitivity=1, count=2)
    assert summed(release, 5, 3).var() == pytest.approx(summed_variance(release, 5, 3), rel=0.04)


def test_colluding_hospitals_are_not_counted_on_for_noise():
    assert [honest_hospitals(10, colluding) for colluding in (0, 1, 9, 15)] == [10, 9, 1, 1]


def test_streams_are_chacha_and_differ_by_name_and_by_key():
    entropy = Entropy.from_system()
    streams = [
        entropy.stream("a", 1),
        entropy.stream("a", 2),
        entropy.stream("a1"),
        entropy.child("a").stream(1),
        Entropy.from_system().stream("a", 1),
        Entropy.for_simulation(None).stream("a", 1),
        Entropy.for_simulation(None).stream("a", 1),
    ]
    assert all(isinstance(stream.bit_generator, ChaCha) for stream in streams)
    assert len({stream.bytes(16) for stream in streams}) == len(streams)
    assert entropy.key.hex() not in repr(entropy) and str(entropy.key) not in repr(entropy)


def test_sampling_and_gradient_noise_are_as_accounted():
    release = DpSgd(sampling_rate=0.64, noise_multiplier=1.5, clip=2, steps=1)
    stream = Entropy.for_simulation(0).stream()
    sizes = np.array([len(poisson_sample(release, 100, stream)) for _ in range(2000)])
    assert sizes.mean() == pytest.approx(64, abs=0.4)
    assert sizes.var() == pytest.approx(64 * 0.36, rel=0.1)
    assert gradient_noise(release, (DRAWS,), stream).std() == pytest.approx(3, rel=0.02)


@pytest.mark.parametrize("rate", [1 / 32, 0.033, 0.1, 0.999, 1])
def test_a_sample_is_drawn_at_its_rate_between_the_steps_of_a_byte(rate):
    release, patients = DpSgd(sampling_rate=rate, noise_multiplier=1, clip=1, steps=1), 10**7
    drawn = len(poisson_sample(release, patients, Entropy.for_simulation(0).stream()))
    assert abs(drawn - rate * patients) <= 4 * np.sqrt(patients * rate * (1 - rate))


def test_a_sparse_sample_takes_each_patient_independently():
    release = DpSgd(sampling_rate=0.02, noise_multiplier=1, clip=1, steps=1)
    stream = Entropy.for_simulation(0).stream()
    samples = [poisson_sample(release, 200, stream) for _ in range(4000)]
    assert all((np.diff(sample) > 0).all() for sample in samples)
    sizes, times = np.array(list(map(len, samples))), np.bincount(np.concatenate(samples))
    assert sizes.mean() == pytest.approx(4, abs=0.1)
    assert sizes.var() == pytest.approx(4 * 0.98, rel=0.1)
    assert len(times) == 200 and times.var() == pytest.approx(80 * 0.98, rel=0.3)


@pytest.mark.parametrize("clip", [7e-46, 1e-30, 1e30])
def test_a_clip_at_which_float32_would_lose_the_noise_is_refused(clip):
    with pytest.raises(ValueError, match="clip"):
        DpSgd(sampling_rate=0.1, noise_multiplier=1, clip=clip, steps=1)


@pytest.mark.parametrize("scale", [2e3, 1e8, MAX_SKELLAM_SCALE])
def test_wide_skellam_noise_has_its_law_and_covers_the_last_bits(scale):
    release = NoisySum(what="votes", noise="skellam", scale=scale, sensitivity=1, count=2)
    sample = summed(release, 1, 1)
    assert fit(sample, stats.norm(0, scale)) > 0.001
    assert stats.chisquare(np.bincount(sample % 64, minlength=64)).pvalue > 0.001
