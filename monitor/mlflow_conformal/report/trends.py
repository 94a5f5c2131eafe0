"""Coverage, width and scores window by window: by time, or by step when rows have no time."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, tzinfo
from functools import cached_property
from itertools import groupby
from zoneinfo import ZoneInfo

import numpy as np

from mlflow_conformal import names
from mlflow_conformal.alerts import UNDER, AlertKind
from mlflow_conformal.report import style
from mlflow_conformal.report.chart import (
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
from mlflow_conformal.report.view import FEW_ROWS, SeriesView
from mlflow_conformal.series.state import Window
from mlflow_conformal.series.status import Mark, window_mark
from mlflow_conformal.stats.outcomes import Floats
from mlflow_conformal.text import MONTHS, abridge, exact_percent, number

UNCORRECTED = "Without correction"
_MOST_TICKS = 8
_MOST_STEPS = 10
NO_FIGURE = "n/a"
# With more windows, their marks cover the band, so its edges are drawn over them.
_CROWDED = 120
# Bottom first.
_MARKS: dict[Mark, tuple[str, Marker, str]] = {
    "insufficient": ("Too few labels", "cross", style.MUTED),
    "excluded": ("Excluded", "square", style.MUTED),
    "pending": ("Pending", "ring", style.MUTED),
    "unclear": ("Could be chance", "dot", style.GREY),
    "high": ("Too high", "up", style.AMBER),
    "low": ("Too low", "down", style.RED),
    "ok": ("In the band", "dot", style.BLUE),
}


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
            ticks = time_ticks(low, high, ZoneInfo(self.view.timezone))
            return Axis(low - margin, high + margin, ticks)
        steps = round_ticks(low, high, min(_MOST_TICKS, round(high - low)), "{:,.0f}".format)
        return Axis(low - margin, high + margin, steps, "Step")

    @property
    def steps(self) -> Ticks:
        """Some windows' steps, by which MLflow's own charts number them."""
        first, last = self.view.windows[0].step, self.view.windows[-1].step
        places = dict(zip((each.step for each in self.view.windows), self.centres.tolist(), strict=True))
        ticks = round_ticks(first - 0.5, last + 0.5, min(_MOST_STEPS, last - first + 1), "{:.0f}".format)
        return [(places[round(at)], text) for at, text in ticks if at.is_integer() and round(at) in places]

    def values(self, metric: str) -> Floats:
        """Return a metric for each window, NaN where it has none."""
        return np.array([each.figures.get(metric, np.nan) for each in self.view.windows], np.float64)

    def joined(self, values: Floats) -> tuple[Floats, Floats]:
        """Return the points of a line through the windows, broken where windows are missing."""
        gaps = np.flatnonzero(self.starts[1:] - self.ends[:-1] > 0.9 * np.median(self.ends - self.starts)) + 1
        return np.insert(self.centres, gaps, np.nan), np.insert(values, gaps, np.nan)

    def alert_spans(self, *kinds: AlertKind, segment: tuple[str, str] | None = None) -> list[Span]:
        """Return the spells of the alerts of some kinds that are about one ``segment``, or all rows."""
        if not self.timed:
            # One job stamps all its windows alike, so an alert's times do not say which it was about.
            return [] if segment else _steps_in_alarm(self.view.windows, kinds)
        low, high = float(self.starts.min()), float(self.ends.max())
        spans = [
            (_seconds(alert.since), _seconds(alert.until) if alert.until else high)
            for alert in self.view.alerts
            if alert.kind in kinds and alert.segment == segment
        ]
        return [
            (max(since, low), min(until, high)) for since, until in spans if until > low and since <= high
        ]


def width_chart(timeline: Timeline) -> Chart | None:
    """Return mean width against that at calibration. It needs no labels, so pending windows count."""
    before, price = timeline.view.reference.summary.width, timeline.values(names.ADAPT_WIDTH_RATIO)
    return _metric_chart(
        timeline,
        f"{timeline.view.cost.capitalize()} of each window",
        timeline.values(names.WIDTH),
        before.mean if before.count else None,
        timeline.alert_spans("width_drift"),
        timeline.values(names.WIDTH) / np.where(price > 0, price, np.nan),
    )


def score_chart(timeline: Timeline) -> Chart | None:
    """Return the Brier score, or a regressor's interval score, of the windows with enough labels."""
    reference = timeline.view.reference
    regression = reference.task == "regression"
    before = reference.summary.interval_score if regression else reference.summary.brier
    judged = [window.state not in ("pending", "insufficient", "excluded") for window in timeline.view.windows]
    return _metric_chart(
        timeline,
        f"{'Interval' if regression else 'Brier'} score of each window",
        np.where(judged, timeline.values(names.INTERVAL_SCORE if regression else names.BRIER), np.nan),
        before.mean if before.count else None,
        timeline.alert_spans("calibration_drift"),
    )


def _metric_chart(
    timeline: Timeline,
    description: str,
    values: Floats,
    before: float | None,
    alerts: list[Span],
    uncorrected: Floats | None = None,
) -> Chart | None:
    known = ~np.isnan(values)
    if not known.any():
        return None
    # Room for a tenth either way, so that noise is not drawn as a swing.
    usual = float(np.median(values[known])) if before is None else before
    x = timeline.axis
    drawn = values if uncorrected is None else np.append(values, uncorrected)
    y = _value_axis(min(np.nanmin(drawn), 0.9 * usual), max(np.nanmax(drawn), 1.1 * usual))
    radius = mark_radius(len(values))
    layers: list[Layer] = [
        *alert_layers(alerts, y),
        *([] if uncorrected is None else beside(timeline, uncorrected, style.AMBER, UNCORRECTED)),
        Line(*timeline.joined(values), style.BLUE, width=min(1.4, radius * 0.7)),
        Marks(timeline.centres[known], values[known], style.BLUE, description, radius=radius * 0.75),
    ]
    if before is not None:
        layers.append(level(x, before, style.INK, f"At calibration, {number(before)}"))
    return Chart(description, x, y, layers)


def beside(timeline: Timeline, y: Floats, colour: str, label: str) -> list[Layer]:
    """Return a second line for a chart; nothing if it has no value."""
    if np.isnan(y).all():
        return []
    line = Line(*timeline.joined(y), colour, label, min(1.6, mark_radius(len(y)) * 0.7))
    # A point with no neighbour for the line to reach needs a mark.
    known = np.pad(~np.isnan(line.y), 1)
    alone = known[1:-1] & ~known[:-2] & ~known[2:]
    return [line, Marks(line.x[alone], line.y[alone], colour, radius=2.4)]


def alert_layers(spans: list[Span], y: Axis) -> list[Layer]:
    since, until = np.array(spans).reshape(-1, 2).T
    top = np.full(len(spans), y.high)
    return [
        Areas(spans, y.span, style.ALERT_SPAN, "Alert"),
        Line(strokes(since, until), strokes(top, top), style.RED, width=2.5),
    ]


def mark_radius(windows: int) -> float:
    return round(min(3.2, max(1.5, 22 / windows**0.5)), 1)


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


def time_ticks(low: float, high: float, zone: tzinfo) -> Ticks:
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


def coverage_chart(timeline: Timeline) -> Chart:
    """Return coverage against the band. Windows with no figure to plot go in a lane under the scale."""
    view, centres, x = timeline.view, timeline.centres, timeline.axis
    marks = np.array([window_mark(window, view.band) for window in view.windows])
    coverage, low, high = map(timeline.values, (names.COVERAGE, names.COVERAGE_LOW, names.COVERAGE_HIGH))
    judged = ~np.isin(marks, ("pending", "insufficient", "excluded"))
    # A provisional figure of a few rows may be wild, and would flatten the scale.
    provisional = (marks == "pending") & (timeline.values(names.ROWS_LABELLED) >= FEW_ROWS)
    scaled = (judged | provisional if (judged | provisional).any() else True) & ~np.isnan(coverage)
    others = [
        (np.where(scaled, values, np.nan), colour, label) for values, colour, label in _other_lines(timeline)
    ]
    target = 1 - view.reference.alpha
    limit = timeline.values(names.BUDGET_LIMIT)
    # In a series' first days the limit is far down, and would flatten the scale.
    near = limit[limit > target - 4 * (target - view.band[0])].tolist()
    drawn = [each for values, *_ in others for each in values[~np.isnan(values)]]
    y = _axis([*view.band, target, *near, *drawn], coverage[scaled], low[scaled], high[scaled])
    floor = y.low
    plotted = (coverage >= y.low) & (coverage <= y.high)
    whiskers = plotted & ~np.isnan(low + high)
    bars = strokes(centres[whiskers], centres[whiskers]), strokes(low[whiskers], high[whiskers]).clip(*y.span)
    layers = _shading(timeline, y)
    if not plotted.all():
        depth = (y.high - y.low) / 12
        layers.append(Areas([x.span], (y.low - 1.5 * depth, y.low - 0.5 * depth), style.GRID))
        coverage = np.where(plotted, coverage, y.low - depth)
        y = Axis(y.low - 1.5 * depth, y.high, [*y.ticks, (y.low - depth, NO_FIGURE)])
    radius = mark_radius(len(centres))
    thin = min(1.4, radius / 2)
    pending = np.where(provisional & plotted, coverage, np.nan)
    layers += [
        Areas([x.span], view.band, style.BAND, "Healthy band"),
        # Many intervals side by side would close up into a wall in front of the band.
        Line(*bars, style.WHISKER, width=min(thin, round(100 / len(centres), 2))),
        level(x, target, style.INK, f"Target {exact_percent(target)}"),
        *(layer for line in others for layer in beside(timeline, *line)),
        Line(*timeline.joined(pending), style.GREY, "", thin, (2, 2)),
        Line(*timeline.joined(np.where(judged, coverage, np.nan)), style.BLUE, width=thin),
    ]
    for mark, (label, shape, colour) in _MARKS.items():
        size = radius if shape == "dot" else max(2.4, radius * 1.2)
        layers.append(Marks(centres[marks == mark], coverage[marks == mark], colour, label, shape, size))
    if len(centres) > _CROWDED:
        layers += [Line(np.array(x.span), np.array([edge, edge]), style.INK, width=0.8) for edge in view.band]
    layers += _budget(timeline, floor)
    rate = view.reference.promise.rate.title()
    description = f"{rate} of each window, with its 95% interval, against the healthy band"
    return Chart(description, x, y, layers, timeline.steps if timeline.timed else (), "Step")


def _budget(timeline: Timeline, floor: float) -> list[Layer]:
    """Return the coverage of the 28 days up to each window, and its limit, where they are on the scale."""
    span = "28 days" if timeline.timed else "28 windows"
    lines = (
        (names.BUDGET_LIMIT, style.RED, f"Limit for {span}", 1.2, (2.0, 2.0)),
        (names.BUDGET_COVERAGE, style.INK, f"Last {span}", 1.8, None),
    )
    return [
        Line(*timeline.joined(np.where(values >= floor, values, np.nan)), colour, label, width, dash)
        for metric, colour, label, width, dash in lines
        if np.count_nonzero((values := timeline.values(metric)) >= floor) > 1
    ]


def _other_lines(timeline: Timeline) -> list[tuple[Floats, str, str]]:
    """Return coverage without correction, and that of a group which the verdict is about."""
    lines = [(timeline.values(names.ADAPT_FROZEN_COVERAGE), style.AMBER, UNCORRECTED)]
    if group := timeline.view.alerted_group:
        is_class = group[0] not in timeline.view.recent.by_segment
        metric = names.class_coverage(group[1]) if is_class else names.segment_coverage(*group)
        lines.append((timeline.values(metric), style.PURPLE, f"Only {abridge('='.join(group), 36)}"))
    return lines


def _shading(timeline: Timeline, y: Axis) -> list[Layer]:
    spans = timeline.alert_spans(*UNDER)
    if group := timeline.view.alerted_group:
        spans += timeline.alert_spans(*UNDER, segment=group)
    return [
        *alert_layers(spans, y),
        # Too much coverage costs only width, and must not look like a broken promise.
        Areas(timeline.alert_spans("coverage_over"), y.span, style.OVER_SPAN, "Alert: too high"),
    ]


def _axis(levels: list[float], coverage: Floats, low: Floats, high: Floats) -> Axis:
    """Fit the band and every point. An interval may stretch the scale by half, and is cut beyond that."""
    bottom, top = min([*levels, *coverage.tolist()]), max([*levels, *coverage.tolist()])
    reach = max(top - bottom, 0.002)
    bottom = max(np.nanmin(low, initial=bottom), bottom - reach / 2) - reach / 12
    top = min(np.nanmax(high, initial=top), top + reach / 2) + reach / 12
    ticks = round_ticks(max(bottom, 0), min(top, 1), 7, exact_percent)
    return Axis(max(bottom, -reach / 24), min(top, 1 + reach / 24), ticks)
