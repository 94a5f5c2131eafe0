"""A version's labelled ``Rows`` in a ledger as one table, on which ``calibrate`` and ``gate`` can work."""

from dataclasses import dataclass
from datetime import UTC

import pyarrow as pa

from mlflow_conformal.errors import InputError
from mlflow_conformal.ledger.folder import Ledger
from mlflow_conformal.ledger.kept_labels import read_labels
from mlflow_conformal.ledger.kept_rows import with_labels
from mlflow_conformal.model.calibration import Calibration
from mlflow_conformal.model.rows import KEPT, SEGMENT, TIME, WEIGHT
from mlflow_conformal.names import UNWEIGHTED
from mlflow_conformal.options.rows import RowOptions
from mlflow_conformal.store.registry import ModelRef


@dataclass(frozen=True)
class KeptLog:
    """A ``table`` of rows, and the names of its labels, times and weights."""

    table: pa.Table
    target: str
    time: str
    weight: str | None


def read_log(
    address: str | Ledger,
    ref: ModelRef,
    spec: Calibration,
    stream: str,
    period: RowOptions,
    *,
    target: str | None,
    time: str | None,
    weight: str | None,
) -> KeptLog:
    """Return the days of the ``period``, with the columns named as given, or else as the model has them."""
    if period.labels is not None:
        raise InputError(
            "A ledger holds its own labels, got labels too. Give them to monitor --ledger first."
        )
    ledger = address if isinstance(address, Ledger) else Ledger.of(address, ref, stream)
    listing, tables = ledger.listing(), []
    first, last = (each and str(each.astimezone(UTC).date()) for each in (period.since, period.until))
    for day in (each for each in sorted(listing.rows) if (first or each) <= each <= (last or each)):
        given = read_labels(ledger, listing.labels.get(day, ()), None)
        for table, labels in with_labels(ledger.read_all(listing.rows[day]), given, ledger.now):
            if (is_labelled := labels.notna().to_numpy()).any():
                tables.append(
                    table.filter(is_labelled).set_column(0, "label", [labels[is_labelled].to_numpy()])
                )
    if not tables:
        raise InputError(
            f"The ledger at {ledger.root.name} has no labelled row of {ref.title} in the stream {stream!r}"
            f"{' for that period' if first or last else ''}. Check the path, and run monitor --ledger first."
        )
    if len({frozenset(x for x in each.column_names if not x.startswith(SEGMENT)) for each in tables}) > 1:
        raise InputError(
            f"The ledger's rows of {ref.title} must all come from features or all from one kind of log, got "
            "both. Choose a period of one kind with --since and --until."
        )
    table = pa.concat_tables(tables, promote_options="permissive")
    target, time = target or spec.target or "label", time or spec.time_column or TIME
    names = {name: name.removeprefix(SEGMENT) for name in table.column_names if name.startswith(SEGMENT)}
    names |= {"label": target, TIME: time}
    if weight != UNWEIGHTED and WEIGHT in table.column_names:
        names[WEIGHT] = weight = weight or f"row {WEIGHT}"
    return KeptLog(
        table.rename_columns([names.get(x, KEPT + x) for x in table.column_names]), target, time, weight
    )
