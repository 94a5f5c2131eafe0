"""How people spell missing values, booleans, times, spans of time and names."""

import difflib
import re
import unicodedata
from collections.abc import Iterable
from datetime import timedelta

from mlflow_conformal.errors import InputError

MISSING = frozenset(
    {"", "na", "n/a", "#n/a", "#na", "<na>", "nan", "-nan", "nat", "null", "(null)", "none", "nil"}
    | {"\\n", "-", "--", "?", ".", "missing"}
)
# The others are also real names, such as a plan called None, or North America.
NEVER_NAMES = MISSING - {"none", "nil", "missing", "na"}
TRUE = frozenset({"true", "t", "yes", "y", "1", "1.0"})
FALSE = frozenset({"false", "f", "no", "n", "0", "0.0"})
DATE_ORDERS = ("day-first", "month-first", "year-first")
EPOCH_TICKS_PER_SECOND = {"epoch-s": 1, "epoch-ms": 10**3, "epoch-us": 10**6, "epoch-ns": 10**9}
NUMERIC_TIME_FORMATS = (*EPOCH_TICKS_PER_SECOND, "excel")
_SECONDS = {"w": 604_800, "d": 86_400, "h": 3_600, "min": 60, "m": 60, "s": 1}
_FORM = re.compile(rf"(\d{{1,6}}(?:\.\d+)?)\s*({'|'.join(_SECONDS)})")
_LONGEST = timedelta(days=36_500)


def fold(text: str) -> str:
    """Return text without the differences that people do not see: case, spacing and Unicode form.

    >>> fold("  Late  Flight ")
    'late flight'
    """
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def loose(name: str) -> str:
    """Return a column's name folded, and with spaces for its underscores."""
    return fold(name.replace("_", " "))


def as_known(name: str, known: Iterable[str]) -> str:
    """Return a name in the spelling by which it is known, if it is.

    >>> as_known("region ", ["age", "Region"])
    'Region'
    """
    alike = [each for each in known if loose(each) == loose(name)]
    return min(alike, key=lambda each: (each != name, fold(each) != fold(name)), default=name)


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the nearest known name, or lists the first few.

    >>> suggestion("regoin", ["age", "Region"])
    "Did you mean 'Region'?"
    """
    by_fold = {fold(each): each for each in known}
    if nearest := difflib.get_close_matches(fold(name), by_fold, n=1):
        return f"Did you mean {by_fold[nearest[0]]!r}?"
    shown = ", ".join(repr(each) for each in list(by_fold.values())[:12])
    return f"Choose from {shown}{', ...' if len(by_fold) > 12 else ''}."


def is_duration(value: object) -> bool:
    """Whether a value that may also be a time is meant as a span.

    >>> is_duration("12h"), is_duration("1M"), is_duration("2025-12-27"), is_duration("3 June")
    (True, True, False, False)
    """
    return isinstance(value, timedelta) or bool(_FORM.fullmatch(str(value).strip().lower()))


def parse_duration(value: str | timedelta, setting: str) -> timedelta:
    """Return the span that text such as ``7d`` stands for; ``setting`` names it in an error.

    >>> parse_duration("36h", "label_delay")
    datetime.timedelta(days=1, seconds=43200)
    """
    span = value if isinstance(value, timedelta) else None
    text = str(value).strip()
    if re.fullmatch(r"[\d.]+\s*M", text):
        raise InputError(
            f"{setting} {value!r} is ambiguous, since M may mean months or minutes. "
            "Write it as in 30d or 30min."
        )
    if text == "0":
        span = timedelta(0)
    elif match := _FORM.fullmatch(text.lower()):
        span = timedelta(seconds=float(match[1]) * _SECONDS[match[2]])
    if span is None or not timedelta(0) <= span <= _LONGEST:
        raise InputError(
            f"{setting} must be a span of 0 to 100 years with a unit (s, min, h, d or w), got {value!r}. "
            "Write it as in 90min, 12h or 7d."
        )
    return span
