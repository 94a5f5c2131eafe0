"""How people spell missing values, booleans, times and names."""

import difflib
import unicodedata
from collections.abc import Iterable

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
