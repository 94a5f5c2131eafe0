"""Coverage window by window. A mark describes its own window, and shading shows an alert."""

from dataclasses import replace

import numpy as np

from mlflow_conformal import names
from mlflow_conformal.alerts import UNDER
from mlflow_conformal.report import style
from mlflow_conformal.report.breakdown import FEW_ROWS
from mlflow_conformal.report.drawing import (
    Areas,
    Axis,
    Chart,
    Layer,
    Line,
    Marker,
    Marks,
    level,
    round_ticks,
    strokes,
)
from mlflow_conformal.report.trends import UNCORRECTED, Timeline, alert_layers, beside, mark_radius
from mlflow_conformal.report.view import window_name
from mlflow_conformal.series.figures import Mark, window_mark
from mlflow_conformal.stats.arrays import Floats
from mlflow_conformal.text import abridge, counted, exact_percent, percent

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
    levels = [
        *view.band,
        target,
        *near,
        *(each for values, *_ in others for each in values[~np.isnan(values)]),
    ]
    y = _axis(levels, coverage[scaled], low[scaled], high[scaled])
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
    layers += [
        Areas([x.span], view.band, style.BAND, "Healthy band"),
        # Many intervals side by side would close up into a wall in front of the band.
        Line(*bars, style.WHISKER, width=min(thin, round(100 / len(centres), 2))),
        level(x, target, style.INK, f"Target {exact_percent(target)}"),
        *(layer for line in others for layer in beside(timeline, *line)),
        Line(
            *timeline.joined(np.where(provisional & plotted, coverage, np.nan)), style.GREY, "", thin, (2, 2)
        ),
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


def with_hints(chart: Chart, timeline: Timeline) -> Chart:
    """Return the coverage chart with each window's figures under the pointer."""
    view, hints = timeline.view, []
    for centre, window in zip(timeline.centres.tolist(), view.windows, strict=True):
        coverage, labelled = window.figures.get(names.COVERAGE), window.counted
        figure = "no labels" if coverage is None else percent(coverage)
        rows = f" of {counted(labelled, 'row')}" if labelled and coverage is not None else ""
        name = window_name(window, view.timezone) + (f" (step {window.step})" if window.start else "")
        hints.append((centre, f"{name}: {figure}{rows}. {_MARKS[window_mark(window, view.band)][0]}."))
    return replace(chart, hints=hints)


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
    view = timeline.view
    unserved = [
        end
        for end, window in zip(timeline.ends.tolist(), view.windows, strict=True)
        if view.served_from and window.end and window.end <= view.served_from
    ]
    spans = timeline.alert_spans(*UNDER)
    if group := view.alerted_group:
        spans += timeline.alert_spans(*UNDER, segment=group)
    before = [(timeline.axis.low, max(unserved))] if unserved else []
    return [
        Areas(before, y.span, style.UNSERVED_SPAN, "Before it was served"),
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
