"""Running a prepared simulation on its engine, and scoring the student on the test set."""

from dataclasses import replace

from aggregator.learning import UnprovenWarning
from aggregator.results.run import Run
from protocols.observer import Observer
from protocols.records.read.headers import matching
from simulations import many_hospitals
from simulations.preparing import Simulation
from student.evaluation import NOT_SHOWN, evaluate, no_better_than_chance

USUAL_GROUPS = ("sex", "*_sex", "gender", "* gender", "race", "*_race", "ethnicity")
TESTED = "From a simulation's test records, without noise. These figures are not private."


def run_simulation(simulation: Simulation, observer: Observer) -> Run:
    """Run the study on the engine that its settings call for, and score the student."""
    study = simulation.study
    if study.method.mechanism not in ("laplace", "skellam"):
        from simulations.trusted.running import run_trusted as engine
    elif study.running.engine == "superlink":
        from simulations.rehearsal import rehearse as engine
    elif many_hospitals.suits(simulation):
        engine = many_hospitals.federate_many
    else:
        from simulations.federation import federate as engine
    run = engine(simulation, observer).with_caveats(*simulation.caveats)
    return replace(_tested(run, simulation, observer), notices=tuple(observer.notices))


def _tested(run: Run, simulation: Simulation, observer: Observer) -> Run:
    test, study = simulation.data.test, simulation.study
    if not test:
        return run
    groups = study.method.groups or matching(test.table.columns, USUAL_GROUPS)
    patient = study.data.patient if test.has(study.data.patient) else None
    quality = tuple(evaluate(run.student, test, groups=groups, patient=patient))
    if no_better_than_chance(run.student, quality):
        observer.notice(f"The test records {NOT_SHOWN}")
    elif any(each.judged for each in quality):
        others = [text for text in observer.notices if not isinstance(text, UnprovenWarning)]
        if others != observer.notices:
            observer.notices[:] = others
            observer.notice(
                "The noisy releases could not confirm this student, but the test records do."
            )
    student = run.student
    if not run.validation:
        student = student.with_provenance(quality=quality, quality_source=TESTED)
    return replace(run, student=student, test=quality)
