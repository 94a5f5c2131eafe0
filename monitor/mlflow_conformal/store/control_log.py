"""A model's silences and retirements, as numbered write-once params of its catalog.

Whoever writes number n has seen the n before it, so racing writers lose nothing.
"""

from collections.abc import Callable, Mapping

from mlflow_conformal.series.controls import Control, Controls
from mlflow_conformal.store import schema
from mlflow_conformal.store.catalog import Catalog, add_once, find_catalog, read_params


def controls_in(params: Mapping[str, str]) -> Controls:
    """Return the controls among a catalog's params."""
    log: list[Control] = []
    while (text := params.get(_key(len(log)))) is not None:
        log.append(schema.CONTROL.read(text, "The record of a silence or a retirement"))
    return Controls(tuple(log))


def read_controls(name: str) -> Controls:
    catalog = find_catalog(name)
    return controls_in(read_params(catalog.run_id)) if catalog else Controls()


def add_control(catalog: Catalog, control: Control, is_needed: Callable[[Controls], bool]) -> Controls:
    """Record a control if, after all those before it, it still ``is_needed``. Return them all."""
    text = schema.CONTROL.write(control)
    while is_needed(controls := controls_in(read_params(catalog.run_id))):
        if add_once(catalog.run_id, _key(len(controls.log)), text) == text:
            return Controls((*controls.log, control))
    return controls


def _key(number: int) -> str:
    return f"control.{number}"
