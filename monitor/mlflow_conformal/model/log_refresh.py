"""A prediction log in place of features, for the versions that share its base model.

A log shows each row's probabilities, or its prediction and width. That is all that ``split`` and
``mondrian`` need, both to find new thresholds and to say what another version would have served.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from mlflow_conformal.columns.categories import Vocabulary
from mlflow_conformal.columns.labels import sample_weights
from mlflow_conformal.errors import InputError
from mlflow_conformal.model import calibrate
from mlflow_conformal.model.baseline import fitted_parts
from mlflow_conformal.model.calibration import Calibration, output_hashes
from mlflow_conformal.model.conformal import ConformalModel, read_segments, segment_names
from mlflow_conformal.model.fitting import CalibrationRows
from mlflow_conformal.model.predictions import Predictions
from mlflow_conformal.model.raw_outputs import FromOutputs
from mlflow_conformal.model.rows import FromRows
from mlflow_conformal.model.scoring import CLASS_SCORES, RowEstimates, Scorer
from mlflow_conformal.model.served import FromLog
from mlflow_conformal.model.tabular.column import Kind
from mlflow_conformal.model.tabular.input_schema import Schema
from mlflow_conformal.options.versions import CalibrationOptions
from mlflow_conformal.stats.conformal.scores import Band
from mlflow_conformal.stats.outcomes import Hashes

Log: TypeAlias = FromLog | FromOutputs | FromRows

_FEATURELESS = ("split", "mondrian")


@dataclass(frozen=True)
class FromSharedLog:
    """What a version would have served, worked out from the log of one with the same base model."""

    log: Log
    calibration: Calibration

    @property
    def classes(self) -> Vocabulary:
        return self.calibration.vocabulary

    @property
    def inputs(self) -> Mapping[str, Kind]:
        groups: dict[str, Kind] = dict.fromkeys(self.calibration.by, "text")
        return {**groups, **self.log.inputs}

    def row_hashes(self, rows: pd.DataFrame) -> Hashes:
        return self.log.row_hashes(rows)

    def predict(self, rows: pd.DataFrame) -> Predictions:
        spec, log = self.calibration, self.log
        if isinstance(log, FromOutputs):
            return replace(log, model=replace(log.model, spec=spec)).predict(rows)
        estimate = _estimate(log, rows, spec.method, spec.scorer)
        if not isinstance(estimate, Band):
            if spec.positive_column != _served(log).positive_column:
                estimate = estimate[:, ::-1]
            if spec.scorer.recalibrator and not _served(log).scorer.recalibrator:
                estimate = spec.scorer.recalibrator.apply(estimate)
        cutoffs = spec.thresholds.cutoffs(spec.schema, rows, spec.alpha)
        return replace(Predictions.of(spec, spec.vocabulary, len(rows)), estimate=estimate, cutoffs=cutoffs)


@dataclass(frozen=True)
class _LoggedRows(CalibrationRows):
    """A regressor's ``output`` holds the four parts of a band."""

    def estimate(self, scorer: Scorer) -> RowEstimates:
        if scorer.score in CLASS_SCORES:
            return super().estimate(scorer)
        return scorer.band(*self.output.T.copy())


def calibrate_on_log(
    model: ConformalModel,
    log: Log,
    frame: pd.DataFrame,
    labels: pd.Series,
    options: CalibrationOptions,
    roles: calibrate.Roles,
) -> ConformalModel:
    """Give a model new thresholds from its own log. What was fitted on its features stays as it is."""
    spec, score = model.spec, options.score or model.spec.options["score"]
    calibrate.check_task(options, spec.task)
    kept = spec.scorer.recalibrator if options.recalibration == spec.options["recalibration"] else None
    scorer = replace(spec.scorer, score=score, recalibrator=kept) if score != "absolute" else Scorer(score)
    promise = calibrate.promise_of(options.promise, spec.classes, options.positive)
    scorer = replace(scorer, floor=options.floor, ceiling=options.ceiling, promise=promise)
    if spec.task == "binary" and options.positive != spec.options["positive"]:
        raise _needs_features(log, "another positive class")

    schema, by = spec.schema.with_groups(frame, options.by)
    truth, positions = calibrate.known_labels(labels, spec.vocabulary)
    segment = segment_names(roles.segment)
    held = tuple(each for each in schema.columns if each.name in (*by, *segment) and each.name in frame)
    present, labelled = Schema(held, len(held), False), frame.iloc[positions]
    output = _estimate(log, labelled, options.method, scorer)
    if isinstance(output, Band):
        point = (output.low + output.high) / 2 if output.point is None else output.point
        output = np.column_stack(np.broadcast_arrays(point, output.low, output.high, output.scale))
    inputs = present.restore(labelled)[0] if held else labelled[[]]
    rows: CalibrationRows = _LoggedRows(present, positions, inputs, output, truth[positions])
    rows = rows.weighted(sample_weights(frame, roles.weight))
    calibrate.check_range(rows, labels, options)
    # The logged estimates have been through the kept parts already, so those are not fitted or applied.
    options = replace(options, by=by, score=score)
    plain = "absolute" if score == "normalized" else score
    fitting = replace(options, recalibration=None if kept else options.recalibration, score=plain)
    groups, days = read_segments(frame, segment, schema, {}), calibrate.day_numbers(frame, roles.time)
    parts = fitted_parts(rows, fitting, promise, spec.vocabulary.names, groups, days)
    hashes = output_hashes(rows.estimate(fitted := parts.pop("scorer")), rows.truth, None)
    refreshed = replace(
        spec,
        schema=schema,
        scorer=replace(scorer, recalibrator=kept or fitted.recalibrator, penalty=fitted.penalty),
        calibration_hashes=hashes[0],
        rounded_hashes=hashes[1],
        output_hashes=hashes,
        options={**spec.options, **calibrate.stored_options(options), "target": labels.name},
        sample=_kept_sample(spec, schema, options.reference_rows),
        time_column=roles.time,
        **parts,
    )
    return ConformalModel(refreshed, model.base, model.quantile_models if score == "cqr" else None)


def at_another_level(log: Log) -> Log:
    """Return a log whose answers are worked out anew, at its calibration's alpha, from its estimates.

    A served model's own log says the alpha of each answer, and only those at this one are read.
    """
    spec = _served(log)
    if not isinstance(log, FromLog):
        return log
    if spec.method in _FEATURELESS and spec.score not in ("normalized", "cqr"):
        columns = {x: name for x, name in log.columns.items() if x.startswith(("prediction", "probabilit"))}
        if columns and len(log.groups) == len(spec.by):
            return replace(log, columns=columns, threshold=None)
    raise _needs_features(log, "another alpha than the one that was served")


def _kept_sample(spec: Calibration, schema: Schema, rows: int) -> pd.DataFrame | None:
    """A log has no features to compare later ones with, so the earlier calibration's stay."""
    if spec.sample is None or not rows or not set(schema.names) <= set(spec.sample):
        return None
    return spec.sample[list(schema.names)].head(rows)


def _served(log: Log) -> Calibration:
    assert log.calibration is not None
    return log.calibration


def _estimate(log: Log, rows: pd.DataFrame, method: str, scorer: Scorer) -> RowEstimates:
    """Return the logged probabilities, or the band that a regressor's ``scorer`` would have given.

    Refuse, unless the log shows the estimates that this method and scorer work on.
    """
    if method not in _FEATURELESS:
        raise _needs_features(log, f"method {method}")
    served, said = _served(log), log.predict(rows)
    estimate, logged, is_alike = said.estimate, said.logged, _is_fitted_alike(served.scorer, scorer)
    if served.task != "regression":
        if (probabilities := logged.probabilities if logged and estimate is None else estimate) is None:
            raise _needs_features(log, "a log without probabilities for every class")
        if served.scorer.recalibrator and not is_alike:
            raise _needs_features(log, "another recalibration than the one that was served")
        return probabilities
    if scorer.score == "absolute":
        point = logged.point if logged else getattr(estimate, "point", None)
        if point is None and (served.score == "cqr" or served.scorer.clips):
            raise _needs_features(log, "a log without the column prediction")
        if point is None:
            assert logged is not None and logged.lower is not None and logged.upper is not None
            point = (logged.lower + logged.upper) / 2
        return scorer.band(point, point, point)
    if served.score != scorer.score or served.method not in _FEATURELESS or not is_alike:
        raise _needs_features(log, f"score {scorer.score}, with other widths than those served,")
    if scorer.score == "cqr" and served.promise.side not in (None, scorer.promise.side):
        raise _needs_features(log, "a bound that was not served")
    if said.cutoffs is None:
        raise _needs_features(log, f"a log without the column {served.by[0]!r}")
    if not isinstance(estimate, Band):
        hidden = "were clipped" if served.scorer.clips else "were served at a threshold of 0"
        raise _needs_features(log, f"score {scorer.score}, with bounds that {hidden},")
    # Under cqr, the offset undoes the threshold that the bounds were served with.
    offset = getattr(said.cutoffs, "offset", 0.0) if scorer.score == "cqr" else 0.0
    return scorer.band(estimate.point, estimate.low - offset, estimate.high + offset, estimate.scale)


def _is_fitted_alike(first: Scorer, second: Scorer) -> bool:
    def fitted(scorer: Scorer) -> Sequence[Any]:
        if scorer.difficulty:
            return scorer.difficulty.edges, scorer.difficulty.effects
        return scorer.recalibrator.tables if scorer.recalibrator else ()

    ours, theirs = fitted(first), fitted(second)
    return len(ours) == len(theirs) and all(map(np.array_equal, ours, theirs))


def _needs_features(log: Log, what: str) -> InputError:
    return InputError(
        f"These rows are a prediction log, and {what} needs the model's features too. Add the columns "
        f"{list(_served(log).inputs)[:8]}."
    )
