"""Turning a fitted model and held-out rows into a conformal model, unless the rows would flatter it."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from mlflow_conformal import limits, spellings
from mlflow_conformal.columns.categories import Label, Vocabulary, canonical, truth_value
from mlflow_conformal.columns.labels import as_series, read_truth, sample_weights
from mlflow_conformal.columns.values import as_seconds, find_column, is_unnamed, refuse_rows
from mlflow_conformal.errors import InputError
from mlflow_conformal.model.baseline import fitted_parts, reference_sample, with_needed_levels
from mlflow_conformal.model.calibration import Calibration, Rule, labelled_hashes, output_hashes
from mlflow_conformal.model.conformal import ConformalModel, read_segments, segment_names
from mlflow_conformal.model.fitting import CalibrationRows, Folds
from mlflow_conformal.model.scoring import CLASS_SCORES, ROWS_TO_CHECK, BaseModel, check_faithful
from mlflow_conformal.model.tabular import libraries
from mlflow_conformal.model.tabular.describing import calibration_table, infer_schema
from mlflow_conformal.model.tabular.input_schema import Schema
from mlflow_conformal.options.rows import by_name
from mlflow_conformal.options.versions import CalibrationOptions, RuleOptions, Score
from mlflow_conformal.stats.conformal.quantile import require_rows, rows_needed
from mlflow_conformal.stats.metrics.overlap import RowSketch, copies_of, find_overlap
from mlflow_conformal.stats.outcomes import Bools, Floats, Ints, Promise, Task

_MANY_LABELS = 20
# On fewer rows, a good model is often right every time.
_LEAST_ROWS = 30
_SECONDS_PER_DAY = 86_400
_OF_ONE_CLASS = ("recall", "precision")


@dataclass(frozen=True)
class Roles:
    """What the columns and the model's outputs stand for, as the public ``calibrate`` takes them."""

    target: str | None = None
    time: Any = None
    segment: Any = None
    weight: Any = None
    classes: Sequence[Any] | None = None
    outputs: str | None = None


def fresh_rows(spec: Calibration, X: pd.DataFrame, y: pd.Series) -> tuple[Bools, list[str]]:
    """Mark the rows that the model is not known to have been fitted on, and say how many are left out.

    Where chance explains the equal rows they stay, since only the rare kinds of row would be left.
    """
    known = spec.fitted_hashes
    if known is None or not find_overlap(RowSketch.of(hashes := spec.fitting_hashes(X, y)), known).leaked:
        return np.ones(len(X), bool), []
    fresh = ~copies_of(known, hashes)
    found = f"{len(X) - fresh.sum():,} of {len(X):,} rows are ones that the model was fitted on"
    if fresh.sum() < rows_needed(spec.alpha):
        raise InputError(f"{found}, and calibration needs others. Give newer rows.")
    return fresh, [f"{found}, and are left out."]


def check_not_memorised(model: object, rows: CalibrationRows, *, classifies: bool) -> None:
    """Refuse a model that gives the labels back exactly, as a deep tree does for rows that it has seen."""
    truth = rows.truth
    if len(truth) < _LEAST_ROWS or not np.ptp(truth):
        return
    # Fewer coefficients than rows cannot hold the labels, so such a fit is exact for a reason.
    if 0 < np.size(getattr(libraries.last_step(model), "coef_", ())) < len(truth):
        return
    if classifies:
        chances = rows.output[np.arange(len(truth)), truth.astype(np.int64)]
        # Equal rows with different labels share a leaf. On a new row, a tree's error has no chance at all.
        memorised = (exact := chances == 1).mean() >= 0.99 and chances.min() >= 0.1
    else:
        point = rows.output[:, rows.output.shape[1] // 2]
        exact = np.abs(point - truth) <= 1e-9 * truth.std()
        by_label = pd.Series(exact).groupby(truth).mean()
        # A forecast that repeats an input, such as yesterday's price, is often exact too.
        repeats = rows.inputs.select_dtypes("number").eq(point, axis=0).all().any()
        memorised = exact.all() or (len(by_label) >= _MANY_LABELS and by_label.mean() > 0.5 and not repeats)
    if memorised:
        raise InputError(
            f"Calibration needs rows that the model was not fitted on, but it gives the exact label of "
            f"{exact.sum():,} of these {len(truth):,}, so new rows would not be covered. Hold rows out; or, "
            "to fit and calibrate on the same rows, pass the estimator to calibrate with cv=10."
        )


def calibrate(
    model: Any,
    X: Any,
    y: Any,
    options: CalibrationOptions,
    roles: Roles,
    quantile_models: Sequence[Any] | None = None,
    folds: Folds | None = None,
) -> ConformalModel:
    """Calibrate a fitted model, or the base of a conformal one. See the public ``calibrate``.

    With ``folds``, the model was fitted on these very rows.
    """
    classes, outputs, target, time = roles.classes, roles.outputs, roles.target, roles.time
    schema, positive, source = None, options.positive, None
    said_quantiles = options.score == "cqr" and quantile_models is None
    if isinstance(model, ConformalModel):
        outputs = outputs or model.spec.options["outputs"]
        said_quantiles = True
        schema, classes = model.spec.schema, classes or model.spec.options["classes"]
        positive = kept_positive(model.spec, options.promise) if positive is None else positive
        if options.score in (None, "cqr"):
            quantile_models = quantile_models or model.quantile_models
        source, model, target = model.spec, model.base, target or model.target
    if outputs not in (None, "logits"):
        raise InputError(f"outputs must be 'logits', got {outputs!r}. Leave it out for any other model.")
    pair, logits = _checked_pair(model, quantile_models, options.score), outputs == "logits"

    known = libraries.fitted_inputs(model)
    frame, form = (schema.table(X), None) if schema else calibration_table(X, known)
    labels = as_series(y, len(frame), "y")
    require_rows(len(frame), options.alpha)
    time_column = str(find_column(frame, time).name) if isinstance(time, str) else None
    never = [name for name in (time_column, target) if name is not None]
    maybe = [str(name) for name in (*options.by, labels.name) if name is not None]
    weights = sample_weights(frame, roles.weight)
    never += [str(find_column(frame, roles.weight).name)] if isinstance(roles.weight, str) else []
    maybe += filter(None, [*segment_names(roles.segment), _name_of(roles.weight)])
    from_array = is_unnamed(frame) and not isinstance(X, pd.DataFrame)
    if schema is None:
        schema = infer_schema(frame, known, form=form, from_array=from_array, never=never, maybe=maybe)
        model, classes = _for_labels(model, schema, frame, labels, options.score, roles)
    columns = _column_classes(model, classes, logits)
    task: Task = "regression" if not columns else "binary" if len(columns) == 2 else "multiclass"
    check_task(options, task)
    named = 1 if positive is None else _positive_column(columns, positive, options.promise)
    place = named if task == "binary" else 1
    vocabulary = Vocabulary(columns if place == 1 else columns[::-1])
    promise = promise_of(options.promise, vocabulary.values, positive)
    inputs, by = schema.with_groups(frame, options.by)

    base = BaseModel(model, pair, inputs, len(columns), place, logits)
    base = replace(base, schema=(inputs := with_needed_levels(base, frame, options)))
    groups, days = read_segments(frame, roles.segment, inputs, {}), day_numbers(frame, time)
    rows, left_out = _labelled_rows(base, frame, labels, vocabulary, source)
    rows = rows.weighted(weights)
    if folds is None:
        check_not_memorised(model, rows, classifies=bool(columns))
    check_faithful(
        base, frame.iloc[rows.positions[:ROWS_TO_CHECK]], said_quantiles or libraries.gives_quantiles(model)
    )
    check_range(rows, labels, options)
    options = replace(options, by=by, score=_settled_score(options.score, task, rows))
    unseen = folds.cross_fitted(base, frame, rows, _seconds(frame, time), options.seed) if folds else rows
    kept = np.sort(np.random.default_rng(options.seed).permutation(rows.positions)[: options.reference_rows])
    parts = fitted_parts(unseen, options, promise, vocabulary.names, groups, days, by_inputs=len(kept) > 0)
    parts["notes"] += (*left_out, *_task_notes(task, rows))
    exact, rounded = labelled_hashes(inputs, frame, *read_truth(labels, len(frame), vocabulary))
    settled = {
        "classes": list(columns) or None,
        "outputs": outputs,
        "positive": columns[named] if task == "binary" or promise.positive is not None else None,
        "target": target or (labels.name if isinstance(labels.name, str) else None),
    }
    spec = Calibration(
        schema=inputs,
        classes=vocabulary.values,
        positive_column=place,
        calibration_hashes=exact[rows.positions],
        rounded_hashes=rounded[rows.positions],
        output_hashes=output_hashes(rows.estimate(parts["scorer"]), rows.truth, None),
        fitted_hashes=source.fitted_hashes if source else None,
        class_weight=source.class_weight if source else None,
        options={**stored_options(options), **settled},
        sample=reference_sample(inputs, frame, kept) if len(kept) else None,
        time_column=time_column or _name_of(time),
        **parts,
    )
    if folds:
        note = f"The scores are from out-of-fold predictions, so {promise.rate} has no finite-sample proof."
        fitted = np.sort(spec.fitting_hashes(frame, labels)[rows.positions])
        spec = replace(spec, fitted_hashes=fitted, notes=(*spec.notes, note))
    return ConformalModel(spec, model, pair)


def stored_options(options: CalibrationOptions) -> dict[str, Any]:
    # Without a rule the limit has no effect, and must not make two calibrations differ.
    stored = by_name(options if options.reliable.rule else replace(options, reliable=RuleOptions()))
    return {**stored, "by": list(options.by) if len(options.by) > 1 else next(iter(options.by), None)}


def check_task(options: CalibrationOptions, task: Task) -> None:
    scores: tuple[str, ...] = ("absolute", "normalized", "cqr") if task == "regression" else ("lac", "aps")
    scores += ("raps",) * (task == "multiclass")
    promise = Promise(options.promise)
    if (promise.decides and task == "regression") or (promise.side and task != "regression"):
        others = "upper or lower" if promise.decides else "recall, precision or accuracy"
        raise InputError(f"A {task} model can promise coverage, {others}, got {promise.name!r}.")
    if promise.decides and options.score not in (None, "lac"):
        raise InputError(f"promise={promise.name!r} needs the score lac, got {options.score!r}. Give that.")
    if options.score not in (None, *scores):
        raise InputError(
            f"score for a {task} model must be one of {', '.join(scores)}, got {options.score!r}."
        )
    if task == "regression" and options.recalibration is not None:
        raise InputError(f"recalibration={options.recalibration!r} needs a classifier. Leave it out.")
    if task == "regression" and options.method == "mondrian" and not options.by:
        raise InputError(
            "method='mondrian' needs groups, and a regressor has no classes. Name a column with by."
        )
    if task != "regression" and (options.floor, options.ceiling) != (None, None):
        raise InputError("floor and ceiling need a regressor, got a classifier. Leave them out.")
    if rule := Rule.of(options.reliable):
        rule.check_task(task)


def check_range(rows: CalibrationRows, labels: pd.Series, options: CalibrationOptions) -> None:
    for name, limit, beyond in (("floor", options.floor, np.less), ("ceiling", options.ceiling, np.greater)):
        if limit is not None:
            rule, remedy = f"values within the {name} of {limit:g}", f"Correct the label, or move the {name}."
            refuse_rows(beyond(rows.truth, limit), labels.iloc[rows.positions], rule, remedy)


def _for_labels(
    model: Any, schema: Schema, frame: pd.DataFrame, labels: pd.Series, score: Score | None, roles: Roles
) -> tuple[Any, Sequence[Any] | None]:
    """Return the model and its classes, where only the labels can tell that it is a classifier."""
    classes = roles.classes
    if classes is None and score not in (None, *CLASS_SCORES):
        return model, None
    if hasattr(model, "for_labels"):
        first = schema.features(schema.restore(frame.iloc[:ROWS_TO_CHECK], schema.names)[0])
        return model.for_labels(first, labels, classes, roles.outputs == "logits"), classes
    if classes is None and libraries.gives_a_probability(model):
        return model, (0, 1) if read_truth(labels, len(labels), Vocabulary((0, 1)))[1] is None else None
    return model, classes


def _task_notes(task: Task, rows: CalibrationRows) -> list[str]:
    if task != "regression" or not np.isin(rows.truth, (0, 1)).all() or not np.ptp(rows.truth):
        return []
    return [
        "Every label is 0 or 1, but the model names no classes and is taken as a regressor. If it gives a "
        'probability, pass classes=[0, 1]; if a logit, also outputs="logits".'
    ]


def _column_classes(model: Any, classes: Sequence[Any] | None, logits: bool) -> tuple[Label, ...]:
    """Return the label of each column of the model's probabilities; none for a regressor."""
    own = libraries.own_classes(model, logits)
    if classes is None and own is None:
        if logits:
            raise InputError(
                'outputs="logits" needs the classes. Name them in order with classes (--classes).'
            )
        return ()
    named = libraries.as_labels(classes) if classes is not None else own or ()
    limits.enforce(len(named), limits.CLASSES, "classes", "Merge the rare ones.")
    if len(named) < 2 or len(set(named)) < len(named) or len(named) != len(own or named):
        wanted = f"the model's {len(own)}" if own and len(own) > 1 else "two or more"
        raise InputError(f"classes must name {wanted} distinct classes, got {list(named[:12])}.")
    places = [Vocabulary(named).find(each) for each in own or ()]
    if own and sorted(places) == list(range(len(named))) and own != tuple(range(len(own))):
        # The model's own names decide which column is which, whatever order they were listed in.
        return tuple(named[place] for place in places)
    return named


def kept_positive(spec: Calibration, promise: str) -> object:
    """Return the positive class that a new calibration of a model takes over, if it has a use for one."""
    may_be_default = spec.promise.positive is None and spec.positive_column == 1
    if promise in _OF_ONE_CLASS and may_be_default and not _names_its_positive(spec.classes):
        return None
    return spec.options["positive"] if spec.task == "binary" or promise in _OF_ONE_CLASS else None


def _names_its_positive(classes: tuple[Label, ...]) -> bool:
    return len(classes) == 2 and bool(truth_value(canonical(classes[1])))


def promise_of(name: str, classes: tuple[Label, ...], positive: object) -> Promise:
    """``classes`` are in the conformal model's order, so a binary model's positive one is the second."""
    if name not in _OF_ONE_CLASS:
        return Promise(name)
    if positive is None and not _names_its_positive(classes):
        raise InputError(f"{name.title()} is of one class. Name it with positive: {list(classes[:12])}.")
    return Promise(name, 1 if len(classes) == 2 else _positive_column(classes, positive, name))


def _positive_column(classes: tuple[Label, ...], positive: object, promise: str) -> int:
    """Return the place of the class that was named as positive."""
    if len(classes) != 2 and promise not in _OF_ONE_CLASS:
        raise InputError(
            f"positive={positive!r} needs a binary classifier, or the promise recall or precision. "
            "Leave it out."
        )
    for spell in (str, canonical):
        if spell(positive) in (names := [spell(each) for each in classes]):
            return names.index(spell(positive))
    has_text = any(isinstance(each, str) for each in classes)
    if not has_text and (place := Vocabulary(classes).find(positive)) >= 0:
        return place
    hint = spellings.suggestion(str(positive), map(str, classes))
    raise InputError(f"positive must be one of the classes {list(classes)}, got {positive!r}. {hint}")


def _checked_pair(model: Any, pair: Sequence[Any] | None, score: str | None) -> tuple[Any, Any] | None:
    libraries.check_fitted(model)
    if pair is None:
        return None
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise InputError(f"quantile_models must be a pair of fitted models (low, high), got {pair!r:.80}.")
    if score not in (None, "cqr") or np.size(getattr(model, "classes_", ())):
        raise InputError("quantile_models needs a regressor and score='cqr'. Leave it out otherwise.")
    for each in pair:
        libraries.check_fitted(each)
    return pair[0], pair[1]


def _name_of(time: Any) -> str | None:
    name = getattr(time, "name", None)
    return name if isinstance(name, str) and name else None


def day_numbers(frame: pd.DataFrame, time: Any) -> Floats | None:
    return None if (seconds := _seconds(frame, time)) is None else np.floor(seconds / _SECONDS_PER_DAY)


def _seconds(frame: pd.DataFrame, time: Any) -> Floats | None:
    if time is None:
        return None
    times = find_column(frame, time) if isinstance(time, str) else as_series(time, len(frame), "time")
    if isinstance(times.dtype, pd.DatetimeTZDtype):
        times = times.dt.tz_localize(None)
    return as_seconds(times)


def known_labels(labels: pd.Series, classes: Vocabulary) -> tuple[Floats, Ints]:
    """Return each row's truth, and the positions of those that have one. A strange class is refused."""
    truth, unknown = read_truth(labels, len(labels), classes)
    if unknown is not None:
        rule = f"the model's classes, {list(classes.values[:12])}"
        remedy = (
            "Drop such rows; or, for a model fitted on 0, 1, ..., name its classes in order with classes."
        )
        refuse_rows(unknown.codes >= 0, labels, rule, remedy)
    positions = np.flatnonzero(~np.isnan(truth))
    if blank := len(labels) - len(positions):
        warnings.warn(
            f"{blank:,} of {len(labels):,} calibration rows have no label, and are left out.", stacklevel=4
        )
    return truth, positions


def _labelled_rows(
    base: BaseModel, frame: pd.DataFrame, labels: pd.Series, classes: Vocabulary, source: Calibration | None
) -> tuple[CalibrationRows, list[str]]:
    truth, positions = known_labels(labels, classes)
    notes: list[str] = []
    if source:
        fresh, notes = fresh_rows(source, frame, labels)
        positions = positions[fresh[positions]]
    for note in notes:
        warnings.warn(note, stacklevel=4)
    if len(positions) < len(frame):
        frame = frame.iloc[positions]
    answer = base.answer(frame)
    return CalibrationRows(base.schema, positions, answer.inputs, answer.output, truth[positions]), notes


def _settled_score(score: Score | None, task: Task, rows: CalibrationRows) -> Score:
    if task != "regression":
        return score or "lac"
    has_quantiles = rows.output.shape[1] == 3
    if score == "cqr" and not has_quantiles:
        raise InputError(
            "score='cqr' needs quantiles. Pass quantile_models=(low, high), or a model that predicts three "
            "quantiles; or use score='normalized', which needs neither."
        )
    return score or ("cqr" if has_quantiles else "absolute")
