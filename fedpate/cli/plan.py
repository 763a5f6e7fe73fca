"""`fedpate plan`."""

import json
from typing import Annotated, Any

from typer import Option

from fedpate.cli.options import AsJson, Fields, named, settings_of, takes
from fedpate.cli.terminal import say


def outcome_fields() -> Fields:
    """The options of every outcome, but for those that list a label's values."""
    from protocols.outcomes import BUILT_IN_KINDS, plugin_kinds
    from protocols.outcomes.classes import ClassOptions

    kinds = {**BUILT_IN_KINDS, **plugin_kinds()}.values()
    fields = {name: field for kind in kinds for name, field in kind.Options.model_fields.items()}
    return {name: field for name, field in fields.items() if name not in ClassOptions.model_fields}


@takes(named("epsilon", "delta", "colluding_sites", "validation"), outcome_fields)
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
            "--non-private",
            metavar="A",
            help="What a non-private model reaches, if known, on the outcome's first measure.",
        ),
    ] = None,
    target: Annotated[
        float, Option(metavar="SHARE", help="The share of its gain over chance to keep.")
    ] = 0.95,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Forecast the accuracy that a privacy budget allows. No record is read."""
    from aggregator.planning.forecast import parse_sizes, plan_forecast
    from protocols.outcomes import BUILT_IN_KINDS, plugin_kinds
    from protocols.sections import names_a_column

    for kind in {**BUILT_IN_KINDS, **plugin_kinds()}.values():
        fields = kind.Options.model_fields
        if kind.switch and names_a_column(fields[kind.switch]) and any(map(options.get, fields)):
            options[kind.switch] = kind.switch  # No column is read, so any name will do.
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
