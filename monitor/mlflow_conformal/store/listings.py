"""What the registry holds, read once in a job."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from mlflow.exceptions import MlflowException

from mlflow_conformal.store.connection import client, every_page, is_absent, remember, remembered
from mlflow_conformal.store.databricks import in_unity_catalog
from mlflow_conformal.store.faults import is_refusal


def registered_model(name: str) -> Any:
    """Return a registered model as the job first saw it, or None if this account sees none."""

    def read() -> Any:
        try:
            return client().get_registered_model(name)
        except MlflowException as error:
            # With authentication, a name that does not exist is refused too.
            if is_absent(error) or is_refusal(error):
                return None
            raise

    return remembered(("model", name), read)


def all_models() -> list[Any]:
    """Return every model, to be asked only for its name and its time. ``registered_model`` has the rest."""
    found = remembered("models", lambda: every_page(client().search_registered_models, max_results=1_000))
    # Unity Catalog's results have neither tags nor aliases.
    for model in () if in_unity_catalog() else found:
        remember(("model", model.name), model)
    return found


def versions_of(name: str) -> list[Any]:
    return remembered(("versions", name), lambda: search_versions(name))


def search_versions(name: str) -> list[Any]:
    """Return a model's versions. In Unity Catalog they have no ``tags`` or ``aliases`` to ask for."""
    # A filter has no escapes, so a wildcard stands for what it cannot hold.
    pattern = re.sub(r"['\\]", "_", name)
    found = every_page(
        client().search_model_versions, f"name {'=' if pattern == name else 'LIKE'} '{pattern}'"
    )
    return [each for each in found if pattern == name or each.name == name]


def all_versions() -> Mapping[str, list[Any]]:
    """Return the versions of every model, by its name; none in Unity Catalog, which cannot list them so."""
    found = defaultdict(list)
    if not in_unity_catalog():
        for version in remembered("versions", lambda: every_page(client().search_model_versions)):
            found[version.name].append(version)
    return dict(found)
