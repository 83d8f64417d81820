"""Copies the values that refs lead to into one buffer, in which another process finds them again."""

import ctypes
from collections.abc import Callable, Mapping

import numpy as np

from batchwire.native.memory import CACHE_LINE, address_of
from batchwire.native.refs import Refs
from batchwire.schema import Key, Spec


def packed(
    refs: Mapping[Key, Refs], specs: Mapping[Key, Spec], room: Callable[[int], np.ndarray]
) -> tuple[dict[Key, Refs], np.ndarray]:
    """Returns the refs of the keys in `specs`, with offsets for addresses, and the buffer that `room` gave for them."""
    tables = {key: refs[key].table.copy() for key in specs}
    copies, total = list[tuple[int, int, int]](), 0
    for key, table in ((key, table.reshape(-1)) for key, table in tables.items()):  # A clip has a ref for each frame.
        addresses, names = _addresses(table), table.dtype.names or ()
        if addresses is None:
            continue
        if "seek_index" in names:  # It is an address in this process.
            table["seek_index"] = 0
        if "length" in names:
            sizes = table["length"].tolist()
        else:
            sizes = ((table["count"] if names else np.ones(len(table), np.int64)) * specs[key].nbytes).tolist()
        total += -total % CACHE_LINE
        offsets = total + np.cumsum([0, *sizes])
        if np.ptp(addresses - offsets[:-1]):
            copies += zip(offsets.tolist(), addresses.tolist(), sizes, strict=False)
        else:  # The values follow each other already.
            copies.append((total, int(addresses[0]), sum(sizes)))
        addresses[:], total = offsets[:-1], int(offsets[-1])
    buffer = room(total)
    start = address_of(buffer)
    for offset, address, size in copies:
        ctypes.memmove(start + offset, address, size)
    return {key: Refs(table, None) for key, table in tables.items()}, buffer


def unpacked(refs: Mapping[Key, Refs], buffer: np.ndarray) -> dict[Key, Refs]:
    """The inverse of `packed`. It changes the tables in place, and copies no value."""
    for table, _ in refs.values():
        addresses = _addresses(table)
        if addresses is not None:
            addresses += address_of(buffer)
    return {key: Refs(table, (buffer, owner)) for key, (table, owner) in refs.items()}


def _addresses(table: np.ndarray) -> np.ndarray | None:
    """A view of a table's addresses. A table of Python values has none, and is pickled as it is."""
    if table.dtype.hasobject:
        return None
    return table["address"] if table.dtype.names else table
