"""The report of a series: one HTML file, with no script and no outside request."""

import re
from dataclasses import replace
from datetime import datetime, timedelta
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from markupsafe import Markup, escape

from mlflow_conformal import names, text
from mlflow_conformal.alerts import Alert
from mlflow_conformal.report import pictures, style, trends
from mlflow_conformal.report.chart import Chart, chart_svg
from mlflow_conformal.report.trends import NO_FIGURE, Timeline, coverage_chart
from mlflow_conformal.report.view import ALERT_KIND, FEW_ROWS, Breakdown, SeriesView, breakdowns, window_name
from mlflow_conformal.stats.metrics.evaluation import Report
from mlflow_conformal.stats.metrics.reliability import BrierSplit, split_brier
from mlflow_conformal.stats.metrics.tally import Moments

if TYPE_CHECKING:
    from jinja2 import Template

_CHART_WIDTH = 680
_PHONE_WIDTH = 360
# A figure with its interval, and a date. A browser would break them at their hyphens and spaces.
_UNBROKEN = re.compile(r"\d[\d.]*%? \([\d.]+-[\d.]+\)|\b(?:\d\d? to )?\d\d? [A-Z][a-z]{2,8} \d{4}\b")
# These keep the page under 1 MB, whatever the model.
_TABLES = 20
_TABLE_ROWS = 400
_CLASS_CURVES = 8


def render_page(view: SeriesView) -> str:
    """Return the page. The same view gives the same text."""
    tables = breakdowns(view)
    page = _template().render(
        view=view,
        promise=(promise := view.reference.promise),
        kind_names=ALERT_KIND | ({"width_drift": "Share acted on drifted"} if promise.decides else {}),
        verdict=view.verdict,
        findings=view.findings,
        age=_age(view),
        target=1 - view.reference.alpha,
        moment=partial(text.when, zone=view.timezone, short=True),
        window_name=partial(window_name, zone=view.timezone),
        tables=tables[:_TABLES],
        tables_left_out=len(tables[_TABLES:]),
        rows_per_table=_rows_per_table(tables[:_TABLES]),
        scores=_scores(view),
        pending=[window for window in reversed(view.windows) if not (window.settled or window.excluded)],
        history=view.firing + _resolved(view),
        **_trends(view),
        **_reliability(view, tables),
    )
    return text.showable(page)


@cache
def _template() -> "Template":
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader("mlflow_conformal.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
        optimized=False,
    )
    spellings = (text.percent, text.exact_percent, text.counted, text.points, text.number)
    cuts = (text.compact, text.abridge, text.clip)
    environment.filters |= {each.__name__: each for each in (*spellings, *cuts)}
    environment.filters |= {"whole": "{:,.0f}".format, "along": _along, "unbroken": _unbroken}
    environment.filters["between"] = partial(text.between, dash="\N{EN DASH}")
    environment.globals |= {"names": names, "style": style, "few_rows": FEW_ROWS}
    return environment.get_template("report.html")


def _along(share: float, floor: float) -> str:
    """Return where a share lies on a scale from ``floor`` to 1."""
    return f"{max(share - floor, 0) / (1 - floor):.1%}"


def _svg(chart: Chart, plot_height: int, width: int) -> str:
    return Markup(chart_svg(chart, width, plot_height))


def _at_two_widths(chart: Chart | None, plot_height: int) -> str | None:
    """Return a chart for a desk and one for a phone, since text that is scaled down cannot be read."""
    if chart is None:
        return None
    return Markup('<div class="desk">{}</div><div class="phone">{}</div>').format(
        _svg(chart, plot_height, _CHART_WIDTH), _svg(chart, plot_height, _PHONE_WIDTH)
    )


def _unbroken(sentence: str) -> str:
    return Markup(_UNBROKEN.sub(r'<span class="whole">\g<0></span>', str(escape(sentence))))


def _trends(view: SeriesView) -> dict[str, Any]:
    measured = [window for window in view.windows if names.WIDTH in window.figures]
    is_fixed = view.reference.task == "regression" and view.reference.constant_width
    is_steady = all(abs(each.metrics.get(names.WIDTH_RATIO, 1) - 1) < 1e-4 for each in measured)
    facts = {"latest_width": measured[-1] if measured else None, "width_is_fixed": is_fixed and is_steady}
    if not view.windows:
        return facts | dict.fromkeys(("coverage_chart", "width_chart", "score_chart"))
    timeline = Timeline.of(view)
    coverage = coverage_chart(timeline)
    return facts | {
        "coverage_chart": _at_two_widths(coverage, 180),
        "has_lane": any(label == NO_FIGURE for _, label in coverage.y.ticks),
        "width_chart": None if facts["width_is_fixed"] else _at_two_widths(trends.width_chart(timeline), 90),
        "score_chart": _at_two_widths(trends.score_chart(timeline), 90),
    }


def _reliability(view: SeriesView, tables: list[Breakdown]) -> dict[str, Any]:
    report, task = Report(view.recent, view.reference), view.reference.task
    if not (curve := report.reliability()):
        return {"curve": [], "no_curve": pictures.why_no_curve(report)}
    before = Report(view.reference.summary, view.reference).reliability()
    if task == "regression":
        same = {point.stated: point for point in before}
        shown = [each for each in curve if round(100 * each.stated) in (10, 30, 50, 70, 80, 90, 95, 99)]
        rows = [(point, same.get(point.stated)) for point in shown]
    else:
        same = {pictures.decile(point.stated): point for point in before}
        rows = [(point, same.get(pictures.decile(point.stated))) for point in curve]
    verdict = report.verdict
    return {
        "curve": rows,
        "curve_chart": _svg(pictures.reliability_chart(report), 220, 330),
        "confidence": verdict,
        "verdict_meaning": pictures.verdict_meaning(verdict, task),
        "class_curves": _class_curves(report, tables) if task == "multiclass" else [],
    }


def _class_curves(report: Report, tables: list[Breakdown]) -> list[tuple[str, str]]:
    worst_first = [group.name for table in tables if table.kind == "class" for group in table.groups]
    labels = list(dict.fromkeys([*worst_first, *report.reference.classes]))[:_CLASS_CURVES]
    charts = [pictures.reliability_chart(report, label) for label in labels]
    return [
        (label, _svg(replace(chart, layers=[replace(each, label="") for each in chart.layers]), 120, 330))
        for label, chart in zip(labels, charts, strict=True)
    ]


def _scores(view: SeriesView) -> list[tuple[str, Moments, BrierSplit | None]]:
    """Return the recent Brier or interval score, and that at calibration; nothing without the first."""
    scores: list[tuple[str, Moments, BrierSplit | None]] = []
    periods = [(view.verdict.period or "", view.recent), ("At calibration", view.reference.summary)]
    for when, summary in periods:
        if summary.brier.count:
            scores.append((when, summary.brier, split_brier(summary)))
        elif summary.interval_score.count and not summary.counts.get("unbounded"):
            scores.append((when, summary.interval_score, None))
        else:
            break
    return scores


def _age(view: SeriesView) -> str | None:
    """Return how old the verdict's figures are, if that is over two days and over the time they span."""
    if not (view.verdict.start and view.verdict.end):
        return None
    start, end = map(datetime.fromisoformat, (view.verdict.start, view.verdict.end))
    age = view.as_of - end
    return text.describe_duration(age) if age > max(end - start, timedelta(days=2)) else None


def _rows_per_table(tables: list[Breakdown]) -> int:
    """Return the most rows that any table may have, if all are to fit."""
    left = _TABLE_ROWS
    sizes = sorted(len(table.groups) for table in tables)
    for done, size in enumerate(sizes):
        if size > (share := left // (len(sizes) - done)):
            return share
        left -= size
    return _TABLE_ROWS


def _resolved(view: SeriesView) -> list[Alert]:
    past = [alert for alert in view.alerts if alert.state != "firing"]
    return sorted(past, key=lambda alert: datetime.fromisoformat(alert.since), reverse=True)
