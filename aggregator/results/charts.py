"""The two kinds of chart in every report, as SVG that stands alone.

Importing a plotting library would take longer than a study.
"""

import math
import textwrap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal, NamedTuple, Self
from xml.etree import ElementTree

import numpy as np
from numpy.typing import ArrayLike

INK, QUIET, GRID, ACCENT = "#1c2530", "#55616e", "#e1e6eb", "#1f6f8b"
# Sizes are in pixels. A chart of the usual width can be read on a phone.
WIDTH, FONT_SIZE, LINE_HEIGHT, AXIS_HEIGHT = 420, 13, 16, 48
LETTER_WIDTH = 0.54 * FONT_SIZE
DODGE = 5  # between the intervals of series that share an x
MAX_TICKS = 6
MARKERS = {
    "square": "M-3.5-3.5h7v7h-7z",
    "diamond": "M0-5 5 0 0 5-5 0z",
    "up": "M0-5 5 4H-5z",
    "down": "M0 5 5-4H-5z",
    "left": "M-5 0 4 5V-5z",
    "right": "M5 0-4 5V-5z",
    "plus": "M-1.5-5h3v3.5H5v3H1.5V5h-3V1.5H-5v-3h3.5z",
    "bowtie": "M-4-4 4 4V-4L-4 4z",
}
Point = tuple[float, float]


@dataclass(frozen=True)
class Axis:
    """Maps values from `low` to `high` onto pixels. `ticks` pairs values with their labels."""

    title: str
    low: float
    high: float
    ticks: Sequence[tuple[float, str]]
    logarithmic: bool = False

    @classmethod
    def linear(
        cls, title: str, values: ArrayLike, label: Callable[[float], str] = "{:z,.6g}".format
    ) -> Self:
        """Return an axis of a few round steps, which holds all the finite `values`."""
        finite = np.asarray(values, float)[np.isfinite(np.asarray(values, float))]
        low, high = (finite.min(), finite.max()) if finite.size else (0, 1)
        rough = max(high - low, 1e-4 * abs(low)) / MAX_TICKS or 1
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * each for each in (1, 2, 5, 10) if power * each >= rough)
        first = math.floor(low / step + 1e-9)
        last = max(math.ceil(high / step - 1e-9), first + 1)
        ticks = [(at * step, label(at * step)) for at in range(first, last + 1)]
        return cls(title, first * step, last * step, ticks)

    @classmethod
    def of_ratios(cls, title: str, low: float, high: float) -> Self:
        """Return a logarithmic axis that includes 1."""
        low, high = min(low, 0.8), max(high, 1.25)
        within = [1, 2, 5] if high / low > 4 else [1, 1.25, 1.5, 2, 3, 4, 5, 6.5, 8]
        values = [each * 10.0**power for power in range(-9, 10) for each in within]
        first, last = max(v for v in values if v <= low), min(v for v in values if v >= high)
        ticks = [(v, f"{v:g}") for v in values if first <= v <= last]
        return cls(title, first, last, ticks, logarithmic=True)

    @classmethod
    def of_sizes(cls, title: str, values: Iterable[float], marked: Iterable[float]) -> Self:
        """Return a logarithmic axis that holds the finite `values`, with ticks at those `marked`."""
        ticks = [(each, number_text(each)) for each in sorted(set(marked))]
        sizes = [*filter(math.isfinite, values), *dict(ticks)]
        margin = max(max(sizes) / min(sizes), 2) ** 0.1
        return cls(title, min(sizes) / margin, max(sizes) * margin, ticks, logarithmic=True)

    @classmethod
    def of_names(cls, title: str, names: Sequence[str]) -> Self:
        """Return an axis on which each name lies at its index."""
        return cls(title, -0.5, len(names) - 0.5, list(enumerate(names)))

    def share(self, value: float) -> float:
        """Return how far along the axis a value lies. One beyond an end is put at that end."""
        scale = math.log if self.logarithmic else float
        value = min(max(value, self.low), self.high)
        return (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low))


class Style(NamedTuple):
    """How values are drawn. Those with a `name` are in the legend.

    `marker` is "circle", one of `MARKERS`, or empty. Intervals are bars, or with `band` an area.
    """

    name: str = ""
    colour: str = ACCENT
    marker: str = "circle"
    line: Literal["solid", "dashed", "none"] = "solid"
    band: bool = False


DOTS, RULE = Style(line="none"), Style(colour=QUIET, marker="", line="dashed")


class Series(NamedTuple):
    """Points in order, each with an interval from `low` to `high` unless those are NaN."""

    style: Style
    x: ArrayLike
    y: ArrayLike
    low: ArrayLike = math.nan
    high: ArrayLike = math.nan

    @classmethod
    def level(cls, y: float, style: Style = RULE) -> "Series":
        """Return a line across the whole chart."""
        return cls(style, (-math.inf, math.inf), y)

    @classmethod
    def diagonal(cls, axis: Axis) -> "Series":
        """Return the line y = x, for a chart whose axes both span this one."""
        return cls(RULE, (axis.low, axis.high), (axis.low, axis.high))


class Row(NamedTuple):
    """One interval of a forest plot, and the `words` beside it. An estimate of NaN is not drawn."""

    label: str
    estimate: float
    lower: float
    upper: float
    words: str = ""
    style: Style = DOTS


def line_chart(
    series: Sequence[Series], x: Axis, y: Axis, *, notes: Sequence[str] = (), height: float = 280
) -> str:
    """Return the series between two axes, with lines of `notes` in the top left corner."""
    left = 32 + _text_width(label for _, label in y.ticks)
    plot = _Plot(x, y, left=left, size=(WIDTH - left - 22, height))
    barred = [each for each in series if not (each.style.band or np.isnan(each.low).all())]
    shifts = {id(each): DODGE * (at - (len(barred) - 1) / 2) for at, each in enumerate(barred)}
    for each in series:
        columns = np.broadcast_arrays(*(np.asarray(column, float) for column in each[1:]))
        across, *ups = (column[~np.isnan(columns[0] + columns[1])] for column in columns)
        middle, low, high = (
            [plot.pixel(*point, shifts.get(id(each), 0)) for point in zip(across, up, strict=True)]
            for up in ups
        )
        plot.draw(each.style, middle, list(zip(low, high, strict=True)))
    for at, note in enumerate(notes, 1):
        plot.text((left + 8, plot.TOP + LINE_HEIGHT * at), note, INK)
    return plot.svg(f"{y.title} against {x.title}", WIDTH, [each.style for each in series])


def forest_plot(rows: Sequence[Row], x: Axis, reference: float, width: int = WIDTH) -> str:
    """Return a line for each row, and any rule at `reference`. Neighbours share a label."""
    letters = int(0.37 * width / LETTER_WIDTH)
    groups = [
        (textwrap.wrap(_printable(label), letters, max_lines=2, placeholder="…"), list(own))
        for label, own in groupby(rows, lambda row: row.label)
    ]
    heights = [8 + LINE_HEIGHT * max(len(lines), len(own)) for lines, own in groups]
    left = 22 + _text_width(line for lines, _ in groups for line in lines)
    right = 22 + _text_width(row.words for row in rows)
    edges = sum(heights) - np.cumsum([0, *heights])
    y = Axis("", 0, edges[0], [(edge, "") for edge in edges] if len(groups) < len(rows) else ())
    plot = _Plot(x, y, left=left, size=(width - left - right, y.high))
    if not math.isnan(reference):
        plot.draw(RULE, [plot.pixel(reference, 0), plot.pixel(reference, y.high)])
    for (lines, own), middle in zip(groups, (edges[1:] + edges[:-1]) / 2, strict=True):
        for line, up in zip(lines, _stacked(middle, len(lines)), strict=True):
            plot.text(plot.pixel(x.low, up, -12), line, INK, anchor="end")
        for row, up in zip(own, _stacked(middle, len(own)), strict=True):
            plot.text(plot.pixel(x.high, up, 14), row.words)
            dots = [plot.pixel(row.estimate, up)] if x.low <= row.estimate <= x.high else []
            plot.draw(row.style, dots, [(plot.pixel(row.lower, up), plot.pixel(row.upper, up))])
            if row.lower < x.low:
                plot.text(plot.pixel(x.low, up), "◂", row.style.colour, anchor="middle")
            if row.upper > x.high:
                plot.text(plot.pixel(x.high, up), "▸", row.style.colour, anchor="middle")
    return plot.svg(x.title, width, [row.style for row in rows])


def percent(share: float) -> str:
    return f"{100 * share:.6g}%"


def number_text(value: float) -> str:
    """Return three significant figures, but all of a large number's whole digits."""
    return f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:z.3g}"


def shortened(text: str, letters: int = 40) -> str:
    return text if len(text) <= letters else text[: letters - 1] + "…"


class _Plot:
    """A frame of `size` pixels with its two axes, whose corner is at (`left`, `TOP`)."""

    TOP = 12

    def __init__(self, x: Axis, y: Axis, *, left: float, size: Point) -> None:
        self.x, self.y, self.left, (self.width, self.height) = x, y, left, size
        self.root = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg", role="img")
        self._title = self._add("title")
        self._add("rect", width="100%", height="100%", fill="#fff")
        bottom, free_from = self.TOP + self.height, -math.inf
        for value, label in x.ticks:
            top, half = self.pixel(value, y.high), _text_width([label]) / 2 + 3
            self._line([top, (top[0], bottom)], GRID, 1)
            if top[0] - half >= free_from:  # A label that would touch the last one is left out.
                self.text((top[0], bottom + 14), label, anchor="middle")
                free_from = top[0] + half
        for value, label in y.ticks:
            self._line([self.pixel(x.low, value), self.pixel(x.high, value)], GRID, 1)
            self.text(self.pixel(x.low, value, -7), label, anchor="end")
        self.text((left + self.width / 2, bottom + 34), x.title, INK, anchor="middle")
        turned = self.text((-self.TOP - self.height / 2, 10), y.title, INK, anchor="middle")
        turned.set("transform", "rotate(-90)")

    def pixel(self, x: float, y: float, shift: float = 0) -> Point:
        """Return where the values lie, moved `shift` pixels to the right."""
        across, down = self.x.share(x), 1 - self.y.share(y)
        return self.left + self.width * across + shift, self.TOP + self.height * down

    def draw(
        self, style: Style, points: Sequence[Point], intervals: Sequence[tuple[Point, Point]] = ()
    ) -> None:
        known = [ends for ends in intervals if not np.isnan(ends).any()]
        if style.band:
            outline = [low for low, _ in known] + [high for _, high in reversed(known)]
            self._add("polygon", points=_listed(outline), fill=style.colour, fill_opacity=0.25)
        else:
            for ends in known:
                self._line(ends, style.colour, 1.2)
        if style.line != "none":
            self._line(points, style.colour, 1.7, "5 4" if style.line == "dashed" else "none")
        for x, y in points if style.marker else ():
            if style.marker == "circle":
                self._add("circle", cx=f"{x:.1f}", cy=f"{y:.1f}", r=4, fill=style.colour)
            else:
                moved = f"translate({x:.1f} {y:.1f})"
                self._add("path", d=MARKERS[style.marker], transform=moved, fill=style.colour)

    def text(
        self, pixel: Point, text: str, colour: str = QUIET, *, anchor: str = "start"
    ) -> ElementTree.Element:
        """Write text whose middle is at the pixel's height."""
        x, y = f"{pixel[0]:.1f}", f"{pixel[1] + FONT_SIZE / 3:.1f}"
        element = self._add("text", x=x, y=y, fill=colour, text_anchor=anchor)
        element.text = _printable(text)
        return element

    def svg(self, title: str, width: int, styles: Sequence[Style]) -> str:
        """Return the whole chart, with a legend of the named styles below it."""
        named, top = [each for each in dict.fromkeys(styles) if each.name], self.TOP + self.height
        for at, style in enumerate(named):
            x, y = 12 + at % 2 * (width / 2 - 8), top + AXIS_HEIGHT + LINE_HEIGHT * (at // 2 + 0.6)
            self.draw(style._replace(marker=""), [(x, y), (x + 20, y)])
            self.draw(style._replace(line="none"), [(x + 10, y)])
            self.text((x + 26, y), style.name, INK)
        height = round(top + AXIS_HEIGHT + 4 + LINE_HEIGHT * math.ceil(len(named) / 2))
        self._title.text = _printable(title)
        self.root.attrib |= {
            "viewBox": f"0 0 {width} {height}",
            "width": str(width),
            "font-family": "Helvetica, Arial, sans-serif",
            "font-size": str(FONT_SIZE),
        }
        return ElementTree.tostring(self.root, "unicode")

    def _line(
        self, points: Sequence[Point], colour: str, width: float, dashes: str = "none"
    ) -> None:
        style = {"stroke_width": width, "stroke_dasharray": dashes, "stroke_linejoin": "round"}
        self._add("polyline", points=_listed(points), fill="none", stroke=colour, **style)

    def _add(self, tag: str, **attributes: object) -> ElementTree.Element:
        named = {name.replace("_", "-"): str(value) for name, value in attributes.items()}
        return ElementTree.SubElement(self.root, tag, named)


def _stacked(middle: float, lines: int) -> list[float]:
    """Return the heights of lines that are centred on `middle`, from the top down."""
    return [middle + LINE_HEIGHT * ((lines - 1) / 2 - at) for at in range(lines)]


def _text_width(texts: Iterable[str]) -> float:
    return LETTER_WIDTH * max(map(len, texts), default=0)


def _listed(points: Iterable[Point]) -> str:
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in points)


def _printable(text: str) -> str:
    """XML cannot hold control characters."""
    return "".join(each if each.isprintable() else " " for each in text)
