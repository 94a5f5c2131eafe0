"""What the registry holds, read once in a job."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from mlflow.exceptions import MlflowException

from mlflow_conformal.flavor.addresses import is_absent
from mlflow_conformal.store.connection import ReadOnce, client, every_page
from mlflow_conformal.store.databricks import in_unity_catalog
from mlflow_conformal.store.faults import is_refusal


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
