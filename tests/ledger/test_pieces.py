"""One law for pieces: however rows and labels are split into jobs, a ledger gives the figures of one job."""

import numpy as np
import pandas as pd
import pytest

from mlflow_conformal.ledger import folder, ledger_input
from mlflow_conformal.sources import parts
from tests.support.in_memory import Monitor
from tests.support.monitored import conformal, day, rows

DAYS, EACH = 3, 40


def finished_table(random, key):
    """Rows with their final labels. Under a key with the time, the same stores come back each day."""
    table = rows(DAYS, each=EACH, noise=1.6, seed=int(random.integers(10**6)))
    table["w"] = random.choice([1.0, 2.0, 7.0], len(table))
    if key != ["id"]:
        numbers = np.arange(len(table)) % EACH
        table = table.assign(store=numbers // 4, item=numbers % 4, ts=table["ts"].dt.floor("D"))
    said = conformal().predict(table)
    return table.assign(covered=table["y"].between(said["lower"], said["upper"]))


def pieces(random, table, key, jobs):
    """Return each job's rows and labels. Misses are labelled late, and some labels are first given wrong."""
    rows_at = random.integers(jobs, size=len(table))
    label_at = np.where(table["covered"], random.integers(jobs, size=len(table)), jobs - 1)
    wrong_at = np.where(random.random(len(table)) < 0.3, random.integers(-1, label_at), -1)
    for job in range(jobs):
        again = random.random((3, len(table))) < 0.2
        given = table[(rows_at == job) | ((rows_at < job) & again[0])]
        is_right = (label_at == job) | ((label_at < job) & again[1])
        # A wrong label may come again, as in a retry, after it was corrected.
        is_wrong = ~is_right & ((wrong_at == job) | ((wrong_at >= 0) & (wrong_at < job) & again[2]))
        labels = pd.concat([table[is_right], table[is_wrong].assign(y=99.0)])[[*key, "y"]]
        copied = (pd.concat([each, each.head(3)]) for each in (given.drop(columns="y"), labels))
        yield [each.sample(frac=1, random_state=job) for each in copied]


def windows(monitor):
    stream = monitor.streams["default"]
    return [stream.summary(step) for step in sorted(stream.records(latest=DAYS))]


@pytest.mark.parametrize("seed", range(12))
def test_any_split_into_jobs_gives_the_figures_of_one_job(tmp_path, monkeypatch, seed):
    random = np.random.default_rng(seed)
    key, weight = [["id"], ["store", "item", "ts"]][seed % 2], [None, "w"][seed // 2 % 2]
    monkeypatch.setattr(parts, "CHUNK_ROWS", int(random.choice([25, 1000])))
    monkeypatch.setattr(ledger_input, "MOST_SMALL_FILES", [1, 1, 4][seed % 3])
    monkeypatch.setattr(folder, "TASK_BYTES", [2**25, 2**25, 2**25, 9000][seed % 4])
    table, kept, whole = finished_table(random, key), Monitor(), Monitor()
    options = {"time": "ts", "id": key, "weight": weight, "segment": "region", "label_delay": "9d"}
    for given, labels in pieces(random, table, key, int(random.integers(2, 6))):
        kept(given, labels=labels, ledger=str(tmp_path), as_of=day(DAYS), **options)
    kept(table[:0].drop(columns="y"), ledger=str(tmp_path), as_of=day(20), **options)
    whole(table.drop(columns="y"), labels=table[[*key, "y"]].sample(frac=1, random_state=0), **options)

    days = table.groupby(table["ts"].dt.floor("D"))
    for ours, theirs, (_, own) in zip(windows(kept), windows(whole), days, strict=True):
        coverage = np.average(own["covered"], weights=own[weight] if weight else None)
        assert (ours.rows, ours.labelled) == (theirs.rows, theirs.labelled) == (EACH, EACH)
        assert [ours.summary.total.coverage, theirs.summary.total.coverage] == pytest.approx([coverage] * 2)
        assert ours.fingerprint.digest == theirs.fingerprint.digest
        assert ours.summary.by_segment == theirs.summary.by_segment


@pytest.mark.parametrize(
    ("task", "promise"),
    [
        ("binary", {"promise": "precision", "positive": True}),
        ("binary", {"promise": "recall", "positive": True}),
        ("multiclass", {"promise": "accuracy"}),
        ("regression", {"promise": "upper"}),
        ("regression", {"promise": "lower"}),
    ],
)
@pytest.mark.parametrize("weight", [None, "w"])
def test_each_promise_is_measured_from_a_ledger_as_from_the_rows(tmp_path, task, promise, weight):
    model, table = conformal(task, **promise), rows(2, each=400, task=task, noise=1.3)
    table["w"] = 1.0 + table["id"] % 3
    options = {"time": "ts", "segment": "region", "weight": weight, "label_delay": "3d"}
    kept, in_ledger = Monitor(model), {"id": "id", "ledger": str(tmp_path), **options}
    kept(table.drop(columns="y"), as_of=day(2), **in_ledger)
    later = kept(table[:0].drop(columns="y"), labels=table[["id", "y"]], as_of=day(6), **in_ledger)
    whole = Monitor(model)(table, as_of=day(6), **options)
    assert [dict(x.metrics) for x in later.windows] == [pytest.approx(x.metrics) for x in whole.windows]
    assert any(name.endswith("/empirical") for name in later.windows[-1].metrics)
