"""How a stored document is declared, written and read. The documents are in the two ``schema`` modules.

A schema names each stored key and its type, apart from the working class that it fills. Renaming an
attribute therefore cannot change what is stored.
"""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Generic, TypeVar, get_type_hints

from pydantic import GetCoreSchemaHandler, TypeAdapter, ValidationError
from pydantic_core import core_schema

from mlflow_conformal import limits
from mlflow_conformal.errors import InputError

T = TypeVar("T")

# What this release writes. It reads every earlier format, and refuses a later one.
FORMAT = 3
_UPGRADE = "Upgrade mlflow-conformal."


@dataclass(frozen=True)
class Key:
    attribute: str | None = None
    version: int = 1
    absent: object = None


def field(attribute: str | None = None, *, version: int = 1, absent: object = None) -> Any:
    """Declare a key that fills an ``attribute`` of another name, or that a later ``version`` brought.

    Such a key reads as ``absent`` where a document lacks it, and is left out while it holds that value.
    """
    return Key(attribute, version, absent)


class Stored:
    """A JSON object. Its annotations are the keys, which fill an ``of``.

    The keys that are ``dropped`` are passed over in old data, and never written.
    """

    of: ClassVar[Callable[..., Any]]
    _keys: ClassVar[dict[str, Key]]
    _dropped: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls, of: Callable[..., Any] = dict, dropped: tuple[str, ...] = ()) -> None:
        cls.of, cls._dropped = of, dropped
        cls._keys = {name: vars(cls).get(name, Key()) for name in cls.__annotations__}

    @classmethod
    def load(cls, attributes: dict[str, Any]) -> Any:
        return cls.of(**attributes)

    @classmethod
    def dump(cls, value: Any) -> Mapping[str, Any]:
        """Return the attributes of a working value."""
        return dict(value) if cls.of is dict else vars(value)

    @classmethod
    def _read(cls, found: dict[str, Any]) -> Any:
        absent = {name: each.absent for name, each in cls._keys.items() if each.version > 1}
        kept = {name: held for name, held in (absent | found).items() if name in cls._keys}
        try:
            return cls.load({cls._keys[name].attribute or name: held for name, held in kept.items()})
        except (LookupError, TypeError) as error:
            raise ValueError(f"a key is missing ({error})") from None

    @classmethod
    def _write(cls, value: Any) -> dict[str, Any]:
        attributes, written = cls.dump(value), {}
        if isinstance(value, Mapping) and (undeclared := value.keys() - cls._keys.keys()):
            raise TypeError(f"{cls.__name__} declares no key for {sorted(undeclared)}")
        for name, each in cls._keys.items():
            if (each.attribute or name) in attributes:
                held = attributes[each.attribute or name]
                if each.version == 1 or held != each.absent:
                    written[name] = held
        return written

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> Any:
        types = get_type_hints(cls, include_extras=True) | dict.fromkeys(cls._dropped, Any)
        fields = {
            name: core_schema.typed_dict_field(handler.generate_schema(types[name]), required=False)
            for name in (*cls._keys, *cls._dropped)
        }
        plain = core_schema.typed_dict_schema(fields, extra_behavior="forbid")
        writer = core_schema.plain_serializer_function_ser_schema(cls._write, return_schema=plain)
        return core_schema.no_info_after_validator_function(cls._read, plain, serialization=writer)


@dataclass(frozen=True)
class Document(Generic[T]):
    """A kind of document. ``upgrade`` brings the JSON of an earlier format to today's keys, in place."""

    schema: type[Stored]
    upgrade: Callable[[dict[str, Any]], None] | None = None

    @cached_property
    def _adapter(self) -> TypeAdapter[Any]:
        return TypeAdapter(self.schema)

    def dump(self, value: T) -> dict[str, Any]:
        """Return a value in JSON's types."""
        return {"format_version": FORMAT, **self._adapter.dump_python(value, mode="json")}

    def write(self, value: T) -> str:
        return json.dumps(self.dump(value), allow_nan=False, separators=(",", ":"))

    def read(self, data: bytes | str, what: str) -> T:
        """Return what a document holds. ``what`` names it in messages."""
        content = read_json(data, what)
        if content.pop("format_version", 1) < FORMAT and self.upgrade:
            try:
                self.upgrade(content)
            except (LookupError, TypeError, AttributeError) as error:
                raise damaged(what, f"a key is missing or of the wrong type ({error})") from None
        try:
            value: T = self._adapter.validate_python(content)
        except ValidationError as error:
            fault = error.errors()[0]
            path = ".".join(map(str, fault["loc"]))
            # Reading on would drop the key at the next write.
            if fault["type"] == "extra_forbidden":
                raise InputError(
                    f"{what} holds {path}, which this release does not know. {_UPGRADE}"
                ) from None
            raise damaged(what, f"{path}: {fault['msg']}") from None
        return value


def read_json(data: bytes | str, what: str) -> dict[str, Any]:
    """Parse a stored JSON object, which may be damaged or come from a later release.

    >>> read_json(b'{"format_version": 1, "rows": 3}', "The record")["rows"]
    3
    """
    limits.enforce(len(data), limits.STORED_JSON_BYTES, "bytes in a stored file", f"{what} is not ours.")
    too_deep = damaged(what, f"its nesting is past the limit of {limits.NESTING} levels")
    try:
        document = json.loads(data, parse_constant=_finite, parse_float=_finite)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise damaged(what, f"it is not valid JSON ({error})") from error
    if _nested_too_deep(document):
        raise too_deep
    # Format 1 left its number unsaid in params and tags.
    version = document.get("format_version", 1) if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise damaged(what, "it has no format_version")
    if version > FORMAT:
        raise InputError(
            f"{what} has format_version {version}, newer than the {FORMAT} that this release reads. "
            f"{_UPGRADE}"
        )
    return dict(document)


def damaged(what: str, reason: str) -> InputError:
    return InputError(f"{what} is damaged: {reason}. Restore it from a backup, or write it again.")


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:20]} is not a finite number")
    return number


def _nested_too_deep(document: object) -> bool:
    layer = [document] if isinstance(document, dict | list) else []
    for _ in range(limits.NESTING):
        layer = [
            child
            for parent in layer
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
    return bool(layer)
