"""Any column of times, as instants in UTC."""

from collections.abc import Callable
from datetime import UTC, date, datetime
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from mlflow_conformal.errors import InputError
from mlflow_conformal.sources.cells import NO_TEXT, is_numeric, is_text, is_time, mask, refuse, tidy
from mlflow_conformal.sources.dates import NO_TIME, Times, date_readings, read_spelled
from mlflow_conformal.sources.options import (
    DATE_ORDERS,
    EPOCH_TICKS_PER_SECOND,
    NUMERIC_TIME_FORMATS,
    ReadOptions,
)
from mlflow_conformal.sources.parts import BadValueError

INSTANT = pa.timestamp("us", "UTC")

# From 1973 to 2200. Within that span, an epoch's size tells its unit.
_EPOCH_SECONDS = (10**8, 7_258_118_400)
_YEARS = (np.datetime64("0001-01-01", "us"), np.datetime64("9999-12-31T23:59:59.999999", "us"))
_MARGIN = np.timedelta64(2, "D")
_EXCEL_DAYS_TO_1970 = 25_569
_ISO_DAY = r"^\d{4}-\d\d-\d\d"
_DIGITS_OF_A_DATE = r"^(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d(\d{4}|\d{6})?$"

DateOrder = Callable[[pa.Array], str]


def to_times(values: pa.Array, options: ReadOptions, date_order: DateOrder) -> pa.Array:
    """Return instants. `date_order` is asked only about text whose meaning depends on it."""
    if is_time(values):
        times, zoned = _stored(values)
    elif is_text(values) or is_numeric(values):
        times, zoned = _written(values, options.time_format, date_order)
    else:
        refuse(mask(values.is_valid()), f"is not a date: the column holds {values.type}.")
        return pa.nulls(len(values), INSTANT)
    refuse((times < _YEARS[0]) | (times > _YEARS[1]), "lies outside the years 1 to 9999.")
    if options.timezone not in (None, "UTC") and not zoned.all():
        times = np.where(zoned, times, _from_wall_clock(np.where(zoned, NO_TIME, times), options))
        # Placeholders such as 9999-12-31 would otherwise leave the calendar.
        times = np.clip(times, *_YEARS)
    return pa.array(times, from_pandas=True).cast(INSTANT)


def _stored(values: pa.Array) -> tuple[Times, NDArray[np.bool_]]:
    zoned = getattr(values.type, "tz", None) is not None
    times = values.to_numpy(zero_copy_only=False).astype("datetime64[us]", copy=False)
    return times, np.full(len(values), zoned)


def _written(values: pa.Array, form: str | None, date_order: DateOrder) -> tuple[Times, NDArray[np.bool_]]:
    if form is None and (quick := cast_times(values) if is_text(values) else _all_epochs(values)):
        return quick
    text = _as_text(values)
    if form and "%" in form:
        times, zoned = _by_pattern(text, form)
        problem = f"does not fit --time-format {form!r}. Correct the value or the format."
    else:
        times, zoned = _by_form(tidy(text), form, date_order)
        problem = (
            "is not a time in a known form, or its day and month are in another order than this column's. "
            "Correct it, or give --time-format (such as '%d/%m/%Y %H:%M', epoch-s or excel)."
        )
    refuse(np.isnat(times) & mask(tidy(text).is_valid()), problem)
    return times, zoned


def _as_text(values: pa.Array) -> pa.Array:
    if not pa.types.is_floating(values.type):
        return pc.utf8_trim_whitespace(values.cast(pa.string()))
    # Arrow would spell a large whole number with an exponent.
    whole = pc.and_(pc.equal(pc.floor(values), values), pc.less(pc.abs(values), 2.0**63))
    digits = values.cast(pa.int64(), safe=False).cast(pa.string())
    return pc.if_else(whole, digits, values.cast(pa.string()))


def cast_times(text: pa.Array) -> tuple[Times, NDArray[np.bool_]] | None:
    """Return the times, and which have a zone, if all are in one ISO form that Arrow's cast reads."""
    for target in (pa.timestamp("us"), INSTANT):
        try:
            # Arrow is slow to fail on many cells, so a few go first.
            text[:200].cast(target)
            return _stored(text.cast(target))
        except pa.ArrowInvalid:
            continue
    return None


def _all_epochs(numbers: pa.Array) -> tuple[Times, NDArray[np.bool_]] | None:
    """Read integers without going through text, if none is small enough to be the digits of a date."""
    if numbers.type != pa.int64() or numbers.null_count:
        return None
    ticks = numbers.to_numpy()
    times = _epochs(ticks, np.zeros(len(ticks)), None)
    if np.isnat(times).any() or ((ticks >= 10**11) & (ticks < 10**12)).any():
        return None
    return times, np.ones(len(times), bool)


def _by_pattern(text: pa.Array, pattern: str) -> tuple[Times, NDArray[np.bool_]]:
    encoded = text.dictionary_encode(null_encoding="encode")
    # pandas reads the words "now" and "today" under any format.
    distinct = pc.if_else(pc.match_substring_regex(encoded.dictionary, r"\d"), encoded.dictionary, NO_TEXT)
    parsed = pd.to_datetime(distinct.to_pandas(), format=pattern, errors="coerce", utc=True)
    times = parsed.dt.tz_localize(None).to_numpy("datetime64[us]")[encoded.indices.to_numpy()]
    zoned = np.full(len(text), "%z" in pattern.lower() or pattern.endswith(("Z", "UTC", "GMT")))
    if pattern.startswith("%Y-%d") or not np.isnat(times).any():
        return times, zoned
    # One format serves a whole job, whose other columns and files may well be in ISO form.
    iso = read_spelled(pc.if_else(pc.match_substring_regex(text, _ISO_DAY), text, NO_TEXT))
    unread = np.isnat(times)
    return np.where(unread, iso.readings["year-first"], times), np.where(unread, iso.zoned, zoned)


def _by_form(text: pa.Array, form: str | None, date_order: DateOrder) -> tuple[Times, NDArray[np.bool_]]:
    unit = form if form in NUMERIC_TIME_FORMATS else None
    counted = pc.match_substring_regex(text, r"^-?\d{1,19}([.,]\d*)?(e\+?\d\d?)?$")
    if unit is None:
        counted = pc.and_not(counted, pc.match_substring_regex(text, _DIGITS_OF_A_DATE))
    words = pc.if_else(counted, NO_TEXT, text)
    spelled = read_spelled(words)
    if form not in DATE_ORDERS:
        first, *others = spelled.readings.values()
        agreed = all(np.array_equal(first, other, equal_nan=True) for other in others)
        form = DATE_ORDERS[0] if agreed else date_order(words)
    times, zoned, is_count = spelled.readings[form], spelled.zoned, mask(counted)
    if is_count.any():
        times[is_count] = _counts(text.filter(is_count), unit)
        zoned[is_count] = unit != "excel"
    return times, zoned


def _counts(text: pa.Array, unit: str | None) -> Times:
    numbers = pc.replace_substring(text, ",", ".").cast(pa.float64()).to_numpy()
    fits = np.abs(numbers) < 9e18
    numbers = np.where(fits, numbers, 0)
    if unit == "excel":
        # A serial day holds its time to about a microsecond, so 10:00 may read as 09:59:59.999999.
        millis = np.round((np.clip(numbers, -1e7, 1e7) - _EXCEL_DAYS_TO_1970) * 86_400_000)
        return np.where(fits, (millis.astype(np.int64) * 1000).astype("datetime64[us]"), NO_TIME)
    whole = pc.and_(pc.ascii_is_decimal(text), pa.array(fits))
    exact = pc.if_else(whole, text, "0").cast(pa.int64()).to_numpy()
    ticks = np.where(mask(whole), exact, np.floor(numbers).astype(np.int64))
    return np.where(fits, _epochs(ticks, numbers % 1, unit), NO_TIME)


def _epochs(ticks: NDArray[np.int64], fraction: NDArray[np.float64], unit: str | None) -> Times:
    times = np.where((ticks == 0) & (fraction == 0), np.datetime64(0, "us"), NO_TIME)
    for name, rate in EPOCH_TICKS_PER_SECOND.items():
        seconds = ticks // rate
        if unit is None:
            rows = (seconds >= _EPOCH_SECONDS[0]) & (seconds < _EPOCH_SECONDS[1])
        else:
            rows = (np.abs(seconds) < 10**12) & (name == unit)
        rest = ticks[rows] % rate * 10**6 // rate + np.round(fraction[rows] * 10**6 / rate).astype(np.int64)
        times[rows] = (seconds[rows] * 10**6 + rest).astype("datetime64[us]")
    return times


def _from_wall_clock(times: Times, options: ReadOptions) -> Times:
    zone = ZoneInfo(options.timezone or "UTC")
    # pandas 2 overflows at the calendar's ends, so placeholders there go through the loop below.
    inner = (times > _YEARS[0] + _MARGIN) & (times < _YEARS[1] - _MARGIN)
    clock = pd.DatetimeIndex(np.where(inner, times, NO_TIME))
    instants = _in_utc(clock.tz_localize(zone, ambiguous="NaT", nonexistent="NaT"))
    for position in np.flatnonzero(np.isnat(instants) & ~np.isnat(times)):
        wall = times[position].item()
        early, late = (wall.replace(tzinfo=zone, fold=fold).utcoffset() for fold in (0, 1))
        # A bare date means the start of its day, also where the clocks change at midnight.
        if early != late and wall.time() != datetime.min.time():
            fault = "occurs twice" if early > late else "does not exist"
            raise BadValueError(
                int(position),
                f"{fault} in {zone.key}, where the clocks change for daylight saving. "
                "Write the times with their UTC offset, or give --timezone UTC if they are in UTC.",
            )
        instants[position] = times[position] - np.timedelta64(early)
    return instants


def _in_utc(index: pd.DatetimeIndex) -> Times:
    return np.array(index.tz_convert(None), dtype="datetime64[us]")


def parse_time(value: str | datetime, *, timezone: str | None, setting: str) -> datetime:
    """Return the instant that a setting names. A time without an offset is in `timezone`, or else UTC.

    >>> parse_time("3 June 2025 14:00", timezone="Europe/Paris", setting="as_of").isoformat()
    '2025-06-03T12:00:00+00:00'
    """
    options = ReadOptions(timezone=timezone)
    remedy = "Write it like 2025-06-03 or 2025-06-03T14:00:00Z."
    if not isinstance(value, str | date | np.datetime64):
        raise InputError(f"{setting} must be a time, got {value!r}. {remedy}")

    def date_order(text: pa.Array) -> str:
        found = {order: times[0] for order, times in date_readings(text).items() if not np.isnat(times[0])}
        if len(set(found.values())) > 1:
            raise InputError(f"{setting} {value!r} does not show which is the day and the month. {remedy}")
        return next(iter(found))

    try:
        instant: datetime | None = to_times(pa.array([str(value)]), options, date_order)[0].as_py()
    except BadValueError as error:
        if "daylight" in str(error):
            raise InputError(f"{setting} {str(value)!r} {error}") from None
        instant = None
    if instant is None:
        raise InputError(f"{setting} must be a time, got {value!r}. {remedy}")
    return instant.astimezone(UTC)
