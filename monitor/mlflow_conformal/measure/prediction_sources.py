"""Where a job takes its predictions from: the model, its raw outputs, or a log of what it served."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TypeAlias

from mlflow_conformal import flavor
from mlflow_conformal.errors import InputError
from mlflow_conformal.flavor.fetching import describe, model_files
from mlflow_conformal.flavor.layout import BASE, FLAVOR, SETS_FLAVOR
from mlflow_conformal.flavor.sets_flavor import load_sets
from mlflow_conformal.model.calibration import Calibration
from mlflow_conformal.model.conformal import FromModel
from mlflow_conformal.model.foreign_sets import ForeignSets
from mlflow_conformal.model.log_checks import version_column
from mlflow_conformal.model.log_layout import VECTOR, check_agreement, has_probabilities
from mlflow_conformal.model.log_refresh import Log, at_another_level
from mlflow_conformal.model.predictions import PredictionSource
from mlflow_conformal.model.raw_outputs import FromOutputs
from mlflow_conformal.model.reading import Reading
from mlflow_conformal.model.rows import FromRows
from mlflow_conformal.model.served import FromLog, served_columns
from mlflow_conformal.model.tabular.outputs import Outputs
from mlflow_conformal.options.rows import LogOptions, ServedOptions
from mlflow_conformal.sources import Source
from mlflow_conformal.store.registry import ModelRef

Others: TypeAlias = Iterable[str | None]

_NO_STORAGE = "Could not find a registered artifact repository"


class _FromServedRows(FromRows):
    """The hashes in a served model's log are of its estimates, which calibration rows may well share."""

    knows_calibration_rows = False


def choose_predictions(
    ref: ModelRef, source: Source, log: LogOptions, *, others: Others = (), features: bool = False
) -> PredictionSource:
    """Use the model where the data holds its features, else take the data as a prediction log.

    ``others`` are the columns that the job needs in any case. With ``features``, a log's are read too.
    """
    with model_files(ref.uri):
        spec, unread = what_is_known(ref, log)
        if isinstance(spec, ForeignSets):
            return _registered_sets(ref, spec, source, log)
        if spec is None:
            if log.alpha is None or log.n_calibration is None:
                raise InputError(
                    f"{ref.uri} has no conformal calibration. Add one with `mlflow-conformal calibrate`, or "
                    "monitor a log of another library's intervals by giving --alpha and --n-calibration."
                )
            theirs = served_columns(
                None,
                source.columns,
                log.column,
                alpha=log.alpha,
                n_calibration=log.n_calibration,
                classes=log.classes,
            )
            note = f"Only coverage is watched, since {ref.title} has no calibration to compare the rest with."
            return replace(with_versions_checked(theirs, source, others), notes=(*unread, note))
        check_agreement(spec, log.alpha, log.n_calibration, log.classes)
        if (found := find_log(ref, spec, source, log, others)) is None:
            # Names a missing column before the wait for the base model.
            source.chunks(spec.inputs)
            return FromModel(replace(flavor.load_model(ref.uri), spec=spec))
    if spec.served_alpha is not None:
        found = at_another_level(found)
    if not isinstance(found, FromLog):
        return found
    # An alarm that cannot fire must be named, so that its silence is not taken for health.
    cost = spec.promise.cost if spec.promise.decides else "size of the sets"
    unwatched = (
        f"Only {spec.promise.rate} and the {cost} are watched. The Brier score, reliability and ranking are "
        "not measured, since they need the probability of every class.",
    )
    is_whole = spec.task == "regression" or has_probabilities(found.columns)
    return replace(
        found, has_features=features and _has_features(spec, source), notes=() if is_whole else unwatched
    )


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
    if SETS_FLAVOR in described.flavors:
        return load_sets(ref.uri), ()
    spec = flavor.load_spec(ref.uri)
    return spec and spec.at_alpha(log.alpha or spec.alpha), ()


def find_log(
    ref: ModelRef, spec: Calibration, source: Source, options: ServedOptions, others: Others
) -> Log | None:
    """Return how every job reads a table as a version's log; None where it is meant as the features."""
    if kept := _FromServedRows.found(spec, source.columns):
        return kept
    named = options.predictions or bool(options.column)
    if not named and _has_features(spec, source):
        return None
    if (
        not options.predictions
        and describe(ref.uri).flavors[FLAVOR]["parts"].get(BASE, {}).get("format") == "outputs"
    ):
        raw = FromOutputs.found(
            replace(flavor.load_model(ref.uri), spec=spec), source.columns, options.column
        )
        if raw is not None:
            return None if raw.inputs == spec.inputs else raw
    try:
        log = served_columns(spec, source.columns, options.column)
    except InputError:
        if named:
            raise
        return None
    if not named:
        _refuse_if_meant_as_features(spec, source, others)
    return with_versions_checked(log, source, (*others, *spec.inputs))


def as_remembered(log: LogOptions, reading: Reading | None, source: Source) -> LogOptions:
    """Return the options that read an input as its series does, unless the job has options of its own."""
    if reading is None or log.predictions or log.column:
        return log
    if reading.form == "served":
        return replace(log, predictions=True, column=reading.columns)
    # A version knows its raw outputs in any form.
    return replace(log, column=reading.columns) if all(map(source.find, reading.columns.values())) else log


def reading_of(source: PredictionSource, log: LogOptions) -> Reading:
    """Return how a series remembers that it reads this source."""
    if isinstance(source, FromLog):
        return Reading("served", {**source.columns, **log.column})
    if not isinstance(source, FromModel):
        return Reading("served")
    if not isinstance(outputs := source.model.base, Outputs):
        return Reading("features")
    raw = source if isinstance(source, FromOutputs) else FromOutputs(source.model)
    own = zip(outputs.roles, outputs.feature_names_in_, strict=True)
    return Reading(
        "outputs", {VECTOR: raw.packed} if raw.packed else {x: raw.columns.get(name, name) for x, name in own}
    )


def with_versions_checked(log: FromLog, source: Source, others: Others) -> FromLog:
    """Let a log refuse rows of several versions, by a column that the job has no other use for."""
    taken = {source.find(name) for name in others if name}
    return replace(log, version=version_column([name for name in source.columns if name not in taken]))


def _has_features(spec: Calibration, source: Source) -> bool:
    return all(source.find(name) is not None for name in spec.inputs)


def _registered_sets(ref: ModelRef, sets: ForeignSets, source: Source, log: LogOptions) -> FromLog:
    for name, own in (("alpha", sets.reference.alpha), ("n_calibration", sets.reference.n_calibration)):
        if (given := getattr(log, name)) not in (None, own):
            raise InputError(f"{name} must be the version's own, {own}, got {given}. Leave it out.")
    note = f"Only coverage and set size are watched, since {ref.title} is known by its sets alone."
    return replace(sets.log(source.columns, log.column), notes=(note,))


def _refuse_if_meant_as_features(spec: Calibration, source: Source, others: Others) -> None:
    """Traffic that lacks one of a candidate's features would pass the champion's output off as its own."""
    otherwise_needed = {source.find(name) for name in (*others, *spec.by) if name}
    absent = [name for name in spec.inputs if source.find(name) is None]
    present = {source.find(name) for name in spec.inputs} - otherwise_needed - {None}
    if len(present) > len(absent):
        raise InputError(
            f"{source.name} holds most of the model's features, but not {absent[:8]}. Add those. Or, if its "
            "predictions are what this version served, give --predictions."
        )
