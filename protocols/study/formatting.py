"""A deployed study in words, the same for the coordinator and for every hospital."""

from collections import Counter

from protocols.records.read.headers import folded
from protocols.study.cards import card_fingerprint, roster_code, spoken
from protocols.study.study import Hospital, Study


def release_lines(study: Study) -> list[str]:
    """Return what leaves each hospital, with the releases that can be traced to it set apart."""
    headings = {
        False: f"What leaves as noised and masked sums, each over at least {study.quorum} of the "
        f"{len(study.hospitals)} hospitals:",
        True: "What leaves noised but not masked, so that it is read under each hospital's name:",
    }
    lines = []
    for alone, heading in headings.items():
        described = Counter(step.description for step in study.plan if step.stands_alone == alone)
        if described:
            lines += [heading, *(f"  {times} × {text}" for text, times in described.items())]
    return lines


def aim_text(study: Study) -> str:
    """Return what the study sets out to do."""
    named = study.method.validate
    subject = f"validate {named!r} as a model of" if named else "predict"
    return f"{subject} {study.label!r}"


def columns_read(study: Study) -> list[str]:
    """Return every column of a hospital's table that the study reads, by the study's names."""
    rules, series, encoding = study.cohort, study.series, study.encoding
    named = [study.data.patient, study.label, *study.outcome.columns]
    named += [*encoding.given, *(group.name for group in study.groups)]
    named += [*rules.formula_columns, rules.first_stay, rules.outcome_time]
    named += [series.record, series.start, study.images.image_column]
    derived = set(map(folded, rules.derive))
    return list(dict.fromkeys(name for name in named if name and folded(name) not in derived))


def roster_lines(study: Study, own: Hospital | None = None) -> list[str]:
    """Return the roster's code, then each card's fingerprint and the study's.

    A hospital that reads out the code vouches for its card, so it needs a checked card as `own`.
    """
    width = max(len(each.name) for each in study.hospitals)
    cards = [
        f"  {card_fingerprint(each)}  {each.name:<{width}}  {each.patients:>7,} patients"
        + ("  (you)" if each == own else "")
        for each in study.hospitals
    ]
    code = [f"  {roster_code(study.hospitals)}  the roster's code"] if own else []
    return [*code, *cards, f"  {spoken(study.fingerprint)}  the study itself"]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
