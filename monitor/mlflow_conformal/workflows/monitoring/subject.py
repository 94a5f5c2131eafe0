"""What is monitored: a model that is run on features, or a log of what it served."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from mlflow_conformal import flavor
from mlflow_conformal.errors import InputError
from mlflow_conformal.model.columns import Kind
from mlflow_conformal.model.conformal import ConformalModel
from mlflow_conformal.model.served import Served, served_columns
from mlflow_conformal.model.spec import Spec
from mlflow_conformal.sources import Source
from mlflow_conformal.stats.arrays import Bools, Hashes
from mlflow_conformal.stats.outcomes import Outcomes
from mlflow_conformal.stats.reference import Reference
from mlflow_conformal.tracking.registry import ModelRef
from mlflow_conformal.workflows.monitoring.settings import MonitorSettings, listed


@dataclass(frozen=True)
class Subject:
    """``spec`` is None for another library's model. ``features`` says whether its inputs are read."""

    predictor: ConformalModel | Served
    spec: Spec | None
    features: bool

    @property
    def is_log(self) -> bool:
        return isinstance(self.predictor, Served)

    @property
    def _described(self) -> Served | Spec:
        return self.predictor if isinstance(self.predictor, Served) else self.predictor.spec

    @property
    def reference(self) -> Reference:
        return self._described.reference

    @property
    def inputs(self) -> Mapping[str, Kind]:
        return {**self._described.inputs, **(self.spec.inputs if self.spec and self.features else {})}

    def assess(self, chunk: pd.DataFrame, labels: pd.Series | None) -> Outcomes:
        return self.predictor.assess(chunk, labels)

    def row_hashes(self, chunk: pd.DataFrame) -> Hashes:
        return self._described.row_hashes(chunk)

    def identify(self, chunk: pd.DataFrame, labels: Hashes) -> tuple[Hashes, Bools]:
        """Return ``row_hashes``, and which rows equal a calibration row. A log cannot show those."""
        if self.spec is None or self.is_log:
            return self.row_hashes(chunk), np.zeros(len(chunk), bool)
        return self.spec.identify(chunk, labels)


def load_subject(ref: ModelRef, source: Source, settings: MonitorSettings) -> Subject:
    """Use the model where the data holds its features, else take the data as a prediction log."""
    spec = flavor.load_spec(ref.uri)
    if spec is None and (settings.alpha is None or settings.n_calibration is None):
        raise InputError(
            f"{ref.uri} has no conformal calibration. Add one with `mlflow-conformal calibrate`, or monitor "
            "a log of another library's intervals by giving --alpha and --n-calibration."
        )
    found = [source.find(name) is not None for name in spec.inputs] if spec else [False]
    asked = settings.predictions or bool(settings.column) or spec is None
    if asked or not all(found):
        try:
            served = served_columns(
                spec,
                source.columns,
                settings.column,
                alpha=settings.alpha,
                n_calibration=settings.n_calibration,
                classes=settings.classes,
            )
        except InputError:
            if asked:
                raise
        else:
            if spec and not asked:
                _refuse_if_meant_as_features(spec, source, settings)
            return Subject(served, spec, features=all(found) and wants_drift(settings))
    assert spec is not None
    if settings.alpha not in (None, spec.alpha):
        raise InputError(f"{ref.title} is monitored at its own alpha, {spec.alpha}, got {settings.alpha}.")
    # Names a missing column before the wait for the base model.
    source.chunks(spec.inputs)
    return Subject(flavor.load_model(ref.uri), spec, features=True)


def _refuse_if_meant_as_features(spec: Spec, source: Source, settings: MonitorSettings) -> None:
    """Traffic that lacks one of a candidate's features would pass the champion's output off as its own."""
    otherwise_needed = {
        source.find(str(name)) for name in (*listed(settings.segment), settings.time, spec.by)
    }
    absent = [name for name in spec.inputs if source.find(name) is None]
    present = {source.find(name) for name in spec.inputs} - otherwise_needed - {None}
    if len(present) > len(absent):
        raise InputError(
            f"{source.name} holds most of the model's features, but not {absent[:8]}. Add those. Or, if its "
            "predictions are what this version served, give --predictions."
        )


def wants_drift(settings: MonitorSettings) -> bool:
    return settings.drift or settings.drift_pages
