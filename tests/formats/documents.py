"""Documents in which every key of the schema holds a value of its own, as samples for a new format."""

import json
from datetime import date, datetime
from itertools import count
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from mlflow_conformal.ledger.kept_rows import DESCRIPTION
from mlflow_conformal.model import model_schema
from mlflow_conformal.model.raw_outputs import FOREIGN_SETS
from mlflow_conformal.store import schema
from mlflow_conformal.stored import Stored

KINDS = {
    "batches": schema.SUMMARIES,
    "calibration": model_schema.CALIBRATION,
    "commit": schema.COMMIT,
    "control": schema.CONTROL,
    "decision": schema.DECISION,
    "hand_move": schema.HAND_MOVE,
    "heartbeat": schema.HEARTBEAT,
    "ledger_source": DESCRIPTION,
    "move": schema.MOVE,
    "news": schema.METRICS,
    "page": schema.PAGE,
    "rollback": schema.ROLLBACK,
    "series": schema.SERIES,
    "sets": FOREIGN_SETS,
}


def write_documents(folder, earlier):
    """Write each kind that has keys which its sample in the folder ``earlier`` lacks."""
    folder.mkdir()
    for name, kind in KINDS.items():
        path = earlier / f"{name}.json"
        before = json.loads(path.read_text()) if path.exists() else {}
        whole = kind.dump(kind.read(json.dumps(_completed(kind.schema, before, count(2))), name))
        if whole != before:
            (folder / path.name).write_text(json.dumps(whole, indent=1) + "\n")


def _completed(kind, value, numbers):
    """Return ``value`` with all the keys that it lacks at any depth. None stands for no value so far."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        options = [each for each in arguments if each is not NoneType]
        return value if len(options) > 1 else _completed(options[0], value, numbers)
    if isinstance(kind, type) and issubclass(kind, Stored):
        held = value or {}
        if kind is model_schema.Histogram and not held:
            held = {"keys": [3, 5], "columns": [[2.0, 7.0]]}
        # A key that holds null in the earlier sample keeps it, since some may hold nothing else.
        kept = {name for name in held if held[name] is None}
        return {
            name: None if name in kept else _completed(each.kind, held.get(name), numbers)
            for name, each in kind.stored_keys().items()
        }
    if origin is dict:
        items = value if value is not None else {str(next(numbers)): None}
        return {key: _completed(arguments[1], each, numbers) for key, each in items.items()}
    if origin in (list, tuple):
        is_fixed = origin is tuple and arguments[-1] is not ...
        items = value if value is not None else [None] * (len(arguments) if is_fixed else 2)
        kinds = arguments if is_fixed else [arguments[0]] * len(items)
        return [_completed(*pair, numbers) for pair in zip(kinds, items, strict=True)]
    if value is not None:
        return value
    if origin is Literal:
        return arguments[0]
    number = next(numbers)
    day = date.fromordinal(date(2025, 1, 1).toordinal() + number)
    made = {bool: True, int: number, float: number + 0.5, date: str(day), datetime: f"{day}T06:30:00Z"}
    return f"text {number}" if kind in (str, Any) else made[kind]
