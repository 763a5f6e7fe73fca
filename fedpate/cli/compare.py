"""`fedpate compare`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from fedpate.cli.options import Fields, RecordFiles, StudyFile, settings_of, study_fields, takes
from fedpate.cli.terminal import say, terminal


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
