"""What stands in for the values that a column lacks."""

import math
from typing import Any

import numpy as np
import torch

from batchwire.data.sources.columns import Column, is_among
from batchwire.data.sources.options import Options
from batchwire.dtypes import dtype_name, holds
from batchwire.errors import SchemaError
from batchwire.fields.audio import Audio
from batchwire.fields.encoder import Encoder
from batchwire.fields.json import Json
from batchwire.fields.padded import PaddedField
from batchwire.fields.table import field_of, layout_of
from batchwire.native.jit import Ints
from batchwire.native.refs import Refs
from batchwire.schema import Key, Spec

NO_FILL = object()
"""The fill of a key whose missing values are errors. `None` cannot say that, since it is a value of JSON."""


def number_fill(key: Key, dtype: torch.dtype, options: Options) -> float | None:
    """What stands in for one number that is null, alone or in a list."""
    given = options.fill.get(key)
    if isinstance(given, int | float):
        if not holds(dtype, given):
            raise SchemaError(f"{dtype_name(dtype)} cannot hold the fill {given!r}. Choose another").at(key=key)
        return given
    return math.nan if dtype.is_floating_point and not options.skips else None


def row_fill(key: Key, spec: Spec | None, options: Options) -> Any:
    """What stands in for a whole row that is null. `spec` is `None` if the column has no value to tell it."""
    given, field = options.fill.get(key, NO_FILL), options.field(key)
    is_for_items = isinstance(given, int | float) and spec is not None and layout_of(spec).has_lengths
    if (given is not NO_FILL and not is_for_items) or (given is NO_FILL and options.skips):
        return given
    if isinstance(field, PaddedField) and not isinstance(field, Audio):  # A file that is missing is not silence.
        return []
    if isinstance(field, Json) or (spec and field_of(spec) is Json):
        return None
    return math.nan if spec and layout_of(spec).is_fixed and spec.dtype.is_floating_point else NO_FILL


def filled(key: Key, column: Column, rows: Ints, fill: Any) -> Column:
    """The column with `fill` in these of its missing rows. A number fills a whole array."""
    if fill is NO_FILL or not len(rows):
        return column
    spec, layout = column.spec, layout_of(column.spec)
    if layout.is_fixed and isinstance(fill, int | float) and holds(spec.dtype, fill):
        fill = torch.full(spec.dims, fill, dtype=spec.dtype, device="cpu")
    encoder = Encoder(field_of(spec).of_spec(spec))
    try:
        stored = encoder.encode([encoder.capture(fill)], verify=False)[0]
    except (ValueError, TypeError, OSError) as error:
        raise SchemaError(f"the fill does not fit: {error}").at(key=key) from error

    def refs(wanted: Ints) -> Refs:
        absent = is_among(wanted, rows)
        if not absent.any():
            return column.refs(wanted)
        fills = layout.refs_of_stored([stored] * int(absent.sum()))
        if absent.all():
            return fills
        present, table = column.refs(wanted[~absent]), np.empty(len(wanted), fills.table.dtype)
        table[absent], table[~absent] = fills.table, present.table
        return Refs(table, (fills.owner, present.owner))

    def file(row: int) -> object:
        return fill if is_among(row, rows) or column.file is None else column.file(row)

    return column._replace(refs=refs, missing=np.setdiff1d(column.missing, rows), file=file if column.file else None)
