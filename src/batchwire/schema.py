"""Keys, and what each key of a sample holds."""

import functools
import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import torch

from batchwire.dtypes import dtype_name
from batchwire.errors import SchemaError
from batchwire.errors import key_name as key_name
from batchwire.errors import quote as quote

Key: TypeAlias = tuple[str, ...]
"""The path to a leaf. Inside the library a key is always a tuple."""

KeyLike: TypeAlias = str | tuple[str, ...]
"""A key as TensorDict spells it: a string, or a tuple for a nested key."""

Kind: TypeAlias = str
"""The name of a field, such as "array" or "image". `fields.table.FIELDS` has them all."""

Size: TypeAlias = tuple[int, int]
"""Height and width."""

MAX_DEPTH = 32
"""The most parts in a key, and the most lists and dicts around a value in JSON."""


def as_key(key: KeyLike) -> Key:
    if isinstance(key, str):
        return (key,)
    if isinstance(key, tuple) and key and all(isinstance(part, str) for part in key):
        return key
    raise TypeError(f"a key is a string, or a tuple of strings for a nested key, not {key!r}")


def as_keys(keys: KeyLike | Iterable[KeyLike]) -> list[Key]:
    """Reads one key or a list of keys, and drops repeats. As in TensorDict, a tuple of strings is one nested key."""
    one = isinstance(keys, str) or (isinstance(keys, tuple) and all(isinstance(key, str) for key in keys))
    return list(dict.fromkeys(map(as_key, [keys] if one else keys)))  # type: ignore[arg-type]


def is_under(key: Key, outer: Key) -> bool:
    """Whether `key` is `outer` or is nested under it."""
    return key[: len(outer)] == outer


def keys_under(outer: Key, keys: Collection[Key], argument: str) -> list[Key]:
    """The keys that are `outer` or are nested under it. If there are none, the error says which argument named it."""
    found = [key for key in keys if is_under(key, outer)]
    if not found:
        raise SchemaError(
            f"{argument} names {key_name(outer)}, but the keys are {key_names(keys)}" if keys else "it has no keys"
        )
    return found


def clash(key: Key, others: Iterable[Key]) -> Key | None:
    """Finds one of `others` that cannot be in the same TensorDict as `key`."""
    return next((other for other in others if is_under(key, other) or is_under(other, key)), None)


def nested_in_value(keys: Collection[Key]) -> tuple[Key, Key] | None:
    """Finds a key that holds a value although another is nested under it. Returns the outer and the inner one."""
    return next(((key[:n], key) for key in keys for n in range(1, len(key)) if key[:n] in keys), None)


def shared_depth(key: Key, other: Key) -> int:
    """The number of leading parts that two keys share, which tells how near they are in the tree."""
    return len(list(itertools.takewhile(bool, map(str.__eq__, key, other))))


def key_names(keys: Iterable[Key]) -> str:
    return ", ".join(map(key_name, keys))


EPISODE, FRAME = ("episode_index",), ("frame_index",)
"""LeRobot's keys for the episode of a row, and for its place in that."""


def length_key(key: Key) -> Key:
    """Where a batch holds the true lengths of a padded key."""
    return (*key[:-1], f"{key[-1]}_length")


def pad_key(key: Key) -> Key:
    """Where a sample says which places of a window or a clip only repeat its first or last."""
    return (*key[:-1], f"{key[-1]}_is_pad")


def check_length_keys(keys: Collection[Key], padded: Iterable[Key]) -> None:
    """Refuses a key of the user's that the lengths of a padded key would replace."""
    for key in padded:
        lengths = length_key(key)
        if clash(lengths, keys):
            raise SchemaError(
                f"a batch holds the lengths of {key_name(key)} under {key_name(lengths)}, but the data has that key "
                "too. Rename it, or leave it out"
            )


@dataclass(frozen=True, eq=False)
class Spec:
    """What one key holds in one sample. `None` in the shape is a side that varies.

    An image's shape is `(channels, height, width)`, after the number of frames if it is a clip, and a mask's
    `(height, width)`. A ragged value's starts with `None`, and that of boxes is `(None, 4)`. Text, bytes, JSON and
    videos are Python values, whose dtype and shape are unused.
    """

    kind: Kind
    dtype: torch.dtype
    shape: tuple[int | None, ...]
    extent: tuple[Size, Size] | None = field(default=None, repr=False)
    """The smallest and the largest image or mask seen, where sizes vary."""
    pad_to: int | None = field(default=None, repr=False)
    """The length that a batch pads a ragged key or boxes to. `None` is that of its longest."""
    pad_value: float = field(default=0, repr=False)
    meaning: str | None = field(default=None, repr=False)
    """What the numbers stand for, where that is known and the kind does not tell: `"timestamp[ms]"`, `"keypoints"`.
    It is no part of the spec's text, which the fingerprints in saved loader states are made from."""
    arguments: tuple[tuple[str, Any], ...] = field(default=(), repr=False)
    """The field's other arguments that a reader needs, by name, such as the keypoints that swap in a flip."""

    def _compared(self) -> tuple[object, ...]:
        """Equality ignores the extent and the meaning. Padding with NaN equals padding with NaN."""
        pad_value = None if math.isnan(self.pad_value) else self.pad_value
        return self.kind, self.dtype, self.shape, self.pad_to, pad_value, self.arguments

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Spec) and self._compared() == other._compared()

    def __hash__(self) -> int:
        return hash(self._compared())

    @classmethod
    def of_images(cls, channels: int, dtype: torch.dtype = torch.uint8) -> "Spec":
        """The spec of images whose sizes are not known."""
        return cls("image", dtype, (channels, None, None))

    def sized(self, size: Size | None) -> "Spec":
        """This spec of an image or a mask, at one size or at any."""
        return replace(self, shape=(*self.shape[:-2], *(size or (None, None))), extent=None)

    def covering(self, sizes: Iterable[Size]) -> "Spec":
        """This spec of an image or a mask, widened to more sizes. One that varies but has no extent has seen none."""
        seen = self.extent or ([] if self.varies else [self.size])
        ordered = sorted({*seen, *sizes}, key=lambda size: (size[0] * size[1], size))
        if len(ordered) == 1:
            return self.sized(ordered[0])
        return replace(self.sized(None), extent=(ordered[0], ordered[-1]))

    @property
    def varies(self) -> bool:
        return None in self.shape

    @functools.cached_property
    def dims(self) -> tuple[int, ...]:
        """The shape without the sides that vary."""
        return tuple(side for side in self.shape if side is not None)

    @property
    def size(self) -> Size:
        """The height and width of an image or a mask that does not vary."""
        return self.dims[-2], self.dims[-1]

    @property
    def channels(self) -> int:
        """The number of channels of an image. A mask has one."""
        return self.dims[len(self.shape) - 3] if self.kind == "image" else 1

    @functools.cached_property
    def nbytes(self) -> int:
        """The bytes of `dims`: a whole value if nothing varies, else one pixel, or one item of a ragged value."""
        return math.prod(self.dims) * self.dtype.itemsize

    @property
    def padding(self) -> str:
        return f"padded to {self.pad_to or 'the longest'} with {self.pad_value}"

    def __str__(self) -> str:
        if self.kind != "array" and not self.shape:  # A Python value, whose dtype and shape are unused.
            return self.kind
        sides = ", ".join("?" if side is None else str(side) for side in self.shape)
        return f"{'' if self.kind == 'array' else f'{self.kind} '}{dtype_name(self.dtype)} [{sides}]"


class Schema(Mapping[KeyLike, Spec]):
    """The spec of each key, in field order."""

    def __init__(self, specs: Mapping[Key, Spec]) -> None:
        self.specs = dict(specs)

    def __getitem__(self, key: KeyLike) -> Spec:
        return self.specs[as_key(key)]

    def __iter__(self) -> Iterator[KeyLike]:
        return (key[0] if len(key) == 1 else key for key in self.specs)

    def __len__(self) -> int:
        return len(self.specs)

    def __repr__(self) -> str:
        return "{" + ", ".join(f"{key_name(key)}: {spec}" for key, spec in self.specs.items()) + "}"
