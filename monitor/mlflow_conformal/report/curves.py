"""The reliability curve, now against calibration, and what it means."""

import numpy as np

from mlflow_conformal.report import style
from mlflow_conformal.report.drawing import Axis, Chart, Layer, Line, Marks, strokes
from mlflow_conformal.report.svg import chart_svg
from mlflow_conformal.stats.arrays import Floats, Task
from mlflow_conformal.stats.metrics.evaluation import Report
from mlflow_conformal.stats.metrics.histogram import EDGE_NUDGE
from mlflow_conformal.stats.metrics.reliability import Curve, Verdict
from mlflow_conformal.text import abridge, compact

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


def verdict_meaning(verdict: Verdict, task: Task) -> str:
    return (_OF_INTERVALS if task == "regression" else _OF_PROBABILITIES)[verdict]


def why_no_curve(report: Report) -> str:
    if not report.summary.labels.labelled:
        return "No labelled rows yet, so reliability is unknown."
    lacking = (
        "calibration scores" if report.reference.task == "regression" else "probabilities of known classes"
    )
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
    chart = reliability_chart(report)
    if chart.footer:
        verdict = report.verdict
        finding = f"{verdict.capitalize()}. {verdict_meaning(verdict, report.reference.task)}"
    else:
        finding = why_no_curve(report)
    return chart_svg(chart, 480, 330, heading=(abridge(title, 60), finding))
