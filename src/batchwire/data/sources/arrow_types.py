"""What Arrow's many types amount to."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from batchwire.errors import FormatError, SchemaError
from batchwire.schema import quote

types = pa.types

_EXTENSION, _PARAMETERS = b"ARROW:extension:name", b"ARROW:extension:metadata"
_MOST_PARAMETER_BYTES = 256


def plain(array: pa.Array) -> pa.Array:
    """The array without its extension type or dictionary."""
    while isinstance(array, pa.ExtensionArray | pa.DictionaryArray):
        array = array.storage if isinstance(array, pa.ExtensionArray) else array.dictionary_decode()
    return array


def plain_type(kind: pa.DataType) -> pa.DataType:
    while isinstance(kind, pa.BaseExtensionType | pa.DictionaryType):
        kind = kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind.value_type
    return kind


def is_list(kind: pa.DataType) -> bool:
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def is_bytes(kind: pa.DataType) -> bool:
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view()) or types.is_fixed_size_binary(kind)


def is_file(kind: pa.DataType) -> bool:
    """Whether this is the struct in which Hugging Face stores images, audio and the like."""
    return types.is_struct(kind) and sorted(kind.names) == ["bytes", "path"]


def is_file_list(kind: pa.DataType) -> bool:
    return is_list(kind) and is_file(kind.value_type)


def number_dtype(kind: pa.DataType) -> np.dtype[Any] | None:
    """The dtype of a number, or of lists of them at any depth. A date or a time is the count that Arrow holds."""
    if isinstance(kind, pa.FixedShapeTensorType) and (kind.permutation or []) != sorted(kind.permutation or []):
        return None
    if kind == pa.bool8() or types.is_boolean(plain_type(kind)):
        return np.dtype(bool)
    kind = plain_type(kind)
    if is_list(kind):
        return number_dtype(kind.value_type)
    if types.is_integer(kind) or types.is_floating(kind):
        letter = "f" if types.is_floating(kind) else "i" if types.is_signed_integer(kind) else "u"
        return np.dtype(f"{letter}{kind.byte_width}")
    return np.dtype(f"i{kind.byte_width}") if types.is_temporal(kind) and not types.is_interval(kind) else None


def meaning(kind: pa.DataType, metadata: Mapping[bytes, bytes] | None = None) -> str | None:
    """What the integers of a column count, at any depth of lists. `metadata` is that of the column's field.

    An extension type that no library has registered in this process shows only there.
    """
    if isinstance(kind, pa.ExtensionType):
        metadata = {_EXTENSION: kind.extension_name.encode(), _PARAMETERS: kind.__arrow_ext_serialize__()}
    if metadata and metadata.get(_EXTENSION) == b"pandas.period":
        return f"period[{_frequency(metadata.get(_PARAMETERS, b''))}]"
    kind = plain_type(kind)
    if is_list(kind):
        return meaning(kind.value_type, kind.value_field.metadata)
    if types.is_timestamp(kind):  # Arrow counts from the epoch in UTC, whichever zone it names.
        return f"timestamp[{kind.unit}{', UTC' if kind.tz else ''}]"
    if types.is_temporal(kind):
        return str(kind)
    return "integer" if kind in (pa.int32(), pa.int64()) else None  # No time has another dtype.


def _frequency(parameters: bytes) -> object:
    try:
        return json.loads(parameters[:_MOST_PARAMETER_BYTES])["freq"]
    except (ValueError, TypeError, KeyError):
        raise FormatError("it is damaged: a column of pandas periods has no frequency") from None


def fits_json(kind: pa.DataType) -> bool:
    if isinstance(kind, pa.FixedShapeTensorType | pa.UuidType):
        return False
    kind = plain_type(kind)
    if is_list(kind):
        return fits_json(kind.value_type)
    if types.is_struct(kind):
        return all(fits_json(field.type) for field in kind)
    return is_text(kind) or any(
        test(kind) for test in (types.is_integer, types.is_floating, types.is_boolean, types.is_null)
    )


def outline(kind: pa.DataType) -> str:
    """Text that is equal for types that read alike, such as `list<string>` and `large_list<large_string>`."""
    stored = plain_type(kind)
    if isinstance(kind, pa.FixedShapeTensorType | pa.JsonType | pa.Bool8Type):
        return str(kind)
    if is_list(stored):
        return f"list<{outline(stored.value_type)}>"
    if types.is_struct(stored):
        return f"struct<{', '.join(f'{field.name}: {outline(field.type)}' for field in stored)}>"
    return "string" if is_text(stored) else "binary" if is_bytes(stored) else str(stored)


def members(array: pa.Array) -> dict[str, pa.Array] | None:
    """The fields of a struct, or of a list of structs as lists. A null struct is null in each."""
    kind = array.type
    if types.is_struct(kind):
        return _fields(array)
    if not (types.is_list(kind) or types.is_large_list(kind)) or not types.is_struct(kind.value_type):
        return None
    list_of = pa.list_ if types.is_list(kind) else pa.large_list
    return {
        name: pa.Array.from_buffers(list_of(items.type), len(array), array.buffers()[:2], -1, array.offset, [items])
        for name, items in _fields(array.values).items()
    }


def _fields(struct: pa.StructArray) -> dict[str, pa.Array]:
    if len(set(struct.type.names)) < struct.type.num_fields:
        raise SchemaError(f"two fields of {quote(struct.type)} have one name")
    return dict(zip(struct.type.names, struct.flatten(), strict=True))
