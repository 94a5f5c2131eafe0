"""Model versions: finding them, and marking them."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import product, starmap
from pathlib import Path
from typing import Any

import mlflow
from mlflow.exceptions import MlflowException

from mlflow_conformal import names
from mlflow_conformal.errors import InputError
from mlflow_conformal.flavor.fetching import REGISTERED
from mlflow_conformal.spellings import suggestion
from mlflow_conformal.store import connection
from mlflow_conformal.store.entries import version_identity
from mlflow_conformal.store.hosting import in_unity_catalog, tag_key
from mlflow_conformal.store.migrations import same_version
from mlflow_conformal.store.ownership import former_catalogs, lasting_name, versions_of

_FORMS = "Write it as models:/NAME/VERSION or models:/NAME@ALIAS."


class UnknownModelError(InputError):
    """A URI means no version. ``name`` is the model that it names."""

    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.name = name


@dataclass(frozen=True)
class ModelRef:
    """One model, whatever aliases do later. ``version`` is None outside the registry.

    ``identity`` tells it from an earlier model that had the same name and number, and outlasts a rename.
    ``series_runs`` are the runs in which, by the version's own tags, it has been monitored.
    ``is_copy`` says that its tags may still be those of an original. A version that ``repairs`` an
    alert, named by its id, is ``judged_from`` the end of the rows that made it.
    """

    uri: str
    name: str
    version: str | None
    identity: str
    series_runs: Mapping[str, str] = field(default_factory=dict, compare=False)
    is_copy: bool = field(default=False, compare=False)
    repairs: str | None = field(default=None, compare=False)
    judged_from: datetime | None = field(default=None, compare=False)

    @property
    def key(self) -> str:
        """The name that stands for the model in all that is stored, whatever it is called now."""
        return self.identity.rsplit("/", 2)[0] if self.version else self.name

    @property
    def title(self) -> str:
        return f"{self.name} v{self.version}" if self.version else self.name


def resolve(uri: str) -> ModelRef:
    """Return the model that a URI points to now."""
    parts = REGISTERED.fullmatch(str(uri))
    if parts is None:
        return _unregistered(str(uri))
    name = parts["name"]
    if (version := connection.unless_absent(_find_version, name, parts["version"], parts["alias"])) is None:
        raise UnknownModelError(f"No model is registered as {uri!r}. {what_exists(name)}", name)
    return version_ref(version)


def name_in(uri: str) -> str:
    """Return a model's name, even if the version or the alias in its URI is gone."""
    return registered_name(uri) or resolve(uri).name


def registered_name(uri: str) -> str | None:
    return parts["name"] if (parts := REGISTERED.fullmatch(str(uri))) else None


def alias_in(uri: str) -> str | None:
    return parts["alias"] if (parts := REGISTERED.fullmatch(str(uri))) else None


def under_name(uri: str, name: str) -> str:
    """Return a URI of a registered model with another name in it. Any other stays as it is.

    >>> under_name("models:/churn@champion", "attrition")
    'models:/attrition@champion'
    """
    return f"models:/{name}{uri[parts.end('name') :]}" if (parts := REGISTERED.fullmatch(uri)) else uri


def version_ref(version: Any, key: str | None = None) -> ModelRef:
    """``key`` is that of the model's catalog, which is otherwise looked up."""
    name, number = version.name, str(version.version)
    is_copy, start = has_copied_tags(version), tag_key(names.TAG_SERIES_RUN)
    own = {} if is_copy else version.tags
    return ModelRef(
        f"models:/{name}/{number}",
        name,
        number,
        version_identity(key or lasting_name(name), version),
        {tag: run_id for tag, run_id in own.items() if tag.startswith(start) and run_id != "none"},
        is_copy,
        own.get(tag_key(names.TAG_REPAIRS)),
        _as_time(own.get(tag_key(names.TAG_JUDGED_FROM), "")),
    )


def _as_time(tag: str) -> datetime | None:
    with suppress(ValueError):
        return datetime.fromisoformat(tag).astimezone(UTC)
    return None


def has_copied_tags(version: Any) -> bool:
    """Whether a version was made by "Promote model", and may still have the tags of its original."""
    is_copy = REGISTERED.fullmatch(version.source or "") is not None
    return is_copy and tag_of(version, names.TAG_OWNER) != own_mark(version)


def own_mark(version: Any) -> str:
    return f"{version.version}/{version.creation_timestamp}"


def _find_version(name: str, version: str | None, alias: str | None) -> Any:
    if (version or alias or "").lower() == "latest":
        version = str(_newest(connection.client().get_registered_model(name)) or 1)
    elif alias:
        return connection.client().get_model_version_by_alias(name, alias)
    if not (version and version.isdecimal()):
        raise InputError(f"A model version is a number, got {version!r}. {_FORMS}")
    return connection.client().get_model_version(name, version)


def what_exists(name: str) -> str:
    try:
        model = connection.client().get_registered_model(name)
    except MlflowException:
        if renamed := [each.name for each in former_catalogs(name) if each.created]:
            return f"It was renamed to {renamed[-1]!r}. Use that name: its history has gone with it."
        known = [each.name for each in connection.client().search_registered_models(max_results=200)]
        if known:
            return suggestion(name, known)
        # Where MLflow puts a script's models when no store is set.
        nearby = ", which may be sqlite:///mlflow.db" if Path("mlflow.db").is_file() else ""
        where = connection.without_secrets(mlflow.get_registry_uri())
        return f"The registry at {where} is empty. Set MLFLOW_TRACKING_URI to the model's store{nearby}."
    return (
        f"Its newest version is {_newest(model)}, and its aliases are: {', '.join(model.aliases) or 'none'}."
    )


def _newest(model: Any) -> int | None:
    versions = versions_of.afresh(model.name) if in_unity_catalog() else model.latest_versions
    return max((int(each.version) for each in versions), default=None)


def tagged_versions(name: str, key: str, value: str) -> list[Any]:
    """Return a model's versions that have one of our tags, oldest first."""
    if in_unity_catalog():
        # It searches by name only, and leaves the tags out of what it finds.
        listed = connection.unless_absent(versions_of.afresh, name) or []
        whole = (
            connection.unless_absent(connection.client().get_model_version, name, each.version)
            for each in listed
        )
        found = [each for each in whole if each and each.status == "READY" and tag_of(each, key) == value]
    else:
        # Filters cannot quote a name, so the search is by the tag alone.
        listed = connection.every_page(connection.client().search_model_versions, f"tags.`{key}` = '{value}'")
        found = [each for each in listed if each.name == name]
    return sorted(found, key=lambda each: int(each.version))


def tag_of(version: Any, key: str) -> str | None:
    value: str | None = version.tags.get(tag_key(key))
    return value


def _tag(ref: ModelRef, key: str) -> str | None:
    return tag_of(known_version(ref), key) if ref.version else None


def _unregistered(uri: str) -> ModelRef:
    from mlflow.models import Model

    try:
        if uri.startswith("models:/") and not uri.startswith("models:/m-"):
            raise FileNotFoundError(uri)
        with connection.waiting_for_store("hand over the model"):
            logged = Model.load(uri)
    except (MlflowException, OSError):
        raise InputError(f"No MLflow model is at {connection.without_secrets(uri)!r}. {_FORMS}") from None
    identity = logged.model_uuid or hashlib.sha256(logged.to_yaml().encode()).hexdigest()
    return ModelRef(uri, f"model-{identity.removeprefix('m-')[:8]}", None, identity)


def made_from(ref: ModelRef, source: ModelRef) -> bool:
    """Whether a version was wrapped or refreshed from another."""
    return same_version(_tag(ref, names.TAG_SOURCE_ID), source.identity)


def registered_at(ref: ModelRef) -> datetime | None:
    return datetime.fromtimestamp(known_version(ref).creation_timestamp / 1000, UTC) if ref.version else None


def refreshed_from(ref: ModelRef) -> ModelRef | None:
    """Return the registered version that another was made from, unless it is gone."""
    if (uri := _tag(ref, names.TAG_SOURCE)) is None:
        return None
    # The model may have been renamed since.
    for each in dict.fromkeys([under_name(uri, ref.name), uri]):
        with suppress(InputError):
            if (source := resolve(each)).version and made_from(ref, source):
                return source
    return None


def share_base(first: ModelRef, second: ModelRef) -> bool:
    """Whether two versions hold one base model, as one was made from the other or both from a third."""

    def kin(ref: ModelRef) -> set[str]:
        return {ref.identity, _tag(ref, names.TAG_SOURCE_ID) or ref.identity}

    return any(starmap(same_version, product(kin(first), kin(second))))


def alias_holder(name: str, alias: str) -> str | None:
    """Return the version that holds an alias, if any does."""
    held = connection.unless_absent(connection.client().get_model_version_by_alias, name, alias)
    return str(held.version) if held else None


@connection.ReadOnce
def known_version(ref: ModelRef) -> Any:
    return connection.client().get_model_version(ref.name, ref.version)


def set_version_tags(ref: ModelRef, tags: Mapping[str, str | None], version: Any = None) -> None:
    """Set tags, or delete those given as None. Only changes are written, as each fires MLflow's webhooks.

    ``version`` is the registry's, if it has just been read.
    """
    if ref.version is None:
        return
    registry, current = connection.client(), (version or known_version.afresh(ref)).tags
    for key, value in zip(map(tag_key, tags), tags.values(), strict=True):
        if value is None and key in current:
            try:
                registry.delete_model_version_tag(ref.name, ref.version, key)
            except MlflowException as error:
                if not connection.is_refusal(error):
                    raise
                # Deleting a tag takes a right that could delete the version too.
                value = "none"
        if value is not None and current.get(key) != value:
            registry.set_model_version_tag(ref.name, ref.version, key, value)
