"""Days that are known to be odd. Their windows are logged and marked, and nothing is learnt from them."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from functools import lru_cache
from zoneinfo import ZoneInfo

from mlflow_conformal import limits
from mlflow_conformal.errors import InputError
from mlflow_conformal.series.controls import signed
from mlflow_conformal.text import MONTHS, one_line

FORGET = "none"
_DAY = r"[12]\d{3}-\d\d-\d\d"
_FORM = re.compile(rf"(?P<first>{_DAY})(?:\s*\.\.\s*(?P<last>{_DAY}))?(?:\s*=(?P<reason>.*))?")
_EXAMPLES = "Write it as in 2025-12-25, 2025-12-24..2025-12-26 or 2025-12-25=Christmas."


@dataclass(frozen=True)
class Exclusion:
    """The days from ``first`` to ``last``, both included, in the series' zone."""

    first: date
    last: date
    reason: str
    by: str
    at: datetime

    def span(self, zone: str) -> tuple[datetime, datetime]:
        return _midnight(self.first, zone), _midnight(self.last + timedelta(days=1), zone)

    def sentence(self, zone: str) -> str:
        days = (f"{day.day} {MONTHS[day.month - 1]} {day.year}" for day in sorted({self.first, self.last}))
        return signed(f"excluded {' to '.join(days)}", self.by, self.at, self.reason, zone)

    def line(self, zone: str) -> str:
        return f"Excluded. {self.sentence(zone)}"


@lru_cache(maxsize=2 * limits.EXCLUSIONS)
def _midnight(day: date, zone: str) -> datetime:
    return datetime.combine(day, time(), ZoneInfo(zone)).astimezone(UTC)


def parse_days(value: object) -> tuple[date, date, str]:
    """Return the first day, the last day and the reason in one value of ``exclude``.

    >>> parse_days("2025-12-24..2025-12-26=Holiday")
    (datetime.date(2025, 12, 24), datetime.date(2025, 12, 26), 'Holiday')
    """
    try:
        if (found := _FORM.fullmatch(one_line(str(value)))) is None:
            raise ValueError(value)
        first, last = date.fromisoformat(found["first"]), date.fromisoformat(found["last"] or found["first"])
    except ValueError:
        raise InputError(f"exclude takes whole days, got {str(value)!r:.60}. {_EXAMPLES}") from None
    if first > last:
        raise InputError(f"exclude takes the earlier day first, got {first}..{last}. Swap them.")
    reason = (found["reason"] or "").strip()
    limits.enforce(len(reason), limits.REASON_CHARACTERS, "characters in a reason", "Shorten it.")
    return first, last, reason


def remembered(
    known: Iterable[Exclusion], given: Sequence[Exclusion], *, forget: bool
) -> tuple[Exclusion, ...]:
    """Add a job's exclusions to a series'. Days that are given again keep who gave them first, and when."""
    again = {(each.first, each.last) for each in given}
    found = {days: each for each in known if (days := (each.first, each.last)) in again or not forget}
    for each in given:
        before = found.get((each.first, each.last))
        if before is None or each.reason not in ("", before.reason):
            found[each.first, each.last] = each
    remedy = f"Join days into ranges, or forget the earlier ones with --exclude {FORGET}."
    limits.enforce(len(found), limits.EXCLUSIONS, "exclusions in a series", remedy)
    return tuple(found[days] for days in sorted(found))


def excluded_time(spans: Sequence[tuple[datetime, datetime]], start: datetime, end: datetime) -> timedelta:
    """Return how much of the time from ``start`` to ``end`` lies in spans, which are in order of start."""
    total = timedelta()
    for first, after in spans:
        if (reached := min(after, end)) > (begun := max(first, start)):
            total, start = total + (reached - begun), reached
    return total
