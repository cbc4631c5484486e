"""Fields that are added to a record after runs have been stored without them."""

import dataclasses
from typing import Any, TypeVar

T = TypeVar("T")


def added(default: T) -> T:
    """Declare such a field. At its default it is not stored, and so changes no cache key."""
    return dataclasses.field(default=default, metadata={"added": True})


def is_stored(field: dataclasses.Field[Any], value: object) -> bool:
    return "added" not in field.metadata or value != field.default
