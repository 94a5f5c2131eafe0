"""The pictures that ``train`` logs. Each returns a matplotlib Figure that pyplot does not know of."""

import base64
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from mlflow_conformal.columns.labels import as_series, read_truth
from mlflow_conformal.columns.values import as_numbers
from mlflow_conformal.errors import InputError
from mlflow_conformal.model.conformal import ConformalModel, FromModel
from mlflow_conformal.model.predictions import Predictions, score_truth
from mlflow_conformal.model.thresholds import Cutoffs
from mlflow_conformal.report import style
from mlflow_conformal.stats.metrics.evaluation import Report
from mlflow_conformal.stats.outcomes import COVERAGE, Floats
from mlflow_conformal.text import exact_percent, number, percent

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

__all__ = [
    "class_balance",
    "feature_importance",
    "reliability",
    "reliability_before_after",
    "scores",
    "sorted_predictions",
    "trade",
    "width_against_probability",
    "width_histogram",
]

_MOST_BARS = 20
_MOST_POINTS = 2_000
_BINS = 40
_ROWS_FOR_A_POINT = 20
_MOST_CELLS = 1_000_000


def class_balance(y: Any) -> "Figure":
    """Draw how many rows each class has.

    Example:
        figure = mc.plots.class_balance(y)

    Args:
        y: The labels.
    """
    counts = pd.Series(y).value_counts()
    if counts.empty:
        raise InputError("class_balance needs at least one label, got none.")
    notes = [f"{count:,} ({count / counts.sum():.1%})" for count in counts]
    return _bars("Rows by class", "Rows", list(counts.index), counts.to_numpy(float), notes)


def feature_importance(conformal: ConformalModel) -> "Figure":
    """Draw the base model's own measure of each feature's importance, as shares.

    Example:
        figure = mc.plots.feature_importance(conformal)

    Args:
        conformal: A model whose base is a tree ensemble.
    """
    schema = conformal.spec.schema
    features, importances = schema.names[: schema.n_features], _importances(conformal.base)
    if importances is None or len(importances) != len(features):
        raise InputError(
            f"feature_importance needs a base model with one importance for each feature, as tree ensembles "
            f"have; {type(conformal.base).__name__} has none."
        )
    shares = importances / importances.sum() if importances.any() else importances
    order = np.argsort(-shares, kind="stable")
    notes = [f"{share:.1%}" for share in shares[order]]
    labels = [features[at] for at in order]
    return _bars("Feature importance", "Share of the total", labels, shares[order], notes)


def _importances(base: Any) -> Floats | None:
    if hasattr(base, "get_score"):
        gains = base.get_score(importance_type="total_gain")
        names = base.feature_names or [f"f{i}" for i in range(base.num_features())]
        return np.array([gains.get(name, 0.0) for name in names])
    if hasattr(base, "feature_importance"):
        return np.asarray(base.feature_importance("gain"), float)
    return np.asarray(base.feature_importances_, float) if hasattr(base, "feature_importances_") else None


def scores(conformal: ConformalModel) -> "Figure":
    """Draw the calibration scores, with the pooled threshold ``q`` marked.

    Example:
        figure = mc.plots.scores(conformal)

    Args:
        conformal: The model.
    """
    values, q = conformal.spec.scores, conformal.spec.threshold()
    top = max(float(np.quantile(values, 0.995)), q)
    figure, axes = _axes(
        f"Calibration scores of {len(values):,} rows",
        f"Score ({conformal.score}); the last bar holds all larger ones",
        "Rows",
    )
    shown = np.minimum(values, top)
    axes.hist(shown, _edges(shown), color=style.BLUE)
    pooled = "q" if conformal.method == "split" else "Pooled q"
    axes.axvline(q, color=style.RED, label=f"{pooled} = {q:.4g} at alpha {conformal.alpha:g}")
    return _finish(figure, axes)


def trade(conformal: ConformalModel, X: Any, y: Any) -> "Figure":
    """Draw the promise's rate against its cost as the threshold moves, with the chosen point marked.

    Example:
        figure = mc.plots.trade(conformal, X, y)

    Args:
        conformal: The model.
        X: Rows that it was not fitted on.
        y: Their labels, paired by position.
    """
    return _trade(conformal, FromModel(conformal).predict(X), y)


def _trade(conformal: ConformalModel, said: Predictions, y: Any) -> "Figure":
    spec, promise, cutoffs = conformal.spec, said.scorer.promise, said.cutoffs
    if not isinstance(cutoffs, Cutoffs):
        raise InputError("trade moves one threshold, and method 'kernel' has one for each row.")
    rows = np.random.default_rng(0).permutation(said.rows)[: _MOST_CELLS // max(len(conformal.classes), 10)]
    truth, said = read_truth(y, said.rows, said.classes)[0][rows], said.take(rows)

    def point(shift: float) -> tuple[float, float]:
        outcomes = score_truth(said.at(list(cutoffs.values + shift)), truth)
        counted = np.count_nonzero(outcomes.counted)
        is_shown = counted >= _ROWS_FOR_A_POINT or (counted and not shift)
        return outcomes.forecast.width.mean(), outcomes.covered.sum() / counted if is_shown else np.nan

    # Precision is often of a rare class, so the strictest thresholds lie close together.
    levels = np.linspace(0.5 * bool(promise.side), 0.995, 80) ** (3 if promise.name == "precision" else 1)
    shifts = np.quantile(spec.scores, levels) - spec.threshold()
    (cost, rate), spell = point(0.0), percent if promise.decides else number
    rates = promise.rate.title()
    figure, axes = _axes(f"{rates} against its cost, on {said.rows:,} rows", promise.cost.capitalize(), rates)
    axes.plot(*np.transpose([point(each) for each in np.union1d(shifts, [0.0])]), color=style.BLUE)
    axes.axhline(
        1 - cutoffs.alpha, color=style.GREY, ls="--", label=f"Target {exact_percent(1 - cutoffs.alpha)}"
    )
    axes.scatter(cost, rate, color=style.RED, zorder=3, label=f"Chosen: {percent(rate)} at {spell(cost)}")
    if promise.name == "precision" and 0 < cost < 0.2:
        axes.set_xlim(0, 5 * cost)
    for axis in (axes.yaxis, axes.xaxis)[: 1 + promise.decides]:
        axis.set_major_formatter(lambda share, _: exact_percent(share))
    return _finish(figure, axes)


def sorted_predictions(predictions: pd.DataFrame, y: Any = None) -> "Figure":
    """Draw a binary or regression model's predictions in rising order, with their band.

    Example:
        figure = mc.plots.sorted_predictions(conformal.predict(X))

    Args:
        predictions: The output of ``predict``.
        y: A regression's true values, paired by position, to draw as well.
    """
    centre = "probability" if "probability" in predictions else "prediction"
    point, lower, upper = _columns(predictions, (centre, "lower", "upper"), "sorted_predictions")
    rows = np.argsort(point, kind="stable")[_thinned(len(point))]
    place = np.linspace(0, 100, len(rows))
    figure, axes = _axes(
        "Sorted predictions with their intervals", "Rows, in rising order (%)", centre.title()
    )
    axes.fill_between(place, lower[rows], upper[rows], color=style.BLUE, alpha=0.2, lw=0, label="Interval")
    axes.plot(place, point[rows], color=style.BLUE, label=centre.title(), zorder=3)
    if y is not None and centre == "prediction":
        truth = as_numbers(as_series(y, len(point), "y"))[rows]
        missed = (truth < lower[rows]) | (truth > upper[rows])
        for chosen, colour, label in ((~missed, style.GREY, "Covered"), (missed, style.RED, "Missed")):
            axes.scatter(place[chosen], truth[chosen], s=4, color=colour, lw=0, label=label)
    return _finish(figure, axes)


def width_against_probability(predictions: pd.DataFrame) -> "Figure":
    """Draw each row's width against its probability, or for regression against its prediction.

    Example:
        figure = mc.plots.width_against_probability(conformal.predict(X))

    Args:
        predictions: The output of ``predict``.
    """
    centre = "probability" if "probability" in predictions else "prediction"
    point, width = _columns(predictions, (centre, "width"), "width_against_probability")
    rows = np.argsort(point, kind="stable")[_thinned(len(point))]
    figure, axes = _axes(f"Width against {centre}", centre.title(), "Width")
    axes.scatter(point[rows], width[rows], s=8, color=style.BLUE, alpha=0.5, lw=0)
    axes.set_ylim(0, 1.05 * float(np.max(width, where=np.isfinite(width), initial=0)) or 1)
    return _finish(figure, axes)


def width_histogram(
    predictions: pd.DataFrame, *, limit: float = 0.3, min_probability: float = 0.5
) -> "Figure":
    """Draw the widths of a binary model's likely positives, with ``limit`` marked.

    Example:
        figure = mc.plots.width_histogram(conformal.predict(X), limit=0.2)

    Args:
        predictions: The output of ``predict``.
        limit: The width to mark.
        min_probability: The least probability of a likely positive.
    """
    probability, width = _columns(predictions, ("probability", "width"), "width_histogram")
    likely = width[probability >= min_probability]
    title = f"Width of {len(likely):,} likely positives (probability {min_probability:g} or more)"
    figure, axes = _axes(title, "Width", "Rows")
    axes.hist(likely, np.linspace(0, 1, _BINS + 1).tolist(), color=style.BLUE)
    axes.axvline(limit, color=style.RED, label=f"Limit {limit:g}: {np.sum(likely <= limit):,} rows within it")
    axes.set_ylim(bottom=0)
    axes.locator_params(axis="y", integer=True)
    return _finish(figure, axes)


def reliability(report: Report) -> "Figure":
    """Draw observed against stated probability; for regression, achieved against nominal coverage.

    Example:
        figure = mc.plots.reliability(mc.evaluate(conformal, X, y))

    Args:
        report: What ``evaluate`` returned.
    """
    return _reliability(f"Reliability: {report.verdict}", [("Observed", style.BLUE, report)])


def reliability_before_after(conformal: ConformalModel) -> "Figure":
    """Draw reliability before and after recalibration, out of sample on the calibration rows.

    Example:
        figure = mc.plots.reliability_before_after(mc.calibrate(model, X_cal, y_cal, recalibration="platt"))

    Args:
        conformal: A classifier that was calibrated with ``recalibration``.
    """
    change, reference = conformal.spec.recalibration, conformal.spec.reference
    if change is None:
        raise InputError("reliability_before_after needs a model that was calibrated with recalibration.")
    curves = [
        ("Before", style.AMBER, Report(change.before, reference)),
        (f"After ({change.method})", style.BLUE, Report(change.after, reference)),
    ]
    return _reliability("Reliability before and after recalibration", curves)


def _reliability(title: str, curves: Sequence[tuple[str, str, Report]]) -> "Figure":
    regression = curves[0][2].reference.task == "regression"
    labels = (
        ("Nominal coverage", "Achieved coverage") if regression else ("Stated probability", "Observed rate")
    )
    figure, axes = _axes(title, *labels, height=4.6)
    axes.plot([0, 1], [0, 1], color=style.GREY, ls="--", lw=1, label="Perfect")
    for label, colour, report in curves:
        points = report.reliability()
        stated, observed = [each.stated for each in points], [each.observed for each in points]
        low, high = np.reshape([each.interval for each in points], (-1, 2)).T
        axes.vlines(stated, low, high, color=colour, alpha=0.5, lw=1)
        axes.plot(stated, observed, color=colour, marker="o", ms=4, label=f"{label}, with 95% intervals")
    return _finish(figure, axes)


def _columns(predictions: pd.DataFrame, wanted: Sequence[str], picture: str) -> list[Floats]:
    if missing := [name for name in wanted if name not in predictions]:
        raise InputError(f"{picture} needs the columns {', '.join(wanted)}; {missing[-1]!r} is missing.")
    return [predictions[name].to_numpy(float, na_value=np.nan) for name in wanted]


def _thinned(count: int) -> Any:
    return np.linspace(0, count - 1, min(count, _MOST_POINTS)).astype(np.int64)


def _edges(values: Floats) -> list[float]:
    low, high = float(values.min()), float(values.max())
    pad = 0.5 * max(abs(high), 1e-3) if high - low <= 1e-9 * abs(high) else 0.0
    return [float(edge) for edge in np.linspace(low - pad, high + pad, _BINS + 1)]


def _axes(title: str, x: str, y: str, *, height: float = 3.6) -> tuple["Figure", "Axes"]:
    """Return a figure and its axes, with the look that all pictures share."""
    figure = style.new_figure(height=height)
    axes = figure.add_subplot()
    axes.set_facecolor("white")
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(style.GREY)
    axes.tick_params(colors=style.MUTED, labelsize=style.FONT_SIZE, labelfontfamily=style.FONT, length=3)
    axes.grid(True, axis="y", color=style.GRID)
    for label in (axes.xaxis.label, axes.yaxis.label):
        label.set(color=style.MUTED, fontsize=style.FONT_SIZE, fontfamily=style.FONT)
    axes.set_title(title, loc="left", color=style.INK, fontsize=style.FONT_SIZE + 2, fontfamily=style.FONT)
    axes.set(xlabel=x, ylabel=y)
    figure.subplots_adjust(left=0.11, right=0.97, top=1 - 0.4 / height, bottom=0.55 / height)
    return figure, axes


def _bars(title: str, x: str, labels: Sequence[object], values: Floats, notes: Sequence[str]) -> "Figure":
    if len(values) > _MOST_BARS:
        title = f"{title}: the largest {_MOST_BARS} of {len(values):,}"
    shown = [style.plain(str(label), 32) for label in labels[:_MOST_BARS]]
    if not all(style.can_draw(str(label)) for label in labels[:_MOST_BARS]):
        x = f"{x}. {style.NO_FONT}"
    figure, axes = _axes(title, x, "", height=1.3 + 0.24 * len(shown))
    bars = axes.barh(range(len(shown)), values[:_MOST_BARS], color=style.BLUE)
    axes.bar_label(bars, notes[:_MOST_BARS], padding=3, color=style.MUTED, fontsize=style.FONT_SIZE)
    axes.set_yticks(range(len(shown)), shown, fontproperties=style.font_for("".join(shown)))
    axes.set(ylim=(len(shown) - 0.4, -0.6), xlim=(0, 1.3 * values.max() or 1))
    axes.grid(False)
    figure.subplots_adjust(left=0.05 + 0.0105 * max(map(len, shown)))
    return figure


def _finish(figure: "Figure", axes: "Axes") -> "Figure":
    if axes.get_legend_handles_labels()[0]:
        axes.legend(fontsize=style.FONT_SIZE, edgecolor=style.GRID, labelcolor=style.INK, markerscale=1.5)
    return figure


def pictures(conformal: ConformalModel, report: Report, said: Predictions, y: Any) -> dict[str, bytes]:
    """Return, as PNG by name, every picture that suits a model and its predictions for labelled rows."""
    figures = {"scores": scores(conformal), "reliability": reliability(report)}
    if conformal.spec.recalibration is not None:
        figures["reliability_before_after"] = reliability_before_after(conformal)
    if said.scorer.promise != COVERAGE and isinstance(said.cutoffs, Cutoffs):
        figures["trade"] = _trade(conformal, said, y)
    if said.scorer.promise == COVERAGE and conformal.task != "multiclass":
        served = said.forecast()
        predictions = pd.DataFrame({"lower": served.lower, "upper": served.upper, "width": served.width})
        if served.probabilities is None:
            predictions["prediction"] = served.point
        else:
            predictions["probability"] = served.probabilities[:, 1]
        figures["sorted_predictions"] = sorted_predictions(predictions, y)
        figures["width_against_probability"] = width_against_probability(predictions)
        if conformal.task == "binary":
            settings = conformal.spec.options
            given = {key: settings[key] for key in ("limit", "min_probability") if settings[key] is not None}
            figures["width_histogram"] = width_histogram(predictions, **given)
    return {name: style.png(figure) for name, figure in figures.items()}


def scores_html(conformal: ConformalModel) -> str:
    picture = base64.b64encode(style.png(scores(conformal))).decode()
    return f'<img alt="The calibration scores and their threshold" src="data:image/png;base64,{picture}">'
