"""The source for a TensorDict, in memory or memory-mapped."""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.utils import is_non_tensor

from batchwire.data.cells import Cells, object_cells
from batchwire.data.kinds.text import BYTES, JSON, TEXT, ObjectEncoder, parsed_cells
from batchwire.data.readers.columns import strided
from batchwire.data.samples import flatten
from batchwire.data.source import Source, gather, spread_rows
from batchwire.dtypes import has_data, to_numpy
from batchwire.errors import SchemaError
from batchwire.jit import Ints
from batchwire.schema import Key, Spec, key_name

_ROWS_TO_IDENTIFY = 64


class TensorSource(Source):
    """Rows run along the first batch dimension. Leaves are read in place where each row is contiguous."""

    def __init__(self, data: TensorDictBase) -> None:
        if not data.batch_dims:
            raise SchemaError("the TensorDict has batch size [], so it has no rows. Set td.batch_size = [rows]")
        self._length = data.batch_size[0]
        leaves = flatten(data)
        self._objects = {key: _objects(key, leaf) for key, leaf in leaves.items() if is_non_tensor(leaf)}
        self._leaves = {key: _readable(key, leaf) for key, leaf in leaves.items() if key not in self._objects}
        arrays = {key: Spec("array", leaf.dtype, tuple(leaf.shape[1:])) for key, leaf in self._leaves.items()}
        self.specs = {key: arrays.get(key) or self._objects[key][0] for key in leaves}

    def __len__(self) -> int:
        return self._length

    def read(self, rows: Ints, keys: Iterable[Key]) -> dict[Key, Cells]:
        return {key: self._cells(rows, key) for key in keys}

    def _cells(self, rows: Ints, key: Key) -> Cells:
        if key in self._objects:
            spec, values = self._objects[key]
            return parsed_cells(spec, values[rows]) if spec == JSON else Cells(values[rows], None)
        # The address is looked up on each read: sharing a tensor with another process moves its data.
        leaf = self._leaves[key]
        if leaf.shape != (self._length, *self.specs[key].shape) or leaf.dtype != self.specs[key].dtype:
            raise SchemaError(f"{key_name(key)} changed shape or dtype after it was opened. Open it again")
        return Cells(strided(leaf.data_ptr(), leaf.stride(0) * leaf.element_size(), rows), leaf)

    def identity(self) -> bytes:
        digest = hashlib.sha256()
        rows = spread_rows(len(self), _ROWS_TO_IDENTIFY)
        for key, cells in self.read(rows, self.specs).items():
            if key in self._objects:
                digest.update(ascii(cells.table.tolist()).encode())
            else:
                digest.update(to_numpy(gather(cells, self.specs[key])).tobytes())
        return digest.digest()


def _objects(key: Key, leaf: Any) -> tuple[Spec, np.ndarray]:
    """Strings and bytes as they are. Other values as JSON, so that no batch shares a list or a dict with another."""
    values = leaf.tolist()
    for spec, kind in ((TEXT, str), (BYTES, bytes)):
        if all(isinstance(value, kind) for value in values):
            return spec, object_cells(values).table
    try:
        return JSON, object_cells(map(ObjectEncoder(JSON).capture, values)).table
    except ValueError as error:
        raise SchemaError(
            f"{key_name(key)} is neither a tensor nor a string, bytes or JSON per row ({error}). "
            "Leave it out with td.exclude(...)"
        ) from None


def _readable(key: Key, leaf: object) -> torch.Tensor:
    if not isinstance(leaf, torch.Tensor) or not has_data(leaf):
        raise SchemaError(f"{key_name(key)} is not a dense tensor with data. Leave it out with td.exclude(...)")
    # A leaf that is fine as it is must stay the same object, so that a mapped one pickles as its file name.
    if leaf.requires_grad or leaf.is_conj() or leaf.is_neg() or not leaf.is_cpu:
        leaf = leaf.detach().cpu().resolve_conj().resolve_neg()
    return leaf if not len(leaf) or leaf[0].is_contiguous() else leaf.contiguous()
