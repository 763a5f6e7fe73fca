"""What a study would do and buy, from sizes and a budget alone."""

from collections.abc import Sequence

from aggregator.budget import Facts
from aggregator.methods.graded import forecast
from aggregator.planning.drafting import make_plan, with_delta
from aggregator.results.privacy_record import rounded_up
from protocols.errors import InputError, raise_problems
from protocols.frozen import Frozen
from protocols.records.encode.study import Encoding
from protocols.records.encode.table import Number
from protocols.study import plan
from protocols.study.methods.graded import GradedVotes
from protocols.study.settings import Settings
from student.tasks import task_of

COLUMN = Number(name="", knots=(0, 1), levels=(-1, 1), bend=True)


class PlanForecast(Frozen):
    """`kept` is the student's `measure` above `chance`, as a share of a non-private model's.

    `non_private_auroc` is that model's value of the measure, whichever it is.
    """

    hospitals: int
    patients: int
    epsilon: float
    delta: float
    epsilon_at_two_hospitals: float
    teachers: int
    rounds: int
    queries_per_round: int
    noise_scale: float
    kept: float
    kept_low: float
    kept_high: float
    non_private_auroc: float
    measure: str
    chance: float
    target: float
    patients_for_target: int | None
    epsilon_for_target: float | None

    def in_words(self) -> str:
        gain = self.non_private_auroc - self.chance
        low, usual, high = (
            self.chance + gain * kept for kept in (self.kept_low, self.kept, self.kept_high)
        )
        needs = []
        if self.patients_for_target:
            needs.append(f"about {self.patients_for_target:,} patients at this ε")
        if self.epsilon_for_target:
            needs.append(f"an ε of about {self.epsilon_for_target:.2g} with these patients")
        return (
            f"Settings: {self.teachers:,} teachers at {self.hospitals} hospitals answer "
            f"{self.rounds} rounds of up to {self.queries_per_round} queries, under Laplace noise "
            f"of {self.noise_scale:.3g} times a full vote. That costs ε = {rounded_up(self.epsilon)} "
            f"at δ = {self.delta:.3g}, and {rounded_up(self.epsilon_at_two_hospitals)} for a "
            "patient seen at two hospitals.\n\n"
            f"Expected quality: the student keeps {self.kept:.0%} (range {self.kept_low:.0%} to "
            f"{self.kept_high:.0%}) of a non-private model's gain over chance. If that model's "
            f"{self.measure} is {self.non_private_auroc:.2f}, the student's is {usual:.3f} "
            f"({low:.3f} to {high:.3f}).\n\n"
            f"Keeping {self.target:.0%} needs {', or '.join(needs) or 'more than any study has'}."
        )


def parse_sizes(given: Sequence[str]) -> list[int]:
    parts = [part.strip() for each in given for part in each.split(",")]
    if not all(part.isdecimal() and not part.startswith("0") for part in parts):
        raise InputError("--sizes takes each hospital's patients, such as 4000,2500,900.")
    return [int(part) for part in parts]


def plan_forecast(
    settings: Settings,
    sizes: Sequence[int],
    *,
    columns: int,
    prevalence: float,
    auroc: float | None,
    target: float,
) -> PlanForecast:
    """Return the forecast for the default method, with one row a patient.

    `auroc` is a non-private model's value of the outcome's headline measure, whichever that is.
    """
    classes = ("0", "1") if settings.data.takes_classes else None
    named = settings.with_options(label="label", classes=classes)
    if settings.data.censored:  # Then there are competing events, whatever the values are called.
        named = named.with_options(classes=("0", "1", "2"), positive="1", censored="0")
    task = task_of(named.declared_outcome())
    limits = {"prevalence": (prevalence, 0), "target": (target, 0), "auroc": (auroc, task.chance)}
    raise_problems(
        [
            f"--{name} must be above {least} and below 1, not {value}."
            for name, (value, least) in limits.items()
            if value is not None and not least < value < 1
        ]
    )
    settings = with_delta(settings, sum(sizes))
    encoding = Encoding(
        columns=[COLUMN.model_copy(update={"name": str(n)}) for n in range(columns)]
    )
    facts, steps = make_plan(
        Facts(settings=settings, task=task, encoding=encoding, sizes=sizes, pool_rows=0)
    )
    delta, taught = facts.delta, 1 - settings.method.validation
    rounds = [step for step in steps if isinstance(step, GradedVotes)]
    expected = forecast(facts, steps, prevalence=prevalence)
    low, high = expected.kept_range(auroc)
    auroc = auroc or task.signal.typical
    needed = expected.patients_for(target, auroc)
    return PlanForecast(
        hospitals=len(sizes),
        patients=sum(sizes),
        epsilon=plan.cost(steps, delta),
        delta=delta,
        epsilon_at_two_hospitals=plan.cost(steps, delta, 2),
        teachers=sum(sizes),
        rounds=len(rounds),
        queries_per_round=rounds[-1].queries,
        noise_scale=rounds[-1].relative_scale,
        kept=expected.kept(auroc),
        kept_low=low,
        kept_high=high,
        non_private_auroc=auroc,
        measure=task.measures[0].name,
        chance=task.chance,
        target=target,
        patients_for_target=needed and round(needed / taught),
        epsilon_for_target=expected.epsilon_for(target, auroc),
    )
