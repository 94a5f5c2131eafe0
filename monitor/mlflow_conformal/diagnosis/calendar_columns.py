"""Columns that follow the calendar, which stand still in a short window and take new values later."""

import re

import numpy as np

from mlflow_conformal.diagnosis.columns import CodedColumn

_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_CALENDAR_WORD = re.compile(
    r"yr|year|season|qtr|quarter|mo|mon|mth|mnth|month|wk|week|weekend|woy|dow|doy|dom|hr|hour|minute"
    r"|date|datetime|timestamp|ts|(dte|week|work|working|holi|pay)?day|(day|week|hour)of[a-z]+"
)
# "orders_per_day" and "sales_last_month" measure something else.
_MEASURE_WORD = re.compile(r"per|last|past|prev|avg|mean|sum|total|count|num")
_CALENDAR_VALUE = re.compile(
    r"jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|oct(ober)?"
    r"|(nov|dec)(ember)?|(mon|tues?|wed(nes)?|thu(rs?)?|fri|sat(ur)?|sun)(day)?"
    r"|spring|summer|autumn|fall|winter|[qw]\d\d?|(19|20)\d\d([-/ ]?[qw]?\d\d?([-/]?\d\d?([ t].*)?)?)?"
    r"|\d\d?[-/.]\d\d?[-/.]\d{2,4}( .*)?|\d\d?:\d\d(:\d\d)?",
    re.IGNORECASE,
)
_EARLIEST_EPOCH_SECONDS = 1e8


def follows_calendar(now: CodedColumn, before: CodedColumn) -> bool:
    """Say whether a column's name, or its values both now and before, are those of a date or its parts."""
    words = [word.lower() for word in _WORDS.findall(before.name)]
    if any(map(_CALENDAR_WORD.fullmatch, words)) and not any(map(_MEASURE_WORD.fullmatch, words)):
        return True
    if before.levels is not None:
        return all(map(_CALENDAR_VALUE.fullmatch, before.levels)) or _are_small_counts(before.levels)
    values = np.concatenate([now.present, before.present])
    return bool(np.all((values >= _EARLIEST_EPOCH_SECONDS) & (values % 60 == 0)))


def _are_small_counts(levels: tuple[str, ...]) -> bool:
    """Months, hours, days and weeks, numbered."""
    return all(len(level) <= 2 and level.isdecimal() and int(level) <= 53 for level in levels)
