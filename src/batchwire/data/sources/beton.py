"""The source for FFCV's `.beton` files, read in place."""

from pathlib import Path

import numpy as np

from batchwire.data.sources.beton_header import Field, Header, Type, array_type, read_header
from batchwire.data.sources.columns import (
    Column,
    ColumnSource,
    array_column,
    array_spec,
    copied_refs,
    object_column,
    table_column,
)
from batchwire.data.sources.files import map_file, naming_file, sampled_digest
from batchwire.data.sources.values import parse_json
from batchwire.errors import FormatError
from batchwire.fields.bytes import BYTES
from batchwire.fields.json import JSON
from batchwire.native.in_place import Scattered, place_images
from batchwire.native.jit import Bytes, Ints
from batchwire.native.refs import IMAGE_REF, RAW, UNCHECKED_JPEG, UPRIGHT, Refs
from batchwire.schema import Spec, as_key, quote

_JPEG_MODE, _RAW_MODE = 0, 1
# A JPEG spends at least a bit on each block of 64 pixels.
_MOST_PIXELS_PER_BYTE = 8 * 64


class BetonSource(ColumnSource):
    """Validates every pointer when it is opened, and keeps them, so that a read only picks rows."""

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        with naming_file(path):
            self._data = map_file(path)
            header = read_header(self._data)
            columns = {as_key(field.name): _column(self._data, header, field) for field in header.fields}
        super().__init__(len(header.rows), columns, (self._path,))

    def identity(self) -> bytes:
        return sampled_digest(self._data)

    def stored_bytes(self) -> int:
        return len(self._data)

    def name(self, row: int) -> str:
        return f"sample {row} (in {quote(self._path)})"


def _column(data: Bytes, header: Header, field: Field) -> Column:
    if field.type in (Type.FLOAT, Type.INT):
        return array_column(header.rows[field.name])
    if field.type in (Type.NDARRAY, Type.TENSOR):
        return _arrays(data, header, field)
    return _images(data, header, field) if field.type == Type.IMAGE else _blobs(data, header, field)


def _require(sound: np.ndarray, field: Field) -> None:
    if not sound.all():
        raise FormatError(
            f"it is damaged: {quote(field.name)} of sample {sound.argmin()} does not fit the allocation table"
        )


def _arrays(data: Bytes, header: Header, field: Field) -> Column:
    dtype, shape = array_type(field, len(data))
    spec, pointers = array_spec(dtype, shape), np.array(header.rows[field.name])
    if spec.nbytes:
        _require(header.allocations.sizes(pointers) == spec.nbytes, field)
    else:
        pointers[:] = 0
    place = Scattered.within([(data, pointers)], np.broadcast_to(spec.nbytes, len(pointers)))

    def swapped(rows: Ints) -> Refs:
        return copied_refs(np.array([np.ndarray(shape, dtype, data, at) for at in pointers[rows].tolist()]))

    column = table_column(spec, place.addresses, data) if dtype.isnative else Column(spec, swapped)
    return column._replace(place=place)


def _images(data: Bytes, header: Header, field: Field) -> Column:
    stored, refs = np.array(header.rows[field.name]), np.empty(len(header.rows), IMAGE_REF)
    refs["height"], refs["width"], refs["orientation"] = stored["height"], stored["width"], UPRIGHT
    lengths, pixels = header.allocations.sizes(stored["pointer"]), refs["height"] * refs["width"]
    raw = (stored["mode"] == _RAW_MODE) & (lengths == 3 * pixels)
    jpeg = (stored["mode"] == _JPEG_MODE) & (lengths * _MOST_PIXELS_PER_BYTE >= pixels)
    _require((raw | jpeg) & (pixels > 0), field)
    place = place_images(refs, data, stored["pointer"], lengths)
    refs["encoding"] = np.where(raw, RAW, UNCHECKED_JPEG)
    spec = Spec.of_images(3)
    if len(refs):
        ranks = pixels << 16 | refs["height"]  # By area and then by height, as `covering` orders them.
        spec = spec.covering(refs[["height", "width"]][[ranks.argmin(), ranks.argmax()]].tolist())
    return table_column(spec, refs, (data, refs))._replace(place=place)


def _blobs(data: Bytes, header: Header, field: Field) -> Column:
    pointers, sizes = (np.array(header.rows[field.name][name]) for name in ("pointer", "size"))
    _require((sizes == 0) | (sizes == header.allocations.sizes(pointers)), field)

    def blob(row: int) -> bytes:
        return data[pointers[row] :][: sizes[row]].tobytes()

    def parsed(row: int) -> object:
        return parse_json(blob(row).removesuffix(b"\0"))

    column = object_column(BYTES, blob) if field.type == Type.BYTES else object_column(JSON, parsed)
    return column._replace(place=Scattered.within([(data, pointers)], sizes))
