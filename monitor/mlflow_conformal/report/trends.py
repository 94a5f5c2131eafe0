"""Coverage, width and scores, window by window: by time, or by step when rows have no time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, tzinfo
from functools import cached_property
from itertools import groupby
from zoneinfo import ZoneInfo

import numpy as np

from mlflow_conformal import names
from mlflow_conformal.alerts import AlertKind
from mlflow_conformal.report import style
from mlflow_conformal.report.drawing import (
    Areas,
    Axis,
    Chart,
    Layer,
    Line,
    Marker,
    Marks,
    Span,
    Ticks,
    level,
    round_ticks,
    strokes,
)
from mlflow_conformal.report.view import SeriesView, window_name
from mlflow_conformal.series.state import Window, WindowState
from mlflow_conformal.stats.arrays import Bools, Floats
from mlflow_conformal.text import MONTHS, counted, exact_percent, number, percent

_MOST_TICKS = 8
# Bottom first. "No alarm" is not "healthy": the alarm needs some windows to be sure.
_STATES: dict[WindowState, tuple[str, Marker, str]] = {
    "insufficient": ("Too few labels", "cross", style.MUTED),
    "excluded": ("Excluded", "square", style.MUTED),
    "pending": ("Pending", "ring", style.MUTED),
    "over": ("Too high", "up", style.AMBER),
    "under": ("Too low", "down", style.RED),
    "ok": ("No alarm", "dot", style.BLUE),
}
_PARTS: tuple[tuple[str, str, str, Span | None, Marker], ...] = (
    (names.UNCERTAINTY, "Uncertainty", style.GREY, (1.5, 2.0), "square"),
    (names.DISCRIMINATION, "Discrimination", style.BLUE, (5.0, 2.0), "ring"),
    (names.MISCALIBRATION, "Miscalibration", style.PURPLE, None, "dot"),
)


@dataclass(frozen=True)
class Timeline:
    """The edges of a view's one or more windows: in seconds if ``timed``, else in steps."""

    view: SeriesView
    timed: bool
    starts: Floats
    ends: Floats

    @classmethod
    def of(cls, view: SeriesView) -> "Timeline":
        edges = [
            (each.start.timestamp(), each.end.timestamp()) for each in view.windows if each.start and each.end
        ]
        timed = len(edges) == len(view.windows) and edges[-1][1] > edges[0][0]
        if not timed:
            edges = [(each.step - 0.5, each.step + 0.5) for each in view.windows]
        starts, ends = np.array(edges).T
        return cls(view, timed, starts, ends)

    @property
    def centres(self) -> Floats:
        return (self.starts + self.ends) / 2

    @cached_property
    def axis(self) -> Axis:
        low, high = float(self.starts.min()), float(self.ends.max())
        margin = (high - low) / 100
        if self.timed:
            ticks = _time_ticks(low, high, ZoneInfo(self.view.timezone))
            return Axis(low - margin, high + margin, ticks)
        steps = round_ticks(low, high, min(_MOST_TICKS, round(high - low)), "{:,.0f}".format)
        return Axis(low - margin, high + margin, steps, "Window")

    def values(self, metric: str) -> Floats:
        """Return a metric for each window, NaN where it has none."""
        return np.array(
            [window.metrics.get(metric, np.nan) for window in self.view.windows], dtype=np.float64
        )

    def joined(self, values: Floats) -> tuple[Floats, Floats]:
        """Return the points of a line through the windows, broken where windows are missing."""
        gaps = np.flatnonzero(self.starts[1:] - self.ends[:-1] > 0.9 * np.median(self.ends - self.starts)) + 1
        return np.insert(self.centres, gaps, np.nan), np.insert(values, gaps, np.nan)

    def alert_spans(self, *kinds: AlertKind) -> list[Span]:
        """Return the spells of the alerts of some kinds that are about all rows."""
        if not self.timed:
            # One job stamps all its windows alike, so an alert's times do not say which it was about.
            return _steps_in_alarm(self.view.windows, kinds)
        low, high = float(self.starts.min()), float(self.ends.max())
        spans = [
            (_seconds(alert.since), _seconds(alert.until) if alert.until else high)
            for alert in self.view.alerts
            if alert.kind in kinds and alert.segment is None
        ]
        return [
            (max(since, low), min(until, high)) for since, until in spans if until > low and since <= high
        ]


def coverage_chart(timeline: Timeline) -> Chart:
    """Return coverage against the band. Windows with no figure to plot go in a lane under the scale."""
    view, centres = timeline.view, timeline.centres
    states = np.array([window.state for window in view.windows])
    coverage, low, high = map(timeline.values, (names.COVERAGE, names.COVERAGE_LOW, names.COVERAGE_HIGH))
    judged = ~np.isin(states, ("pending", "insufficient")) & ~np.isnan(coverage)
    target = 1 - view.reference.alpha
    scaled = judged if judged.any() else ~np.isnan(coverage)
    x, y = timeline.axis, _coverage_axis([*view.band, target], coverage[scaled], low[scaled], high[scaled])
    plotted = (coverage >= y.low) & (coverage <= y.high)
    whiskers = plotted & ~np.isnan(low + high)
    bars = strokes(centres[whiskers], centres[whiskers]), strokes(low[whiskers], high[whiskers]).clip(*y.span)
    alerts = _alert_layers(timeline.alert_spans("coverage_under"), y)
    # Too much coverage costs only width, and must not look like a broken promise.
    alerts.append(Areas(timeline.alert_spans("coverage_over"), y.span, style.OVER_SPAN, "Over-coverage"))
    lane: list[Layer] = []
    if not plotted.all():
        depth = (y.high - y.low) / 12
        lane = [Areas([x.span], (y.low - 1.5 * depth, y.low - 0.5 * depth), style.GRID)]
        coverage = np.where(plotted, coverage, y.low - depth)
        y = Axis(y.low - 1.5 * depth, y.high, [*y.ticks, (y.low - depth, "n/a")])
    radius = _radius(len(centres))
    layers: list[Layer] = [
        *lane,
        *alerts,
        Areas([x.span], view.band, style.BAND, "Healthy band"),
        Line(*bars, style.WHISKER, width=min(1.4, radius / 2)),
        level(x, target, style.INK, f"Target {exact_percent(target)}"),
        Line(*timeline.joined(np.where(judged, coverage, np.nan)), style.BLUE, width=min(1.4, radius / 2)),
    ]
    for state, (label, shape, colour) in _STATES.items():
        size = radius if state == "ok" else max(2.4, radius * 1.2)
        layers.append(Marks(centres[states == state], coverage[states == state], colour, label, shape, size))
    return Chart("Coverage of each window, with its 95% interval, against the healthy band", x, y, layers)


def with_coverage_hints(chart: Chart, timeline: Timeline) -> Chart:
    """Return the coverage chart with each window's figures under the pointer."""
    zone, hints = timeline.view.timezone, []
    for centre, window in zip(timeline.centres.tolist(), timeline.view.windows, strict=True):
        coverage, labelled = window.metrics.get(names.COVERAGE), window.metrics.get(names.ROWS_LABELLED)
        figure = "no labels" if coverage is None else percent(coverage)
        rows = f" of {counted(labelled, 'row')}" if labelled and coverage is not None else ""
        hints.append((centre, f"{window_name(window, zone)}: {figure}{rows}. {_STATES[window.state][0]}."))
    return replace(chart, hints=hints)


def width_chart(timeline: Timeline) -> Chart | None:
    """Return mean width against that at calibration. It needs no labels, so pending windows count."""
    before = timeline.view.reference.summary.width
    return _metric_chart(
        timeline,
        f"Mean {'set size' if timeline.view.reference.task == 'multiclass' else 'width'} of each window",
        timeline.values(names.WIDTH),
        before.mean if before.count else None,
        timeline.alert_spans("width_drift"),
    )


def score_chart(timeline: Timeline) -> Chart | None:
    """Return the Brier score, or a regressor's interval score, of the windows with enough labels."""
    reference = timeline.view.reference
    regression = reference.task == "regression"
    before = reference.summary.interval_score if regression else reference.summary.brier
    return _metric_chart(
        timeline,
        f"{'Interval' if regression else 'Brier'} score of each window",
        _judged_values(timeline, names.INTERVAL_SCORE if regression else names.BRIER),
        before.mean if before.count else None,
        timeline.alert_spans("calibration_drift"),
    )


def brier_parts_chart(timeline: Timeline) -> Chart | None:
    parts = [_judged_values(timeline, metric) for metric, *_ in _PARTS]
    if np.isnan(parts).all():
        return None
    layers: list[Layer] = []
    for values, (_, label, colour, dash, shape) in zip(parts, _PARTS, strict=True):
        line = Line(*timeline.joined(values), colour, label, min(1.6, _radius(len(values)) * 0.7), dash)
        alone = _alone(line.y)
        layers += [line, Marks(line.x[alone], line.y[alone], colour, shape=shape, radius=2.4)]
    y = _value_axis(0, float(np.nanmax(parts)))
    return Chart("The parts of each window's Brier score", timeline.axis, y, layers)


def _metric_chart(
    timeline: Timeline, description: str, values: Floats, before: float | None, alerts: list[Span]
) -> Chart | None:
    known = ~np.isnan(values)
    if not known.any():
        return None
    # Room for a tenth either way, so that noise is not drawn as a swing.
    usual = float(np.median(values[known])) if before is None else before
    x = timeline.axis
    y = _value_axis(min(values[known].min(), 0.9 * usual), max(values[known].max(), 1.1 * usual))
    radius = _radius(len(values))
    layers: list[Layer] = [
        *_alert_layers(alerts, y),
        Line(*timeline.joined(values), style.BLUE, width=min(1.4, radius * 0.7)),
        Marks(timeline.centres[known], values[known], style.BLUE, description, radius=radius * 0.75),
    ]
    if before is not None:
        layers.append(level(x, before, style.INK, f"At calibration, {number(before)}"))
    return Chart(description, x, y, layers)


def _judged_values(timeline: Timeline, metric: str) -> Floats:
    judged = [window.state not in ("pending", "insufficient") for window in timeline.view.windows]
    return np.where(judged, timeline.values(metric), np.nan)


def _alone(values: Floats) -> Bools:
    """Return which points have no neighbour for a line to reach."""
    known = np.pad(~np.isnan(values), 1)
    alone: Bools = known[1:-1] & ~known[:-2] & ~known[2:]
    return alone


def _alert_layers(spans: list[Span], y: Axis) -> list[Layer]:
    since, until = np.array(spans).reshape(-1, 2).T
    top = np.full(len(spans), y.high)
    return [
        Areas(spans, y.span, style.ALERT_SPAN, "Alert"),
        Line(strokes(since, until), strokes(top, top), style.RED, width=2.5),
    ]


def _radius(windows: int) -> float:
    return round(min(3.2, max(1.5, 22 / windows**0.5)), 1)


def _coverage_axis(levels: list[float], coverage: Floats, low: Floats, high: Floats) -> Axis:
    """Fit the band and every point. An interval may stretch the scale by half, and is cut beyond that."""
    bottom, top = min([*levels, *coverage.tolist()]), max([*levels, *coverage.tolist()])
    reach = max(top - bottom, 0.002)
    bottom = max(np.nanmin(low, initial=bottom), bottom - reach / 2) - reach / 12
    top = min(np.nanmax(high, initial=top), top + reach / 2) + reach / 12
    ticks = round_ticks(max(bottom, 0), min(top, 1), 7, exact_percent)
    return Axis(max(bottom, -reach / 24), min(top, 1 + reach / 24), ticks)


def _value_axis(low: float, high: float) -> Axis:
    margin = (high - low) / 12 or 1.0
    low, high = low - margin if low else 0.0, high + margin
    ticks = round_ticks(max(low, 0), high, 5, "{:,.6g}".format)
    if any("e" in text for _, text in ticks):
        return Axis(low, high, ticks)
    decimals = max(len(text.partition(".")[2]) for _, text in ticks)
    return Axis(low, high, [(at, f"{at:,.{decimals}f}") for at, _ in ticks])


def _seconds(time: str) -> float:
    return datetime.fromisoformat(time).timestamp()


def _steps_in_alarm(windows: Sequence[Window], kinds: Sequence[AlertKind]) -> list[Span]:
    runs = groupby(windows, lambda window: f"coverage_{window.state}" in kinds)
    steps = [[window.step for window in run] for departed, run in runs if departed]
    return [(min(run) - 0.5, max(run) + 0.5) for run in steps]


def _time_ticks(low: float, high: float, zone: tzinfo) -> Ticks:
    """Return ticks at round times on the zone's calendar."""
    from matplotlib import dates

    # Three minutes at least, or the ticks would be seconds apart.
    first, last = (datetime.fromtimestamp(edge, zone) for edge in (low, max(high, low + 180)))
    locator = dates.AutoDateLocator(zone, minticks=3, maxticks=_MOST_TICKS)  # type: ignore[no-untyped-call]
    found = dates.num2date(locator.tick_values(first, last), zone)  # type: ignore[no-untyped-call]
    # A clock time that daylight saving skips falls on the next tick.
    times = list(dict.fromkeys(time for time in found if low <= time.timestamp() <= high)) or [first]
    monthly = len(times) > 1 and all(time.day == 1 and not (time.hour or time.minute) for time in times)
    return [(time.timestamp(), _label(time, monthly=monthly, dated=time == times[0])) for time in times]


def _label(time: datetime, *, monthly: bool, dated: bool) -> str:
    """Matplotlib's own labels would follow the process's locale."""
    month = MONTHS[time.month - 1][:3]
    if monthly:
        return f"{month} {time.year}" if dated or time.month == 1 else month
    if not (time.hour or time.minute):
        return f"{time.day} {month}"
    return f"{time.day} {month} {time:%H:%M}" if dated else f"{time:%H:%M}"
