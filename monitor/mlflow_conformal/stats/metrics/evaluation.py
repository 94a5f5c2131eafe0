"""The facts that a summary holds, by name."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from mlflow_conformal import names
from mlflow_conformal.errors import InputError
from mlflow_conformal.stats.metrics import reliability
from mlflow_conformal.stats.metrics.reliability import Binning, Curve, Verdict, area_under_curve, split_brier
from mlflow_conformal.stats.metrics.summary import Reference, Summary
from mlflow_conformal.stats.metrics.tally import Histogram, Tally, Weights
from mlflow_conformal.stats.outcomes import Bools
from mlflow_conformal.text import Displayed, counted, exact_percent, with_interval

_MANY_CLASSES, _WORST_CLASSES = 50, 10
_MANY_EMPTY = 0.02
_COUNTED_WHEN_PRESENT = {
    "unseen_category": names.ROWS_UNSEEN_CATEGORY,
    "unpredictable": names.ROWS_UNPREDICTABLE,
    "pooled": names.ROWS_POOLED,
    "crossed": names.ROWS_CROSSED,
    "unbounded": names.ROWS_UNBOUNDED,
}
_UNKNOWN_LABEL = {
    "recall": "so no part in recall",
    **dict.fromkeys(("precision", "accuracy"), "so a miss if acted on"),
}
_COUNT_NOTES = {
    "unseen_category": "a category unseen at calibration, or rare there.",
    "pooled": "the pooled threshold, for a group that was too small or unseen at calibration.",
    "crossed": "crossed bounds, which count as an empty interval.",
    "unbounded": "an infinite interval, so width is undefined.",
}


def width_quantile(widths: Histogram, share: float) -> float:
    """Return a quantile of width to within 1.1%; exactly, where widths take a few distinct values."""
    count, total = widths.sums.T[:2]
    step = np.searchsorted(np.cumsum(count), share * count.sum() - 1e-9)
    return float(total[step] / count[step])


def coverage_by_width(widths: Histogram) -> dict[str, Tally]:
    """Return a tally for each quarter of the rows by width, named by its range of widths."""
    if not len(widths):
        return {}
    count, total = widths.sums.T[:2]
    quarters = (4 * (np.cumsum(count) - count / 2) / count.sum()).astype(np.int64)
    tallies: dict[str, Tally] = {}
    for quarter in np.unique(quarters):
        steps = quarters == quarter
        ends = dict.fromkeys(f"{width:.4g}" for width in (total / count)[steps][[0, -1]])
        name = " to ".join(ends)
        tallies[name] = tallies.get(name, Tally()) + tally_of_steps(widths, steps)
    return tallies


def tally_of_steps(widths: Histogram, steps: Bools) -> Tally:
    """Return the tally of some steps of width. Weighted rows are counted by what they are worth."""
    rows, _, labelled, covered = widths.sums[steps].sum(axis=0).tolist()
    sums = rows, labelled, covered
    whole = all(each.is_integer() for each in sums)
    return Tally(round(rows), round(labelled), round(covered), None if whole else Weights(sums, sums))


@dataclass(frozen=True, repr=False)
class Report(Displayed):
    """How a model did on some rows. A figure that is undefined for them is left out of ``metrics``."""

    summary: Summary
    reference: Reference

    @cached_property
    def metrics(self) -> dict[str, float]:
        return label_free_metrics(self.summary, self.reference) | label_metrics(self.summary, self.reference)

    @property
    def verdict(self) -> Verdict:
        """Whether the model's stated confidence matches what happened; not whether coverage meets its target.

        A classifier is judged on its probabilities, and a regressor on its intervals at all nominal levels.
        The answer is ``about right``, ``over-confident``, ``under-confident``, ``miscalibrated`` (it errs
        both ways) or ``undecided`` (too few labels).
        """
        if self.reference.task == "regression":
            return reliability.coverage_verdict(self.reliability(), self.reference.size)
        binary = self.reference.task == "binary"
        return reliability.probability_verdict(self.summary.confidence, binary=binary)

    def reliability(self, *, bins: int = 10, binning: Binning = "uniform", label: object = None) -> Curve:
        """Return the reliability curve. For regression it is achieved against nominal coverage.

        Args:
            bins: How many points a classifier's curve has at most.
            binning: ``uniform`` gives bins of equal width, and ``quantile`` bins of equal counts.
            label: The class that the curve is of; by default the positive class, or each row's top label.
        """
        if self.reference.task == "regression":
            return reliability.coverage_curve(self.summary.levels)
        histogram, classes = self.summary.confidence, self.reference.classes
        if label is not None:
            if self.reference.task == "binary" or str(label) not in classes:
                raise InputError(f"label must be a class of a multiclass model, got {label!r} for {classes}.")
            histogram = reliability.class_histogram(self.summary.per_class, classes.index(str(label)))
        return reliability.probability_curve(histogram, bins=bins, binning=binning)

    @property
    def notes(self) -> list[str]:
        """What a reader should know before trusting the figures."""
        counts = self.summary.counts
        shown = ", ".join(map(repr, self.summary.unknown_labels))
        effect = _UNKNOWN_LABEL.get(self.reference.promise.name, "so a miss")
        texts = {**_COUNT_NOTES, "unknown_label": f"a label that the model never knew ({shown}), {effect}."}
        notes = [
            f"{counted(counts[flag], 'row has', 'rows have')} {text}"
            for flag, text in texts.items()
            if counts.get(flag)
        ]
        empty = self.summary.by_set_size.get("0", Tally()).weight / (self.summary.total.weight or 1)
        if empty > _MANY_EMPTY and not self.reference.promise.decides:
            notes.append(f"{empty:.1%} of the sets are empty; under the score aps, none would be.")
        if (total := self.summary.total).weights and total.labelled:
            notes.append(
                f"The figures are weighted. For intervals and alarms, the {total.labelled:,} labelled rows "
                f"are worth {total.evidence[1]:,.0f}."
            )
        elif total.rows and not total.weights and self.reference.summary.is_weighted:
            notes.append("The model was calibrated with weights, and each of these rows counts once.")
        return notes

    def _headline(self) -> str:
        total, promise = self.summary.total, self.reference.promise
        rate, rows = promise.rate.capitalize(), counted(total.labelled, promise.row)
        if total.coverage is None:
            return f"{rate} is unknown, on {rows}."
        return (
            f"{rate} is {with_interval(total.coverage, total.interval)} against a target of "
            f"{exact_percent(self.reference.target)}, on {rows}. Reliability: {self.verdict}."
        )

    def _picture(self) -> str:
        from mlflow_conformal.report.pictures import reliability_svg

        return reliability_svg(self, "Reliability")

    def to_dict(self) -> dict[str, Any]:
        return {
            "metrics": dict(self.metrics),
            "verdict": self.verdict,
            "reliability": [asdict(point) for point in self.reliability()],
            "coverage_by": coverage_tables(self.summary, self.reference),
            "notes": self.notes,
        }


def coverage_tables(summary: Summary, reference: Reference) -> dict[str, Any]:
    """Return coverage, with its count and interval, by class, by width or set size, and by segment."""
    tables = {"class": _table(summary.by_class)}
    if not reference.promise.decides:
        sizes = dict(sorted(summary.by_set_size.items(), key=lambda item: int(item[0])))
        tables["set_size" if sizes else "width"] = _table(sizes or coverage_by_width(summary.widths))
    return {**tables, "segment": {column: _table(tallies) for column, tallies in summary.by_segment.items()}}


def _table(tallies: Mapping[str, Tally]) -> dict[str, dict[str, float]]:
    return {
        name: {"labelled": each.labelled, "coverage": each.coverage}
        | dict(zip(("low", "high"), each.interval, strict=True))
        for name, each in tallies.items()
        if each.coverage is not None
    }


def label_free_metrics(summary: Summary, reference: Reference) -> dict[str, float]:
    """Return the figures that are known as soon as the predictions are."""
    rows, counts = summary.total.rows, summary.counts
    metrics: dict[str, float | None] = {names.ROWS: rows}
    metrics |= {name: counts[flag] for flag, name in _COUNTED_WHEN_PRESENT.items() if counts.get(flag)}
    if reference.promise.decides:
        return _defined(metrics | {names.ACT_SHARE: summary.width.mean if rows else None})
    if rows and not counts.get("unbounded"):
        metrics |= _width_metrics(summary, reference.summary)
    if sizes := summary.by_set_size:
        weight = summary.total.weight
        metrics[names.SET_SIZE] = sum(int(size) * tally.weight for size, tally in sizes.items()) / weight
        metrics[names.EMPTY_SHARE] = sizes.get("0", Tally()).weight / weight
        if reference.classes:
            metrics[names.FULL_SHARE] = sizes.get(str(len(reference.classes)), Tally()).weight / weight
    if "likely" in counts:
        metrics[names.LIKELY] = counts["likely"]
        weights = summary.weighted_counts or counts
        metrics[names.RELIABLE_SHARE] = _ratio(weights.get("reliable", 0), weights["likely"])
    return _defined(metrics)


def label_metrics(summary: Summary, reference: Reference) -> dict[str, float]:
    """Return the figures that need labels."""
    total, target, promise = summary.total, reference.target, reference.promise
    metrics: dict[str, float | None] = {
        names.ROWS_LABELLED: summary.labels.labelled,
        names.ROWS_COUNTED: total.labelled if promise.decides else None,
        names.COVERAGE_TARGET: target,
    }
    if total.coverage is not None:
        metrics[names.COVERAGE] = total.coverage
        metrics[names.COVERAGE_LOW], metrics[names.COVERAGE_HIGH] = total.interval
        metrics[names.COVERAGE_GAP] = total.coverage - target
    if summary.is_weighted:
        metrics[names.ROWS_EFFECTIVE] = total.evidence[1]
    metrics[names.ROWS_UNKNOWN_LABEL] = summary.counts.get("unknown_label") or None
    metrics |= {names.class_coverage(label): tally.coverage for label, tally in summary.by_class.items()}
    for column, tallies in summary.by_segment.items():
        metrics |= {names.segment_coverage(column, value): each.coverage for value, each in tallies.items()}
    if summary.brier.count:
        metrics |= _probability_metrics(summary)
    if summary.interval_score.count and not summary.counts.get("unbounded"):
        metrics[names.INTERVAL_SCORE] = summary.interval_score.mean
    if len(summary.levels):
        metrics[names.ECE] = reliability.calibration_error(reliability.coverage_curve(summary.levels))
    if (error := summary.error).count:
        metrics[names.RMSE] = math.sqrt(error.mean**2 + error.squares / error.count)
        metrics[names.CORRELATION] = correlation(summary)
    return _defined({names.of_rate(name, promise.rate): value for name, value in metrics.items()})


def with_worst_classes(
    metrics: Mapping[str, float], summary: Summary, reference: Reference
) -> dict[str, float]:
    """Return the figures for a run. Of many classes, it gets only the few that are surely short."""
    if len(reference.classes) <= _MANY_CLASSES:
        return dict(metrics)
    at_most = {label: tally.interval[1] for label, tally in summary.by_class.items() if tally.labelled}
    worst = sorted((high, label) for label, high in at_most.items() if high < 1 - reference.alpha)
    unnamed = at_most.keys() - {label for _, label in worst[:_WORST_CLASSES]}
    others = {names.of_rate(names.class_coverage(label), reference.promise.rate) for label in unnamed}
    return {name: value for name, value in metrics.items() if name not in others}


def run_metrics(report: Report) -> dict[str, float]:
    return with_worst_classes(report.metrics, report.summary, report.reference)


def correlation(summary: Summary) -> float | None:
    """Return Pearson's correlation of a regressor's predictions with the truth; None if either is flat."""
    point, truth = summary.point, summary.truth
    if any(each.variance <= (1e-12 * each.mean) ** 2 for each in (point, truth)):
        return None
    twice_covariance = point.squares + truth.squares - summary.error.squares
    return max(-1.0, min(1.0, twice_covariance / (2 * math.sqrt(point.squares) * math.sqrt(truth.squares))))


def _width_metrics(summary: Summary, before: Summary) -> dict[str, float | None]:
    metrics = {
        names.WIDTH: summary.width.mean,
        names.WIDTH_RATIO: _ratio(summary.width.mean, before.width.mean),
    }
    for share, name in names.WIDTH_QUANTILES.items():
        metrics[name] = width = width_quantile(summary.widths, share)
        if len(before.widths):
            metrics[names.WIDTH_QUANTILE_RATIOS[share]] = _ratio(width, width_quantile(before.widths, share))
    return metrics


def _probability_metrics(summary: Summary) -> dict[str, float | None]:
    brier, parts = summary.brier, split_brier(summary)
    return {
        names.BRIER: brier.mean,
        names.ECE: reliability.probability_error(summary.confidence),
        names.BRIER_SKILL: _ratio(parts.uncertainty - brier.mean, parts.uncertainty),
        names.MISCALIBRATION: parts.miscalibration,
        names.DISCRIMINATION: parts.discrimination,
        names.UNCERTAINTY: parts.uncertainty,
        names.LOG_LOSS: summary.log_loss.mean,
        names.CALIBRATION_P: reliability.calibration_p_value(summary.confidence),
        names.ACCURACY: summary.accuracy,
        names.AUC: area_under_curve(summary),
    }


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole > 0 else None


def _defined(metrics: Mapping[str, float | None]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if value is not None and math.isfinite(value)}
