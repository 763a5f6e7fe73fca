"""What each hospital releases of itself: enough for its own baseline, and to screen it for faults."""

import math
import statistics

import numpy as np
from scipy import special

from aggregator.budget import Facts, Shared
from aggregator.learning import Learning
from aggregator.methods.stage import Released
from protocols.arrays import Bools, Floats
from protocols.study.methods.graded import Means, Queries
from protocols.study.methods.hospitals import (
    AGREEMENT,
    COUNT,
    EXTREME,
    HIGH,
    LOW,
    HospitalResiduals,
    ResidualsRequest,
)
from protocols.study.steps import ClippedStep
from protocols.study.totals import NoisyTotal, Payload
from student.baselines import (
    OFFSETS,
    Baselines,
    Estimates,
    confounding,
    counted_sizes,
    differences,
    offsets_for,
    residual_curve,
    shrunk,
)
from student.graded.repair import CONSTANT, means_queries

# Of a row's entries, as protocols/study/methods/hospitals.py orders them.
BASELINE_WEIGHTS, SCREENING_WEIGHTS = (0.35, 0.93, 0, 0, 0), (0.2, 0.4, 0.35, 0.8, 0.3)
USUALLY_EXTREME, NEARLY_ALL = 0.3, 0.7  # shares of a hospital's rows
LIMIT_DRAWS, LIMIT_QUANTILE = 2_000, 0.99
LARGEST_SCORE = 1.5  # standard deviations

DISAGREES = "its labels disagree with the others', as if they were flipped or shuffled"
TOO_LOW = "its outcomes are far below its patients' risks, as if events were not recorded"
OTHER_UNIT = "nearly all its outcomes are at an end of their range, as if in another unit"
TOO_HIGH = "its outcomes are far above its patients' risks, as if its label were flipped"


def hospital_steps(facts: Facts, sample: float) -> tuple[Shared, Shared]:
    """Return the steps for the baselines and for the screening, with their shares of the stage."""
    method, share = facts.settings.method, facts.tuning.hospital_share
    own_noise = method.mechanism in ("laplace", "skellam")
    if len(facts.sizes) < 2 or not (own_noise and facts.delta) or facts.encoding.images:
        return [], []
    # Without masks, many copies of a few sums cost little.
    copies = facts.tuning.most_copies if facts.noise == "discrete_laplace" else 1
    common = {"noise": facts.noise, "sample": sample}
    baselines, screening = (
        HospitalResiduals(what=what, heads=facts.heads, copies=copies, **common)
        for what in ("baselines", "screening")
    )
    means = facts.copied(Means(features=facts.features, by_hospital=True, **common))
    return [(baselines, share), (means, share)], [(screening, share)]


class Hospitals:
    """Each hospital's own mean residual and mean features, released before the rounds.

    Args:
        features: (rows, features), the pool's.
    """

    def __init__(self, learning: Learning, released: Released, features: Floats) -> None:
        study, kind = learning.study, learning.task.kind
        assert learning.baseline is not None
        self._learning, self._baseline = learning, learning.baseline
        self._declared = np.array([each.patients for each in study.hospitals], float)
        self._first, self._features = kind.first_logits(self._baseline), features.shape[1]
        flat = np.tile(self._first, (LIMIT_DRAWS, 1))
        drawn = kind.residuals(
            flat, kind.sample(flat, self._baseline, np.random.default_rng(0)), self._baseline
        )
        self._limit = max(1.0, float(np.quantile(np.abs(drawn), LIMIT_QUANTILE)))
        self._residuals, self._means = self._unseen(len(self._first)), self._unseen(self._features)

        student = np.pad(self._first[:, None], ((0, 0), (0, self._features)))
        asked = self._request(student, self._residuals.values, (0, 0), 1, BASELINE_WEIGHTS)
        steps = study.steps(HospitalResiduals, "baselines")
        for total in released(steps, lambda step, place: Payload(asked.content())):
            sizes, scale = self._sizes(total, asked), self._limit / asked.weights[LOW]
            spread = kind.curvature(flat[:1], self._baseline)[0]
            own = differences(
                scale * total.values[..., LOW], scale**2 * total.variance, sizes, spread
            )
            self._residuals = self._on_roster(total, own)
        queries = means_queries(features)
        steps_of_means = study.steps(Means, "means by hospital")
        for means in released(
            steps_of_means, lambda step, place: Payload({"queries": queries.matrix})
        ):
            self._means = self._on_roster(means, self._feature_means(means, queries, features))

    def baselines(self, logits: Floats) -> Baselines:
        """Return them for a student whose (rows, heads) `logits` on centred features are like these."""
        kept = np.array(
            [each.name not in self._learning.left_out for each in self._learning.study.hospitals]
        )
        sizes = self._declared * kept / self._declared[kept].sum()

        def about_the_kept(seen: Estimates) -> tuple[Estimates, Floats]:
            """The differences are from everyone's mean, which a faulty hospital has moved."""
            centre = 0 if kept.all() else sizes @ seen.values
            (values, variances), tau2 = shrunk(
                Estimates(seen.values - centre, np.where(kept[:, None], seen.variances, np.inf))
            )
            return Estimates(values + centre, variances), tau2

        residuals, tau2 = about_the_kept(self._residuals)
        means, means_tau2 = about_the_kept(self._means)
        curve = residual_curve(self._learning.task.kind, logits, self._baseline)
        # The errors are those of mean residuals, which are what the rounds' votes add up.
        left = confounding(sizes, (residuals.variances, tau2), (means.variances, means_tau2))
        return Baselines(sizes, offsets_for(residuals.values, curve), means.values, left)

    def warnings(self) -> list[str]:
        """Return a warning if hospitals voted that were away when the baselines were measured."""
        study, rounds = self._learning.study, self._learning.rounds
        seen = np.isfinite(self._residuals.variances[:, 0] + self._means.variances[:, 0])
        late = [
            repr(each.name)
            for at, each in enumerate(study.hospitals)
            if not seen[at] and any(at not in total.request.absent for total in rounds)
        ]
        if not (late and study.steps(HospitalResiduals)):
            return []
        return [
            f"No baseline could be measured for {', '.join(late)}. Effects are not adjusted for how "
            "those patients' hospital differs from the others."
        ]

    def screen(self, released: Released, student: Floats, logits: Floats) -> None:
        """Name the hospitals whose labels cannot be right, and leave them out if the quorum allows.

        Args:
            student: (heads, 1 + features), after the first rounds.
            logits: (rows, heads), its logits on the pool.
        """
        learning, tuning = self._learning, self._learning.tuning
        baselines = self.baselines(logits)
        case_mix = baselines.means @ student[:, 1:].T
        usual = float(np.median((baselines.offsets - case_mix)[:, 0]))
        shifts = usual - math.log(tuning.faulty_ratio), usual + math.log(tuning.faulty_ratio)
        largest = LARGEST_SCORE * float(logits.std(axis=0).mean()) + 1e-6
        asked = self._request(
            student, baselines.offsets, shifts, largest, SCREENING_WEIGHTS, logits
        )
        steps = learning.study.steps(HospitalResiduals, "screening")
        for total in released(steps, lambda step, place: Payload(asked.content())):
            here, sizes = self._present(total), self._sizes(total, asked).values[:, 0]
            z = -special.ndtri(tuning.false_alarm / len(sizes))
            curve = residual_curve(learning.task.kind, logits, self._baseline)
            # A row's residual has about the variance of its curvature, at its hospital's level.
            slopes = np.gradient(curve, OFFSETS, axis=0).mean(axis=1)
            information = sizes * np.interp(baselines.offsets[here].mean(axis=1), OFFSETS, slopes)
            sampling = np.outer(information, (asked.weights / self._limit) ** 2)
            sums = total.values.mean(axis=1)
            errors = np.sqrt((total.variance + sampling) / len(student))
            agreement = (each[:, AGREEMENT] / information for each in (sums, errors))
            faults = {DISAGREES: _disagree(*agreement, z=z, least=tuning.least_agreement)}
            if learning.task.kind.single:
                first, noise = total.values[:, 0], errors * math.sqrt(len(student))
                seen, variances = (each[here, 0] for each in self._residuals)
                unusual = usual + case_mix[here, 0] - math.log(tuning.unusual_ratio)
                clearly_low = seen + z * np.sqrt(variances) < np.interp(
                    unusual, OFFSETS, curve[:, 0]
                )
                faults[TOO_LOW] = clearly_low & (first[:, LOW] < noise[:, LOW])
                faults[TOO_HIGH] = first[:, HIGH] > z * noise[:, HIGH]
            extreme, error = (
                each[:, EXTREME] / asked.weights[EXTREME] / sizes for each in (sums, errors)
            )
            if statistics.median_low(extreme) < USUALLY_EXTREME:
                faults[OTHER_UNIT] = extreme - z * error > NEARLY_ALL
            self._leave_out(total, faults)

    def _leave_out(self, total: NoisyTotal[HospitalResiduals], faults: dict[str, Bools]) -> None:
        learning = self._learning
        names = [each.name for each in learning.study.taking_part(total.request.absent)]
        found = {names[at]: why for why, own in faults.items() for at in np.flatnonzero(own)}
        if len(learning.study.hospitals) - len(found) >= learning.study.quorum:
            learning.left_out |= found.keys()
            result = "The study went on without it."
        else:
            result = (
                "Too few hospitals would be left without it, so it stayed. Do not use the student."
            )
        learning.warnings += [
            f"Hospital {name!r} failed the screening: {why}. {result} It should check its label."
            for name, why in found.items()
        ]

    def _request(
        self,
        student: Floats,
        offsets: Floats,
        shifts: tuple[float, float],
        largest_score: float,
        weights: tuple[float, ...],
        logits: Floats | None = None,
    ) -> ResidualsRequest:
        first = self._first if logits is None else logits.mean(axis=0)
        bound = math.sqrt(len(student)) * (self._learning.study.data.most_rows or 1)
        limits = np.array([self._limit, largest_score])
        own = offsets + self._first - first
        return ResidualsRequest(
            student, self._baseline, first, own, np.array(shifts), limits, np.array(weights) / bound
        )

    def _sizes(self, total: NoisyTotal[HospitalResiduals], asked: ResidualsRequest) -> Estimates:
        counts, weight = total.values[..., COUNT], asked.weights[COUNT]
        variance = total.variance / weight**2 / counts.shape[1]
        return counted_sizes(
            counts.mean(axis=1) / weight, variance, self._declared[self._present(total)]
        )

    def _feature_means(self, total: NoisyTotal[Means], queries: Queries, pool: Floats) -> Estimates:
        counts, scale = total.values[:, 0, 0] / CONSTANT, 1 / float(queries.matrix[1, 1])
        sizes = counted_sizes(
            counts, total.variance / CONSTANT**2, self._declared[self._present(total)]
        )
        return differences(
            scale * total.values[:, 0, 1:], scale**2 * total.variance, sizes, pool.var(axis=0)
        )

    def _present(self, total: NoisyTotal[ClippedStep]) -> Bools:
        return ~np.isin(np.arange(len(self._declared)), total.request.absent)

    def _unseen(self, width: int) -> Estimates:
        shape = len(self._declared), width
        return Estimates(np.zeros(shape), np.full(shape, np.inf))

    def _on_roster(self, total: NoisyTotal[ClippedStep], own: Estimates) -> Estimates:
        everyone, here = self._unseen(own.values.shape[1]), self._present(total)
        everyone.values[here], everyone.variances[here] = own
        return everyone


def _disagree(agreement: Floats, errors: Floats, *, z: float, least: float) -> Bools:
    """Mark the hospitals whose labels agree with the student clearly less than most hospitals' do.

    Most is by their number, since the student follows the largest even if that is the faulty one.
    """
    clear = agreement[np.abs(agreement) > z / 2 * errors]
    if not len(clear):
        return np.zeros(len(agreement), bool)
    usual = statistics.median_high(clear)
    if (np.sign(usual) * agreement > z * errors).sum() == 0:
        return np.zeros(len(agreement), bool)
    return np.asarray(np.sign(usual) * agreement + z * errors < least * abs(usual))
