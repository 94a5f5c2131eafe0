"""Find columns that give the target away."""

import numpy as np
import pandas as pd

from mlflow_conformal.model.privacy import ROWS_TO_JUDGE
from mlflow_conformal.stats.arrays import Floats

_MOST_ROWS = 20_000
_MOST_LINEAR_COLUMNS = 200
_BINS = 64
_EXPLAINED = 0.98


def giveaway_notes(X: pd.DataFrame, target: Floats, *, regression: bool) -> list[str]:
    """Return a warning for each column, or sum of columns, that all but fixes the target.

    ``target`` holds a classifier's class codes.
    """
    if len(X) < ROWS_TO_JUDGE:
        return []
    rows = np.random.default_rng(0).permutation(len(X))[:_MOST_ROWS]
    X, target = X.iloc[rows], target[rows]
    remedy = "known when predicting, leave {} out with --drop."
    alone = [name for name in X if _explained(X[name], target, regression) >= _EXPLAINED]
    notes = [
        f"Column {name!r} gives away the target: alone it predicts it almost perfectly. "
        f"If it is not {remedy.format('it')}"
        for name in alone
    ]
    if regression and (terms := _linear_terms(X.drop(columns=alone).select_dtypes("float"), target)):
        notes.append(
            f"Columns {', '.join(map(repr, terms))} give away the target: it is a weighted sum of them. "
            f"If they are not {remedy.format('them')}"
        )
    return notes


def _explained(column: pd.Series, target: Floats, regression: bool) -> float:
    """Return the share of a constant guess's error that a guess from one column removes, on other rows."""
    if regression:
        target = pd.Series(target).rank().to_numpy()
    half = len(target) // 2
    guess = _guess(column.iloc[:half], target[:half], column.iloc[half:], regression)
    truth = target[half:]
    if regression:
        error, baseline = np.mean((truth - guess) ** 2), np.var(truth)
    else:
        error, baseline = np.mean(truth != guess), 1 - np.bincount(truth.astype(np.int64)).max() / len(truth)
    return float(1 - error / baseline) if baseline > 0 else 0.0


def _guess(known: pd.Series, target: Floats, asked: pd.Series, regression: bool) -> Floats:
    from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

    both = pd.concat([known, asked])
    codes = pd.factorize(both, sort=True)[0].reshape(-1, 1)
    leaves = _BINS if pd.api.types.is_float_dtype(both) else None
    tree = (DecisionTreeRegressor if regression else DecisionTreeClassifier)(
        max_leaf_nodes=leaves, random_state=0
    )
    return np.asarray(tree.fit(codes[: len(known)], target).predict(codes[len(known) :]))


def _linear_terms(numbers: pd.DataFrame, target: Floats) -> list[str]:
    """Return the columns of which the target is an exact linear function, if there are any."""
    numbers = numbers.loc[:, np.isfinite(numbers).all() & (numbers.nunique() > 1)]
    if not 2 <= numbers.shape[1] <= min(_MOST_LINEAR_COLUMNS, len(numbers) // 4) or not np.ptp(target):
        return []
    standard = ((numbers - numbers.mean()) / numbers.std()).to_numpy()
    wanted = (target - target.mean()) / target.std()
    weights = np.linalg.lstsq(standard, wanted)[0]
    if np.mean((standard @ weights - wanted) ** 2) > 1e-6:
        return []
    return list(numbers.columns[np.abs(weights) > 1e-3])
