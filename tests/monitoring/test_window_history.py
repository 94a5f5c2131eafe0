"""The windows of a version or of an alias, as a table."""

import io
import json

import mlflow
import pandas as pd
import pytest

import mlflow_conformal as mc
from mlflow_conformal.store.alias_timeline import AliasTimeline, Term
from tests.support.monitored import command, day, points, register, rows

CHAMPION = "models:/m@champion"


def test_an_alias_joins_its_holders_whether_they_came_by_hand_or_by_the_gate(store):
    client = mlflow.MlflowClient()
    for number in (1, 2):
        client.set_registered_model_alias("m", "champion", register()[-1])
        mc.monitor(CHAMPION, rows(2, first=2 * number, noise=3 if number == 1 else 1), time="ts")
    assert mc.gate(register(), rows(10, seed=7), compare=False).promoted
    last = mc.monitor(CHAMPION, rows(2, first=6), time="ts", as_of=day(7.5), exclude="2025-03-09")
    mc.monitor(register(), rows(2), time="ts")
    client.rename_registered_model("m", "renamed")
    found = mc.history("models:/renamed@champion")
    assert list(found.columns[:5]) == ["version", "start", "end", "state", "coverage/empirical"]
    assert list(found["version"]) == [1, 1, 2, 2, 3, 3]
    assert list(found["state"]) == ["under", "under", "ok", "ok", "excluded", "pending"]
    assert (list(found["start"]), found["end"].iloc[-1]) == ([day(n) for n in range(2, 8)], day(8))
    own = mc.history("models:/renamed/3")
    assert {name: own[name][0] for name in points(last.run_id)} == {
        name: values[0][2] for name, values in points(last.run_id).items()
    }


def test_an_alias_leaves_out_the_time_that_a_version_spent_in_the_shadow(store, monkeypatch):
    for _ in range(2):
        mc.gate(uri := register(), rows(10, seed=7), compare=False)
        mc.monitor(uri, rows(4), time="ts")
    mc.rollback("m")
    times, dated = iter([day(0), day(1.5), day(3)]), {}
    monkeypatch.setattr(
        Term, "decided", property(lambda term: dated.get(term) or dated.setdefault(term, next(times)))
    )
    found = mc.history(CHAMPION)
    served = sorted(zip(found["start"], found["version"], strict=True))
    assert served == [(day(0), 1), (day(1), 1), (day(1), 2), (day(2), 2), (day(3), 1)]
    assert len(mc.history("models:/m/2")) == 4


@pytest.mark.parametrize(("how", "is_anothers"), [("promote", True), ("hand", False)])
def test_a_window_is_left_out_only_if_all_of_it_is_accounted_for(how, is_anothers, monkeypatch):
    monkeypatch.setattr(Term, "decided", property(lambda term: None if term.how == "hand" else term.noticed))
    terms = [Term("1", "promote", noticed=day(0)), Term("2", how, noticed=day(1.5))]
    assert AliasTimeline({"a": terms}).was_anothers("a", "3", day(1), day(2), None) == is_anothers


def test_the_command_writes_every_format_with_no_formula(store, capsys):
    data = rows(2).rename(columns={"region": "=cmd"}).replace({"EU": "=1+1"})
    mc.monitor(uri := register(), data, time="ts", timezone="Asia/Tokyo", segment="=cmd", stream="eu")
    expected, given = mc.history(uri, stream="eu"), ("history", uri, "--stream", "eu")
    assert expected["start"][0].isoformat() == "2025-03-03T00:00:00+09:00"
    printed = command(capsys, *given)[1]
    assert (pd.read_csv(io.StringIO(printed)).shape, "=" in printed) == (expected.shape, False)
    assert command(capsys, *given, "--output", "h.parquet")[:2] == (0, "Wrote 3 windows to h.parquet.\n")
    pd.testing.assert_frame_equal(pd.read_parquet("h.parquet"), expected, check_dtype=False)
    assert command(capsys, *given, "--output", "h.jsonl")[0] == 0
    with open("h.jsonl") as lines:  # noqa: PTH123
        assert json.loads(command(capsys, *given, "--json")[1])["windows"] == list(map(json.loads, lines))
    code, _, error = command(capsys, "history", uri)
    assert (code, "no stream 'default'" in error, "eu" in error) == (2, True, True)


def test_no_windows_are_an_empty_table_and_lost_ones_an_error(store, capsys):
    uri = register()
    assert (list(mc.history(uri)), len(mc.history(uri))) == (["version", "start", "end", "state"], 0)
    for seed in (1, 2):
        run_id = mc.monitor(uri, rows(1, seed=seed)).run_id
    windows = json.loads(command(capsys, "history", uri, "--json")[1])["windows"]
    assert [(each["version"], each["start"]) for each in windows] == [(1, None)] * 2
    mlflow.delete_experiment(mlflow.get_run(run_id).info.experiment_id)
    with pytest.raises(mc.JobError, match="was deleted"):
        mc.history(uri)
