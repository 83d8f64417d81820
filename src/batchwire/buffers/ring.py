"""The storage under a replay buffer: for each environment a circle of slots, and for each slot one row of bytes.

Step number `t` of environment `e` is in slot `e * length + t % length`. A slot of -1 is padding, and reads as zeros.
"""

import os
import struct
from typing import Any

import numpy as np
import torch
from numba import types

from batchwire.batch import CPU
from batchwire.buffers.arena import Arena, clear
from batchwire.buffers.columns import IS_INIT, TRAJECTORY_ID, AddressFinder, Columns, Tensors
from batchwire.buffers.compact import POOL, Pool, link, remember_links
from batchwire.buffers.priorities import Doubles, SumTree, admit
from batchwire.buffers.tensors import on_host
from batchwire.dtypes import as_dtype, carrier
from batchwire.native.jit import Bytes, Ints, Record, Records, brief_kernel, intrinsic, kernel, routine
from batchwire.native.memory import CACHE_LINE, address_of, array_at, copy, prefetch
from batchwire.schema import Key

# The table has a row for each leaf that is not pooled: its place in the schema, its bytes in a slot, and its roles.
_PLACE, _OFFSET, _NBYTES, _IS_NEXT, _IS_FLAG, _IS_INIT, _IS_ID = range(7)
_ROWS_AHEAD, _ENVS_AHEAD = 16, 8
DRAWS, SAMPLED, LAST_BATCH = range(3)
"""Places in a ring's `tally`: the calls of `sample`, the transitions that they drew, and those of the last call."""
_ADDRESSES = ("table", "rows", "ends", "counts", "dropped_ends", "sums", "lows", "writers", "undo")
_SIZES = ("num_envs", "length", "width", "leaves", "nodes", "inner_nodes", "writer")
_RING = np.dtype([(name, np.int64) for name in (*_ADDRESSES, *_SIZES)])
"""A ring as a kernel sees it. Passing one address takes a fraction of the time that passing its arrays would."""
_UNDO = np.dtype(
    [(name, np.int64) for name in ("pending", "slot", "count", "end", "dropped_end")] + [("priority", "f8")]
)
"""What a slot held before the write that is pending. The bytes of its row follow."""
_UNDO_BYTES = _UNDO.itemsize


class Ring:
    """Holds a buffer's transitions, and all else that changes in it.

    `rows` has each slot's bytes, `ends` whether a slot is the last of its trajectory, and `counts` how many steps each
    environment has ever added. `dropped_ends` says whether the last step that an environment overwrote was the end
    of a trajectory. `pooled` gives the depth of the stack for each key that is kept in a `Pool`.
    """

    def __init__(
        self, columns: Columns, num_envs: int, length: int, pooled: dict[Key, int], tree: bool, arena: Arena
    ) -> None:
        slots = num_envs * length
        self.columns, self.length, self.pooled, self.arena = columns, length, pooled, arena
        self.arguments = (columns, num_envs, length, pooled, tree)
        self.finder = AddressFinder(columns, num_envs)
        self.counts: Ints = arena.array((num_envs,), np.int64)
        self.ends: Bytes = arena.array((slots,), np.uint8)
        self.dropped_ends = arena.array((num_envs,), np.uint8)
        self.tally = arena.array((3,), np.int64).data  # A memoryview gives Python's own integers, and quickly.
        self.tree = SumTree(slots, arena) if tree else None
        self._records = np.zeros(len(pooled), POOL) if pooled else None
        self.pools = [
            Pool(key, depth, columns, slots, arena, record)
            for (key, depth), record in zip(pooled.items(), () if self._records is None else self._records, strict=True)
        ]
        entries, width = {}, 0
        for place, (key, spec) in enumerate(columns.specs.items()):
            if (key[1:] if key[0] == "next" else key) not in pooled:
                roles = (key[0] == "next", columns.is_flag(key), key == IS_INIT, key == TRAJECTORY_ID)
                entries[key] = (place, width, spec.nbytes, *roles)
                width += spec.nbytes
        self._table = np.array(list(entries.values()), np.int64).reshape(-1, 7)
        self._entries = {key: self._table[row : row + 1] for row, key in enumerate(entries)}
        self._forms = {key: (spec.dims, carrier(spec.dtype)) for key, spec in columns.specs.items()}
        self._carried = {
            key: spec.dtype for key, spec in columns.specs.items() if as_dtype(carrier(spec.dtype)) != spec.dtype
        }
        self.rows = arena.array((slots, width), np.uint8, bulk=True)
        # Only a shared ring has several writers, and outlives one that is killed.
        self._writers = arena.array((num_envs,), np.int64) if arena.is_shared else None
        self._undo = arena.array((_UNDO_BYTES + width,), np.uint8) if arena.is_shared else None
        self._nodes = (self.tree.sums, self.tree.lows) if self.tree else (np.zeros(0), np.zeros(0))
        arrays = (self._table, self.rows, self.ends, self.counts, self.dropped_ends, *self._nodes)
        addresses = [0 if array is None else address_of(array) for array in (*arrays, self._writers, self._undo)]
        sizes = (num_envs, length, width, len(self._table), *map(len, self._nodes), os.getpid())
        self._record = np.array([(*addresses, *sizes)], _RING)
        self._address, self._pack = address_of(self._record), struct.Struct(f"{len(columns.specs)}q").pack

    @property
    def stored(self) -> Ints:
        """How many steps each environment has in store."""
        return np.minimum(self.counts, self.length)

    @property
    def nbytes(self) -> int:
        arrays = (self.rows, self.ends, self.counts, *self._nodes)
        return sum(array.nbytes for array in arrays) + sum(pool.nbytes for pool in self.pools)

    def filled(self, array: np.ndarray) -> list[np.ndarray]:
        """Returns, for each environment, the part of an array by slots that holds steps."""
        return [array[env * self.length :][:stored] for env, stored in enumerate(self.stored.tolist())]

    def store(
        self,
        leaves: Tensors,
        steps: int,
        real: torch.Tensor | None,
        cuts: torch.Tensor | None,
        priorities: Doubles | None,
        envs: Ints | None,
    ) -> None:
        """Copies in leaves of batch size `[len(envs), steps]`, which are in the schema's order, and all `on_host`.

        `real`, `cuts` and `priorities` have that shape too. The first two are bool, and say which steps are real, and
        after which a trajectory ends. By default `envs` are all.
        """
        mask, last = (0 if flags is None else flags.data_ptr() for flags in (real, cuts))
        given = 0 if priorities is None else priorities.ctypes.data
        self.append([leaf.data_ptr() for leaf in leaves.values()], steps, mask, last, given, envs)

    def append(
        self, addresses: list[int], steps: int, mask: int, cuts: int = 0, priorities: int = 0, envs: Ints | None = None
    ) -> None:
        """This is `store`, but it takes addresses, and 0 for `None`."""
        sources = self._pack(*addresses)
        chosen, count = (0, len(self.counts)) if envs is None else (address_of(envs), len(envs))
        if self.arena.writes:
            self.arena.writes.begin()
        if not self.pools:
            _append(self._address, sources, mask, cuts, priorities, chosen, count, 0, steps, steps, None)
            return
        # Pools make room for the worst case, so they get a long run of steps in pieces.
        piece = max(1, self.length // (128 * max(self.pooled.values())))
        for start in range(0, steps, piece):
            stop = min(start + piece, steps)
            for pool in self.pools:
                pool.reserve(count * (stop - start))
            _append(self._address, sources, mask, cuts, priorities, chosen, count, start, stop, steps, self._records)

    def write(self, slots: Ints, leaves: Tensors) -> None:
        """Replaces the values in `slots` of keys that are not pooled. The leaves are as the schema says."""
        leaves = {key: on_host(leaf) for key, leaf in leaves.items()}
        sources = np.array([leaves[key].data_ptr() if key in leaves else 0 for key in self._entries], np.int64)
        if self.arena.writes:
            self.arena.writes.begin()
        _write(self._address, sources, slots, self._records)

    def recover(self) -> None:
        """Makes a shared ring whole after a process died with the lock. It may itself be cut short and run again."""
        assert self._undo is not None
        undo = self._undo[:_UNDO_BYTES].view(_UNDO)[0]
        if undo["pending"]:
            slot, env = undo["slot"], undo["slot"] // self.length
            self.rows[slot], self.ends[slot] = self._undo[_UNDO_BYTES:], undo["end"]
            self.counts[env], self.dropped_ends[env] = undo["count"], undo["dropped_end"]
            for pool in self.pools:
                pool.links[slot] = pool.links[-1]
            if self.tree:
                self.tree.leaves[slot] = undo["priority"]
            undo["pending"] = False
        self.derive()

    def derive(self) -> None:
        """Computes what follows from the slots: who uses each frame, and the tree's inner nodes."""
        for pool in self.pools:
            pool.recount(np.concatenate(self.filled(pool.links)))
        if self.tree:
            self.tree.rebuild()

    def cut(self, mask: torch.Tensor | None = None) -> None:
        """Ends the trajectory at the newest step of each environment in `mask`."""
        envs = np.flatnonzero((self.counts > 0) & (mask is None or on_host(mask).numpy()))
        self.ends[envs * self.length + (self.counts[envs] - 1) % self.length] = 1

    def cut_before_starts(self) -> None:
        """Ends a trajectory wherever the next stored step starts one. A save need not have those ends."""
        _cut_before_starts(self._table, self.rows, self.ends, self.counts)

    def require_unchanged(self) -> None:
        """Raises if another process has written to the rows, or replaced the ring. Call it after a read."""
        self.arena.require_unchanged()

    def read(self, firsts: Ints, lasts: Ints, batch: tuple[int, ...]) -> Tensors:
        """Returns new tensors, with the keys under "next" from the slots `lasts`, and the others from `firsts`."""
        # Through NumPy, which takes half the time of torch.empty.
        leaves = {key: torch.from_numpy(np.empty(batch + dims, held)) for key, (dims, held) in self._forms.items()}
        for key, dtype in self._carried.items():
            leaves[key] = leaves[key].view(dtype)
        targets = np.array([leaf.data_ptr() for leaf in leaves.values()], np.int64)
        _read(targets, firsts, lasts, self._table, self.rows)
        for pool in self.pools:
            pool.read(firsts, lasts, targets)
        return leaves

    def read_key(self, key: Key, slots: Ints) -> torch.Tensor:
        """Returns the values in `slots` of one key, which is under "next" if it is pooled."""
        spec, flat = self.columns.specs[key], slots.reshape(-1)
        leaf = torch.empty(slots.shape + spec.dims, dtype=spec.dtype, device=CPU)
        if key in self._entries:
            _read(np.full(len(self._forms), leaf.data_ptr(), np.int64), flat, flat, self._entries[key], self.rows)
        else:
            self.pools[list(self.pooled).index(key[1:])].read_twin(flat, leaf.data_ptr())
        return leaf


@routine
def _has_start_marks(table: Ints) -> bool:
    for leaf in range(len(table)):  # noqa: SIM110 (numba has no generator expressions)
        if table[leaf, _IS_INIT] or table[leaf, _IS_ID]:
            return True
    return False


@routine
def _starts_trajectory(table: Ints, row: int, previous_row: int) -> bool:
    """Takes the addresses of two rows."""
    for leaf in range(len(table)):
        if table[leaf, _IS_INIT] or table[leaf, _IS_ID]:
            value = array_at(row + table[leaf, _OFFSET], table[leaf, _NBYTES], np.uint8)
            before = array_at(previous_row + table[leaf, _OFFSET], len(value), np.uint8)
            for byte in range(len(value)):
                if value[byte] != (before[byte] if table[leaf, _IS_ID] else 0):
                    return True
    return False


@kernel
def _cut_before_starts(table: Ints, rows: Bytes, ends: Bytes, counts: Ints) -> None:
    length = len(ends) // len(counts)
    for env in range(len(counts) if _has_start_marks(table) else 0):
        for step in range(max(counts[env] - length, 0) + 1, counts[env]):
            previous = env * length + (step - 1) % length
            if _starts_trajectory(table, address_of(rows[env * length + step % length]), address_of(rows[previous])):
                ends[previous] = 1


@routine
def _prefetch_row(address: int, width: int) -> None:
    """Scattered rows are cache misses, which this lets overlap."""
    for offset in range(0, min(width, 8 * CACHE_LINE) + CACHE_LINE - 1, CACHE_LINE):
        prefetch(address + min(offset, width - 1))


@routine
def _copy_value(target: Bytes, at: int, source: int, nbytes: int) -> None:
    if nbytes == 1:  # A copy of constant size is one instruction, and not a call.
        copy(target, at, source, 1)
    elif nbytes == 4:
        copy(target, at, source, 4)
    else:
        copy(target, at, source, nbytes)


@intrinsic
def _keep_order(_: Any) -> Any:
    """Forbids the compiler to move a store across this point, where the process may be killed. It costs nothing."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.fence("seq_cst", "singlethread")

    return types.void(), generate


@routine
def _begin_write(ring: Record, slot: int, pools: Records | None) -> None:
    """Notes what a slot of a shared ring holds, so that `Ring.recover` can put it back."""
    if ring.undo:
        undo, slots = array_at(ring.undo, 1, _UNDO)[0], ring.num_envs * ring.length
        undo.slot, undo.end = slot, array_at(ring.ends, slots, np.uint8)[slot]
        undo.count = array_at(ring.counts, ring.num_envs, np.int64)[slot // ring.length]
        undo.dropped_end = array_at(ring.dropped_ends, ring.num_envs, np.uint8)[slot // ring.length]
        if ring.nodes:
            undo.priority = array_at(ring.sums, ring.nodes, np.float64)[ring.inner_nodes + slot]
        copy(array_at(ring.undo + _UNDO_BYTES, ring.width, np.uint8), 0, ring.rows + slot * ring.width, ring.width)
        if pools is not None:
            for p in range(len(pools)):
                remember_links(pools[p], slot, slots)
        _set_pending(ring, True)


@routine
def _set_pending(ring: Record, pending: bool) -> None:
    if ring.undo:
        _keep_order()
        array_at(ring.undo, 1, _UNDO)[0].pending = pending
        _keep_order()


@brief_kernel
def _append(
    address: int,
    packed: bytes,
    mask: int,
    cuts: int,
    priorities: int,
    chosen: int,
    envs_given: int,
    start: int,
    stop: int,
    steps: int,
    pools: Records | None,
) -> None:
    """Stores rows, links, ends and priorities in one kernel, so that an interrupt cannot leave half a transition."""
    ring, sources, items = array_at(address, 1, _RING)[0], np.frombuffer(packed, np.int64), envs_given * steps
    length, width, slots = ring.length, ring.width, ring.num_envs * ring.length
    table = array_at(ring.table, 7 * ring.leaves, np.int64).reshape(ring.leaves, 7)
    rows, ends = array_at(ring.rows, slots * width, np.uint8), array_at(ring.ends, slots, np.uint8)
    counts, writers = array_at(ring.counts, ring.num_envs, np.int64), array_at(ring.writers, ring.num_envs, np.int64)
    sums, lows = array_at(ring.sums, ring.nodes, np.float64), array_at(ring.lows, ring.inner_nodes, np.float64)
    real, last = array_at(mask, items, np.uint8), array_at(cuts, items, np.uint8)
    given, envs = array_at(priorities, items, np.float64), array_at(chosen, envs_given, np.int64)
    dropped_ends, looks_back = (
        array_at(ring.dropped_ends, ring.num_envs, np.uint8),
        length > 1 and _has_start_marks(table),
    )
    for i in range(-_ENVS_AHEAD, envs_given):
        if i + _ENVS_AHEAD < envs_given:
            env = envs[i + _ENVS_AHEAD] if chosen else i + _ENVS_AHEAD
            slot = env * length + _position(counts[env], length)
            _prefetch_row(ring.rows + slot * width, width)
            prefetch(ring.ends + slot)
        if i < 0:
            continue
        env = envs[i] if chosen else i
        for item in range(i * steps + start, i * steps + stop):
            if mask and not real[item]:
                continue
            count = counts[env]
            position = _position(count, length)
            slot = env * length + position
            previous = (slot - 1 if position else slot + length - 1) if count else -1
            if ring.writers and writers[env] != ring.writer:  # One process's step never goes on from another's.
                if writers[env] and count:
                    ends[previous] = 1
                _keep_order()
                writers[env] = ring.writer
            _begin_write(ring, slot, pools)
            if pools is not None:  # numba compiles this only for a compact buffer.
                for p in range(len(pools)):
                    link(pools[p], sources, item, slot, previous, count >= length, slots)
            ended = cuts != 0 and last[item] != 0
            for leaf in range(len(table)):
                nbytes = table[leaf, _NBYTES]
                source = sources[table[leaf, _PLACE]] + item * nbytes
                _copy_value(rows, slot * width + table[leaf, _OFFSET], source, nbytes)
                if table[leaf, _IS_FLAG] and array_at(source, 1, np.uint8)[0]:
                    ended = True
            dropped_ends[env], ends[slot] = ends[slot], ended
            if (
                looks_back
                and count
                and _starts_trajectory(table, ring.rows + slot * width, ring.rows + previous * width)
            ):
                ends[previous] = 1
            if len(sums):
                admit(sums, lows, slot, given[item] if priorities else -1.0)
            counts[env] = count + 1
            _set_pending(ring, False)


@routine
def _position(count: int, length: int) -> int:
    """Returns `count % length`. Without signs it is one instruction."""
    return np.int64(np.uint64(count) % np.uint64(length))  # type: ignore[return-value]


@brief_kernel
def _write(address: int, sources: Ints, slots: Ints, pools: Records | None) -> None:
    """`sources` has an address, or 0, for each row of the table."""
    ring = array_at(address, 1, _RING)[0]
    table = array_at(ring.table, 7 * ring.leaves, np.int64).reshape(ring.leaves, 7)
    rows = array_at(ring.rows, ring.num_envs * ring.length * ring.width, np.uint8)
    for i in range(len(slots)):
        if slots[i] >= 0:
            _begin_write(ring, slots[i], pools)
            for leaf in range(len(table)):
                if sources[leaf]:
                    nbytes = table[leaf, _NBYTES]
                    copy(rows, slots[i] * ring.width + table[leaf, _OFFSET], sources[leaf] + i * nbytes, nbytes)
            _set_pending(ring, False)


@kernel
def _read(targets: Ints, firsts: Ints, lasts: Ints, table: Ints, rows: Bytes) -> None:
    base, width = address_of(rows), rows.shape[1]
    for i in range(-_ROWS_AHEAD, len(firsts)):
        if i + _ROWS_AHEAD < len(firsts):
            first, last = firsts[i + _ROWS_AHEAD], lasts[i + _ROWS_AHEAD]
            _prefetch_row(base + first * width, width)
            if last != first:
                _prefetch_row(base + last * width, width)
        for leaf in range(len(table) if i >= 0 else 0):
            slot, nbytes = lasts[i] if table[leaf, _IS_NEXT] else firsts[i], table[leaf, _NBYTES]
            target = array_at(targets[table[leaf, _PLACE]] + i * nbytes, nbytes, np.uint8)
            source = base + slot * width + table[leaf, _OFFSET]
            if slot < 0:
                clear(address_of(target), nbytes)
            else:
                _copy_value(target, 0, source, nbytes)
