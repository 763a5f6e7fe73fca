"""Every audit of one trained arm, as rows of the results table."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from protocols.arrays import Floats
from protocols.records.records import Records
from simulations.audits import influence
from simulations.audits.fairness import fairness_gaps, flagged_share
from simulations.audits.membership import membership_inference
from simulations.audits.shift import detect_shift, malignancy
from simulations.audits.utility import calibration_curve, utility, utility_by_finding
from simulations.comparison.arms import CENTRAL, FEDPATE, POOLED
from simulations.comparison.baselines import Fitted, pooled
from simulations.comparison.fitting import fit_arm
from simulations.comparison.results import Measure
from simulations.comparison.scenarios import Grouping, truth_of
from simulations.comparison.trial import EncodedRecords, Trial

MAX_RERUNS = 3
MAX_INFLUENCE_FEATURES = 3000


@dataclass(frozen=True)
class Audits:
    """One arm, trained on `trial` and judged on the `tested` patients."""

    arm: str
    fitted: Fitted
    trial: Trial
    tested: EncodedRecords
    groupings: tuple[Grouping, ...]

    @cached_property
    def risk(self) -> Floats:
        return self.fitted.risk(self.tested)

    @cached_property
    def auroc(self) -> float:
        return utility(self.tested.outcome, self.risk)["auroc"]

    def utility(self) -> Iterator[Measure]:
        tested, heads = self.tested, self.trial.study.outcome.heads
        yield Measure("privacy", "epsilon_spent", self.fitted.epsilon)
        for metric, value in utility(tested.outcome, self.risk).items():
            yield Measure("utility", metric, value)
        for name, own in self.fitted.hospitals.items():
            auroc = utility(tested.outcome, own.risk(tested))["auroc"]
            yield Measure("utility", "auroc", auroc, f"hospital={name}")
        if len(heads) > 1:
            scores = utility_by_finding(tested.outcome, self.risk)
            yield from _cells("utility", scores.set_axis([f"finding={head}" for head in heads]))
        else:
            curve = calibration_curve(tested.outcome, self.risk)[["predicted", "observed"]]
            yield from _cells("calibration", curve.rename(index=lambda at: f"band={at + 1}"))

    def cohort(self, audit: str, group: str) -> Iterator[Measure]:
        """The AUROC on a smaller or rarer cohort: one point of that audit's curve."""
        train = self.trial.train
        yield Measure(audit, "auroc", self.auroc, group)
        yield Measure(audit, "prevalence", train.truth.mean(axis=0).min(), group)
        yield Measure(audit, "patients", train.patients.max() + 1, group)

    def shift(self, audit: str, group: str) -> Iterator[Measure]:
        train, test, tested = self.trial.train, self.trial.test, self.tested
        familiar = utility(test.outcome, self.fitted.risk(test))["auroc"]
        found = {"auroc": self.auroc, "familiar_auroc": familiar, "gap": familiar - self.auroc}
        if self.arm == POOLED:
            shift = detect_shift(
                train.features,
                tested.features,
                patients_before=train.patients,
                patients_after=tested.patients,
                seed=self.trial.study.running.seed or 0,
            )
            found["domain_accuracy"], found["domain_p_value"] = shift.accuracy, shift.p_value
            found["malignancy"] = malignancy(tested.outcome, self.risk, shift)
        return (Measure(audit, metric, value, group) for metric, value in found.items())

    def fairness(self) -> Iterator[Measure]:
        """The gaps between groups. With several findings or classes, the mean over them."""
        fractions = [flagged_share(rate) for rate in self.trial.train.truth.mean(axis=0)]
        for grouping in self.groupings:
            groups, reference = grouping.of(self.tested.records), grouping.reference
            if not (groups == reference).any():
                continue
            yield Measure("fairness", "reference", 1, grouping.named(reference))
            gaps = pd.concat(
                fairness_gaps(
                    truth,
                    risk,
                    groups,
                    threshold=float(np.quantile(risk, 1 - share)),
                    reference=reference,
                    patients=self.tested.patients,
                )
                for truth, risk, share in zip(
                    self.tested.truth.T, self.risk.T, fractions, strict=True
                )
            )
            judged = gaps.groupby("group")["judged"].any()
            sizes = pd.DataFrame({"records": groups.value_counts(), "too_small": ~judged})
            yield from _cells("fairness", sizes.rename(index=grouping.named))
            means = (
                gaps.groupby(["group", "gap"])[["score", "value", "low", "high"]].mean().dropna()
            )
            for (group, gap), values in zip(means.index, means.to_numpy(), strict=True):
                for ending, value in zip(
                    ("", "_gap", "_gap_low", "_gap_high"), values, strict=True
                ):
                    yield Measure("fairness", gap + ending, value, grouping.named(group))

    def membership(self) -> Iterator[Measure]:
        train, tested = self.trial.train, self.tested
        found = membership_inference(
            np.concatenate([train.outcome, tested.outcome]),
            np.concatenate([self.fitted.risk(train), self.risk]),
            np.arange(len(train.truth) + len(tested.truth)) < len(train.truth),
            patients=np.r_[train.patients, len(train.truth) + tested.patients],
        )
        return (Measure("membership", metric, value) for metric, value in found.items())

    def influence(self, *, ranked: bool) -> Iterator[Measure]:
        """Influence measures, for logistic models of a binary outcome only.

        `ranked` adds those of the 100 test patients on whom influence varies most.
        """
        model, train, tested = self.fitted.model, self.trial.train, self.tested
        if not (model and model.is_linear and train.study.outcome.binary):
            return
        if model.architecture.features > MAX_INFLUENCE_FEATURES:
            return
        row = model.rows[1] - model.rows[0]
        found = influence.logistic_influence(
            row[1:],
            row[0],
            train=train.features,
            train_outcome=train.outcome,
            test=tested.features,
            test_outcome=tested.outcome,
            # DP-SGD has no ridge, but stops early. The pooled model's keeps the two comparable.
            penalty=pooled(self.trial).penalty or 0,
            clip=self.fitted.clip,
            patients=train.patients,
        )
        yield from (Measure("influence", name, value) for name, value in found.summary().items())
        if ranked and self.arm in (POOLED, CENTRAL):
            values = found.individual(found.most_variable())
            ends = pd.DataFrame({"smallest": values.min(axis=1), "largest": values.max(axis=1)})
            yield from _cells("influence", ends.rename(index=lambda at: f"rank={at + 1}"))
        for grouping in self._with_label():
            yield from self._of_groups(
                grouping, found.of_groups(self._groups(grouping, train.records))
            )

    def reruns(self) -> Iterator[Measure]:
        """The influence of each label and large group, from rerunning fedpate without it."""
        for grouping in self._with_label():
            columns, groups = {}, self._groups(grouping, self.trial.train.records).to_numpy()
            for name in list(grouping.names.values())[:MAX_RERUNS]:
                data = self.trial.data.only(groups != name)
                if data.names:
                    trial = replace(self.trial, data=data)
                    without = fit_arm(FEDPATE, trial.settings.privacy.epsilon, trial).risk(
                        self.tested
                    )
                    columns[name] = influence.rerun_influence(
                        self.tested.outcome, self.risk, without
                    )
            if columns:
                yield from self._of_groups(grouping, pd.DataFrame(columns))

    def _with_label(self) -> list[Grouping]:
        study = self.trial.study
        label = Grouping(column=study.label, names={name: name for name in study.outcome.classes})
        return [label, *self.groupings] if study.outcome.binary else list(self.groupings)

    def _groups(self, grouping: Grouping, records: Records) -> "pd.Series[str]":
        study = self.trial.study
        if grouping.column != study.label:
            return grouping.of(records)
        return pd.Series(
            np.array(study.outcome.classes)[truth_of(records, study)[:, 0].astype(int)]
        )

    def _of_groups(self, grouping: Grouping, values: pd.DataFrame) -> Iterator[Measure]:
        summary, groups = (
            influence.group_summary(values),
            self._groups(grouping, self.tested.records),
        )
        means = values.groupby(groups.to_numpy()).mean().reindex(summary.index)
        summary["mean_on_own"] = np.diag(means)
        summary["reference_on_own"] = means.get(grouping.reference, np.nan)
        return _cells("group_influence", summary.rename(index=grouping.named))


def _cells(audit: str, table: pd.DataFrame) -> Iterator[Measure]:
    """A `Measure` for each cell of a table of groups by metrics."""
    for group, values in zip(table.index, table.to_numpy(float), strict=True):
        for metric, value in zip(table.columns, values, strict=True):
            yield Measure(audit, metric, value, group)
