"""What a comparison will run: its options checked against the data, and the jobs they make."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self, get_args

import numpy as np
import pandas as pd

from learners.plugins import plugin_factory
from learners.specs import model_spec
from protocols.arrays import Floats
from protocols.errors import InputError, raise_problems
from protocols.records import cells
from protocols.records.read.headers import matching
from protocols.records.records import Records
from protocols.study.settings import Settings
from simulations.audits.predictions import BLANK
from simulations.comparison import scenarios
from simulations.comparison.arms import ARMS, CENTRAL, CLASSLESS_ARMS, FEDPATE, METHODS, POOLED
from simulations.comparison.jobs import CANARY, CONTROL_NOISE, RERUN, Job
from simulations.comparison.options import Audit, Options
from simulations.comparison.results import Setup
from simulations.comparison.scenarios import Grouping, Scenario, Variations
from simulations.comparison.trial import reusable_encoding
from simulations.preparing import Simulation
from student.tasks import task_of

OTHER_EPSILONS = (1.0, 8.0)
MAX_GROUPS = 60
CLASSLESS_AUDITS = ("size", "time", "hospital")


def resolve(options: Options, settings: Settings) -> tuple[Options, Settings]:
    """Fill in the arms and budgets, and return the settings that every job shares.

    A setting that defines another arm, such as --recipe textbook, adds that arm instead of changing
    fedpate's own.
    """
    raise_problems(
        [
            f"There is no arm {name!r}. Choose from {', '.join(ARMS)}."
            for name in (*options.arms, *options.audit_arms)
            if name not in ARMS
        ]
    )
    method = dict(settings.method)
    asked = [arm for arm, own in METHODS.items() if own.items() <= method.items()]
    for option in (option for arm in asked for option in METHODS[arm]):
        del method[option]
    chosen = {*(options.arms or (name for name, arm in ARMS.items() if arm.default)), *asked}
    chosen |= {POOLED, *options.audit_arms}
    if options.grid_search:
        chosen |= {f"{name}-tuned" for name in chosen}
    arms = tuple(name for name in ARMS if name in chosen)
    audited = {POOLED, FEDPATE, CENTRAL, *options.audit_arms}
    epsilons = tuple(dict.fromkeys(options.epsilon or (settings.privacy.epsilon, *OTHER_EPSILONS)))
    update = {
        "arms": arms,
        "audit_arms": tuple(a for a in arms if a in audited),
        "epsilon": epsilons,
    }
    settings = settings.model_copy(update={"method": type(settings.method)(**method)})
    ignored = (*settings.data.ignore, *filter(None, [options.time]))
    settings = settings.with_options(
        epsilon=epsilons[0], ignore=ignored, seed=settings.running.seed or 0, engine="local"
    )
    return options.model_copy(update=update), settings


@dataclass(frozen=True)
class Design:
    """The plan of a comparison. Its groups, periods and left-out hospitals come from split one."""

    options: Options
    settings: Settings
    groupings: tuple[Grouping, ...]
    periods: Floats
    left_out: list[str]
    setup: Setup

    @classmethod
    def of(cls, options: Options, settings: Settings, first: Simulation) -> Self:
        study, data = first.study, first.data
        settings = settings.model_copy(update={"data": study.data}).with_options(delta=study.delta)
        main = Variations(study, first.entropy.stream("scenarios")).main(data).data
        records = main.records
        assert main.test is not None
        groupings = tuple(_grouping(records, main.test, n, settings) for n in study.method.groups)
        periods = _periods(records, options.time) if options.time else np.zeros(0)
        dealt = not study.data.site and all(name.startswith("hospital ") for name in data.hospitals)
        sizes = sorted(main.names, key=lambda name: -len(main.rows[name]))
        left_out = [] if dealt or len(sizes) < 3 else sizes[: scenarios.MAX_LEFT_OUT]
        heads, binary = study.outcome.heads, study.outcome.binary
        if not (task := task_of(study.outcome)).has_classes:
            options = _without_classes(options)
        setup = Setup(
            label=study.label,
            outcome=f"{study.label} = {heads[0]}" if binary and heads[0] != "1" else study.label,
            findings=heads if len(heads) > 1 else (),
            records=len(records),
            patients=int(scenarios.patients_of(records, study).max()) + 1,
            tested=len(main.test),
            hospitals=len(main.names),
            prevalence=float(scenarios.truth_of(records, study).mean()),
            unit=study.unit,
            model=study.student_model,
            epsilons=options.epsilon,
            delta=study.delta,
            seeds=options.seeds,
            audit_seeds=min(options.seeds, options.audit_seeds),
            groups=tuple(grouping.column for grouping in groupings),
            time=options.time,
            periods=tuple(map(scenarios.period_name, periods)),
            measures=task.compared,
            chance=task.chance,
            sources=tuple(path.name for path in study.files.records),
        )
        return cls(options, settings, groupings, periods, left_out, setup)

    def jobs(self, simulation: Simulation) -> Iterator[Job]:
        """The jobs of one split."""
        options, seed = self.options, simulation.study.running.seed
        before, audited = (seed or 0) - (self.settings.running.seed or 0), options.epsilon[0]
        first, retrained = before == 0, get_args(Audit) if before < options.audit_seeds else ()
        vary = self._variations(simulation, "scenarios")
        main = vary.main(simulation.data)
        models = {simulation.study.method.teacher_model, simulation.study.student_model}
        encoding = reusable_encoding(simulation.study)
        job = Job(
            settings=self.settings.with_options(seed=seed),
            scenario=main,
            arms=options.audit_arms,
            epsilon=audited,
            groupings=self.groupings,
            encoding=encoding,
            plugins={
                name: plugin_factory(name) for name in models if not model_spec(name).built_in
            },
        )
        swept = options.audit_arms if retrained else ()
        for epsilon in options.epsilon:
            arms = tuple(arm for arm in options.arms if epsilon == audited or ARMS[arm].budgeted)
            yield replace(job, arms=arms, epsilon=epsilon, swept=swept, ranked=first)
        for audit in (name for name in retrained if name not in options.skip):
            if audit not in (RERUN, CANARY):
                for scenario in self._scenarios(audit, self._variations(simulation, audit), main):
                    same_pool = scenario.data.pool is main.data.pool
                    yield replace(job, scenario=scenario, encoding=encoding if same_pool else None)
            elif FEDPATE not in options.arms:
                continue
            elif audit == RERUN and (self.groupings or simulation.study.outcome.binary):
                yield replace(job, scenario=Scenario(RERUN, main.data), arms=(FEDPATE,))
            elif audit == CANARY and first:
                for control in ("", f"noise={CONTROL_NOISE:g}"):
                    yield replace(
                        job, scenario=Scenario(CANARY, main.data, control), arms=(FEDPATE,)
                    )

    def _variations(self, simulation: Simulation, name: str) -> Variations:
        return Variations(simulation.study, simulation.entropy.stream(name))

    def _scenarios(self, audit: str, vary: Variations, main: Scenario) -> Iterator[Scenario]:
        if audit == "time":
            return (
                vary.later(main.data, self.options.time, self.periods)
                if self.options.time
                else iter(())
            )
        if audit == "hospital":
            return vary.left_out(main.data, self.left_out)
        return vary.rarer(main.data) if audit == "rarity" else vary.smaller(main.data)


def _without_classes(options: Options) -> Options:
    """Drop the default arms and the audits that need classes. Any other such arm leaves a note."""
    update = {
        name: tuple(arm for arm in arms if arm in CLASSLESS_ARMS or not ARMS[arm].default)
        for name, arms in (("arms", options.arms), ("audit_arms", options.audit_arms))
    }
    skip = [
        name for name in get_args(Audit) if name in options.skip or name not in CLASSLESS_AUDITS
    ]
    return options.model_copy(update=update | {"skip": tuple(skip)})


def _grouping(records: Records, test: Records, column: str, settings: Settings) -> Grouping:
    test.column(column)
    spelt = cells.distinct(records.column(column))
    counted = pd.DataFrame({"name": spelt.spellings, "rows": spelt.counts}).query("rows > 0")
    by_key = counted.groupby(counted["name"].map(cells.key))
    groups = by_key.agg({"name": "first", "rows": "sum"}).sort_values("rows", ascending=False)
    if matching([column], filter(None, (settings.label, settings.data.patient))):
        raise InputError(f"--group {column!r} is the label or the patient id. Name another column.")
    if not 2 <= len(groups) <= MAX_GROUPS:
        raise InputError(
            f"--group {column!r} has {len(groups):,} different values, and needs from 2 to "
            f"{MAX_GROUPS}. Name a column of categories, or cut a measurement into bands first."
        )
    names = {str(key): name if key else BLANK for key, name in groups["name"].items()}
    return Grouping(column=column, names=names)


def _periods(records: Records, column: str) -> Floats:
    found = np.unique(scenarios.periods_of(records, column))
    found = found[np.isfinite(found)]
    if not 2 <= len(found) <= scenarios.MAX_PERIODS:
        raise InputError(
            f"--time {column!r} gives {len(found):,} periods, and needs from 2 to "
            f"{scenarios.MAX_PERIODS}. Name a column of years, of period numbers or of dates."
        )
    return found
