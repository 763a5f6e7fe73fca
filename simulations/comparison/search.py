"""Tuning an arm on held-out training patients. No ε covers it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from simulations.comparison.fitted import Fitted
from simulations.comparison.trial import Trial, rows_of

HELD_OUT, BLOCKS = 0.3, 10
CLEAR_GAIN = 2.0  # standard errors


@dataclass(frozen=True)
class Factors:
    """Multiples of an arm's default settings. `added` and `damping` are `Features.whitening`'s."""

    learning_rate: float = 1
    clip: float = 1
    batch: float = 1
    epochs: float = 1
    rounds: float = 1
    penalty: float = 1
    added: float = 1
    damping: float = 1


DEFAULTS = Factors()
LINEAR_ONLY = ("added", "damping", "penalty")


@dataclass(frozen=True)
class Searched:
    """Trains with the best factors that a coordinate search finds.

    Each entry of `grid` names a factor, and what to multiply its best value so far by, or 1 if that
    is 0. The best of many noisy scores is flattered, so `defaults` stay unless clearly beaten.
    """

    fit: Callable[[Trial, float, Factors], Fitted]
    grid: Sequence[tuple[str, tuple[float, ...]]]
    defaults: Factors = DEFAULTS

    def __call__(self, trial: Trial, epsilon: float) -> Fitted:
        return self.fit(trial, epsilon, self.best(trial, epsilon))

    def best(self, trial: Trial, epsilon: float) -> Factors:
        patients = trial.train.patients
        draws = trial.entropy.stream("tuning").random(len(patients))[patients]
        held = draws < HELD_OUT
        if held.all() or not held.any():
            return self.defaults
        rest = trial.once(
            "tuning", lambda: replace(trial, data=trial.data.only(~held), whole=trial)
        )
        validation = trial.part(rows_of(trial.data.records, held))
        outputs = {self.defaults: self.fit(rest, epsilon, self.defaults).outputs(validation)}
        best = self.defaults
        for name, multiples in self.grid:
            if name in LINEAR_ONLY and not trial.architecture.spec.linear:
                continue
            value = getattr(best, name) or 1
            tried = [replace(best, **{name: each * value}) for each in multiples]
            outputs |= {
                each: self.fit(rest, epsilon, each).outputs(validation)
                for each in tried
                if each not in outputs
            }
            best = max([best, *tried], key=lambda each: validation.headline(outputs[each]))

        # The jackknife over blocks of patients gives the standard error of the gain.
        block = (BLOCKS * draws[held] / HELD_OUT).astype(int)
        gains = [
            validation.headline(outputs[best], block != at)
            - validation.headline(outputs[self.defaults], block != at)
            for at in range(BLOCKS)
        ]
        return (
            best
            if np.mean(gains) > CLEAR_GAIN * np.sqrt((BLOCKS - 1) * np.var(gains))
            else self.defaults
        )
