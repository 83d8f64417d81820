"""What `batchwire.open` returns."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase, lazy_stack

from batchwire.arguments import Checks
from batchwire.batch import Leaves, to_tensordict
from batchwire.data import scans
from batchwire.data.origins import remember
from batchwire.data.source import Source
from batchwire.data.splits import split_rows
from batchwire.data.views.combined import Combined
from batchwire.data.views.renamed import Renamed
from batchwire.data.views.sequences import Rules, Sequences
from batchwire.data.views.view import Selection
from batchwire.data.views.windows import Request, Windows, episode_bounds
from batchwire.dtypes import DTypeLike, as_dtype
from batchwire.errors import SchemaError
from batchwire.fields.table import layout_of
from batchwire.native.jit import Ints
from batchwire.schema import (
    Key,
    KeyLike,
    Schema,
    as_key,
    as_keys,
    check_length_keys,
    key_name,
    key_names,
    keys_under,
    length_key,
)


class Dataset(torch.utils.data.Dataset[TensorDictBase]):
    """Rows that can be read in any order. Get one from `batchwire.open`, `write` or `mix`: do not call or subclass it.

    `ds[3]` is a TensorDict of batch size `[]`, and `ds[[5, 1]]` or `ds[:2]` one of batch size `[2]`. Images
    are `[C, H, W]`, and rows whose images differ in size come as a lazy stack. One row's ragged keys and boxes have
    no padding. Those of several rows are padded as in a batch, and `k + "_length"` has the lengths of key `k`.

    `ds["label"]` is one key of all rows, as a tensor. Text, bytes, JSON and images of several sizes come as a list.

    `select`, `split`, `rename`, `combine`, `windows` and `pack_sequences` give *views*: datasets that copy no data,
    and keep the fields and the class names.

    >>> import batchwire as bw
    >>> ds = bw.open(TensorDict({"x": torch.arange(6.0), "y": torch.arange(6) % 2}, [6]))
    >>> odd = ds.select(ds["y"] == 1).rename({"x": "value"})
    >>> odd["value"], odd.stats("value")["mean"]
    (tensor([1., 3., 5.]), tensor(3.))
    >>> [part["y"].sum().item() for part in ds.split([4, 2], stratify="y")]
    [2, 1]
    """

    def __init__(self, source: Source) -> None:
        if not isinstance(source, Source):
            raise TypeError("batchwire.Dataset is not called directly. Call batchwire.open(data), which returns one")
        self._source = source

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if not cls.__module__.startswith("batchwire."):  # A loader would read the source, and never its `__getitem__`.
            raise TypeError(f"{cls.__name__} cannot derive from batchwire.Dataset. Derive from torch's Dataset instead")

    @property
    def schema(self) -> Schema:
        """Maps each key to its `kind`, `dtype` and `shape`."""
        return Schema(self._source.specs)

    @property
    def classes(self) -> list[str] | None:
        """The name of each label, if the data records them or `open` was given `classes=`."""
        return self._source.classes

    @property
    def skipped(self) -> list[str]:
        """A message for each row that `open(on_error="skip")` left out, naming its file and the reason."""
        return list(self._source.skipped)

    def __len__(self) -> int:
        return len(self._source)

    def __iter__(self) -> Iterator[TensorDictBase]:
        return (self[row] for row in range(len(self)))

    def __repr__(self) -> str:
        return f"Dataset({len(self)} rows, {self.schema})"

    def select(self, rows: Any) -> "Dataset":
        """A view of some rows.

        Args:
            rows: Row numbers, which may repeat and be in any order; a slice; or a boolean for each row.
        """
        chosen = rows.cpu().numpy() if isinstance(rows, torch.Tensor) else np.asarray(rows)
        if chosen.dtype == bool and chosen.shape != (len(self),):
            raise IndexError(f"select: the mask has shape {list(chosen.shape)}, but there are {len(self)} rows")
        if chosen.dtype.kind == "U":
            raise TypeError("select chooses rows. To choose keys, call batchwire.open(dataset, keys=...)")
        numbers = self._rows(np.flatnonzero(chosen) if chosen.dtype == bool else rows)
        return Dataset(Selection(self._source, numbers.ravel()))

    def split(
        self, sizes: Sequence[float], *, seed: int = 0, stratify: KeyLike | None = None, by: KeyLike | None = None
    ) -> list["Dataset"]:
        """Views that share out the rows at random. Each keeps the order that its rows have here.

        Args:
            sizes: Fractions that sum to 1, or counts that sum to the number of rows.
            seed: Picks the split, which is then the same on every rank and machine.
            stratify: A key, such as the label, each of whose values is shared out in the same proportions.
            by: A key, such as an episode or a patient. Rows that share it stay together, and `sizes` counts groups.
        """
        strata, groups = (
            None if key is None else scans.group_numbers(self._source, self._leaf(key, name))
            for name, key in (("stratify=", stratify), ("by=", by))
        )
        return [Dataset(Selection(self._source, rows)) for rows in split_rows(len(self), sizes, seed, strata, groups)]

    def rename(self, keys: Mapping[KeyLike, KeyLike]) -> "Dataset":
        """A view with other keys.

        Args:
            keys: The new name of each key that changes. A key takes all that is nested under it along.
        """
        if not isinstance(keys, Mapping):
            raise Checks("rename").refusal("keys", 'a dict of old and new names, such as {"jpg": "image"}', keys)
        return Dataset(Renamed(self._source, {as_key(old): as_key(new) for old, new in keys.items()}))

    def combine(self, vectors: Mapping[KeyLike, Sequence[KeyLike]], dtype: DTypeLike | None = None) -> "Dataset":
        """A view in which several keys, such as a table's features, are one vector.

        Args:
            vectors: For each new key, the numbers and arrays that it replaces. They are flattened and joined in order.
            dtype: What to cast them to. Floats may round, and any other value that it cannot hold is an error. By
                default, the dtype that NumPy would promote them to.
        """
        if not isinstance(vectors, Mapping):
            raise Checks("combine").refusal("vectors", 'a dict such as {"features": ["age", "weight"]}', vectors)
        members = {as_key(key): as_keys(names) for key, names in vectors.items()}
        return Dataset(Combined(self._source, members, None if dtype is None else as_dtype(dtype)))

    def windows(
        self,
        offsets: Mapping[KeyLike, Sequence[int]],
        episode: KeyLike | None = "episode_index",
        *,
        drop_first: int = 0,
        drop_last: int = 0,
    ) -> "Dataset":
        """A view in which some keys hold the rows before and after each row, such as the next 16 actions.

        A named key gains a first axis, with the rows at its offsets. Those are clamped to the row's episode, and
        `k + "_is_pad"` is True where they were. A window of images is a clip. Other keys are the row's own.

        Args:
            offsets: For each key, the distances in rows of this dataset. A key takes all that is nested under it along.
            episode: The key whose value an episode's rows share. They must be together, and in the order of time.
                With `None`, all rows are one episode.
            drop_first: Leaves out this many rows at the start of each episode. Other rows' windows still hold them.
            drop_last: The same at the end of each episode.

        >>> import batchwire as bw
        >>> ds = bw.open({"action": torch.arange(5), "episode_index": torch.tensor([0, 0, 0, 1, 1])})
        >>> row = ds.windows({"action": range(3)})[1]
        >>> row["action"], row["action_is_pad"]
        (tensor([1, 2, 2]), tensor([False, False,  True]))
        """
        request = Request.of(self._source.specs, offsets, drop_first, drop_last)
        if episode is None:
            return Dataset(Windows(self._source, request, np.unique([0, len(self)])))
        try:
            key = self._leaf(episode, "episode=")
        except SchemaError as error:
            raise SchemaError(f"{error}. If all the rows are one episode, pass episode=None") from None
        return Dataset(Windows(self._source, request, episode_bounds(self._source, key)))

    def pack_sequences(
        self,
        length: int,
        key: KeyLike = "input_ids",
        method: Literal["fit", "concat"] = "fit",
        pad_value: int = 0,
        *,
        separator: int | None = None,
        overflow: Literal["raise", "split", "cut"] = "raise",
        seed: int | None = None,
    ) -> "Dataset":
        """A view whose rows each hold several documents, for a causal language model. Each row here is a document.

        A packed row has `key`; `"position_ids"`, which restart at each document; and `"labels"`, which are not shifted,
        and are -100 at each document's first token and in the padding. All are int64 `[length]`. The labels are the
        dataset's own `"labels"`, or else the tokens. Other ragged keys go along, and must be as long as the tokens.
        `"attention_mask"` and keys that have no item for each token are left out.

        Args:
            length: The tokens in a row.
            key: The tokens, as a ragged key of integers.
            method: `"fit"` keeps documents whole, and pads the room that is left. `"concat"` joins them and cuts
                anywhere, so that only the last row has padding.
            pad_value: The token to pad with. A key that goes along is padded as its field says.
            separator: A token to put after each document that is not empty.
            overflow: What `"fit"` does with a document that is too long. `"split"` spreads it over several rows, and
                `"cut"` drops its end.
            seed: Picks another packing, which is the same on every rank and machine. Without one, `"concat"` keeps the
                documents in order.

        >>> import batchwire as bw
        >>> row = bw.open({"input_ids": [[5, 6, 7], [8, 9]]}).pack_sequences(6)[0]
        >>> row["input_ids"].tolist(), row["position_ids"].tolist(), row["labels"].tolist()
        ([5, 6, 7, 8, 9, 0], [0, 1, 2, 0, 1, 0], [-100, 6, 7, -100, 9, -100])
        """
        rules = Rules(length, self._leaf(key, "pack_sequences: key="), method, pad_value, separator, overflow, seed)
        return Dataset(Sequences(self._source, rules.checked()))

    def stats(self, key: KeyLike) -> TensorDict:
        """Reads one key of all rows, and returns its `"mean"`, `"std"`, `"min"` and `"max"`.

        Each has the shape of an array, or of one item of a ragged key. An image's have a number for each channel, and
        count pixels from 0 to 1, as `Normalize` does. NaN is passed over, and `"std"` divides by the number of values.
        They are float32, or float64 where the key's numbers need it.

        A LeRobot dataset gives the statistics that it has recorded, and reads nothing. A view of some of its rows
        computes its own.
        """
        found = scans.statistics(self._source, self._leaf(key, "stats"))
        return to_tensordict({(name,): value for name, value in found.items()}, ())

    def _leaf(self, key: KeyLike, argument: str) -> Key:
        leaves = keys_under(as_key(key), self._source.specs, argument)
        if leaves != [as_key(key)]:
            raise SchemaError(
                f"{argument} names {key_name(as_key(key))}, which holds {key_names(leaves)}. Name one of them"
            )
        return leaves[0]

    def _rows(self, index: Any) -> Ints:
        return as_rows(np.arange(*index.indices(len(self))) if isinstance(index, slice) else index, len(self))

    def _column(self, key: KeyLike) -> Any:
        for padded, spec in self._source.specs.items():
            is_length = as_key(key) == length_key(padded) and layout_of(spec).has_lengths
            if is_length and as_key(key) not in self._source.specs:
                return torch.from_numpy(scans.lengths(self._source, padded))
        return scans.column(self._source, self._leaf(key, "the index"))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str) or (isinstance(index, tuple) and index and isinstance(index[0], str)):
            return self._column(index)
        rows = self._rows(index)
        if rows.ndim == 0:
            sample = self._sample(int(rows))
            remember(sample, self._source)
            return to_tensordict(sample, ())
        layouts = {key: layout_of(spec) for key, spec in self._source.specs.items()}
        check_length_keys(layouts, [key for key, layout in layouts.items() if layout.has_lengths])
        columns = scans.naming_faults(self._source, rows, self._columns)
        if any(layout.has_size and isinstance(columns[key], list) for key, layout in layouts.items()):
            samples = ({key: column[at] for key, column in columns.items()} for at in range(len(rows)))
            return lazy_stack([to_tensordict(sample, ()) for sample in samples])
        return to_tensordict(columns, rows.shape)

    def _sample(self, row: int) -> Leaves:
        specs, refs = self._source.specs, self._source.read_one(row, self._source.specs)
        with self._source.naming(row):
            return {key: layout_of(spec).decoded(refs[key]) for key, spec in specs.items()}

    def _columns(self, rows: Ints) -> Leaves:
        """Each key's values, and then the lengths of the padded keys. Pictures of several sizes are a list."""
        layouts = {key: layout_of(spec) for key, spec in self._source.specs.items()}
        refs = self._source.read(rows, layouts) if len(rows) else {key: layouts[key].no_refs() for key in layouts}
        columns = {key: layout.gather(refs[key]) for key, layout in layouts.items()}
        padded = (key for key, layout in layouts.items() if layout.has_lengths)
        return columns | {length_key(key): torch.from_numpy(refs[key].table["count"].copy()) for key in padded}


def source_of(dataset: Dataset) -> Source:
    return dataset._source


def as_rows(index: Any, length: int) -> Ints:
    """Turns an integer or a list of them into row numbers in range. Negative ones count from the end."""
    rows = index.cpu().numpy() if isinstance(index, torch.Tensor) else np.asarray(index)
    if rows.ndim > 1 or (rows.size and rows.dtype.kind not in "iu"):
        raise TypeError(f"rows are chosen by an integer or a list of integers, not {repr(index)[:60]}")
    outside = rows[(rows < -length) | (rows >= length)]
    if outside.size:
        raise IndexError(f"row {outside[0]} is outside the dataset's {length} rows")
    rows = rows.astype(np.int64)
    return np.where(rows < 0, rows + length, rows)
