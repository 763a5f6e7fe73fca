"""`fedpate student fit`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fedpate.cli.options import named, new_record_fields, settings_of, student_of, takes
from fedpate.cli.terminal import say


@takes(named("device", "seed"), new_record_fields, seed="Fixes the first weights. Default: 0.")
def fit(
    run: Annotated[Path, Argument(metavar="DIR", help="A run's folder.")],
    *,
    model: Annotated[
        str, Option("--student-model", "--model", metavar="NAME", help="The new student's model.")
    ] = "logistic",
    pool: Annotated[
        Path | None, Option(metavar="FILE", help="Unlabeled records. Default: the run's pool.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="A new folder. Default: DIR/student-NAME.")
    ] = None,
    **options: Any,
) -> None:
    """Teach another kind of model to give a run's risks. It costs no privacy."""
    from protocols.disk.atomic import check_free
    from student.training.refitting import refit

    settings, out = settings_of(None, None, options), out or run / f"student-{model}"
    check_free(out)
    records = student_of(run, None, True, None, options).read(pool) if pool else None
    running = settings.running
    refit(run, model=model, pool=records, device=running.device, seed=running.seed or 0).save(out)
    say(f"Wrote the student to {out}. It cost no privacy, and has the run's guarantee.")
