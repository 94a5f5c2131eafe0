"""The command line. Heavy imports wait until a command runs, so that help is instant."""

import gc
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from mlflow_conformal.cli import monitoring, operating, versions
from mlflow_conformal.cli.console import CommonFlagsFirst, print_error, say, with_timeout
from mlflow_conformal.errors import InputError, JobError

DEBUG_VARIABLE = "MLFLOW_CONFORMAL_DEBUG"
_STORE_VARIABLE = "MLFLOW_TRACKING_URI"

app = typer.Typer(
    help="Conformal prediction for MLflow: log calibration scores, monitor coverage, gate promotions.",
    epilog="Exit codes: 0 done, 1 could not be done, 2 bad input, 3 alert firing or gate refused, "
    "4 too little evidence.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def demo() -> None:
    """Watch a model drift, correct it and repair it, on real flights. Needs no network."""
    from mlflow_conformal.cli.demo import tell_story

    tell_story()


for command in (
    demo,
    versions.train,
    versions.calibrate,
    versions.predict,
    monitoring.monitor,
    versions.gate,
    versions.rollback,
    monitoring.run,
    operating.status,
    operating.history,
    operating.silence,
    operating.retire,
    operating.ui,
):
    app.command(cls=CommonFlagsFirst)(with_timeout(command))
app.command("test-alert")(with_timeout(monitoring.send_test_alert))


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        say(version("mlflow-conformal"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version)
    ] = False,
) -> None:
    pass


def prepare_process() -> None:
    """Quieten the libraries, in a process that is the command's own."""
    os.environ.setdefault("MLFLOW_DISABLE_AGENT_HINT", "1")
    if not (sys.warnoptions or os.environ.get(DEBUG_VARIABLE)):
        warnings.simplefilter("ignore")
        if "MLFLOW_LOGGING_LEVEL" not in os.environ:
            # Whichever logger a library uses, and however MLflow's migrations configure it anew.
            logging.disable(logging.WARNING)
    # Python would search the libraries' million objects for cycles again and again as they load.
    gc.set_threshold(20_000)


def main() -> None:
    prepare_process()
    code = run(sys.argv[1:])
    # Python would search for cycles once more as it exits.
    gc.freeze()
    sys.exit(code)


def run(arguments: list[str]) -> int:
    """Run a command and return its exit code. A fault is one line on standard error."""
    try:
        with _default_store(arguments):
            app(arguments, prog_name="mlflow-conformal")
    except SystemExit as ending:
        return int(ending.code or 0)
    except Exception as error:
        if os.environ.get(DEBUG_VARIABLE):
            raise
        code = 2 if isinstance(error, InputError) else 1
        print_error(_described(error), code, json="--json" in arguments)
        return code
    return 0


@contextmanager
def _default_store(arguments: list[str]) -> Iterator[None]:
    """Point MLflow at SQLite and artifacts in ./mlruns, unless the environment names a store."""
    if os.environ.get(_STORE_VARIABLE) or not arguments or {"-h", "--help", "--version"} & set(arguments):
        yield
        return
    database = Path("mlruns", "mlflow.db")
    if not database.exists() and any(database.parent.glob("*/meta.yaml")):
        raise InputError(
            "./mlruns holds an MLflow file store, and a database beside it would hide its runs. Convert it "
            f"with `mlflow migrate-filestore`, set {_STORE_VARIABLE} to another store, or run from another "
            "folder."
        )
    if arguments[0] not in ("ui", "test-alert"):
        # An older MLflow makes the database, but not its folder.
        database.parent.mkdir(exist_ok=True)
    os.environ[_STORE_VARIABLE] = f"sqlite:///{database.resolve().as_posix()}"
    try:
        yield
    finally:
        os.environ.pop(_STORE_VARIABLE, None)


def _described(error: Exception) -> str:
    if isinstance(error, InputError | JobError):
        return str(error)
    from mlflow_conformal.store.connection import without_secrets

    cause = without_secrets(" ".join(str(error).split()))[:400].rstrip(".")
    return f"{type(error).__name__}: {cause}. Set {DEBUG_VARIABLE}=1 for a traceback."
