import contextlib
import json
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from mlflow import MlflowClient

from mlflow_conformal import names
from mlflow_conformal.errors import InputError
from mlflow_conformal.model.thresholds import Threshold
from mlflow_conformal.store.registry import resolve, version_ref
from mlflow_conformal.store.version_tags import publish_thresholds, published_thresholds

START = datetime(2025, 6, 1, tzinfo=UTC)
TOMORROW = datetime.now(UTC) + timedelta(days=1)


def day(number):
    return (Threshold(START + timedelta(days=number), (number / 7,)),)


def new_version(name="demand"):
    if not MlflowClient().search_registered_models(f"name = '{name}'"):
        MlflowClient().create_registered_model(name)
    return version_ref(MlflowClient().create_model_version(name, "/models/demand"))


@pytest.fixture
def ref(store):
    return new_version()


@pytest.fixture
def writes(monkeypatch):
    """The tags that were set. ``writes.before[n]`` is run just before the n-th."""

    class Writes(list):
        pass

    found, write = Writes(), MlflowClient.set_model_version_tag
    found.before = {}

    def counted(self, name, version, key, value):
        found.before.pop(len(found), lambda: None)()
        found.append(value)
        write(self, name, version, key, value)

    monkeypatch.setattr(MlflowClient, "set_model_version_tag", counted)
    return found


def test_the_tag_is_in_format_1(ref, writes):
    publish_thresholds(ref, day(7), 12)
    assert json.loads(writes[0]) == {
        "format_version": 1,
        "owner": f"1/{MlflowClient().get_model_version('demand', '1').creation_timestamp}",
        "sequence": 12,
        "thresholds": [{"since": "2025-06-08T00:00:00Z", "values": [1.0]}],
    }


def test_only_a_newer_and_different_schedule_is_written(ref, writes):
    publish_thresholds(ref, (), 1)
    assert (published_thresholds(ref), writes) == ((), [])
    publish_thresholds(ref, day(2), 2)
    for schedule, sequence in ((day(2), 2), (day(2), 3), (day(1), 1), (day(1) + day(2), 4)):
        publish_thresholds(ref, schedule, sequence)
    assert (published_thresholds(ref), len(writes)) == (day(2), 2)
    publish_thresholds(ref, (), 1_000_001)
    assert published_thresholds(ref) == ()


@pytest.mark.parametrize("stalls_before", [0, 1])
def test_a_stalled_job_leaves_the_newer_schedule_standing(ref, writes, stalls_before):
    writes.before[stalls_before] = lambda: [publish_thresholds(ref, day(n), n) for n in (2, 3)]
    publish_thresholds(ref, day(1), 1)
    assert not writes.before
    assert published_thresholds(ref) == day(3)


def test_a_job_that_died_between_the_tags_is_completed(ref, writes):
    publish_thresholds(ref, day(1), 1)
    writes.before[3] = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        publish_thresholds(ref, day(2), 2)
    assert published_thresholds(ref) == day(2)
    publish_thresholds(ref, day(2), 2)
    assert len(writes) == 4 and writes[2] == writes[3]


def test_a_thousand_groups_fit_the_tags_of_the_oldest_mlflow_to_the_last_bit(ref, writes):
    values = tuple((-np.random.default_rng(0).random(1001) * 1e-100).tolist())
    past = tuple(Threshold(START + timedelta(days=n), values) for n in range(100))
    publish_thresholds(ref, (*past, Threshold(TOMORROW, values)), 1)
    assert published_thresholds(ref) == (past[-1], Threshold(TOMORROW, values))
    assert max(map(len, writes)) <= 5000 and len(writes) <= 22
    publish_thresholds(ref, day(200), 2)
    assert published_thresholds(ref) == day(200)


@pytest.mark.parametrize("place", range(6))
@pytest.mark.parametrize("dies", [True, False])
def test_a_schedule_in_parts_is_whole_wherever_a_job_dies_or_stalls(ref, writes, place, dies):
    def wide(number):
        return (Threshold(START, tuple(np.random.default_rng(number).random(400).tolist())),)

    def is_whole():
        assert published_thresholds(ref) in map(wide, (1, 2, 3))

    publish_thresholds(ref, wide(1), 1)
    assert len(writes) == 6
    writes.before.update(dict.fromkeys(range(6, 30), is_whole))
    writes.before[6 + place] = (lambda: 1 / 0) if dies else (lambda: publish_thresholds(ref, wide(3), 3))
    with pytest.raises(ZeroDivisionError) if dies else contextlib.nullcontext():
        publish_thresholds(ref, wide(2), 2)
    if dies:
        publish_thresholds(ref, wide(3), 3)
    assert published_thresholds(ref) == wide(3)


def test_thresholds_belong_to_one_version_under_any_name(ref):
    publish_thresholds(ref, day(5), 5)
    copy = version_ref(MlflowClient().copy_model_version(ref.uri, "promoted"))
    assert names.TAGS_THRESHOLD[0] in MlflowClient().get_model_version("promoted", "1").tags
    assert published_thresholds(copy) == published_thresholds(new_version()) == ()
    MlflowClient().set_model_version_tag("promoted", "1", names.TAGS_THRESHOLD[0], "half written")
    assert published_thresholds(copy) == ()
    publish_thresholds(copy, day(1), 1)
    assert published_thresholds(copy) == day(1)
    MlflowClient().rename_registered_model("demand", "sales")
    assert published_thresholds(resolve("models:/sales/1")) == day(5)
    successor = new_version()
    publish_thresholds(ref, day(6), 6)
    assert (successor.uri, published_thresholds(successor)) == (ref.uri, ())


def test_damage_is_named_and_mended_but_a_later_format_is_left(ref):
    publish_thresholds(ref, day(1), 1)
    MlflowClient().set_model_version_tag("demand", "1", names.TAGS_THRESHOLD[0], "0.7")
    assert published_thresholds(ref) == day(1)
    MlflowClient().set_model_version_tag("demand", "1", names.TAGS_THRESHOLD[1], "{")
    with pytest.raises(InputError, match="is damaged"):
        published_thresholds(ref)
    publish_thresholds(ref, day(1), 1)
    assert published_thresholds(ref) == day(1)
    MlflowClient().set_model_version_tag(
        "demand", "1", names.TAGS_THRESHOLD[1], json.dumps({"format_version": 2})
    )
    with pytest.raises(InputError, match="Upgrade"):
        publish_thresholds(ref, day(2), 2)
