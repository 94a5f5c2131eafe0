"""How people spell missing values, booleans and names."""

import difflib
import unicodedata
from collections.abc import Iterable

MISSING = frozenset(
    {"", "na", "n/a", "#n/a", "#na", "<na>", "nan", "-nan", "nat", "null", "(null)", "none", "nil"}
    | {"\\n", "-", "--", "?", ".", "missing"}
)
TRUE = frozenset({"true", "t", "yes", "y", "1", "1.0"})
FALSE = frozenset({"false", "f", "no", "n", "0", "0.0"})


def fold(text: str) -> str:
    """Return text without the differences that people do not see: case, spacing and Unicode form.

    >>> fold("  Late  Flight ")
    'late flight'
    """
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def as_known(name: str, known: Iterable[str]) -> str:
    """Return a name in the spelling by which it is known, if it is.

    >>> as_known("region ", ["age", "Region"])
    'Region'
    """
    alike = [each for each in known if fold(each) == fold(name)]
    return alike[0] if alike and name not in alike else name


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
