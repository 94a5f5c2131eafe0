"""Errors on their way from Spark's workers, which pass on only a traceback's text."""

import contextlib
import re
from collections.abc import Iterator

from mlflow_conformal.errors import InputError, JobError
from mlflow_conformal.sources.secrecy import safe_cause

_SEALED = re.compile(r"InputError: <([0-9a-f]+)>")
_PYTHON_ERROR = re.compile(r"^\s*([\w.]+(?:Error|Exception): .*)$", re.MULTILINE)


@contextlib.contextmanager
def sealing_errors() -> Iterator[None]:
    """On a worker, spell an InputError so that the driver finds its message whatever that holds."""
    try:
        yield
    except InputError as error:
        raise InputError(f"<{str(error).encode(errors='replace').hex()}>") from error


@contextlib.contextmanager
def spark_errors(address: str = "") -> Iterator[None]:
    """On the driver, raise a worker's InputError as itself and any other failure as a one-line JobError."""
    try:
        yield
    except (InputError, JobError):
        raise
    except Exception as error:
        if sealed := _SEALED.search(str(error)):
            raise InputError(bytes.fromhex(sealed[1]).decode()) from None
        cause = first_cause(error, address)
        remedy = " Install this package and the model's requirements on every worker."
        raise JobError(f"Spark failed: {cause}.{remedy if 'No module named' in cause else ''}") from error


def first_cause(error: Exception, address: str) -> str:
    """Return the line that says what went wrong, without the stack of Python or of Java."""
    text = str(error)
    if "Traceback (most recent call last)" in text:
        text = next(iter(_PYTHON_ERROR.findall(text.partition("Traceback (most")[2])), text)
    text = re.sub(r"\AAn error occurred while calling .*\n: ", "", text)
    return safe_cause(Exception(text), address)
