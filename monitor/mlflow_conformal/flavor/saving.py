"""Save and log a conformal model. Every file is written aside first, so that a refusal leaves nothing."""

import contextlib
import inspect
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import mlflow
import numpy as np
import pandas as pd
from mlflow.models import Model, ModelSignature, convert_input_example_to_serving_input
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema
from mlflow.types.schema import AnyType, Array, DataType

from mlflow_conformal import names
from mlflow_conformal.errors import InputError
from mlflow_conformal.flavor import environment, fetching
from mlflow_conformal.flavor.base_models import PyfuncBase
from mlflow_conformal.flavor.fetching import in_unity_catalog
from mlflow_conformal.flavor.formats import write_base
from mlflow_conformal.model.calibration import Calibration
from mlflow_conformal.model.conformal import ConformalModel
from mlflow_conformal.model.storage import save_spec
from mlflow_conformal.stats.metrics.evaluation import Report

Requirements = str | Path | Sequence[str] | None
_LABEL_TYPES = {"boolean": DataType.boolean, "integer": DataType.long, "floating": DataType.double}


@dataclass(frozen=True)
class Staged:
    """A model's files in a scratch folder, complete but for ``MLmodel``. MLflow takes it as a flavor."""

    folder: Path
    spec: Calibration
    flavor: Mapping[str, Any]
    signature: Any
    example_info: Any

    def save_model(self, path: str | Path, mlflow_model: Any) -> None:
        shutil.copytree(self.folder, path, dirs_exist_ok=True)
        mlflow_model.signature = self.signature
        mlflow_model.saved_input_example_info = self.example_info
        mlflow_model.model_size_bytes = sum(each.stat().st_size for each in self.folder.rglob("*.*"))
        mlflow_model.add_flavor(fetching.FLAVOR, **self.flavor)
        mlflow.pyfunc.add_to_model(
            mlflow_model,
            loader_module=fetching.LOADER,
            code=fetching.CODE,
            conda_env=environment.CONDA_FILE,
            python_env=environment.PYTHON_FILE,
        )
        mlflow_model.save(str(Path(path, fetching.MLMODEL)))

    def log(self, *, name: str, run_id: str, params: Mapping[str, Any] | None = None, **options: Any) -> Any:
        """Log the model from a run, with its calibration figures linked to it, and return its ModelInfo."""
        # The run's params are copied over these, and a ridge regression has an alpha too.
        own = {f"conformal.{key}": getattr(self.spec, key) for key in ("task", "alpha", "method", "score")}
        params = {**own, **(params or {})}
        info = Model.log(None, self, name=name, run_id=run_id, params=params, **options)
        metrics = reference_metrics(self.spec)
        mlflow.log_metrics(metrics, step=options.get("step", 0), run_id=run_id, model_id=info.model_id)
        return info


def reference_metrics(spec: Calibration) -> dict[str, float]:
    """Return the figures at calibration, under names apart from those of held-out or fresh rows."""
    measured = Report(spec.reference.summary, spec.reference).metrics
    metrics = {stored: measured[name] for name, stored in names.REFERENCE_METRICS.items() if name in measured}
    metrics[names.REFERENCE_ROWS] = spec.reference.n_calibration
    metrics[names.REFERENCE_THRESHOLD] = spec.threshold()
    return metrics


@contextlib.contextmanager
def staged(
    conformal: ConformalModel,
    *,
    id: str | Sequence[str] | None = None,
    allow_pickle: bool = False,
    code_paths: Sequence[str | Path] | None = None,
    signature: Any = None,
    input_example: Any = None,
    pip_requirements: Requirements = None,
    extra_pip_requirements: Requirements = None,
    inherited_requirements: Sequence[str] = (),
    inherited_inputs: Sequence[Any] = (),
) -> Iterator[Staged]:
    """Write a model's files to a scratch folder. Whatever can be refused is refused here.

    ``inherited_requirements`` are those of the source model; installed versions override them.
    ``inherited_inputs`` are the columns of its signature, whose types its callers rely on.
    """
    if not isinstance(conformal, ConformalModel):
        raise InputError(
            f"The model must be a ConformalModel, got {type(conformal).__name__}. Pass it to calibrate first."
        )
    ids = conformal.id if id is None else _checked_id(id, conformal.spec)
    signature = signature or _signature(conformal.spec, ids, inherited_inputs)
    if signature.inputs and (absent := [name for name in ids if name not in signature.inputs.input_names()]):
        raise InputError(
            f"id must be among a signature's named inputs, got {absent}. Calibrate on a table with named "
            "columns, or add it to the signature that you give."
        )
    if input_example is not None:
        replace(conformal, log=None).predict(input_example)
    pair = zip(fetching.QUANTILE_MODELS, conformal.quantile_models or (), strict=False)
    models = {fetching.BASE: conformal.base, **dict(pair)}
    with tempfile.TemporaryDirectory() as scratch:
        folder, spec = Path(scratch), conformal.spec
        parts = {
            name: write_base(each, folder / name, allow_pickle=allow_pickle) for name, each in models.items()
        }
        save_spec(spec, folder / fetching.SPEC)
        environment.bundle_code(folder / fetching.CODE, code_paths or ())
        copied = (environment.requirements_of(x.folder) for x in models.values() if isinstance(x, PyfuncBase))
        installed = environment.pinned(library for part in parts.values() for library in part["libraries"])
        needed = environment.requirement_lines(pip_requirements)
        needed = needed or environment.merged(inherited_requirements, *copied, installed)
        extra = environment.requirement_lines(extra_pip_requirements)
        environment.write_environment(folder, environment.merged(needed, extra))
        example = None if input_example is None else _write_example(input_example, folder)
        flavor = {
            "format_version": fetching.VERSION,
            "parts": parts,
            "code": fetching.CODE if code_paths else None,
            **({"id": list(ids)} if ids else {}),
        }
        yield Staged(folder, spec, flavor, signature, example)


def _file_keywords(given: dict[str, Any]) -> dict[str, Any]:
    """Take out of a call's keywords the model and those for ``staged``, and return the latter."""
    del given["conformal_model"]
    return {name: given.pop(name) for name in inspect.signature(staged).parameters if name in given}


def _logged_inputs(spec: Calibration, ids: Sequence[str]) -> dict[str, str]:
    # Loading any model imports this module, and is spared the stores' clients.
    from mlflow_conformal.flavor.answer_log import logged_inputs

    return logged_inputs(spec, ids)


def _checked_id(given: object, spec: Calibration) -> tuple[str, ...]:
    listed: Sequence[Any] = given if isinstance(given, list | tuple) else [given]
    for name in listed:
        if not (isinstance(name, str) and name.strip()):
            raise InputError(f"id must be the name of a column, or a list of names, got {given!r}.")
        if _logged_inputs(spec, [name])[name] != name:
            raise InputError(f"id must not be a column of the answers or their log, got {name!r}. Rename it.")
    return tuple(dict.fromkeys(listed))


def _signature(spec: Calibration, ids: Sequence[str], inherited: Sequence[Any]) -> Any:
    """Return a signature that names the inputs and leaves their types to the model.

    MLflow's own types refuse categories, blanks among integers, and integers for floats.
    """
    # A model calibrated on an array takes its columns by position.
    named = all(column.label is None for column in spec.schema.columns)
    inputs = [ColSpec(AnyType(), name if named else None) for name in spec.inputs]
    # MLflow would make one row of a list of texts, and cut each vector down to its first value.
    is_table = spec.schema.form in (None, "records") or len(inputs) > 1
    # MLflow drops what is not declared. But spark_udf wants its columns named once any is optional.
    optional = [name for name in _logged_inputs(spec, ids) if ids and named and name not in spec.inputs]
    inputs += [ColSpec(AnyType(), name, required=False) for name in optional]
    kept = {column.name: column for column in inherited if isinstance(column, ColSpec) and column.name}
    inputs = [kept.get(column.name, column) for column in inputs]
    outputs = [ColSpec(kind, name) for name, kind in _output_types(spec).items()]
    params = [
        ParamSpec("alpha", DataType.double, float(spec.alpha)),
        ParamSpec("adapt", DataType.boolean, False),
    ]
    return ModelSignature(Schema(inputs) if is_table else None, Schema(outputs), ParamSchema(params))


def _output_types(spec: Calibration) -> dict[str, Any]:
    label = _LABEL_TYPES.get(pd.api.types.infer_dtype(list(spec.classes)), DataType.string)
    special = {"set": Array(label), "set_size": DataType.long}
    special |= dict.fromkeys(("reliable", "act"), DataType.boolean)
    if spec.task != "regression":
        special["prediction"] = label
    return {name: special.get(name, DataType.double) for name in spec.output_columns}


def _write_example(example: Any, folder: Path) -> dict[str, str]:
    """Write an input example as MLflow's own flavors do, and return its entry in ``MLmodel``."""
    entry = {"artifact_path": "input_example.json", "serving_input_path": "serving_input_example.json"}
    request = convert_input_example_to_serving_input(example)
    rows = next(iter(json.loads(request).values()))
    (folder / entry["serving_input_path"]).write_text(request, "utf-8")
    (folder / entry["artifact_path"]).write_text(json.dumps(rows), "utf-8")
    if isinstance(example, pd.DataFrame):
        return {**entry, "type": "dataframe", "pandas_orient": "split" if "columns" in rows else "values"}
    return {**entry, "type": "ndarray" if isinstance(example, np.ndarray) else "json_object"}


def check_registered_name(name: str) -> None:
    """Refuse, before any work is done, a name that the registry would refuse at the end."""
    if not name.strip() or name == "." or re.search(r"[/:]|^\.\.", name):
        raise InputError(
            f"The registry does not accept the name {name!r}: it must not be blank, hold '/' or ':', or "
            "look like a path."
        )
    if in_unity_catalog() and name.count(".") != 2:
        raise InputError(
            f"Unity Catalog takes a name of three parts, got {name!r}. Write CATALOG.SCHEMA.NAME."
        )


def save_model(
    conformal_model: ConformalModel,
    path: str | os.PathLike[str],
    *,
    id: str | Sequence[str] | None = None,
    allow_pickle: bool = False,
    code_paths: Sequence[str | Path] | None = None,
    signature: Any = None,
    input_example: Any = None,
    pip_requirements: Requirements = None,
    extra_pip_requirements: Requirements = None,
    metadata: Mapping[str, Any] | None = None,
    mlflow_model: Any = None,
) -> None:
    """Save a conformal model to a new or empty folder.

    Example:
        mc.save_model(conformal, "churn_model")

    Args:
        conformal_model: What ``calibrate`` returned.
        path: The folder.
        id: Optional inputs that tell rows apart. They are handed back, and written to a prediction log.
        allow_pickle: Pickle a base model that no safe format holds.
        code_paths: Your own modules that a pickled model needs.
        signature, input_example, pip_requirements, extra_pip_requirements, metadata: As in MLflow's flavors.
        mlflow_model: An ``mlflow.models.Model`` to add the flavor to.
    """
    given, folder = dict(locals()), Path(path)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"path must be a new or empty folder, got {str(folder)!r}, which is neither.")
    described = mlflow_model or Model()
    if metadata is not None:
        described.metadata = dict(metadata)
    with staged(conformal_model, **_file_keywords(given)) as files:
        files.save_model(folder, described)


def log_model(
    conformal_model: ConformalModel,
    name: str = "model",
    *,
    registered_model_name: str | None = None,
    id: str | Sequence[str] | None = None,
    allow_pickle: bool = False,
    code_paths: Sequence[str | Path] | None = None,
    signature: Any = None,
    input_example: Any = None,
    pip_requirements: Requirements = None,
    extra_pip_requirements: Requirements = None,
    metadata: Mapping[str, Any] | None = None,
    params: Mapping[str, Any] | None = None,
    tags: Mapping[str, Any] | None = None,
    model_type: str | None = None,
    step: int = 0,
    model_id: str | None = None,
    await_registration_for: int = 300,
) -> Any:
    """Log a conformal model from the active run, or from a new one, and return MLflow's ``ModelInfo``.

    Example:
        mc.log_model(conformal, name="model", registered_model_name="churn")

    Args:
        conformal_model: What ``calibrate`` returned.
        name: The logged model's name.
        registered_model_name: Also register it, as a new version under this name.
        id: Optional inputs that tell rows apart. They are handed back, and written to a prediction log.
        allow_pickle: Pickle a base model that no safe format holds.
        code_paths: Your own modules that a pickled model needs.
        signature, input_example, pip_requirements, extra_pip_requirements, metadata: As in MLflow's flavors.
        params, tags, model_type, step, model_id, await_registration_for: As in MLflow's flavors.
    """
    given = dict(locals())
    if name is not None and not re.fullmatch(r"""[^/:.%"']+""", name):
        raise InputError(f"Invalid model name {name!r}: MLflow takes one without any of / : . % and quotes.")
    if registered_model_name is not None:
        check_registered_name(registered_model_name)
    with (
        staged(conformal_model, **_file_keywords(given)) as files,
        contextlib.nullcontext(mlflow.active_run()) if mlflow.active_run() else mlflow.start_run() as run,
    ):
        return files.log(run_id=run.info.run_id, **given)
