"""The commands that play every party: `simulate`, `compare`, `demo` and `synthesize`."""

from itertools import count
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from fedpate.cli.options import (
    Fields,
    Out,
    RecordFiles,
    StudyFile,
    named,
    section,
    settings_of,
    study_fields,
    takes,
)
from fedpate.cli.terminal import say, summarise, terminal

ARMS = ("alone", "fedpate", "textbook", "dp-fedavg", "central-dp-sgd")


@takes(study_fields)
def simulate(
    records: RecordFiles = None, *, out: Out, study: StudyFile = None, **options: Any
) -> None:
    """Run a whole study on this machine."""
    from protocols.disk.atomic import check_free

    check_free(out)
    settings = settings_of(records, study, options)
    from simulations.preparing import prepare
    from simulations.running import run_simulation

    with terminal() as observer:
        reading = observer.progress("Reading")
        simulation = prepare(settings, observer)
        reading(1, 1)
        run = run_simulation(simulation, observer)
    run.save(out)
    summarise(run, out)


def comparison_fields() -> Fields:
    from simulations.comparison.options import Options

    return Options.model_fields


@takes(
    study_fields,
    comparison_fields,
    without=("engine",),
    groups="Audit fairness across this column.",
    seed="The first seed. Default: 0.",
)
def compare(
    records: RecordFiles = None,
    *,
    out: Annotated[
        Path, Option(metavar="DIR", help="A new folder, or an unfinished one to resume.")
    ],
    study: StudyFile = None,
    **options: Any,
) -> None:
    """Measure how much accuracy privacy costs, and for whom. The output is not private."""
    from simulations.comparison.options import Options
    from simulations.comparison.report.page import verdicts
    from simulations.comparison.running import run_comparison

    own, rest = Options.taken_from(options)
    settings = settings_of(records, study, rest)
    with terminal() as observer:
        results = run_comparison(settings, own, observer, out=out)
    say("\n".join(verdicts(results)))
    say(f"\nThe report was computed on raw records, and is not private: {out / 'report.html'}")


@takes(named("epsilon"), section("running"))
def demo(
    out: Annotated[
        Path | None, Option(metavar="DIR", help="A new folder. Default: fedpate-demo.")
    ] = None,
    **options: Any,
) -> None:
    """Simulate a study of 9,105 real patients. They are dealt to hospitals at random."""
    from aggregator.results.privacy_record import rounded_up
    from protocols.disk.atomic import check_free
    from simulations import support2
    from simulations.comparison.baselines import pooled
    from simulations.comparison.options import Options
    from simulations.comparison.report.page import verdicts
    from simulations.comparison.running import run_comparison
    from simulations.comparison.trial import Trial
    from simulations.preparing import prepare
    from simulations.running import run_simulation

    names = (Path("fedpate-demo" + (f"-{n}" if n > 1 else "")) for n in count(1))
    out = out or next(name for name in names if not name.exists())
    check_free(out)
    settings = settings_of(None, None, options).with_options(
        label=support2.LABEL, patient=support2.PATIENT, groups=support2.GROUPS
    )
    say("Predicting death within 14 days in SUPPORT2 (Knaus et al. 1995).\n")
    records = support2.support2()
    with terminal() as observer:
        simulation = prepare(settings, observer, records=records)
        run = run_simulation(simulation, observer)
    run.save(out)
    summarise(run, out)
    assert run.test[0].auroc
    trial = Trial.of(simulation)
    without_privacy = trial.test.headline(pooled(trial).outputs(trial.test))
    say(
        f"\nAUROC on the same test patients: {run.test[0].auroc.value:.3f} for the student at ε = "
        f"{rounded_up(run.privacy.epsilon)}, and {without_privacy:.3f} with all "
        "records pooled and no privacy.\n\nNow a small comparison, on three splits.\n"
    )
    small = Options(
        epsilon=(settings.privacy.epsilon, 1.0),
        seeds=3,
        arms=ARMS,
        skip=("canary", "rarity"),
    )
    with terminal() as observer:
        results = run_comparison(settings, small, observer, records=records, out=out / "comparison")
    say("\n".join([*verdicts(results), f"\nComparison: {out / 'comparison' / 'report.html'}"]))


def synthesize(
    out: Annotated[Path, Option(help="A new or empty folder for the files.")],
    patients: Annotated[int, Option(help="How many patients to invent.")] = 21_877,
    hospitals: Annotated[int, Option(help="How many hospitals they attend.")] = 10,
    hours: Annotated[int, Option(help="Hours of measurements for each stay.")] = 24,
    unfiltered: Annotated[
        bool,
        Option(
            "--unfiltered", help="Add later stays, short stays and children, to try cohort rules."
        ),
    ] = False,
    seed: Annotated[int, Option(help="The same seed gives the same cohort.")] = 0,
) -> None:
    """Write a synthetic ICU cohort: stays and their measurements."""
    from protocols.disk.atomic import check_free
    from simulations.synthetic_icu import synthetic_icu

    check_free(out)
    cohort = synthetic_icu(
        patients=patients, hospitals=hospitals, hours=hours, unfiltered=unfiltered, seed=seed
    )
    cohort.save(out)
    say(
        f"Wrote {len(cohort.stays):,} synthetic stays and {len(cohort.events):,} synthetic events "
        f"to {out}. {out / 'README.txt'} has a command to try."
    )
