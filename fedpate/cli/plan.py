"""`fedpate plan`."""

import json
from typing import Annotated, Any

from typer import Option

from fedpate.cli.options import named, settings_of, takes
from fedpate.cli.terminal import say

OUTCOME = ("duration", "horizons", "bounds")


@takes(named("epsilon", "delta", "colluding_sites", "validation"), named(*OUTCOME))
def plan(
    *,
    sizes: Annotated[
        list[str],
        Option("--sizes", "--patients", metavar="N,N,...", help="Patients at each hospital."),
    ],
    features: Annotated[int, Option(min=1, metavar="N", help="Columns to learn from.")],
    prevalence: Annotated[
        float, Option(metavar="SHARE", help="The share of records that have the outcome or event.")
    ] = 0.1,
    auroc: Annotated[
        float | None,
        Option(
            "--auroc",
            "--c-index",
            "--r2",
            metavar="A",
            help="What a non-private model reaches, if known: an AUROC, a C or an R².",
        ),
    ] = None,
    target: Annotated[
        float, Option(metavar="SHARE", help="The share of its gain over chance to keep.")
    ] = 0.95,
    as_json: Annotated[bool, Option("--json", help="Print the plan as JSON.")] = False,
    **options: Any,
) -> None:
    """Forecast the accuracy that a privacy budget allows. No record is read."""
    from aggregator.planning.forecast import parse_sizes, plan_forecast

    if options["horizons"]:  # No column is read, so it needs no name.
        options["duration"] = options["duration"] or "duration"
    settings = settings_of(None, None, options)
    found = plan_forecast(
        settings,
        parse_sizes(sizes),
        columns=features,
        prevalence=prevalence,
        auroc=auroc,
        target=target,
    )
    if as_json:
        print(json.dumps(found.model_dump(mode="json"), indent=1))
    else:
        say(found.in_words())
