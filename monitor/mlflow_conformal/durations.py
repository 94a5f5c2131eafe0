"""Spans of time as people write them."""

import re
from datetime import timedelta

from mlflow_conformal.errors import InputError

_SECONDS = {"w": 604_800, "d": 86_400, "h": 3_600, "min": 60, "m": 60, "s": 1}
_FORM = re.compile(rf"(\d{{1,6}}(?:\.\d+)?)\s*({'|'.join(_SECONDS)})")
_LONGEST = timedelta(days=36_500)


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
