"""A dry run shows what jobs would have told people, and leaves no trace."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest

import mlflow_conformal as mc
from mlflow_conformal.spellings import parse_duration
from tests.support.in_memory import Monitor
from tests.support.monitored import command, day, register, rows
from tests.support.receiver import receiving

SPELL = pd.concat([rows(4), rows(3, first=4, noise=2), rows(18, first=7)])


def everything():
    """The store's rows, and the bytes of every other file in the test's folder."""
    with closing(sqlite3.connect("store/mlflow.db")) as database:
        found = {"rows": list(database.iterdump())}
    files = (each for each in Path().rglob("*") if not each.name.startswith("mlflow.db"))
    return found | {str(each): each.is_file() and each.read_bytes() for each in files}


@pytest.mark.parametrize(
    "options",
    [{}, {"label_delay": "2d"}, {"adapt": True, "exclude": "2025-03-14"}],
    ids=str,
)
def test_the_timeline_is_what_daily_jobs_would_have_sent(options):
    # A spell of low coverage, two days without rows, and two whose labels never came.
    data = SPELL[~SPELL["ts"].between(day(11), day(13), inclusive="left")]
    data = data.assign(y=data["y"].mask(data["ts"].between(day(17), day(19), inclusive="left")))
    options = {"time": "ts", "max_silence": "20h", "label_delay": "0s", **options}
    daily, sent, delay = Monitor(), [], parse_duration(options["label_delay"], "delay")
    for number in range(1, 26):
        known = data[data["ts"].between(day(number - 4), day(number), inclusive="left")]
        daily(
            known.assign(y=known["y"].where(known["ts"] < day(number) - delay)), as_of=day(number), **options
        )
        sent += [(day(number), each.kind, each.state, each.severity) for each in daily.heard[len(sent) :]]
    timeline = Monitor()(data, as_of=day(25), **options).timeline
    shown = [(each.at, each.alert.kind, each.alert.state, each.alert.severity) for each in timeline]
    assert sorted(shown) == sorted(sent)
    assert {kind for _, kind, *_ in sent} >= {"coverage_under", "stale_data", "labels_overdue"}


def test_it_takes_settings_that_the_series_would_refuse_and_changes_nothing(store):
    uri, called = register(), []
    bad, options = rows(14, noise=2), {"time": "ts", "dry_run": True, "on_alert": called.append}
    before = everything()
    first = mc.monitor(uri, bad, **options)
    assert everything() == before
    real = mc.monitor(uri, bad, time="ts")
    assert (first.windows, first.alerts, first.exit_code) == (real.windows, real.alerts, 3)
    assert (first.dry_run, first.run_id, first.timeline[-1].alert) == (True, "", real.alerts[0])
    before = everything()
    with receiving() as hook:
        other = {"window": "1w", "timezone": "Asia/Tokyo", "adapt": True, "exclude": "2025-03-17"}
        # PagerDuty's key is not set, and is not missed.
        result = mc.monitor(uri, bad, **options, **other, restate=True, webhook=hook.url, pagerduty=True)
    assert ([each.excluded for each in result.windows], result.status) == ([False, False, True], "alert")
    assert (everything(), hook.requests, called, result.sent) == (before, [], [], ())


def test_it_replays_a_ledger_with_new_rows_and_labels_and_keeps_none(store):
    uri, old, new = register(), rows(3, noise=2), rows(1, first=3)
    options = {"time": "ts", "id": "id", "ledger": "kept", "label_delay": "1d", "as_of": day(5)}
    labels = pd.concat([old, new])[["id", "y"]]
    before = everything()
    assert len(mc.monitor(uri, old, **options, dry_run=True).windows) == 3
    assert everything() == before
    mc.monitor(uri, old.drop(columns="y"), **{**options, "as_of": day(3), "label_delay": "9d"})
    before = everything()
    result = mc.monitor(uri, new.drop(columns="y"), labels=labels, **options, dry_run=True)
    assert [each.metrics["rows/labelled"] for each in result.windows] == [200] * 4
    assert (result.status, everything()) == ("alert", before)


def test_the_command_and_a_file_of_monitors_print_when_alerts_would_have_fired(store, capsys):
    uri = register()
    SPELL.to_csv("rows.csv", index=False)
    Path("all.yaml").write_text(
        f"monitors: [{{model: '{uri}', data: rows.csv, time: ts, dry_run: true, "
        "exclude: [2025-03-07..2025-03-09]}]"
    )
    before = everything()
    code, out, _ = command(capsys, "monitor", uri, "rows.csv", "--time", "ts", "--dry-run")
    assert (code, "1 alert would have fired:" in out, "Report:" in out) == (0, True, False)
    assert "2025-03-08 00:00 fires coverage_under critical all rows 2025-03-07 00:00" in " ".join(out.split())
    assert "No alert would have fired." in command(capsys, "run", "all.yaml")[1]
    assert json.loads(command(capsys, "run", "all.yaml", "--json")[1])["monitors"][0]["dry_run"]
    assert everything() == before
