"""Fit XGBoost on a table, calibrate it, measure it on held-out rows, and register it."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from mlflow_conformal import names, plots
from mlflow_conformal.columns.labels import sample_weights, unless_equal
from mlflow_conformal.columns.values import refuse_rows
from mlflow_conformal.diagnosis.advice import shortfall_notes
from mlflow_conformal.errors import InputError
from mlflow_conformal.flavor import load_model, load_spec
from mlflow_conformal.flavor.base_models import FeatureCoding, TreeClassifier, TreeRegressor
from mlflow_conformal.flavor.saving import check_registered_name, staged
from mlflow_conformal.measure.chunks import Progress, select_rows
from mlflow_conformal.model.calibrate import Roles, calibrate
from mlflow_conformal.model.calibration import Calibration
from mlflow_conformal.model.conformal import ConformalModel, FromModel, evaluate
from mlflow_conformal.model.fitting import Folds
from mlflow_conformal.model.tabular.column import Kind
from mlflow_conformal.options.rows import by_name
from mlflow_conformal.options.versions import TrainOptions
from mlflow_conformal.report import style
from mlflow_conformal.sources import open_source
from mlflow_conformal.stats.conformal.quantile import rows_needed
from mlflow_conformal.stats.metrics.evaluation import Report
from mlflow_conformal.stats.metrics.overlap import copies_of
from mlflow_conformal.stats.outcomes import Floats, Ints
from mlflow_conformal.store.connection import store_errors
from mlflow_conformal.store.registry import resolve
from mlflow_conformal.store.versions import earlier_version
from mlflow_conformal.training.registering import TrainResult, register
from mlflow_conformal.training.training_rows import (
    TrainingRows,
    as_spelled,
    column_of,
    giveaway_notes,
    read_training_rows,
)

TREES = 200
PARAMETERS = {"max_depth": 5, "learning_rate": 0.05, "subsample": 0.8, "colsample_bytree": 0.8}
_CUTS = (0.7, 0.85)
_ROWS_TO_ADAPT = 50

Parts: TypeAlias = tuple[Ints, Ints, Ints]


def split_rows(strata: Ints, seed: int) -> Parts:
    """Return the positions of the fit, calibration and test rows: 70/15/15 of each stratum, at random.

    A stratum's first row is always among the fit rows.

    >>> [len(part) for part in split_rows(np.zeros(200, np.int64), seed=0)]
    [140, 30, 30]
    """
    shuffled = np.random.default_rng(seed).permutation(len(strata))
    rank = pd.Series(shuffled).groupby(strata[shuffled]).cumcount().to_numpy()
    order = shuffled[np.argsort(rank / np.bincount(strata)[strata[shuffled]], kind="stable")]
    cuts = [round(len(order) * share) for share in _CUTS]
    fit, calibration, test = (np.sort(part) for part in np.split(order, cuts))
    return fit, calibration, test


def split_by_time(times: Ints) -> Parts:
    """Return the same parts, from the earliest rows to the latest. Rows of one time stay together.

    >>> [part.tolist() for part in split_by_time(np.array([9, 8, 7, 7, 1, 2, 3, 4, 5, 6]))]
    [[4, 5, 6, 7, 8, 9], [2, 3], [0, 1]]
    """
    edges = np.sort(times)[[int(len(times) * share) for share in _CUTS]]
    parts = np.searchsorted(edges, times, side="right")
    fit, calibration, test = (np.flatnonzero(parts == each) for each in range(3))
    return fit, calibration, test


def fit_classifier(
    X: pd.DataFrame,
    codes: Ints,
    classes: Sequence[Any],
    *,
    balanced: bool,
    seed: int,
    weights: Floats | None = None,
) -> TreeClassifier:
    """Fit on ``codes``, which are positions in ``classes``. ``balanced`` gives all classes equal weight."""
    objective: dict[str, Any] = {"objective": "binary:logistic"}
    if len(classes) > 2:
        objective = {"objective": "multi:softprob", "num_class": len(classes)}
    if balanced:
        shares = len(codes) / (len(classes) * np.bincount(codes, weights)[codes])
        weights = shares if weights is None else shares * weights
    return TreeClassifier(*_boost(X, codes, objective, seed, weights), list(classes))


def fit_regressor(
    X: pd.DataFrame, y: Floats, *, seed: int, quantile: float | None = None, weights: Floats | None = None
) -> TreeRegressor:
    """Fit the mean of ``y``, or one of its quantiles."""
    objective: dict[str, Any] = {"objective": "reg:squarederror"}
    if quantile is not None:
        objective = {"objective": "reg:quantileerror", "quantile_alpha": quantile}
    offset, scale = float(np.median(y)), float(np.std(y)) or 1.0
    return TreeRegressor(*_boost(X, (y - offset) / scale, objective, seed, weights), offset, scale)


def _boost(
    X: pd.DataFrame, y: Ints | Floats, objective: Mapping[str, Any], seed: int, weights: Floats | None = None
) -> tuple[Any, FeatureCoding]:
    import xgboost

    # XGBoost samples columns and breaks ties by position, so it gets them in the order of their names.
    encoding, by_name = FeatureCoding.of(X), FeatureCoding.of(X[sorted(X.columns)])
    rows = xgboost.QuantileDMatrix(
        by_name.matrix(X), y, weight=weights, feature_types=by_name.feature_types, enable_categorical=True
    )
    model = json.loads(xgboost.train({**PARAMETERS, **objective, "seed": seed}, rows, TREES).save_raw("json"))
    places = X.columns.get_indexer(pd.Index(by_name.features))
    for tree in model["learner"]["gradient_booster"]["model"]["trees"]:
        tree["split_indices"] = places[tree["split_indices"]].tolist()
    model["learner"]["feature_types"] = encoding.feature_types
    return xgboost.Booster(model_file=bytearray(json.dumps(model).encode())), encoding


def train(data: Any, options: TrainOptions, progress: Progress = lambda text: None) -> TrainResult:
    """Split the labelled rows 70/15/15 into fit, calibration and test, and register a version.

    With the rows, in any order, and the settings of an earlier job, this returns that job's version.
    """
    check_registered_name(options.name)
    source = open_source(data, options.reading)
    columns = as_spelled(source, options.columns)
    chosen = select_rows(source, options.reading, options.rows, columns.time)
    target = column_of(chosen.labels, options.target, "target")
    by = tuple(column_of(source, name, "by") for name in options.calibration.by)
    settings = replace(options.calibration, by=by)
    options = replace(options, target=target, columns=columns, calibration=settings)
    progress(f"Reading {source.name}")
    only = _features_of(options.features_of) if options.features_of else {}
    rows = read_training_rows(chosen, options, only)
    regression = rows.task == "regression"
    if regression and options.class_weight:
        raise InputError(
            f"class_weight needs classes, but {target!r} is a quantity. Leave it out, or set --task."
        )
    split = options.split or ("time" if columns.time else "random")
    (fit, held, test), notes = _split(rows, columns.time if split == "time" else None, options)
    if regression and settings.score is None and settings.method in ("split", "mondrian"):
        adapts = len(held) >= max(_ROWS_TO_ADAPT, 2 * rows_needed(settings.alpha))
        settings = replace(settings, score="normalized" if adapts else "absolute")
        if not adapts:
            notes.append(
                f"{len(held):,} calibration rows are too few to learn a width that adapts, so the score is "
                f"absolute."
            )
    notes += giveaway_notes(rows.table[rows.features].iloc[fit], rows.truth[fit], regression=regression)

    params: dict[str, Any] = {"class_weight": options.class_weight, "split": split, "trees": TREES}
    params |= PARAMETERS
    if options.cv:
        params["cv"] = options.cv
    if columns.weight:
        params["weight"] = columns.weight
    # The default promise is left out, so that a retry finds an earlier release's version.
    chosen_settings = {key: x for key, x in by_name(settings).items() if (key, x) != ("promise", "coverage")}
    described = [params, chosen_settings, columns.time, columns.segment]
    tags = {names.TAG_CALIBRATION: _fingerprint(rows, described)}
    if earlier := earlier_version(options.name, tags):
        with store_errors():
            conformal = load_model(earlier.uri)
        test = _unused(conformal.spec, rows, apart=not options.cv)
    else:
        progress(f"Fitting XGBoost on {len(fit):,} rows, and calibrating on {len(held):,}")
        conformal = _fit(rows, fit, held, replace(options, calibration=settings))
    progress(f"Measuring on {len(test):,} rows, and logging")
    X, y = rows.table.iloc[test], rows.labels.iloc[test]
    report = evaluate(conformal, X, y, segment=columns.segment, sample_weight=columns.weight)
    notes = [*source.notes, *rows.notes, *notes, *conformal.spec.notes]
    notes += [*shortfall_notes(report), *report.notes]
    draw, params["rows_fit"] = partial(_pictures, conformal, report, rows, test), len(fit)
    name, spec, staging = options.name, conformal.spec, staged(conformal)
    return register(
        staging, report, notes, name=name, job="train", tags=tags, params=params, spec=spec, draw=draw
    )


def _features_of(uri: str) -> dict[str, Kind]:
    with store_errors():
        spec = load_spec(resolve(uri).uri)
    if spec is None:
        raise InputError(f"features_of must be a conformal model, got {uri}. Leave columns out with --drop.")
    return dict(list(spec.inputs.items())[: spec.schema.n_features])


def _split(rows: TrainingRows, time: str | None, options: TrainOptions) -> tuple[Parts, list[str]]:
    """Return the positions of the fit, calibration and test rows, by ``time`` or at random; and notes."""
    settings, cv = options.calibration, options.cv
    notes: list[str] = []
    if time is None:
        strata = np.zeros(len(rows.labels), np.int64) if rows.task == "regression" else rows.truth
        parts = split_rows(strata, settings.seed)
    else:
        parts, notes = _split_by_time(rows, time, cv)
    if cv:
        both = np.union1d(*parts[:2])
        parts = both, both, parts[2]
    if len(parts[1]) < (needed := rows_needed(settings.alpha)):
        raise InputError(
            f"alpha={settings.alpha:g} needs at least {needed:,} calibration rows, and {85 if cv else 15}% "
            f"of the {len(rows.labels):,} labelled rows is {len(parts[1]):,}. Give more rows or raise alpha."
        )
    return parts, notes


def _split_by_time(rows: TrainingRows, time: str, cv: int | None) -> tuple[Parts, list[str]]:
    times = rows.table[time]
    refuse_rows(
        times.isna().to_numpy(), times, "a time in every row", "Fill it in, or drop such rows with --since."
    )
    parts = split_by_time(times.rank(method="dense").to_numpy(np.int64))
    if not all(map(len, parts)):
        raise InputError(
            f"split time needs times that cut the rows near 70% and 85%, and too many share one {time!r}. "
            "Give a finer time, or use --split random."
        )
    if rows.task != "regression" and (unseen := sorted(set(rows.labels) - set(rows.labels.iloc[parts[0]]))):
        raise InputError(
            f"split time needs every class among the earliest 70% of the rows, which lack {unseen[:8]}. "
            "Start later with --since, or use --split random."
        )
    first, second = (f"{times.iloc[part].min():%Y-%m-%d %H:%M} UTC" for part in parts[1:])
    fitted = f"{second} are fitted on and" if cv else f"{first} are fitted on, those before {second}"
    return parts, [f"The rows before {fitted} calibrate, and the rest test."]


def _boosted(rows: TrainingRows, options: TrainOptions, fit: Ints) -> tuple[Any, Any]:
    """Return the base model of the rows at some positions, and under ``cqr`` its quantile models."""
    settings, balanced = options.calibration, bool(options.class_weight)
    X, y, seed = rows.table[rows.features].iloc[fit], rows.truth[fit], settings.seed
    if (weights := unless_equal(sample_weights(rows.table.iloc[fit], options.columns.weight))) is not None:
        # XGBoost's regularisation is set for weights near 1.
        weights = weights / weights.mean()
    if rows.task != "regression":
        classes = pd.factorize(rows.labels, sort=True)[1].tolist()
        return fit_classifier(X, y, classes, balanced=balanced, seed=seed, weights=weights), None
    tail = settings.alpha / 2 if settings.promise == "coverage" else settings.alpha
    levels = sorted((tail, 1 - tail)) if settings.score == "cqr" else []
    base, *pair = (fit_regressor(X, y, seed=seed, quantile=q, weights=weights) for q in (None, *levels))
    return base, pair or None


def _fit(rows: TrainingRows, fit: Ints, held: Ints, options: TrainOptions) -> ConformalModel:
    base, pair = _boosted(rows, options, fit)
    X, y, columns = rows.table.iloc[held], rows.labels.iloc[held], options.columns
    roles = Roles(str(y.name), columns.time, columns.segment, columns.weight)
    folds = Folds(options.cv, lambda part: _boosted(rows, options, held[part])) if options.cv else None
    conformal = calibrate(base, X, y, options.calibration, roles, pair, folds)
    fitted = np.sort(conformal.spec.fitting_hashes(rows.table.iloc[fit], rows.labels.iloc[fit]))
    spec = replace(conformal.spec, fitted_hashes=fitted, class_weight=options.class_weight)
    return replace(conformal, spec=spec)


def _fingerprint(rows: TrainingRows, settings: list[Any]) -> str:
    """Return a hash of the rows, in any order, and of all that decides what is made of them."""
    table = pd.concat([rows.table, rows.labels], axis=1)
    hashes = np.sort(pd.util.hash_pandas_object(table, index=False).to_numpy("<u8"))
    described = json.dumps([rows.task, rows.features, list(table), settings], sort_keys=True, default=str)
    return hashlib.sha256(described.encode() + hashes.tobytes()).hexdigest()


def _unused(spec: Calibration, rows: TrainingRows, *, apart: bool) -> Ints:
    """Return an earlier job's test rows, which another order of the rows would not split off again."""
    assert spec.fitted_hashes is not None
    calibrated = copies_of(spec.calibration_hashes, spec.row_hashes(rows.table, rows.labels))
    rest = np.flatnonzero(~(calibrated & apart))
    return rest[~copies_of(spec.fitted_hashes, spec.fitting_hashes(rows.table, rows.labels)[rest])]


def _pictures(conformal: ConformalModel, report: Report, rows: TrainingRows, test: Ints) -> dict[str, bytes]:
    figures = {"feature_importance": plots.feature_importance(conformal)}
    if rows.task != "regression":
        figures["class_balance"] = plots.class_balance(rows.labels)
    said = FromModel(conformal).predict(rows.table.iloc[test])
    pictures = plots.pictures(conformal, report, said, rows.labels.iloc[test])
    return pictures | {title: style.png(figure) for title, figure in figures.items()}
