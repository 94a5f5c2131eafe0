"""Where each part of a chart goes, in pixels. The SVG and the PNG only paint what is placed here."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal, TypeAlias

import numpy as np

from mlflow_conformal.report import style
from mlflow_conformal.report.drawing import Areas, Axis, Chart, Layer, Line, Marks, Ticks, strokes
from mlflow_conformal.stats.arrays import Floats

TEXT_SIZE = 11
_ROW = 16
_LETTER = 6.2
_KEY = 16
_RIGHT_MARGIN = 14

Anchor: TypeAlias = Literal["start", "middle", "end"]


@dataclass(frozen=True)
class Label:
    """Text whose baseline is at ``y``. One that is ``turned`` reads upwards."""

    x: float
    y: float
    text: str
    anchor: Anchor = "start"
    colour: str = style.MUTED
    size: int = TEXT_SIZE
    turned: bool = False


@dataclass(frozen=True)
class Scale:
    """Maps an axis to the pixels from ``start`` to ``end``, and holds at its ends whatever lies beyond."""

    axis: Axis
    start: float
    end: float

    def __call__(self, values: Floats | Sequence[float]) -> Floats:
        shares = (np.asarray(values, dtype=np.float64) - self.axis.low) / (self.axis.high - self.axis.low)
        pixels: Floats = self.start + shares.clip(0, 1) * (self.end - self.start)
        return pixels

    def placed(self, ticks: Ticks) -> Ticks:
        return list(zip(self([at for at, _ in ticks]).tolist(), (text for _, text in ticks), strict=True))


@dataclass(frozen=True)
class Picture:
    """Layers in pixels, bottom first, and the labels over them. ``x`` and ``y`` are the plot's scales."""

    height: int
    layers: list[Layer]
    labels: list[Label]
    x: Scale
    y: Scale


def lay_out(chart: Chart, width: int, plot_height: int, heading: Sequence[str] = ()) -> Picture:
    """Place a chart under the lines of ``heading``, the first of which is its title."""
    left = max([44.0, *(10 + 6.4 * len(text) for _, text in chart.y.ticks)]) + _ROW * bool(chart.y.label)
    head = [Label(8, 18 + _ROW * row, line) for row, line in enumerate(heading)]
    head[:1] = [replace(title, colour=style.INK, size=13) for title in head[:1]]
    keys, legend, top = _legend(chart, 8 if heading else left, width, _ROW * len(head) + 8 * bool(head))
    x, y = Scale(chart.x, left, width - _RIGHT_MARGIN), Scale(chart.y, top + plot_height, top)
    areas = [_placed(layer, x, y) for layer in chart.drawn if isinstance(layer, Areas)]
    data = [_placed(layer, x, y) for layer in chart.drawn if not isinstance(layer, Areas)]
    height = round(y.start + 6 + _ROW * (1 + bool(chart.x.label) + bool(chart.footer)))
    labels = [*head, *legend, *_axis_labels(chart, x, y)]
    return Picture(height, [*keys, *_grid(x, y), *areas, *data], labels, x, y)


def _placed(layer: Layer, x: Scale, y: Scale) -> Layer:
    if not isinstance(layer, Areas):
        return replace(layer, x=x(layer.x), y=y(layer.y))
    bottom, top = y(layer.y).tolist()
    spans = [(left, max(right, left + 2)) for left, right in x(np.array(layer.x)).tolist()]
    return replace(layer, x=spans, y=(top, bottom))


def _grid(x: Scale, y: Scale) -> list[Layer]:
    across, up = x([at for at, _ in x.axis.ticks]), y([at for at, _ in y.axis.ticks])
    left, right = np.full(len(up), x.start), np.full(len(up), x.end)
    base = np.full(len(across), y.start)
    return [
        Line(strokes(left, right), strokes(up, up), style.GRID, width=1),
        Line(strokes(across, across), strokes(base, base + 4), style.GREY, width=1),
        Line(np.array([x.start, x.end]), np.array([y.start, y.start]), style.GREY, width=1),
    ]


def _axis_labels(chart: Chart, x: Scale, y: Scale) -> list[Label]:
    labels = [Label(x.start - 6, at + 4, text, "end") for at, text in y.placed(chart.y.ticks)]
    baseline = y.start + _ROW
    labels += [Label(at, baseline, text, "middle") for at, text in _apart(x, chart.x.ticks, _LETTER + 0.6)]
    if chart.x.label:
        baseline += _ROW
        labels.append(Label((x.start + x.end) / 2, baseline, chart.x.label, "middle"))
    if chart.y.label:
        labels.append(Label(13, (y.start + y.end) / 2, chart.y.label, "middle", turned=True))
    if chart.footer:
        small = Label(x.start - 12, baseline + _ROW, chart.footer_label, "end", size=10)
        cells = _apart(x, chart.footer, 4.8)
        labels += [small, *(replace(small, x=at, text=text, anchor="middle") for at, text in cells)]
    return labels


def _apart(x: Scale, ticks: Ticks, letter: float) -> Ticks:
    """Return every tick's text, or every second or third where they would touch."""
    placed = x.placed(ticks)
    placed = [(min(at, x.end + _RIGHT_MARGIN - 3.5 * len(text)), text) for at, text in placed]
    for stride in range(1, len(placed)):
        pairs = pairwise(placed[::stride])
        if all(b - a >= letter * (len(one) + len(other)) / 2 + 4 for (a, one), (b, other) in pairs):
            return placed[::stride]
    return placed[:1]


def _legend(chart: Chart, left: float, width: int, top: float) -> tuple[list[Layer], list[Label], float]:
    """Return the legend's keys and texts, wrapped into rows, and the pixel at which the plot may start."""
    keys, labels, across = [], [], left
    for layer in chart.legend:
        room = (9 if isinstance(layer, Marks) else _KEY) + 4
        length = room + math.ceil(_LETTER * max(len(layer.label), 5))
        if across > left and across + length > width:
            across, top = left, top + _ROW
        keys.append(_key(layer, across, top + 8))
        labels.append(Label(across + room, top + 12, layer.label))
        across += length + 10
    return keys, labels, top + (_ROW + 6 if keys else 8)


def _key(layer: Layer, across: float, up: float) -> Layer:
    if isinstance(layer, Marks):
        return replace(layer, x=np.array([across + 4]), y=np.array([up]), radius=3.4)
    if isinstance(layer, Line):
        return replace(layer, x=np.array([across, across + _KEY]), y=np.array([up, up]))
    return replace(layer, x=[(across, across + _KEY)], y=(up - 5, up + 5))
