"""Keys, and what each key of a sample holds."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import torch

from batchwire.dtypes import dtype_name

Key: TypeAlias = tuple[str, ...]
"""The path to a leaf. Inside the library a key is always a tuple."""

KeyLike: TypeAlias = str | tuple[str, ...]
"""A key as TensorDict spells it: a string, or a tuple for a nested key."""

Size: TypeAlias = tuple[int, int]
"""Height and width."""


def as_key(key: KeyLike) -> Key:
    if isinstance(key, str):
        return (key,)
    if isinstance(key, tuple) and key and all(isinstance(part, str) for part in key):
        return key
    raise TypeError(f"a key is a string, or a tuple of strings for a nested key, not {key!r}")


def as_keys(keys: KeyLike | Iterable[KeyLike]) -> list[Key]:
    """One key or a list of keys, each once. As in TensorDict, a tuple of strings is one nested key."""
    one = isinstance(keys, str) or (isinstance(keys, tuple) and all(isinstance(key, str) for key in keys))
    return list(dict.fromkeys(map(as_key, [keys] if one else keys)))  # type: ignore[arg-type]


def quote(text: object) -> str:
    """A user's text for a message: quoted, with nothing in it that a terminal would act on."""
    quoted = json.dumps(str(text), ensure_ascii=False)
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in quoted)


def key_name(key: Key) -> str:
    """A key for a message: `"image"` or `("next", "reward")`."""
    return quote(key[0]) if len(key) == 1 else f"({', '.join(map(quote, key))})"


def key_names(keys: Iterable[Key]) -> str:
    return ", ".join(map(key_name, keys))


@dataclass(frozen=True)
class Spec:
    """What one key holds in one sample.

    An image's shape is `(channels, height, width)`, with `None` for a side that varies.
    """

    kind: Literal["array", "image", "text"]
    dtype: torch.dtype
    shape: tuple[int | None, ...]
    extent: tuple[Size, Size] | None = field(default=None, compare=False, repr=False)
    """The smallest and the largest image seen, where sizes vary."""

    @classmethod
    def of_images(cls, channels: int) -> "Spec":
        """uint8 images whose sizes are not known."""
        return cls("image", torch.uint8, (channels, None, None))

    def covering(self, sizes: Iterable[Size]) -> "Spec":
        """This image spec, widened to cover more sizes. One that varies but has no extent has seen none yet."""
        seen = self.extent or ([] if self.varies else [(self.dims[1], self.dims[2])])
        ordered = sorted({*seen, *sizes}, key=lambda size: (size[0] * size[1], size))
        if len(ordered) == 1:
            return Spec(self.kind, self.dtype, (self.shape[0], *ordered[0]))
        return Spec(self.kind, self.dtype, (self.shape[0], None, None), (ordered[0], ordered[-1]))

    @property
    def varies(self) -> bool:
        return None in self.shape

    @property
    def dims(self) -> tuple[int, ...]:
        """The shape without the sides that vary."""
        return tuple(side for side in self.shape if side is not None)

    @property
    def nbytes(self) -> int:
        """The bytes of one value of a spec that does not vary."""
        return math.prod(self.dims) * self.dtype.itemsize

    def __str__(self) -> str:
        if self.kind == "text":
            return "text"
        sides = ", ".join("?" if side is None else str(side) for side in self.shape)
        return f"{'image ' if self.kind == 'image' else ''}{dtype_name(self.dtype)} [{sides}]"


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
