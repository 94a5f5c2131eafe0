"""A chart as plain data, and its one renderer.

A page has nine charts and each window has one, so they are written directly, in a tenth of matplotlib's time.
"""

import html
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mlflow_conformal.report import style
from mlflow_conformal.stats.outcomes import Floats
from mlflow_conformal.text import showable

Marker: TypeAlias = Literal["dot", "down", "up", "ring", "cross", "square"]
Span: TypeAlias = tuple[float, float]
Ticks: TypeAlias = Sequence[tuple[float, str]]
TEXT_SIZE = 11
_ROW = 16
_LETTER = 6.2
_KEY = 16
_RIGHT_MARGIN = 14
# Points around a mark's centre, as complex numbers. A dot is a stroke of no length, with round ends.
_OUTLINES = {
    "dot": [0, 0.1],
    "down": [-1 - 1j, 1 - 1j, 1j],
    "up": [-1 + 1j, 1 + 1j, -1j],
    "cross": [-1 - 1j, 1 + 1j, 0, 1 - 1j, -1 + 1j, 0],
    "square": [-1 - 1j, 1 - 1j, 1 + 1j, -1 + 1j, -1 - 1j],
    "ring": [1j ** (step / 3) for step in range(13)],
}


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: Ticks
    label: str = ""

    @property
    def span(self) -> Span:
        return self.low, self.high


@dataclass(frozen=True)
class Areas:
    """Shaded boxes: one for each span of ``x``, all over the span ``y``."""

    x: Sequence[Span]
    y: Span
    colour: str
    label: str = ""


@dataclass(frozen=True)
class Line:
    """A line through points, broken wherever ``y`` is NaN. ``dash`` is in pixels on and off."""

    x: Floats
    y: Floats
    colour: str
    label: str = ""
    width: float = 1.4
    dash: tuple[float, float] | None = None


@dataclass(frozen=True)
class Marks:
    x: Floats
    y: Floats
    colour: str
    label: str = ""
    shape: Marker = "dot"
    radius: float = 3.0


Layer: TypeAlias = Areas | Line | Marks


@dataclass(frozen=True)
class Chart:
    """Layers, bottom first. Those with a label make the legend.

    ``footer`` is a row of small texts under the x axis.
    """

    description: str
    x: Axis
    y: Axis
    layers: Sequence[Layer]
    footer: Ticks = ()
    footer_label: str = ""

    @property
    def drawn(self) -> list[Layer]:
        return [layer for layer in self.layers if len(layer.x)]

    @property
    def legend(self) -> list[Layer]:
        """The labelled layers, top first."""
        return [layer for layer in reversed(self.drawn) if layer.label]


def level(x: Axis, y: float, colour: str, label: str = "") -> Line:
    """Return a dashed line across a chart."""
    return Line(np.array(x.span), np.array([y, y]), colour, label, width=1, dash=(5, 3))


def strokes(starts: Floats, ends: Floats) -> Floats:
    """Return the coordinates of separate strokes, for one ``Line``."""
    return np.column_stack([starts, ends, np.full(len(starts), np.nan)]).ravel()


def round_ticks(low: float, high: float, most: int, spell: Callable[[float], str]) -> Ticks:
    """Return at most ``most`` + 1 ticks at multiples of 1, 2 or 5 times a power of ten.

    >>> [text for _, text in round_ticks(0.79, 0.96, 4, "{:.0%}".format)]
    ['80%', '85%', '90%', '95%']
    """
    from matplotlib.ticker import MaxNLocator

    found = np.array(MaxNLocator(most, steps=[1, 2, 5, 10], min_n_ticks=1).tick_values(low, high))
    slack = (high - low) * 1e-9
    return [(at, spell(at)) for at in found.tolist() if low - slack <= at <= high + slack]


@dataclass(frozen=True)
class _Scale:
    """Maps an axis to the pixels from ``start`` to ``end``, and holds at its ends whatever lies beyond."""

    axis: Axis
    start: float
    end: float

    def __call__(self, values: ArrayLike) -> Floats:
        shares = (np.asarray(values, dtype=np.float64) - self.axis.low) / (self.axis.high - self.axis.low)
        pixels: Floats = self.start + shares.clip(0, 1) * (self.end - self.start)
        return pixels

    def placed(self, ticks: Ticks) -> Ticks:
        return list(zip(self([at for at, _ in ticks]).tolist(), (text for _, text in ticks), strict=True))


def chart_svg(chart: Chart, width: int, plot_height: int, *, heading: Sequence[str] = ()) -> str:
    """Return a chart as an SVG that stands alone or inside a page, under a title and any further lines."""
    left = max([44.0, *(10 + 6.4 * len(text) for _, text in chart.y.ticks)]) + _ROW * bool(chart.y.label)
    parts = [_text(8, 18, title, fill=style.INK, font_size=13) for title in heading[:1]]
    parts += [_text(8, 18 + _ROW * row, line) for row, line in enumerate(heading[1:], 1)]
    legend, top = _legend(chart, 8 if heading else left, width, _ROW * len(heading) + 8 * bool(heading))
    x, y = _Scale(chart.x, left, width - _RIGHT_MARGIN), _Scale(chart.y, top + plot_height, top)
    parts += [*legend, *_grid(x, y)]
    for layer in sorted(chart.drawn, key=lambda layer: not isinstance(layer, Areas)):
        parts.append(_layer(layer, x(layer.x), y(layer.y)))
    parts += _axis_labels(chart, x, y)
    height = round(y.start + 6 + _ROW * (1 + bool(chart.x.label) + bool(chart.footer)))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" role="img" aria-label="{_escape(chart.description)}" '
        f'font-family="system-ui,Arial,sans-serif" font-size="{TEXT_SIZE}" fill="{style.MUTED}" '
        'stroke-linejoin="round">'
        f'<rect width="100%" height="100%" fill="#fff"/>{"".join(parts)}</svg>'
    )


def _layer(layer: Layer, x: Floats, y: Floats, radius: float | None = None) -> str:
    """Draw a layer at these pixels."""
    if isinstance(layer, Line):
        dash = {"stroke_dasharray": " ".join(map(str, layer.dash))} if layer.dash else {}
        return _path(x, y, fill="none", stroke=layer.colour, stroke_width=layer.width, **dash)
    if isinstance(layer, Areas):
        left, right = x[:, :1], np.maximum(x[:, 1:], x[:, :1] + 2)
        corners = np.hstack([left, right, right, left]) + 1j * y[[0, 0, 1, 1]]
        return _shapes(corners, fill=layer.colour, fill_opacity=style.AREA_OPACITY)
    radius = radius or layer.radius
    points = (x + 1j * y)[:, None] + radius * np.array(_OUTLINES[layer.shape])
    if layer.shape == "dot":
        return _shapes(points, stroke=layer.colour, stroke_width=round(2 * radius, 1), stroke_linecap="round")
    if layer.shape in ("down", "up"):
        return _shapes(points, fill=layer.colour)
    return _shapes(points, fill="#fff", stroke=layer.colour, stroke_width=1.2)


def _shapes(points: NDArray[Any], **look: object) -> str:
    """Draw one shape through each row of points."""
    apart = np.column_stack([points, np.full(len(points), np.nan * 1j)]).ravel()
    return _path(apart.real, apart.imag, **look)


def _path(x: Floats, y: Floats, **look: object) -> str:
    steps, pen = [], "M"
    for across, up in zip(x.tolist(), y.tolist(), strict=True):
        if math.isnan(up):
            pen = "M"
        else:
            steps.append(f"{pen}{across:.1f} {up:.1f}")
            pen = "L"
    return f'<path d="{"".join(steps)}"{_attributes(look)}/>'


def _text(x: float, y: float, text: str, anchor: str = "start", **look: object) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"{_attributes(look)}>{_escape(text)}</text>'


def _attributes(look: dict[str, object]) -> str:
    return "".join(f' {name.replace("_", "-")}="{value}"' for name, value in look.items())


def _escape(text: str) -> str:
    return html.escape(showable(text))


def _grid(x: _Scale, y: _Scale) -> list[str]:
    across, up = x([at for at, _ in x.axis.ticks]), y([at for at, _ in y.axis.ticks])
    left, right = np.full(len(up), x.start), np.full(len(up), x.end)
    base = np.full(len(across), y.start)
    return [
        _path(strokes(left, right), strokes(up, up), stroke=style.GRID),
        _path(strokes(across, across), strokes(base, base + 4), stroke=style.GREY),
        _path(np.array([x.start, x.end]), np.array([y.start, y.start]), stroke=style.GREY),
    ]


def _axis_labels(chart: Chart, x: _Scale, y: _Scale) -> list[str]:
    labels = [_text(x.start - 6, at + 4, text, "end") for at, text in y.placed(chart.y.ticks)]
    baseline = y.start + _ROW
    labels += [_text(at, baseline, text, "middle") for at, text in _apart(x, chart.x.ticks, _LETTER + 0.6)]
    if chart.x.label:
        baseline += _ROW
        labels.append(_text((x.start + x.end) / 2, baseline, chart.x.label, "middle"))
    if chart.y.label:
        labels.append(_text(-(y.start + y.end) / 2, 13, chart.y.label, "middle", transform="rotate(-90)"))
    if chart.footer:
        baseline += _ROW
        labels.append(_text(x.start - 12, baseline, chart.footer_label, "end", font_size=10))
        labels += [
            _text(at, baseline, text, "middle", font_size=10) for at, text in _apart(x, chart.footer, 4.8)
        ]
    return labels


def _apart(x: _Scale, ticks: Ticks, letter: float) -> Ticks:
    """Return every tick's text, or every second or third where they would touch."""
    placed = x.placed(ticks)
    placed = [(min(at, x.end + _RIGHT_MARGIN - 3.5 * len(text)), text) for at, text in placed]
    for stride in range(1, len(placed)):
        pairs = pairwise(placed[::stride])
        if all(b - a >= letter * (len(one) + len(other)) / 2 + 4 for (a, one), (b, other) in pairs):
            return placed[::stride]
    return placed[:1]


def _legend(chart: Chart, left: float, width: int, top: float) -> tuple[list[str], float]:
    """Return the legend's keys and texts, wrapped into rows, and the pixel at which the plot may start."""
    parts, across = [], left
    for layer in chart.legend:
        room = (9 if isinstance(layer, Marks) else _KEY) + 4
        length = room + math.ceil(_LETTER * max(len(layer.label), 5))
        if across > left and across + length > width:
            across, top = left, top + _ROW
        parts += [_key(layer, across, top + 8), _text(across + room, top + 12, layer.label)]
        across += length + 10
    return parts, top + (_ROW + 6 if parts else 8)


def _key(layer: Layer, across: float, up: float) -> str:
    if isinstance(layer, Marks):
        return _layer(layer, np.array([across + 4]), np.array([up]), radius=3.4)
    if isinstance(layer, Line):
        return _layer(layer, np.array([across, across + _KEY]), np.array([up, up]))
    return _layer(layer, np.array([[across, across + _KEY]]), np.array([up - 5, up + 5]))
