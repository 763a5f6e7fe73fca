"""Training any arm on a trial."""

from protocols.arrays import Floats
from protocols.observer import Observer
from protocols.study import plan
from protocols.study.settings import MethodSettings
from simulations.audits.utility import utility
from simulations.comparison import baselines
from simulations.comparison.arms import ALONE, CENTRAL, FEDPATE, METHODS, PERTURBED, POOLED, TUNED
from simulations.comparison.baselines import Fitted
from simulations.comparison.direct import direct_student
from simulations.comparison.trial import EncodedRecords, Trial, student_scores
from simulations.preparing import Simulation
from simulations.trusted.running import run_trusted


def fit_arm(arm: str, epsilon: float, trial: Trial) -> Fitted:
    if arm == POOLED:
        return baselines.pooled(trial)
    if arm == ALONE:
        return baselines.alone(trial)
    if arm in ("paper-low", "paper-high"):
        return baselines.preset(trial, "low" if arm == "paper-low" else "high")
    if arm.startswith(CENTRAL):
        return baselines.central(trial, epsilon, tuned=arm == TUNED)
    if arm.startswith(PERTURBED):
        return baselines.perturbed(trial, epsilon, tuned=arm != PERTURBED)
    return _federated(arm, epsilon, trial)


def auroc_without_privacy(simulation: Simulation) -> float:
    """The pooled model's AUROC on a simulation's own split."""
    trial = Trial.of(simulation)
    return utility(trial.test.outcome, baselines.pooled(trial).risk(trial.test))["auroc"]


def _federated(arm: str, epsilon: float, trial: Trial) -> Fitted:
    settings, own = trial.settings.with_options(epsilon=epsilon), trial.study.method
    if arm != FEDPATE:
        models = {
            "teacher_model": settings.method.teacher_model,
            "student_model": own.student_model,
        }
        settings = settings.model_copy(update={"method": MethodSettings(**models | METHODS[arm])})
    if "mechanism" in METHODS.get(arm, {}):
        run = run_trusted(trial.simulation(settings), Observer())
        student, spent = run.student, run.privacy.epsilon
    else:
        study = trial.draft(settings)
        student, spent = direct_student(trial, study), plan.cost(study.plan, study.delta)

    def risk(part: EncodedRecords) -> Floats:
        scores = student_scores(student, part)
        return student.probabilities(scores)[:, -scores.shape[1] :]

    return Fitted(risk, epsilon=spent)
