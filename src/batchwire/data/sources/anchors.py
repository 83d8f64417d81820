"""Keeps a tensor's memory from being freed while other threads read it by address.

A reference to a tensor or its storage does not do that: `share_memory_` and `resize_` give the same storage new memory
and free the old. So for a while the memory belongs to another storage, the anchor, and the tensor's own storage only
points to it. No byte is copied. Sharing then leaves the old memory with the anchor, and torch refuses to resize.
"""

import contextlib
import threading
from collections import Counter
from collections.abc import Iterator

from torch import UntypedStorage

CAN_ANCHOR = hasattr(UntypedStorage, "_swap_data_ptr_")
"""Older releases of torch have no way to hand memory from one storage to another."""

_anchors: dict[UntypedStorage, UntypedStorage] = {}
_users: Counter[UntypedStorage] = Counter()
_lock = threading.RLock()  # The garbage collector may end a loop in a thread that holds it.


@contextlib.contextmanager
def anchored(storage: UntypedStorage) -> Iterator[None]:
    """Keeps the storage's memory in place. Calls may overlap, and after the last the storage is as it was."""
    with _lock:
        _users[storage] += 1
        if storage not in _anchors:
            # Shared memory stays where it is, and under an anchor torch would take it for private.
            movable = CAN_ANCHOR and storage.nbytes() and not storage.is_shared()
            _anchors[storage] = storage[:] if movable else storage
            _swap_owner(storage, _anchors[storage])
    try:
        yield
    finally:
        with _lock:
            _users[storage] -= 1
            if not _users[storage]:
                del _users[storage]
                _swap_owner(storage, _anchors.pop(storage))


def anchor_of(storage: UntypedStorage) -> UntypedStorage | None:
    """What keeps an anchored storage's memory alive, also after `anchored` has ended."""
    return _anchors.get(storage)


def _swap_owner(storage: UntypedStorage, anchor: UntypedStorage) -> None:
    """Hands the memory from one to the other, unless the storage has moved to shared memory meanwhile."""
    if anchor is not storage and anchor.data_ptr() == storage.data_ptr():
        storage._swap_data_ptr_(anchor)  # type: ignore[attr-defined]
