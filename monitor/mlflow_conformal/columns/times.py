"""Any column of times, however they are stored or spelled, as instants in UTC or as on the wall clock."""

from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from mlflow_conformal.columns import cells
from mlflow_conformal.spellings import DATE_ORDERS, EPOCH_TICKS_PER_SECOND, NUMERIC_TIME_FORMATS
from mlflow_conformal.stats.outcomes import Bools, Floats, Ints

Times = NDArray[np.datetime64]

NO_TIME = np.datetime64("NaT", "us")

_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_MONTH_NUMBERS = {name[:size]: n for n, name in enumerate(_MONTHS, 1) for size in (3, 4, 9)}
_CLOCK = (
    r"(?:(?:t|,? +(?:at )?|_)(?P<hour>\d\d?)(?::(?P<minute>\d\d)(?::(?P<second>\d\d)"
    r"(?:[.,](?P<fraction>\d+))?)?)?[ \x{a0}\x{202f}]?(?:(?P<half>[ap])\.?m\.?)?)?"
)
_ZONE = (
    r" ?(?P<zone>z|utc|gmt|(?:utc|gmt)?(?P<sign>[+-])(?P<zone_hour>\d\d?)(?::?(?P<zone_minute>\d\d))?"
    r"(?: utc|\[[a-z_/]+\])?)?"
)
_PART = r"\d{1,4}|[a-z]{3,9}"
_GAP = r"(?:st|nd|rd|th)?(?:[-/.]|[.,]? +)"
_SPELLED = (
    r"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? +)?"
    rf"(?P<a>{_PART}){_GAP}(?P<b>{_PART}){_GAP}(?P<c>\d{{1,4}}){_CLOCK}{_ZONE}$"
)
# Other forms, rewritten as the one above: 20250304T101500Z, 20250304, 2025-03, March 2025, 04MAR2025.
_REWRITES = (
    (r"^(\d{4})(\d\d)(\d\d)[t ]?(\d\d)(\d\d)(\d\d)", r"\1-\2-\3 \4:\5:\6"),
    (r"^(\d{4})(\d\d)(\d\d)t?(\d\d)(\d\d)(z?)$", r"\1-\2-\3 \4:\5\6"),
    (r"^(\d{4})(\d\d)(\d\d)($|[t ])", r"\1-\2-\3\4"),
    (r"^(\d{4}-\d\d)$", r"\1-01"),
    (r"^([a-z]{3,9})[ -](\d{4})$", r"1 \1 \2"),
    (r"^(\d\d?)([a-z]{3})(\d{4})", r"\1 \2 \3"),
)
INSTANT = pa.timestamp("us", "UTC")

# From 1973 to 2200. Within that span, an epoch's size tells its unit.
_EPOCH_SECONDS = (10**8, 7_258_118_400)
_YEARS = (np.datetime64("0001-01-01", "us"), np.datetime64("9999-12-31T23:59:59.999999", "us"))
_MARGIN = np.timedelta64(2, "D")
_EXCEL_DAYS_TO_1970 = 25_569
_ISO_DAY = r"^\d{4}-\d\d-\d\d"
_DIGITS_OF_A_DATE = r"^(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d(\d{4}|\d{6})?$"
_DIGITS_OF_AN_HOUR = r"^(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])([01]\d|2[0-4])$"

DateOrder = Callable[[pa.Array], str]


def _read_spelled(text: pa.Array) -> tuple[dict[str, Times], Bools]:
    """Return the times that text may mean, by date order, and which have a zone and so are in UTC."""
    encoded = text.dictionary_encode(null_encoding="encode")
    fields = _fields(cells.tidy(encoded.dictionary))
    clock, rows = _clock(fields), encoded.indices.to_numpy()
    readings = {order: (days + clock)[rows] for order, days in _days(fields).items()}
    return readings, cells.mask(pc.not_equal(fields["zone"], ""))[rows]


def date_readings(text: pa.Array) -> dict[str, Times]:
    return _read_spelled(text)[0]


def _fields(text: pa.Array) -> dict[str, pa.Array]:
    if pc.any(pc.invert(pc.match_substring_regex(text, _SPELLED))).as_py():
        for pattern, replacement in _REWRITES:
            text = pc.replace_substring_regex(text, pattern, replacement)
    found = pc.extract_regex(text, _SPELLED)
    return {field.name: values for field, values in zip(found.type, found.flatten(), strict=True)}


def _integers(text: pa.Array) -> Ints:
    digits = pc.if_else(pc.ascii_is_decimal(text), text, cells.NO_TEXT)
    return np.asarray(digits.cast(pa.int64()).fill_null(0))


def _month_names(text: pa.Array) -> Ints:
    places = pc.index_in(text, pa.array(list(_MONTH_NUMBERS)))
    return np.asarray(pa.array(list(_MONTH_NUMBERS.values())).take(places).fill_null(0))


def _days(fields: dict[str, pa.Array]) -> dict[str, Times]:
    a, b, c = (_integers(fields[name]) for name in "abc")
    a_size, c_size = (np.asarray(pc.binary_length(fields[name]).fill_null(0)) for name in "ac")
    a_month, b_month = _month_names(fields["a"]), _month_names(fields["b"])
    year = np.select([c_size == 4, c_size == 2], [c, _century(c)], 0)
    certain = np.select(
        [a_month > 0, a_size == 4, b_month > 0],
        [_date(year, a_month, b), _date(a, b + b_month, c), _date(year, b_month, a)],
        NO_TIME,
    )
    is_open = (a_month == 0) & (b_month == 0) & (a_size <= 2)
    short_year = np.where((a_size == 2) & (c_size == 2), _century(a), 0)
    orders = (_date(year, b, a), _date(year, a, b), _date(short_year, b, c))
    return {name: np.where(is_open, days, certain) for name, days in zip(DATE_ORDERS, orders, strict=True)}


def _century(year: Ints) -> Ints:
    return year + np.where(year < 69, 2000, 1900)


def _date(year: Ints, month: Ints, day: Ints) -> Times:
    months = ((year - 1970) * 12 + month - 1).astype("datetime64[M]")
    days = months.astype("datetime64[D]") + (day - 1).astype("timedelta64[D]")
    real = (year > 0) & (month >= 1) & (month <= 12) & (days.astype("datetime64[M]") == months)
    return np.where(real, days.astype("datetime64[us]"), NO_TIME)


def _clock(fields: dict[str, pa.Array]) -> NDArray[np.timedelta64]:
    """Return the time since midnight, less the zone's offset."""
    hour, minute, second, zone_hour, zone_minute = (
        _integers(fields[name]) for name in ("hour", "minute", "second", "zone_hour", "zone_minute")
    )
    micros = _integers(pc.utf8_rpad(pc.utf8_slice_codeunits(fields["fraction"], 0, 6), 6, "0"))
    has_half, has_hour = (cells.mask(pc.not_equal(fields[name], "")) for name in ("half", "hour"))
    real = (hour <= np.where(has_half, 12, 23)) | ((hour == 24) & (minute + second == 0) & ~has_half)
    real &= (minute < 60) & (second <= 60) & (zone_hour < 24) & (zone_minute < 60)
    real &= has_hour | cells.mask(pc.equal(fields["sign"], ""))
    hour = np.where(has_half, hour % 12 + 12 * cells.mask(pc.equal(fields["half"], "p")), hour)
    offset = (zone_hour * 60 + zone_minute) * np.where(cells.mask(pc.equal(fields["sign"], "-")), -1, 1)
    since_midnight = ((hour * 60 + minute - offset) * 60 + second) * 10**6 + micros
    return np.where(real, since_midnight.astype("timedelta64[us]"), np.timedelta64("NaT", "us"))


def read_times(values: pa.Array, form: str | None, date_order: DateOrder | None) -> tuple[Times, Bools]:
    """Return the times, and which have a zone: those are in UTC, and the others as on the wall clock.

    `date_order` is asked only about text whose meaning depends on it.
    """
    if cells.is_time(values):
        times, zoned = _stored(values)
    elif cells.is_text(values) or cells.is_numeric(values):
        times, zoned = _written(values, form, date_order)
    else:
        cells.refuse(cells.mask(values.is_valid()), f"is not a date: the column holds {values.type}.")
        return np.full(len(values), NO_TIME), np.zeros(len(values), bool)
    cells.refuse((times < _YEARS[0]) | (times > _YEARS[1]), "lies outside the years 1 to 9999.")
    return times, zoned


def as_instants(times: Times, zoned: Bools, zone: str | None) -> pa.Array:
    """Put the times without a zone in `zone`, or else in UTC."""
    if zone and zone != "UTC" and not zoned.all():
        times = np.where(zoned, times, _from_wall_clock(np.where(zoned, NO_TIME, times), ZoneInfo(zone)))
        # Placeholders such as 9999-12-31 would otherwise leave the calendar.
        times = np.clip(times, *_YEARS)
    return pa.array(times, from_pandas=True).cast(INSTANT)


def as_written(times: Times, zoned: Bools) -> pa.Array:
    """Leave the times without a zone so, for a model to put in its own. Only text holds both sorts."""
    bare = pa.array(times, from_pandas=True)
    if (zoned | np.isnat(times)).all():
        return bare.cast(INSTANT)
    if not zoned.any():
        return bare
    return pc.binary_join_element_wise(bare.cast(pa.string()), pa.array(np.where(zoned, "Z", "")), "")


def _stored(values: pa.Array) -> tuple[Times, Bools]:
    zoned = getattr(values.type, "tz", None) is not None
    times = values.to_numpy(zero_copy_only=False).astype("datetime64[us]", copy=False)
    return times, np.full(len(values), zoned)


def _written(values: pa.Array, form: str | None, date_order: DateOrder | None) -> tuple[Times, Bools]:
    if form is None and date_order:
        _refuse_hours(values)
    if form is None and (quick := _cast_times(values) if cells.is_text(values) else _all_epochs(values)):
        return quick
    text = _as_text(values)
    if form is None and cells.is_text(values):
        # Only text can be a year: so small a number is more likely a count of days.
        text = pc.replace_substring_regex(text, r"^((?:19|20)\d\d)$", r"\1-01")
    if form and "%" in form:
        times, zoned = _by_pattern(text, form)
        problem, flag = f"does not fit --time-format {form!r}.", "Correct the value or the format."
    else:
        times, zoned = _by_form(cells.tidy(text), form, date_order)
        problem = "is not a time in a known form, such as 2025-06-03T14:00:00Z."
        flag = (
            "Correct it, or give --time-format (such as '%d/%m/%Y %H:%M', epoch-s or excel). "
            "A date is also refused if its day and month are in another order than this column's."
        )
    cells.refuse(np.isnat(times) & cells.mask(cells.tidy(text).is_valid()), problem, flag)
    return times, zoned


def _refuse_hours(values: pa.Array) -> None:
    """Ten digits such as 2025041310 are an hour, and also a count of seconds that ends in the 2030s."""
    for rows in (values[:20], values):
        if not pc.all(pc.match_substring_regex(_as_text(rows), _DIGITS_OF_AN_HOUR)).as_py():
            return
    problem = "may be a date and an hour, or seconds since 1970."
    cells.refuse(
        cells.mask(values.is_valid()), problem, "Give --time-format '%Y%m%d%H' or --time-format epoch-s."
    )


def _as_text(values: pa.Array) -> pa.Array:
    if not pa.types.is_floating(values.type):
        return pc.utf8_trim_whitespace(values.cast(pa.string()))
    # Arrow would spell a large whole number with an exponent.
    whole = pc.and_(pc.equal(pc.floor(values), values), pc.less(pc.abs(values), 2.0**63))
    digits = values.cast(pa.int64(), safe=False).cast(pa.string())
    return pc.if_else(whole, digits, values.cast(pa.string()))


def _cast_times(text: pa.Array) -> tuple[Times, Bools] | None:
    """Return the times, and which have a zone, if all are in one ISO form that Arrow's cast reads."""
    for target in (pa.timestamp("us"), INSTANT):
        with suppress(pa.ArrowInvalid):
            # Arrow is slow to fail on many cells, so a few go first.
            text[:200].cast(target)
            return _stored(text.cast(target))
    return None


def _all_epochs(numbers: pa.Array) -> tuple[Times, Bools] | None:
    """Read integers without going through text, if none is small enough to be the digits of a date."""
    if numbers.type != pa.int64() or numbers.null_count:
        return None
    ticks = numbers.to_numpy()
    times = _epochs(ticks, np.zeros(len(ticks)), None)
    if np.isnat(times).any() or ((ticks >= 10**11) & (ticks < 10**12)).any():
        return None
    return times, np.ones(len(times), bool)


def _parsed(text: pa.Array, pattern: str) -> Times:
    encoded = text.dictionary_encode(null_encoding="encode")
    # pandas reads the words "now" and "today" under any format.
    distinct = pc.if_else(
        pc.match_substring_regex(encoded.dictionary, r"\d"), encoded.dictionary, cells.NO_TEXT
    )
    parsed = pd.to_datetime(distinct.to_pandas(), format=pattern, errors="coerce", utc=True)
    times: Times = parsed.dt.tz_localize(None).to_numpy("datetime64[us]")[encoded.indices.to_numpy()]
    return times


def _by_pattern(text: pa.Array, pattern: str) -> tuple[Times, Bools]:
    times = _parsed(text, pattern)
    zoned = np.full(len(text), "%z" in pattern.lower() or pattern.endswith(("Z", "UTC", "GMT")))
    if pattern.startswith("%Y-%d") or not np.isnat(times).any():
        return times, zoned
    # One format serves a whole job, whose other columns and files may well be in ISO form.
    iso, has_zone = _read_spelled(pc.if_else(pc.match_substring_regex(text, _ISO_DAY), text, cells.NO_TEXT))
    unread = np.isnat(times)
    return np.where(unread, iso["year-first"], times), np.where(unread, has_zone, zoned)


def _by_form(text: pa.Array, form: str | None, date_order: DateOrder | None) -> tuple[Times, Bools]:
    unit = form if form in NUMERIC_TIME_FORMATS else None
    counted = pc.match_substring_regex(text, r"^-?\d{1,19}([.,]\d*)?(e\+?\d\d?)?$")
    if unit is None:
        counted = pc.and_not(counted, pc.match_substring_regex(text, _DIGITS_OF_A_DATE))
    words = pc.if_else(counted, cells.NO_TEXT, text)
    readings, zoned = _read_spelled(words)
    if form in DATE_ORDERS:
        times = readings[form]
    else:
        times, *others = readings.values()
        if not all(np.array_equal(times, other, equal_nan=True) for other in others):
            times = readings[date_order(words)] if date_order else _each_alone([times, *others])
    if (rare := np.isnat(times) & cells.mask(pc.match_substring_regex(words, r"^\d{4}"))).any():
        # pandas knows more of ISO 8601, such as 2025/06 and 2025-06-03T1400.
        iso = pc.utf8_upper(words.filter(rare))
        times[rare] = _parsed(iso, "ISO8601")
        zoned[rare] = cells.mask(pc.match_substring_regex(iso, r"[T ].*[Z+-]"))
    if (is_count := cells.mask(counted)).any():
        times[is_count] = _counts(text.filter(is_count), unit)
        zoned[is_count] = unit != "excel"
    return times, zoned


def _each_alone(readings: list[Times]) -> Times:
    """Read each date in the one order that fits it."""
    earliest: Times = np.fmin.reduce(readings)
    doubtful = earliest < np.fmax.reduce(readings)
    cells.refuse(doubtful, "does not show which is the day and the month. Write it like 2025-06-03.")
    return earliest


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
    ticks = np.where(cells.mask(whole), exact, np.floor(numbers).astype(np.int64))
    return np.where(fits, _epochs(ticks, numbers % 1, unit), NO_TIME)


def _epochs(ticks: Ints, fraction: Floats, unit: str | None) -> Times:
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


def _from_wall_clock(times: Times, zone: ZoneInfo) -> Times:
    # pandas 2 overflows at the calendar's ends, so placeholders there go through the loop below.
    inner = (times > _YEARS[0] + _MARGIN) & (times < _YEARS[1] - _MARGIN)
    clock = pd.DatetimeIndex(np.where(inner, times, NO_TIME))
    local = clock.tz_localize(zone, ambiguous="NaT", nonexistent="NaT")
    instants = np.array(local.tz_convert(None), dtype="datetime64[us]")
    for position in np.flatnonzero(np.isnat(instants) & ~np.isnat(times)):
        wall = times[position].item()
        early, late = (wall.replace(tzinfo=zone, fold=fold).utcoffset() for fold in (0, 1))
        # A bare date means the start of its day, also where the clocks change at midnight.
        if early != late and wall.time() != datetime.min.time():
            fault = "occurs twice" if early > late else "does not exist"
            raise cells.BadValueError(
                int(position),
                f"{fault} in {zone.key}, where the clocks change for daylight saving. "
                "Write the times with their UTC offset, or give --timezone UTC if they are in UTC.",
            )
        instants[position] = times[position] - np.timedelta64(early)
    return instants
