"""The one check of options, whether they came as Python keywords, flags or a YAML file."""

import os
import zoneinfo
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import Field, fields, is_dataclass
from datetime import datetime, timedelta
from functools import cache
from itertools import count
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, cast, get_args, get_origin

import numpy as np
import pandas as pd
import pydantic
import yaml

from mlflow_conformal import limits
from mlflow_conformal.alerts import KINDS
from mlflow_conformal.errors import InputError
from mlflow_conformal.options.rows import declared, is_required
from mlflow_conformal.series.controls import FORGET, parse_days
from mlflow_conformal.series.window_policy import parse_window
from mlflow_conformal.sources import parse_time
from mlflow_conformal.spellings import DATE_ORDERS, NUMERIC_TIME_FORMATS, parse_duration, suggestion
from mlflow_conformal.text import one_line

T = TypeVar("T")

_SHOWN_FAULTS = 5
_CONFIG = pydantic.ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)
_BOUNDS = {"gt": "above", "ge": "at least", "lt": "below", "le": "at most"}
_RULES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text that is not empty",
    Path: "a file's path",
    tuple: "one value or a list of values",
    Mapping: "a mapping of names to values",
}
_NULLS = ("", "~", "null", "Null", "NULL")


def parse_keywords(group: type[T], keywords: Mapping[str, Any]) -> T:
    """Return a group from the ``locals()`` of a public function. A keyword that is None was not given."""
    return parse_options(group, given_keywords(group, keywords))


def given_keywords(group: type, keywords: Mapping[str, Any]) -> dict[str, Any]:
    return {each.name: value for each in declared(group) if (value := keywords.get(each.name)) is not None}


def parse_options(group: type[T], given: Mapping[str, Any], where: str = "") -> T:
    """Return a group of options from their values by name. ``where`` is their place in a file.

    >>> from mlflow_conformal.options.rows import LabelOptions
    >>> parse_options(LabelOptions, {"label_delay": "36h"}).label_delay
    datetime.timedelta(days=1, seconds=43200)
    """
    known = {each.name: each for each in declared(group)}
    faults = unknown_keys(given, known)
    values: dict[str, Any] = {}
    if "window" in known and given.get("window") is None and given.get("time") is not None:
        given = {**given, "window": "1d"}
    # Times and windows are read in the zone, so it comes first.
    for name in sorted(known, key=lambda name: name != "timezone"):
        try:
            if name in given:
                values[name] = _parsed(known[name], given[name], values.get("timezone"))
            elif is_required(known[name]):
                faults.append(f"{name} is required. Add it.")
        except InputError as error:
            faults.append(str(error))
    if faults:
        raise InputError(" ".join(f"{where}.{each}" if where else each for each in faults[:_SHOWN_FAULTS]))
    try:
        return cast(T, _assembled(group, values))
    except InputError as error:
        raise InputError(f"{where}: {error}" if where else str(error)) from None


def unknown_keys(given: Iterable[str], known: Iterable[str]) -> list[str]:
    return [f"{key} is not a known key. {suggestion(str(key), known)}" for key in given if key not in known]


def shown(value: object) -> str:
    """Return a value for a message, without what may be long or secret."""
    if isinstance(value, Mapping):
        return "a mapping"
    if isinstance(value, Iterable) and not isinstance(value, str):
        return f"a {type(value).__name__}"
    if "://" in str(value):
        return "a URL"
    return "nothing" if value is None else f"{value!r:.60}"


def _assembled(group: Any, values: Mapping[str, Any]) -> Any:
    inner = {each.name: _assembled(each.type, values) for each in fields(group) if is_dataclass(each.type)}
    own = {each.name: values[each.name] for each in fields(group) if each.name in values}
    return group(**own | inner)


def _parsed(option: Field[Any], value: Any, zone: str | None) -> Any:
    name, kinds = option.name, _members(option.type)
    if value is None and option.default is None:
        return None
    if name == "window":
        return parse_window(value, zone or "UTC")
    if kinds == [timedelta]:
        return parse_duration(value, name)
    if datetime in kinds:
        words = [word for kind in kinds for word in get_args(kind)]
        if isinstance(value, str) and value in words:
            return value
        setting = f"{name} ({', '.join(words)} or a time)" if words else name
        return parse_time(value, timezone=zone, setting=setting)
    if option.metadata["metavar"] == "PATH" and isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, np.generic):
        # A float32 0.1 means 0.1.
        value = float(str(value)) if isinstance(value, np.floating) else value.item()
    # pandas names a column of several levels by a tuple, which a source knows by its text.
    if isinstance(value, tuple) and option.metadata["metavar"] == "COL" and kinds == [str]:
        value = str(value)
    value = _typed(option, value)
    if option.metadata["metavar"] == "COL" and "" in (value if isinstance(value, tuple) else [value]):
        raise InputError(
            f"{name} must name a column, got ''. A first column without a name is called 'Unnamed: 0'."
        )
    return _REFINED[name](value) if name in _REFINED else value


def _typed(option: Field[Any], value: Any) -> Any:
    kind = _members(option.type)[0]
    if get_origin(kind) is tuple and (isinstance(value, str) or not isinstance(value, Iterable)):
        value = [value]
    try:
        # pydantic would take True for 1.
        if not (isinstance(value, bool) and kind in (int, float)):
            return _adapter(option).validate_python(value)
    except pydantic.ValidationError:
        pass
    about = option.metadata
    if get_origin(kind) is Literal:
        words = get_args(kind)
        plain = len(words) > 1 and words[0][0].isalpha()
        rule = f"one of {', '.join(words)}" if plain else " or ".join(map(repr, words))
    else:
        bounds = [f"{_BOUNDS[key]} {bound:g}" for key, bound in about["bounds"].items() if key in _BOUNDS]
        rule = ", ".join(filter(None, [_RULES[get_origin(kind) or kind], " and ".join(bounds)]))
    got = "" if about["secret"] else f", got {shown(value)}"
    remedy = f"Try {option.default}." if type(option.default) in (int, float) else "Mend it, or leave it out."
    raise InputError(f"{option.name} must be {rule}{got}. {about['remedy'] or remedy}")


@cache
def _adapter(option: Field[Any]) -> pydantic.TypeAdapter[Any]:
    bounded: Any = Annotated[option.type, pydantic.Field(**option.metadata["bounds"])]
    return pydantic.TypeAdapter(bounded, config=_CONFIG)


def _members(kind: Any) -> list[Any]:
    union = get_origin(kind) in (Union, UnionType)
    return [each for each in get_args(kind) if each is not NoneType] if union else [kind]


def _delimiter(text: str) -> str:
    sign = "\t" if text in ("tab", "\\t") else text
    if len(sign) != 1 or not sign.isascii() or sign.isalnum() or sign in '"\r\n\0':
        raise InputError(f"delimiter must be one ASCII sign such as ';', or 'tab', got {text!r}.")
    return sign


def _encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise InputError(f"encoding must be a name such as 'utf-8' or 'cp1250', got {name!r}.") from None
    return name


def _time_format(pattern: str) -> str:
    words = (*DATE_ORDERS, *NUMERIC_TIME_FORMATS)
    if pattern in words:
        return pattern
    rule = f"time_format must be a pattern with a year, such as '%d/%m/%Y %H:%M', or {', '.join(words)}"
    if not any(year in pattern for year in ("%Y", "%y", "%G")):
        raise InputError(f"{rule}; got {pattern!r}.")
    try:
        pd.to_datetime(["x"], format=pattern, errors="coerce")
    # A repeated directive surfaces as re.error, which is no ValueError.
    except Exception as error:
        raise InputError(f"{rule}; got {pattern!r} ({error}).") from None
    return pattern


def _timezone(name: str) -> str:
    try:
        zoneinfo.ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        hint = suggestion(name, sorted(zoneinfo.available_timezones()))
        raise InputError(f"timezone must be a name such as 'Europe/Paris', got {name!r}. {hint}") from None
    return name


def _exclude(given: tuple[object, ...]) -> tuple[str, ...]:
    return tuple(FORGET if each == FORGET else "{}..{}={}".format(*parse_days(each)) for each in given)


def _reason(text: str) -> str:
    limits.enforce(len(text), limits.REASON_CHARACTERS, "characters in a reason", "Shorten it.")
    return one_line(text)


def _fail_on(given: tuple[str, ...]) -> tuple[str, ...]:
    chosen = tuple(part.strip() for each in given for part in each.split(","))
    if unknown := sorted(set(chosen).difference((*KINDS, "critical", "all", "none"))):
        # The nearest match to "coverage" is coverage_over, which would let a fall in coverage exit 0.
        raise InputError(
            f"fail_on takes kinds of alert, critical, all or none, got {unknown[0]!r}. "
            f"The kinds are {', '.join(KINDS)}."
        )
    return chosen


def _max_age(value: str | timedelta) -> str:
    span = parse_duration(value, "max_age")
    return f"{span.total_seconds() / 3600:.6f}h" if isinstance(value, timedelta) else value


# The options whose rule is more than a type and its bounds.
_REFINED: dict[str, Callable[[Any], Any]] = {
    # A frame names a column of several levels by a tuple, which a source finds by its text.
    "column": lambda given: {name: str(column) for name, column in given.items()},
    "delimiter": _delimiter,
    "encoding": _encoding,
    "exclude": _exclude,
    "fail_on": _fail_on,
    "max_age": _max_age,
    "reason": _reason,
    "time_format": _time_format,
    "timezone": _timezone,
}


@contextmanager
def settings_in(path: str | os.PathLike[str]) -> Iterator[dict[str, Any]]:
    """Yield the keys of a YAML file, and name the file in any fault that is found in them.

    Every value but null is text, as a flag's value would be, so its option's type decides what it means.
    A column named ``no`` or ``01`` therefore keeps its name.
    """
    try:
        # A failed export leaves an empty file, and a gate must not fall back on its defaults for that.
        if (document := _parse(_read(Path(path)))) is None:
            raise InputError("The file must hold settings, got none. Write them, or leave the file out.")
        if not isinstance(document, dict):
            raise InputError("The file must hold keys with values, got a list or one value. Add the keys.")
        yield document
    except InputError as error:
        raise InputError(f"{os.fspath(path)}: {error}") from None


def _read(path: Path) -> bytes:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(limits.YAML_BYTES + 1)
    except OSError as error:
        raise InputError(f"The file cannot be read ({error.strerror}). Check its path.") from None
    if len(data) > limits.YAML_BYTES:
        raise InputError(
            f"The limit is {limits.YAML_BYTES:,} bytes of YAML, and the file is larger. Split it."
        )
    return data


def _parse(data: bytes) -> object:
    try:
        # Composing guesses no types, builds no objects and expands no aliases.
        root = yaml.compose(data, yaml.BaseLoader)
        return root and _value(root, 0, count(1))
    except RecursionError:
        raise InputError(f"The limit is {limits.NESTING} levels of nesting. Flatten the file.") from None
    except yaml.MarkedYAMLError as error:
        # PyYAML's own message quotes the line, which may hold a secret.
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        problem = ", ".join(filter(None, [error.context, error.problem]))
        raise InputError(f"This is not valid YAML ({line}{problem}). Check its indents and quotes.") from None
    except yaml.YAMLError:
        raise InputError("YAML must be text in UTF-8 or UTF-16, and this is not. Save it as UTF-8.") from None


def _value(node: yaml.Node, depth: int, values: Iterator[int]) -> Any:
    """Return a node as text, lists and mappings, within limits that its aliases cannot get around."""
    limits.enforce(depth, limits.NESTING, "levels of nesting", "Flatten the file.")
    limits.enforce(next(values), limits.YAML_VALUES, "values, with aliases expanded", "Split the file.")
    if not node.tag.endswith((":str", ":seq", ":map")):
        raise InputError(f"Values take no YAML tag, got {node.tag!r} on {_line(node)}. Quote or remove it.")
    if isinstance(node, yaml.ScalarNode):
        return None if node.style is None and node.value in _NULLS else node.value
    if isinstance(node, yaml.SequenceNode):
        return [_value(each, depth + 1, values) for each in node.value]
    own: dict[str, Any] = {}
    for key, held in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise InputError(f"A key must be text, got a list or mapping on {_line(key)}. Quote it.")
        if key.value in own:
            raise InputError(f"A key may appear once, got {key.value!r} again on {_line(key)}. Remove one.")
        own[key.value] = _value(held, depth + 1, values)
    if not isinstance(shared := own.pop("<<", []), list):
        shared = [shared]
    if not all(isinstance(each, dict) for each in shared):
        raise InputError(f"<< takes a mapping or a list of them, got another value in {_line(node)}.")
    return dict(ChainMap(own, *shared))


def _line(node: yaml.Node) -> str:
    return f"line {node.start_mark.line + 1}"
