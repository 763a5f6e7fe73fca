"""A study's design in words, from its settings: who entered, what was read, and what counted."""

from collections.abc import Sequence

from protocols.records.read.clock import SECONDS
from protocols.study.formatting import counted
from protocols.study.study import Study


def eligibility(study: Study) -> str:
    rules, sentences = study.cohort, []
    if rules.from_events:
        entry = f"event of {_codes(rules.entry_codes)}" if rules.entry_codes else "event"
        sentences.append(
            f"Patients entered at their first {entry}, within a period of observation where the "
            "data state those."
        )
    first = [f"first stay by {rules.first_stay}"] if rules.first_stay else []
    if applied := [*rules.require, *first]:
        sentences.append(f"Every hospital applied these rules: {'; '.join(applied)}.")
    if rules.from_events or rules.outcome_time:
        limit = _moment(study, study.series.closes + rules.gap)
        sentences.append(f"Those whose outcome came earlier than {limit} were left out.")
    return " ".join(sentences)


def window(study: Study) -> str:
    if not (events := study.encoding.events):
        return ""
    placed = study.cohort.from_events or study.series.opens
    opened = f" that began at {_moment(study, study.series.opens)}" if placed else ""
    earlier = (
        f", and from a look-back of {_span(events.lookback)} before it" if events.lookback else ""
    )
    return f"Events were taken from a window of {_span(events.window)}{opened}{earlier}."


def follow_up(study: Study) -> str:
    if not (rules := study.cohort).from_events:
        return ""
    within = f"within {_span(rules.follow_up)} of" if rules.follow_up else "at any time after"
    lost = "were censored then" if study.reading.censored else "had no label"
    timed = rules.follow_up or study.reading.censored
    return (
        f"The outcome was the first event of {_codes(rules.outcome_codes)} {within} the window's end."
        + (f" Patients whose observation ended sooner {lost}." if timed else "")
        + (" Death was a competing event." if study.outcome.competing else "")
    )


def _codes(codes: Sequence[str]) -> str:
    return f"code {' or '.join(codes)}"


def _moment(study: Study, hour: float) -> str:
    origin = "entry" if study.cohort.from_events else "the stay's start"
    return f"{_span(abs(hour))} {'after' if hour > 0 else 'before'} {origin}" if hour else origin


def _span(hours: float) -> str:
    """Return hours as whole years, or as several whole days, where they are."""
    for unit, least in (("year", 1), ("day", 4)):
        count, rest = divmod(3600 * hours, SECONDS[f"{unit}s"])
        if count >= least and not rest:
            return counted(int(count), unit)
    return f"{hours:,g} hour{'' if hours == 1 else 's'}"
