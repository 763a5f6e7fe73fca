"""Running a job: each arm is trained, and then given the audits of its scenario."""

import math
from collections.abc import Iterator
from itertools import chain

from learners.plugins import register_model
from protocols.errors import InputError
from protocols.privacy.noise import Entropy
from protocols.study.settings import MethodSettings
from simulations.audits.planting import audit_run
from simulations.comparison.arms import ARMS
from simulations.comparison.classless import measure_arm
from simulations.comparison.fitting import fit_arm
from simulations.comparison.jobs import CANARY, CONTROL_NOISE, RERUN, Job, JobResult
from simulations.comparison.measuring import Audits
from simulations.comparison.results import Measure
from simulations.comparison.scenarios import MAIN
from simulations.comparison.trial import Trial
from student.tasks import task_of


def run_job(job: Job) -> JobResult:
    """Train and audit each arm. One that does not suit the data leaves a note instead."""
    for name, factory in job.plugins.items():  # A worker is another process.
        register_model(name, factory)
    scenario, done = job.scenario, JobResult(name=job.name)
    trial = Trial(job.settings, scenario.data, Entropy.for_simulation(job.seed), job.encoding)
    for arm in job.arms:
        try:
            epsilon, measures = _measure(job, arm, trial)
        except InputError as error:
            where = "" if scenario.audit == MAIN else f" from part of the {scenario.audit} audit"
            done.notes.append(f"{ARMS[arm].title} was left out{where}. {error}")
            continue
        done.rows += [
            (arm, epsilon, job.seed, audit, metric, group, scenario.period, float(value))
            for audit, metric, value, group in measures
            if not math.isnan(value)
        ]
    return done


def _measure(job: Job, arm: str, trial: Trial) -> tuple[float, list[Measure]]:
    """Train the arm, and return the ε at which it is listed, and its measures."""
    scenario = job.scenario
    if not task_of(trial.study.outcome).has_classes:
        return measure_arm(arm, job.epsilon, trial, scenario, job.groupings)
    if scenario.audit == CANARY:
        return job.epsilon, list(_canaries(trial, scenario.group))
    fitted = fit_arm(arm, job.epsilon, trial)
    tested = trial.part(scenario.shifted) if scenario.shifted else trial.test
    audits = Audits(arm, fitted, trial, tested, job.groupings)
    epsilon = job.epsilon if ARMS[arm].budgeted else fitted.epsilon
    return epsilon, list(chain.from_iterable(_audits(job, audits)))


def _audits(job: Job, audits: Audits) -> Iterator[Iterator[Measure]]:
    audit, group = job.scenario.audit, job.scenario.group
    if audit == RERUN:
        yield audits.reruns()
    elif audit in ("rarity", "size"):
        yield audits.cohort(audit, group)
    elif audit == "hospital":
        yield audits.shift(audit, group)
    elif audit == "time":
        yield from (
            audits.shift(audit, group),
            audits.fairness(),
            audits.influence(ranked=False),
        )
    else:
        yield audits.utility()
        if job.epsilon == job.settings.privacy.epsilon:
            yield from (
                audits.fairness(),
                audits.membership(),
                audits.influence(ranked=job.ranked),
            )
            if audits.arm in job.swept:
                yield from (audits.cohort(sweep, "share=1") for sweep in ("rarity", "size"))


def _canaries(trial: Trial, control: str) -> Iterator[Measure]:
    """Run the canary audit, or with `control` its check on deliberately weak noise.

    It uses the default teachers, since the noise and the secure sum are the same for any model.
    """
    method = MethodSettings(mechanism=trial.settings.method.mechanism)
    simulation = trial.simulation(trial.settings.model_copy(update={"method": method}))
    audit = audit_run(simulation, noise=CONTROL_NOISE if control else 1)
    found = {
        "epsilon_lower_bound": audit.bound.epsilon,
        "confidence": audit.bound.confidence,
        "canaries": audit.bound.canaries,
        "guesses": audit.bound.guesses,
        "correct": audit.bound.correct,
        "noise": audit.noise,
        "noise_error": audit.noise_error,
        "reach": audit.reach,
    }
    return (Measure(CANARY, metric, value, control) for metric, value in found.items())
