"""Compact storage: a key and its twin under "next" are links into a pool of frames.

A frame is shared only after its bytes were compared, so a sample equals what was added whatever the data does: a
reset, a skipped step or a stack in another order costs memory, and nothing else.
"""

import numpy as np
from numpy.typing import NDArray

from batchwire.buffers.arena import Arena, Block
from batchwire.buffers.columns import IS_INIT, REWARD, Columns
from batchwire.errors import FormatError, PlanError, SchemaError, warn_user
from batchwire.native.jit import Bytes, Ints, Record, kernel, routine
from batchwire.native.memory import address_of, array_at, clear, copy
from batchwire.schema import Key, Spec, key_name

_SMALL_BYTES = 16  # The links to a frame of this size would cost as much as they save.
_WARN_BYTES = 256 << 20
_SIZE, _SPARES = range(2)
_ADDRESSES = ["frames", "users", "spare", "links", "tally"]
POOL = np.dtype([(name, np.int64) for name in ("now", "next", "depth", "nbytes", *_ADDRESSES)])
"""A pool as a kernel sees it.

`now` and `next` are the places of its two leaves in the schema. A stack has `depth` frames of `nbytes` each. The other
fields are the addresses of its arrays. `tally` has the number of frames that there is room for, and of the spare ones.
"""


def pooled_keys(columns: Columns, frame_stack: int | None) -> dict[Key, int]:
    """Returns the keys that are worth a pool, with the number of frames in each one's stack."""
    specs = columns.specs
    twins = {key: spec for key, spec in specs.items() if specs.get(("next", *key)) == spec and key[0] != "next"}
    twins.pop(REWARD[1:], None)
    if not twins:
        raise SchemaError(
            'compact storage needs a key with a twin of the same shape and dtype, as "observation" has in '
            '("next", "observation")'
        )
    depths = {key: frame_stack if frame_stack and _is_stack(spec, frame_stack) else 1 for key, spec in twins.items()}
    if frame_stack and frame_stack not in depths.values():
        found = ", ".join(f"{key_name(key)} is {spec}" for key, spec in twins.items())
        raise SchemaError(f"frame_stack={frame_stack} needs that many frames along the first dimension, but {found}")
    return {
        key: depth if twins[key].nbytes > depth * _SMALL_BYTES else 1
        for key, depth in depths.items()
        if twins[key].nbytes > _SMALL_BYTES and key != IS_INIT  # The ring looks for that key in its rows.
    }


def _is_stack(spec: Spec, depth: int) -> bool:
    """Whether frames lie along the first dimension, as in `[4, 84, 84]` or `[12, 84, 84]`, but not `[84, 84, 4]`."""
    dims = spec.dims
    return bool(dims) and (dims[0] == depth or (dims[0] % depth == 0 and dims[-1] != depth))


class Pool:
    """The frames of one key and its twin.

    `links[slot]` has the numbers of the key's frames, and then those of its twin's. A frame with no users is spare.
    """

    def __init__(self, key: Key, depth: int, columns: Columns, slots: int, arena: Arena, record: Record) -> None:
        if 4 * depth * slots >= 2**31:
            raise PlanError(f"compact storage of {depth} frames a stack holds at most {2**29 // depth:,} transitions")
        places = list(columns.specs)
        self._key, self._slots, self._record = key, slots, record
        self._places = places.index(key), places.index(("next", *key))
        self.depth, self._frame_bytes = depth, columns.specs[key].nbytes // depth
        record["now"], record["next"], record["depth"], record["nbytes"] = *self._places, depth, self._frame_bytes
        # The two rows past the last slot are the kernels' own: a step's new links, and its slot's old ones.
        self.links, self._tally = arena.array((slots + 2, 2 * depth), np.int32), arena.array((2,), np.int64)
        # At worst no frame is shared, and a whole lap of steps is reserved for.
        size, self._limit = slots + slots // 32 + 2 * depth, 4 * depth * slots
        self._frames = arena.block(size * self._frame_bytes, self._limit * self._frame_bytes, bulk=True)
        self._users, self._spare = (arena.block(4 * size, 4 * self._limit) for _ in range(2))
        self._note_addresses()
        if arena.is_new:
            self._tally[_SIZE] = size
            self._list_spares()

    @property
    def nbytes(self) -> int:
        return int(self._tally[_SIZE]) * (self._frame_bytes + 8) + self.links.nbytes

    @property
    def extent(self) -> int:
        """The number of the frame from which on none is in use."""
        return int(np.flatnonzero(self._by_frame(self._users)).max(initial=-1)) + 1

    def frames(self, count: int) -> Bytes:
        """Returns the first `count` frames, as a view that must be dropped before the pool grows."""
        if count > self._limit:
            raise FormatError(f"{key_name(self._key)} has more frames than its transitions can use")
        if count > self._tally[_SIZE]:
            self._resize(count)
        return self._frames.view()[: count * self._frame_bytes]

    def reserve(self, steps: int) -> None:
        """Makes room for so many steps, even if they share no frame."""
        size, spares = self._tally.tolist()
        short = 2 * self.depth * steps - spares
        if short > 0:
            larger = min(size + max(short, size // 32), self._limit)
            if size <= max(1.5 * self._slots, _WARN_BYTES // self._frame_bytes) < larger:
                warn_user(
                    f"compact storage saves little on {key_name(self._key)}: few steps start where the one before "
                    "ended, or stacks do not have their oldest frame first"
                )
            self._resize(larger)

    def recount(self, links: NDArray[np.int32]) -> None:
        """Counts each frame's users anew, from the links of all stored transitions."""
        users = self._by_frame(self._users)
        users[:] = np.bincount(links.reshape(-1), minlength=len(users))
        self._list_spares()

    def read(self, firsts: Ints, lasts: Ints, targets: Ints) -> None:
        for half, slots in enumerate((firsts, lasts)):
            _read(targets[self._places[half]], slots, self.links, half, self._record["frames"], self._frame_bytes)

    def read_twin(self, slots: Ints, target: int) -> None:
        _read(target, slots, self.links, 1, self._record["frames"], self._frame_bytes)

    def _by_frame(self, block: Block) -> NDArray[np.int32]:
        return block.view()[: 4 * self._tally[_SIZE]].view(np.int32)

    def _resize(self, size: int) -> None:
        try:
            for block, nbytes in ((self._frames, self._frame_bytes), (self._users, 4), (self._spare, 4)):
                block.grow(size * nbytes)
            self._tally[_SIZE] = size
        finally:  # Even after an interrupt, kernels must not see an old address.
            self._note_addresses()
            self._list_spares()

    def _note_addresses(self) -> None:
        arrays = (self._frames.view(), self._users.view(), self._spare.view(), self.links, self._tally)
        for name, array in zip(_ADDRESSES, arrays, strict=True):
            self._record[name] = address_of(array)

    def _list_spares(self) -> None:
        # The lowest is on top, so that untouched pages stay so.
        unused = np.flatnonzero(self._by_frame(self._users) == 0)[::-1]
        self._by_frame(self._spare)[: len(unused)] = unused
        self._tally[_SPARES] = len(unused)


@routine
def remember_links(pool: Record, slot: int, slots: int) -> None:
    """Copies a slot's links to the pool's last row, from which an unfinished write is undone."""
    width = 2 * pool.depth
    links = array_at(pool.links, (slots + 2) * width, np.int32)
    for j in range(width):
        links[(slots + 1) * width + j] = links[slot * width + j]


@routine
def _holds(pool: Record, frame: int, address: int) -> bool:
    """Whether the frame has the same bytes as those at `address`."""
    if frame < 0:
        return False
    ours = array_at(pool.frames + frame * pool.nbytes, pool.nbytes, np.uint8)
    theirs, difference = array_at(address, pool.nbytes, np.uint8), np.uint8(0)
    for i in range(len(ours)):
        difference = np.uint8(difference | (ours[i] ^ theirs[i]))
    return bool(difference == 0)


@routine
def link(pool: Record, sources: Ints, item: int, slot: int, previous: int, overwrite: bool, slots: int) -> None:
    """Stores item number `item` of the two leaves in `slot`. `previous` is the slot of the step before, or -1."""
    depth, width = pool.depth, 2 * pool.depth
    links, new = array_at(pool.links, (slots + 1) * width, np.int32), slots * width
    tally = array_at(pool.tally, 2, np.int64)
    users, spare = array_at(pool.users, tally[_SIZE], np.int32), array_at(pool.spare, tally[_SIZE], np.int32)
    for j in range(width):
        address = sources[pool.now if j < depth else pool.next] + (item * depth + j % depth) * pool.nbytes
        # A stack is expected to be the last step's next one, and the next one to be this one moved up by a frame.
        frame = -1
        if j < depth and previous >= 0:
            frame = links[previous * width + depth + j]
        elif depth <= j < width - 1:
            frame = links[new + j - depth + 1]
        if not _holds(pool, frame, address):
            frame = links[new + j - 1] if j else -1  # A reset fills a stack with copies.
            if not _holds(pool, frame, address):
                tally[_SPARES] -= 1
                frame = spare[tally[_SPARES]]
                frames = array_at(pool.frames, tally[_SIZE] * pool.nbytes, np.uint8)
                copy(frames, frame * pool.nbytes, address, pool.nbytes)
        links[new + j] = frame
        users[frame] += 1
    for j in range(width):
        if overwrite:
            old = links[slot * width + j]
            users[old] -= 1
            if users[old] == 0:
                spare[tally[_SPARES]] = old
                tally[_SPARES] += 1
        links[slot * width + j] = links[new + j]


@kernel
def _read(target: int, slots: Ints, links: NDArray[np.int32], half: int, frames: int, nbytes: int) -> None:
    depth = links.shape[1] // 2
    for i in range(len(slots)):
        for j in range(depth):
            out = target + (i * depth + j) * nbytes
            if slots[i] < 0:
                clear(out, nbytes)
            else:
                copy(array_at(out, nbytes, np.uint8), 0, frames + links[slots[i], half * depth + j] * nbytes, nbytes)
