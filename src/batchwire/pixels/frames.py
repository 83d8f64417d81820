"""The frames of a picture key: the flat list of images that the kernels take.

A sample is one frame, unless it is a clip. The refs of a clip take one of two forms:

- One ref for each sample, whose frames lie uncompressed one after another. Every step leaves this form.
- A table `[n, T]`, with a ref in any encoding for each frame.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchwire.errors import SchemaError
from batchwire.native.jit import Ints, Records
from batchwire.pixels.viewport import sizes_of


class Frames(NamedTuple):
    """The frames of some samples."""

    refs: Records
    """A ref for each frame of each sample in turn."""
    sizes: Ints
    """The height and the width of each sample, `[n, 2]`."""


def frames_of(table: Records, count: int) -> Frames:
    """Finds the frames in the refs of a key that has `count` of them in each sample."""
    if table.ndim == 1:
        return Frames(split(table, count), sizes_of(table))
    sizes = sizes_of(table.ravel()).reshape(len(table), count, 2)
    if (sizes != sizes[:, :1]).any():
        raise SchemaError("the frames of its clip differ in size, so they cannot share a draw. Store them at one size")
    return Frames(table.ravel(), sizes[:, 0].copy())


def repeated(values: NDArray[Any], count: int) -> NDArray[Any]:
    """Gives each of a sample's `count` frames the sample's value, such as its viewport."""
    return values if count == 1 else values.repeat(count, axis=0)


def split(places: Records, count: int) -> Records:
    """Cuts each sample's target or ref into equal parts, one for each of its `count` frames."""
    if count == 1:
        return places
    parts = places.repeat(count)
    parts["length"] //= count
    parts["address"] += parts["length"] * (np.arange(len(parts)) % count)
    return parts
