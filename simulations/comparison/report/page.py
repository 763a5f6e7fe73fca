"""A comparison's report.html, and its figures as files."""

from pathlib import Path

from aggregator.results.page import render
from protocols.disk.atomic import replacing
from simulations.comparison.arms import ARMS
from simulations.comparison.report import attacks, fairness, influence, robustness, utility
from simulations.comparison.report.parts import budget
from simulations.comparison.results import Results


def verdicts(results: Results) -> list[str]:
    """Return the sentences that open the report, and its verdict on influence."""
    leaning = influence.influence(results).conclusion
    return [*utility.opening(results).paragraphs, *filter(None, [leaning])]


def write_report(results: Results, folder: Path) -> None:
    """Write a section for each audit that has something to show."""
    setup, opening = results.setup, utility.opening(results)
    study, heads = setup.study, setup.study.outcome.heads
    event = f" = {heads[0]}" if study.outcome.binary and heads[0] != "1" else ""
    sections = [
        utility.utility(results),
        utility.tails(results),
        *(
            fairness.fairness(results, column, at)
            for at, column in enumerate(study.method.groups, 1)
        ),
        robustness.over_time(results),
        robustness.at_a_new_hospital(results),
        influence.influence(results),
        attacks.attacks(results),
    ]
    figures = {name: svg for each in (opening, *sections) for name, svg in each.figures.items()}
    page = render(
        Path(__file__).with_name("report.html"),
        title=f"What privacy costs when predicting {study.label}{event}",
        figures=figures,
        setup=setup,
        study=study,
        epsilon=budget(setup.epsilon),
        opening=opening,
        sections=[each for each in sections if each.tables],
        arms=[ARMS[name] for name in results.table["arm"].unique()],
    )
    files = {f"figures/{name}.svg": svg for name, svg in figures.items()} | {"report.html": page}
    for name, text in files.items():
        with replacing(folder / name) as draft:
            draft.write_text(text, "utf-8")
