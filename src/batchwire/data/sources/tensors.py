"""The source for a TensorDict, in memory or memory-mapped."""

import contextlib
import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.utils import is_non_tensor

from batchwire.data.samples import flatten
from batchwire.data.source import Source, spread_rows
from batchwire.data.sources.anchors import anchor_of, anchored
from batchwire.dtypes import fits_storage, has_data, to_numpy
from batchwire.errors import SchemaError
from batchwire.fields.bytes import BYTES
from batchwire.fields.encoder import Encoder
from batchwire.fields.json import JSON, Json
from batchwire.fields.meaning import meaning_of
from batchwire.fields.table import layout_of
from batchwire.fields.text import TEXT
from batchwire.native.in_place import Strided
from batchwire.native.jit import Ints
from batchwire.native.refs import Refs, object_refs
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
        self._open_loops: list[object] = []
        arrays = {
            key: Spec("array", leaf.dtype, tuple(leaf.shape[1:]), meaning=meaning_of(leaves[key]))
            for key, leaf in self._leaves.items()
        }
        self.specs = {key: arrays.get(key) or self._objects[key][0] for key in leaves}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_open_loops": []}

    def __len__(self) -> int:
        return self._length

    def read(self, rows: Ints, keys: Iterable[Key]) -> dict[Key, Refs]:
        return {key: self._refs(rows, key) for key in keys}

    def _refs(self, rows: Ints, key: Key) -> Refs:
        if key in self._objects:
            spec, values = self._objects[key]
            return layout_of(spec).refs_of_stored(values[rows].tolist()) if spec == JSON else Refs(values[rows], None)
        # The caller may change the leaf at any time, so its address is taken first, and checked after.
        leaf = self._leaves[key]
        loops, storage = set(self._open_loops), leaf.untyped_storage()
        anchor, strided = anchor_of(storage), Strided.of_tensor(leaf)
        if leaf.shape != (self._length, *self.specs[key].shape) or leaf.dtype != self.specs[key].dtype:
            raise SchemaError(f"{key_name(key)} changed shape or dtype after it was opened. Open it again")
        if not _has_plain_rows(leaf):
            raise SchemaError(f"{key_name(key)} changed its layout in memory after it was opened. Open it again")
        if leaf.untyped_storage() is not storage or (anchor is None and not loops.isdisjoint(self._open_loops)):
            raise SchemaError(f"{key_name(key)} was given another storage during a loop. Do that between loops")
        if not fits_storage(leaf):
            raise SchemaError(f"{key_name(key)} lost its values when its storage was resized. Open other data")
        return strided.refs(rows, (storage, anchor))

    @contextlib.contextmanager
    def looping(self, scattered: bool) -> Iterator[None]:
        with contextlib.ExitStack() as loop:
            for leaf in self._leaves.values():
                loop.enter_context(anchored(leaf.untyped_storage()))
            self._open_loops.append(loop)
            loop.callback(self._open_loops.remove, loop)
            yield

    def identity(self) -> bytes:
        digest = hashlib.sha256()
        rows = spread_rows(len(self), _ROWS_TO_IDENTIFY)
        for key, refs in self.read(rows, self.specs).items():
            if key in self._objects:
                digest.update(ascii(refs.table.tolist()).encode())
            else:
                for at in range(len(rows)):  # One at a time, since a row may be large.
                    digest.update(to_numpy(layout_of(self.specs[key]).value(refs, at)).tobytes())
        return digest.digest()


def _objects(key: Key, leaf: Any) -> tuple[Spec, np.ndarray]:
    """Keeps strings and bytes as they are, and other values as JSON, so that no two batches share a list or a dict."""
    values = leaf.tolist()
    for spec, kind in ((TEXT, str), (BYTES, bytes)):
        if all(isinstance(value, kind) for value in values):
            return spec, object_refs(values).table
    try:
        return JSON, object_refs(map(Encoder(Json()).capture, values)).table
    except ValueError as error:
        raise SchemaError(
            f"{key_name(key)} is neither a tensor nor a string, bytes or JSON per row ({error}). "
            "Leave it out with td.exclude(...)"
        ) from None


def _has_plain_rows(leaf: torch.Tensor) -> bool:
    """Whether each row lies in host memory as it will in a batch.

    Workers ask this for every chunk, so it avoids the methods that let go of the GIL, such as indexing.
    """
    wanted = 1
    for side, stride in zip(leaf.shape[:0:-1], leaf.stride()[:0:-1], strict=True):
        if side > 1 and stride != wanted and leaf.numel():
            return False
        wanted *= side
    return leaf.is_cpu and not (leaf.dtype.is_complex and leaf.is_conj())


def _readable(key: Key, leaf: object) -> torch.Tensor:
    if not isinstance(leaf, torch.Tensor) or not has_data(leaf) or not fits_storage(leaf):
        raise SchemaError(f"{key_name(key)} is not a dense tensor with data. Leave it out with td.exclude(...)")
    # A leaf that is fine as it is must stay the same object, so that a mapped one pickles as its file name.
    if leaf.requires_grad or leaf.is_conj() or leaf.is_neg() or not leaf.is_cpu:
        leaf = leaf.detach().cpu().resolve_conj().resolve_neg()
    return leaf if _has_plain_rows(leaf) else leaf.contiguous()
