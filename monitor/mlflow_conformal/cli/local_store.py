"""The store that commands use when none is set: SQLite and artifacts, all in ./mlruns."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from mlflow_conformal.errors import InputError

VARIABLE = "MLFLOW_TRACKING_URI"
_MAKE_NO_STORE = ("ui", "test-alert")


def local_uri() -> str:
    return f"sqlite:///{Path('mlruns', 'mlflow.db').resolve().as_posix()}"


@contextmanager
def as_default(arguments: Sequence[str]) -> Iterator[None]:
    """Point MLflow at ./mlruns, unless the environment names a store."""
    if os.environ.get(VARIABLE) or not arguments or {"-h", "--help", "--version"} & set(arguments):
        yield
        return
    _refuse_file_store(Path("mlruns"))
    if arguments[0] not in _MAKE_NO_STORE:
        # An older MLflow makes the database, but not its folder.
        Path("mlruns").mkdir(exist_ok=True)
    os.environ[VARIABLE] = local_uri()
    try:
        yield
    finally:
        os.environ.pop(VARIABLE, None)


def _refuse_file_store(folder: Path) -> None:
    if not (folder / "mlflow.db").exists() and any(folder.glob("*/meta.yaml")):
        raise InputError(
            "./mlruns holds an MLflow file store, and a database beside it would hide its runs. Convert it "
            f"with `mlflow migrate-filestore`, set {VARIABLE} to another store, or run from another folder."
        )
