"""Every stored key is frozen: each sample was written by its format, with every field off its default."""

import dataclasses
import json
from datetime import datetime
from pathlib import Path

import pytest

from mlflow_conformal.errors import InputError
from mlflow_conformal.series.state import BEGINNING
from mlflow_conformal.store import schema
from mlflow_conformal.stored import Document, Stored, field
from tests.formats.documents import KINDS

FORMATS = Path(__file__).parent
SAMPLES = sorted((int(each.parts[-3]), each.stem) for each in FORMATS.glob("*/documents/*.json"))
OBJECTS = [each for each in Stored.__subclasses__() if each.__module__.startswith("mlflow_conformal")]


def sample(name, version=1):
    return json.loads((FORMATS / f"{version}/documents/{name}.json").read_text())


def objects(value):
    """Yield every JSON object in a document."""
    if isinstance(value, dict):
        yield value
    for each in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from objects(each)


@pytest.mark.parametrize(("version", "name"), SAMPLES)
def test_a_sample_is_written_back_as_it_was(version, name):
    kind, stored = KINDS[name], sample(name, version)
    assert json.loads(kind.write(kind.read(json.dumps(stored), name))) == stored


@pytest.mark.parametrize("kind", OBJECTS, ids=lambda each: each.__name__)
def test_the_samples_of_each_format_hold_every_key_that_it_had(kind):
    for version in {max(kind._version, each.version) for each in kind._keys.values()}:
        wanted = {name for name, each in kind._keys.items() if each.version <= version}
        documents = [sample(name, version) for made, name in SAMPLES if made == version]
        assert wanted in [set(each) - {"format_version"} for each in objects(documents)]


@pytest.mark.parametrize(
    "kind",
    [each for each in OBJECTS if each.of is not dict and "load" not in vars(each)],
    ids=lambda each: each.__name__,
)
def test_every_field_of_a_working_class_is_stored(kind):
    stored = {each.attribute or name for name, each in kind._keys.items()}
    # Whether a move is done is a param of its own.
    apart = {"done"} if kind is schema.Move else set()
    assert stored | apart == {each.name for each in dataclasses.fields(kind.of)}


def test_a_key_keeps_its_meaning_under_its_working_name():
    stored = sample("commit")["state"]
    snapshot = schema.COMMIT.read(json.dumps(sample("commit")), "A commit").snapshot
    assert snapshot.outbox.delivered == stored["told"]
    assert snapshot.state.definition.window == stored["shape"]["window"]
    assert snapshot.state.alarm_state.coverage.over.run == stored["watch"]["coverage"]["over"]["run"]
    assert [each.id for each in snapshot.state.alerts] == [each["alert"]["id"] for each in stored["spells"]]
    assert {*vars(snapshot.state), *vars(snapshot.outbox), "pages", "served_from"} == {
        each.attribute or name for name, each in schema.State._keys.items()
    }


def test_a_state_may_give_its_absence_by_its_end():
    stored = sample("commit")
    stored["state"]["served_from"] = end = "2025-03-05T00:00:00+00:00"
    del stored["state"]["absences"]
    state = schema.COMMIT.read(json.dumps(stored), "A commit").snapshot.state
    assert state.absences == ((BEGINNING, datetime.fromisoformat(end)),)


@pytest.mark.parametrize(("version", "name"), SAMPLES)
def test_what_a_later_release_wrote_is_refused_and_so_never_erased(version, name):
    kind, stored = KINDS[name], sample(name, version)
    with pytest.raises(InputError, match=r"newer than.*Upgrade"):
        kind.read(json.dumps({**stored, "format_version": kind.newest + 1}), name)
    declared = [set(each._keys) for each in OBJECTS]
    places = [
        each for each in objects(stored) if any(set(each) - {"format_version"} <= keys for keys in declared)
    ]
    assert places
    for place in places:
        place["later"] = 1
        with pytest.raises(InputError, match=r"later, which this release does not know. Upgrade"):
            kind.read(json.dumps(stored), name)
        del place["later"]


def test_a_writer_uses_the_lowest_version_that_holds_its_content():
    class Inner(Stored):
        weight: float = field(version=2, absent=1.0)

    class Outer(Stored):
        parts: list[Inner]

    kind = Document(Outer, newest=2)
    assert kind.dump({"parts": [{"weight": 1.0}]}) == {"format_version": 1, "parts": [{}]}
    assert kind.dump({"parts": [{"weight": 3.0}]}) == {"format_version": 2, "parts": [{"weight": 3.0}]}
    assert kind.read('{"format_version": 1, "parts": [{}]}', "It") == {"parts": [{"weight": 1.0}]}
    with pytest.raises(ValueError, match="declares no key"):
        kind.dump({"parts": [], "other": 1})
