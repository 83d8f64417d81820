"""The base of FFCV's fields."""

from typing import Any

from batchwire.errors import SchemaError
from batchwire.fields.base import Field as NativeField

INSTEAD = (
    "Store it with batchwire.write, as one of batchwire.fields: Array, Ragged, Image, Mask, Boxes, Text, Bytes or Json"
)
_FFCV_METHODS = ("encode", "to_binary", "get_decoder_class")


class Field:
    """The base of the built-in fields. A writer refuses one with code of its own."""

    def _native(self) -> NativeField:
        raise SchemaError(f"a custom FFCV Field cannot be written here. {INSTEAD}")

    def _prepared(self, value: Any, row: int) -> object:
        """The value as the native field takes it. This runs in the writer's workers."""
        return value


def native_field(field: object) -> NativeField:
    if not isinstance(field, Field):
        raise SchemaError(f"{field!r} is not a field of batchwire.ffcv.fields, such as IntField(). {INSTEAD}")
    is_custom = any(hasattr(field, name) for name in _FFCV_METHODS)
    return (Field if is_custom else type(field))._native(field)
