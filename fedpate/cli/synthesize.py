"""`fedpate synthesize`."""

from pathlib import Path
from typing import Annotated

import typer


def synthesize(
    out: Annotated[Path, typer.Option(help="A new or empty folder for the files.")],
    patients: Annotated[int, typer.Option(help="How many patients to invent.")] = 21_877,
    hospitals: Annotated[int, typer.Option(help="How many hospitals they attend.")] = 10,
    hours: Annotated[int, typer.Option(help="Hours of measurements for each stay.")] = 24,
    unfiltered: Annotated[
        bool,
        typer.Option(
            "--unfiltered", help="Add later stays, short stays and children, to try cohort rules."
        ),
    ] = False,
    seed: Annotated[int, typer.Option(help="The same seed gives the same cohort.")] = 0,
) -> None:
    """Write a synthetic ICU cohort: stays and their measurements."""
    from protocols.disk.atomic import check_free
    from simulations.synthetic_icu import synthetic_icu

    check_free(out)
    cohort = synthetic_icu(
        patients=patients, hospitals=hospitals, hours=hours, unfiltered=unfiltered, seed=seed
    )
    cohort.save(out)
    typer.echo(
        f"Wrote {len(cohort.stays):,} synthetic stays and {len(cohort.events):,} synthetic events "
        f"to {out}. {out / 'README.txt'} has a command to try."
    )
