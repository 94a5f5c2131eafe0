"""Counts, shares, times and users' names as every message spells them, and how a result shows itself."""

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, is_dataclass
from datetime import datetime, timedelta
from html import escape
from typing import Any
from zoneinfo import ZoneInfo

# Not strftime's, which follow the process's locale.
MONTHS = (
    *("January", "February", "March", "April", "May", "June"),
    *("July", "August", "September", "October", "November", "December"),
)
# What XML or UTF-8 cannot hold, and what reorders the text around it.
_UNSHOWABLE = re.compile(
    "[\x00-\x08\x0b\x0c\x0e-\x1f\x7f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)
# Controls, line separators, lone surrogates, and the marks that reverse the direction of text.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]+")


def counted(count: float, one: str, several: str | None = None) -> str:
    """Return a count with the words that agree with it.

    >>> counted(1, "window"), counted(1200, "row has", "rows have")
    ('1 window', '1,200 rows have')
    """
    return f"{count:,.0f} {one if count == 1 else several or f'{one}s'}"


def listed(names: Sequence[str], most: int = 8) -> str:
    """Return the first few names, and how many more there are.

    >>> listed(["age", "plan"]), listed([f"x{number}" for number in range(300)], most=2)
    ('age, plan', 'x0, x1 and 298 more')
    """
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if names[most:] else "")


def percent(share: float) -> str:
    """Return a measured share to a tenth of a point, never rounded to all or none.

    >>> percent(0.8412), percent(0.99996), percent(1)
    ('84.1%', '>99.9%', '100.0%')
    """
    if 0 < share < 0.0005:
        return "<0.1%"
    return ">99.9%" if 0.9995 <= share < 1 else f"{share:.1%}"


def exact_percent(share: float) -> str:
    """Return a share that was set, such as a target, with all its digits.

    >>> exact_percent(0.9), exact_percent(0.9999)
    ('90%', '99.99%')
    """
    return f"{100 * share:.6g}%"


def between(interval: tuple[float, float], dash: str = "-") -> str:
    return f"{100 * interval[0]:.1f}{dash}{100 * interval[1]:.1f}"


def with_interval(share: float, interval: tuple[float, float]) -> str:
    """Return a measured share and its interval.

    >>> with_interval(0.8412, (0.829, 0.852))
    '84.1% (82.9-85.2)'
    """
    return f"{percent(share)} ({between(interval)})"


def when(time: datetime | str, zone: str, *, clock: bool = False, short: bool = False) -> str:
    """Return a time in a zone; as a date alone if it is midnight there, unless ``clock`` is set.

    >>> when("2025-06-03T00:00:00+00:00", "UTC"), when("2025-06-03T00:00Z", "Europe/Paris", short=True)
    ('3 June 2025', '3 Jun 2025, 02:00')
    """
    local = (datetime.fromisoformat(time) if isinstance(time, str) else time).astimezone(ZoneInfo(zone))
    day = f"{local.day} {MONTHS[local.month - 1][: 3 if short else None]} {local.year}"
    return f"{day}, {local.hour:02}:{local.minute:02}" if clock or local.hour or local.minute else day


def time_span(
    start: datetime, end: datetime, zone: str, *, short: bool = False, inclusive: bool = False
) -> str:
    """Return the days or times from ``start`` up to ``end``, which is part of them only if ``inclusive``.

    >>> june = datetime.fromisoformat("2025-06-03T00:00Z")
    >>> [time_span(june, june + timedelta(hours=hours), "UTC", short=True) for hours in (6, 24, 72, 720)]
    ['3 Jun 2025, 00:00 to 06:00', '3 Jun 2025', '3 to 5 Jun 2025', '3 Jun to 2 Jul 2025']
    """
    start, end = start.astimezone(ZoneInfo(zone)), end.astimezone(ZoneInfo(zone))
    if start.hour or start.minute or end.hour or end.minute:
        first, last = (when(each, zone, clock=True, short=short) for each in (start, end))
        return f"{first} to {last[-5:] if start.date() == end.date() else last}"
    end = max(start, end - timedelta(days=not inclusive))
    first, last = (when(each, zone, short=short) for each in (start, end))
    # The day, the month and the year, less what the end repeats.
    words = 3 if start.year != end.year else 2 if start.month != end.month else 1
    return last if first == last else f"{' '.join(first.split()[:words])} to {last}"


def describe_duration(span: timedelta) -> str:
    """Return a span in its largest fitting unit.

    >>> describe_duration(timedelta(hours=75))
    '3 days'
    """
    seconds = span.total_seconds()
    for unit, size in (("day", 86_400), ("hour", 3_600), ("minute", 60)):
        if seconds >= 2 * size or seconds == size:
            return counted(round(seconds / size), unit)
    return f"{seconds:.0f} s"


def points(change: float) -> str:
    """Return a change of a share, in percentage points."""
    size = f"{100 * abs(change):.1f}"
    return size if size == "0.0" else ("\N{MINUS SIGN}" if change < 0 else "+") + size


def number(value: float) -> str:
    """Return a figure of any size, to three digits or more.

    >>> number(0.012345), number(12345.6), number(2.5e12)
    ('0.0123', '12,346', '2.5e+12')
    """
    return f"{value:,.0f}" if 999 < abs(value) < 1e9 else f"{value:.3g}"


def compact(count: float) -> str:
    """Return a count in four characters or so.

    >>> compact(950), compact(1240), compact(35_400_000)
    ('950', '1.2k', '35M')
    """
    for size, unit in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if count >= size * 0.9995:
            return f"{count / size:.{1 if count < 9.95 * size else 0}f}{unit}"
    return f"{count:.0f}"


def showable(text: str) -> str:
    """Return text with its control characters spelled out."""
    return _UNSHOWABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def shorten(text: str, limit: int = 80) -> str:
    """Cut a long name. A digest stands for the rest, so that distinct names stay distinct."""
    if len(text) <= limit:
        return text
    return f"{text[: limit - 7]}…{hashlib.sha256(showable(text).encode()).hexdigest()[:6]}"


def abridge(text: str, limit: int = 80) -> str:
    """Cut the middle out of a long name, whose end often tells it apart. A digest keeps it distinct.

    >>> abridge("customer_churn_propensity_gradient_boosted_europe v12", 40)
    'customer_churn_pr…c987…oosted_europe v12'
    """
    if len(text) <= limit:
        return text
    kept = (limit - 6) // 2
    return f"{text[:kept]}…{hashlib.sha256(showable(text).encode()).hexdigest()[:4]}…{text[-kept:]}"


def clip(text: str, limit: int = 600) -> str:
    """Cut a long sentence."""
    return text if len(text) <= limit else f"{text[: limit - 1].rstrip()}…"


def one_line(text: str) -> str:
    """Stop a name from starting a line, or a header, of its own."""
    return _UNPRINTABLE.sub(" ", text).strip()


def fit_bytes(text: str, size: int) -> str:
    """Fit text in ``size`` bytes of UTF-8. The middle goes, since an alert ends with what to do.

    >>> fit_bytes("coverage fell a long way, so recalibrate", 30)
    'coverage fell a lo...calibrate'
    """
    data = text.encode()
    if len(data) <= size:
        return text
    tail = (size - 3) // 3
    return f"{data[: size - 3 - tail].decode(errors='ignore')}...{data[-tail:].decode(errors='ignore')}"


class Plain:
    """A dataclass that programs read as JSON."""

    def to_dict(self) -> dict[str, Any]:
        """Return the public fields as dicts, lists, text and numbers."""
        return _fields(self)


def _fields(value: Any) -> dict[str, Any]:
    found = {each.name: _plain(getattr(value, each.name)) for each in fields(value) if each.name[0] != "_"}
    if segment := found.get("segment"):
        found["segment"] = {"column": segment[0], "value": segment[1]}
    return found


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        return value.to_dict() if hasattr(value, "to_dict") else _fields(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple):
        return [_plain(each) for each in value]
    return value.isoformat() if isinstance(value, datetime) else value


class Displayed:
    """A result with a headline, and perhaps notes, a table and a picture. Its dataclass makes no ``repr``."""

    def _headline(self) -> str:
        raise NotImplementedError

    def _remarks(self) -> Iterable[str]:
        return getattr(self, "notes", ())

    def _rows(self) -> Sequence[Sequence[str]]:
        """Return a table's headers, and then its rows."""
        return ()

    def _picture(self) -> str:
        """Return markup that holds the picture itself."""
        return ""

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {clip(one_line(self._headline()), 300)}>"

    def _repr_html_(self) -> str:
        rows = (f"<tr>{_each('td' if at else 'th', row)}</tr>" for at, row in enumerate(self._rows()))
        headline, table = f"<p><b>{escape(self._headline())}</b></p>", f"<table>{''.join(rows)}</table>"
        return f"<div>{headline}{self._picture()}{table}{_each('p', self._remarks())}</div>"


def _each(tag: str, texts: Iterable[str]) -> str:
    return "".join(
        f'<{tag} style="text-align:left;padding-right:1em">{escape(text)}</{tag}>' for text in texts
    )
