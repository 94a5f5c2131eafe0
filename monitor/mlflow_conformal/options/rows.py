"""How an option is declared, and the options that say where rows and labels are and how to read them."""

from collections.abc import Iterator, Mapping
from dataclasses import MISSING, Field, dataclass, field, fields, is_dataclass
from datetime import datetime, timedelta
from typing import Any, Literal

from mlflow_conformal.errors import InputError


def option(
    default: Any, metavar: str | None, help: str, *, remedy: str = "", secret: bool = False, **bounds: float
) -> Any:
    """Declare an option. ``bounds`` are pydantic's, and ``remedy`` ends the message about a bad value."""
    about = {"metavar": metavar, "help": help, "remedy": remedy, "secret": secret, "bounds": bounds}
    if default is dict:
        return field(default_factory=dict, metadata=about)
    return field(default=default, metadata=about, repr=not secret)


def declared(group: Any) -> Iterator[Field[Any]]:
    """Yield each option of a group, and of the groups in it."""
    for each in fields(group):
        yield from declared(each.type) if is_dataclass(each.type) else [each]


def by_name(group: Any) -> dict[str, Any]:
    """Return the value of each option of a group, and of the groups in it."""
    values: dict[str, Any] = {}
    for each in fields(group):
        value = getattr(group, each.name)
        values |= by_name(value) if is_dataclass(each.type) else {each.name: value}
    return values


def is_required(each: Field[Any]) -> bool:
    return each.default is MISSING and each.default_factory is MISSING


def weight_option() -> Any:
    return option(
        None, "COL", "How many rows each row stands for, if they are sampled; or none.", min_length=1
    )


@dataclass(frozen=True)
class ReadOptions:
    """What a source leaves open. With None, the source itself decides."""

    encoding: str | None = option(None, "NAME", "Text encoding, such as cp1252. Default: detected.")
    delimiter: str | None = option(None, "CHAR", "Column separator, or tab. Default: detected.")
    decimal: Literal[".", ","] | None = option(None, "CHAR", "Decimal mark, '.' or ','. Default: detected.")
    time_format: str | None = option(
        None, "FORMAT", "As in %d/%m/%Y; or day-first, month-first, epoch-s, epoch-ms, excel."
    )
    timezone: str | None = option(
        None, "ZONE", "Zone of times that name none, and of window edges. Default: UTC."
    )
    table: str | None = option(None, "NAME", "The table to read, when DATA is a database URL.", min_length=1)
    query: str | None = option(None, "SQL", "The SELECT to run, when DATA is a database URL.", min_length=1)

    def __post_init__(self) -> None:
        if self.table and self.query:
            raise InputError("Both table and query were given. Give one of them.")

    @property
    def zone(self) -> str:
        return self.timezone or "UTC"


@dataclass(frozen=True)
class JoinOptions:
    """Labels that are kept apart from their rows."""

    labels: Any = option(None, "DATA", "Where the labels are, if not in DATA.", secret=True)
    labels_table: str | None = option(
        None, "NAME", "The table of labels, when --labels is a database.", min_length=1
    )
    labels_query: str | None = option(
        None, "SQL", "The SELECT for labels, when --labels is a database.", min_length=1
    )
    id: tuple[str, ...] = option((), "COL", "The column that tells rows apart, and joins labels. Repeatable.")
    label_time: str | None = option(None, "COL", "When each label was given; an id's latest counts.")

    def __post_init__(self) -> None:
        if self.labels is not None and not self.id:
            raise InputError("labels needs the column that joins them to the rows. Name it with --id.")
        for name in ("label_time", "labels_table", "labels_query"):
            if self.labels is None and getattr(self, name) is not None:
                raise InputError(f"{name} is about a source of labels, but none is given. Add --labels.")


@dataclass(frozen=True)
class LabelOptions(JoinOptions):
    """Where the labels are, and how long a window waits for them."""

    target: str | None = option(None, "COL", "The column of labels. Default: the model's target.")
    label_delay: timedelta | None = option(
        None, "SPAN", "Settle a window this long after its end. Default: at 90% labelled."
    )
    min_labels: int = option(20, "N", "A window with fewer labels is insufficient.", ge=1)
    min_label_share: float = option(
        0.5, "SHARE", "Labels are overdue below this share, after the delay.", ge=0, le=1
    )


@dataclass(frozen=True)
class LedgerOptions:
    """Where predictions and labels are kept, so that each need be given only once."""

    ledger: str | None = option(
        None, "PATH", "Keep predictions and labels in this folder or object store.", secret=True, min_length=1
    )
    ledger_retention: timedelta = option(
        timedelta(days=180), "SPAN", "How long the ledger keeps a row. Default: 180d."
    )


@dataclass(frozen=True)
class RowOptions(JoinOptions):
    """Which rows a job learns from or is judged on, and where their labels are."""

    since: datetime | None = option(None, "TIME", "Use only rows from this time on.")
    until: datetime | None = option(None, "TIME", "Use only rows before this time.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.since and self.until and self.since >= self.until:
            raise InputError(f"since must be before until, got {self.since} and {self.until}. Swap them.")


@dataclass(frozen=True)
class ServedOptions:
    """How to read data that holds what a model served, and not its features."""

    predictions: bool = option(False, None, "Use DATA's served predictions, not its features.")
    column: Mapping[str, Any] = option(
        dict,
        "OUTPUT=COL",
        "A log's own name for an output, as in lower=y_lo. Repeatable.",
        remedy="Write it as in lower=y_lo.",
    )


@dataclass(frozen=True)
class LogOptions(ServedOptions):
    """The same, for a log that may be another library's."""

    alpha: float | None = option(
        None, "A", "Another level to watch, on its own --stream; or another library's alpha.", gt=0, lt=1
    )
    n_calibration: int | None = option(
        None, "N", "The calibration size of another library's intervals.", ge=1
    )
    classes: tuple[Any, ...] | None = option(
        None, "CLASS", "A class of another library's sets, the positive last. Repeatable."
    )
