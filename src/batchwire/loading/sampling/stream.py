"""`batchwire.stream`: an iterable, with what a loader cannot tell by looking at it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from batchwire.arguments import Checks
from batchwire.data.samples import is_hugging_face
from batchwire.errors import PlanError
from batchwire.fields.base import Field
from batchwire.fields.encoder import declared
from batchwire.schema import Key, KeyLike, as_key


@dataclass(frozen=True, eq=False)
class Stream:
    """It is no `IterableDataset`, since a framework that saw one would wrap it and split it again."""

    data: Any
    sharded: bool | None
    shuffle_buffer: int
    names: list[Key] | None
    fields: dict[Key, Field]

    def __repr__(self) -> str:
        name = getattr(self.data, "__name__", type(self.data).__name__)
        return f"stream({name}, sharded={self.sharded}, shuffle_buffer={self.shuffle_buffer})"

    def open(self) -> Iterator[Any]:
        return iter(self.data if isinstance(self.data, Iterable) else self.data())


def stream(
    data: Any,
    *,
    sharded: bool | None = None,
    shuffle_buffer: int = 0,
    names: Sequence[KeyLike] | None = None,
    fields: Mapping[KeyLike, Field] | None = None,
) -> Stream:
    """Describes a stream of samples, finite or endless, for a `Loader`.

    Args:
        data: An `IterableDataset`, such as a Hugging Face stream or a WebDataset pipeline, or a function that returns
            an iterator. Each loop reads it from its start. Its first sample fixes the keys, dtypes and shapes.
        sharded: `True` if it gives each rank and each worker process samples of their own. `False` if it gives all of
            them the same, and the loader is to share those out. It must be given on several ranks or processes.
        shuffle_buffer: How many samples each rank holds at a time, and gives in a random order.
        names: The keys of samples that are tuples, as for `open`.
        fields: How to read some keys, as for `open`, such as `{"tokens": fields.Ragged()}`.

    >>> from batchwire import Loader
    >>> def squares():
    ...     return ((n, n * n) for n in range(5))
    >>> [batch["y"].tolist() for batch in Loader(stream(squares, names=["x", "y"]), 2)]
    [[0, 1], [4, 9], [16]]
    """
    check = Checks("stream")
    if not (isinstance(data, Iterable) or callable(data)):
        raise check.refusal("data", "an iterable, or a function that returns an iterator", data)
    if isinstance(data, Iterator) and not isinstance(data, IterableDataset):
        raise PlanError(
            f"a {type(data).__name__} can be read only once, and a loader reads a stream for each epoch. "
            "Pass the function that makes it, such as lambda: samples(path)"
        )
    if sharded is not None and not isinstance(sharded, bool):
        raise check.refusal("sharded", "True or False", sharded)
    keys = None if names is None else list(map(as_key, names))
    return Stream(data, sharded, check.integer("shuffle_buffer", shuffle_buffer, 0), keys, declared(fields))


def as_stream(data: Any) -> Stream | None:
    """Returns the stream that a loader's `dataset` is, or `None` if it has numbered rows."""
    if isinstance(data, Stream):
        return data
    is_declared = isinstance(data, IterableDataset) or is_hugging_face(data, "IterableDataset")
    has_rows = hasattr(data, "__getitem__") or isinstance(data, DataLoader)  # `open` says what to do with that.
    return stream(data) if is_declared or ((callable(data) or isinstance(data, Iterable)) and not has_rows) else None
