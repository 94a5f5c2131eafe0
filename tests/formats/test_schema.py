"""Every stored key is frozen: each sample was written by its format, with every field off its default."""

import dataclasses
import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import MISSING
from datetime import datetime
from pathlib import Path
from types import UnionType
from typing import Union, get_args, get_origin

import pytest

from mlflow_conformal.errors import InputError
from mlflow_conformal.series.state import BEGINNING
from mlflow_conformal.store import schema
from mlflow_conformal.stored import FORMAT, Document, Stored, field
from tests.formats.documents import KINDS

FORMATS = Path(__file__).parent
SAMPLES = sorted((int(each.parts[-3]), each.stem) for each in FORMATS.glob("*/documents/*.json"))
RELEASED = sorted({version for version, _ in SAMPLES})
OBJECTS = [each for each in Stored.__subclasses__() if each.__module__.startswith("mlflow_conformal")]


def sample(name, version=1):
    return json.loads((FORMATS / f"{version}/documents/{name}.json").read_text())


def parts(kind, value):
    """Yield each schema in a type, with the JSON object that it describes in a value of that type."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        for each in arguments:
            yield from parts(each, value)
    elif isinstance(kind, type) and issubclass(kind, Stored) and isinstance(value, dict):
        yield kind, value
        for name, each in kind.stored_keys().items():
            yield from parts(each.kind, value.get(name))
    elif origin is dict and isinstance(value, dict):
        for each in value.values():
            yield from parts(arguments[1], each)
    elif origin in (list, tuple) and isinstance(value, list):
        for each in value:
            yield from parts(arguments[0], each)


def upgraded(name, version):
    """Return a sample under today's number, without the keys that are no longer kept."""
    kind, document = KINDS[name], sample(name, version)
    if kind.upgrade:
        kind.upgrade(document)
    for part, held in parts(kind.schema, document):
        for key in part._dropped:
            held.pop(key, None)
    return document | {"format_version": FORMAT}


def without_later_keys(written, earlier):
    if isinstance(written, dict) and isinstance(earlier, dict):
        return {key: without_later_keys(written[key], earlier[key]) for key in written if key in earlier}
    if isinstance(written, list) and isinstance(earlier, list):
        return [without_later_keys(*pair) for pair in zip(written, earlier, strict=True)]
    return written


def has_default(kind, name):
    owners = [each for each in kind._inlined or [kind.of] if dataclasses.is_dataclass(each)]
    found = (each for owner in owners for each in dataclasses.fields(owner) if each.name == name)
    return any(each.default is not MISSING or each.default_factory is not MISSING for each in found)


@pytest.mark.parametrize(("version", "name"), SAMPLES)
def test_a_sample_is_written_back_whole_in_the_newest_format(version, name):
    kind = KINDS[name]
    value = kind.read(json.dumps(sample(name, version)), name)
    expected = upgraded(name, version)
    assert without_later_keys(json.loads(kind.write(value)), expected) == expected
    assert kind.write(kind.read(kind.write(value), name)) == kind.write(value)


@pytest.mark.parametrize("version", RELEASED)
def test_the_samples_of_a_released_format_hold_every_key_that_it_had(version):
    """So a new key must have a default or name its version, since it cannot be in them."""
    held = defaultdict(set)
    for made, name in SAMPLES:
        if made <= version:
            for kind, found in parts(KINDS[name].schema, upgraded(name, made)):
                held[kind] |= set(found)
    assert len(held) > 20
    assert [
        f"{kind.__name__}.{name}"
        for kind, found in held.items()
        for name, each in kind.stored_keys().items()
        if each.version <= version and name not in found and not has_default(kind, name)
    ] == []


def test_only_the_newest_format_may_be_without_samples():
    assert set(range(1, FORMAT)) <= set(RELEASED)


@pytest.mark.parametrize(
    "kind",
    [each for each in OBJECTS if each.of is not dict and "load" not in vars(each)],
    ids=lambda each: each.__name__,
)
def test_every_field_of_a_working_class_is_stored(kind):
    stored = {each.attribute or name for name, each in kind.stored_keys().items()}
    # Whether a move is done is a param of its own.
    apart = {"done"} if kind is schema.Move else set()
    assert stored | apart == {each.name for each in dataclasses.fields(kind.of)}


def test_a_key_keeps_its_meaning_under_its_working_name():
    stored = sample("commit")["state"]
    contents = schema.COMMIT.read(json.dumps(sample("commit")), "A commit").contents
    assert contents.outbox.delivered == stored["told"]
    assert contents.state.definition.window == stored["shape"]["window"]
    assert contents.state.alarm_state.coverage.over.run == stored["watch"]["coverage"]["over"]["run"]
    assert [each.id for each in contents.state.alerts] == [each["alert"]["id"] for each in stored["spells"]]
    assert {*vars(contents.state), *vars(contents.outbox), "pages"} == {
        each.attribute or name for name, each in schema.State.stored_keys().items()
    }


def test_a_state_may_give_when_others_served_by_its_end():
    stored = sample("commit")
    stored["state"]["served_from"] = end = "2025-03-05T00:00:00+00:00"
    del stored["state"]["absences"]
    state = schema.COMMIT.read(json.dumps(stored), "A commit").contents.state
    assert state.others_served == ((BEGINNING, datetime.fromisoformat(end)),)


@pytest.mark.parametrize(("version", "name"), SAMPLES)
def test_what_a_later_release_wrote_is_refused_and_so_never_erased(version, name):
    kind, stored = KINDS[name], sample(name, version)
    with pytest.raises(InputError, match=r"newer than.*Upgrade"):
        kind.read(json.dumps({**stored, "format_version": FORMAT + 1}), name)
    places = [held for _, held in parts(kind.schema, stored)]
    assert places
    for place in places:
        place["later"] = 1
        with pytest.raises(InputError, match=r"later, which this release does not know. Upgrade"):
            kind.read(json.dumps(stored), name)
        del place["later"]


class Inner(Stored, dropped=("rule",)):
    weight: float = field(version=FORMAT, absent=1.0)


class Outer(Stored):
    parts: list[Inner]


def test_only_the_newest_format_is_written_and_a_later_key_may_be_absent():
    kind = Document(Outer)
    assert kind.dump({"parts": [{"weight": 1.0}]}) == {"format_version": FORMAT, "parts": [{}]}
    assert kind.dump({"parts": [{"weight": 3.0}]}) == {"format_version": FORMAT, "parts": [{"weight": 3.0}]}
    assert kind.read('{"format_version": 1, "parts": [{}]}', "It") == {"parts": [{"weight": 1.0}]}
    with pytest.raises(ValueError, match="declares no key"):
        kind.dump({"parts": [], "other": 1})


def test_a_dropped_key_is_passed_over_and_never_written():
    kind = Document(Outer)
    assert kind.read('{"parts": [{"rule": {"any": [1]}}]}', "It") == {"parts": [{"weight": 1.0}]}
    with pytest.raises(ValueError, match="declares no key"):
        kind.dump({"parts": [{"rule": "strict"}]})


def test_only_an_earlier_format_is_upgraded_and_damage_there_is_named():
    kind = Document(Outer, lambda old: old.update(parts=[old.pop("part")]))
    assert kind.read('{"format_version": 2, "part": {"weight": 3}}', "It") == {"parts": [{"weight": 3.0}]}
    assert kind.read(kind.write({"parts": []}), "It") == {"parts": []}
    with pytest.raises(InputError, match=r"It is damaged: a key is missing.*part"):
        kind.read('{"format_version": 2}', "It")


@dataclasses.dataclass(frozen=True)
class Leaf:
    size: int
    weight: float = 2.0


@dataclasses.dataclass(frozen=True)
class Tree:
    leaves: Mapping[str, tuple[Leaf | None, ...]]


class StoredLeaf(Stored, of=Leaf):
    length = field("size")


def test_a_dataclass_is_stored_by_its_fields_but_for_what_its_schema_says():
    kind, tree = Document(Tree), Tree({"a": (Leaf(1), None)})
    assert kind.dump(tree) == {
        "format_version": FORMAT,
        "leaves": {"a": [{"length": 1, "weight": 2.0}, None]},
    }
    assert kind.read(kind.write(tree), "It") == tree
    with pytest.raises(InputError, match=r"It is damaged: leaves.a.0.length"):
        kind.read('{"leaves": {"a": [{"length": "long"}]}}', "It")
