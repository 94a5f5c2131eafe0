"""The gate's evidence from labelled rows: both models on each chunk, reduced to values that add."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from mlflow_conformal.columns.hashes import hash_columns
from mlflow_conformal.columns.labels import check_labels_match
from mlflow_conformal.columns.weights import ALL_ZERO, read_weights
from mlflow_conformal.errors import InputError
from mlflow_conformal.gating.absolute import absolute_checks, leakage_check, repeats_check
from mlflow_conformal.gating.check import Check
from mlflow_conformal.gating.decision import Examination
from mlflow_conformal.gating.relative import (
    cannot_compare,
    mismatch,
    relative_checks,
    target_checks,
)
from mlflow_conformal.measure.chunks import Progress
from mlflow_conformal.measure.labelled_rows import LabelledRows
from mlflow_conformal.model.adaptation import CALIBRATED, Threshold
from mlflow_conformal.model.calibration import Calibration, labelled_hashes, output_hashes
from mlflow_conformal.model.conformal import ConformalModel, FromModel
from mlflow_conformal.model.evaluate import check_segment_sizes, read_segments
from mlflow_conformal.model.log_refresh import FromSharedLog
from mlflow_conformal.model.predictions import Predictions, score
from mlflow_conformal.model.served import FromLog
from mlflow_conformal.model.tabular.column import Kind
from mlflow_conformal.model.thresholds import Cutoffs
from mlflow_conformal.options import Policy
from mlflow_conformal.sources import Source
from mlflow_conformal.spellings import fold
from mlflow_conformal.stats.arrays import Hashes
from mlflow_conformal.stats.conformal.quantile import sorted_quantile
from mlflow_conformal.stats.metrics.comparison import Comparison, compare_rows
from mlflow_conformal.stats.metrics.evaluation import Report
from mlflow_conformal.stats.metrics.overlap import RowSketch, copies_per_row, find_overlap
from mlflow_conformal.stats.metrics.summary import Summary, summarise
from mlflow_conformal.text import counted


@dataclass(frozen=True)
class Trial:
    """What some rows showed. ``fault`` says why the incumbent could not take them.

    ``weighted`` sums a hash of each row with its weight, so that other weights make another request.
    """

    summary: Summary = field(default_factory=Summary)
    sketch: RowSketch = field(default_factory=RowSketch)
    rounded: RowSketch = field(default_factory=RowSketch)
    comparison: Comparison = field(default_factory=Comparison)
    fault: str | None = None
    weighted: int = 0
    weightless: bool = False

    def __add__(self, other: "Trial") -> "Trial":
        summary = self.summary + other.summary
        check_segment_sizes(summary)
        return Trial(
            summary,
            self.sketch + other.sketch,
            self.rounded + other.rounded,
            self.comparison + other.comparison,
            self.fault or other.fault,
            (self.weighted + other.weighted) % 2**64,
            self.weightless or other.weightless,
        )


@dataclass(frozen=True)
class TrialMeter:
    """Turns a chunk into a trial. It is picklable, so it can run wherever the rows are.

    ``served`` holds the incumbent's corrected thresholds, if it has any.
    """

    candidate: ConformalModel
    target: str
    segments: tuple[str, ...]
    incumbent: ConformalModel | None = None
    incumbent_alpha: float | None = None
    log: FromLog | None = None
    served: tuple[float, ...] = ()
    weight: str | None = None

    @property
    def columns(self) -> dict[str, Kind]:
        """The columns to read, with their kinds."""
        theirs = self._incumbent_inputs
        return {
            **dict.fromkeys(self.segments, "text"),
            **{read: theirs[name] for read, name in self._incumbent_columns().items()},
            **self._own_columns(),
        }

    def __call__(self, chunk: pd.DataFrame) -> Trial:
        if not len(chunk):
            return Trial()
        weights = read_weights(chunk[self.weight]) if self.weight else None
        if weights is not None and not weights.all():
            return replace(self(chunk[weights > 0]), weightless=True)
        spec, source = self.candidate.spec, self._source(self.candidate)
        X, y = chunk[list(source.inputs)], chunk[self.target]
        ours = replace(score(own := source.predict(X), y), weights=weights)
        known = spec.reference.summary.by_segment
        segments = read_segments(chunk[list(self.segments)], self.segments, spec.schema, known)
        hashes: Iterable[Hashes]
        if self.log or spec.is_from_log:
            assert own.estimate is not None
            hashes = output_hashes(own.estimate, ours.truth, ours.unknown)
        else:
            hashes = labelled_hashes(spec.schema, X, ours.truth, ours.unknown)
        exact, rounded = (RowSketch.of(each[ours.labelled]) for each in hashes)
        trial = Trial(summarise(ours, segments), exact, rounded)
        if weights is not None:
            both = hash_columns([next(iter(hashes)), weights], len(weights))
            trial = replace(trial, weighted=int(both.sum()))
        if self.incumbent is None:
            return trial
        reads = self._incumbent_columns()
        try:
            X = chunk[list(reads)].rename(columns=reads)
            said = self._source(self.incumbent, self.incumbent_alpha or spec.alpha).predict(X)
            theirs = score(_corrected(said, self.incumbent.spec, self.served) if self.served else said, y)
        except InputError as error:
            return replace(trial, fault=str(error))
        return replace(trial, comparison=compare_rows(ours, theirs))

    def _source(self, model: ConformalModel, alpha: float | None = None) -> FromModel | FromSharedLog:
        return FromModel(model, alpha) if self.log is None else FromSharedLog(self.log, model.spec, alpha)

    @property
    def _incumbent_inputs(self) -> Mapping[str, Kind]:
        return self._source(self.incumbent).inputs if self.incumbent else {}

    def _own_columns(self) -> dict[str, Kind]:
        return {
            **self._source(self.candidate).inputs,
            **({self.weight: "number"} if self.weight else {}),
            self.target: "number" if self.candidate.task == "regression" else "text",
        }

    def _incumbent_columns(self) -> Mapping[str, str]:
        """Return the incumbent's inputs, by the name that each is read under."""
        own, theirs = self._own_columns(), self._incumbent_inputs
        # Sources ignore stray spaces, so one column can be read as two kinds.
        return {name if own.get(name, kind) == kind else f"{name} ": name for name, kind in theirs.items()}


def _corrected(predictions: Predictions, spec: Calibration, served: tuple[float, ...]) -> Predictions:
    """Cut at the served thresholds. At another alpha than the model's, they move as calibration's do."""
    cutoffs = predictions.at(served).cutoffs
    assert isinstance(cutoffs, Cutoffs)
    pooled = spec.threshold()
    groups = zip(spec.score_groups, served, cutoffs.calibrated, strict=True)
    values = np.array(
        [
            value + (moved - sorted_quantile(scores, spec.alpha))
            if len(scores)
            else served[-1] + (moved - pooled)
            for scores, value, moved in groups
        ]
    )
    return predictions.at((values if spec.score == "cqr" else values.clip(0)).tolist())


def examine_rows(
    rows: LabelledRows,
    candidate: ConformalModel,
    incumbent: ConformalModel | str | None,
    *,
    target: str,
    policy: Policy,
    log: FromLog | None = None,
    served: Threshold = CALIBRATED,
    weight: str | None = None,
    progress: Progress | None = None,
) -> Examination:
    """Check a candidate on labelled rows. ``incumbent`` may be a sentence on why it cannot be loaded.

    ``served`` is the threshold that the incumbent is served with.
    """
    spec, source = candidate.spec, rows.source
    if fold(target) in map(fold, (*spec.inputs, *(log.inputs if log else ()))):
        raise InputError(
            f"target must not be one of the model's inputs, got {target!r}. Name the label column."
        )
    obstacle = incumbent if isinstance(incumbent, str) else None
    if isinstance(incumbent, ConformalModel):
        obstacle = _obstacle(source, candidate, incumbent, target, log)
    rival = incumbent if isinstance(incumbent, ConformalModel) and not obstacle else None
    measure = TrialMeter(
        candidate, target, policy.segment, rival, log=log, served=served.values, weight=weight
    )

    def run(measure: TrialMeter) -> Trial:
        outputs = len(candidate.classes) * (2 if rival else 1)
        return rows.reduce(measure.columns, target, measure, progress, outputs) or Trial()

    def compare_at(alpha: float) -> Comparison | None:
        again = run(replace(measure, incumbent_alpha=alpha))
        return None if again.fault or again.comparison.unbounded else again.comparison

    trial = run(measure)
    if trial.weightless and not trial.summary.total.rows:
        raise InputError(ALL_ZERO)
    check_labels_match(trial.summary, spec.reference)
    checks = [*absolute_checks(trial.summary, spec.reference, policy)]
    if trial.fault:
        obstacle = f"The incumbent cannot be measured on these rows: {trial.fault}"
    if obstacle:
        checks.append(cannot_compare(obstacle))
    elif rival:
        checks += target_checks(spec.reference, rival.spec.reference, policy)
        checks += relative_checks(trial.comparison, trial.summary, spec.reference, policy, compare_at)
    checks.append(_leakage(trial, spec, on_log=log is not None))
    # A log may round its figures, so that its rows repeat where those of a calibration on features do not.
    if (log is not None) == spec.is_from_log:
        checks += repeats_check(
            copies_per_row(trial.sketch.counts, trial.sketch.rows, spec.calibration_hashes)
        )
    report = Report(trial.summary, spec.reference)
    return Examination(
        tuple(checks),
        source.name,
        trial.sketch.digest + (f"{trial.weighted:016x}" if weight else ""),
        report,
        (
            *source.notes,
            *rows.notes,
            *(log.notes if log else ()),
            *_as_served(served if rival else CALIBRATED),
            *_other_positive(candidate, rival),
            *_data_notes(report),
            *_blank_segments(trial.summary),
        ),
    )


def _leakage(trial: Trial, spec: Calibration, *, on_log: bool) -> Check:
    """Test rounded rows too, since an export may keep fewer digits than calibration saw."""
    known, known_rounded = spec.calibration_hashes, spec.rounded_hashes
    if on_log:
        if spec.output_hashes is None:
            message = "The candidate is too old to tell its calibration rows in a log. Gate on the features."
            return Check("leakage", "insufficient", message)
        known, known_rounded = spec.output_hashes
    exact = find_overlap(trial.sketch, known)
    rounded = exact if exact.leaked or known_rounded is None else find_overlap(trial.rounded, known_rounded)
    return leakage_check(rounded if rounded.leaked else exact)


def _as_served(served: Threshold) -> list[str]:
    since = f"{served.since:%Y-%m-%d %H:%M} UTC"
    note = f"The incumbent is measured as it is served, with the corrected threshold in force since {since}."
    return [note] if served.values else []


def _other_positive(candidate: ConformalModel, incumbent: ConformalModel | None) -> list[str]:
    if incumbent is None or candidate.task != "binary":
        return []
    ours, theirs = (each.spec.reference.classes[1] for each in (candidate, incumbent))
    changed = (
        f"The candidate's probability is of {ours!r}, and the incumbent's of {theirs!r}. Tell its users."
    )
    return [] if fold(ours) == fold(theirs) else [changed]


def _obstacle(
    source: Source, candidate: ConformalModel, incumbent: ConformalModel, target: str, log: FromLog | None
) -> str | None:
    if reason := mismatch(candidate.spec.reference, incumbent.spec.reference):
        return reason
    if (
        incumbent.target
        and candidate.target
        and fold(incumbent.target) not in map(fold, (candidate.target, target))
    ):
        return (
            f"The incumbent predicts {incumbent.target!r} and the candidate {candidate.target!r}. If "
            f"they are the same, name the label column {incumbent.target!r} and pass it as target."
        )
    try:
        inputs = FromSharedLog(log, incumbent.spec).inputs if log else incumbent.spec.inputs
    except InputError as error:
        return f"The incumbent cannot be measured. {error}"
    if absent := [name for name in inputs if source.find(name) is None]:
        return f"The rows lack the incumbent's columns {absent[:8]}. Add them."
    return None


def _data_notes(report: Report) -> list[str]:
    total = report.summary.total
    unlabelled = total.rows - total.labelled
    blank = [f"{counted(unlabelled, 'row has', 'rows have')} no label."] if unlabelled else []
    # Without the reference's own summary, the notes are those about these rows alone.
    return [*blank, *Report(report.summary, replace(report.reference, summary=Summary())).notes]


def _blank_segments(summary: Summary) -> tuple[str, ...]:
    blanks = {
        column: summary.total.rows - sum(tally.rows for tally in tallies.values())
        for column, tallies in summary.by_segment.items()
    }
    return tuple(
        f"{counted(rows, 'row has', 'rows have')} no value of {column!r}, and so no segment."
        for column, rows in blanks.items()
        if rows
    )
