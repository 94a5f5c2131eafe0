"""The demo's rows and models: a sample of the flights that left New York in 2013."""

from importlib.resources import files

import pandas as pd

from mlflow_conformal.measure.chunks import Progress
from mlflow_conformal.options.versions import TrainOptions
from mlflow_conformal.training.train import train
from mlflow_conformal.validation import parse_options

STATIC, CORRECTED, CLASSIFIER = "demo-air-time", "demo-air-time-corrected", "demo-late-arrival"

TIME, _LATE_MINUTES = "scheduled", 15
_ROUTE = ["carrier", "origin", "dest", "distance", "hour"]


def load_flights() -> pd.DataFrame:
    with (files("mlflow_conformal") / "data" / "flights.parquet").open("rb") as sample:
        flights = pd.read_parquet(sample)
    delay = flights["arr_delay"]
    # A cancelled flight has no delay, and so never gets a label.
    return flights.assign(late=(delay > _LATE_MINUTES).astype("boolean").mask(delay.isna()))


def months(flights: pd.DataFrame, first: int, last: int) -> pd.DataFrame:
    return flights[flights[TIME].dt.month.between(first, last)]


def split(rows: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the rows to train on, and a third that is held out for the gate."""
    holdout = rows.iloc[::3]
    return rows.drop(holdout.index), holdout


def trained(name: str, rows: pd.DataFrame, progress: Progress) -> str:
    """Return the URI of a version that is trained on these rows. A second call finds the first one's."""
    features = _ROUTE
    settings: dict[str, object] = {"target": "air_time"}
    if name == CLASSIFIER:
        features = [*_ROUTE, "dep_delay"]
        # With folds every row calibrates, so passing the gate does not hang on the luck of one split.
        settings = {"target": "late", "method": "localized", "split": "random", "cv": 5}
    options = parse_options(TrainOptions, {"name": name, "time": TIME, **settings})
    return train(rows[[TIME, *features, options.target]], options, progress).model
