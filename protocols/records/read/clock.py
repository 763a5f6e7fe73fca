"""How times are written, which is fixed before any is read."""

import re
from typing import Annotated, Literal
from zoneinfo import available_timezones

import pandas as pd
from pydantic import field_validator

from protocols.errors import InputError
from protocols.sections import Flag, Section

TimeUnit = Literal["seconds", "minutes", "hours", "days"]
SECONDS = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86_400, "years": 31_557_600}


class Clock(Section):
    """How times are written."""

    time_unit: TimeUnit | None = None
    """The unit of times that are plain numbers, unless their column's name tells it; else hours."""
    dates: Annotated[str | None, Flag("ORDER")] = None
    """day-first, month-first or a format such as %d/%m/%Y %H:%M, where dates leave it open."""
    timezone: Annotated[str | None, Flag("ZONE")] = None
    """The zone of timestamps that name none, such as Europe/London."""

    @field_validator("dates")
    @classmethod
    def _is_an_order_or_a_format(cls, dates: str | None) -> str | None:
        if dates not in (None, "day-first", "month-first") and not re.search("%[yY]", dates or ""):
            raise InputError("dates is day-first, month-first or a format such as %d/%m/%Y %H:%M.")
        if "%Z" in (dates or ""):
            raise InputError("dates cannot read a zone's name (%Z). Use %z, or give --timezone.")
        if "%" in (dates or ""):
            try:
                pd.to_datetime(["no time"], format=dates, errors="coerce")
            except (ValueError, re.error) as error:
                raise InputError(f"dates is not a format: {error}") from None
        return dates

    @field_validator("timezone")
    @classmethod
    def _is_known(cls, zone: str | None) -> str | None:
        if zone is not None and zone not in available_timezones():
            raise InputError(f"{zone!r} is not a time zone. Write it like America/New_York.")
        return zone


def in_hours(span: object) -> object:
    """A setting such as "90 days" as a number of hours. Anything else is left as it is."""
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?) ?(hour|day|year)s?\s*", str(span))
    return round(float(match[1]) * SECONDS[f"{match[2]}s"] / 3600) if match else span
