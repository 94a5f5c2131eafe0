"""What the registry holds, and which catalog is a model's, whatever people have renamed.

A rename keeps a registered model's time of creation and an experiment's tags, so a tag of the experiment
holds that time. A catalog without it, from an earlier release, is known by the records that it holds.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, count
from typing import Any

from mlflow.entities import ViewType
from mlflow.exceptions import MlflowException

from mlflow_conformal import names
from mlflow_conformal.flavor.fetching import is_absent
from mlflow_conformal.store.connection import ReadOnce, client, every_page, is_refusal, known_run
from mlflow_conformal.store.hosting import (
    experiment_named,
    experiment_title,
    in_unity_catalog,
    prefix,
    records_title,
    title_under,
)
from mlflow_conformal.store.migrations import has_records_of, have_a_past, unmarked_prefix


@ReadOnce
def registered_model(name: str) -> Any:
    """Return a registered model, or None if this account sees none."""
    try:
        return client().get_registered_model(name)
    except MlflowException as error:
        # With authentication, a name that does not exist is refused too.
        if is_absent(error) or is_refusal(error):
            return None
        raise


@ReadOnce
def all_models() -> list[Any]:
    """Return every model, to be asked only for its name and its time. ``registered_model`` has the rest."""
    found = every_page(client().search_registered_models, max_results=1_000)
    # Unity Catalog's results have neither tags nor aliases.
    for model in () if in_unity_catalog() else found:
        registered_model.note(model, model.name)
    return found


@ReadOnce
def versions_of(name: str) -> list[Any]:
    """Return a model's versions. In Unity Catalog they have no ``tags`` or ``aliases`` to ask for."""
    # A filter has no escapes, so a wildcard stands for what it cannot hold.
    pattern = re.sub(r"['\\]", "_", name)
    found = every_page(
        client().search_model_versions, f"name {'=' if pattern == name else 'LIKE'} '{pattern}'"
    )
    return [each for each in found if pattern == name or each.name == name]


@ReadOnce
def all_versions() -> Mapping[str, list[Any]]:
    """Return the versions of every model, by its name; none in Unity Catalog, which cannot list them so."""
    found = defaultdict(list)
    if not in_unity_catalog():
        for version in every_page(client().search_model_versions):
            found[version.name].append(version)
    return dict(found)


@dataclass(frozen=True)
class Catalog:
    """``experiment_id`` is the experiment that people look at; ``run_id`` holds the write-once params.

    ``name`` and ``created`` are the model's, and the latter is None outside the registry. ``key`` is the name
    that the catalog began under, which stands for the model in all that is stored.
    """

    name: str
    experiment_id: str
    run_id: str
    key: str
    created: int | None
    title: str
    is_deleted: bool
    is_marked: bool

    @classmethod
    def of(cls, experiment: Any) -> "Catalog":
        """Return a catalog as its experiment's tags give it, with the name that its last job knew."""
        tags = experiment.tags
        created, _, name = tags.get(names.TAG_OWNER, "").partition("/")
        return cls(
            name=name or tags[names.TAG_NAME],
            experiment_id=experiment.experiment_id,
            run_id=tags[names.TAG_CATALOG],
            key=tags[names.TAG_NAME],
            created=int(created) if created.isdecimal() else None,
            title=experiment.name,
            is_deleted=experiment.lifecycle_stage != "active",
            is_marked=names.TAG_PREFIX in tags,
        )

    def given_to(self, model: Any) -> "Catalog":
        name, created = model.name, model.creation_timestamp
        is_marked = self.is_marked and (self.name, self.created) == (name, created)
        return replace(self, name=name, created=created, is_marked=is_marked)


def marks(name: str, created: int | None) -> dict[str, str]:
    """Return the tags by which an experiment is found again, in the order to write them."""
    return {names.TAG_OWNER: f"{created or ''}/{name}", names.TAG_PREFIX: prefix()}


def lasting_name(name: str) -> str:
    """Return the key of a model's catalog, or the key that it will get."""
    if catalog := look_up(name):
        return catalog.key
    name = _as_registered(name)
    # Some databases ignore the case of an experiment's name.
    taken = {
        each.casefold() for one in _catalogs() for each in (one.title, experiment_title(prefix(), one.key))
    }
    keys = chain([name], (f"{name} ({number})" for number in count(2)))
    return next(key for key in keys if experiment_title(prefix(), key).casefold() not in taken)


def all_catalogs() -> Iterator[Catalog]:
    """Yield the catalog of each model that exists, under its present name."""
    catalogs, models = _catalogs(), all_models()
    named, versions = {model.name for model in models}, listed_versions
    marked: dict[int | None, list[Catalog]] = {}
    for catalog in catalogs:
        marked.setdefault(catalog.created, []).append(catalog)
    for model in models:
        found = _among([*marked.get(model.creation_timestamp, ()), *marked.get(None, ())], model, versions)
        yield from filter(None, [look_up.note(found, model.name)])
    yield from (each for each in marked.get(None, ()) if each.name not in named and _is_unclaimed(each))


def former_catalogs(name: str) -> list[Catalog]:
    """Return the catalogs of other models that had a name. One that was deleted has ``created=None``."""
    own, name = look_up(name), _as_registered(name)
    former = [each for each in _catalogs() if each.name == name and (not own or each.run_id != own.run_id)]
    living = {each.run_id: each for each in all_catalogs()} if former else {}
    return [living.get(each.run_id) or replace(each, created=None) for each in former]


@ReadOnce
def look_up(name: str) -> Catalog | None:
    """Return the catalog of the model that now has a name, even if its experiment is deleted."""
    if (model := registered_model(name)) is None:
        unowned = (each for each in _catalogs() if each.created is None and _is_called(each, name))
        return next((replace(each, name=name) for each in unowned if _is_unclaimed(each)), None)
    marked = _search(f"tags.`{names.TAG_OWNER}` LIKE '{model.creation_timestamp}/%'")
    return _among(marked, model, versions_of) or _among(_catalogs(), model, versions_of)


def _among(catalogs: list[Catalog], model: Any, versions: Callable[[str], Iterable[Any]]) -> Catalog | None:
    def is_twins(catalog: Catalog) -> bool:
        # Two models can be made in one millisecond.
        other = registered_model(catalog.name) if catalog.name != model.name else None
        return other is not None and other.creation_timestamp == model.creation_timestamp

    def candidates() -> Iterator[Catalog]:
        marked = (each for each in catalogs if each.created == model.creation_timestamp)
        yield from (
            each for each in sorted(marked, key=lambda each: each.name != model.name) if not is_twins(each)
        )
        unowned = [each for each in catalogs if each.created is None]
        for each in unowned:
            if _is_called(each, model.name) and (_is_unclaimed(each) or _holds(each, model, versions)):
                yield each
        # The first release could not write to Unity Catalog, whose listed versions have no tags.
        if unowned and not in_unity_catalog() and have_a_past(versions(model.name)):
            yield from (each for each in unowned if _holds(each, model, versions))

    return next((each.given_to(model) for each in candidates()), None)


def listed_versions(name: str) -> list[Any]:
    return versions_of(name) if in_unity_catalog() else all_versions().get(name, [])


def _holds(catalog: Catalog, model: Any, versions: Callable[[str], Iterable[Any]]) -> bool:
    return has_records_of(_params(catalog), catalog.key, model, partial(versions, model.name))


def _is_unclaimed(catalog: Catalog) -> bool:
    """Whether a catalog has no record of a registered model, as after training or outside the registry."""
    return not any(
        key.startswith("move.") or (key.startswith("series.") and '"models:/' in value)
        for key, value in _params(catalog).items()
    )


def _params(catalog: Catalog) -> Mapping[str, str]:
    return run.data.params if (run := known_run(catalog.run_id)) else {}


def _is_called(catalog: Catalog, name: str) -> bool:
    return _as_registered(catalog.name) == _as_registered(name)


def _as_registered(name: str) -> str:
    return name.lower() if in_unity_catalog() else name


@ReadOnce
def _catalogs() -> list[Catalog]:
    return _search(f"tags.`{names.TAG_CATALOG}` != ''")


def _search(condition: str) -> list[Catalog]:
    """Return the catalogs under our prefix, oldest first, with those whose experiment is deleted."""
    found = every_page(client().search_experiments, view_type=ViewType.ALL, filter_string=condition)
    return [
        Catalog.of(each) for each in sorted(found, key=lambda each: each.creation_time or 0) if _is_ours(each)
    ]


def _is_ours(experiment: Any) -> bool:
    if names.TAG_PREFIX in experiment.tags:
        return bool(experiment.tags[names.TAG_PREFIX] == prefix())
    start = unmarked_prefix(experiment.name, title_under("", experiment.tags[names.TAG_NAME]))
    # Another prefix has records of its own; a rename has not.
    return start in (None, prefix()) or not experiment_named(records_title(str(start)))
