"""How a stored document is declared, written and read. The documents are in the two ``schema`` modules.

A dataclass is stored by its fields, and a schema says only where its keys differ from them. Renaming or
adding a field therefore changes what is stored, which the samples of each release in the tests catch.
"""

import json
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cache, cached_property, reduce
from types import GenericAlias, UnionType
from typing import Any, ClassVar, Generic, TypeVar, Union, get_args, get_origin, get_type_hints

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
    kind: Any = None


def field(attribute: str | None = None, *, version: int = 1, absent: object = None) -> Any:
    """Declare a key that fills an ``attribute`` of another name, or that a later ``version`` brought.

    Such a key reads as ``absent`` where a document lacks it, and is left out while it holds that value.
    """
    return Key(attribute, version, absent)


_SCHEMAS: dict[object, type["Stored"]] = {}


class Stored:
    """A JSON object that fills an ``of``. Its keys are its own annotations, and that dataclass's fields.

    Those that are ``dropped`` are passed over in old data, and never written. The fields of the dataclasses
    that are ``inlined`` are keys of this same object, which ``load`` and ``dump`` must then see to.
    """

    of: ClassVar[Callable[..., Any]]
    _dropped: ClassVar[tuple[str, ...]]
    _inlined: ClassVar[tuple[type, ...]]

    def __init_subclass__(
        cls, of: Callable[..., Any] = dict, dropped: tuple[str, ...] = (), inlined: tuple[type, ...] = ()
    ) -> None:
        cls.of, cls._dropped, cls._inlined, _SCHEMAS[of] = of, dropped, inlined, cls

    @classmethod
    @cache
    def stored_keys(cls) -> dict[str, Key]:
        """Return each key by its stored name, with its attribute and its type."""
        owners = [each for each in cls._inlined or [cls.of] if is_dataclass(each)]
        kinds = {each.name: get_type_hints(owner)[each.name] for owner in owners for each in fields(owner)}
        hints = get_type_hints(cls, include_extras=True)
        keys = dict.fromkeys(cls.__annotations__, Key())
        keys |= {name: each for name, each in vars(cls).items() if isinstance(each, Key)}
        taken = {*cls._dropped, *(each.attribute or name for name, each in keys.items())}
        # In the order of the fields, since some documents are hashed as they are written.
        keys = {name: Key() for name in kinds if name in keys or name not in taken} | keys
        return {
            name: replace(each, kind=_as_stored(hints.get(name) or kinds[each.attribute or name]))
            for name, each in keys.items()
        }

    @classmethod
    def load(cls, attributes: dict[str, Any]) -> Any:
        return cls.of(**attributes)

    @classmethod
    def dump(cls, value: Any) -> Mapping[str, Any]:
        """Return the attributes of a working value."""
        return dict(value) if cls.of is dict else vars(value)

    @classmethod
    def _read(cls, found: dict[str, Any]) -> Any:
        keys = cls.stored_keys()
        absent = {name: each.absent for name, each in keys.items() if each.version > 1}
        kept = {name: held for name, held in (absent | found).items() if name in keys}
        try:
            return cls.load({keys[name].attribute or name: held for name, held in kept.items()})
        except (LookupError, TypeError) as error:
            raise ValueError(f"a key is missing ({error})") from None

    @classmethod
    def _write(cls, value: Any) -> dict[str, Any]:
        attributes, written = cls.dump(value), {}
        if isinstance(value, Mapping) and (undeclared := value.keys() - cls.stored_keys().keys()):
            raise TypeError(f"{cls.__name__} declares no key for {sorted(undeclared)}")
        for name, each in cls.stored_keys().items():
            if (each.attribute or name) in attributes:
                held = attributes[each.attribute or name]
                if each.version == 1 or held != each.absent:
                    written[name] = held
        return written

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> Any:
        kinds = {name: each.kind for name, each in cls.stored_keys().items()}
        kinds |= dict.fromkeys(cls._dropped, Any)
        keys = {
            name: core_schema.typed_dict_field(handler.generate_schema(kind), required=False)
            for name, kind in kinds.items()
        }
        plain = core_schema.typed_dict_schema(keys, extra_behavior="forbid")
        writer = core_schema.plain_serializer_function_ser_schema(cls._write, return_schema=plain)
        return core_schema.no_info_after_validator_function(cls._read, plain, serialization=writer)


def schema_of(kind: type, dropped: tuple[str, ...] = ()) -> Any:
    """Declare that a dataclass is stored by its fields."""
    return type(kind.__name__, (Stored,), {"__module__": __name__}, of=kind, dropped=dropped)


def _as_stored(kind: Any) -> Any:
    """Return a type with each dataclass in it replaced by its schema."""
    if isinstance(kind, type) and is_dataclass(kind):
        return _SCHEMAS.get(kind) or schema_of(kind)
    origin, members = get_origin(kind), tuple(map(_as_stored, get_args(kind)))
    if origin in (Union, UnionType):
        return reduce(operator.or_, members)
    if origin in (tuple, list, dict, Mapping):
        return GenericAlias(dict if origin is Mapping else origin, members)
    return kind


@dataclass(frozen=True)
class Document(Generic[T]):
    """A kind of document, which ``holds`` a dataclass or what a schema fills.

    ``upgrade`` brings the JSON of an earlier format to today's keys, in place.
    """

    holds: type
    upgrade: Callable[[dict[str, Any]], None] | None = None

    @property
    def schema(self) -> Any:
        return _as_stored(self.holds)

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
                unknown = f"{what} holds {path}, which this release does not know."
                raise InputError(f"{unknown} {_UPGRADE}") from None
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
