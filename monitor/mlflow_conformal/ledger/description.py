"""What a ledger remembers beside its rows: the columns of their key, and what is known of each version."""

from dataclasses import replace
from typing import Any

from mlflow_conformal.columns.categories import Vocabulary
from mlflow_conformal.columns.ids import Key
from mlflow_conformal.errors import InputError
from mlflow_conformal.ledger.folder import KEY_FILE, Ledger, Listing
from mlflow_conformal.model import model_schema
from mlflow_conformal.model.calibration import Calibration
from mlflow_conformal.model.predictions import PredictionSource
from mlflow_conformal.model.rows import FromRows
from mlflow_conformal.spellings import loose
from mlflow_conformal.stored import Document, Stored

_SOURCE_FILE = "source.json"


class _Description(Stored):
    reference: model_schema.Reference
    classes: tuple[Any, ...]


class _Key(Stored):
    columns: tuple[str, ...]


DESCRIPTION: Document[dict[str, Any]] = Document(_Description)
_KEY: Document[dict[str, Any]] = Document(_Key)


def describe(ledger: Ledger, source: PredictionSource) -> None:
    """Keep what a job that brings no rows needs to know of those in the ledger."""
    described = DESCRIPTION.write({"reference": source.reference, "classes": source.classes.values})
    ledger.put(f"{ledger.rows}/{_SOURCE_FILE}", described.encode())


def kept_source(ledger: Ledger, calibration: Calibration | None) -> FromRows:
    """Return the source of a job that brings no rows."""
    if stored := ledger.get(f"{ledger.rows}/{_SOURCE_FILE}"):
        found = DESCRIPTION.read(stored, f"The ledger's {_SOURCE_FILE} at {ledger.root.name}")
        return FromRows(found["reference"], calibration, Vocabulary(found["classes"]))
    if calibration is None:
        raise InputError(f"The ledger at {ledger.root.name} has no row of this version. Give its rows first.")
    return FromRows(calibration.reference, calibration, calibration.vocabulary)


def declared_key(ledger: Ledger, listing: Listing, key: Key) -> Key:
    """Return a job's key as the ledger spells it. Under other columns, its rows would count twice.

    The time may be added at any job, since a row is known by that too.
    """
    columns = tuple(map(loose, key.names or key.columns))
    if not listing.files:
        ledger.put(KEY_FILE, _KEY.write({"columns": columns}).encode())
        return key
    if stored := ledger.get(KEY_FILE):
        known = _KEY.read(stored, f"The ledger's {KEY_FILE} at {ledger.root.name}")["columns"]
    else:
        # Earlier releases took one column, and hashed its ids as they were written.
        known, key = ("one column",) if columns[1:] else columns, replace(key, as_written=True)
    if known != columns:
        raise InputError(
            f"The ledger at {ledger.root.name} knows its rows by {' and '.join(known)}, got {key}. Keep "
            "--id as it was, or give the rows again with another --ledger."
        )
    return key
