"""The view for `Dataset.pack_sequences`: rows of one length, each of which holds several documents."""

import contextlib
import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import NamedTuple, Self

import numpy as np
import torch

from batchwire.arguments import Checks
from batchwire.data import scans
from batchwire.data.class_names import holds_integers, keyed_names, names_in
from batchwire.data.source import ReadAhead, Source, spread_rows
from batchwire.data.views.packing import MOST_DOCUMENTS, Packing
from batchwire.data.views.token_keys import LABELS, MASK, POSITIONS
from batchwire.dtypes import carrier, to_numpy
from batchwire.errors import PlanError, SchemaError, sample_name
from batchwire.fields.ragged import Ragged
from batchwire.fields.table import field_of, layout_of
from batchwire.native.jit import Ints, Records
from batchwire.native.refs import RAGGED_REF, Refs, array_refs
from batchwire.native.segments import first_misfit, write_items, write_tokens
from batchwire.native.targets import aligned_bytes, array_targets
from batchwire.schema import Key, Spec, clash, key_name

_MOST_TOKENS = 1 << 24
_MASKS_TO_CHECK, _DOCUMENTS_TO_NAME = 64, 8
_LEAVE_OUT = "Leave it out with batchwire.open(dataset, keys=...)"
_TOKENISE = "Name the tokens with key=. If there are none yet, tokenise the text and write it as fields.Ragged()"


class Rules(NamedTuple):
    """The arguments of `Dataset.pack_sequences`."""

    length: int
    key: Key
    method: str
    pad_value: int
    separator: int | None
    overflow: str
    seed: int | None

    def checked(self) -> Self:
        check = Checks("pack_sequences", bits=63)
        if check.integer("length", self.length, 1) > _MOST_TOKENS:
            raise check.refusal("length", f"at most {_MOST_TOKENS:,}", self.length)
        method = check.choice("method", self.method, ["fit", "concat"])
        overflow = check.choice("overflow", self.overflow, ["raise", "split", "cut"])
        if method == "concat" and overflow == "cut":
            raise PlanError('pack_sequences: method="concat" keeps every token. For overflow="cut", use method="fit"')
        return self._replace(
            length=int(self.length),
            method=method,
            pad_value=check.integer("pad_value", self.pad_value, -(2**31)),
            separator=None if self.separator is None else check.integer("separator", self.separator, 0),
            overflow=overflow if method == "fit" else "split",
            seed=None if self.seed is None else check.integer("seed", self.seed, 0),
        )


class Sequences(Source):
    """Each row of `inner` is a document. The packing is planned here, and a row is put together when it is read."""

    def __init__(self, inner: Source, rules: Rules) -> None:
        self.inner, self._rules = inner, rules
        self.skipped, self.runs_python = inner.skipped, inner.runs_python
        packed = _packed_keys(inner, rules.key)
        self._made = (rules.key, POSITIONS, LABELS)
        self._labels = LABELS if LABELS in packed else rules.key
        along = {key: inner.specs[key] for key in packed if key not in self._made}
        self._blanks = {key: _blank(spec) for key, spec in along.items()}
        self._likes = [np.empty(0, carrier(inner.specs[key].dtype)) for key in (rules.key, self._labels)]
        self.specs = dict.fromkeys(self._made, Spec("array", torch.int64, (rules.length,))) | {
            key: Spec("array", spec.dtype, (rules.length, *_item_shape(spec)), meaning=spec.meaning)
            for key, spec in along.items()
        }
        self.classes, self.label_names = keyed_names(names_in(inner).by_key, packed)
        if len(inner) > MOST_DOCUMENTS:
            raise PlanError(f"pack_sequences takes at most {MOST_DOCUMENTS:,} documents. Pack them in parts")
        lengths, extra = _common_lengths(inner, packed), int(rules.separator is not None)
        if rules.overflow == "raise" and lengths.max(initial=0) + extra > rules.length:
            raise _too_long(inner, rules, lengths, extra)
        _check_unpadded(inner)
        self.packing = Packing.plan(lengths, rules.length, extra, rules.method, rules.overflow == "split", rules.seed)

    def __len__(self) -> int:
        return self.packing.rows

    def identity(self) -> bytes:
        """A source may know itself by a few samples, but any one length can change every row."""
        lengths = hashlib.sha256(self.packing.lengths.data).hexdigest()
        return json.dumps([self.inner.fingerprint(), lengths, self._rules]).encode()

    def inner_keys(self, keys: Iterable[Key]) -> list[Key]:
        sources = ((self._rules.key, self._labels) if key in self._made else (key,) for key in keys)
        return list(dict.fromkeys(key for some in sources for key in some))

    def read(self, rows: Ints, keys: Iterable[Key]) -> dict[Key, Refs]:
        arrays = {key: self._room(key, len(rows)) for key in keys}
        self.read_into(rows, {key: array_targets(array) for key, array in arrays.items()})
        return {key: array_refs(array) for key, array in arrays.items()}

    def reads_into(self, keys: Iterable[Key]) -> bool:
        return not self.runs_python

    def read_into(self, rows: Ints, targets: Mapping[Key, Records]) -> None:
        segments, documents = self.packing.segments(rows)
        refs = self.inner.read(documents, self.inner_keys(targets))
        tables = {key: self._checked_table(key, refs[key], segments, documents) for key in refs}
        if any(key in targets for key in self._made):
            unwanted = {key: self._room(key, len(rows)) for key in self._made if key not in targets}
            every = {**targets, **{key: array_targets(array) for key, array in unwanted.items()}}
            key, (token_like, label_like) = self._rules.key, self._likes
            write_tokens(
                segments,
                tables[key],
                token_like,
                tables[self._labels],
                label_like,
                self._rules.separator or 0,
                self._rules.pad_value,
                (every[key], every[POSITIONS], every[LABELS]),
            )
        for key, blank in self._blanks.items():
            if key in targets:
                write_items(segments, tables[key], blank, targets[key])

    def _room(self, key: Key, rows: int) -> np.ndarray:
        nbytes = self.specs[key].nbytes
        return aligned_bytes(rows * nbytes).reshape(rows, nbytes)

    def _checked_table(self, key: Key, refs: Refs, segments: Records, documents: Ints) -> Records:
        """The `RAGGED_REF` of each segment's document."""
        spec, table = self.inner.specs[key], refs.table
        if not spec.varies:
            table = np.empty(len(refs.table), RAGGED_REF)
            table["address"], table["count"] = refs.table, spec.dims[0]
        at = first_misfit(segments, table)
        if at >= 0:
            raise SchemaError(
                f"{self.inner.name(int(documents[at]))} had {segments[at]['length']} tokens when it was packed, and "
                f"now has {table[at]['count']}. Store the documents with batchwire.write, and pack those"
            ).at(key=key)
        return table

    def name(self, row: int) -> str:
        documents = self.packing.segments(np.array([row], np.int64))[1].tolist()
        names = list(map(self.inner.name, documents[:_DOCUMENTS_TO_NAME]))
        more = [f"and {len(documents) - len(names)} more"] if len(documents) > len(names) else []
        return f"{sample_name(row)} (packed from {', '.join(names + more)})"

    def stored_bytes(self) -> int | None:
        return self.inner.stored_bytes()

    @property
    def read_ahead(self) -> ReadAhead:
        return _Documents(self)

    def looping(self, scattered: bool) -> contextlib.AbstractContextManager[object]:
        return self.inner.looping(scattered)


class _Documents(ReadAhead):
    """Gets the documents of packed rows ready."""

    def __init__(self, view: Sequences) -> None:
        self._view, self._packing, self._inner = view, view.packing, view.inner.read_ahead

    def will_read(self, spans: Ints, keys: Iterable[Key]) -> None:
        self._inner.will_read(self._packing.document_spans(spans), self._view.inner_keys(keys))

    def done_with(self, spans: Ints, keys: Iterable[Key]) -> None:
        self._inner.done_with(self._packing.document_spans(spans), self._view.inner_keys(keys))

    def parts(self) -> Ints | None:
        """A part here begins with the block in which an inner part does. It weighs as much as all that it touches."""
        inner, packing = self._inner.parts(), self._packing
        if inner is None or not packing.rows:
            return None
        starts, offsets = np.cumsum([[0, 0], *inner], axis=0).T
        blocks = np.unique(packing.block_documents.searchsorted(starts, "right") - 1)
        documents, rows = packing.block_documents[blocks], np.diff(packing.block_places[blocks] // packing.width)
        firsts, ends = starts.searchsorted(documents[:-1], "right") - 1, starts.searchsorted(documents[1:])
        return np.column_stack([rows, offsets[ends] - offsets[firsts]]).compress(rows > 0, axis=0)

    def window_bytes(self) -> int:
        return self._inner.window_bytes()


def _packed_keys(source: Source, key: Key) -> list[Key]:
    """The tokens' key, and then those that have an item for each token.

    A table whose documents happen to be equally long has arrays for them, so arrays of that length count too.
    """
    specs = source.specs
    if key in (POSITIONS, LABELS, MASK):
        raise SchemaError(f"pack_sequences: {key_name(key)} cannot be the tokens. Give them another name with rename")
    for checked, fix in ((key, _TOKENISE), (LABELS, f"{_LEAVE_OUT}, or rename it")):
        spec = specs.get(checked)
        if spec is not None and not (_is_sequence(spec) and len(spec.shape) == 1 and holds_integers(spec)):
            raise SchemaError(f"pack_sequences: {key_name(checked)} is {spec}, not a sequence of integers. {fix}")
    alike = [
        other for other, spec in specs.items() if _is_sequence(spec) and spec.shape[0] in (None, specs[key].shape[0])
    ]
    packed = list(dict.fromkeys([key, *(other for other in specs if other in (*alike, LABELS) and other != MASK)]))
    for made in (POSITIONS, LABELS):
        taken = clash(made, [other for other in packed if other != LABELS])
        if taken is not None:
            raise SchemaError(
                f"pack_sequences makes {key_name(made)}, but the data has {key_name(taken)}. {_LEAVE_OUT}"
            )
    return packed


def _is_sequence(spec: Spec) -> bool:
    return field_of(spec) is Ragged or (layout_of(spec).is_fixed and bool(spec.shape) and spec.nbytes > 0)


def _item_shape(spec: Spec) -> tuple[int, ...]:
    return spec.dims if spec.varies else spec.dims[1:]


def _blank(spec: Spec) -> np.ndarray:
    """The bytes of one item of padding."""
    item = torch.full(_item_shape(spec), spec.pad_value, dtype=spec.dtype, device="cpu")
    return to_numpy(item).reshape(-1).view(np.uint8)


def _common_lengths(source: Source, keys: list[Key]) -> Ints:
    """The length of each document, which all the keys must agree on."""
    lengths = np.empty(len(source), np.int64)
    for rows, found in scans.each_length(source, [key for key in keys if source.specs[key].varies]):
        counts = {key: found[key] if key in found else source.specs[key].dims[0] for key in keys}
        lengths[rows] = counts[keys[0]]
        for key in keys[1:]:
            for at in np.flatnonzero(lengths[rows] != counts[key])[:1].tolist():
                row, count = rows.start + at, np.broadcast_to(counts[key], rows.stop - rows.start)[at]
                error = SchemaError(
                    f"it has {count} items, but {key_name(keys[0])} has {lengths[row]}, so it cannot be packed "
                    f"beside them. {_LEAVE_OUT}"
                )
                raise error.at(source.name(row), sample=row, key=key)
    return lengths


def _too_long(source: Source, rules: Rules, lengths: Ints, extra: int) -> Exception:
    are_long = lengths > max(rules.length - extra, 0)
    row, others = int(are_long.argmax()), np.count_nonzero(are_long) - 1
    error = SchemaError(
        f"it has {lengths[row]} tokens{' and a separator' * extra}, but a row holds {rules.length}"
        + f". {others} more are too long, up to {lengths.max()} tokens" * bool(others)
        + '. Pass overflow="split" to spread such documents over rows, or overflow="cut" to drop their ends'
    )
    return error.at(source.name(row), sample=row, key=rules.key)


def _check_unpadded(source: Source) -> None:
    """Packed rows have no attention mask, so any padding that a tokeniser added would be trained on."""
    if MASK not in source.specs or not _is_sequence(source.specs[MASK]):
        return
    # At a URL, rows that are far apart would each cost a download.
    is_remote = source.read_ahead.parts() is not None
    for row in spread_rows(min(len(source), _MASKS_TO_CHECK) if is_remote else len(source), _MASKS_TO_CHECK).tolist():
        if not layout_of(source.specs[MASK]).value(source.read_one(row, [MASK])[MASK]).bool().all():
            error = SchemaError("it marks padding, which would be packed as text. Tokenise without padding")
            raise error.at(source.name(row), sample=row, key=MASK)
