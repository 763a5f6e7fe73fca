"""From a backbone's many responses to a few features, in which the pool's classes lie apart.

Two views of one thing differ in ways that no class depends on. Those directions are shrunk, as in
slow feature analysis (Wiskott and Sejnowski 2002), and the rest are ordered by their variance.
"""

import zlib
from collections import deque
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from learners.devices import full_precision
from learners.neighbours import nearest_neighbours
from protocols.arrays import Floats, Rows
from protocols.batches import batches

SPARE_AXES = 1.25  # principal axes found for each that is kept
ALIKE = 3  # neighbours that count as views of an image
NUISANCE_FLOOR = 0.5
WHITENING_FLOOR = 3.0  # both in units of a mean variance
TINY = 1e-12
BATCH = 32
MAX_WAITING = 512


def feature_axes(
    centred: Tensor, views: Tensor | None, count: int, generator: np.random.Generator
) -> Floats:
    """Return the (responses, count) projection to features, partly whitened.

    Args:
        centred: (images, responses) of the pool, less their mean.
        views: The same for altered copies, where row i is a copy of image i modulo `images`.
    """
    axes = _principal_axes(centred, min(round(SPARE_AXES * count), centred.shape[1]), generator)
    scores = centred @ axes
    variances = scores.square().mean(0)
    whitened = scores / (variances + variances.mean() + TINY).sqrt()
    alike = nearest_neighbours(whitened.numpy(), ALIKE).T
    nuisance = _scatter(torch.cat([scores - scores[column] for column in alike]))
    if views is not None:
        nuisance += _scatter(views @ axes - scores[torch.arange(len(views)) % len(scores)])
    spreads, turn = torch.linalg.eigh(nuisance)
    shrinking = turn / (spreads.clamp(min=0) + NUISANCE_FLOOR).sqrt()
    variances, turn = torch.linalg.eigh(shrinking.T @ (variances[:, None] * shrinking))
    variances, turn = variances.flip(0)[:count].clamp(min=0), turn.flip(1)[:, :count]
    whitening = (variances + WHITENING_FLOOR * variances.mean() + TINY).rsqrt()
    return np.ascontiguousarray((axes @ (shrinking @ turn * whitening)).numpy())


@full_precision()
@torch.no_grad()
def each_alone(
    function: Callable[[Tensor], Tensor],
    images: Rows,
    width: int,
    device: torch.device,
    size: int = BATCH,
) -> Floats:
    """Apply `function` to every image, giving (images, width), each row independent of the rest.

    A batch's `size` and an image's place in it affect rounding. So every batch is full, and an
    image's place is a hash of its own pixels.
    """
    features = torch.empty(len(images), width, device=device)
    waiting: list[deque[tuple[int, Floats]]] = [deque() for _ in range(size)]
    for rows in batches(len(images), size):
        for row, image in zip(rows.tolist(), images[rows], strict=True):
            waiting[zlib.crc32(image.tobytes()) % size].append((row, image))
        room = MAX_WAITING if rows[-1] + 1 < len(images) else 0
        while all(waiting) or sum(map(len, waiting)) > room:
            batch, filled = np.zeros((size, *images.shape[1:]), np.float32), {}
            for place in filter(waiting.__getitem__, range(size)):
                filled[place], batch[place] = waiting[place].popleft()
            features[list(filled.values())] = function(torch.from_numpy(batch).to(device))[
                list(filled)
            ]
    return features.cpu().numpy()


def _principal_axes(centred: Tensor, count: int, generator: np.random.Generator) -> Tensor:
    """Return (responses, count) orthonormal axes, by subspace iteration from a random start."""
    axes = centred.T @ torch.from_numpy(
        generator.standard_normal((len(centred), count), np.float32)
    )
    axes = torch.linalg.qr(centred.T @ (centred @ torch.linalg.qr(axes).Q)).Q
    scores = centred @ axes
    turned: Tensor = axes @ torch.linalg.eigh(scores.T @ scores).eigenvectors
    return turned


def _scatter(differences: Tensor) -> Tensor:
    """Return their second moments, scaled to a mean diagonal of 1."""
    moments = differences.T @ differences
    return moments / (moments.diagonal().mean() + TINY)
