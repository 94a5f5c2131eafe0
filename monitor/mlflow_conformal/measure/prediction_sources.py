"""Choosing where a job takes its predictions from: the model, or a log of what it served."""

from collections.abc import Iterable
from dataclasses import replace

from mlflow_conformal import flavor
from mlflow_conformal.errors import InputError
from mlflow_conformal.flavor.fetching import describe, model_files
from mlflow_conformal.flavor.layout import SETS_FLAVOR
from mlflow_conformal.flavor.loading import read_spec
from mlflow_conformal.flavor.sets_flavor import load_sets
from mlflow_conformal.model.calibration import Calibration
from mlflow_conformal.model.conformal import FromModel
from mlflow_conformal.model.foreign_sets import ForeignSets
from mlflow_conformal.model.log_layout import has_probabilities
from mlflow_conformal.model.predictions import PredictionSource
from mlflow_conformal.model.served import FromLog, served_columns
from mlflow_conformal.options.rows import LogOptions, ServedOptions
from mlflow_conformal.sources import Source
from mlflow_conformal.store.registry import ModelRef

_NO_STORAGE = "Could not find a registered artifact repository"
_TAKEN_AS_A_LOG = "The input is taken as a log of predictions, as it does not hold the model's features."


def choose_predictions(
    ref: ModelRef,
    source: Source,
    log: LogOptions,
    *,
    others: Iterable[str | None] = (),
    features: bool = False,
) -> PredictionSource:
    """Use the model where the data holds its features, else take the data as a prediction log.

    ``others`` are the columns that the job needs in any case. With ``features``, a log's are read too.
    """
    with model_files(ref.uri):
        return _choose(ref, source, log, others, features=features)


def _choose(
    ref: ModelRef, source: Source, log: LogOptions, others: Iterable[str | None], *, features: bool
) -> PredictionSource:
    spec, unread = what_is_known(ref, log)
    if isinstance(spec, ForeignSets):
        return _registered_sets(ref, spec, source, log)
    if spec is None and (log.alpha is None or log.n_calibration is None):
        raise InputError(
            f"{ref.uri} has no conformal calibration. Add one with `mlflow-conformal calibrate`, or monitor "
            "a log of another library's intervals by giving --alpha and --n-calibration."
        )
    has_features = spec is not None and all(source.find(name) is not None for name in spec.inputs)
    named = log.predictions or bool(log.column)
    if named or not has_features:
        try:
            from_log = served_columns(
                spec,
                source.columns,
                log.column,
                alpha=log.alpha,
                n_calibration=log.n_calibration,
                classes=log.classes,
            )
        except InputError:
            if named or spec is None:
                raise
        else:
            if spec and not named:
                _refuse_if_meant_as_features(spec, source, others)
            notes = (*(() if named else (_TAKEN_AS_A_LOG,)), *unread, *_unwatched(ref, from_log))
            return replace(from_log, has_features=has_features and features, notes=notes)
    assert spec is not None
    if log.alpha not in (None, spec.alpha):
        raise InputError(f"{ref.title} is monitored at its own alpha, {spec.alpha}, got {log.alpha}.")
    # Names a missing column before the wait for the base model.
    source.chunks(spec.inputs)
    return FromModel(flavor.load_model(ref.uri))


def what_is_known(ref: ModelRef, log: LogOptions) -> tuple[Calibration | ForeignSets | None, tuple[str, ...]]:
    """Return what a version's files say of it, and a note if it has none that can be read."""
    try:
        described = describe(ref.uri)
    # Each kind of storage fails in its own way, and a version's source may be no storage at all.
    except Exception as error:
        if ref.version and log.alpha is not None and log.n_calibration is not None:
            return None, (
                f"The files of {ref.title} cannot be read, so --alpha and --n-calibration stand in.",
            )
        if isinstance(error, InputError) or _NO_STORAGE in str(error):
            why = error if isinstance(error, InputError) else f"The source of {ref.title} holds no files."
            raise InputError(
                f"{why} To monitor a log of its intervals or sets, give --alpha and --n-calibration."
            ) from error
        raise
    return load_sets(ref.uri) if SETS_FLAVOR in described.flavors else read_spec(ref.uri, described), ()


def _registered_sets(ref: ModelRef, sets: ForeignSets, source: Source, log: LogOptions) -> FromLog:
    for name, own in (("alpha", sets.reference.alpha), ("n_calibration", sets.reference.n_calibration)):
        if (given := getattr(log, name)) not in (None, own):
            raise InputError(f"{name} must be the version's own, {own}, got {given}. Leave it out.")
    note = f"Only coverage and set size are watched, since {ref.title} is known by its sets alone."
    return replace(sets.log(source.columns, log.column), notes=(note,))


def _unwatched(ref: ModelRef, log: FromLog) -> tuple[str, ...]:
    """Say which alarms cannot fire, so that their silence is not taken for health."""
    if log.calibration is None:
        return (f"Only coverage is watched, since {ref.title} has no calibration to compare the rest with.",)
    if log.reference.task == "regression" or has_probabilities(log.columns):
        return ()
    return (
        "Only coverage and the size of the sets are watched. The Brier score, reliability and ranking are "
        "not measured, since they need the probability of every class.",
    )


def find_log(
    spec: Calibration, source: Source, options: ServedOptions, others: Iterable[str | None]
) -> FromLog | None:
    """Return how to read the rows of a refresh or a gate as a log; None where they are meant as features."""
    if not options.predictions and all(source.find(name) is not None for name in spec.inputs):
        return None
    named = options.predictions or bool(options.column)
    try:
        log = served_columns(spec, source.columns, options.column)
    except InputError:
        if named:
            raise
        return None
    if not named:
        _refuse_if_meant_as_features(spec, source, others)
    return log


def _refuse_if_meant_as_features(spec: Calibration, source: Source, others: Iterable[str | None]) -> None:
    """Traffic that lacks one of a candidate's features would pass the champion's output off as its own."""
    otherwise_needed = {source.find(name) for name in (*others, *spec.by) if name}
    absent = [name for name in spec.inputs if source.find(name) is None]
    present = {source.find(name) for name in spec.inputs} - otherwise_needed - {None}
    if len(present) > len(absent):
        raise InputError(
            f"{source.name} holds most of the model's features, but not {absent[:8]}. Add those. Or, if its "
            "predictions are what this version served, give --predictions."
        )
