"""`batchwire.write`: packs samples into a dataset."""

import operator
import os
from collections.abc import Mapping, Sequence
from typing import Any, get_args

from batchwire.collectives.groups import GroupLike
from batchwire.data import opening
from batchwire.data.dataset import Dataset
from batchwire.data.destination import destination_of
from batchwire.data.remote.location import is_url
from batchwire.data.store.parts import PART_BYTES
from batchwire.data.store.transaction import Mode
from batchwire.data.views.relabelled import ClassesLike
from batchwire.data.writing.feed import Feed
from batchwire.data.writing.job import Job
from batchwire.data.writing.sharing import require_same_samples
from batchwire.data.writing.skipping import OnError, Skipped
from batchwire.data.writing.team import team_of
from batchwire.fields.base import Field
from batchwire.fields.encoder import declared
from batchwire.schema import KeyLike, as_key
from batchwire.threads import thread_count


def write(
    path: str | os.PathLike[str],
    samples: Any,
    fields: Mapping[KeyLike, Field] | None = None,
    *,
    names: Sequence[KeyLike] | None = None,
    classes: ClassesLike | None = None,
    mode: Mode = "create",
    shuffle: bool = False,
    seed: int = 0,
    on_error: OnError = "raise",
    part_size: int = PART_BYTES,
    group: GroupLike = None,
    sharded: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    num_workers: int | None = None,
    progress: bool = True,
) -> Dataset:
    """Packs samples into a dataset, in order and in bounded memory, and returns it opened.

    The new rows appear all at once or not at all, and a write that fails leaves an existing dataset as it was.

    Args:
        path: The dataset's folder, or its URL.
        samples: An iterable or map-style dataset of dicts, tuples or TensorDicts, which may be nested; or
            anything that `open` takes. Your code is called in the calling thread only.
        fields: How to store some of the keys. Other keys keep the field that they have in the dataset that is appended
            to or read from, or else get one inferred from the first sample.
        names: The keys of tuples. By default, those of `fields` if it names every item, else "0", "1", ...
        classes: The class names in the order of their labels, or `{key: names}`, as for `open`. They are stored too.
        mode: `"create"` refuses to replace a dataset, `"overwrite"` does replace it, and `"append"` adds rows to it.
            Each makes the dataset if there is none.
        shuffle: Whether to store the samples in random order. An iterable is then packed twice, which takes twice the
            room on disk for a while.
        seed: Picks that order.
        on_error: `"skip"` leaves out the samples that cannot be read or stored, and names them in a warning.
            A function is called with the error of each instead, and may raise it.
        part_size: The bytes of values after which a new file is begun.
        group: A process group, 1-D `DeviceMesh` or Fabric, all of whose ranks make this call with the same samples.
            Each packs a share. By default this process writes alone.
        sharded: With `group`, whether each rank gives samples of its own. They are stored in the order of the ranks.
        storage_options: For a URL, the arguments of its fsspec file system.
        num_workers: Threads that encode. By default this rank's share of the cores; 0 encodes in the calling thread.
        progress: Whether to show a progress bar on standard error.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     write(folder, ({"x": [i, 0.5], "y": i} for i in range(3)), progress=False)
    ...     write(folder, [{"x": [1.5, 2], "y": 7}], mode="append", progress=False)
    Dataset(3 rows, {"x": float64 [2], "y": int64 []})
    Dataset(4 rows, {"x": float64 [2], "y": int64 []})
    """
    with team_of(group) as team:
        _check(mode, shuffle, part_size, sharded, group)
        destination, given = destination_of(path, storage_options), declared(fields)
        order = operator.index(seed) if shuffle else None
        job = Job(team, Skipped(on_error), int(part_size), thread_count(num_workers), progress)
        tuple_keys = None if names is None else [as_key(name) for name in names]
        feed = Feed(samples, tuple_keys, given, classes, skips=on_error != "raise")
        if team.size > 1:
            agreed = {"path": destination.name, "mode": mode, "value of sharded": sharded, "seed of the shuffle": order}
            agreed["list of fields"] = dict(sorted(given.items()))
            team.require_same({name: str(value) for name, value in agreed.items()}, "Pass the same on every rank")
            if not sharded:
                require_same_samples(team, feed, given)
        if feed.indexed and not sharded:
            feed.select(team.rank, team.size, order)
        job.run(destination, mode, feed, given, None if feed.indexed else order)
    # The folder's name is absolute, and so outlasts a change of the working directory while the samples were made.
    return opening.open(path if is_url(path) else destination.name, storage_options=storage_options)


def _check(mode: str, shuffle: object, part_size: int, sharded: bool, group: GroupLike) -> None:
    if mode not in get_args(Mode):
        raise ValueError(f'mode must be "create", "append" or "overwrite", not {mode!r}')
    if shuffle not in (True, False):
        raise ValueError(f"shuffle must be True or False, not {shuffle!r}")
    if operator.index(part_size) < 1:
        raise ValueError(f"part_size must be 1 byte or more, not {part_size}")
    if sharded and group is None:
        raise ValueError("sharded=True needs group=, the ranks whose samples are to be joined")
    if sharded and shuffle:
        raise ValueError("shuffle=True cannot mix the samples of ranks that are sharded. Write, then repack with it")
