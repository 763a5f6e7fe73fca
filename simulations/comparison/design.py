"""What a comparison will run: its options checked against the data, and the jobs they make."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import get_args

from learners.plugins import Factory, plugin_factory
from learners.specs import model_spec
from protocols.errors import InputError, raise_problems
from protocols.observer import Observer
from protocols.records.encode.study import Encoding
from protocols.study.settings import MethodSettings, Settings
from simulations.comparison import scenarios
from simulations.comparison.arms import ARMS, FEDPATE, POOLED
from simulations.comparison.options import Audit, Options
from simulations.comparison.results import Setup
from simulations.comparison.scenarios import CANARY, MAIN, Grouping, Scenario, Variations
from simulations.comparison.trial import patients_of, reusable_encoding, truth_of
from simulations.preparing import Simulation
from student.tasks import Task, registered_outcomes, task_of

OTHER_EPSILONS = (1.0, 8.0)
CLASS_AUDITS = ("rarity", CANARY)  # those that need an outcome with classes
CONTROL_NOISE = 0.01


@dataclass(frozen=True, kw_only=True)
class Job:
    """Some arms on one scenario, at the budget `epsilon`: what a worker runs, and a resume skips.

    Attributes:
        settings: They hold the seed, and the ε at which the audits run.
        models: The user's own, which a worker must register, as it must their `outcomes`.
        swept: The arms for which this split is also a point on the curves of rarity and size.
        influence: Whether to estimate it.
    """

    settings: Settings
    scenario: Scenario
    arms: tuple[str, ...]
    epsilon: float
    groupings: list[Grouping]
    models: dict[str, Factory]
    outcomes: list[type[Task]]
    encoding: Encoding | None = None
    swept: tuple[str, ...] = ()
    influence: bool = False

    @property
    def seed(self) -> int:
        return self.settings.running.seed or 0

    @property
    def name(self) -> str:
        scenario, audited = self.scenario, self.settings.privacy.epsilon
        facts = scenario.group, scenario.period, self.arms, self.epsilon, audited, self.swept
        digest = hashlib.sha256(repr((*facts, self.influence)).encode()).hexdigest()
        return f"{scenario.audit}-{self.seed}-{digest[:16]}"


class Design:
    """The plan of a comparison. Its groups, periods and left-out hospitals come from split one.

    `prepare` splits the records under some settings. A setting that asks for another arm, such as
    --recipe textbook, adds that arm instead of changing fedpate's own.
    """

    def __init__(
        self,
        options: Options,
        settings: Settings,
        observer: Observer,
        prepare: Callable[[Settings, Observer], Simulation],
    ) -> None:
        raise_problems(
            [
                f"There is no arm {name!r}. Choose from {', '.join(ARMS)}."
                for name in (*options.arms, *options.audit_arms)
                if name not in ARMS
            ]
        )
        method = dict(settings.method)
        asked = [
            arm for arm in ARMS.values() if arm.options and arm.options.items() <= method.items()
        ]
        for option in (option for arm in asked for option in arm.options):
            del method[option]
        epsilons = options.epsilon or (settings.privacy.epsilon, *OTHER_EPSILONS)
        self._prepare, self.options = prepare, options
        self._given = settings.model_copy(update={"method": MethodSettings(**method)}).with_options(
            epsilon=epsilons[0],
            ignore=(*settings.data.ignore, *filter(None, [options.time])),
            seed=settings.running.seed or 0,
            engine="local",
        )
        if settings.method.validate:
            raise InputError(
                "A comparison trains its arms. For --validate, use `fedpate simulate`."
            )
        self.first = prepare(self._given, observer)
        study, self._task = self.first.study, task_of(self.first.study.outcome)
        resolved = self._given.model_copy(update={"data": study.data})
        self.settings = resolved.with_options(delta=study.delta)
        self.arms = self._chosen_arms([arm.name for arm in asked])
        unsuited = () if self._task.kind.has_classes else CLASS_AUDITS
        self.audits = [name for name in get_args(Audit) if name not in (*options.skip, *unsuited)]

        main = Variations(self.first, "scenarios").main().data
        assert main.test is not None
        self._groupings = [Grouping.of_column(name, main, study) for name in study.method.groups]
        self._periods = scenarios.all_periods(main.records, options.time)
        dealt = not study.data.site and all(name.startswith("hospital ") for name in main.names)
        sizes = sorted(main.names, key=lambda name: -len(main.rows[name]))
        self.left_out = [] if dealt or len(sizes) < 3 else sizes[: scenarios.MAX_LEFT_OUT]
        self.setup = Setup(
            study=study,
            task=self._task,
            options=options,
            epsilons=tuple(dict.fromkeys(epsilons)),
            periods=tuple(map(scenarios.period_name, self._periods)),
            records=len(main.records),
            patients=int(patients_of(main.records, study).max()) + 1,
            tested=len(main.test),
            prevalence=float(truth_of(main.records, study).mean()),
        )

    def jobs(self, split: int) -> Iterator[Job]:
        """Yield the jobs of one split, numbered from 0. Only now is a later one loaded."""
        seed, simulation = (self._given.running.seed or 0) + split, self.first
        if split:
            simulation = self._prepare(self._given.with_options(seed=seed), Observer())
        study, main = simulation.study, Variations(simulation, "scenarios").main()
        models = {study.method.teacher_model, study.student_model}
        audited = tuple(a for a in self.arms if ARMS[a].audited or a in self.options.audit_arms)
        retrained = split < self.options.audit_seeds
        job = Job(
            settings=self.settings.with_options(seed=seed),
            scenario=main,
            arms=audited,
            epsilon=self.setup.epsilon,
            groupings=self._groupings,
            encoding=reusable_encoding(study),
            models={name: plugin_factory(name) for name in models if not model_spec(name).built_in},
            outcomes=registered_outcomes(),
            influence=retrained and "influence" in self.audits,
        )
        for epsilon in self.setup.epsilons:
            arms = tuple(arm for arm in self.arms if epsilon == job.epsilon or ARMS[arm].budgeted)
            swept = audited if retrained else ()
            yield replace(job, arms=arms, epsilon=epsilon, swept=swept)
        for audit in self.audits if retrained else ():
            for scenario in self._scenarios(audit, Variations(simulation, audit), main, split):
                yield replace(
                    job,
                    scenario=scenario,
                    arms=(FEDPATE,) if audit == CANARY else audited,
                    encoding=job.encoding if scenario.data.pool is main.data.pool else None,
                )

    def expected_jobs(self) -> int:
        """Return how many jobs there are, if each split is like the first."""
        seeds = self.options.seeds
        splits, audited = {MAIN: seeds, CANARY: 1}, min(seeds, self.options.audit_seeds)
        return sum(splits.get(job.scenario.audit, audited) for job in self.jobs(0))

    def _chosen_arms(self, asked: list[str]) -> tuple[str, ...]:
        """One that was named is kept even if it does not suit the outcome, so that it leaves a note."""
        options, kind = self.options, self._task.kind
        defaults = [arm.name for arm in ARMS.values() if arm.default and arm.suits(kind)]
        chosen = {POOLED, *asked, *options.audit_arms, *(options.arms or defaults)}
        if options.grid_search:
            chosen |= {arm.name for arm in ARMS.values() if arm.tunes in chosen}
        return tuple(name for name in ARMS if name in chosen)

    def _scenarios(
        self, audit: str, vary: Variations, main: Scenario, split: int
    ) -> Iterator[Scenario]:
        data = main.data
        if audit == "rarity":
            yield from vary.rarer(data)
        elif audit == "size":
            yield from vary.smaller(data)
        elif audit == "time" and self.options.time:
            yield from vary.later(data, self.options.time, self._periods)
        elif audit == "hospital":
            yield from vary.left_out(data, self.left_out)
        elif audit == CANARY and FEDPATE in self.arms and not split:
            yield from (Scenario(CANARY, data, each) for each in ("", f"noise={CONTROL_NOISE:g}"))
