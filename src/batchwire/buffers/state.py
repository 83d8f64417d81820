"""What is saved of a ring, for a file and for a `state_dict` alike: a header of plain values, and sections of bytes.

Only filled slots are saved. What can be derived is not: the tree's inner nodes, and who uses each frame.
"""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
import torch

from batchwire.arguments import integer
from batchwire.buffers.arena import Arena
from batchwire.buffers.columns import Columns
from batchwire.buffers.priorities import LIMIT
from batchwire.buffers.ring import Ring
from batchwire.buffers.tensors import on_host
from batchwire.dtypes import as_dtype, dtype_name
from batchwire.errors import FormatError
from batchwire.native.jit import Bytes
from batchwire.schema import Key, Spec, as_key, key_name


class Sections(Protocol):
    """The named sections of a save. `read` fills the arrays, one after the other, with a section's bytes."""

    def size(self, name: str) -> int: ...
    def read(self, name: str, arrays: list[Bytes]) -> None: ...


class TensorSections:
    """The sections of a `state_dict`."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._arrays = {name: on_host(tensor).view(torch.uint8).numpy() for name, tensor in tensors.items()}

    def size(self, name: str) -> int:
        return len(self._arrays[name])

    def read(self, name: str, arrays: list[Bytes]) -> None:
        at = 0
        for array in arrays:
            array[:] = self._arrays[name][at : at + array.size].reshape(array.shape)
            at += array.size


def describe(ring: Ring) -> tuple[dict[str, Any], dict[str, list[Bytes]]]:
    """Returns the ring's part of the header, and each section as views of the ring."""
    extents = [pool.extent for pool in ring.pools]
    header: dict[str, Any] = {
        "fields": [[list(key), dtype_name(spec.dtype), list(spec.dims)] for key, spec in ring.columns.specs.items()],
        "nodes": [[list(key), list(dims)] for key, dims in ring.columns.nodes.items()],
        "pools": [[list(key), ring.pooled[key], extent] for key, extent in zip(ring.pooled, extents, strict=True)],
        "counts": ring.counts.tolist(),
    }
    if ring.dropped_ends.any():
        header["dropped_ends"] = ring.dropped_ends.tolist()
    return header, _sections(ring, extents)


def _schema_in(header: Any) -> tuple[Columns, dict[Key, int]]:
    """Returns a ring's columns, and the depth of each pooled key."""

    def sides(dims: Any) -> tuple[int, ...]:
        return tuple(integer("a dimension", side, 0) for side in dims)

    specs = {as_key(tuple(key)): Spec("array", as_dtype(dtype), sides(dims)) for key, dtype, dims in header["fields"]}
    columns = Columns(specs, {as_key(tuple(key)): sides(dims) for key, dims in header["nodes"]})
    return columns, {as_key(tuple(key)): integer("a stack's depth", depth, 1) for key, depth, *_ in header["pools"]}


def _sections(ring: Ring, extents: list[int]) -> dict[str, list[Bytes]]:
    sections = {"rows": ring.filled(ring.rows), "ends": ring.filled(ring.ends)}
    if ring.tree:
        sections["priorities"] = [ring.tree.ceiling, *ring.filled(ring.tree.leaves)]
    for number, (pool, extent) in enumerate(zip(ring.pools, extents, strict=True)):
        sections[f"links-{number}"], sections[f"frames-{number}"] = ring.filled(pool.links), [pool.frames(extent)]
    return {name: [_as_bytes(array) for array in arrays] for name, arrays in sections.items()}


def _as_bytes(array: np.ndarray) -> Bytes:
    """Views an array as flat bytes. Rows that are not adjacent keep their two dimensions."""
    return array.reshape(-1).view(np.uint8) if array.flags.c_contiguous else array


def restore(header: Any, source: Sections, num_envs: int, length: int, tree: bool, arena: Arena) -> Ring:
    """Makes a ring from a save. Kernels check no bounds, so all that they use as an index or a size is checked here."""
    columns, pooled = _schema_in(header)
    extents = [integer("a number of frames", extent, 0) for _, _, extent in header["pools"]]
    for number, ((key, depth), extent) in enumerate(zip(pooled.items(), extents, strict=True)):
        spec = columns.specs[key]
        if key[0] == "next" or columns.specs["next", *key] != spec or not spec.nbytes or spec.nbytes % depth:
            raise FormatError("its frames do not fit its keys")
        if source.size(f"frames-{number}") != extent * spec.nbytes // depth:
            raise FormatError(f'"frames-{number}" is not the size that the header gives')
    counts = [integer("a count of steps", count, 0) for count in header["counts"]]
    if len(counts) != num_envs or max(counts) * num_envs >= 2**62:
        raise FormatError(f"it has no proper count of steps for each of {num_envs} environments")

    ring = Ring(columns, num_envs, length, pooled, tree, arena)
    ring.counts[:], ring.dropped_ends[:] = counts, np.array(header.get("dropped_ends", 0)) != 0
    for name, arrays in _sections(ring, extents).items():
        if source.size(name) != sum(array.size for array in arrays):
            raise FormatError(f'"{name}" is not the size that the header gives')
        source.read(name, arrays)
    ring.cut_before_starts()
    for key, pool, extent in zip(pooled, ring.pools, extents, strict=True):
        if any(links.size and not 0 <= links.min() <= links.max() < extent for links in ring.filled(pool.links)):
            raise FormatError(f"{key_name(key)} refers to a frame that was not saved")
    if ring.tree and not 0 <= ring.tree.leaves.min() <= ring.tree.leaves.max() <= ring.tree.ceiling[0] < LIMIT:
        raise FormatError("it has a priority that is negative or not finite")
    ring.derive()
    return ring
