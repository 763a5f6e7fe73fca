"""A network that corrects the linear student, from one round of graded votes to the next.

Each round takes one natural-gradient step. The pool gives the preconditioner, the clip and the
step's length, none of which costs privacy.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from learners.architecture import Architecture
from learners.devices import choose_device, upload
from learners.model import Inputs, Model
from learners.networks.clipping import Activations
from learners.networks.lookup import build
from learners.networks.modules import seeded
from learners.networks.network import Network
from learners.networks.whitening import Gradients, Whitening, by_matrix, by_patient
from learners.specs import LINEAR
from protocols.arrays import Floats, Ints
from protocols.outcomes import OutcomeKind
from protocols.records.encode.study import Encoding
from protocols.study.methods.networks import CHECKS, MAX_RANK, NetworkRequest, judge_votes
from protocols.study.request import Request
from student.graded import head_start, sparse_inputs

MIN_PROBED, MAX_PROBED, MAX_PROBED_VALUES = 256, 2_000, 2**23
SIMULATED_LABELS = 8
DAMPING = 0.3  # of the mean eigenvalue
UNCLIPPED_SHARE = 0.5  # of the votes' total squared length
UNCLIPPED_JUDGES = 0.998
MOMENTUM = 0.5
BIAS_RATE = 0.1  # A bias moves the logits as its layer's weights already do.
MAX_MOVE = 4.0  # in root mean square weights, for a step of length 1
MIN_WEIGHT = 0.05
TINY = 1e-20

WINDOW = 5  # rounds whose networks and verdicts are averaged
CLEAR_DEVIATIONS = 2.5


@dataclass(frozen=True)
class Probe:
    """Some pool rows at the current weights.

    Attributes:
        linear, correction: (rows, heads) logits of the linear student and of the network.
        curvature: (rows, heads), of the loss.
        simulated: (labels, rows, heads), the residuals of labels drawn as the student expects them.
        gradients: For each weight matrix. Their second moment is the loss's Gauss-Newton matrix.
    """

    linear: Floats
    correction: Floats
    curvature: Floats
    simulated: Floats
    gradients: list[Gradients]

    @property
    def dispersion(self) -> float:
        """The variance of a residual over the curvature, which is 1 for a true likelihood."""
        return float(np.square(self.simulated).mean() / self.curvature.mean()) + TINY


class NetworkFit:
    """`learn` relies only on the request and its release, so a journal of them can be replayed.

    Args:
        base: The linear student.
        baseline: (heads, cells), the released mean of the outcome's counts.
        encoding: The study's. With arrays, the network gets a `head_start`.
    """

    def __init__(
        self,
        kind: OutcomeKind,
        architecture: Architecture,
        base: Model,
        *,
        pool: Inputs,
        baseline: Floats,
        encoding: Encoding,
        device: str,
    ) -> None:
        self._kind, self._architecture, self._base = kind, architecture, base
        self._pool, self._baseline = pool, baseline
        start, self._replaced = None, None
        if architecture.spec.flat:
            self._features = pool(LINEAR)[self._pool_rows(0)]
            start = sparse_inputs.first_weights(architecture, base, self._features)
        elif encoding.arrays:
            self._replaced = part = head_start.summaries_part(base, encoding, pool(LINEAR))
            start = head_start.distilled(architecture, part, encoding, pool, device)
        network = build(architecture, choose_device(device), start=start)
        assert isinstance(network, Network)
        self._network, self._velocity = network, torch.zeros_like(network.start)
        self._probed: Probe | None = None
        self._judged: list[Tensor] = []
        self._verdicts: list[Verdict] = []

    def request(self) -> NetworkRequest:
        probe, network = self._probe(), self._network
        weights = network.export(network.start)
        scales = [network.start.new_ones(inputs) for _, inputs in network.matrices]
        if self._architecture.spec.flat:
            scales[0] = upload(sparse_inputs.attention(weights, self._features), network.device)
        # A matrix's share of a vote's squared length goes as the root of its size.
        whitening, lengths = [], np.zeros(len(probe.linear))
        for gradients, scale, size in zip(probe.gradients, scales, network.sizes, strict=True):
            errors, inputs = _sides(gradients)
            own = Whitening(_axes(errors), _axes(inputs), scale)
            squares = _squared_lengths(own(gradients), len(lengths))
            gain = math.sqrt(size) / squares.mean() if squares.mean() > TINY else 0
            whitening.append(own._replace(scale=scale * math.sqrt(gain)))
            lengths += gain * squares
        squares = (
            lengths * np.square(probe.simulated).sum(2) / probe.curvature.sum(1)
        ).ravel() + TINY
        clip = np.quantile(squares, UNCLIPPED_SHARE, weights=squares, method="inverted_cdf") ** 0.5
        queries = [(left, right, scale / clip) for left, right, scale in whitening]
        return NetworkRequest(
            Model(self._architecture, weights).correcting(self._base, 1).weights,
            self._baseline,
            [tuple(side.nan_to_num(0, 0, 0).cpu().numpy() for side in own) for own in queries],
            self._judging(probe),
            self._replaced.weights if self._replaced else {},
        )

    def learn(self, request: Request, sums: Floats, variance: float, *, radius: float) -> None:
        """Take in a round's noisy `sums`, and step by `radius` in the Fisher metric on the pool."""
        network, (heads, cells) = self._network, self._baseline.shape
        asked = NetworkRequest.read(request, matrices=network.matrices, heads=heads, cells=cells)
        network.start = network.flattened(asked.student)
        probe, units = self._probe(), asked.judging.astype(float)
        self._judged.append(network.start)
        self._verdicts.append(
            Verdict(*np.r_[sums[-CHECKS:] / units, variance / units**2, probe.dispersion])
        )
        votes, steps = upload(sums[:-CHECKS], network.device).split_with_sizes(network.sizes), []
        for own, sides, gradients in zip(votes, asked.queries, probe.gradients, strict=True):
            whiten = Whitening(*(upload(side, network.device) for side in sides))
            step = whiten.transposed(own.view(len(whiten.left), -1))
            rate = BIAS_RATE if len(whiten.scale) == 1 else 1
            steps.append(
                rate * step.flatten() / (_largest_eigenvalue(whiten(gradients), probe) + TINY)
            )
        self._velocity = MOMENTUM * self._velocity + self._of_length(torch.cat(steps), 1, probe)
        step = self._of_length(self._velocity, radius, probe)
        network.start = network.start + self._bounded(step, MAX_MOVE * radius)
        if self._architecture.spec.flat:
            network.start = network.flattened(
                sparse_inputs.thinned(network.export(network.start), radius)
            )
        self._probed = None

    def student(self) -> Model:
        """Return the linear student, with as much of the network as the judges' votes support."""
        rounds, share = best_rounds(self._verdicts)
        weights = torch.stack(self._judged[rounds] or [self._network.start]).mean(0)
        base = self._base
        if self._replaced:
            rows = base.rows - share * self._replaced.rows
            base = Model.linear(base.architecture, rows, base.expansion)
        return Model(self._architecture, self._network.export(weights)).correcting(base, share)

    def _pool_rows(self, seed: int) -> Ints:
        model = self._architecture
        wanted = int(np.clip(model.spec.physical_batch, MIN_PROBED, MAX_PROBED))
        order = np.random.default_rng(seed).permutation(len(self._pool(LINEAR)))
        return np.sort(order[: min(wanted, max(16, MAX_PROBED_VALUES // model.features))])

    def _probe(self) -> Probe:
        if self._probed:
            return self._probed
        kind, network, baseline = self._kind, self._network, self._baseline
        rows, generator = self._pool_rows(len(self._judged)), np.random.default_rng(0)
        inputs = upload(self._pool(self._architecture.name)[rows], network.device)[None]
        outputs, backward = network.differentiated(inputs)
        features = self._pool(LINEAR)[rows]
        linear = network.link.head_logits(self._base.logits(features))
        replaced = self._replaced.logits(features) if self._replaced else 0
        correction = np.nan_to_num(network.link.head_logits(outputs[0].cpu().numpy() - replaced))
        logits = linear + correction
        curvature = kind.curvature(logits, baseline) + TINY
        errors = np.sqrt(curvature) * generator.choice([-1, 1], curvature.shape)
        parts = backward(upload(network.link.output_errors(errors), network.device)[None])
        simulated = [
            kind.residuals(logits, kind.sample(logits, baseline, generator), baseline)
            for _ in range(SIMULATED_LABELS)
        ]
        gradients = by_matrix(parts, network.matrices, len(rows))
        self._probed = Probe(linear, correction, curvature, np.stack(simulated), gradients)
        return self._probed

    def _judging(self, probe: Probe) -> Floats:
        """Return units in which hardly any judge is clipped, for clipping would bias the verdict."""
        kind, baseline, generator = self._kind, self._baseline, np.random.default_rng(0)
        linear, correction = (
            np.tile(each, (SIMULATED_LABELS, 1)) for each in (probe.linear, probe.correction)
        )
        targets = kind.sample(linear, baseline, generator)
        votes = judge_votes(kind, linear, correction, targets, baseline).sum(axis=1)
        longest = np.quantile(np.linalg.norm(votes, axis=1), UNCLIPPED_JUDGES)
        return np.full(CHECKS, 1 / max(longest, 1e-6))

    def _bounded(self, step: Tensor, most: float) -> Tensor:
        """Shorten each matrix's part of a step to `most` times that matrix's own size.

        A layer that hardly moves the logits would otherwise be sent far beyond its linear range.
        """
        sizes, parts = self._network.sizes, []
        for own, weights in zip(
            step.split_with_sizes(sizes), self._network.start.split_with_sizes(sizes), strict=True
        ):
            room = most * weights.norm().clamp_min(MIN_WEIGHT * math.sqrt(len(own)))
            parts.append((own * (room / own.norm()).clamp_max(1)).nan_to_num(0, 0, 0))
        return torch.cat(parts)

    def _of_length(self, step: Tensor, length: float, probe: Probe) -> Tensor:
        """Scale a step so that, to first order, it moves the pool's logits by `length`."""
        network, rows = self._network, len(probe.linear)
        moves = sum(
            _along(gradients, own.view(shape), rows)
            for gradients, own, shape in zip(
                probe.gradients, step.split_with_sizes(network.sizes), network.matrices, strict=True
            )
        )
        found = math.sqrt(float(np.square(moves).mean()) / probe.dispersion)
        return step * (length / found) if 0 < found < math.inf else torch.zeros_like(step)


def _sides(gradients: Gradients) -> tuple[Tensor, Tensor]:
    """Return samples whose second moments are the two Kronecker factors of the gradients' own."""
    if isinstance(gradients, Activations):
        inputs, errors = gradients.inputs[0], gradients.errors[0]
        return errors * inputs.norm(dim=1, keepdim=True), inputs * errors.norm(dim=1, keepdim=True)
    return gradients.mT.flatten(0, 1), gradients.flatten(0, 1)


def _spectrum(samples: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the leading eigenvalues of their second moment, as shares of its trace, and the axes."""
    samples = samples.nan_to_num(0, 0, 0)
    samples = samples / samples.abs().max().clamp_min(TINY)  # Their squares must not overflow.
    with seeded(0, samples.device):
        _, roots, axes = torch.svd_lowrank(samples, min(count + 4, *samples.shape), niter=1)
    return roots[:count] ** 2 / (samples.square().sum() + TINY), axes[:, :count]


def _axes(samples: Tensor) -> Tensor:
    """Return A, such that I − AAᵀ shortens the samples' leading axes to about the next one's length."""
    variances, axes = _spectrum(samples, MAX_RANK + 1)
    damped = variances + DAMPING / samples.shape[1]
    return (axes * (1 - (damped[-1] / damped).sqrt()).clamp_min(0).sqrt())[:, :-1]


def _squared_lengths(gradients: Gradients, rows: int) -> Floats:
    squares = [each.square().sum(1).cpu().numpy() for each in by_patient(gradients, rows)]
    return np.asarray(np.nan_to_num(np.prod(squares, 0)))


def _largest_eigenvalue(gradients: Gradients, probe: Probe) -> float:
    """Return that of the gradients' second moment, were it a Kronecker product."""
    shares = (float(_spectrum(side, 1)[0][0]) for side in _sides(gradients))
    return math.prod(shares) * float(_squared_lengths(gradients, len(probe.linear)).mean())


def _along(gradients: Gradients, step: Tensor, rows: int) -> Floats:
    """Return the product of each row's gradient with `step`."""
    if isinstance(gradients, Activations):
        products = gradients.inputs @ step.T * gradients.errors
    else:
        products = gradients * step
    return np.asarray(products.reshape(rows, -1).sum(1).nan_to_num().double().cpu())


@dataclass(frozen=True)
class Verdict:
    """One round's sums of `judge_votes`, by patients who never taught the network, and their noise.

    `dispersion` is the variance that the judges' own sampling error puts on the slope, for a fall of 1.
    """

    slope: float
    fall: float
    slope_noise: float
    fall_noise: float
    dispersion: float


def best_rounds(verdicts: Sequence[Verdict]) -> tuple[slice, float]:
    """Return the consecutive rounds whose mean network gains most, and the share of it to keep.

    The share is 0 unless the gain stands clear of both the noise and the judges' own sampling error.
    """
    width = max(1, min(WINDOW, len(verdicts) // 4))
    windows = [slice(first, first + width) for first in range(max(1, len(verdicts) - width + 1))]
    gains, shares = zip(*(_gain(verdicts[window]) for window in windows), strict=True)
    best = int(np.argmax(gains))
    return windows[best], shares[best]


def _gain(verdicts: Sequence[Verdict]) -> tuple[float, float]:
    """Return the gain in log likelihood, were it quadratic in the share, and that share."""
    if not verdicts:
        return 0, 0
    mean = Verdict(*np.mean([list(vars(each).values()) for each in verdicts], axis=0))
    fall = max(mean.fall, 0) + math.sqrt(mean.fall_noise / len(verdicts))
    # The same judges sit in every round, so only the noise averages out.
    threshold = CLEAR_DEVIATIONS**2 * (mean.slope_noise / len(verdicts) + mean.dispersion * fall)
    if mean.slope <= math.sqrt(threshold):
        return 0, 0
    slope = mean.slope - threshold / mean.slope
    share = min(slope / fall, 1)
    return share * (slope - share * fall / 2), share
