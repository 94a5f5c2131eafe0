"""Checked probabilities or values from a fitted model of any library, or from a table of its outputs."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

from mlflow_conformal.columns.categories import Label, Vocabulary
from mlflow_conformal.columns.values import find_column, refuse_rows
from mlflow_conformal.errors import InputError
from mlflow_conformal.model.tabular.libraries import is_a, is_catboost, last_step, objective, own_classes
from mlflow_conformal.stats.conformal.scores import both_classes
from mlflow_conformal.stats.outcomes import Floats, Ints

SUM_TOLERANCE = 1e-3
LOGITS_HINT = 'If they are logits, pass outputs="logits" (--outputs logits).'
_ROUNDING = 1e-6
_REFUSALS = (ValueError, TypeError, LookupError, AttributeError)
_ONE_AGAINST_REST = re.compile("ova|ovr|OneVsAll")
# A classifier whose predict is defined here need not be asked twice.
_PICK_THE_LIKELIEST = (
    "lightgbm.",
    "mlflow_conformal.",
    "sklearn.calibration",
    "sklearn.ensemble._forest",
    "sklearn.ensemble._gb",
    "sklearn.ensemble._hist_gradient_boosting",
    "sklearn.linear_model",
    "sklearn.naive_bayes",
    "sklearn.neural_network",
    "sklearn.tree",
    "xgboost.",
)
# These objectives predict a label or a margin, so the link to probabilities is applied here.
_FROM_MARGIN: dict[str, Callable[[Floats], Floats]] = {
    "multi:softmax": lambda margin: softmax(margin, axis=1),
    "binary:logitraw": expit,
}


def probabilities(model: Any, features: Any, index: pd.Index, n_classes: int, logits: bool = False) -> Floats:
    """Return (n, classes) probabilities in the model's own order of classes."""
    output = _output(model, _class_method(model, logits), features, len(index))
    if logits:
        output = _from_logits(output, index)
    if output.shape[1] == 1 and n_classes == 2:
        output = both_classes(output[:, 0])
    if output.shape[1] != n_classes:
        raise InputError(
            f"The model must give {n_classes} probabilities for each row, got {output.shape[1]}."
        )
    # A model of each class against the rest gives probabilities that do not sum to 1.
    sums = output.sum(axis=1, keepdims=True) if n_classes > 2 else np.ones(1)
    if (np.abs(sums - 1) > _ROUNDING).any() and _ONE_AGAINST_REST.search(objective(model)):
        output = output / sums
    return checked_probabilities(output, index, "The model", SUM_TOLERANCE, f" {LOGITS_HINT}")


def _from_logits(logits: Floats, index: pd.Index) -> Floats:
    # A class that is ruled out has the logit -inf.
    if not (sound := np.isfinite(logits.max(axis=1))).all():
        row = int(sound.argmin())
        raise InputError(
            f"The model must give finite logits, got {logits[row, :10].tolist()} in row {index[row]}. "
            "Check that row's features."
        )
    if logits.shape[1] == 1:
        return np.asarray(expit(logits))
    # Temperature needs the order of the least likely classes, which zeros would lose.
    return np.asarray(np.maximum(softmax(logits, axis=1), np.finfo(np.float64).tiny))


def check_logits(model: Any, features: Any, n_rows: int) -> None:
    """Refuse probabilities that were called logits, which softmax would flatten without an error."""
    output = _output(model, _class_method(model, True), features, n_rows)
    if output.shape[1] == 1:
        are_probabilities = output.min() >= 0 and output.max() <= 1
    else:
        are_probabilities = (np.abs(output.sum(axis=1) - 1) <= SUM_TOLERANCE).all()
    if are_probabilities:
        raise InputError(
            f'outputs="logits" needs a model that gives logits, got probabilities such as '
            f"{output[0, :10].round(3).tolist()}. Leave it out."
        )


def decisions(model: Any, features: Any, n_rows: int) -> Ints | None:
    """Return the place of the class that a classifier picks for each row, if it has a rule of its own."""
    last = last_step(model)
    home = getattr(getattr(type(last), "predict", None), "__module__", None)
    if not (home and n_rows and hasattr(model, "predict_proba")) or home.startswith(_PICK_THE_LIKELIEST):
        return None
    said = np.asarray(_call(model, "predict", features))
    if (classes := own_classes(model)) is None or said.size != n_rows:
        return None
    places = Vocabulary(classes).match(pd.Series(said.reshape(-1)))[0]
    # Some models answer predict with a probability.
    return places if (places >= 0).all() else None


def checked_probabilities(
    values: Floats, index: pd.Index, source: str, tolerance: float, hint: str = ""
) -> Floats:
    if not len(values):
        return values
    with np.errstate(invalid="ignore"):
        sums = values @ np.ones(values.shape[1])
    least, most = values.min(), values.max()
    if (
        least >= -_ROUNDING
        and most <= 1 + _ROUNDING
        and 1 - tolerance <= sums.min() <= sums.max() <= 1 + tolerance
    ):
        return values if least >= 0 and most <= 1 else values.clip(0, 1)
    sound = ((values >= -_ROUNDING) & (values <= 1 + _ROUNDING)).all(axis=1) & (np.abs(sums - 1) <= tolerance)
    row = int(sound.argmin())
    raise InputError(
        f"{source} must give probabilities between 0 and 1 that sum to 1, got {values[row, :10].tolist()} "
        f"in row {index[row]}. Check that row, and that these are not scores or percentages.{hint}"
    )


def values(model: Any, features: Any, index: pd.Index) -> Floats:
    """Return a regressor's (n, outputs) predictions. They are a copy, as a model may hand back its input."""
    if not hasattr(model, "predict"):
        raise InputError(
            "A model with predict_proba must name its classes. Give it classes_, or pass classes."
        )
    output = _output(model, "predict", features, len(index)).copy()
    if not (finite := np.isfinite(output)).all():
        row = int(finite.all(axis=1).argmin())
        raise InputError(
            f"The model must give finite predictions, got {output[row].tolist()} in row {index[row]}. "
            "Check that row's features."
        )
    return output


def _class_method(model: Any, logits: bool) -> str:
    methods = ("decision_function", "predict_proba") if logits else ("predict_proba",)
    return next((name for name in methods if hasattr(model, name)), "predict")


def _call(model: Any, method: str, features: Any) -> Any:
    try:
        if is_a(model, "xgboost", "Booster"):
            return _booster_output(model, features)
        if is_a(model, "xgboost", "XGBClassifier") and model.objective == "binary:logitraw":
            return expit(model.predict(features, output_margin=True))
        if is_catboost(model) and not hasattr(model, "predict_proba") and len(model.classes_):
            return model.predict(features, prediction_type="Probability")
        return getattr(model, method)(features)
    except Exception as error:
        library = type(error).__module__.partition(".")[0].lstrip("_")
        refused = isinstance(error, _REFUSALS) or library in ("catboost", "onnxruntime")
        if isinstance(error, InputError) or not refused:
            raise
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise InputError(f"The base model refused these rows: {reason}{_blank_hint(features)}") from error


def _output(model: Any, method: str, features: Any, n_rows: int) -> Floats:
    said = _call(model, method, features)
    try:
        output: Floats = np.asarray(said, dtype=np.float64)
    except (ValueError, TypeError) as error:
        raise InputError(
            f"The model's {method} must give numbers ({error}). "
            "A classifier needs predict_proba and classes_."
        ) from error
    if output.ndim not in (1, 2) or len(output) != n_rows:
        raise InputError(f"The model must answer each of {n_rows:,} rows, got the shape {output.shape}.")
    return output.reshape(len(output), -1)


def _blank_hint(features: Any) -> str:
    if getattr(features, "ndim", 0) not in (1, 2):
        return ""
    blank = pd.DataFrame(features).isna()
    if not blank.to_numpy().any():
        return ""
    row, column = np.argwhere(blank.to_numpy())[0]
    return (
        f" (Column {blank.columns[column]!r} is missing, or an unseen category, in row {blank.index[row]}.)"
    )


def _booster_output(booster: Any, features: Any) -> Any:
    import xgboost

    learner = json.loads(booster.save_config())["learner"]
    link = _FROM_MARGIN.get(learner["objective"]["name"])
    if learner["gradient_booster"]["name"] == "gblinear":
        output = booster.predict(xgboost.DMatrix(features), output_margin=link is not None)
    else:
        # Unlike its wrapper, a Booster goes on past the round at which training stopped early.
        rounds = (0, 0) if (best := booster.attr("best_iteration")) is None else (0, int(best) + 1)
        output = booster.inplace_predict(
            features, iteration_range=rounds, predict_type="margin" if link else "value"
        )
    return link(output) if link else output


@dataclass(frozen=True)
class Outputs:
    """``feature_names_in_`` are the columns that hold the outputs.

    Those are the probability of the last of two ``classes_``, or of each; or else a prediction, two bounds,
    or a prediction between two bounds. ``packed`` is the one column that calibration's rows hold those in.
    """

    feature_names_in_: tuple[str, ...]
    classes_: tuple[Label, ...] | None = None
    packed: str | None = None

    gives_quantiles = True

    @property
    def roles(self) -> tuple[str, ...]:
        """Our name for each of the columns."""
        count = len(self.feature_names_in_)
        if self.classes_:
            return ("probability",) if count == 1 else class_columns("probability", self.classes_)
        return (("prediction",), ("lower", "upper"), ("lower", "prediction", "upper"))[count - 1]

    def decision_function(self, X: pd.DataFrame) -> Floats:
        """Return the outputs as they are, for a table of logits."""
        values: Floats = X.to_numpy(np.float64, na_value=np.nan)
        for at, name in enumerate(X):
            bad = ~np.isfinite(values[:, at])
            refuse_rows(bad, X[name], "a finite number in every row", "Leave out rows that have no output.")
        return values

    def predict(self, X: Any) -> Floats:
        values = self.decision_function(X)
        return np.insert(values, 1, values.mean(axis=1), axis=1) if values.shape[1] == 2 else values

    def predict_proba(self, X: Any) -> Floats:
        values = self.decision_function(X)
        values = both_classes(values[:, 0]) if values.shape[1] == 1 else values
        values = checked_probabilities(values, X.index, "The table", rounding(values))
        shares: Floats = values / values.sum(axis=1, keepdims=True)
        return shares

    def unpack(self, X: pd.DataFrame) -> pd.DataFrame:
        """Return the rows with a column for each class in place of the ``packed`` one."""
        from mlflow_conformal.model.served import whole_vectors

        if self.packed is None or self.classes_ is None:
            return X
        cells = find_column(X, self.packed)
        values = whole_vectors(cells, Vocabulary(self.classes_), range(len(self.classes_)))
        if len(self.feature_names_in_) == 1:
            values = values[:, 1:]
        unpacked = pd.DataFrame(values, X.index, list(self.feature_names_in_))
        return pd.concat([unpacked, X.drop(columns=[cells.name, *unpacked], errors="ignore")], axis=1)


def class_columns(kind: str, classes: tuple[Label, ...]) -> tuple[str, ...]:
    return tuple(f"{kind}_{name}" for name in Vocabulary(classes).names)


def rounding(probabilities: Floats) -> float:
    """Return how far a row's sum may be from 1, as logs often round each probability to two decimals."""
    return min(0.005 * int(probabilities.shape[1]), 0.05)
