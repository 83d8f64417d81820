"""`batchwire.write`: packs samples into a dataset."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any, Literal

import torch
from tqdm.auto import tqdm

from batchwire.data import opening
from batchwire.data.dataset import Dataset, source_of
from batchwire.data.encoder import Captured, Field, SampleEncoder
from batchwire.data.samples import flatten
from batchwire.data.transaction import Transaction
from batchwire.errors import SchemaError
from batchwire.schema import Key, KeyLike, as_key, key_name
from batchwire.threads import ordered_map, thread_count

_GROUP_ROWS, _GROUP_BYTES = 1024, 2 << 20


def write(
    path: str | os.PathLike[str],
    samples: Any,
    fields: Mapping[KeyLike, Field] | None = None,
    *,
    names: Sequence[KeyLike] | None = None,
    mode: Literal["create", "overwrite"] = "create",
    num_workers: int | None = None,
    progress: bool = True,
) -> Dataset:
    """Packs samples into a dataset, in order and in bounded memory, and returns it opened.

    The dataset appears whole or not at all, and a write that fails leaves an existing one as it was.

    Args:
        path: The dataset's folder.
        samples: An iterable or map-style dataset of dicts, tuples or TensorDicts, which may be nested; or
            anything that `open` takes. It is read in the calling thread only.
        fields: How to store some of the keys. Other keys are inferred from the first sample: PIL images,
            paths and bytes are an `Image`, everything else an `Array`.
        names: The keys of tuples. By default, those of `fields` if it names every item, else "0", "1", ...
        mode: `"create"` refuses to replace a dataset, `"overwrite"` does replace it.
        num_workers: Threads that encode. By default one per usable core; 0 encodes in the calling thread.
        progress: Whether to show a progress bar on standard error.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     write(folder, ({"x": [i, 0.5], "y": i} for i in range(3)), progress=False)
    Dataset(3 rows, {"x": float64 [2], "y": int64 []})
    """
    if mode not in ("create", "overwrite"):
        raise ValueError(f'mode must be "create" or "overwrite", not {mode!r}')
    declared = _declared(fields or {})
    workers = thread_count(num_workers)
    keys = None if names is None else [as_key(name) for name in names]
    classes = None
    if opening.is_openable(samples):
        if keys is not None:
            raise SchemaError("an opened dataset has keys of its own. names= is for samples that are tuples")
        source = source_of(opening.open(samples))
        flat, total, classes = source.samples(), len(source), source.classes
    else:
        flat, total = _flat_samples(samples, keys, list(declared)), _length(samples)

    with Transaction(Path(path).absolute(), overwrite=mode == "overwrite") as transaction:
        first = next(flat, None)
        if first is None:
            raise SchemaError("there are no samples to write")
        encoder = SampleEncoder(first, declared)
        captured = itertools.starmap(encoder.capture, enumerate(itertools.chain([first], flat)))
        with (
            tqdm(total=total, desc="Packing", unit=" samples", disable=not progress) as bar,
            ordered_map(encoder.encode, _groups(captured), workers, ahead=2 * workers) as blocks,
        ):
            for block in blocks:
                transaction.add(block)
                bar.update(len(block))
        transaction.commit(encoder.specs(), classes)
    return opening.open(path)


def _declared(fields: Mapping[KeyLike, Field]) -> dict[Key, Field]:
    declared = {as_key(key): field for key, field in fields.items()}
    for key, field in declared.items():
        if not isinstance(field, Field):
            raise TypeError(f"fields[{key_name(key)}] must be such as fields.Array() or fields.Image(), not {field!r}")
    return declared


def _length(samples: Any) -> int | None:
    try:
        return len(samples)
    except TypeError:
        return None


def _flat_samples(samples: Any, names: list[Key] | None, declared: list[Key]) -> Iterator[dict[Key, object]]:
    if isinstance(samples, Mapping):
        raise TypeError("samples is one dict. Give a list of samples, or a TensorDict with a batch size")
    indexed = isinstance(samples, Sized) and hasattr(samples, "__getitem__")
    if indexed and not isinstance(samples, torch.utils.data.IterableDataset):
        # Iterating over a map-style dataset would take any IndexError inside it for the end.
        stream: Iterator[Any] = (samples[row] for row in range(len(samples)))
    else:
        stream = iter(samples)
    for row in itertools.count():
        try:
            sample = next(stream)
        except StopIteration:
            return
        except Exception as error:
            raise SchemaError(f"sample {row} could not be made: {type(error).__name__}: {error}") from error
        if row == 0 and names is None and _fields_name_items(sample, declared):
            names = declared
        try:
            flat = flatten(sample, names)
        except SchemaError as error:
            raise SchemaError(f"sample {row}: {error}") from None
        yield flat


def _fields_name_items(sample: object, declared: list[Key]) -> bool:
    if type(sample) not in (tuple, list):
        return False
    assert isinstance(sample, Sized)
    return len(sample) == len(declared) and not any(key[0].isdigit() for key in declared)


def _groups(samples: Iterable[Captured]) -> Iterator[list[Captured]]:
    group, nbytes = [], 0
    for sample in samples:
        group.append(sample)
        nbytes += sample.nbytes
        if len(group) >= _GROUP_ROWS or nbytes >= _GROUP_BYTES:
            yield group
            group, nbytes = [], 0
    if group:
        yield group
