"""Four real streams, each as a model's calibration scores and then its scores day by day."""

import pandas as pd
import xgboost

import mlflow_conformal as mc
from mlflow_conformal.flights import CORRECTED, load_flights, months, split, trained
from tests.support.components import real_data


def by_day(scores, days):
    return [day.to_numpy() for _, day in scores.dropna().groupby(days)]


def published(name):
    rows = pd.read_parquet(real_data("stream_scores.parquet"), filters=[("stream", "=", name)])
    calibration, *days = by_day(rows["score"].astype(float), rows["day"])
    return calibration, days


def flights():
    """The demo's model of air time, from April on. It is registered in the current store."""
    table = load_flights()
    model = mc.load_model(trained(CORRECTED, split(months(table, 1, 3))[0], lambda _: None))
    rows = months(table, 4, 12)
    answers = model.predict(rows).set_axis(rows.index)
    scale = (answers["upper"] - answers["prediction"]) / model.spec.threshold()
    scores = (rows["air_time"] - answers["prediction"]).abs() / scale
    return model.spec.scores, by_day(scores, rows["scheduled"].dt.date)


def bikes():
    """Hourly rentals from September 2011. Of the earlier rows, 2,000 calibrate and the others fit."""
    table = pd.read_csv(real_data("hour.csv"))
    features = table.drop(columns=["casual", "registered", "instant", "yr", "dteday", "cnt"])
    early = table["dteday"] < "2011-09-01"
    held = table[early].sample(2_000, random_state=0).index
    fit = table.index[early].drop(held)
    model = xgboost.XGBRegressor(n_estimators=200, max_depth=5, learning_rate=0.05, n_jobs=1)
    scores = (table["cnt"] - model.fit(features.loc[fit], table["cnt"][fit]).predict(features)).abs()
    return scores[held].to_numpy(), by_day(scores[~early], table["dteday"])


STREAMS = {
    "turbine": lambda: published("turbine"),
    "metro": lambda: published("metro"),
    "flights": flights,
    "bikes": bikes,
}
