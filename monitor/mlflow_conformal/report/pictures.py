"""The reliability curve, and charts as PNG, the only kind of picture that a description can show."""

import io
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias
from xml.etree import ElementTree
from zoneinfo import ZoneInfo

import numpy as np

from mlflow_conformal import names
from mlflow_conformal.report import style
from mlflow_conformal.report.chart import (
    TEXT_SIZE,
    Axis,
    Chart,
    Layer,
    Line,
    Marker,
    Marks,
    chart_svg,
    level,
    round_ticks,
    strokes,
)
from mlflow_conformal.report.trends import Timeline, coverage_chart, time_ticks
from mlflow_conformal.report.view import SeriesView
from mlflow_conformal.stats.metrics.evaluation import Report
from mlflow_conformal.stats.metrics.reliability import Curve, Verdict
from mlflow_conformal.stats.metrics.tally import EDGE_NUDGE
from mlflow_conformal.stats.outcomes import Floats, Task
from mlflow_conformal.text import abridge, compact, exact_percent, shorten, when

_AXIS_NAMES: dict[Task, tuple[str, str]] = {
    "binary": ("Predicted probability", "Observed rate"),
    "multiclass": ("Confidence in the top label", "Accuracy"),
    "regression": ("Nominal coverage", "Achieved coverage"),
}
_OF_PROBABILITIES: dict[Verdict, str] = {
    "over-confident": "The model is surer than the outcomes bear out.",
    "under-confident": "The model is right more often than it claims.",
    "miscalibrated": "The probabilities are off, though not simply too sure or too unsure.",
    "about right": "On average, stated probabilities match what happened.",
    "undecided": "There are too few labelled rows to say.",
}
_OF_INTERVALS: dict[Verdict, str] = {
    "over-confident": "Intervals are too narrow: they cover less than they promise.",
    "under-confident": "Intervals are wider than they need to be.",
    "miscalibrated": "Intervals are too narrow at some levels and too wide at others.",
    "about right": "On average over the levels, intervals cover what they promise.",
    "undecided": "There are too few labelled rows to say.",
}
_ZOOM = 1.25
_ANCHORS = {"start": 0, "middle": 0.5, "end": 1}
_NOTHING = Chart("", Axis(0, 1, []), Axis(0, 1, []), [])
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


def verdict_meaning(verdict: Verdict, task: Task) -> str:
    return (_OF_INTERVALS if task == "regression" else _OF_PROBABILITIES)[verdict]


def why_no_curve(report: Report) -> str:
    if not report.summary.labels.labelled:
        return "No labelled rows yet, so reliability is unknown."
    is_regressor = report.reference.task == "regression"
    lacking = "calibration scores" if is_regressor else "probabilities of known classes"
    return f"Reliability is unknown: it needs {lacking}."


def reliability_chart(report: Report, label: str | None = None) -> Chart:
    """Return the report's curve over that at calibration; ``label`` picks one class of a multiclass model."""
    task = report.reference.task
    now = report.reliability(label=label)
    before = Report(report.reference.summary, report.reference).reliability(label=label)
    stated, observed = _coordinates(now)
    low, high = np.array([point.interval for point in now]).reshape(-1, 2).T
    # A regressor's curve at calibration is the diagonal by construction, where marks would only crowd it.
    marked = _coordinates(() if task == "regression" else before)
    layers: list[Layer] = [
        Line(np.array([0.0, 1.0]), np.array([0.0, 1.0]), style.INK, "Ideal", 0.8, (5, 3)),
        Line(*_coordinates(before), style.GREY, "At calibration" * (task == "regression"), 1.1),
        Marks(*marked, style.GREY, "At calibration", "square", 2.4),
        Line(strokes(stated, stated), strokes(low, high), style.BLUE, width=1),
        Line(stated, observed, style.BLUE),
        Marks(stated, observed, style.BLUE, "Now", radius=2.2 if task == "regression" else 3),
    ]
    ticks = [(share, f"{share:.0%}") for share in ((0, 0.25, 0.5, 0.75, 1) if label is None else (0, 0.5, 1))]
    across, up = _AXIS_NAMES[task if label is None else "binary"]
    counts = [((decile(point.stated) + 0.5) / 10, compact(point.count)) for point in now]
    return Chart(
        f"{up} against {across.lower()}, with 95% intervals",
        Axis(-0.02, 1.02, ticks, across),
        Axis(-0.02, 1.02, ticks, up),
        layers,
        footer=[(0.5, f"{now[0].count:,} at every level")] if task == "regression" and now else counts,
        footer_label="Rows",
    )


def decile(probability: float) -> int:
    """Return which of the ten bins of a probability curve holds a point."""
    return min(int(probability * 10 + EDGE_NUDGE), 9)


def _coordinates(curve: Curve) -> tuple[Floats, Floats]:
    return np.array([point.stated for point in curve]), np.array([point.observed for point in curve])


def reliability_svg(report: Report, title: str) -> str:
    """Return one window's curve as a file of its own, with counts, intervals and the verdict in words."""
    chart, finding = reliability_chart(report), why_no_curve(report)
    if chart.footer:
        verdict = report.verdict
        finding = f"{verdict.capitalize()}. {verdict_meaning(verdict, report.reference.task)}"
    return chart_svg(chart, 480, 330, heading=(abridge(title, 60), finding))


def coverage_png(view: SeriesView) -> bytes:
    """Return coverage over time, with the healthy band, the intervals and the spells of alerts."""
    rate = view.reference.promise.rate
    title = f"{rate.title()} of {abridge(view.title, 50)}"
    if not view.windows:
        return chart_png(_NOTHING, heading=(title, f"No window has closed yet, so {rate} is unknown."))
    as_of = f"As of {when(view.as_of, view.timezone, clock=True, short=True)} {view.timezone}"
    return chart_png(coverage_chart(Timeline.of(view)), heading=(title, as_of))


def reliability_png(report: Report) -> bytes:
    """Return the reliability curve over that at calibration, with counts, intervals and the verdict."""
    chart, heading = reliability_chart(report), ("Reliability", why_no_curve(report))
    if chart.footer:
        verdict = report.verdict
        heading = f"Reliability: {verdict}", verdict_meaning(verdict, report.reference.task)
    return chart_png(chart, 460, 300, heading=heading)


def chart_png(
    chart: Chart, width: int = 616, plot_height: int = 180, *, heading: Sequence[str] = ()
) -> bytes:
    """Return a chart under the lines of ``heading``, a quarter larger than its SVG."""
    from matplotlib.backends.backend_agg import RendererAgg
    from matplotlib.image import imsave

    if not all(map(style.can_draw, [*heading, *(layer.label for layer in chart.legend)])):
        heading = [*heading, style.NO_FONT]
    svg = ElementTree.fromstring(chart_svg(chart, width, plot_height, heading=heading))
    # A figure would take three times as long, and follow the caller's style.
    size = round(_ZOOM * width), round(_ZOOM * int(svg.attrib["height"]))
    canvas = RendererAgg(*size, _ZOOM * 72)  # type: ignore[no-untyped-call]
    pixels = np.asarray(canvas.buffer_rgba())  # type: ignore[no-untyped-call]
    pixels.fill(255)
    for path in svg.iterfind("{*}path"):
        _paint_path(canvas, path)
    for text in svg.iterfind("{*}text"):
        _paint_text(canvas, text)
    imsave(buffer := io.BytesIO(), pixels, format="png", origin="upper", **style.PNG_SETTINGS)
    return buffer.getvalue()


def _paint_path(canvas: Any, element: ElementTree.Element) -> None:
    from matplotlib.colors import to_rgba
    from matplotlib.path import Path
    from matplotlib.transforms import Affine2D

    steps = re.findall(r"([ML])(\S+) ([^ML]+)", element.attrib["d"])
    points = np.array([step[1:] for step in steps], float).reshape(-1, 2)
    path = Path(points, [Path.MOVETO if pen == "M" else Path.LINETO for pen, *_ in steps])
    pen = canvas.new_gc()
    pen.set_snap(False)
    pen.set_foreground(element.get("stroke", "none"))
    pen.set_linewidth(float(element.get("stroke-width", 1)))
    pen.set_capstyle(element.get("stroke-linecap", "butt"))
    if dash := element.get("stroke-dasharray"):
        pen.set_dashes(0, [float(length) for length in dash.split()])
    fill = to_rgba(element.get("fill", "none"), float(element.get("fill-opacity", 1)))
    canvas.draw_path(pen, path, Affine2D().scale(_ZOOM, -_ZOOM).translate(0, canvas.height), fill)


def _paint_text(canvas: Any, element: ElementTree.Element) -> None:
    text = style.drawable(element.text or "")
    # This face is wider than those of browsers, for which the layout is made.
    font = style.font_for(text, 0.94 * float(element.get("font-size", TEXT_SIZE)))
    length = canvas.get_text_width_height_descent(text, font, False)[0]
    x = _ZOOM * float(element.attrib["x"]) - length * _ANCHORS[element.attrib["text-anchor"]]
    y = _ZOOM * float(element.attrib["y"])
    pen = canvas.new_gc()
    pen.set_foreground(element.get("fill", style.MUTED))
    is_turned = "transform" in element.attrib
    canvas.draw_text(pen, *((y, -x) if is_turned else (x, y)), text, font, 90 * is_turned)


def versions_png(
    name: str, stream: str, trends: Mapping[str, Trend], target: float, zone: str, rate: str = "coverage"
) -> bytes:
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
    y = Axis(low, high, round_ticks(low, high, 5, exact_percent))
    where = "" if stream == names.DEFAULT_STREAM else f", stream {shorten(stream, 24)}"
    heading = [f"{rate.title()} of {shorten(name, 36)} across versions{where}"]
    return chart_png(Chart("Coverage of each version", x, y, layers), heading=heading)
