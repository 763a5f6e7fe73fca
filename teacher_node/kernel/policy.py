"""What a hospital requires of a study before it approves it. All of it is public."""

from functools import partial

import numpy as np
from pydantic import Field

from protocols.errors import raise_problems
from protocols.frozen import Frozen
from protocols.privacy.accounting import AccountingError
from protocols.privacy.renyi import divergences
from protocols.study import plan
from protocols.study.plan_validation import plan_problems, simulation_only
from protocols.study.study import Study
from teacher_node.kernel.budget import Budget, Charge, admit, most_spent
from teacher_node.kernel.cohort import Cohort
from teacher_node.kernel.ledger import Approval, Ledger


class Policy(Frozen):
    """`epsilon` and `delta` are each patient's lifetime budget, across studies."""

    epsilon: float = Field(gt=0)
    delta: float = Field(ge=0, lt=1)
    least_colluding_sites: int = Field(default=1, ge=0)
    one_row_a_patient: bool = False
    simulated: bool = False

    @property
    def lifetime(self) -> Budget:
        return Budget(self.epsilon, self.delta)


def objections(study: Study, policy: Policy, own_key: str) -> list[str]:
    """Every reason to refuse the study."""
    privacy, found = study.privacy, []
    if all(hospital.key != own_key for hospital in study.hospitals):
        found.append("The roster does not hold this hospital's key.")
    found += plan_problems(study)
    if privacy.colluding_sites < policy.least_colluding_sites:
        found.append(
            f"The study allows for {privacy.colluding_sites} colluding hospitals, and this hospital "
            f"requires at least {policy.least_colluding_sites}."
        )
    if policy.simulated:
        return found
    if not (study.data.patient or policy.one_row_a_patient):
        found.append(
            "The study names no patient column, and this hospital has not stated that it has one "
            "row a patient."
        )
    return found + simulation_only(study)


def approve(
    study: Study, cohort: Cohort, *, data: bytes, own_key: str, policy: Policy, ledger: Ledger
) -> None:
    """Pin the study and the hash of the data, and charge the study's whole stated cost."""
    raise_problems(objections(study, policy, own_key))
    # A simulated hospital takes part in one study, so it has nothing to compose.
    approval = Approval(
        id=study.id,
        fingerprint=study.fingerprint,
        data=data,
        label=study.label,
        cost=Budget(study.privacy.epsilon, study.delta),
        patients=None if policy.simulated else cohort.lifetime_ids(),
    )
    divergence_at = None if policy.simulated else partial(divergence, study)
    ledger.approve(approval, policy.lifetime, divergence_at)


def spending(study: Study, cohort: Cohort, policy: Policy, ledger: Ledger) -> tuple[Budget, Budget]:
    """The most that any of the patients has spent, and would have spent once `study` is approved.

    Raises `InputError` if that is past the lifetime budget. Nothing is charged.
    """
    charges, patients = ledger.charges(), cohort.lifetime_ids()
    asked = Charge(cost=Budget(study.privacy.epsilon, study.delta), patients=patients)
    charge = admit(charges, asked, partial(divergence, study), policy.lifetime)
    return (
        most_spent(charges, patients, policy.delta),
        most_spent([*charges, charge], patients, policy.delta),
    )


def divergence(study: Study, order: float) -> float:
    """The study's Rényi divergence for one patient, who is either held out or not."""
    lists = [plan.held_out_releases(study.plan), *plan.bounds(study.plan)]
    held_out, *taught = found = [float(divergences(each, np.array([order]))[0]) for each in lists]
    if not all(each >= 0 for each in found):
        raise AccountingError(f"the accountant computed the divergences {found}")
    return max(held_out, min(taught))
