"""Base models that need a wrapper: a plain pyfunc, and the XGBoost models that ``train`` fits.

XGBoost's booster sees a plain matrix, so column names may hold any character, and a category keeps its code
whatever else is in the batch.
"""

import atexit
import io
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import mlflow
import numpy as np
import pandas as pd
from mlflow.exceptions import MlflowException
from numpy.typing import NDArray

from mlflow_conformal.columns.categories import Vocabulary
from mlflow_conformal.columns.labels import parse_target
from mlflow_conformal.errors import InputError
from mlflow_conformal.model.tabular.column import first_tensor
from mlflow_conformal.stats.outcomes import Floats

_NUMERIC = {"double": "float64", "float": "float32", "long": "int64", "integer": "int32", "boolean": "bool"}
_SCORE_NAMES = ("logits", "probabilities")
# A network holds every layer's output for a whole batch.
_BATCH_ROWS = 1_024
_BATCH_VALUES = 2**22
_ONNX_TYPES = {"float": "float32", "double": "float64", "string": "object"}
_LARGEST = float(np.finfo(np.float32).max)
# This many times its spread from zero, a column keeps about four of float32's seven digits.
_FAR = 1_000


def column_types(described: Any) -> dict[str, str]:
    """Return the name of each input's type in a model's signature; nothing if it names no columns."""
    schema = described.get_input_schema()
    if schema is None or schema.is_tensor_spec() or not schema.has_input_names():
        return {}
    return {str(each.name): getattr(each.type, "name", "any") for each in schema.inputs}


def as_signature_type(column: pd.Series, type_name: str) -> pd.Series:
    """Return a column in its signature's type, unless that would change a value."""
    if type_name == "string":
        return column.astype(object).where(column.notna(), None)
    if type_name == "datetime" and isinstance(column.dtype, pd.DatetimeTZDtype):
        return column.dt.tz_convert(None)
    dtype = _NUMERIC.get(type_name)
    if dtype is None or not pd.api.types.is_numeric_dtype(column):
        return column
    if dtype.startswith("float"):
        return column.astype(dtype)
    if column.isna().any():
        return column
    cast = column.astype(dtype)
    return cast if (cast == column).all() else column


@dataclass(frozen=True)
class Tensor:
    """One input of a model. A size of -1 is free, and without a ``dtype`` whole numbers stay whole."""

    name: str | None = None
    dtype: str | None = None
    shape: tuple[int, ...] = ()

    def fitted(self, values: Any) -> NDArray[Any]:
        """Return rows in this input's type and shape."""
        if isinstance(values, pd.DataFrame) and values.shape[1] == 1:
            values = values.iloc[:, 0]
        array: NDArray[Any] = np.asarray(values)
        if array.dtype == object and array.ndim == 1 and np.ndim(array[0]):
            array = np.stack(array.tolist())
        try:
            with np.errstate(invalid="ignore"):
                cast = array.astype(self.dtype or array.dtype)
        except (ValueError, TypeError) as error:
            raise InputError(f"The model takes {self.dtype} ({error}). Pass only its features.") from None
        if cast.dtype.kind in "biu" and (cast != array).any():
            raise InputError(
                f"The model takes {self.dtype}, got {array[cast != array][0]}. Fill in or round such values."
            )
        if self.shape and (cast.ndim != len(self.shape)) and self.shape[1:].count(-1) <= 1:
            return cast.reshape(len(cast), *self.shape[1:])
        return cast


def _tensor_inputs(loaded: Any) -> list[Tensor]:
    """Return a model's inputs; nothing if it takes a table."""
    flavors, schema = loaded.metadata.flavors, loaded.metadata.get_input_schema()
    if "onnx" in flavors:
        return [_of_onnx(each) for each in loaded.get_raw_model().get_inputs()]
    if schema is not None and schema.is_tensor_spec():
        return [Tensor(each.name, each.type.name, (-1, *each.shape[1:])) for each in schema.inputs]
    return [Tensor()] if "pytorch" in flavors and schema is None else []


def _of_onnx(declared: Any) -> Tensor:
    kind = declared.type.removeprefix("tensor(").removesuffix(")")
    shape = tuple(size if isinstance(size, int) else -1 for size in declared.shape)
    return Tensor(declared.name, _ONNX_TYPES.get(kind, kind), shape)


def _run_on_tensors(loaded: Any, inputs: Sequence[Tensor], X: Any) -> Iterator[Any]:
    """Yield a model's answer for each batch of rows."""
    by_name = len(inputs) > 1
    arrays = [each.fitted(X[each.name] if by_name else X) for each in inputs]
    step = max(1, min(_BATCH_ROWS, _BATCH_VALUES // max(sum(each[:1].size for each in arrays), 1)))
    # An ONNX model that was exported without a free first size takes one row at a time.
    step = 1 if inputs[0].shape[:1] == (1,) else step
    for start in range(0, len(arrays[0]), step):
        batch = {each.name: array[start : start + step] for each, array in zip(inputs, arrays, strict=True)}
        yield _run(loaded, batch)


def _run(loaded: Any, batch: dict[str | None, NDArray[Any]]) -> Any:
    flavors, first = loaded.metadata.flavors, next(iter(batch.values()))
    if "onnx" in flavors:
        # Given a signature of columns, MLflow's wrapper flattens a matrix of outputs into one column.
        session = loaded.get_raw_model()
        return dict(zip((each.name for each in session.get_outputs()), session.run(None, batch), strict=True))
    if "pytorch" not in flavors:
        return loaded.predict(first if None in batch else batch)
    if loaded.metadata.get_input_schema() is None:
        first = _as_weights(first, loaded.get_raw_model())
    try:
        return loaded.predict(first)
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"The PyTorch model refused the rows: {str(error).splitlines()[:1]}") from error


def _as_weights(rows: NDArray[Any], network: Any) -> NDArray[Any]:
    """Return rows in the type of a network's weights, unless it looks whole numbers up."""
    looks_up = any("Embedding" in type(each).__name__ for each in network.modules())
    weights = next(network.parameters(), None)
    is_double = weights is not None and str(weights.dtype) == "torch.float64"
    dtype = "float64" if is_double else "float32"
    return rows if looks_up and rows.dtype.kind in "iu" else rows.astype(dtype)


@dataclass(frozen=True)
class PyfuncBase:
    folder: Path
    loaded: Any

    @cached_property
    def _tensors(self) -> list[Tensor]:
        return _tensor_inputs(self.loaded)

    @property
    def feature_names_in_(self) -> list[str]:
        several = [str(each.name) for each in self._tensors] if len(self._tensors) > 1 else []
        if not (names := list(column_types(self.loaded.metadata)) or several):
            raise AttributeError("The model's signature names no columns.")
        return names

    @property
    def n_features_in_(self) -> int:
        shape = self._tensors[0].shape if len(self._tensors) == 1 else ()
        if len(shape) != 2 or shape[1] < 0:
            raise AttributeError("The model's signature counts no columns.")
        return shape[1]

    def table(self, X: Any) -> pd.DataFrame:
        """Return what the model says, with a row for each of X's."""
        try:
            if self._tensors:
                parts = [_as_table(said) for said in _run_on_tensors(self.loaded, self._tensors, X)]
                return pd.concat(parts, ignore_index=True)
            if getattr(X, "ndim", 0) == 1 and self.loaded.metadata.get_input_schema() is not None:
                # MLflow turns a table into what a type hint such as list[str] asks for, but not a Series.
                X = pd.DataFrame(X)
            return _as_table(self.loaded.predict(self._as_signed(X) if isinstance(X, pd.DataFrame) else X))
        except MlflowException as error:
            # MLflow's message quotes all the rows first.
            cause = error.message.rpartition("Error: ")[2]
            raise InputError(f"The pyfunc model refused the rows: {cause}") from error

    def _as_signed(self, X: pd.DataFrame) -> pd.DataFrame:
        types = column_types(self.loaded.metadata)
        return pd.DataFrame({name: as_signature_type(X[name], types.get(name, "any")) for name in X})

    def for_labels(
        self, features: Any, y: pd.Series, classes: Sequence[Any] | None, logits: bool
    ) -> "PyfuncBase":
        """Return the model as a classifier or a regressor, which its files do not say."""
        if classes is None and isinstance(self, PyfuncRegressor):
            classes = _evident_classes(self.table(features), y, logits)
        if classes is None:
            return self
        return PyfuncClassifier(self.folder, self.loaded, pd.Series(list(classes)).tolist())

    def __reduce__(self) -> tuple[Any, ...]:
        # Another process or machine has neither the folder nor, perhaps, the means to unpickle the model.
        packed = io.BytesIO()
        with zipfile.ZipFile(packed, "w") as archive:
            for path in sorted(self.folder.rglob("*")):
                archive.write(path, path.relative_to(self.folder))
        return _unpack, (packed.getvalue(), getattr(self, "classes", None))


@dataclass(frozen=True)
class PyfuncRegressor(PyfuncBase):
    def predict(self, X: Any) -> NDArray[Any]:
        output: NDArray[Any] = self.table(X).to_numpy()
        if output.dtype.kind not in "fiu":
            raise InputError(
                f"A pyfunc regressor must give numbers, got {output.dtype}. For a classifier, return "
                "probabilities and name them with classes (--classes)."
            )
        return output[:, 0] if output.shape[1] == 1 else output


@dataclass(frozen=True)
class PyfuncClassifier(PyfuncBase):
    """The output is a probability or a logit for each class, or for the second of two."""

    classes: Sequence[Any]

    @property
    def classes_(self) -> NDArray[np.object_]:
        return np.array(self.classes, dtype=object)

    def predict_proba(self, X: Any) -> Floats:
        output: NDArray[Any] = self.table(X).to_numpy()
        if output.dtype.kind != "f":
            raise InputError(
                f"A pyfunc classifier must give probabilities, got labels of type {output.dtype}. "
                "Log a model whose predict returns a probability for each class."
            )
        return output


def load_pyfunc_base(folder: Path, classes: Sequence[Any] | None) -> PyfuncBase:
    loaded = mlflow.pyfunc.load_model(str(folder), suppress_warnings=True)
    if classes is None:
        return PyfuncRegressor(folder, loaded)
    return PyfuncClassifier(folder, loaded, pd.Series(list(classes)).tolist())


def _as_table(said: Any) -> pd.DataFrame:
    """Return a model's answer as columns. Of several named outputs, the one with a row of scores counts."""
    if isinstance(said, pd.DataFrame | pd.Series):
        columns = dict(pd.DataFrame(said).items())
        nested = [name for name, each in columns.items() if len(each) and first_tensor(each) is not None]
        said = {name: columns[name].tolist() for name in nested} or said
    if not isinstance(said, Mapping):
        return pd.DataFrame(said)
    wide = {name: each for name, each in said.items() if np.ndim(each) > 1 or _has_named_cells(each)}
    chosen = [name for name in wide if str(name).lower() in _SCORE_NAMES] or list(wide)
    if len(chosen) > 1:
        raise InputError(
            f"A pyfunc model must give one matrix of scores, got {chosen}. Name the one that counts "
            f"{' or '.join(_SCORE_NAMES)}."
        )
    return pd.DataFrame(wide[chosen[0]] if chosen else said)


def _has_named_cells(output: Any) -> bool:
    return isinstance(output, list) and bool(output) and isinstance(output[0], Mapping)


def _evident_classes(output: pd.DataFrame, y: pd.Series, logits: bool) -> list[Any] | None:
    """Return the classes in the order of the output's columns; None for a regressor."""
    task, labels = parse_target(y)
    found = sorted(set(labels.dropna().tolist()))
    values, width = output.to_numpy(), output.shape[1]
    fractions = values.dtype.kind == "f" and bool((values % 1).any())
    if width > 1:
        named = [str(name).removeprefix("probability_") for name in output.columns]
        positions = [Vocabulary(tuple(found)).find(name) for name in named]
        if sorted(positions) == list(range(len(found))):
            return [found[position] for position in positions]
        # Among many classes, some have no row here.
        if named == list(map(str, range(width))) and 0 in found and set(found) <= set(range(width)):
            return list(range(width))
    elif task == "binary" and found == [0, 1] and (fractions or logits):
        return found
    elif not logits and (task == "regression" or (fractions and pd.api.types.is_numeric_dtype(labels))):
        return None
    raise InputError(
        f"A pyfunc classifier must give {'logits' if logits else 'probabilities'} of known classes, got the "
        f"columns {list(output.columns)[:8]} of {values.dtype}. Name their classes in order with classes "
        "(--classes); if they are labels, log a model whose predict gives probabilities."
    )


def _unpack(packed: bytes, classes: Sequence[Any] | None) -> PyfuncBase:
    folder = lasting_folder()
    with zipfile.ZipFile(io.BytesIO(packed)) as archive:
        archive.extractall(folder)
    return load_pyfunc_base(folder, classes)


def lasting_folder() -> Path:
    """Return an empty folder that goes when the process ends, for files that a loaded model still reads."""
    folder = tempfile.mkdtemp(prefix="conformal-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


@dataclass(frozen=True)
class FeatureCoding:
    """The features in order, and the levels of those that are categories.

    XGBoost works in float32, so a column that lies far from zero is counted from one of ``origins``.
    """

    features: Sequence[str]
    levels: Mapping[str, Sequence[str]]
    origins: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, X: pd.DataFrame) -> "FeatureCoding":
        levels = {name: list(X[name].cat.categories) for name in X.select_dtypes("category")}
        origins = {name: _origin(X[name]) for name in X if name not in levels}
        return cls(list(X.columns), levels, {name: origin for name, origin in origins.items() if origin})

    @property
    def feature_types(self) -> list[str]:
        return ["c" if name in self.levels else "q" for name in self.features]

    def matrix(self, X: pd.DataFrame) -> NDArray[np.float32]:
        matrix = np.empty((len(X), len(self.features)), np.float32)
        for position, name in enumerate(self.features):
            matrix[:, position] = self._numbers(X[name], self.levels.get(name), self.origins.get(name, 0.0))
        return matrix

    @staticmethod
    def _numbers(column: pd.Series, levels: Sequence[str] | None, origin: float) -> Any:
        if levels is None:
            # Trees need only the order of values, and XGBoost refuses what overflows float32.
            return np.clip(column.to_numpy(np.float64, na_value=np.nan) - origin, -_LARGEST, _LARGEST)
        given = column.astype("category").cat
        codes = np.append(pd.Index(levels).get_indexer(given.categories), -1)
        return np.where(codes < 0, np.nan, codes)[given.codes.to_numpy()]


def _origin(column: pd.Series) -> float:
    """Return the middle value of a column whose values float32 would blur; else 0."""
    numbers = column.to_numpy(np.float64, na_value=np.nan)
    values = np.unique(numbers[np.isfinite(numbers)])
    if len(values) < 2:
        return 0.0
    low, middle, high = np.quantile(values, [0.25, 0.5, 0.75], method="nearest")
    is_far = abs(middle) > _FAR * (high - low)
    with np.errstate(over="ignore"):
        return float(middle) if is_far and (values.astype(np.float32) != values).any() else 0.0


@dataclass(frozen=True)
class Trees:
    booster: Any
    encoding: FeatureCoding

    @property
    def feature_names_in_(self) -> NDArray[np.object_]:
        return np.array(self.encoding.features, dtype=object)

    @property
    def feature_importances_(self) -> Floats:
        """Each feature's share of the total gain."""
        by_name = self.booster.get_score(importance_type="total_gain")
        gains = np.array([by_name.get(f"f{i}", 0.0) for i in range(len(self.encoding.features))])
        return gains / gains.sum() if gains.any() else gains

    def _output(self, X: pd.DataFrame) -> Floats:
        return np.asarray(self.booster.inplace_predict(self.encoding.matrix(X)), dtype=np.float64)


@dataclass(frozen=True)
class TreeClassifier(Trees):
    classes: Sequence[Any]

    @property
    def classes_(self) -> NDArray[np.object_]:
        return np.array(self.classes, dtype=object)

    def predict_proba(self, X: pd.DataFrame) -> Floats:
        output = self._output(X)
        if len(self.classes) == 2:
            return np.column_stack([1 - output, output])
        return output.reshape(len(X), len(self.classes))


@dataclass(frozen=True)
class TreeRegressor(Trees):
    """XGBoost works in float32, so it is fitted on the target less ``offset``, over ``scale``."""

    offset: float
    scale: float

    def predict(self, X: pd.DataFrame) -> Floats:
        return self._output(X) * self.scale + self.offset
