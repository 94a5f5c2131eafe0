"""What to do about a model, from its coverage, its accuracy, its inputs and its groups."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import numpy as np

from mlflow_conformal.diagnosis.inputs import BrokenInput, Fault
from mlflow_conformal.diagnosis.sample import quotable
from mlflow_conformal.stats.metrics.evaluation import Report, correlation
from mlflow_conformal.stats.metrics.reliability import class_areas, split_brier
from mlflow_conformal.stats.metrics.summary import Reference, Summary
from mlflow_conformal.stats.metrics.tally import Tally
from mlflow_conformal.text import counted, number

Cause: TypeAlias = Literal["recalibrate", "retrain", "fix_pipeline", "undecided"]

REPAIR = "with monitor --repair"

_LEAST_LABELS = 50
_STANDARD_ERRORS = 2.5
_COLUMNS_NAMED = 5
# As shares of alpha, of the Brier score's uncertainty, and of the errors' spread at calibration.
_COVERAGE_GAP_THAT_MATTERS = 0.1
_MISCALIBRATION_THAT_MATTERS = 0.01
_BIAS_THAT_MATTERS = 0.25
_LEAST_CASES = 10
_LEAST_OF_A_CLASS = 3
_LEAST_ROWS = 30
# The textbook error of a correlation assumes normal values, and real targets have longer tails.
_LONG_TAILS = 1.5
# As shares of the lead that the model had over chance.
_LOSS_THAT_MATTERS = 0.15
_LOSS_RULED_OUT = 0.4
_LOSS_PAST_REPAIR = 0.5
_LOSS_WORTH_A_WORD = 0.04
_ACCURACY_LOSS_THAT_MATTERS = 1 / 3
# Among so many, the true class can seldom come first and yet rank above most others, which AUC rewards.
_MANY_CLASSES = 5
_RETRAIN = "which new calibration cannot mend, so retrain."
_FAULTS: dict[Fault, str] = {
    "missing": "has gone missing",
    "constant": "has gone constant",
    "rescaled": "looks rescaled",
    "unseen": "holds unseen categories",
}
_FAR_SHORT = 0.05
_NAMED_CLASSES = 5
_ROWS_TO_NAME_A_SEGMENT = 50


@dataclass(frozen=True)
class Advice:
    """The likely cause and at most one step, in a ``sentence`` that can end an alert, with its evidence."""

    cause: Cause
    sentence: str
    evidence: tuple[str, ...]


@dataclass(frozen=True)
class _Finding:
    """``fits_worse`` is a second opinion on ranking, from the errors themselves."""

    evidence: str
    shifted: bool
    fits_worse: bool


@dataclass(frozen=True)
class Ranking:
    """AUC, correlation or accuracy, now and at calibration, with the standard error of their difference."""

    measure: str
    now: float
    before: float
    error: float
    chance: float

    @property
    def _fall(self) -> float:
        return self.before - self.now

    @property
    def _fall_that_matters(self) -> float:
        return max(_LOSS_THAT_MATTERS * (self.before - self.chance), 0.06 * (1 - self.chance))

    @property
    def figures(self) -> str:
        form = ".0%" if self.measure == "accuracy" else ".2f"
        return f"{self.measure} {self.before:{form}}, now {self.now:{form}}"

    @property
    def evidence(self) -> str:
        change = f"a change of {-self._fall:+.3f} ± {1.96 * self.error:.3f}"
        measure = "AUC" if self.measure == "AUC" else "The predictions' correlation with the target"
        return f"{measure} went from {self.before:.3f} to {self.now:.3f}, {change}."

    @property
    def skill(self) -> str:
        return "separates the classes" if self.measure == "AUC" else "follows its target"

    def fell_by(self, share: float) -> bool:
        """Whether the fall is real, and is at least this share of the lead over chance."""
        return self._fall > max(share * (self.before - self.chance), _STANDARD_ERRORS * self.error)

    @property
    def how_well(self) -> str:
        if self._fall > _LOSS_WORTH_A_WORD * (self.before - self.chance):
            return "less well than"
        return "about as well as" if self._fall > 0 else "at least as well as"

    @property
    def lost(self) -> bool:
        """The fall is both real and large enough to matter."""
        return self._fall >= max(self._fall_that_matters, _STANDARD_ERRORS * self.error)

    @property
    def intact(self) -> bool:
        """The fall is small, and a large one is ruled out."""
        largest = self._fall + 1.645 * self.error
        is_small = self._fall < self._fall_that_matters
        return is_small and largest < _LOSS_RULED_OUT * (self.before - self.chance)


def pipeline_advice(broken: Sequence[BrokenInput]) -> Advice | None:
    if not broken:
        return None
    more = f" ({len(broken)} inputs look broken)" if len(broken) > 1 else ""
    sentence = (
        f"Input {quotable(broken[0].column)} {_FAULTS[broken[0].fault]}{more}, and a new version would learn "
        "the fault, so fix the pipeline."
    )
    return Advice("fix_pipeline", sentence, tuple(each.evidence for each in broken[:_COLUMNS_NAMED]))


def advise(
    recent: Summary,
    reference: Reference,
    *,
    rows: str = "the recent windows",
    segment: tuple[str, str] | None = None,
    segment_fell: bool = False,
    step: str | None = REPAIR,
) -> Advice:
    """Say whether to retrain or recalibrate, if the evidence decides. ``rows`` says what ``recent`` is.

    ``segment`` is the part of the rows that the alert is about. If a ``segment_fell``, it can be given a
    threshold of its own. ``step`` says how to recalibrate, if not by hand on recent rows.
    """
    ranking = compare_ranking(recent, reference.summary)
    errors = _miscalibration(recent, reference.summary) or _bias(recent, reference.summary)
    figures = [each.evidence for each in (ranking, errors) if each]
    labels = counted(recent.labels.labelled, "labelled row")
    basis = f"These figures compare calibration with {labels} in {rows}."
    evidence = (*figures, *([basis] if figures else []))
    accuracy = _compare_accuracy(recent, reference)
    if doubt := _doubt_of_labels(recent, reference):
        return Advice("undecided", f"The cause is not clear, since {doubt}.", evidence)
    if accuracy and len(reference.classes) >= _MANY_CLASSES and accuracy.fell_by(_ACCURACY_LOSS_THAT_MATTERS):
        sentence = f"The model is right far less often than it was ({accuracy.figures}), {_RETRAIN}"
        return Advice("retrain", sentence, evidence)
    if doubt := _doubt_of_ranking(ranking, errors, reference):
        return Advice("undecided", f"The cause is not clear, since {doubt}.", evidence)
    assert ranking and errors
    found = f"The model {ranking.skill} {ranking.how_well} it did ({ranking.figures})"
    if ranking.lost:
        return Advice("retrain", f"{found}, {_RETRAIN}", evidence)
    if not (segment_fell or errors.shifted or _coverage_moved(recent, reference)):
        sentence = "The cause is not clear, since the latest rows, taken together, show no clear change."
        if segment:
            sentence = (
                f"The change is in the rows with {quotable(segment[0])}={quotable(segment[1])}, and not in "
                "the model as a whole, so look at what changed for them."
            )
        return Advice("undecided", sentence, evidence)
    if accuracy and accuracy.fell_by(_LOSS_THAT_MATTERS):
        found = (
            f"The model is right less often than it was ({accuracy.figures}), but still {ranking.skill} "
            f"({ranking.figures})"
        )
    elif ranking.how_well.startswith("less"):
        found += ", but keeps most of its skill"
    by_hand = f"on recent rows{', with --recalibration auto' if accuracy and errors.shifted else ''}"
    return Advice("recalibrate", f"{found}, so recalibrate it {step or by_hand}.", evidence)


def _doubt_of_labels(recent: Summary, reference: Reference) -> str | None:
    """Return why these rows cannot be compared with calibration's, if they cannot."""
    before, labels = reference.summary, recent.labels.labelled
    if labels < _LEAST_LABELS:
        return "too few recent rows have labels" if labels else "no recent rows have labels"
    if not (before.brier.count or before.error.count):
        return "calibration left no probabilities or point predictions to compare with"
    if recent.counts.get("unknown_label", 0) > reference.alpha * labels / 2:
        return "many labels are of classes that the model never knew, so check them"
    if not (recent.brier.count or recent.error.count):
        return "the recent rows have no probabilities or point predictions"
    return None


def _doubt_of_ranking(ranking: Ranking | None, errors: _Finding | None, reference: Reference) -> str | None:
    """Return why the comparison cannot tell recalibrating from retraining, if it cannot."""
    if ranking is None or errors is None:
        if reference.task == "regression":
            return "the predictions or labels are constant"
        return "the rows are nearly all of one class"
    if not (ranking.lost or ranking.intact):
        return f"the labels so far do not show whether the model still {ranking.skill} as well"
    if ranking.lost and not errors.fits_worse:
        return (
            f"one measure of the model fell ({ranking.figures}) and another did not, as when rows are of a "
            "narrower kind than at calibration"
        )
    return None


def _coverage_moved(recent: Summary, reference: Reference) -> bool:
    (low, high), gap = recent.total.interval, _COVERAGE_GAP_THAT_MATTERS * reference.alpha
    return high < reference.target - gap or low > reference.target + reference.tie_share + gap


def _miscalibration(recent: Summary, before: Summary) -> _Finding | None:
    if not (recent.brier.count and before.brier.count):
        return None
    now, then = split_brier(recent), split_brier(before)
    # Miscalibration is a mean squared gap, so its variance is about 4 gap^2 var(label) / rows.
    variance = sum(
        4 * split.miscalibration * (split.uncertainty - split.discrimination) / summary.brier.count
        for split, summary in ((now, recent), (then, before))
    )
    least = max(_MISCALIBRATION_THAT_MATTERS * then.uncertainty, _STANDARD_ERRORS * math.sqrt(variance))
    # Discrimination itself rises and falls with the balance of the classes.
    explained = [each.discrimination / each.uncertainty if each.uncertainty else 0.0 for each in (then, now)]
    return _Finding(
        f"Miscalibration, the part of the Brier score that calibration can remove, went from "
        f"{then.miscalibration:.2g} to {now.miscalibration:.2g}. With it removed, the model explained "
        f"{explained[0]:.0%} of the labels' variance, and now explains {explained[1]:.0%}.",
        now.miscalibration - then.miscalibration > least,
        round(explained[1], 2) < round(explained[0], 2),
    )


def _bias(recent: Summary, before: Summary) -> _Finding | None:
    now, then = recent.error, before.error
    if min(now.count, then.count) < 2:
        return None
    noise, spread = math.hypot(now.standard_error, then.standard_error), math.sqrt(then.variance)
    spreads = number(spread), number(math.sqrt(now.variance))
    return _Finding(
        f"The mean error (label less prediction) went from {number(then.mean)} to {number(now.mean)}, "
        f"and its standard deviation from {spreads[0]} to {spreads[1]}.",
        abs(now.mean - then.mean) > max(_BIAS_THAT_MATTERS * spread, _STANDARD_ERRORS * noise),
        now.variance > then.variance and spreads[0] != spreads[1],
    )


def compare_ranking(recent: Summary, before: Summary) -> Ranking | None:
    """Return None where either side has too few rows, one class only, or no probabilities or points."""
    if before.error.count:
        return _compare_correlation(recent, before)
    now, then = class_areas(recent), class_areas(before)
    shared = [
        key for key in now.keys() & then.keys() if min(now[key].cases, then[key].cases) >= _LEAST_OF_A_CLASS
    ]
    sides = [[areas[key] for key in sorted(shared)] for areas in (now, then)]
    cases = min(sum(each.cases for each in side) for side in sides)
    if not shared or cases < _LEAST_CASES * min(len(shared), 2):
        return None
    areas = [float(np.mean([each.area for each in side])) for side in sides]
    # Classes share their rows. Doubling is exact for two classes, and errs high for more.
    variance = min(len(shared), 2) * sum(each.variance for side in sides for each in side) / len(shared) ** 2
    return Ranking("AUC", areas[0], areas[1], math.sqrt(variance), 0.5)


def _compare_accuracy(recent: Summary, reference: Reference) -> Ranking | None:
    sides = (recent, reference.summary)
    if not all(each.brier.count for each in sides):
        return None
    variance = sum(each.accuracy * (1 - each.accuracy) / each.brier.count for each in sides)
    now, before = (each.accuracy for each in sides)
    return Ranking("accuracy", now, before, math.sqrt(variance), 1 / len(reference.classes))


def _compare_correlation(recent: Summary, before: Summary) -> Ranking | None:
    now, then = correlation(recent), correlation(before)
    if now is None or then is None or min(recent.error.count, before.error.count) < _LEAST_ROWS:
        return None
    variance = (1 - now**2) ** 2 / recent.error.count + (1 - then**2) ** 2 / before.error.count
    return Ranking("correlation", now, then, _LONG_TAILS * math.sqrt(variance), 0.0)


def lost_skill(now: Summary, before: Summary) -> str | None:
    """Say how a model has lost half of its lead over one answer for all rows, or why rows cannot show it."""
    if (ranking := compare_ranking(now, before)) is None:
        return "the predictions or labels are constant, or nearly all of one class"
    if before.error.count:
        ranking = replace(ranking, measure="fit", now=_fit(now), before=_fit(before))
    return f"the model lost its skill ({ranking.figures})" if ranking.fell_by(_LOSS_PAST_REPAIR) else None


def _fit(rows: Summary) -> float:
    """The root of the squared error that predictions save on their own mean. Correlation ignores units."""
    saved = rows.truth.variance - rows.error.variance
    return math.sqrt(max(saved, 0) / (rows.truth.variance + rows.error.mean**2))


def shortfall_notes(report: Report) -> list[str]:
    """Point to ``mondrian`` for a report's short classes, and for a segment that was short at calibration."""
    notes, calibration = _class_notes(report), report.reference.summary
    if report.reference.promise.decides:
        return []
    if short := short_segment(calibration, report.reference.alpha, calibration.by_segment):
        notes.append(
            f"{short} at calibration. To cover each of a column's values, use --method mondrian --by COL."
        )
    return notes


def _class_notes(report: Report) -> list[str]:
    """Name the classes that are surely covered less than promised, and by five points or more."""
    target = 1 - report.reference.alpha
    short = sorted(
        (tally.coverage, label, tally.labelled)
        for label, tally in report.summary.by_class.items()
        if tally.coverage is not None and tally.coverage <= target - _FAR_SHORT and tally.interval[1] < target
    )
    if not short or report.reference.owed_by_class:
        return []
    listed = ", ".join(
        f"{share:.0%} for class {label!r} ({rows:,} rows)" for share, label, rows in short[:_NAMED_CLASSES]
    )
    return [
        f"Coverage is only {listed}: the target of {target:.0%} holds on average. To cover each class, use "
        f"--method mondrian."
    ]


def short_segment(summary: Summary, alpha: float, columns: Iterable[str]) -> str | None:
    """Name the value that is covered least, if it is surely five points short, and ten as measured."""
    short = (
        (tally.interval[1], f"{column}={value}", tally)
        for column in columns
        for value, tally in summary.by_segment[column].items()
        if tally.labelled >= _ROWS_TO_NAME_A_SEGMENT and (tally.coverage or 0.0) <= 1 - alpha - 2 * _FAR_SHORT
    )
    high, name, tally = min(short, default=(1.0, "", Tally()), key=lambda each: each[0])
    if high >= 1 - alpha - _FAR_SHORT:
        return None
    return f"Coverage is only {tally.coverage:.0%} for {name} ({tally.labelled:,} rows)"
