"""Predictions from a log of what was served, without the features or the base model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from mlflow_conformal.columns.categories import Vocabulary, hash_columns, text_words
from mlflow_conformal.columns.labels import as_groups
from mlflow_conformal.columns.lists import read_probabilities, read_sets
from mlflow_conformal.columns.values import (
    TableError,
    as_booleans,
    as_frame,
    as_numbers,
    find_column,
    refuse_rows,
)
from mlflow_conformal.errors import InputError
from mlflow_conformal.model import log_layout
from mlflow_conformal.model.calibration import Calibration
from mlflow_conformal.model.predictions import Predictions, adaptable
from mlflow_conformal.model.tabular.column import Kind
from mlflow_conformal.model.tabular.estimators import checked_probabilities, rounding
from mlflow_conformal.model.thresholds import Cutoffs, Localized, Mondrian, Split
from mlflow_conformal.stats.conformal.scores import both_classes, fewest_steps, interval_forecast
from mlflow_conformal.stats.metrics.summary import Reference
from mlflow_conformal.stats.outcomes import Bools, Floats, Hashes, PredictionSets

_ROWS_TO_SHOW_A_SWAP = 10
_LISTS = ("set", log_layout.VECTOR, log_layout.TOP, log_layout.TOP_CLASSES)


def whole_vectors(
    cells: pd.Series, classes: Vocabulary, order: Sequence[int], named: pd.Series | None = None
) -> Floats:
    """Return (n, classes) numbers, from cells that each hold them all."""
    values = read_probabilities(cells, classes, order, named)
    refuse_rows(
        np.isnan(values.sum(axis=1)),
        cells,
        f"a probability for each of the {len(order)} classes",
        "If it holds only the likeliest, monitor it as top_probabilities.",
    )
    return values


def sets_from_top(known: Predictions, top: Floats, cells: pd.Series) -> Bools:
    """Return the sets that the ``known`` thresholds give, from probabilities that are NaN where unlisted.

    Each unlisted class is given the most that it could have. If that keeps it out, the set is certain.
    """
    unlisted, left = np.isnan(top), 1 - np.nansum(top, axis=1)
    least = np.where(unlisted, 1, top).min(axis=1)
    missing, slack = unlisted.sum(axis=1), rounding(top)
    # The unlisted classes must be able to hold the rest, or the listed ones are not the likeliest.
    sound = (missing < top.shape[1]) & (least >= 0) & (left >= -slack) & (left <= missing * least + slack)
    refuse_rows(
        ~sound,
        cells,
        "the largest of some probabilities that sum to 1",
        "Check that row, and that these are not scores or percentages.",
    )
    most = np.minimum(left, least).clip(0, 1)
    sets = replace(known, estimate=np.where(unlisted, most[:, None], top), rule=None).forecast().sets
    assert sets is not None
    refuse_rows(
        (sets & unlisted).any(axis=1) & (missing > 1),
        cells,
        "every class that could be in the row's set",
        "Log the set too, or more classes.",
    )
    return sets


@dataclass(frozen=True, eq=False)
class FromLog:
    """``columns`` maps our output names to the log's; ``groups`` does so for Mondrian's columns.

    ``threshold`` is its column of served thresholds, where scores cannot be recovered without them.
    The ``predicted`` class, the ``negative`` class's probability and the ``version`` can show a misreading.
    Bounds and sets are taken as served. Where the log has none, they are worked out from the calibration.
    ``registered_target`` is the label column of a version that has no calibration to remember it.
    """

    calibration: Calibration | None
    reference: Reference
    classes: Vocabulary
    columns: Mapping[str, str]
    groups: Mapping[str, str] = field(default_factory=dict)
    threshold: str | None = None
    predicted: str | None = None
    negative: str | None = None
    version: str | None = None
    has_features: bool = False
    notes: tuple[str, ...] = ()
    registered_target: str | None = None

    knows_calibration_rows = False
    may_mix_versions = True

    @property
    def inputs(self) -> Mapping[str, Kind]:
        kinds: dict[str, Kind] = {
            theirs: "text" if ours in _LISTS else "boolean" if ours.startswith(("set_", "act")) else "number"
            for ours, theirs in self.columns.items()
        }
        checked: dict[str, Kind] = dict.fromkeys(filter(None, (self.predicted, self.version)), "text")
        kinds = checked | kinds | dict.fromkeys(self.groups.values(), "text")
        kinds |= dict.fromkeys(filter(None, (self.threshold, self.negative)), "number")
        return {**kinds, **(self.calibration.inputs if self.calibration and self.has_features else {})}

    def predict(self, rows: Any) -> Predictions:
        frame, spec = as_frame(rows), self.calibration
        known = Predictions.of(spec, self.classes, len(frame))
        known = replace(known, cutoffs=self._cutoffs(spec, frame) if spec else None)
        said = (self._with_sets if self.classes.values else self._with_intervals)(known, frame)
        if self.version:
            log_layout.check_version(find_column(frame, self.version))
        if self.predicted and isinstance(said.estimate, np.ndarray):
            first = next(iter(self.columns.values()))
            log_layout.check_prediction(
                find_column(frame, self.predicted), self.classes, said.estimate, first
            )
        return said

    def require_adaptable(self) -> None:
        spec = adaptable(self.calibration)
        side, is_local = spec.promise.side, isinstance(spec.thresholds, Localized)
        localized = is_local and (spec.task != "regression" or side)
        if localized or (spec.scorer.clips and (spec.score == "cqr" or (side and spec.score != "absolute"))):
            what = f"a localized {'bound' if side else 'classifier'}"
            what = what if localized else f"{spec.score} with a floor or ceiling"
            raise InputError(
                f"adapt needs each row's score, which the log of {what} cannot give. Monitor its features, "
                f"{list(spec.inputs)[:8]}, without --predictions."
            )
        needed = (
            ["probability"] if spec.task == "binary" else [f"probability_{x}" for x in spec.vocabulary.names]
        )
        lacking = [] if log_layout.has_probabilities(self.columns) else needed[:8]
        if spec.scorer.clips and "prediction" not in self.columns:
            lacking.append("prediction")
        if lacking := lacking + [name for name in spec.by if name not in self.groups]:
            raise InputError(
                f"adapt needs each row's score, for which the prediction log lacks the columns {lacking}. "
                "Add them, map them with --column, or leave out --adapt."
            )

    def row_hashes(self, rows: Any) -> Hashes:
        frame = as_frame(rows)
        columns: list[Floats | Hashes] = []
        if log_layout.VECTOR in self.columns or log_layout.TOP in self.columns:
            # As if each class had a column, of which a binary log has only the last.
            packed = self._packed(frame).T
            columns += list(packed[1:] if len(packed) == 2 and log_layout.VECTOR in self.columns else packed)
        numbers = (name for name in self.columns if not name.startswith(("set", "act", *_LISTS)))
        columns += [as_numbers(self._column(frame, name)) for name in numbers]
        if (sets := self._logged_sets(frame)) is not None:
            columns += list(sets.T.astype(np.float64))
        groups = (as_groups(find_column(frame, name), compose=False) for name in self.groups.values())
        columns += map(text_words, groups)
        return hash_columns(columns, len(frame))

    def _column(self, frame: pd.DataFrame, name: str) -> pd.Series:
        return find_column(frame, self.columns[name])

    def _numbers(self, frame: pd.DataFrame, name: str, unbounded: float = 0.0) -> Floats:
        """Read a column that has no gaps, and is finite unless it equals ``unbounded``."""
        numbers = as_numbers(values := self._column(frame, name))
        bad = ~np.isfinite(numbers) & (numbers != unbounded)
        refuse_rows(
            bad, values, "a finite number in every row", "Leave out rows for which nothing was served."
        )
        return numbers

    def _bounds(self, frame: pd.DataFrame) -> tuple[Floats, Floats]:
        lower, upper = (
            self._numbers(frame, name, end) if name in self.columns else np.full(len(frame), end)
            for name, end in (("lower", -np.inf), ("upper", np.inf))
        )
        # Quantile models cross on some rows. Bounds that only ever cross are each other's, and would page.
        if (crossed := np.count_nonzero(lower > upper)) >= _ROWS_TO_SHOW_A_SWAP and not (lower < upper).any():
            raise TableError(
                f"The lower bound must not be above the upper one, got {self.columns['lower']!r} above "
                f"{self.columns['upper']!r} in {crossed:,} rows and below it in none. Check --column."
            )
        return lower, upper

    def _cutoffs(self, spec: Calibration, frame: pd.DataFrame) -> Cutoffs | None:
        """Return the thresholds, unless they depend on features that the log lacks."""
        method = spec.thresholds
        if isinstance(method, Localized) and spec.task == "regression":
            # The bounds show each row's offset or scale.
            return Cutoffs(method, spec.alpha, np.array([spec.threshold()]))
        if not isinstance(method, Split | Mondrian) or len(self.groups) < len(spec.by):
            return None
        inputs = pd.DataFrame({ours: find_column(frame, theirs) for ours, theirs in self.groups.items()})
        return method.cutoffs(spec.schema, inputs, spec.alpha)

    def _with_intervals(self, known: Predictions, frame: pd.DataFrame) -> Predictions:
        point = self._numbers(frame, "prediction") if "prediction" in self.columns else None
        spec = self.calibration
        if not {"lower", "upper"} & set(self.columns):
            assert point is not None and spec is not None
            return replace(known, estimate=spec.scorer.band(point, point, point))
        lower, upper = self._bounds(frame)
        logged = interval_forecast(point, lower, upper, self.reference.alpha)
        if spec and spec.score == "cqr" and spec.threshold() != 0:
            # Our own crossed bounds were served as their middle. Clipped ones meet without crossing.
            edges = [each for each in (spec.scorer.floor, spec.scorer.ceiling) if each is not None]
            crossed = (lower > upper) | ((lower == upper) & ~np.isin(lower, edges))
            logged = logged.flagged({"crossed": crossed})
        known = replace(known, logged=logged)
        if spec is None or not isinstance(known.cutoffs, Cutoffs):
            return known
        return _with_band(known, spec, known.cutoffs, self._served(known.cutoffs, frame))

    def _served(self, cutoffs: Cutoffs, frame: pd.DataFrame) -> Floats:
        """Return the threshold of each row: the logged one, or where there is none, calibration's."""
        if self.threshold is None:
            return np.broadcast_to(cutoffs.row_values, len(frame))
        logged = as_numbers(values := find_column(frame, self.threshold))
        refuse_rows(np.isinf(logged), values, "a finite number or a blank", "Log the threshold as served.")
        return np.where(np.isnan(logged), cutoffs.row_values, logged)

    def _with_sets(self, known: Predictions, frame: pd.DataFrame) -> Predictions:
        probabilities = self._probabilities(frame)
        sets = self._logged_sets(frame)
        if log_layout.TOP in self.columns:
            sets = sets_from_top(known, self._packed(frame), self._column(frame, log_layout.TOP))
        logged = PredictionSets(self.reference.task, self.reference.alpha, probabilities, sets)
        if "lower" in self.columns:
            lower, upper = self._bounds(frame)
            if sets is None:
                sets = np.column_stack([(lower <= label) & (label <= upper) for label in (0, 1)])
            logged = replace(
                logged, sets=sets, lower=np.minimum(lower, upper).clip(0, 1), upper=upper.clip(0, 1)
            )
        known = replace(known, estimate=probabilities, logged=None if sets is None else logged)
        if sets is None or probabilities is None or not isinstance(known.cutoffs, Cutoffs):
            return known
        unlike = _unlike(known, known.cutoffs, sets, rounding(probabilities))
        return replace(known, flags={"unlike_version": unlike})

    def _logged_sets(self, frame: pd.DataFrame) -> Bools | None:
        if "set" in self.columns:
            return read_sets(self._column(frame, "set"), self.classes)
        if "act" in self.columns:
            return self._acted_as(frame) & self._booleans(frame, "act")[:, None]
        names = (f"set_{each}" for each in self.classes.names)
        members = [self._booleans(frame, name) for name in names if name in self.columns]
        return np.column_stack(members) if members else None

    def _booleans(self, frame: pd.DataFrame, name: str) -> Bools:
        held = as_booleans(values := self._column(frame, name))
        refuse_rows(np.isnan(held), values, "true or false in every row", "Fill it in, or leave the row out.")
        return np.asarray(held == 1)

    def _acted_as(self, frame: pd.DataFrame) -> Bools:
        """Mark the class that each row's ``act`` is about."""
        promise, places = self.reference.promise, np.arange(len(self.classes.values))
        if promise.positive is not None:
            return np.asarray(places == promise.positive)
        if self.predicted:
            named = self.classes.match(values := find_column(frame, self.predicted))[0]
            refuse_rows(named < 0, values, "one of the model's classes", "Log the prediction as served.")
            return np.asarray(places == named[:, None])
        if (probabilities := self._probabilities(frame)) is None:
            raise TableError("A log of accuracy needs the column prediction beside act. Add it, or map it.")
        return promise.candidates(probabilities)

    def _probabilities(self, frame: pd.DataFrame) -> Floats | None:
        if log_layout.VECTOR in self.columns:
            cells = self._column(frame, log_layout.VECTOR)
            values = whole_vectors(cells, self.classes, self._order, self._named(frame))
            values = checked_probabilities(values, frame.index, f"Column {cells.name!r}", rounding(values))
            return both_classes(values[:, 1]) if values.shape[1] == 2 else values
        names = [name for name in self.columns if name.startswith("probability")]
        if not names:
            return None
        values = np.column_stack([self._numbers(frame, name) for name in names])
        if self.negative:
            both = np.column_stack([as_numbers(find_column(frame, self.negative)), values[:, 0]])
            checked_probabilities(both, frame.index, "The prediction log", rounding(both))
        values = both_classes(values[:, 0]) if len(names) == 1 else values
        return checked_probabilities(values, frame.index, "The prediction log", rounding(values))

    @property
    def _order(self) -> Sequence[int]:
        """The classes of a bare vector, which are in the base model's order whichever is the positive one."""
        spec = self.calibration
        flipped = spec and spec.task == "binary" and not spec.positive_column
        return (1, 0) if flipped else range(len(self.classes.values))

    def _named(self, frame: pd.DataFrame) -> pd.Series | None:
        return self._column(frame, log_layout.TOP_CLASSES) if log_layout.TOP_CLASSES in self.columns else None

    def _packed(self, frame: pd.DataFrame) -> Floats:
        name, order = (
            (log_layout.VECTOR, self._order) if log_layout.VECTOR in self.columns else (log_layout.TOP, ())
        )
        return read_probabilities(self._column(frame, name), self.classes, order, self._named(frame))


def _unlike(known: Predictions, cutoffs: Cutoffs, sets: Bools, slack: float) -> Bools:
    """Mark the logged sets that the version does not give, even with its thresholds off by ``slack``."""
    least, most = (
        replace(known, rule=None).at(list(cutoffs.values + each)).forecast().sets for each in (-slack, slack)
    )
    assert least is not None and most is not None
    return np.asarray(((least & ~sets) | (sets & ~most)).any(axis=1))


@np.errstate(all="ignore")
def _with_band(known: Predictions, spec: Calibration, cutoffs: Cutoffs, served: Floats) -> Predictions:
    """Recover the estimate from the logged bounds and the threshold behind them, where that can be done."""
    logged, side = known.logged, spec.promise.side
    assert logged is not None and logged.lower is not None and logged.upper is not None
    if spec.scorer.clips and (spec.score == "cqr" or logged.point is None):
        return known
    if spec.score == "cqr":
        ends = [getattr(logged, side or each) for each in ("lower", "upper")]
        band = spec.scorer.band(logged.point, *ends)
        return replace(known, estimate=band, cutoffs=replace(cutoffs, offset=-served))
    centre = (logged.lower + logged.upper) / 2 if logged.point is None else logged.point
    if spec.score == "absolute" and not isinstance(cutoffs.method, Localized):
        return replace(known, estimate=spec.scorer.band(logged.point, centre, centre))
    if not served.all() or (side and (spec.scorer.clips or isinstance(cutoffs.method, Localized))):
        return known
    if side:
        reach = logged.upper - centre if side == "upper" else centre - logged.lower
        return replace(known, estimate=spec.scorer.band(logged.point, centre, centre, reach / served))
    scale = logged.width / 2 / served
    # Rounding must not pull the recovered bounds in from a label that lies on a logged one.
    reaching = np.maximum(
        fewest_steps(logged.upper, centre, served), fewest_steps(-logged.lower, -centre, served)
    )
    # Of clipped bounds, only the further one shows the scale.
    trusted = spec.scorer.clips | np.isclose(reaching, scale, rtol=1e-6, atol=0)
    scale = np.where(trusted, np.maximum(reaching, scale), scale)
    return replace(known, estimate=spec.scorer.band(logged.point, centre, centre, scale))


def served_columns(
    spec: Calibration | None,
    available: Sequence[str],
    mapping: Mapping[str, str],
    *,
    alpha: float | None = None,
    n_calibration: int | None = None,
    classes: Sequence[Any] | None = None,
) -> FromLog:
    """Find what a log holds. ``mapping`` gives the log's column for any of our output names.

    Those are ``prediction``, ``probability``, ``probability_<class>``, ``lower``, ``upper`` and ``set``, or
    in place of ``set`` a boolean ``set_<class>`` for each class. ``probabilities`` holds all classes in one
    column, and ``top_probabilities`` the likeliest, which ``top_classes`` may name. Without ``spec``, the log
    is another library's: it needs ``alpha`` and ``n_calibration``, and for sets ``classes``, the positive one
    last.
    """
    if spec is None:
        vocabulary = log_layout.foreign_classes(classes, available, mapping)
        reference = log_layout.foreign_reference(vocabulary, alpha, n_calibration)
    else:
        vocabulary, reference = spec.vocabulary, spec.reference
        log_layout.check_agreement(spec, alpha, n_calibration, classes)
    by = spec.by if spec else ()
    columns = log_layout.locate_columns(vocabulary, available, mapping, spec)
    groups = {name: found for name in by if (found := log_layout.find_optional(name, available, mapping))}
    rebuilds = (
        spec is not None
        and isinstance(spec.thresholds, Split | Mondrian)
        and len(groups) == len(by)
        and (spec.task != "regression" or spec.score == "absolute")
    )
    log_layout.check_enough(reference, columns, available, rebuilds=rebuilds)
    has_probabilities = log_layout.has_probabilities(columns)
    if reference.task == "binary" and "lower" not in columns and not (rebuilds and has_probabilities):
        reference = replace(reference, summary=log_layout.with_set_size_as_width(reference.summary))
    has_bounds = "lower" in columns or "upper" in columns
    threshold = log_layout.threshold_column(spec, available, mapping) if spec and has_bounds else None
    log = FromLog(spec, reference, vocabulary, columns, groups, threshold)
    used = [*columns, *groups, *(["threshold"] if threshold else [])]
    if vocabulary.values and (has_probabilities or "act" in columns):
        negative, positive = (f"probability_{name}" for name in vocabulary.names[:2])
        other = mapping.get(negative) if "probability" in columns else None
        predicted = log_layout.find_optional("prediction", available, mapping)
        log = replace(log, predicted=predicted, negative=other)
        used += ["prediction", negative]
        used += [positive] if mapping.get("probability") in (None, mapping.get(positive)) else []
    log_layout.refuse_unused(mapping, used)
    return log
