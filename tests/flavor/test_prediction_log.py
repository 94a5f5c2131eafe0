"""A loaded model's log: what it holds, what it survives, and how the jobs read it."""

import multiprocessing
import pickle
import resource
import signal
import socket
import subprocess
import sys
import tracemalloc
from datetime import UTC, datetime, timedelta

import mlflow
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

import mlflow_conformal as mc
from mlflow_conformal.flavor import answer_log
from mlflow_conformal.measure.prediction_sources import ServedRows
from mlflow_conformal.model.thresholds import Threshold
from mlflow_conformal.store.registry import resolve
from mlflow_conformal.store.version_tags import publish_thresholds
from tests.support.fitted import FEATURES, boosted, encoded, table
from tests.support.waiting import eventually

HELD = table(600, seed=1)
FRESH = table(1_500, seed=2).assign(request_id=np.arange(1_500))
X = FRESH[FEATURES]
JUNE = datetime(2025, 6, 1, 12, tzinfo=UTC)


def calibrated(target="minutes", **settings):
    base = encoded(LogisticRegression(), target) if target == "grade" else boosted(target)
    return mc.calibrate(base, HELD[FEATURES], HELD[target], **settings)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    mc.save_model(calibrated(segment="colour"), folder := tmp_path_factory.mktemp("saved"), id="request_id")
    return folder


@pytest.fixture
def clock(monkeypatch):
    """Sets the time at which answers are given."""

    class Clock(datetime):
        time = JUNE

        @classmethod
        def now(cls, zone):
            return cls.time

    monkeypatch.setattr(answer_log, "datetime", Clock)
    monkeypatch.setattr(answer_log, "datetime", Clock)
    return Clock


def register(conformal, **options):
    info = mc.log_model(conformal, registered_model_name="m", **options)
    return f"models:/m/{info.registered_model_version}"


def serve(uri, rows, log="log", alpha=None, **options):
    model = mc.load_model(uri, log=log, **options)
    answer = model.predict(rows, alpha=alpha)
    assert model.flush()
    return answer


def monitor(uri, log="log", **options):
    return mc.monitor(uri, log, labels=FRESH, id="request_id", as_of=JUNE + timedelta(days=9), **options)


def test_the_log_holds_the_answer_and_no_feature_but_the_segments(saved, tmp_path):
    before = datetime.now(UTC)
    answer = serve(saved, FRESH[:50], tmp_path)
    pd.testing.assert_frame_equal(answer, mc.load_model(saved).predict(X[:50]).join(FRESH.request_id))
    log = pd.read_parquet(tmp_path)
    pd.testing.assert_frame_equal(log[answer.columns].astype({"request_id": int}), answer)
    assert set(log) & set(FRESH) == {"request_id", "colour"}
    assert log.colour.tolist() == FRESH.colour[:50].tolist()
    assert log.timestamp.between(before, datetime.now(UTC)).all()
    assert set(log.model_uuid) == {mlflow.models.Model.load(saved).model_uuid}
    assert set(log.threshold) == {mc.load_model(saved).spec.threshold()}


def test_rows_without_an_id_get_one_from_a_model_that_logs(saved, tmp_path, monkeypatch):
    assert "prediction_id" not in mlflow.pyfunc.load_model(saved).predict(X)
    monkeypatch.setenv("MLFLOW_CONFORMAL_LOG", str(tmp_path))
    served = mlflow.pyfunc.load_model(saved)
    given = pd.concat([served.predict(X[:3]), served.predict(X[:3]), served.predict(X[:0])]).prediction_id
    served.get_raw_model().flush()
    assert given.is_unique
    assert pd.read_parquet(tmp_path).prediction_id.tolist() == given.tolist()


def test_ids_of_any_type_are_handed_back_and_logged_as_text(saved, tmp_path):
    model = mc.load_model(saved, log=tmp_path)
    for ids in ([2**63 - 1, 7], [7.0, None], ["a", None], ["a", 7], pd.Series(["\ud800", [1]], dtype=object)):
        rows = X[:2].assign(request_id=ids)
        pd.testing.assert_series_equal(model.predict(rows).request_id, rows.request_id)
    assert model.flush()
    texts = [str(2**63 - 1), "7", "7", "", "a", "", "a", "7", "?", "[1]"]
    assert pd.read_parquet(tmp_path).request_id.fillna("").tolist() == texts


def test_changing_an_answer_does_not_change_the_log(saved, tmp_path):
    model = mc.load_model(saved, log=tmp_path)
    answer = model.predict(X)
    answer.loc[:, "lower"] = 0.0
    model.flush()
    assert pd.read_parquet(tmp_path).lower.tolist() == mc.load_model(saved).predict(X).lower.tolist()


@pytest.mark.parametrize("name", ["lower", "timestamp", "prediction_id", "", 7])
def test_an_id_that_cannot_be_handed_back_is_refused(saved, tmp_path, name):
    with pytest.raises(mc.InputError, match="id must"):
        mc.save_model(mc.load_model(saved), tmp_path, id=name)
    assert not list(tmp_path.iterdir())


def test_a_copy_of_the_model_logs_its_own_rows_once(saved, tmp_path):
    model = mc.load_model(saved, log=tmp_path)
    model.predict(FRESH[:2])
    pickle.loads(pickle.dumps(model)).predict(FRESH[2:4])
    child = multiprocessing.get_context("fork").Process(target=model.predict, args=(FRESH[4:6],))
    child.start()
    child.join()
    model.flush()
    assert sorted(pd.read_parquet(tmp_path).request_id) == list("012345")


ANSWERS_AND_WAITS = """
import sys, pandas, mlflow_conformal as mc
mc.load_model(sys.argv[1], log=sys.argv[2]).predict(pandas.read_pickle(sys.argv[3]))
print(flush=True)
sys.stdin.read()
"""


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["exit", signal.SIGTERM])
def test_the_last_rows_reach_an_object_store_as_a_process_ends(saved, tmp_path, s3, ending):
    s3.create_bucket(Bucket=(bucket := f"ending-{ending}"))
    FRESH.to_pickle(tmp_path / "rows")
    command = [sys.executable, "-c", ANSWERS_AND_WAITS, saved, f"s3://{bucket}/log", tmp_path / "rows"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdin.close() if ending == "exit" else process.send_signal(ending)
        assert process.wait() == (0 if ending == "exit" else -ending)
    (key,) = (x["Key"] for x in s3.list_objects_v2(Bucket=bucket)["Contents"] if "parquet" in x["Key"])
    s3.download_file(bucket, key, tmp_path / "file")
    assert len(pd.read_parquet(tmp_path / "file")) == len(FRESH)


def test_a_full_disk_fails_no_answer_and_leaves_no_part_of_a_file(saved, tmp_path):
    def with_no_room():
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, before[1]))
        model = mc.load_model(saved, log=tmp_path)
        assert len(model.predict(FRESH)) == len(FRESH)
        assert not model.flush()
        assert not list(tmp_path.glob("*/*/*"))
        resource.setrlimit(resource.RLIMIT_FSIZE, before)

    (child := multiprocessing.get_context("fork").Process(target=with_no_room)).start()
    child.join()
    assert child.exitcode == 0
    assert len(pd.read_parquet(tmp_path)) == len(FRESH)


def test_a_timer_writes_without_being_asked(saved, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_CONFORMAL_REFRESH_SECONDS", "0.1")
    mc.load_model(saved, log=tmp_path).predict(X)
    eventually(lambda: len(pd.read_parquet(tmp_path)) == len(X))


def test_a_silent_store_holds_up_no_answer_and_memory_stays_bounded(saved, monkeypatch, caplog):
    monkeypatch.setattr(answer_log, "BUFFER_BYTES", 2**20)
    monkeypatch.setattr(answer_log, "_WAIT_SECONDS", 0.1)
    monkeypatch.setattr(answer_log.atexit, "register", lambda finalizer: finalizer.cancel())
    with socket.create_server(("127.0.0.1", 0)) as silent:
        where = f"endpoint_override=127.0.0.1:{silent.getsockname()[1]}&scheme=http&region=us-east-1"
        model = mc.load_model(saved, log=f"s3://key:hunter2@bucket/log?{where}")
        tracemalloc.start()
        for _ in range(40):
            assert len(model.predict(FRESH)) == len(FRESH)
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert not model.flush()
    assert held < 2 * 2**20
    assert "Cannot write predictions to s3://bucket/log" in caplog.text
    assert "hunter2" not in caplog.text + repr(model.log)


def test_rows_wait_out_a_fault_and_the_monitor_counts_those_dropped(store, tmp_path, clock, monkeypatch):
    uri = register(calibrated(), id="request_id")
    monkeypatch.setattr(answer_log, "BUFFER_BYTES", 1)
    (blocked := tmp_path / "log").write_text("A file stands where the folder should be.")
    model = mc.load_model(uri, log=blocked)
    for rows in (FRESH[:1_000], FRESH[1_000:1_200], FRESH[1_200:]):
        assert len(model.predict(rows)) == len(rows)
        assert not model.flush()
    blocked.unlink()
    assert model.flush()
    assert model.flush()
    result = monitor(uri, blocked)
    assert result.windows[0].metrics["rows/total"] == 1_000
    assert any("500 rows were answered but dropped" in x for x in result.notes)


@pytest.mark.parametrize(
    ("target", "settings"),
    [
        ("minutes", {"score": "normalized", "floor": -20}),
        ("minutes", {"method": "kernel"}),
        ("late", {"method": "localized", "rule": "absolute_width", "limit": 0.6}),
        ("minutes", {"promise": "upper"}),
        ("late", {"promise": "precision", "alpha": 0.4}),
        ("grade", {"method": "mondrian", "by": "colour", "score": "aps"}),
    ],
)
def test_the_monitor_finds_in_the_log_what_the_features_would_show(store, clock, target, settings):
    uri = register(calibrated(target, segment="member", **settings), id="request_id")
    serve(uri, FRESH)
    (window,) = monitor(uri, segment=["member"]).windows
    expected = mc.evaluate(mc.load_model(uri), X, FRESH[target], segment="member").metrics
    shared = set(expected) - ({"calibration/ece"} if settings == {"method": "kernel"} else set())
    assert {name: window.metrics.get(name) for name in shared} == pytest.approx(
        {x: expected[x] for x in shared}
    )
    assert window.start == JUNE.replace(hour=0)


def test_the_jobs_tell_versions_apart_across_a_promotion_and_a_correction(store, clock):
    first, alias = register(calibrated(), id="request_id"), "models:/m@champion"
    mlflow.MlflowClient().set_registered_model_alias("m", "champion", 1)
    serve(alias, FRESH[:300])
    assert monitor(alias).windows[0].metrics["rows/labelled"] == 300
    clock.time += timedelta(days=1)
    serve(alias, FRESH[300:1_200])
    labels, split = {"labels": FRESH, "id": "request_id"}, JUNE + timedelta(hours=1)
    second = mc.recalibrate(alias, "log", until=split, **labels)
    assert second.report.reference.n_calibration == 300
    decision = mc.gate(second.model, "log", since=split, override="Only the reading is tested.", **labels)
    assert (decision.incumbent, decision.metrics["rows/labelled"]) == (first, 900)
    assert any("width" in check.name and check.value is not None for check in decision.checks)

    assert any("holds no row that m v2 served" in note for note in monitor(alias).notes)
    with pytest.raises(mc.InputError, match="must hold rows that m v2 served"):
        mc.recalibrate(alias, "log", **labels)
    publish_thresholds(resolve(alias), (Threshold(JUNE, (0.25,)),), 1)
    answer = serve(alias, FRESH[1_200:], adapt=True)
    (window,) = monitor(alias).windows
    covered = FRESH.minutes[answer.request_id].between(answer.lower, answer.upper).mean()
    assert (window.metrics["rows/labelled"], window.metrics["coverage/empirical"]) == (300, covered)
    assert covered < 0.5
    assert mc.history(first)["rows/labelled"].tolist() == [300, 900]


def test_retries_and_other_alphas_are_left_out_and_counted(store, clock):
    uri = register(calibrated(), id="request_id")
    serve(uri, FRESH[:1_000])
    clock.time += timedelta(days=1)
    serve(uri, FRESH[990:1_100])
    serve(uri, FRESH[1_100:], alpha=0.5)
    result = monitor(uri, window="1w")
    assert sum(each.metrics["rows/labelled"] for each in result.windows) == 1_100
    assert "400 rows were left out, for an alpha other than 0.1." in result.notes
    assert any(note.startswith("10 rows were left out as a retry") for note in result.notes)


def test_a_job_lists_only_the_days_that_it_needs(store, clock, monkeypatch):
    uri = register(calibrated())
    model, answers = mc.load_model(uri, log="log"), []
    for day in range(8):
        clock.time = JUNE + timedelta(days=day)
        answers.append(model.predict(X[100 * day :][:100]))
    model.flush()
    labels = pd.concat(answers).join(FRESH.minutes)
    options = {"labels": labels, "id": "prediction_id", "as_of": JUNE + timedelta(days=8)}
    assert len(mc.monitor(uri, "log", **options).windows) == 8
    listed, original = [], ServedRows._list
    monkeypatch.setattr(
        ServedRows, "_list", lambda rows, path: listed.append(path[-5:]) or original(rows, path)
    )
    mc.monitor(uri, "log", **options)
    assert sorted(set(listed[1:])) == ["06-07", "06-08"]


def test_a_ledger_takes_rows_from_the_log(store, clock):
    uri = register(calibrated("late"), id="request_id")
    serve(uri, FRESH)
    assert monitor(uri, ledger="ledger").windows[0].metrics["rows/labelled"] == len(FRESH)


def test_a_damaged_file_is_refused_by_name(store, clock, tmp_path):
    uri = register(calibrated(), id="request_id")
    serve(uri, FRESH, tmp_path / "log")
    (file,) = tmp_path.glob("log/*/*/*.parquet")
    file.with_name("0-cut.parquet").write_bytes(file.read_bytes()[:500])
    with pytest.raises(mc.InputError, match=r"damaged.*0-cut\.parquet"):
        monitor(uri, tmp_path / "log")


def test_a_few_retries_with_another_answer_are_left_out_but_an_id_that_repeats_is_refused(store, clock):
    uri = register(calibrated(), id="request_id")
    serve(uri, FRESH)
    clock.time += timedelta(seconds=1)
    serve(uri, FRESH[:5].assign(x=FRESH.x + 3))
    first = mc.evaluate(calibrated(), X, FRESH.minutes).metrics["coverage/empirical"]
    figures = monitor(uri).windows[0].metrics
    assert (figures["rows/total"], figures["coverage/empirical"]) == (len(FRESH), first)
    serve(uri, FRESH.assign(x=FRESH.x + 3))
    with pytest.raises(mc.InputError, match="An id must belong to one row"):
        monitor(uri)


def test_a_retry_after_midnight_counts_once_whichever_day_a_job_reads_from(store, clock):
    uri = register(calibrated(), id="request_id")
    serve(uri, FRESH[:700])
    clock.time += timedelta(days=1)
    serve(uri, FRESH[600:])
    assert monitor(uri, since="2025-06-02").windows[0].metrics["rows/total"] == 800


def test_long_ids_beside_a_blank_one_still_join(store, clock):
    uri, rows = register(calibrated(), id="request_id"), FRESH.assign(request_id=FRESH.request_id + 10**11)
    serve(uri, rows.assign(request_id=rows.request_id.mask(rows.index == 0)))
    result = mc.monitor(uri, "log", labels=rows, id="request_id", as_of=JUNE + timedelta(days=9))
    assert result.windows[0].metrics["rows/labelled"] == len(rows) - 1
