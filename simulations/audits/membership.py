"""Whether predictions betray who was trained on."""

import numpy as np
from numpy.typing import ArrayLike

from protocols.arrays import Floats
from protocols.errors import InputError
from simulations.audits.predictions import codes, half_width, predictions
from student.quality.metrics import auroc_with_terms

FALSE_ALARMS = 0.01


def membership_inference(
    outcome: ArrayLike,
    risk: ArrayLike,
    member: ArrayLike,
    *,
    reference_risk: ArrayLike | None = None,
    patients: ArrayLike | None = None,
    confidence: float = 0.95,
) -> dict[str, float]:
    """Guess that patients with a low loss were trained on: Yeom et al. 2018.

    `reference_risk`, from a model that saw none of these records, discounts patients who are
    simply easy: Watson et al. 2022. Returns the attack's AUROC, where 0.5 is a coin toss, with
    its interval, and the share of members found at 1% false alarms.

    Example:
        >>> membership_inference([1, 1, 1, 1], [0.9, 0.8, 0.5, 0.4], [1, 1, 0, 0])["auroc"]
        1.0
    """
    losses = predictions(outcome, risk).log_loss()
    if reference_risk is not None:
        losses -= predictions(outcome, reference_risk).log_loss()
    return loss_attack(losses, member, patients=patients, confidence=confidence)


def loss_attack(
    losses: Floats,
    member: ArrayLike,
    *,
    patients: ArrayLike | None = None,
    confidence: float = 0.95,
) -> dict[str, float]:
    """Return what `membership_inference` does, from each record's loss on any kind of outcome."""
    inside = np.asarray(member, dtype=bool)
    if inside.shape != losses.shape or inside.all() or not inside.any():
        raise InputError("Say for each record whether it was trained on, and give both kinds.")
    people = codes(patients, len(losses))
    score = -np.bincount(people, weights=losses) / np.bincount(people)
    inside = np.bincount(people, weights=inside) > 0
    auroc, terms = auroc_with_terms(inside, score)
    half = half_width(float(terms @ terms), confidence)
    highest_unflagged = np.sort(score[~inside])[-1 - int(FALSE_ALARMS * (~inside).sum())]
    return {
        "auroc": auroc,
        "auroc_low": auroc - half,
        "auroc_high": auroc + half,
        "found_at_1_percent": float(np.mean(score[inside] > highest_unflagged)),
    }
