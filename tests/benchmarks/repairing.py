"""A daily --repair beside no repair and --adapt: ``python -m tests.benchmarks.repairing [NAME ...]``.

Each day is predicted by what served when it began. The jobs run in memory. With ``--store FOLDER``, those
that repair run on a real store there, which takes minutes, and go on where an earlier run stopped.
"""

import argparse
import contextlib
import os
import tempfile
import warnings
from pathlib import Path

import mlflow
import pandas as pd

import mlflow_conformal as mc
from mlflow_conformal import flights, names
from mlflow_conformal.flavor.loading import Logged
from mlflow_conformal.monitoring.repair import Trial, alarm_to_repair, rows_since_change
from mlflow_conformal.options.versions import Policy, TrainOptions
from mlflow_conformal.training.train import train
from mlflow_conformal.validation import parse_options
from tests.support import monitored
from tests.support.components import real_data
from tests.support.in_memory import Monitor

DAY = pd.Timedelta(days=1)


def trained(rows, **keywords):
    return mc.load_model(train(rows, parse_options(TrainOptions, {"name": "base", **keywords})).model)


def bikes(**keywords):
    """Hourly rentals in 2012, for a model of 2011."""
    table = pd.read_csv(real_data("hour.csv")).drop(columns=["casual", "registered", "instant", "yr"])
    table["ts"] = pd.to_datetime(table.pop("dteday"), utc=True)
    is_early = table.ts.dt.year == 2011
    return trained(table[is_early], target="cnt", time="ts", **keywords), table[~is_early]


def air_times():
    """The demo's flights from April on, for its model of the winter."""
    table = flights.load_flights()
    model = mc.load_model(
        flights.trained("base", flights.split(flights.months(table, 1, 3))[0], lambda text: None)
    )
    later = flights.months(table, 4, 12).dropna(subset="air_time")
    return model, later.assign(ts=later.scheduled.dt.tz_localize(None).dt.tz_localize("UTC"))


STREAMS = {
    "bikes": bikes,
    "bikes-random-split": lambda: bikes(split="random"),
    "flights": air_times,
    "healthy": lambda: (monitored.conformal(), monitored.rows(365)),
}


def covered(model, rows):
    served = model.predict(rows).set_axis(rows.index)
    return rows[model.target].between(served.lower, served.upper)


def days_of(rows):
    return rows.groupby(rows.ts.dt.floor("D"))


def repaired_in_memory(model, rows):
    """Yield each day, its rows, those that were covered, and whether its job promoted a version."""
    monitor = Monitor(model)
    for day, todays in days_of(rows):
        result, promoted = monitor(todays, time="ts", as_of=day + DAY), False
        series, served = monitor.streams["default"], model
        if result.status == "alert":
            job = monitor.job(rows[rows.ts.between(day - 90 * DAY, day + DAY)], time="ts", as_of=day + DAY)
            try:
                alarm = alarm_to_repair(series.state, model.spec)
                since = rows_since_change(job, series, alarm, model.spec)
                trial = Trial(job, series.state, alarm.alert, since, Logged(model.base, model), Policy())
                model, promoted = (tried := trial.of(trial.candidate())).model, True
                monitor, why = Monitor(model), f"Promoted. {tried.gain}"
            except mc.InputError as refusal:
                why = str(refusal)
            if os.environ.get("CONFORMAL_SAY_WHY"):
                print(f"{day:%d %b} {why}")
        yield day, len(todays), covered(served, todays).sum(), promoted


def repaired_on_a_store(name, model, rows, kept):
    done = pd.read_csv(kept, parse_dates=[0], header=None).to_numpy().tolist() if kept.exists() else []
    uri, loaded = f"models:/{name}@champion", None
    if not done:
        mlflow.MlflowClient().set_registered_model_alias(
            name, "champion", monitored.register(model, name)[-1]
        )
    yield from done
    for day, todays in list(days_of(rows))[len(done) :]:
        loaded = loaded or mc.load_model(uri)
        result = mc.monitor(uri, rows, time="ts", since="open", as_of=day + DAY, repair=True)
        found = day, len(todays), covered(loaded, todays).sum(), result.repair.promoted
        loaded = None if result.repair.promoted else loaded
        with kept.open("a") as file:
            print(*found, sep=",", file=file)
        yield found


def unrepaired(model, rows, **keywords):
    for window in Monitor(model)(rows, time="ts", as_of=rows.ts.max() + 2 * DAY, **keywords).windows:
        count = window.metrics[names.ROWS_LABELLED]
        yield window.start, count, count * window.metrics[names.COVERAGE], False


def line(name, how, days):
    table = pd.DataFrame(days, columns=["day", "rows", "covered", "promoted"])
    months = table.groupby([each.month for each in table.day])[["rows", "covered"]].sum()
    figures = table.covered.sum() / table.rows.sum(), (months.covered / months.rows).min()
    print(f"| {name} | {how} | {figures[0]:.1%} | {figures[1]:.1%} | {table.promoted.sum()} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("streams", nargs="*", default=STREAMS, help=f"Default: {', '.join(STREAMS)}.")
    parser.add_argument("--store", type=Path)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        (folder := (arguments.store or Path(scratch)).resolve()).mkdir(exist_ok=True)
        mlflow.set_tracking_uri(f"sqlite:///{folder}/mlflow.db")
        print("| Stream | Job | Coverage | Worst month | Promotions |\n|---|---|---|---|---|")
        for name in arguments.streams:
            with contextlib.chdir(folder):
                model, rows = STREAMS[name]()
                if arguments.store:
                    line(name, "`--repair`", repaired_on_a_store(name, model, rows, Path(f"{name}.csv")))
                else:
                    line(name, "plain", unrepaired(model, rows))
                    line(name, "`--adapt`", unrepaired(model, rows, adapt=True))
                    line(name, "`--repair`", repaired_in_memory(model, rows))


if __name__ == "__main__":
    main()
