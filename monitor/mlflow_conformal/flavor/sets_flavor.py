"""A logged model that holds only a record of another library's sets, so that it can be registered."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlflow.models import Model

from mlflow_conformal.errors import InputError
from mlflow_conformal.flavor import layout
from mlflow_conformal.flavor.fetching import model_files
from mlflow_conformal.model.foreign_sets import FOREIGN_SETS, ForeignSets


@dataclass(frozen=True)
class StagedSets:
    """MLflow takes this as a flavor."""

    sets: ForeignSets

    def save_model(self, path: str | Path, mlflow_model: Any) -> None:
        Path(path).mkdir(parents=True, exist_ok=True)
        Path(path, layout.SETS).write_text(FOREIGN_SETS.write(self.sets), encoding="utf-8")
        mlflow_model.add_flavor(layout.SETS_FLAVOR)
        mlflow_model.save(str(Path(path, layout.MLMODEL)))

    def log(self, *, name: str, run_id: str, **options: Any) -> Any:
        return Model.log(None, self, name=name, run_id=run_id, **options)


def load_sets(uri: str) -> ForeignSets:
    with model_files(uri) as files:
        if not (path := files.get(layout.SETS)).is_file():
            raise InputError(f"{uri!r} has lost its {layout.SETS}. Register its sets again.")
        return FOREIGN_SETS.read(path.read_bytes(), f"The {layout.SETS} of {uri!r}")
