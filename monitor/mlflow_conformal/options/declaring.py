"""How an option is declared, and how a group's options are listed."""

from collections.abc import Iterator
from dataclasses import MISSING, Field, field, fields, is_dataclass
from typing import Any


def option(
    default: Any, metavar: str | None, help: str, *, remedy: str = "", secret: bool = False, **bounds: float
) -> Any:
    """Declare an option. ``bounds`` are pydantic's, and ``remedy`` ends the message about a bad value."""
    about = {"metavar": metavar, "help": help, "remedy": remedy, "secret": secret, "bounds": bounds}
    if default is dict:
        return field(default_factory=dict, metadata=about)
    return field(default=default, metadata=about, repr=not secret)


def declared(group: Any) -> Iterator[Field[Any]]:
    """Yield each option of a group, and of the groups in it."""
    for each in fields(group):
        yield from declared(each.type) if is_dataclass(each.type) else [each]


def by_name(group: Any) -> dict[str, Any]:
    """Return the value of each option of a group, and of the groups in it."""
    values: dict[str, Any] = {}
    for each in fields(group):
        value = getattr(group, each.name)
        values |= by_name(value) if is_dataclass(each.type) else {each.name: value}
    return values


def is_required(each: Field[Any]) -> bool:
    return each.default is MISSING and each.default_factory is MISSING


def weight_option() -> Any:
    return option(
        None, "COL", "How many rows each row stands for, if they are sampled; or none.", min_length=1
    )
