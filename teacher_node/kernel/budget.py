"""The lifetime budget: how studies compose for the patients that they share.

Studies pass through a Rényi filter. Their divergences at one order add up, and the sum must convert
to no more than the lifetime (ε, δ). That holds when each study is chosen after seeing the others
(Feldman and Zrnic 2021) and when they overlap (Haney et al. 2023), provided that the order is fixed
beforehand. So a hospital's first study in the filter fixes it for good, even if the budget is
raised later. Each approval judges a patient's whole past against the budget then in force.

A study with no divergence on record, or one that is cheaper so, adds its ε and δ plainly. It must
come before its patients' first study in the filter, which then works within what is left.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from protocols.arrays import Bools, Floats
from protocols.errors import InputError
from protocols.privacy.renyi import ORDERS, conversion_cost, epsilon_from

ROUNDING = 1e-9

Patients = NDArray[np.uint64] | None
"""Keyed hashes of patient ids. None means patients who cannot be told from any others."""


@dataclass(frozen=True)
class Budget:
    epsilon: float
    delta: float

    def covers(self, cost: "Budget") -> bool:
        slack = 1 + ROUNDING
        return cost.epsilon <= self.epsilon * slack and cost.delta <= self.delta * slack


@dataclass(frozen=True, kw_only=True)
class Charge:
    """A study's own (ε, δ) for each of its patients, and its divergence if it is in the filter."""

    cost: Budget
    patients: Patients
    order: float | None = None
    divergence: float | None = None


class _Account(NamedTuple):
    """One patient's sums: over the studies charged plainly, and over those in the filter."""

    plain_epsilon: float
    plain_delta: float
    filtered_epsilon: float
    filtered_delta: float
    divergence: float
    filtered_studies: float

    @property
    def summed(self) -> Budget:
        return Budget(
            self.plain_epsilon + self.filtered_epsilon, self.plain_delta + self.filtered_delta
        )

    def after(self, charge: Charge, order: float | None, delta: float) -> Budget:
        """Return `bound` once `charge` is added. No plain charge may follow a filtered one."""
        if charge.divergence is None and self.filtered_studies:
            return Budget(math.inf, delta)
        return _Account(*np.add(self, _entry(charge)).tolist()).bound(order, delta)

    def bound(self, order: float | None, delta: float) -> Budget:
        """What the lifetime budget must cover, where `delta` is its δ."""
        if not (self.filtered_studies and order):
            return self.summed
        if delta <= self.plain_delta:
            return Budget(math.inf, self.summed.delta)
        left = delta - self.plain_delta
        filtered = epsilon_from(np.array([self.divergence]), np.array([order]), left)
        return Budget(self.plain_epsilon + filtered, delta)


def most_spent(charges: Sequence[Charge], patients: Patients, delta: float) -> Budget:
    """The most that any of `patients` has spent, by the better bound whose δ is at most `delta`.

    With no `patients`, it is the most that anyone has. At `delta` = 0 it is the plain sum, and one
    study alone is shown at its own cost.
    """

    def better(account: _Account) -> Budget:
        summed, bound = account.summed, account.bound(_order(charges), delta)
        simpler = Budget(bound.epsilon, delta).covers(summed) or math.isinf(bound.epsilon)
        return summed if simpler or account.filtered_studies < 2 else bound

    return _largest([better(account) for account in _accounts(charges, patients)])


def admit(
    charges: Sequence[Charge],
    study: Charge,
    divergence_at: Callable[[float], float] | None,
    lifetime: Budget,
) -> Charge:
    """How to charge `study` after `charges`, unless that takes a patient past `lifetime`.

    `divergence_at` gives the study's Rényi divergence at an order.
    """
    charge = _charge_for(charges, study, divergence_at, lifetime)
    after = [
        each.after(charge, _order([*charges, charge]), lifetime.delta)
        for each in _accounts(charges, study.patients)
    ]
    if lifetime.covers(total := _largest(after)):
        return charge
    spent = most_spent(charges, study.patients, lifetime.delta)
    raise InputError(
        f"This study would take some patients to ε = {total.epsilon:.4g}, δ = {total.delta:.3g}, "
        f"past their lifetime budget of ε = {lifetime.epsilon:g}, δ = {lifetime.delta:g}. They "
        f"have spent ε = {spent.epsilon:.4g}, δ = {spent.delta:.3g}. Nothing was charged."
    )


def affordable(
    charges: Sequence[Charge],
    study: Charge,
    divergence_at: Callable[[float], float] | None,
    lifetime: Budget,
) -> Bools:
    """Return which of the study's patients `admit` would take. Each is judged by their own past."""
    charge = _charge_for(charges, study, divergence_at, lifetime)
    sums, places = np.unique(_sums(charges, study.patients), axis=0, return_inverse=True)
    order = _order([*charges, charge])
    after = (_Account(*row).after(charge, order, lifetime.delta) for row in sums.tolist())
    return np.array([lifetime.covers(each) for each in after], bool)[places]


def _charge_for(
    charges: Sequence[Charge],
    study: Charge,
    divergence_at: Callable[[float], float] | None,
    lifetime: Budget,
) -> Charge:
    """Return the cheaper of a plain and a filtered charge, unless only the other is affordable.

    That is judged for a patient who was in every study, so it does not depend on who really was.
    """
    options = [Charge(cost=study.cost, patients=study.patients)]
    if divergence_at and lifetime.delta:
        order = _order(charges) or _best_order(lifetime)
        options.insert(0, replace(options[0], order=order, divergence=divergence_at(order)))
    options.sort(key=lambda option: _fraction_used(option, lifetime))
    (in_all,) = _accounts([replace(each, patients=None) for each in charges], None)
    for option in options:
        if lifetime.covers(in_all.after(option, _order([*charges, option]), lifetime.delta)):
            return option
    return options[0]


def _fraction_used(charge: Charge, lifetime: Budget) -> float:
    """Of an untouched budget. A study of one or two large releases is cheaper outside the filter."""
    if charge.order is None or charge.divergence is None:
        return charge.cost.epsilon / lifetime.epsilon
    room = lifetime.epsilon - float(conversion_cost(np.array(charge.order), lifetime.delta))
    return charge.divergence / room if room > 0 else math.inf


def _order(charges: Sequence[Charge]) -> float | None:
    """Merged copies of a ledger may hold several. A divergence bounds those of lower orders."""
    return min((each.order for each in charges if each.order), default=None)


def _best_order(lifetime: Budget) -> float:
    """The order that admits the most, where divergences grow in proportion to the order."""
    room = (lifetime.epsilon - conversion_cost(ORDERS, lifetime.delta)) / ORDERS
    return float(ORDERS[np.argmax(room)])


def _accounts(charges: Sequence[Charge], patients: Patients) -> list[_Account]:
    """The distinct accounts among `patients`, or among everyone."""
    sums = _sums(charges, patients)
    distinct = pd.DataFrame(sums).drop_duplicates().to_numpy() if len(sums) > 1 else sums
    return [_Account(*row) for row in distinct.tolist()]


def _sums(charges: Sequence[Charge], patients: Patients) -> Floats:
    """Return (patients, fields): each one's account."""
    if patients is None:
        known = [each.patients for each in charges if each.patients is not None]
        patients = np.concatenate([np.zeros(1, np.uint64), *known])
    sums = np.zeros((len(patients), len(_Account._fields)))
    for each in charges:
        shared = slice(None) if each.patients is None else np.isin(patients, each.patients)
        sums[shared] += _entry(each)
    return sums


def _entry(charge: Charge) -> _Account:
    epsilon, delta = charge.cost.epsilon, charge.cost.delta
    if charge.divergence is None:
        return _Account(epsilon, delta, 0, 0, 0, 0)
    return _Account(0, 0, epsilon, delta, charge.divergence, 1)


def _largest(budgets: Sequence[Budget]) -> Budget:
    return Budget(
        max((each.epsilon for each in budgets), default=0.0),
        max((each.delta for each in budgets), default=0.0),
    )
