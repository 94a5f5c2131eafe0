"""What a user can say about how to read a source."""

import zoneinfo
from dataclasses import dataclass

import pandas as pd

from mlflow_conformal.errors import InputError
from mlflow_conformal.spellings import suggestion

DATE_ORDERS = ("day-first", "month-first", "year-first")
EPOCH_TICKS_PER_SECOND = {"epoch-s": 1, "epoch-ms": 10**3, "epoch-us": 10**6, "epoch-ns": 10**9}
NUMERIC_TIME_FORMATS = (*EPOCH_TICKS_PER_SECOND, "excel")


@dataclass(frozen=True)
class ReadOptions:
    """Settings for what a source leaves open. With None, the source itself decides."""

    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    time_format: str | None = None
    timezone: str | None = None
    table: str | None = None
    query: str | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and not (isinstance(value, str) and value):
                raise InputError(f"{name} must be text that is not empty, got {value!r}.")
        if self.delimiter in ("tab", "\\t"):
            object.__setattr__(self, "delimiter", "\t")
        if self.delimiter and not _is_delimiter(self.delimiter):
            raise InputError(
                f"delimiter must be one ASCII sign such as ';', or 'tab', got {self.delimiter!r}."
            )
        if self.decimal not in (None, ".", ","):
            raise InputError(f"decimal must be '.' or ',', got {self.decimal!r}.")
        if self.table and self.query:
            raise InputError("Both table and query were given. Give one of them.")
        if self.encoding:
            _check_encoding(self.encoding)
        if self.time_format:
            _check_time_format(self.time_format)
        if self.timezone:
            _check_timezone(self.timezone)


def _is_delimiter(text: str) -> bool:
    return len(text) == 1 and text.isascii() and not text.isalnum() and text not in '"\r\n\0'


def _check_encoding(name: str) -> None:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise InputError(f"encoding must be a name such as 'utf-8' or 'cp1250', got {name!r}.") from None


def _check_time_format(pattern: str) -> None:
    words = (*DATE_ORDERS, *NUMERIC_TIME_FORMATS)
    if pattern in words:
        return
    rule = f"time_format must be a pattern with a year, such as '%d/%m/%Y %H:%M', or {', '.join(words)}"
    if not any(year in pattern for year in ("%Y", "%y", "%G")):
        raise InputError(f"{rule}; got {pattern!r}.")
    try:
        pd.to_datetime(["x"], format=pattern, errors="coerce")
    # A repeated directive surfaces as re.error, which is no ValueError.
    except Exception as error:
        raise InputError(f"{rule}; got {pattern!r} ({error}).") from None


def _check_timezone(name: str) -> None:
    try:
        zoneinfo.ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        hint = suggestion(name, sorted(zoneinfo.available_timezones()))
        raise InputError(f"timezone must be a name such as 'Europe/Paris', got {name!r}. {hint}") from None
