"""Arrow arrays of raw cells: making them from Python objects, and the booleans and numbers they spell."""

import json
import re
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Literal, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from mlflow_conformal.spellings import FALSE, MISSING, TRUE

# A model's inputs are read as `wall_time` if it was calibrated without a zone, and else as `zoned_time`.
# An `integer` is read as a number, unless a float would lose some of its digits.
Kind: TypeAlias = Literal["number", "integer", "boolean", "text", "time", "wall_time", "zoned_time"]

NO_TEXT = pa.scalar(None, pa.string())
_SPREADSHEET_MISSING = {"\N{EN DASH}", "\N{EM DASH}", "0000-00-00", "0000-00-00 00:00:00"}
_MISSING = pa.array(sorted(MISSING | _SPREADSHEET_MISSING))
_TRUE, _FALSE = pa.array(sorted(TRUE)), pa.array(sorted(FALSE))
MARKS = (".", ",")

DecimalMark = Callable[[pa.Array], str]

_SPACERS = " _'\u2019\u00a0\u202f\u2009"
_CURRENCY = r"\s?[$€£¥₹]\s?"
_PROOF = re.compile(r"-?[0-9]+([.,])(?:[0-9]{1,2}|[0-9]{4,})")
_SCIENTIFIC = r"^[+-]?\d\.\d+e[+-]?\d+$"


class BadValueError(Exception):
    """The value at a position cannot be read. Whoever knows the file and the row adds them.

    `flag` is a remedy that only a command has.
    """

    def __init__(self, position: int, problem: str, flag: str = "") -> None:
        super().__init__(f"{problem} {flag}".strip())
        self.position = position
        self.problem = problem


def from_series(series: pd.Series, kind: Kind) -> pa.Array:
    if isinstance(series.dtype, pd.SparseDtype):
        series = series.sparse.to_dense()
    if isinstance(series.dtype, pd.PeriodDtype) and kind.endswith("time"):
        series = series.dt.start_time
    if series.dtype == "float16":
        series = series.astype("float32")
    if series.dtype != object:
        try:
            values = pa.array(series, from_pandas=True)
        except (pa.ArrowException, TypeError):
            return from_objects(series.tolist(), kind)
        # Periods and intervals would come back as bare numbers.
        if not isinstance(getattr(values.type, "value_type", values.type), pa.ExtensionType):
            return single(values)
    return from_objects(series.tolist(), kind)


def single(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    if not isinstance(values, pa.ChunkedArray):
        return values
    return values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()


def from_objects(cells: Sequence[Any], kind: Kind) -> pa.Array:
    """Return Python values as a typed array where they share a type, and else as text."""
    types = set(map(type, cells)) - {type(None), type(pd.NA), type(pd.NaT)}
    if bytes in types and kind != "text":
        cells = [cell.decode(errors="replace") if isinstance(cell, bytes) else cell for cell in cells]
    # Arrow would take a naive time among aware ones as UTC, and cut times among dates to their day.
    if not any(hasattr(each, "isoformat") or each in (uuid.UUID, dict) for each in types):
        with suppress(pa.ArrowException, OverflowError, TypeError, ValueError):
            return pa.array(cells, from_pandas=True)
    return pa.array([as_text(cell, kind) for cell in cells], pa.string())


def as_text(cell: Any, kind: Kind) -> str | None:
    """Spell one value so that it reads back as itself."""
    if isinstance(cell, str):
        return cell.encode(errors="replace").decode()
    if isinstance(cell, list | tuple | dict | np.ndarray):
        return as_json(cell)
    if pd.isna(cell):
        return None
    if isinstance(cell, float | np.floating) and kind != "text":
        # With an exponent, the point cannot be taken for a thousands separator.
        return f"{cell:.0f}" if float(cell).is_integer() else f"{cell:.17e}"
    return str(cell)


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=_jsonable)


def _jsonable(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)


def is_text(values: pa.Array) -> bool:
    return values.type in (pa.string(), pa.large_string(), pa.string_view())


def is_numeric(values: pa.Array) -> bool:
    return any(test(values.type) for test in (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal))


def is_time(values: pa.Array) -> bool:
    return bool(pa.types.is_timestamp(values.type) or pa.types.is_date(values.type))


def plain(values: pa.Array) -> pa.Array:
    """Return the values without dictionary encoding, and with text in one type."""
    if pa.types.is_dictionary(values.type):
        values = plain(values.dictionary).take(values.indices)
    return values.cast(pa.string()) if is_text(values) or pa.types.is_null(values.type) else values


def tidy(text: pa.Array) -> pa.Array:
    """Return text in lower case, stripped, and null wherever it spells a missing value."""
    text = pc.utf8_lower(pc.utf8_trim_whitespace(text))
    return pc.if_else(pc.is_in(text, _MISSING), NO_TEXT, text)


def holds(text: pa.Array, signs: bytes) -> bool:
    """Tell at memory speed whether any cell may hold one of these bytes."""
    _, offsets, data = text.buffers()
    if not len(text) or data is None:
        return False
    edges = np.frombuffer(offsets, np.int32, len(text) + 1, 4 * text.offset)
    content = np.frombuffer(data, np.uint8)[edges[0] : edges[-1]]
    return any((content == sign).any() for sign in signs)


def mask(flags: pa.Array) -> NDArray[np.bool_]:
    return np.asarray(flags.fill_null(False).to_numpy(zero_copy_only=False))


def refuse(bad: NDArray[np.bool_], problem: str, flag: str = "") -> None:
    """Raise for the first bad value, if there is one."""
    if bad.any():
        raise BadValueError(int(bad.argmax()), problem, flag)


def read_booleans(text: pa.Array) -> pa.Array:
    """Return what tidy text spells, and null where it spells no boolean."""
    if holds(text, b".,"):
        text = pc.replace_substring_regex(text, r"^([01])(?:\.0+|,0)$", r"\1")
    true, false = pc.is_in(text, _TRUE), pc.is_in(text, _FALSE)
    return pc.if_else(pc.or_(true, false), true, pa.scalar(None, pa.bool_()))


def to_booleans(values: pa.Array) -> pa.Array:
    if pa.types.is_boolean(values.type):
        return values
    problem = "is not a boolean. Write true or false, yes or no, 1 or 0, or leave it blank."
    if is_numeric(values):
        numbers = _floats(values)
        refuse((numbers != 0) & (numbers != 1) & ~np.isnan(numbers), problem)
        return pa.array(numbers == 1, mask=np.isnan(numbers))
    if not is_text(values):
        refuse(mask(values.is_valid()), problem)
        return pa.nulls(len(values), pa.bool_())
    encoded = values.dictionary_encode()
    text = tidy(encoded.dictionary)
    booleans = read_booleans(text)
    refuse(mask(pc.and_(text.is_valid(), booleans.is_null()).take(encoded.indices)), problem)
    return booleans.take(encoded.indices)


def _pattern(mark: str) -> str:
    group = f"[{_SPACERS}{_other(mark)}]"
    whole = rf"\d+|[1-9]\d{{0,2}}({group}\d{{3}})+|[1-9]\d?({group}\d\d)+{group}\d{{3}}"
    return rf"^[+-]?((({whole})([{mark}]\d*)?|[{mark}]\d+)(e[+-]?\d+)?|inf|infinity)$"


def _other(mark: str) -> str:
    return "," if mark == "." else "."


def read_numbers(text: pa.Array, mark: str) -> NDArray[np.float64]:
    """Return what the text spells with this decimal mark, and NaN where it spells no number.

    >>> read_numbers(pa.array(["1.234,5", "12%", "1.5"]), ",").tolist()
    [1234.5, 0.12, nan]
    """
    if (quick := _cast_numbers(text, mark)) is not None:
        return quick
    text = tidy(text)
    if (quick := _cast_numbers(text, mark)) is not None:
        return quick
    text = pc.replace_substring_regex(text, rf"^([-+(]?){_CURRENCY}|{_CURRENCY}(\)?)$", r"\1\2")
    text = pc.replace_substring_regex(text, r"^\((.*)\)$|^(.*\d)-$|^\x{2212}", r"-\1\2")
    text = pc.replace_substring_regex(text, r"[ \x{a0}\x{202f}]?%$", "e-2")
    digits = pc.if_else(pc.match_substring_regex(text, _pattern(mark)), text, NO_TEXT)
    digits = pc.replace_substring_regex(digits, f"[{_SPACERS}{_other(mark)}]", "")
    digits = pc.replace_substring(digits, mark, ".")
    if mark == ",":
        digits = pc.if_else(pc.match_substring_regex(text, _SCIENTIFIC), text, digits)
    return _floats(digits)


def _cast_numbers(text: pa.Array, mark: str) -> NDArray[np.float64] | None:
    """Return the numbers if every cell is a bare one, at the speed of Arrow's cast."""
    if mark == ",":
        if holds(text, b"."):
            return None
        text = pc.replace_substring(text, ",", ".")
    try:
        # Arrow is slow to fail on many cells, so a few go first.
        _floats(text[:200])
        return _floats(text)
    except pa.ArrowInvalid:
        return None


def _floats(values: pa.Array) -> NDArray[np.float64]:
    return np.asarray(values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))


def evident_mark(text: pa.Array) -> str | None:
    """Return the decimal mark that one of the first cells proves, without the cost of reading them."""
    proofs = (_PROOF.fullmatch(cell or "") for cell in text[:20].to_pylist())
    return next((proof[1] for proof in proofs if proof), None)


def number_readings(text: pa.Array) -> dict[str, NDArray[np.float64]]:
    return {mark: read_numbers(text, mark) for mark in MARKS}


def to_numbers(values: pa.Array, decimal_mark: DecimalMark | None) -> pa.Array:
    """Return float64. `decimal_mark` is asked only about text that holds a point or a comma."""
    if pa.types.is_decimal(values.type):
        # By way of text, since Arrow's direct cast can miss the nearest float.
        return values.cast(pa.string()).cast(pa.float64())
    if is_numeric(values) or pa.types.is_boolean(values.type):
        return values.cast(pa.float64(), safe=False)
    if not is_text(values):
        refuse(mask(values.is_valid()), f"is not a number: the column holds {values.type}.")
        return pa.nulls(len(values), pa.float64())
    mark = decimal_mark(values) if decimal_mark and holds(values, b".,") else "."
    numbers = read_numbers(values, mark) if decimal_mark else _each_alone(values)
    unread = np.flatnonzero(np.isnan(numbers))
    if len(unread) > values.null_count:
        numbers = numbers.copy()
        words = tidy(values.take(unread))
        numbers[unread] = _floats(read_booleans(words))
        if len(bad := unread[mask(words.is_valid()) & np.isnan(numbers[unread])]):
            problem = "is not a number. Correct it or leave it blank."
            if not np.isnan(read_numbers(values.take(bad[:1]), _other(mark))[0]):
                problem = (
                    f"is not a number with the decimal mark {mark!r}, which holds for this column. "
                    "Write all its values one way, and name the mark with --decimal."
                )
            raise BadValueError(int(bad[0]), problem)
    return pa.array(numbers)


def is_long(numbers: NDArray[np.float64]) -> bool:
    """Whether any number is past the range in which a float holds every integer."""
    return bool(np.fmax.reduce(np.abs(numbers), initial=0) >= 2**53)


def exact_integers(values: pa.Array, numbers: NDArray[np.float64]) -> pa.Array | None:
    """Return values that were read as ``numbers`` with all their digits. None if that changes nothing.

    >>> exact_integers(pa.array(["9007199254740993", "1.0"]), np.array([2.0**53, 1])).to_pylist()
    [9007199254740993, 1]
    """
    if not is_long(numbers) or pa.types.is_floating(values.type):
        return None
    whole: list[int | None] = []
    for cell, number in zip(values.to_pylist(), numbers.tolist(), strict=True):
        if number != number:
            whole.append(None)
        elif not number.is_integer():
            return None
        else:
            digits = re.fullmatch(r"\s*([-+]?\d{16,20})([.,]0*)?\s*", str(cell))
            whole.append(int(digits[1] if digits else number))
    try:
        return pa.array(whole, pa.uint64() if np.nanmax(numbers) >= 2**63 else pa.int64())
    except (OverflowError, pa.ArrowInvalid):
        return None


def _each_alone(text: pa.Array) -> NDArray[np.float64]:
    """Read each value by the mark that it shows itself, and by the point if both fit."""
    point = read_numbers(text, ".")
    if not (np.isnan(point).sum() > text.null_count or holds(text, b",")):
        return point
    comma = read_numbers(text, ",")
    doubtful = (point != comma) & ~np.isnan(point) & ~np.isnan(comma)
    # Beside 2,5 the text 1.234 may well be thousands. It is refused there, so that it never has two values.
    if not (np.isnan(point) & ~np.isnan(comma)).any():
        doubtful &= mask(pc.match_substring(text, ","))
    refuse(doubtful, "may have a decimal mark or a thousands separator. Pass it as a number, not as text.")
    return np.where(np.isnan(point), comma, point)
