"""The story that the command ``demo`` tells."""

from collections.abc import Callable, Iterable
from importlib.util import find_spec
from itertools import groupby
from statistics import fmean
from textwrap import fill, indent

import pandas as pd

from mlflow_conformal import names
from mlflow_conformal.alerts import Notice
from mlflow_conformal.cli.console import print_table, progress, say
from mlflow_conformal.flights import CLASSIFIER, CORRECTED, STATIC, TIME, load_flights, months, split, trained
from mlflow_conformal.gating.decision import headline
from mlflow_conformal.gating.gate import gate
from mlflow_conformal.monitoring.job import MonitorResult, monitor
from mlflow_conformal.series.state import Window
from mlflow_conformal.store.connection import store_errors
from mlflow_conformal.store.registry import alias_holder
from mlflow_conformal.training.recalibrate import recalibrate

_Show = Callable[[str], None]
_LINE = 100


def tell_story() -> None:
    flights = load_flights()
    say("How long will a flight from New York be in the air? The models promise to be right 9 times in 10.")
    with progress() as show:
        with store_errors():
            is_repaired = alias_holder(STATIC, "champion") not in (None, "1")
        if is_repaired:
            say("\nThis store has been through the demo before, so only its last step is run again.")
        else:
            _promote_first_versions(months(flights, 1, 3), show)
            _drift(months(flights, 4, 7), show)
            _repair(flights, show)
        say("\n5. Monitor August and September.")
        _tell(_monitor(STATIC, months(flights, 8, 9), show).message)
        _tell(_monitor(CLASSIFIER, months(flights, 4, 9), show).message)
        corrected = _monitor(CORRECTED, months(flights, 4, 9), show)
        served, frozen = (
            _mean(corrected.windows, each) for each in (names.COVERAGE, names.ADAPT_FROZEN_COVERAGE)
        )
        _tell(
            f"{CORRECTED} v1 has covered {served:.1%} since April, with no retraining. Without correction it "
            f"would have covered {frozen:.1%}."
        )
    say("\nTo see it all in MLflow, run `mlflow-conformal ui` (in a checkout: `make ui`).")


def _promote_first_versions(winter: pd.DataFrame, show: _Show) -> None:
    say("\n1. Train on January to March 2013, and promote through the gate.")
    say("   Two copies of one model predict air time. A third says whether a flight will arrive late.")
    training, holdout = split(winter)
    for name in (STATIC, CORRECTED, CLASSIFIER):
        _gate(trained(name, training, show), holdout, show)


def _drift(rows: pd.DataFrame, show: _Show) -> None:
    say("\n2. Monitor April to July. In May the flights get faster than they were in winter.")
    static = _monitor(STATIC, rows, show)
    say("\n3. The second copy is monitored with --adapt, which corrects its threshold every day.")
    corrected = _monitor(CORRECTED, rows, show)
    coverage = [_by_month(each, names.COVERAGE) for each in (static, corrected)]
    width = _by_month(corrected, names.ADAPT_WIDTH_RATIO)
    say()
    print_table(
        ["month", "static coverage", "corrected coverage", "price in width"],
        ([month, *(f"{each[month]:.1%}" for each in coverage), f"{width[month]:.2f}x"] for month in width),
    )


def _by_month(result: MonitorResult, metric: str) -> dict[str, float]:
    """Return a metric's mean over the labelled rows of the windows that start in each month."""
    settled = (each for each in result.windows if each.settled)
    months = groupby(settled, lambda each: f"{each.start:%B}")
    return {month: _mean(windows, metric) for month, windows in months}


def _mean(windows: Iterable[Window], metric: str) -> float:
    found = [each.metrics for each in windows if each.settled and metric in each.metrics]
    return fmean([each[metric] for each in found], [each[names.ROWS_LABELLED] for each in found])


def _repair(flights: pd.DataFrame, show: _Show) -> None:
    say("\n4. Answer the alert. New scores from April, which was before the change, do not pass the gate:")
    stale = recalibrate(f"models:/{STATIC}/1", months(flights, 4, 4), progress=show).model
    _gate(stale, months(flights, 7, 7), show)
    say("   The job of step 2, run again with --repair, finds the right rows and gates the result itself:")
    _tell(_monitor(STATIC, months(flights, 4, 7), show, repair=True).message)


def _gate(uri: str, rows: pd.DataFrame, show: _Show) -> None:
    decision = gate(uri, rows, progress=show)
    failed = [each.message for each in decision.checks if each.decision == "fail"]
    _tell(" ".join([headline(decision), *failed[:1]]))


def _monitor(name: str, rows: pd.DataFrame, show: _Show, *, repair: bool = False) -> MonitorResult:
    """Run a job once the last of these rows has its label."""
    return monitor(
        f"models:/{name}@champion",
        rows,
        time=TIME,
        timezone="America/New_York",
        as_of=rows[TIME].max().normalize() + pd.Timedelta(days=2),
        label_delay="1d",
        window="1d" if name == CORRECTED else "1w",
        adapt=name == CORRECTED,
        segment="origin",
        drift=name == STATIC and find_spec("evidently") is not None,
        repair=repair,
        on_alert=_announce,
        progress=show,
    )


def _announce(notice: Notice) -> None:
    """Stand in for Slack or PagerDuty."""
    alert = notice.alert
    _tell(f"[{alert.severity if alert.state == 'firing' else alert.state}] {alert.message}")


def _tell(text: str) -> None:
    say(indent(fill(text, _LINE, break_on_hyphens=False), "     "))
