"""How each kind of key is laid out in Arrow, in both directions."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from batchwire.batch import nest
from batchwire.dtypes import carrier
from batchwire.errors import FormatError
from batchwire.native.refs import StoredImage
from batchwire.schema import Key, Spec

_IMAGE_NUMBERS = {
    "height": pa.int32(),
    "width": pa.int32(),
    "encoding": pa.uint8(),
    "orientation": pa.uint8(),
}
_IMAGE = pa.struct({"bytes": pa.large_binary(), **_IMAGE_NUMBERS})
_OBJECTS = {"text": pa.large_string(), "bytes": pa.large_binary(), "json": pa.json_(pa.large_string())}


def _array_type(spec: Spec) -> pa.DataType:
    if spec.dtype == torch.bool:
        if not spec.shape:
            return pa.bool8()
        element, shape = pa.uint8(), spec.dims
    elif spec.dtype.is_complex:
        element, shape = pa.from_numpy_dtype(carrier(spec.dtype.to_real())), (*spec.dims, 2)
    else:
        element, shape = pa.from_numpy_dtype(carrier(spec.dtype)), spec.dims
    return pa.fixed_shape_tensor(element, shape) if shape else element


def _leaf_type(spec: Spec) -> pa.DataType:
    if spec.is_object:
        return _OBJECTS[spec.kind]
    if spec.is_padded:
        return pa.large_list(_array_type(_item(spec)))
    return _IMAGE if spec.is_picture else _array_type(spec)


def _item(spec: Spec) -> Spec:
    return Spec("array", spec.dtype, spec.dims)


def _node_type(node: Any) -> pa.DataType:
    if isinstance(node, Spec):
        return _leaf_type(node)
    return pa.struct({name: _node_type(child) for name, child in node.items()})


def arrow_schema(specs: Mapping[Key, Spec]) -> pa.Schema:
    """A column for each top-level key. Nested keys are structs."""
    return pa.schema(_node_type(nest(specs)))


def plain_column(spec: Spec, values: Sequence[bytes]) -> pa.Array:
    """Anything but images and masks, from the bytes of each value."""
    data = b"".join(values)
    if spec.kind == "array":
        return array_column(spec, data, len(values))
    offsets = np.cumsum([0, *map(len, values)], dtype=np.int64)
    if spec.is_object:
        return pa.Array.from_buffers(_leaf_type(spec), len(values), [None, pa.py_buffer(offsets), pa.py_buffer(data)])
    items = array_column(_item(spec), data, len(data) // spec.nbytes)
    return pa.LargeListArray.from_arrays(pa.array(offsets // spec.nbytes), items)


def array_column(spec: Spec, data: Any, rows: int) -> pa.Array:
    """Arrays, from one buffer in which they lie one after another."""
    kind, buffers = _array_type(spec), [None, pa.py_buffer(data)]
    if not isinstance(kind, pa.FixedShapeTensorType):
        return pa.Array.from_buffers(kind, rows, buffers)
    elements = pa.Array.from_buffers(kind.value_type, rows * math.prod(kind.shape), buffers)
    lists = pa.Array.from_buffers(kind.storage_type, rows, [None], children=[elements])
    return pa.ExtensionArray.from_storage(kind, lists)


def image_column(images: Sequence[StoredImage]) -> pa.Array:
    offsets = np.cumsum([0, *(len(image.data) for image in images)], dtype=np.int64)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(np.concatenate([image.data for image in images]))]
    data = pa.Array.from_buffers(pa.large_binary(), len(images), buffers)
    numbers = (pa.array([getattr(image, name) for image in images], kind) for name, kind in _IMAGE_NUMBERS.items())
    return pa.StructArray.from_arrays([data, *numbers], fields=list(_IMAGE))


def record_batch(columns: Mapping[Key, pa.Array]) -> pa.RecordBatch:
    def join(node: Any) -> pa.Array:
        if not isinstance(node, dict):
            return node
        return pa.StructArray.from_arrays([join(child) for child in node.values()], names=list(node))

    return pa.RecordBatch.from_struct_array(join(nest(columns)))


def column_of(batch: pa.RecordBatch, key: Key) -> pa.Array:
    column = _whole(batch.column(key[0]))
    for name in key[1:]:
        column = _whole(column.field(name))
    return column


def locate(column: pa.Array, spec: Spec) -> list[int]:
    """Where the values lie in a column that has been validated and is of the right type.

    For an array, the address of its values. For a ragged key or boxes, the address and number of the items, and the
    address of their 64-bit offsets. For text, bytes and JSON the same, with bytes for items. For an image or a mask
    the same, and then the addresses of the heights, widths, encodings and orientations.
    """
    if spec.kind == "array":
        if isinstance(column, pa.FixedShapeTensorArray):
            column = _whole(column.storage.values)
        return [_address(column.buffers()[1])]
    if spec.is_padded:
        items = _whole(column.values)
        return [*locate(items, _item(spec)), len(items), _address(column.buffers()[1])]
    _, offsets, data = (column if spec.is_object else _whole(column.field("bytes"))).buffers()
    numbers = [] if spec.is_object else [_whole(column.field(name)).buffers()[1] for name in _IMAGE_NUMBERS]
    return [_address(data), 0 if data is None else data.size, *map(_address, (offsets, *numbers))]


def _whole(column: pa.Array) -> pa.Array:
    if column.null_count or column.offset:
        raise FormatError("a column has missing values")
    return column


def _address(buffer: pa.Buffer | None) -> int:
    return 0 if buffer is None else int(buffer.address)
