"""A model's silences and retirements, as numbered write-once params of its catalog.

Whoever writes number n has seen the n before it, so racing writers lose nothing.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace

from mlflow_conformal.errors import InputError
from mlflow_conformal.series.controls import Control, Controls
from mlflow_conformal.store import schema
from mlflow_conformal.store import series_runs as runs
from mlflow_conformal.store.catalog import Catalog, add_once, find_catalog, known_params, read_params
from mlflow_conformal.store.entries import Series
from mlflow_conformal.store.ownership import look_up
from mlflow_conformal.store.registry import resolve
from mlflow_conformal.store.remedies import MissingHistoryError


def controls_in(params: Mapping[str, str]) -> Controls:
    """Return the controls among a catalog's params."""
    log: list[Control] = []
    while (text := params.get(_key(len(log)))) is not None:
        log.append(schema.CONTROL.read(text, "The record of a silence or a retirement"))
    return Controls(tuple(log))


def known_controls(name: str) -> Controls:
    """Return a model's controls as this job last read its catalog, which costs it no further call."""
    catalog = find_catalog(name)
    return controls_in(known_params(catalog)) if catalog else Controls()


def read_controls(name: str) -> Controls:
    """Return a model's controls as they are now."""
    catalog = find_catalog(name)
    return controls_in(read_params(catalog.run_id)) if catalog else Controls()


def retirement_of(
    series: Series, controls: Controls, tags: Mapping[str, str] | None = None
) -> Control | None:
    """Return the act that keeps a series retired. That of one version lasts until its next job.

    ``tags`` are those of its run, if they have been read.
    """
    if act := controls.retirement(series.stream):
        return act
    if act := controls.version_retirement(series.version, series.stream):
        if tags is None:
            tags = run.data.tags if (run := runs.series_run(series)) else {}
        heartbeat = runs.read_heartbeat(tags)
        return None if heartbeat and heartbeat.ran_at > act.at else act
    return None


def is_retired(name: str) -> bool:
    """Whether a whole model is retired, even if the experiment of its series has since been deleted."""
    with suppress(MissingHistoryError):
        if catalog := look_up(name):
            return bool(controls_in(known_params(replace(catalog, is_deleted=False))).retirement(None))
    return False


def require_name(name: object) -> None:
    if not isinstance(name, str) or not name.strip() or "/" in name:
        raise InputError(
            f"A registered model's name is needed, got {name!r}. Leave out models:/ and the version."
        )


def controlled_catalog(name: str) -> Catalog | None:
    """Return the catalog of the model that a person has named. None if it is registered, and has none yet."""
    require_name(name)
    if (catalog := find_catalog(name)) is None:
        # Refuses a name that the registry does not know.
        resolve(f"models:/{name}/latest")
    return catalog


def add_control(catalog: Catalog, control: Control, is_needed: Callable[[Controls], bool]) -> Controls:
    """Record a control if, after all those before it, it still ``is_needed``. Return them all."""
    text = schema.CONTROL.write(control)
    while is_needed(controls := controls_in(read_params(catalog.run_id))):
        if add_once(catalog.run_id, _key(len(controls.log)), text) == text:
            return controls_in(read_params(catalog.run_id))
    return controls


def _key(number: int) -> str:
    return f"control.{number}"
