"""The yardstick that a model keeps of its calibration rows, less whatever could point to a person."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from mlflow_conformal import limits
from mlflow_conformal.columns.categories import Vocabulary
from mlflow_conformal.errors import InputError
from mlflow_conformal.model.calibration import Rule
from mlflow_conformal.model.fitting import CalibrationRows, fit
from mlflow_conformal.model.predictions import Predictions, score_truth
from mlflow_conformal.model.scoring import BaseModel, RecalibrationReport, Scorer
from mlflow_conformal.model.tabular.column import Column
from mlflow_conformal.model.tabular.input_schema import Schema
from mlflow_conformal.model.tabular.libraries import fitted_inputs
from mlflow_conformal.model.thresholds import Controlled, KernelCutoffs, Mondrian, Split, Thresholds, Weighted
from mlflow_conformal.options.versions import CalibrationOptions
from mlflow_conformal.stats.alarms.belief import day_correlation
from mlflow_conformal.stats.alarms.drift import daily_figures
from mlflow_conformal.stats.conformal.quantile import conformal_rank, in_order, rows_needed, tied_beyond_rank
from mlflow_conformal.stats.metrics.summary import Reference, summarise
from mlflow_conformal.stats.metrics.tally import Tally
from mlflow_conformal.stats.outcomes import Bools, Floats, Groups, Ints, Outcomes, Promise

WITHHELD = "(withheld)"
# A value that fewer rows share is rare, unless it is a fiftieth of them and occurs twice.
FEWEST_SHARING = 10
ROWS_TO_JUDGE = 50
_FEW_UNSEEN = 0.02
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|key|index|uuid))$|[a-z](Id|ID)$")
_PERSONAL_NAME = re.compile(
    r"""(^|[\W_])(e-?mail|phone|address|ssn|passport|iban|surname|(first|last|full)[\W_]?name
    |(user|customer|client|patient|member|employee|account|card|phone)[\W_]?(id|name|number|no))$""",
    re.IGNORECASE | re.VERBOSE,
)
_PERSONAL_TEXT = re.compile(
    r"""\w@\w | :// | (\d{1,3}\.){3}\d          # an address
    | \d{7} | (\d[ ()-]{0,2}){9} | [\da-f]{8}-[\da-f]{4}- | [\da-f]{16}     # a long number or key
    | (\w+\W+){6}\w                             # a sentence""",
    re.IGNORECASE | re.VERBOSE,
)


def is_personal(column: str, text: str) -> bool:
    """Say whether a value reads as an identifier or as free text, or its column is named for one."""
    return bool(_PERSONAL_NAME.search(column) or _PERSONAL_TEXT.search(text[:200]))


def is_id(column: pd.Series) -> bool:
    """Say whether a column names its rows: mostly distinct text, or whole numbers that count them."""
    values = column.dropna()
    if len(values) < ROWS_TO_JUDGE:
        return False
    distinct = values.nunique()
    if not pd.api.types.is_float_dtype(values):
        return bool(distinct > len(values) / 2)
    if distinct <= len(values) / 2 or (values % 1).any():
        return False
    counts_rows = values.max() - values.min() < 2 * len(values) or values.is_monotonic_increasing
    return bool(_ID_NAME.search(str(column.name)) or (distinct == len(values) and counts_rows))


def shareable(column: str, groups: Groups, least: float | None = None) -> Bools:
    """Mark the names that are not personal, and that ``least`` rows share or that are not rare."""
    least = least or min(max(len(groups.codes) / 50, 2), FEWEST_SHARING)
    common: Bools = np.bincount(groups.codes + 1, minlength=len(groups.names) + 1)[1:] >= least
    common[common] = [not is_personal(column, groups.names[at]) for at in np.flatnonzero(common)]
    return common


def reference_sample(schema: Schema, frame: pd.DataFrame, rows: Ints) -> pd.DataFrame:
    """Return some rows in comparable form, with other text withheld, and without numbers that identify."""
    columns: dict[str, object] = {}
    for name, values in schema.comparable(frame.iloc[rows]).items():
        if isinstance(values.dtype, pd.CategoricalDtype):
            groups = Groups(values.cat.codes.to_numpy(np.int64), tuple(values.cat.categories))
            texts = np.where(shareable(str(name), groups), np.array(groups.names, object), WITHHELD)
            codes, names = pd.factorize(texts)
            columns[str(name)] = pd.Categorical.from_codes(
                np.append(codes, -1)[groups.codes], pd.Index(names, object)
            )
        elif not (is_id(values) or (is_personal(str(name), "") and values.nunique() > 2)):
            columns[str(name)] = values.to_numpy()
    return pd.DataFrame(columns)


def with_needed_levels(base: BaseModel, frame: pd.DataFrame, options: CalibrationOptions) -> Schema:
    """Return the schema with only the levels that the base model holds or needs, or that are shareable."""
    has_axes = options.score == "normalized" or options.method in ("kernel", "localized")
    fitted, given, schema = fitted_inputs(base.model), base.schema.select(frame), base.schema
    for at, column in enumerate(base.schema.columns):
        if column.levels is None or column.cells:
            continue
        known = Vocabulary(
            tuple(each for each in fitted.encoded.get(column.name, ()) if isinstance(each, str))
        )
        common = shareable(column.name, groups := column.groups(given[column.name]))
        # Levels that leave out many rows would only have those reported as unseen, in every job.
        lacking = np.mean(~np.append(common, True)[groups.codes])
        common &= has_axes or (options.reference_rows > 0 and lacking <= _FEW_UNSEEN)
        levels = zip(column.levels, common, strict=False)
        kept = tuple(each for each, ok in levels if ok or not isinstance(each, str) or known.find(each) >= 0)
        if kept == column.levels:
            continue
        # As plain text, a pandas category needs no list of levels.
        fewer = replace(column, levels=kept or None, dtype=column.dtype.replace("category", "object"))
        lean = replace(schema, columns=(*schema.columns[:at], fewer, *schema.columns[at + 1 :]))
        if column.dtype != "category" or (at not in fitted.coded and _answers_alike(base, lean, frame)):
            schema = lean
    return schema


def _answers_alike(base: BaseModel, schema: Schema, frame: pd.DataFrame) -> bool:
    try:
        return np.array_equal(base.answer(frame).output, replace(base, schema=schema).answer(frame).output)
    except InputError:
        return False


def fitted_parts(
    rows: CalibrationRows,
    options: CalibrationOptions,
    promise: Promise,
    classes: tuple[str, ...],
    segments: Mapping[str, Groups],
    days: Floats | None,
    *,
    by_inputs: bool = False,
) -> dict[str, Any]:
    """Return the fields of a ``Calibration`` that are fitted or measured on its rows.

    ``segments`` and ``days`` run over all the rows of X. ``by_inputs`` adds the coverage of each shareable
    value of the inputs.
    """
    scorer, thresholds, scored = fit(rows, options, promise)
    outcomes = _own_outcomes(scored, scorer, thresholds, options, classes)
    named = {name: each.take(scored.positions) for name, each in segments.items()}
    reference = _reference(outcomes, thresholds, _input_segments(scored, options.by, by_inputs) | named)
    return {
        "scorer": scorer,
        "thresholds": thresholds,
        "reference": with_days(reference, outcomes, None if days is None else days[scored.positions]),
        "recalibration": options.recalibration and _recalibration_report(scored, scorer, outcomes, options),
        "segments": tuple(segments),
        "notes": tuple(_small_group_notes(thresholds, options.alpha, classes)),
    }


def _own_outcomes(
    rows: CalibrationRows,
    scorer: Scorer,
    thresholds: Thresholds,
    options: CalibrationOptions,
    classes: tuple[str, ...],
) -> Outcomes:
    """Assess the rows that gave the scores. Under ``kernel``, each is left out of its own threshold."""
    estimate, cutoffs = rows.estimate(scorer), thresholds.cutoffs(rows.schema, rows.inputs, options.alpha)
    if isinstance(cutoffs, KernelCutoffs):
        places = np.argsort(np.argsort(scorer.scores(estimate, rows.truth), kind="stable"))
        cutoffs = replace(cutoffs, left_out=places)
    said = Predictions(
        len(rows.truth), Vocabulary(classes), scorer, Rule.of(options.reliable), estimate, cutoffs
    )
    return replace(score_truth(said, rows.truth), weights=rows.weights)


def _reference(outcomes: Outcomes, thresholds: Thresholds, segments: Mapping[str, Groups]) -> Reference:
    mondrian = thresholds if isinstance(thresholds, Mondrian) else None
    by = mondrian.columns if mondrian else {}
    summary = summarise(outcomes, segments)
    return Reference(
        task=outcomes.forecast.task,
        alpha=outcomes.forecast.alpha,
        n_calibration=len(thresholds.scores),
        summary=summary,
        classes=outcomes.classes,
        guaranteed=not isinstance(thresholds, Weighted),
        tie_share=_tie_share(thresholds, outcomes.forecast.alpha, summary.total),
        owed_by_class=mondrian is not None and not by,
        # Of several columns, that with the fewest values is watched, such as a forecast's horizon.
        owed_by_column=min(by, key=lambda name: len(set(by[name])), default=None),
        promise=outcomes.forecast.promise,
    )


def with_days(reference: Reference, outcomes: Outcomes, days: Floats | None) -> Reference:
    """Add how the outcomes behind a reference swing from day to day, if their days are known."""
    if days is None:
        return reference
    timed = ~np.isnan(days := np.where(outcomes.counted, days, np.nan))
    weights = None if outcomes.weights is None else outcomes.weights[timed]
    swings = day_correlation(~outcomes.covered[timed], days[timed].astype(np.int64), weights)
    bound, rows_per_day = swings or (None, None)
    by_day = daily_figures(outcomes, days, reference.summary)
    return replace(reference, day_correlation=bound, rows_per_day=rows_per_day, by_day=by_day)


def _tie_share(thresholds: Thresholds, alpha: float, total: Tally) -> float:
    if isinstance(thresholds, Controlled):
        return max((total.coverage or 0.0) - (1 - alpha), 0.0)
    if total.weights and total.coverage:
        # Counting the new row at the largest weight lifts coverage just as ties do.
        rows = total.counted(total.clumping).labelled
        return max(total.coverage - conformal_rank(rows, alpha) / rows, 0.0)
    if isinstance(thresholds, Weighted):
        return 0.0
    pools = [thresholds.scores]
    if isinstance(thresholds, Mondrian):
        large = np.flatnonzero(~thresholds.groups.too_small(alpha))
        pools = [thresholds.groups.group(code) for code in large.tolist()] or pools
    return sum(tied_beyond_rank(pool, alpha) for pool in pools) / sum(map(len, pools))


def _input_segments(rows: CalibrationRows, by: tuple[str, ...], by_inputs: bool) -> dict[str, Groups]:
    """Return the inputs that could be asked for as segments later: those with a few discrete values."""
    segments = {}
    for column in rows.schema.columns:
        values = rows.inputs[column.name]
        if column.shape or not (column.name in by or (by_inputs and _is_discrete(column, values))):
            continue
        if values.nunique() <= limits.SEGMENT_VALUES:
            groups = column.groups(values)
            shown = np.append(shareable(column.name, groups) | (column.name in by), False)[groups.codes]
            if shown.any():
                segments[column.name] = Groups(np.where(shown, groups.codes, -1), groups.names)
    return segments


def _is_discrete(column: Column, values: pd.Series) -> bool:
    if column.kind != "number":
        return column.kind != "time"
    return not (np.floor(numbers := column.numbers(values)) < numbers).any()


def _recalibration_report(
    rows: CalibrationRows, scorer: Scorer, after: Outcomes, options: CalibrationOptions
) -> RecalibrationReport:
    raw = replace(scorer, recalibrator=None)
    pooled = Split(*in_order(rows.scores(raw), rows.weights))
    before = _own_outcomes(rows, raw, pooled, options, after.classes)
    assert after.forecast.probabilities is not None
    flipped = np.count_nonzero(rows.output.argmax(axis=1) != after.forecast.probabilities.argmax(axis=1))
    method = "none" if scorer.recalibrator is None else scorer.recalibrator.method
    return RecalibrationReport(method, summarise(before), summarise(after), int(flipped))


def _small_group_notes(thresholds: Thresholds, alpha: float, classes: tuple[str, ...]) -> list[str]:
    if not isinstance(thresholds, Mondrian):
        return []
    names = [", ".join(each) for each in zip(*thresholds.columns.values(), strict=True)] or classes
    if not (small := [names[code] for code in np.flatnonzero(thresholds.groups.too_small(alpha)[:-1])]):
        return []
    instead = (
        "They share one from their own rows, which covers them together but not one by one."
        if thresholds.rare_apart
        else "The pooled one is used, with no guarantee for that group."
    )
    return [
        f"{', '.join(map(repr, small[:10]))}{', ...' if small[10:] else ''}: fewer than the "
        f"{rows_needed(alpha)} calibration rows that a threshold of its own needs. {instead}"
    ]
