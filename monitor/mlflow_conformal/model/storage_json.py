"""Reading the JSON documents that we store, which may be damaged or come from a newer release."""

import json
import math
from typing import Any

from mlflow_conformal import limits
from mlflow_conformal.errors import InputError

FORMAT_VERSION = 1


def read_document(data: bytes, what: str) -> dict[str, Any]:
    """Parse a stored JSON object, and check its ``format_version``. ``what`` names it in messages.

    >>> read_document(b'{"format_version": 1, "rows": 3}', "The record")["rows"]
    3
    """
    limits.enforce(len(data), limits.STORED_JSON_BYTES, "bytes in a stored file", f"{what} is not ours.")
    too_deep = InputError(f"{what} is damaged: its nesting is past the limit of {limits.NESTING} levels.")
    try:
        document = json.loads(data, parse_constant=_finite, parse_float=_finite)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise damaged(what, f"it is not valid JSON ({error})") from error
    if _nested_too_deep(document):
        raise too_deep
    version = document.get("format_version") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise damaged(what, "it has no format_version")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{what} has format_version {version}, newer than the {FORMAT_VERSION} that this release reads. "
            "Upgrade mlflow-conformal."
        )
    return dict(document)


def damaged(what: str, reason: str) -> InputError:
    return InputError(f"{what} is damaged: {reason}. Restore it from a backup, or write it again.")


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:20]} is not a finite number")
    return number


def _nested_too_deep(document: object) -> bool:
    layer = [document] if isinstance(document, dict | list) else []
    for _ in range(limits.NESTING):
        layer = [
            child
            for parent in layer
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
    return bool(layer)
