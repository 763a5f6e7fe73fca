"""Running a job: each arm is trained, and then given the audits of its scenario."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from learners.plugins import register_model
from protocols.arrays import Floats
from protocols.errors import InputError
from protocols.privacy.noise import Entropy
from protocols.study.settings import MethodSettings
from simulations.audits.fairness import fairness_gaps, flagged_share
from simulations.audits.influence import Influence
from simulations.audits.membership import loss_attack
from simulations.audits.planting import audit_run
from simulations.audits.predictions import predictions
from simulations.audits.shift import detect_shift, malignancy
from simulations.audits.utility import calibration_curve, utility_by_finding
from simulations.comparison.arms import ARMS, POOLED, Arm
from simulations.comparison.design import CONTROL_NOISE, Job
from simulations.comparison.fitted import Fitted
from simulations.comparison.results import JobResult
from simulations.comparison.scenarios import CANARY, MAIN, Grouping
from simulations.comparison.trial import EncodedRecords, Trial
from student.tasks import register_outcome

MAX_INFLUENCE_FEATURES = 3000
MAX_INFLUENCED = 400  # test records, over which a group's share is taken


class Value(NamedTuple):
    """One figure of one trained arm. A `group` reads `column=value`."""

    audit: str
    metric: str
    value: float
    group: str = ""


def run_job(job: Job) -> JobResult:
    """Train and audit each arm. One that does not suit the data leaves a note instead."""
    for outcome in job.outcomes:
        register_outcome(outcome)
    for name, factory in job.models.items():
        register_model(name, factory)
    scenario, done = job.scenario, JobResult(name=job.name)
    trial = Trial(job.settings, scenario.data, Entropy.for_simulation(job.seed), job.encoding)
    tested = trial.part(scenario.shifted) if scenario.shifted else trial.test
    for arm in (ARMS[name] for name in job.arms):
        try:
            if not arm.suits(trial.task.kind):
                raise InputError("It is offered only for an outcome with classes.")
            audits = Audits(job, arm, trial, tested)
            values = list(audits.values())
        except InputError as error:
            where = "" if scenario.audit == MAIN else f" from part of the {scenario.audit} audit"
            done.notes.append(f"{arm.title} was left out{where}. {error}")
            continue
        epsilon = job.epsilon if arm.budgeted else audits.fitted.epsilon
        done.rows += [
            (arm.name, epsilon, job.seed, audit, metric, group, scenario.period, float(value))
            for audit, metric, value, group in values
            if not math.isnan(value)
        ]
    return done


@dataclass(frozen=True)
class Audits:
    """One arm, trained on `trial` and judged on the `tested` patients."""

    job: Job
    arm: Arm
    trial: Trial
    tested: EncodedRecords

    def values(self) -> Iterator[Value]:
        """Yield the figures that the job's scenario is for."""
        job, audit, group = self.job, self.job.scenario.audit, self.job.scenario.group
        if audit == CANARY:
            yield from self._canaries(group)
        elif job.scenario.shifted:
            yield from self._shift(audit, group)
        elif audit != MAIN:
            yield from self._cohort(audit, group)
        else:
            yield from self._utility()
        if audit in (MAIN, "time") and job.epsilon == job.settings.privacy.epsilon:
            yield from self._fairness()
            yield from self._influence() if job.influence else ()
        if audit == MAIN and job.epsilon == job.settings.privacy.epsilon:
            yield from _values("membership", self._membership())
            if self.arm.name in job.swept:
                for sweep in ("rarity", "size") if self._has_classes else ("size",):
                    yield from self._cohort(sweep, "share=1")

    @cached_property
    def fitted(self) -> Fitted:
        return self.arm.fit(self.trial, self.job.epsilon)

    @cached_property
    def _outputs(self) -> pd.DataFrame:
        return self.fitted.outputs(self.tested)

    @cached_property
    def _scores(self) -> dict[str, float]:
        return self.tested.score(self._outputs)

    @property
    def _measures(self) -> dict[str, float]:
        return {each.key: self._scores.get(each.key, math.nan) for each in self.trial.task.measures}

    @cached_property
    def _risk(self) -> Floats:
        return self.tested.risks(self._outputs)

    @property
    def _has_classes(self) -> bool:
        return self.trial.task.kind.has_classes

    @property
    def _metric(self) -> str:
        return self.trial.task.measures[0].key

    def _utility(self) -> Iterator[Value]:
        tested, heads = self.tested, self.trial.study.outcome.heads
        yield Value("privacy", "epsilon_spent", self.fitted.epsilon)
        yield from _values("utility", self._scores)
        for name, own in self.fitted.hospitals.items():
            yield Value(
                "utility", self._metric, tested.headline(own.outputs(tested)), f"hospital={name}"
            )
        if self._has_classes and len(heads) > 1:
            scores = utility_by_finding(tested.outcome, self._risk)
            yield from _cells("utility", scores.set_axis([f"finding={head}" for head in heads]))
        elif self._has_classes:
            curve = calibration_curve(tested.outcome, self._risk)[["predicted", "observed"]]
            yield from _cells("calibration", curve.rename(index=lambda at: f"band={at + 1}"))

    def _cohort(self, audit: str, group: str) -> Iterator[Value]:
        """Yield the score on a smaller or rarer cohort: one point of that audit's curve."""
        train = self.trial.train
        yield from _values(audit, self._measures, group)
        yield Value(audit, "patients", train.patients.max() + 1, group)
        if self._has_classes:
            yield Value(audit, "prevalence", train.truth.mean(axis=0).min(), group)

    def _shift(self, audit: str, group: str) -> Iterator[Value]:
        train, test, tested = self.trial.train, self.trial.test, self.tested
        familiar = test.headline(self.fitted.outputs(test))
        found = self._measures | {f"familiar_{self._metric}": familiar}
        found["gap"] = familiar - found[self._metric]
        if self.arm.name == POOLED:
            shift = detect_shift(
                train.features,
                tested.features,
                patients_before=train.patients,
                patients_after=tested.patients,
                seed=self.job.seed,
            )
            found["domain_accuracy"], found["domain_p_value"] = shift.accuracy, shift.p_value
            if self._has_classes:
                found["malignancy"] = malignancy(tested.outcome, self._risk, shift)
        return _values(audit, found, group)

    def _fairness(self) -> Iterator[Value]:
        """Yield each group's size and scores, unless it is too small to judge."""
        for grouping in self.job.groupings:
            groups = grouping.of(self.tested.records)
            if not self._has_classes:
                members = {name: (groups == name).to_numpy() for name in groups.unique()}
                found = [self.tested.score(self._outputs, rows) for rows in members.values()]
                scores = pd.DataFrame(found, index=list(members))
            elif (groups == grouping.reference).any():
                yield Value("fairness", "reference", 1, grouping.named(grouping.reference))
                scores = self._gaps(groups, grouping.reference)
            else:
                continue
            too_small = scores.reindex(columns=[self._metric])[self._metric].isna()
            scores = scores.assign(records=groups.value_counts(), too_small=too_small)
            yield from _cells("fairness", scores.rename(index=grouping.named))

    def _gaps(self, groups: "pd.Series[str]", reference: str) -> pd.DataFrame:
        """Return a row of scores and gaps for each group, as means over any findings or classes."""
        tested, rates = self.tested, self.trial.train.truth.mean(axis=0)
        gaps = pd.concat(
            fairness_gaps(
                truth,
                risk,
                groups,
                threshold=float(np.quantile(risk, 1 - flagged_share(rate))),
                reference=reference,
                patients=tested.patients,
            )
            for truth, risk, rate in zip(tested.truth.T, self._risk.T, rates, strict=True)
        )
        endings = {"score": "", "value": "_gap", "low": "_gap_low", "high": "_gap_high"}
        means = gaps.groupby(["gap", "group"])[list(endings)].mean().rename(columns=endings)
        return pd.concat(
            [own.droplevel(0).add_prefix(str(gap)) for gap, own in means.groupby("gap")], axis=1
        )

    def _membership(self) -> dict[str, float]:
        train, tested = self.trial.train, self.tested
        losses = np.concatenate([self._losses(part) for part in (train, tested)])
        patients = np.r_[train.patients, len(train.patients) + tested.patients]
        return loss_attack(losses, np.arange(len(losses)) < len(train.patients), patients=patients)

    def _losses(self, part: EncodedRecords) -> Floats:
        """Return each record's log loss or, without classes, its squared residual."""
        if self._has_classes:
            return predictions(part.outcome, self.fitted.risk(part)).log_loss()
        scores, baseline = self.fitted.scores(part), self.trial.train.baseline
        return np.asarray(
            np.square(part.task.kind.residuals(scores, part.targets, baseline)).sum(1)
        )

    def _influence(self) -> Iterator[Value]:
        """Yield the influence of patients and groups, for logistic models of a yes-or-no outcome."""
        fit, study = self.fitted.gradient_fit, self.trial.study
        if not (fit and study.outcome.binary) or len(fit.features.groups) > MAX_INFLUENCE_FEATURES:
            return
        found = fit.influence(self.tested)
        yield from _values("influence", found.summary())
        common = self.trial.train.truth.mean() > 1 / 2
        classes = study.outcome.classes[:: -1 if common else 1]
        for grouping in (
            Grouping(study.label, {name: name for name in classes}),
            *self.job.groupings,
        ):
            yield from _cells("group_influence", self._of_groups(grouping, found))

    def _of_groups(self, grouping: Grouping, found: Influence) -> pd.DataFrame:
        """Return a row for each training group: its influence, and the largest group's on it."""
        groups, tested = (self._groups(grouping, part) for part in (self.trial.train, self.tested))
        sample = np.arange(0, len(tested), 1 + len(tested) // MAX_INFLUENCED)
        sizes = found.sizes_of_groups(groups, sample)
        on_each = sizes.groupby(tested).sum()
        net = found.of_groups(groups).groupby(tested).mean().reindex(sizes.columns)
        table = {
            "records": groups.value_counts(normalize=True),
            "share": sizes.sum() / sizes.to_numpy().sum(),
            "reference_share": on_each.get(grouping.reference, np.nan) / on_each.sum(axis=1),
            "mean_on_own": pd.Series(np.diag(net), net.index),
            "reference_on_own": net.get(grouping.reference, np.nan),
        }
        return pd.DataFrame(table).rename(index=grouping.named)

    def _groups(self, grouping: Grouping, part: EncodedRecords) -> "pd.Series[str]":
        if grouping.column != part.study.label:
            return grouping.of(part.records)
        return pd.Series(np.array(part.study.outcome.classes)[part.truth[:, 0].astype(int)])

    def _canaries(self, control: str) -> Iterator[Value]:
        """Run the canary audit, or with `control` its check on deliberately weak noise.

        It uses the default teachers, since the noise and the secure sum are the same for any model.
        """
        settings = self.trial.settings
        method = MethodSettings(mechanism=settings.method.mechanism)
        simulation = self.trial.simulation(settings.model_copy(update={"method": method}))
        audit = audit_run(simulation, noise=CONTROL_NOISE if control else 1)
        found = asdict(audit.bound)
        found |= {name: getattr(audit, name) for name in ("noise", "noise_error", "reach")}
        found["epsilon_lower_bound"] = found.pop("epsilon")
        return _values(CANARY, found, control)


def _values(audit: str, found: Mapping[str, float], group: str = "") -> Iterator[Value]:
    return (Value(audit, metric, value, group) for metric, value in found.items())


def _cells(audit: str, table: pd.DataFrame) -> Iterator[Value]:
    """Yield each cell of a table of groups by metrics."""
    for group, values in zip(table.index, table.to_numpy(float), strict=True):
        yield from _values(audit, dict(zip(table.columns, values, strict=True)), group)
