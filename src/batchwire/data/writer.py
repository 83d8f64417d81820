"""`batchwire.write`: packs samples into a dataset."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

from tqdm.auto import tqdm

from batchwire.data import opening
from batchwire.data.dataset import Dataset, source_of
from batchwire.data.encoder import Field, SampleEncoder, declared
from batchwire.data.image_field import expected_bytes
from batchwire.data.manifest import Manifest
from batchwire.data.parts import PART_BYTES
from batchwire.data.samples import classes_of, flatten, is_map_style, tuple_names
from batchwire.data.targets import reopen, target_of
from batchwire.data.transaction import begin
from batchwire.errors import SchemaError
from batchwire.schema import Key, KeyLike, Spec, as_key
from batchwire.threads import ordered_map, thread_count

_GROUP_ROWS, _GROUP_BYTES = 1024, 2 << 20


def write(
    path: str | os.PathLike[str],
    samples: Any,
    fields: Mapping[KeyLike, Field] | None = None,
    *,
    names: Sequence[KeyLike] | None = None,
    mode: Literal["create", "overwrite"] = "create",
    part_size: int = PART_BYTES,
    storage_options: Mapping[str, Any] | None = None,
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
            paths and bytes are an `Image`, strings `Text`, and everything else an `Array`.
        names: The keys of tuples. By default, those of `fields` if it names every item, else "0", "1", ...
        mode: `"create"` refuses to replace a dataset, `"overwrite"` does replace it.
        part_size: The bytes of values after which a new file is begun.
        storage_options: For a URL, the arguments of its fsspec file system.
        num_workers: Threads that encode. By default one per usable core; 0 encodes in the calling thread.
        progress: Whether to show a progress bar on standard error.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     write(folder, ({"x": [i, 0.5], "y": i} for i in range(3)), progress=False)
    Dataset(3 rows, {"x": float64 [2], "y": int64 []})
    """
    if mode not in ("create", "overwrite"):
        raise ValueError(f'mode must be "create" or "overwrite", not {mode!r}')
    given = declared(fields)
    workers = thread_count(num_workers)
    keys = None if names is None else [as_key(name) for name in names]
    total: int | None
    if opening.has_own_keys(samples):
        if keys is not None:
            raise SchemaError("an opened dataset has keys of its own. names= is for samples that are tuples")
        source = source_of(opening.open(samples))
        flat, total, classes = source.samples(), len(source), source.classes
    else:
        flat, total, classes = _flat_samples(samples, keys, list(given)), _length(samples), classes_of(samples)

    with begin(target_of(path, storage_options), mode, part_size) as transaction:
        first = next(flat, None)
        if first is None:
            raise SchemaError("there are no samples to write")
        encoder = SampleEncoder(first, given)
        groups, measured = _groups(encoder, itertools.chain([first], flat)), dict[Key, Spec]()
        with (
            tqdm(total=total, desc="Packing", unit=" samples", disable=not progress) as bar,
            ordered_map(encoder.encode, groups, workers, ahead=2 * workers) as blocks,
        ):
            for block in blocks:
                transaction.parts.add(block.rows)
                bar.update(len(block.rows))
                for key, sizes in block.sizes.items():
                    measured[key] = measured.get(key, encoder.encoders[key].spec).covering(sizes)
        specs = {key: measured.get(key, own.spec) for key, own in encoder.encoders.items()}
        transaction.commit(Manifest(specs, transaction.parts.finish(), classes))
    return reopen(path, storage_options)


def _length(samples: Any) -> int | None:
    try:
        return len(samples)
    except TypeError:
        return None


def _flat_samples(samples: Any, names: Sequence[Key] | None, fields: list[Key]) -> Iterator[dict[Key, object]]:
    if isinstance(samples, Mapping):
        raise TypeError("samples is one dict. Give a list of samples, or a TensorDict with a batch size")
    if is_map_style(samples):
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
        if row == 0:
            names = tuple_names(sample, names, fields)
        try:
            flat = flatten(sample, names)
        except SchemaError as error:
            raise SchemaError(f"sample {row}: {error}") from None
        yield flat


def _groups(encoder: SampleEncoder, samples: Iterable[dict[Key, object]]) -> Iterator[list[tuple[int, dict[Key, Any]]]]:
    group, nbytes = [], 0
    for row, sample in enumerate(samples):
        try:
            values = encoder.capture(sample)
        except SchemaError as error:
            raise SchemaError(f"sample {row}: {error}") from error.__cause__
        group.append((row, values))
        nbytes += sum(len(value) if isinstance(value, bytes) else expected_bytes(value) for value in values.values())
        if len(group) >= _GROUP_ROWS or nbytes >= _GROUP_BYTES:
            yield group
            group, nbytes = [], 0
    if group:
        yield group
