"""One picture of coverage across a model's versions."""

from collections.abc import Mapping
from typing import TypeAlias
from zoneinfo import ZoneInfo

import numpy as np

from mlflow_conformal import names
from mlflow_conformal.report import style
from mlflow_conformal.report.drawing import Axis, Chart, Layer, Line, Marker, Marks, level, round_ticks
from mlflow_conformal.report.png import chart_png
from mlflow_conformal.report.trends import time_ticks
from mlflow_conformal.text import exact_percent, shorten

# Coverage at each of some times, in seconds.
Trend: TypeAlias = tuple[tuple[int, float], ...]

# Neither red nor green, which would say how a version did.
_LOOKS: tuple[tuple[str, Marker], ...] = (
    (style.BLUE, "dot"),
    (style.PURPLE, "square"),
    (style.AMBER, "ring"),
    (style.INK, "cross"),
    (style.GREY, "dot"),
    (style.BLUE, "square"),
)
_HOUR = 3_600


def versions_png(
    name: str, stream: str, trends: Mapping[str, Trend], target: float, zone: str, rate: str = "coverage"
) -> bytes:
    where = "" if stream == names.DEFAULT_STREAM else f", stream {shorten(stream, 24)}"
    heading = [f"{rate.title()} of {shorten(name, 36)} across versions{where}"]
    return chart_png(versions_chart(trends, target, zone), heading=heading)


def versions_chart(trends: Mapping[str, Trend], target: float, zone: str) -> Chart:
    """Return a line for each of the versions that were monitored last."""
    latest = sorted((each for each in trends if trends[each]), key=lambda each: trends[each][-1][0])
    shown = {each: np.array(trends[each]).T for each in sorted(latest[-len(_LOOKS) :], key=int)}
    times, coverage = np.concatenate(list(shown.values()), axis=1)
    margin = max(np.ptp(times) / 30, _HOUR)
    first, last = times.min() - margin, times.max() + margin
    low, high = max(min(coverage.min(), target) - 0.03, 0), min(max(coverage.max(), target) + 0.03, 1)
    x = Axis(first, last, time_ticks(first, last, ZoneInfo(zone)))
    layers: list[Layer] = [level(x, target, style.INK, f"Target {exact_percent(target)}")]
    for (version, (at, covered)), (colour, shape) in reversed(list(zip(shown.items(), _LOOKS, strict=False))):
        # A version that came back must not seem to have served in between.
        steps = np.diff(at)
        gaps = np.flatnonzero(steps > 1.9 * np.median(steps)) + 1 if len(steps) else np.zeros(0, int)
        layers.append(Line(np.insert(at, gaps, np.nan), np.insert(covered, gaps, np.nan), colour))
        layers.append(Marks(at, covered, colour, f"v{version}", shape, 3.0 if len(times) < 80 else 1.8))
    return Chart(
        "Coverage of each version", x, Axis(low, high, round_ticks(low, high, 5, exact_percent)), layers
    )
