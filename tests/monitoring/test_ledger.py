"""With a ledger, rows and labels that are each given once end as one job over the finished table does."""

import shutil
from pathlib import Path

import mlflow
import numpy as np
import pyarrow.parquet as pq
import pytest
from sklearn.linear_model import QuantileRegressor

import mlflow_conformal as mc
from mlflow_conformal.columns.categories import hash_columns, with_last_column
from mlflow_conformal.errors import InputError, JobError
from mlflow_conformal.ledger import folder
from tests.support.monitored import FEATURES, command, conformal, day, firing, register, rows, states

pytestmark = pytest.mark.usefixtures("store")
KEPT = {"ledger": "kept", "id": "id", "time": "ts", "label_delay": "2d"}


def job(uri, today, data=None, labels=None, **options):
    data = None if data is None else data.drop(columns="y", errors="ignore")
    labels = None if labels is None else labels[["id", "y"]]
    return mc.monitor(uri, data, labels=labels, as_of=day(today), **{**KEPT, **options})


def figures(result):
    return [
        {
            "start": each.start,
            "state": each.state,
            **{name: f"{value:.7f}" for name, value in each.metrics.items()},
        }
        for each in result.windows
    ]


def in_one_job(uri, data, **options):
    return figures(mc.monitor(uri, data, time="ts", as_of=day(9), stream="whole", **options))


def files(kind="*"):
    return sorted(Path("kept").glob(f"*/*/{kind}/**/*.parquet"))


@pytest.mark.parametrize(
    ("task", "method", "options"),
    [
        ("regression", {}, {}),
        ("regression", {"score": "normalized"}, {}),
        ("binary", {"method": "kernel"}, {}),
        ("regression", {"floor": -8.0}, {}),
        ("multiclass", {"score": "raps"}, {}),
        ("binary", {"recalibration": "platt"}, {"segment": ["region"]}),
        ("multiclass", {"method": "mondrian", "score": "aps"}, {}),
    ],
)
def test_rows_given_once_settle_when_a_job_brings_only_their_labels(task, method, options):
    uri, data = register(conformal(task, **method)), rows(2, task=task)
    data.loc[0, "x"] = -7.0
    assert states(job(uri, 2, data, **options)) == ["pending", "pending"]
    assert figures(job(uri, 9, labels=data, **options)) == in_one_job(uri, data, **options)


def test_a_log_is_kept_as_it_was_served():
    uri, data = register(), rows(2)
    log = conformal().predict(data).assign(lower=lambda each: each["lower"] - 1).join(data[["id", "ts", "y"]])
    job(uri, 2, log)
    assert figures(job(uri, 9, labels=log)) == in_one_job(uri, log)


def test_the_threshold_is_corrected_from_kept_scores():
    uri, data = register(), rows(3, noise=2)
    job(uri, 3, data, adapt=True, label_delay="5d")
    result = job(uri, 9, labels=data, adapt=True, label_delay="5d")
    assert figures(result) == in_one_job(uri, data, adapt=True, label_delay="5d")
    assert mc.load_model(uri, adapt=True).predict(data[:1])["threshold"].item() > conformal().spec.threshold()


@pytest.mark.parametrize("task_bytes", [folder.TASK_BYTES, 4000])
def test_any_order_overlap_and_repeats_change_nothing(monkeypatch, task_bytes):
    monkeypatch.setattr(folder, "TASK_BYTES", task_bytes)
    uri, data = register(), rows(2).sample(frac=1, random_state=0)
    job(uri, 0.9, data[:100], data[300:].astype({"id": str}))
    job(uri, 0.9, data[50:350], data[:150].astype({"id": float}))
    mc.monitor(uri, data[100:], as_of=day(2), **KEPT)
    assert figures(job(uri, 9, labels=data[:10])) == in_one_job(uri, data)
    assert job(uri, 9, data, data).new_windows == 0
    kept = files("labels"), files("rows")
    job(uri, 9, data, data)
    assert (files("labels"), files("rows")) == kept and not any(len(pq.read_table(x)) for x in files("inbox"))


def test_it_holds_no_feature_and_no_raw_id():
    data = rows(1).assign(id=lambda each: "customer-" + each["id"].astype(str))
    job(register(), 1, data, data, segment=["region"])
    for path in files():
        table = pq.read_table(path).to_pandas()
        assert not any(table[name].astype(str).str.contains("customer").any() for name in table)
        assert not np.isin(table.select_dtypes("float"), data[["x", "z"]]).any()
    assert {path.parent.parent.name[:2] for path in files()} == {"la", "v1"}


def test_the_last_label_given_counts_and_an_old_one_given_again_does_not():
    uri, data = register(), rows(1)
    notes = [job(uri, 1, data, labels).notes for labels in (data.assign(y=99.0), data, data.assign(y=99.0))]
    assert ["200 labels are ignored" in " ".join(each) for each in notes] == [False, False, True]
    assert figures(job(uri, 9)) == in_one_job(uri, data)


@pytest.mark.parametrize("beside", [(True, False, False), (False, True, False), (False, False, True)])
def test_labels_count_in_their_order_whether_they_come_with_rows_or_apart(beside):
    uri, data = register(), rows(1)
    job(uri, 1, data)
    for labels, is_beside in zip((data.assign(y=99.0), data, data.assign(y=99.0)), beside, strict=True):
        mc.monitor(uri, labels, as_of=day(1), **KEPT) if is_beside else job(uri, 1, labels=labels)
    assert figures(job(uri, 9)) == in_one_job(uri, data)


def test_an_old_label_in_another_spelling_undoes_no_correction():
    uri, data = register(conformal("binary")), rows(1, task="binary")
    for labels in (~data["y"], data["y"], (~data["y"]).astype(int), (~data["y"]).astype(str).str.lower()):
        job(uri, 1, data, data.assign(y=labels))
    assert figures(job(uri, 9)) == in_one_job(uri, data)


def test_an_infinite_label_is_refused_before_it_is_kept():
    uri, data = register(), rows(1)
    job(uri, 1, data)
    kept = files()
    with pytest.raises(InputError, match="finite numbers, got inf in row"):
        job(uri, 1, labels=data.assign(y=data["y"].mask(data["id"] == 7, np.inf)))
    assert files() == kept
    assert figures(job(uri, 9, labels=data)) == in_one_job(uri, data)


def test_equal_rows_without_an_id_each_count_once():
    uri, data = register(), rows(1).assign(ts=day(0), id=None)
    data[["x", "z"]] = data[["x", "z"]].round()
    for today in (1, 9):
        result = mc.monitor(uri, data, as_of=day(today), **KEPT)
    assert figures(result) == in_one_job(uri, data)
    assert result.windows[0].metrics["rows/total"] == 200


def test_a_correction_after_settling_revises_its_window_and_can_restate_it_alone():
    uri, data = register(), rows(3)
    wrong = data.assign(y=data["y"].where(data["ts"] < day(2), 99.0))
    assert job(uri, 8, data, wrong).status == "alert"
    result = job(uri, 9, labels=data[400:])
    assert (result.status, result.rows["relabelled"]) == ("ok", 0)
    result = job(uri, 9, restate=True, since=day(2))
    assert (result.status, figures(result)[-1]) == ("ok", in_one_job(uri, data)[-1])
    logged = mlflow.MlflowClient().get_metric_history(result.run_id, "rows/total")
    assert [each.value for each in logged] == [200] * 3


def test_a_lost_ledger_is_named():
    uri, data = register(), rows(1)
    job(uri, 1, data)
    shutil.move("kept", "elsewhere")
    with pytest.raises(JobError, match=r"has lost files of 2025-03-03: it had 1, and has 0"):
        job(uri, 9, rows(1, first=1), data)
    assert job(uri, 9, labels=data, ledger="elsewhere").status == "ok"


@pytest.mark.parametrize("damage", [lambda data: data[:-100], lambda data: data[:300] + b"?" + data[301:]])
def test_a_damaged_file_is_named(damage):
    uri, data = register(), rows(1)
    job(uri, 1, data)
    [path] = files()
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(JobError, match=f"{path.name} cannot be read"):
        job(uri, 9, labels=data)


def test_labels_that_never_come_are_overdue():
    uri = register()
    job(uri, 1, rows(1))
    assert firing(job(uri, 9, rows(1, first=8))) == ["labels_overdue"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"id": None}, "ledger needs"),
        ({"time": None}, "ledger needs"),
        ({"ledger_retention": "1d"}, "ledger_retention"),
        ({"window": "1w", "ledger_retention": "8d"}, r"a window and label_delay together \(9 days"),
        ({"ledger": "http://127.0.0.1/kept"}, "must be a folder or an object store"),
    ],
)
def test_settings_that_cannot_work_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        job(register(), 1, rows(1), **options)
    assert not files()


def test_the_command_may_bring_labels_alone_but_only_to_a_ledger(capsys):
    uri, data = register(), rows(1)
    job(uri, 1, data)
    data[["id", "y"]].to_csv("labels.csv", index=False)
    flags = ("monitor", uri, "--time", "ts", "--id", "id", "--labels", "labels.csv")
    code, _, errors = command(capsys, *flags)
    assert (code, "A job needs rows" in errors) == (2, True)
    code, output, _ = command(capsys, *flags, "--ledger", "kept", "--json")
    assert (code, '"status": "ok"' in output) == (0, True)


def test_a_refresh_keeps_the_weights_and_the_unclipped_bounds_that_the_ledger_holds():
    data = rows(10, noise=2).assign(w=lambda each: np.where(each["y"] > 0, 5.0, 1.0))
    fitted = rows(2, seed=5)
    pair = [QuantileRegressor(quantile=q, alpha=0).fit(fitted[FEATURES], fitted["y"]) for q in (0.1, 0.9)]
    data, held = (each.assign(y=each["y"].clip(0)) for each in (data, rows(5, seed=6)))
    uri = register(mc.calibrate(conformal().base, held[FEATURES], held["y"], quantile_models=pair, floor=0))
    job(uri, 10, data, data, weight="w", window="10d")
    kept, direct = mc.recalibrate(uri, ledger="kept"), mc.recalibrate(uri, data, weight="w", name="other")
    ours, theirs = (mc.load_model(each.model).spec for each in (kept, direct))
    assert ours.score == "cqr" and ours.threshold() == pytest.approx(theirs.threshold())
    assert ours.reference.summary.is_weighted


@pytest.mark.parametrize(
    ("task", "method"), [("regression", {"score": "normalized"}), ("binary", {}), ("multiclass", {})]
)
def test_a_refresh_and_its_gate_need_only_the_ledger(capsys, task, method):
    uri, data = register(conformal(task, **method)), rows(20, task=task, noise=2.5)
    mlflow.MlflowClient().set_registered_model_alias("m", "champion", "1")
    job(uri, 20, data, data, segment=["region"], window="10d")
    assert command(capsys, "calibrate", uri, "--ledger", "kept", "--until", day(10).isoformat())[0] == 0
    on_features = mc.load_model(mc.recalibrate(uri, data[:2000], name="other").model)
    if task != "regression":
        assert mc.load_model("models:/m/2").spec.threshold() == pytest.approx(on_features.spec.threshold())
    leaked = mc.gate("models:/m/2", ledger="kept", until=day(10), dry_run=True)
    assert [each.decision for each in leaked.checks if each.name == "leakage"] == ["fail"]
    decision = mc.gate("models:/m/2", ledger="kept", since=day(10), segment=["region"], max_full_share=0.99)
    assert decision.promoted, decision.checks


def test_a_ledger_without_labelled_rows_refreshes_and_promotes_nothing():
    job(uri := register(), 1, rows(1))
    for work in (mc.recalibrate, mc.gate):
        with pytest.raises(InputError, match="has no labelled row of"):
            work(uri, ledger="kept")


def test_a_label_can_join_a_hash_after_the_features_are_gone():
    random = np.random.default_rng(0)
    columns, last = list(random.normal(size=(3, 50))), random.integers(2**64, size=50, dtype=np.uint64)
    assert (with_last_column(hash_columns(columns, 50), last) == hash_columns([*columns, last], 50)).all()
