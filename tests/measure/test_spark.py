"""Spark gives what one machine gives."""

import json
import os
import runpy
import sys
from collections import Counter
from datetime import UTC, date, datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mlflow_conformal as mc
from mlflow_conformal.cli.app import run
from mlflow_conformal.columns.labels import Key
from mlflow_conformal.measure.chunks import open_data, reduce_chunks
from mlflow_conformal.measure.label_join import LabelRules, LabelSource
from mlflow_conformal.measure.on_spark import _whole_keys
from mlflow_conformal.sources import ReadOptions, open_source
from tests.support.candidates import conformal, draw
from tests.support.reading import save

pytest_plugins = ["tests.support.spark"]
pytestmark = pytest.mark.slow

ZONE = "America/New_York"
PLAIN = ReadOptions()
NOW = datetime(2025, 4, 1, tzinfo=UTC)


@pytest.fixture(autouse=True)
def session_in_a_third_zone(spark):
    spark.conf.set("spark.sql.session.timeZone", "Asia/Kolkata")
    yield
    spark.conf.set("spark.sql.session.timeZone", "UTC")


def on_spark(spark, rows):
    return spark.createDataFrame(pa.Table.from_pandas(rows, preserve_index=False))


def register(task, seed=1, **keywords):
    model = conformal(task, seed, target="y", **keywords)
    info = mc.log_model(model, name="model", registered_model_name="m", pip_requirements=["scikit-learn"])
    return f"models:/m/{info.registered_model_version}"


def week(task):
    """Six local days, across a change of the clocks. The model fails from the third."""
    rows = pd.concat([draw(task, 1000, 2), draw(task, 2000, 3, noise=6)], ignore_index=True)
    times = pd.date_range("2025-03-06", "2025-03-11 23:59", periods=len(rows), tz=ZONE).floor("s")
    return rows.assign(id=2**60 + rows.index, time=times.as_unit("us"))


def late_labels(rows):
    """Labels that come up to two days late, some twice, and some correcting an earlier one."""
    delay = pd.to_timedelta(np.random.default_rng(0).integers(1, 48, len(rows)), "h")
    labels = rows[["id", "y"]].assign(known=rows["time"] + delay)
    wrong = labels[::7].assign(y=labels["y"].iloc[0], known=rows["time"][::7])
    return pd.concat([labels, labels[::5], wrong])


def flat(value, path=()):
    if not isinstance(value, dict | list | tuple):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {key: leaf for name, each in items for key, leaf in flat(each, (*path, name)).items()}


def to_rounding(leaves):
    return {key: pytest.approx(x, rel=1e-9) if isinstance(x, float) else x for key, x in leaves.items()}


def findings(result):
    found = json.loads(json.dumps(result.to_dict()).replace(f" ({result.stream})", ""))
    found["alerts"] = [{**alert, "key": None, "id": None} for alert in found["alerts"]]
    return flat({key: found[key] for key in found.keys() - {"stream", "run_id", "url"}})


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression"])
def test_monitor_finds_the_same_however_the_rows_are_partitioned(task, spark, store):
    uri, rows = register(task), week(task)
    labels, rows = late_labels(rows), rows.drop(columns="y")
    settings = {"id": "id", "time": "time", "label_time": "known", "label_delay": "2d", "segment": "region"}
    sources = {
        "pandas": (rows, labels),
        "one": (on_spark(spark, rows).coalesce(1), on_spark(spark, labels)),
        "five": (on_spark(spark, rows).repartition(5), on_spark(spark, labels.astype({"id": str}))),
    }
    states = []
    for as_of in ("2025-03-10 12:00", "2025-03-15"):
        # A small table of labels is sent to each partition; a large one has the rows shuffled.
        spark.conf.set("spark.sql.autoBroadcastJoinThreshold", "10MB" if states else "-1")
        local, *others = (
            mc.monitor(uri, data, labels=known, stream=name, as_of=as_of, timezone=ZONE, **settings)
            for name, (data, known) in sources.items()
        )
        for other in others:
            assert findings(other) == to_rounding(findings(local))
        states.append([window.state for window in local.windows])
    assert states[0] == ["ok", "ok", "pending", "pending", "pending"]
    assert states[1] == ["ok", "ok", "under", "under", "under", "under"]
    assert local.status == "alert" and local.alerts and "region" in local.coverage_by["segment"]


def test_a_decision_counts_the_same(spark, store):
    uri, rows = register("binary", promise="precision"), week("binary")
    sources = {"pandas": rows, "spark": on_spark(spark, rows).repartition(2)}
    local, spread = (mc.monitor(uri, data, time="time", stream=name) for name, data in sources.items())
    assert local.alerts[0].kind == "precision_under"
    assert [each.metrics for each in spread.windows] == [pytest.approx(x.metrics) for x in local.windows]


def test_weights_count_the_same(spark, store):
    uri, rows = register("regression"), week("regression")
    rows = rows.assign(w=1.0 + rows.index % 4)
    sources = {"pandas": rows, "spark": on_spark(spark, rows).repartition(2)}
    local, spread = (
        mc.monitor(uri, data, time="time", weight="w", stream=name).windows for name, data in sources.items()
    )
    assert local[1].metrics["rows/effective"] < local[1].metrics["rows/labelled"]
    assert [dict(each.metrics) for each in spread] == [pytest.approx(each.metrics) for each in local]
    here, there = (mc.gate(uri, data, weight="w", dry_run=True) for data in sources.values())
    assert (there.metrics, there.data_hash) == (pytest.approx(here.metrics), here.data_hash)


def test_a_promise_counts_the_same_rows(spark, store):
    uri, rows = register("multiclass", promise="accuracy"), week("multiclass")
    local, spread = (
        mc.monitor(uri, data, time="time", stream=name)
        for name, data in (("pandas", rows), ("spark", on_spark(spark, rows).repartition(2)))
    )
    assert 0 < local.windows[1].metrics["act/share"] < 1
    assert findings(spread) == to_rounding(findings(local))


def test_the_threshold_is_corrected_the_same(spark, store):
    uri, rows = register("regression"), week("regression")
    local, spread = (
        mc.monitor(uri, data, time="time", timezone=ZONE, adapt=True, stream=name, as_of="2025-03-15")
        for name, data in (("pandas", rows), ("spark", on_spark(spark, rows).repartition(2)))
    )
    assert local.windows[-1].metrics["adapt/width_ratio"] > 1.1
    assert findings(spread) == to_rounding(findings(local))


def test_a_ledger_keeps_what_the_workers_predict(spark, store, tmp_path):
    uri, rows = register("regression"), week("regression")
    kept = {"ledger": tmp_path / "kept", "id": "id", "time": "time", "label_delay": "9d", "timezone": ZONE}
    mc.monitor(uri, on_spark(spark, rows.drop(columns="y")).repartition(3), as_of="2025-03-12", **kept)
    ours = mc.monitor(uri, labels=on_spark(spark, rows[["id", "y"]]), as_of="2025-03-30", **kept)
    whole = mc.monitor(uri, rows, time="time", timezone=ZONE, stream="whole")
    assert [dict(each.metrics) for each in ours.windows] == [
        pytest.approx(each.metrics) for each in whole.windows
    ]


def test_the_gate_decides_the_same(spark, store):
    mc.gate(register("binary", features=("a",)), draw("binary", 3000, 4), override="The first version.")
    uri, rows = register("binary"), draw("binary", 3000, 5)
    rows = rows.assign(id=rows.index, ts=pd.date_range("2025-06-01", periods=3000, freq="432s", tz="UTC"))
    chosen = {
        "time": "ts",
        "since": "2025-06-02",
        "until": "2025-06-12",
        "labels": rows[["id", "y"]],
        "id": "id",
    }
    rows = rows.drop(columns="y")
    local, spread = (
        mc.gate(uri, data, segment="region", dry_run=True, **chosen).to_dict()
        for data in (rows, on_spark(spark, rows).repartition(3))
    )
    assert local["incumbent"] and local["metrics"]["rows/labelled"] == 2000
    unlike = {"data": None, "decided_at": None}
    assert flat(spread | unlike) == to_rounding(flat(local | unlike))


def test_the_command_takes_paths_and_the_recipe_tables(spark, store, capsys, monkeypatch):
    uri, rows = register("binary"), week("binary")[:1000]
    rows.drop(columns="y").to_parquet("rows.parquet")
    rows[["id", "y"]].to_csv("labels.csv", index=False)
    arguments = ["monitor", uri, f"spark:{Path('rows.parquet').resolve()}", "--id", "id", "--json"]
    capsys.readouterr()
    assert run([*arguments, "--labels", f"spark:{Path('labels.csv').resolve()}", "--stream", "whole"]) == 0
    whole = mc.monitor(uri, rows, stream="local").windows[0].metrics
    assert json.loads(capsys.readouterr().out)["windows"][0]["metrics"] == pytest.approx(whole)

    on_spark(spark, rows.drop(columns="y")).createOrReplaceTempView("visits")
    on_spark(spark, rows[["id", "y"]]).createOrReplaceTempView("outcomes")
    monkeypatch.setattr(sys, "argv", ["monitor_spark.py", uri, "visits", "outcomes"])
    runpy.run_path(str(Path(__file__).parents[2] / "jobs" / "monitor_spark.py"), run_name="__main__")
    again = mc.monitor(uri, rows, time="time", label_delay="7d")
    assert (len(again.windows), again.new_windows, again.rows["late"]) == (3, 0, 0)
    assert run(["monitor", uri, "spark:visits", "--window", "100", "--stream", "counted"]) == 2
    assert "Spark's rows have no order" in capsys.readouterr().err


def seen(data, columns, options=PLAIN, labels=None, **keywords):
    """Count each distinct row that reaches the measure."""

    def count(chunk):
        return Counter(tuple(None if pd.isna(x) else x for x in row) for row in chunk.astype(object).values)

    return reduce_chunks(open_data(data, options), columns, count, labels=labels, **keywords)


def test_odd_names_long_ids_and_each_type_of_time_are_read_as_on_one_machine(spark):
    noon = datetime(2025, 3, 9, 12)
    table = pa.table(
        {
            "user.id": [2**62 + 1, None],
            "at `utc`": [noon.replace(tzinfo=UTC), None],
            "Wall Clock": [noon, None],
            "day": [noon.date(), None],
            "x": [1.5, None],
            "X": ["2,5", "n/a"],
        }
    )
    frame = spark.sql(
        """SELECT * FROM VALUES
        (4611686018427387905, TIMESTAMP '2025-03-09 12:00:00Z', TIMESTAMP_NTZ '2025-03-09 12:00:00',
         DATE '2025-03-09', 1.5, '2,5'), (NULL, NULL, NULL, NULL, NULL, 'n/a')"""
    ).toDF(*table.column_names)
    columns = {"user.id": "text", "x": "number", "X": "number"}
    columns |= dict.fromkeys(["at `utc`", "wall clock", "day"], "time")
    found = seen(frame, columns, ReadOptions(timezone=ZONE))
    assert found == seen(table, columns, ReadOptions(timezone=ZONE))
    assert (2**62 + 1, 1.5, 2.5, *(datetime(2025, 3, 9, hour, tzinfo=UTC) for hour in (12, 16, 5))) in found
    assert open_data(frame, PLAIN).read(columns).equals(open_source(table).read(columns))


@pytest.mark.parametrize(
    ("spell", "time_format"),
    [
        (lambda day: datetime(2025, 3, day, tzinfo=UTC), None),
        (lambda day: date(2025, 3, day), None),
        (lambda day: f"2025-03-{day:02}T00:00:00Z", None),
        (lambda day: int(datetime(2025, 3, day, tzinfo=UTC).timestamp()) * 1000, "epoch-ms"),
    ],
)
def test_since_is_applied_in_spark_and_keeps_rows_without_a_time(spell, time_format, spark):
    frame = spark.createDataFrame(pa.table({"t": [*map(spell, (1, 9, 10, 11)), None]}))
    options, since = ReadOptions(time_format=time_format), ("t", datetime(2025, 3, 10, tzinfo=UTC))
    assert open_data(frame, options).select({"t": "time"}, since)[0].count() < 5
    kept = [None, since[1], datetime(2025, 3, 11, tzinfo=UTC)]
    assert seen(frame, {"t": "time"}, options, since=since) == {(time,): 1 for time in kept}


def test_a_key_may_hold_the_time_and_must_tell_rows_apart(spark):
    rows = pd.DataFrame({"id": [1, 1, 2, 2], "day": ["2025-03-01", "2025-03-02", "2025-03-01", "2025-03-01"]})
    labels = on_spark(spark, rows[:3].assign(day=pd.to_datetime(rows["day"]).dt.date, y=["a", "b", "c"]))

    def joined(key, labels):
        where = LabelSource(open_data(labels, PLAIN), LabelRules(key, "y", "text", None, NOW))
        found = seen(on_spark(spark, rows), {"id": "text", "day": "time"}, labels=where)
        return {label: count for (*_, label), count in found.items()}

    assert joined(Key(("id",), "day"), labels) == {"a": 1, "b": 1, "c": 1}
    with pytest.raises(mc.InputError, match="different rows have id '1'"):
        joined(Key(("id",)), labels.where("y != 'b'"))


def labelled(rows, labels):
    where = LabelSource(open_data(labels, PLAIN), LabelRules(Key(("id",)), "y", "text", None, NOW))
    return seen(rows, {"id": "text"}, labels=where)


@pytest.mark.parametrize("in_spark", ["rows", "labels", "rows and labels"])
def test_labels_join_by_the_same_rules_wherever_each_side_is(in_spark, spark):
    rows = pd.DataFrame({"id": [7.0, 8.0, 9.0, 9.0, 10.0, None]})
    labels = pd.DataFrame(
        {"id": [" 7", "7.0", "08", "9", "9", None, "11"], "y": ["no", "no", "no", "N/A", "yes", "no", "no"]}
    )
    found = labelled(
        on_spark(spark, rows) if "rows" in in_spark else rows,
        on_spark(spark, labels) if "labels" in in_spark else labels,
    )
    assert found == {(7, "no"): 1, (8, None): 1, (9, "yes"): 1, (10, None): 1, (None, None): 1}
    assert found == labelled(rows, labels)


def test_only_the_labels_of_the_rows_ids_are_judged_and_others_files_are_not_read(spark, tmp_path):
    pd.DataFrame({"id": [4, 5, 5, 6], "y": ["a", "b", "c", "d"]}).to_parquet(tmp_path / "a.parquet")
    pd.DataFrame({"id": range(10, 2_000), "y": "e"}).to_parquet(later := tmp_path / "b.parquet")
    # Its footer stays whole, so only reading its rows would fail.
    later.write_bytes(b"PAR1" + bytes(1_000) + later.read_bytes()[1_004:])
    rows, labels = pd.DataFrame({"id": [4, 6]}), f"spark:{tmp_path}"
    assert labelled(on_spark(spark, rows), labels) == labelled(rows, labels) == {(4, "a"): 1, (6, "d"): 1}
    assert labelled(pd.DataFrame({"id": ["x"]}), labels) == {("x", None): 1}
    with pytest.raises(mc.JobError, match="Spark failed"):
        labelled(rows + 6, labels)


def test_the_sessions_limit_on_a_batch_is_left_as_it_was(spark):
    def limits():
        def measure(chunk):
            from pyspark import TaskContext

            return [TaskContext.get().getLocalProperty(setting)]

        return reduce_chunks(open_data(spark.range(1), PLAIN), {"id": "number"}, measure)

    setting = "spark.sql.execution.arrow.maxBytesPerBatch"
    assert (limits(), spark.conf.get(setting, None)) == ([str(2**31 - 1)], None)
    spark.conf.set(setting, "1000000")
    try:
        assert (limits(), spark.conf.get(setting, None)) == (["1000000"], "1000000")
    finally:
        spark.conf.unset(setting)


def test_an_id_is_never_cut_between_batches():
    tables = [pa.table({"key": list(keys)}) for keys in ("aab", "bb", "bc", "d")]
    assert ["".join(each["key"].to_pylist()) for each in _whole_keys(tables)] == ["aa", "bbbb", "c", "d"]


def test_a_workers_input_error_arrives_with_its_message(spark):
    rows, labels = pd.DataFrame({"id": [1]}), pd.DataFrame({"id": [1, 1], "y": ["é\n>", "no"]})
    with pytest.raises(mc.InputError, match="An id must have one label") as local:
        labelled(rows, labels)
    with pytest.raises(mc.InputError) as spread:
        labelled(on_spark(spark, rows), on_spark(spark, labels).repartition(2))
    assert str(spread.value) == str(local.value)
    with pytest.raises(mc.InputError, match=r"^a batch of the Spark DataFrame, row 1, column 'x': 'ten'"):
        seen(spark.sql("SELECT 'ten' AS x"), {"x": "number"})


def test_any_other_failure_is_one_line_with_its_cause(spark):
    def measure(chunk):
        import absent_from_the_workers  # noqa: F401

    with pytest.raises(mc.JobError, match=r"^Spark failed: ModuleNotFoundError.*on every worker\.$"):
        reduce_chunks(open_data(spark.range(3), PLAIN), {"id": "number"}, measure)


def test_a_worker_unpacks_the_model_once_for_many_partitions(spark):
    class Measure:
        first = True

        def __call__(self, chunk):
            first, self.first = self.first, False
            return Counter({"rows": len(chunk), "loads": first, os.getpid(): 1})

    total = reduce_chunks(open_data(spark.range(0, 340, 1, 34), PLAIN), {"id": "number"}, Measure())
    assert total.pop("rows") == 340
    assert total.pop("loads") == len(total) < 8 and total.total() == 34


def test_a_task_that_is_tried_again_counts_its_rows_once(spark):
    def measure(chunk):
        from pyspark import TaskContext

        attempt = TaskContext.get().attemptNumber()
        if attempt == 0 and chunk["id"].iloc[0] > 0:
            raise OSError("The worker is lost after its first chunk.")
        return Counter({attempt: len(chunk)})

    rows = open_data(spark.range(0, 300_000, 1, 1), PLAIN)
    assert reduce_chunks(rows, {"id": "number"}, measure) == {1: 300_000}


def test_no_rows_are_no_sum(spark):
    assert seen(spark.range(0), {"id": "number"}) is None


def test_partitions_are_read_as_on_one_machine(spark, tmp_path):
    hours = ["2025-03-03 00:00:00", "2025-03-09 12:00:00", "2025-03-09 12:00:00", None]
    table = pa.table({"store": ["007", "7", "1.50", "07"], "Hour": hours, "x": range(4)})
    pq.write_to_dataset(table, folder := tmp_path / "x=1" / "served rows", partition_cols=["store", "Hour"])
    columns, options = {"x": "number", "store": "text", "hour": "time"}, ReadOptions(timezone=ZONE)

    def rows(data):
        def measure(chunk):
            return Counter(map(str, chunk.itertuples(index=False)))

        return reduce_chunks(open_data(data, options), columns, measure, since=("hour", NOW.replace(month=3)))

    local = rows(str(folder))
    assert "Pandas(x=0.0, store='007', hour=Timestamp('2025-03-03 05:00:00+0000', tz='UTC'))" in local
    assert rows(f"spark:{folder}") == local and len(local) == 4


@pytest.mark.parametrize("mark", ["_delta_log/0.json", ".hoodie/x", "metadata/v1.metadata.json"])
def test_no_path_leads_to_the_replaced_rows_of_a_table(mark, spark, tmp_path):
    table = tmp_path / "a table"
    save(table / mark, "{}")
    save(table / "k=1" / "a.parquet", pd.DataFrame({"x": [1]}).to_parquet())
    for path in (table / "k=1", tmp_path / "*" / "*" / "*.parquet"):
        with pytest.raises(mc.InputError, match="since replaced"):
            open_data(f"spark:{path}", PLAIN)


def test_what_cannot_be_opened_is_refused(spark, tmp_path, monkeypatch):
    (tmp_path / "_delta_log").mkdir()
    (tmp_path / "_delta_log" / "0.json").write_text("{}")
    pd.DataFrame({"x": [1]}).to_parquet(tmp_path / "replaced.parquet")
    refusals = {
        "spark:absent": "Spark cannot open spark:absent: .*TABLE_OR_VIEW_NOT_FOUND",
        f"spark:{tmp_path}/absent": "Spark cannot open .*PATH_NOT_FOUND",
        f"spark:{tmp_path}": "is a Delta table",
        "spark:": "must be followed by a table or a path",
    }
    for data, message in refusals.items():
        with pytest.raises(mc.InputError, match=message):
            open_data(data, PLAIN)
    with pytest.raises(mc.InputError, match="has no end"):
        open_data(spark.readStream.format("rate").load(), PLAIN)
    monkeypatch.setitem(sys.modules, "pyspark", None)
    with pytest.raises(mc.InputError, match=r"pip install '\.\[spark\]'"):
        open_data("spark:visits", PLAIN)
