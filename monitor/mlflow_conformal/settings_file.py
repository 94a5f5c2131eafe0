"""Settings from a YAML file."""

import os
from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from mlflow_conformal import limits
from mlflow_conformal.errors import InputError

_NULLS = ("", "~", "null", "Null", "NULL")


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
