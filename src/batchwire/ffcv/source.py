"""Any source, with its values in FFCV's shapes."""

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from batchwire.data.costs import read_through
from batchwire.data.source import Source
from batchwire.data.sources.beton import BetonSource
from batchwire.data.sources.beton_header import read_header
from batchwire.data.sources.files import map_file
from batchwire.data.views.view import View
from batchwire.errors import FormatError
from batchwire.fields.table import layout_of
from batchwire.native.jit import Ints
from batchwire.native.refs import Refs, array_refs
from batchwire.schema import Key, Spec, key_name


def holds_bytes(spec: Spec) -> bool:
    return spec.kind in ("bytes", "json") or (spec.kind == "ragged" and spec.dtype == torch.uint8 and not spec.dims)


class Shaped(View):
    """Scalars are `[1]`. Bytes, and JSON as text that ends in a NUL, are uint8 arrays as long as the longest."""

    def __init__(self, source: Source, keys: Sequence[Key], path: object) -> None:
        super().__init__(source, keys=keys)
        self.stored = self.specs
        self._widths = {key: _longest(source, key, path) for key, spec in self.stored.items() if holds_bytes(spec)}
        self.specs = {key: replace(spec, shape=spec.shape or (1,)) for key, spec in self.stored.items()}
        self.specs |= {key: Spec("array", torch.uint8, (width,)) for key, width in self._widths.items()}

    def fingerprint(self) -> str:
        """Returns that of the data as stored, so that a `batchwire.Loader` can go on from this loader's state."""
        return self.inner.fingerprint()

    def read(self, rows: Ints, keys: Iterable[Key]) -> dict[Key, Refs]:
        refs = super().read(rows, keys)
        return refs | {key: self._padded(key, refs[key]) for key in self._widths if key in refs}

    def _padded(self, key: Key, refs: Refs) -> Refs:
        padded = np.zeros((len(refs.table), self._widths[key]), np.uint8)
        for row, payload in zip(padded, _payloads(refs, self.stored[key]), strict=True):
            if len(payload) > len(row):
                raise FormatError(f"{key_name(key)} has {len(payload)} bytes, but the longest had {len(row)}")
            row[: len(payload)] = np.frombuffer(payload, np.uint8)
        return array_refs(padded)


def _payloads(refs: Refs, spec: Spec) -> list[bytes | memoryview]:
    """Returns the bytes of each value."""
    layout = layout_of(replace(spec, pad_to=None))
    if layout.has_lengths:
        rows = layout.gather(refs).numpy()
        return [row[:count].data for row, count in zip(rows, refs.table["count"].tolist(), strict=True)]
    return [json.dumps(value).encode() + b"\0" if spec.kind == "json" else value for value in refs.table.tolist()]


def _longest(source: Source, key: Key, path: object) -> int:
    if isinstance(source, BetonSource) and isinstance(path, str | os.PathLike) and Path(path).is_file():
        return int(read_header(map_file(Path(path))).rows[key[0]]["size"].max(initial=0))  # It reads no value.
    spec, longest = source.specs[key], 0
    for some in read_through(source, np.arange(len(source)), [key]):
        refs = some[key]
        lengths = refs.table["count"].tolist() if layout_of(spec).has_lengths else map(len, _payloads(refs, spec))
        longest = max(longest, *lengths)
    return longest
