"""`fedpate demo`."""

from itertools import count
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from fedpate.cli.options import named, section, settings_of, takes
from fedpate.cli.terminal import say, summarise, terminal

ARMS = ("alone", "fedpate", "textbook", "dp-fedavg", "central-dp-sgd")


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
