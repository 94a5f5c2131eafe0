"""A chart as plain data, which `svg` draws."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from mlflow_conformal.stats.arrays import Floats

Marker: TypeAlias = Literal["dot", "down", "up", "ring", "cross", "square"]
Span: TypeAlias = tuple[float, float]
Ticks: TypeAlias = Sequence[tuple[float, str]]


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

    ``footer`` is a row of small texts under the x axis. ``hints`` show when the pointer is near their x.
    """

    description: str
    x: Axis
    y: Axis
    layers: Sequence[Layer]
    footer: Ticks = ()
    footer_label: str = ""
    hints: Ticks = ()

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
