"""The storage under a replay buffer: for each environment a circle of slots, and for each slot one row of bytes.

Step number `t` of environment `e` is in slot `e * length + t % length`. A slot of -1 is padding, and reads as zeros.
"""

import os
import struct
from itertools import starmap
from typing import Any

import numpy as np
import torch

from batchwire.batch import CPU
from batchwire.buffers import ring_writes
from batchwire.buffers.arena import Arena
from batchwire.buffers.columns import IS_INIT, TRAJECTORY_ID, AddressFinder, Columns, Tensors
from batchwire.buffers.compact import POOL, Pool
from batchwire.buffers.priorities import Doubles, SumTree
from batchwire.buffers.rows import RING, read_rows
from batchwire.buffers.shortcuts import allocator
from batchwire.buffers.tensors import on_host
from batchwire.dtypes import carrier
from batchwire.native.jit import Bytes, Ints
from batchwire.native.memory import address_of
from batchwire.schema import Key

DRAWS, SAMPLED, LAST_BATCH = range(3)
"""Places in a ring's `tally`: the calls of `sample`, the transitions that they drew, and those of the last call."""
_MANY_ENVS, _NARROW_BYTES = 64, 2048
"""With so many environments and rows so narrow, the rows of one step lie side by side, so that `add` writes one run.

Otherwise each environment's do, which suits sequences.
"""
_HUGE_BYTES = 4 << 20


class Ring:
    """Holds a buffer's transitions, and all else that changes in it.

    `rows` has the bytes at each environment and position, `ends` whether a slot is the last of its trajectory, and
    `counts` how many steps each environment has ever added. `dropped_ends` says whether the last step that an
    environment overwrote was the end of a trajectory. `pooled` gives the depth of each key's stack in a `Pool`.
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
        self._in_rows = list(entries)
        self.allocate, self._forms = allocator(), dict[tuple[int, ...], list[Any]]()
        by_step = num_envs >= _MANY_ENVS and 0 < width <= _NARROW_BYTES
        strides = (width, num_envs * width) if by_step else (length * width, width)
        memory = arena.array((slots * width,), np.uint8, bulk=True)
        self.rows = np.ndarray((num_envs, length, width), np.uint8, memory, strides=(*strides, 1))
        self._is_by_step, self._num_envs = by_step, num_envs
        self._has_extras = bool(pooled or arena.is_shared or arena.writes)
        # Only a shared ring has several writers, and outlives one that is killed.
        self._writers = arena.array((num_envs,), np.int64) if arena.is_shared else None
        self._undo = arena.array((ring_writes.UNDO.itemsize + width,), np.uint8) if arena.is_shared else None
        self._nodes = (self.tree.sums, self.tree.lows) if self.tree else (np.zeros(0), np.zeros(0))
        arrays = (self._table, self.rows, self.ends, self.counts, self.dropped_ends, *self._nodes)
        addresses = [0 if array is None else address_of(array) for array in (*arrays, self._writers, self._undo)]
        sizes = (num_envs, length, width, *strides, len(self._table), *map(len, self._nodes), os.getpid())
        self._record = np.array([(*addresses, *sizes)], RING)
        self.address, self._pack = address_of(self._record), struct.Struct(f"{len(columns.specs)}q").pack

    @property
    def stored(self) -> Ints:
        """How many steps each environment has in store."""
        return np.minimum(self.counts, self.length)

    @property
    def nbytes(self) -> int:
        arrays = (self.rows, self.ends, self.counts, *self._nodes)
        return sum(array.nbytes for array in arrays) + sum(pool.nbytes for pool in self.pools)

    def filled(self, array: np.ndarray) -> list[np.ndarray]:
        """Returns, for each environment, the part of `rows` or of an array by slots that holds steps."""
        by_env = array if array is self.rows else [array[env * self.length :] for env in range(len(self.counts))]
        return [slots[:stored] for slots, stored in zip(by_env, self.stored.tolist(), strict=True)]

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
        addresses = [leaf.data_ptr() for leaf in leaves.values()]
        if steps == 1 and cuts is None and priorities is None and envs is None:
            self.add(addresses, mask)
        else:
            self._append(self._pack(*addresses), steps, mask, last, given, envs)

    def add(self, addresses: list[int], mask: int) -> None:
        """This is `store` for one step of every environment, but it takes addresses, and 0 for no mask."""
        sources = self._pack(*addresses)
        if self._has_extras:
            self._append(sources, 1, mask, 0, 0, None)
        elif not (self._is_by_step and ring_writes.append_in_lockstep(self.address, sources, mask)):
            ring_writes.append(self.address, sources, mask, 0, 0, 0, self._num_envs, 0, 1, 1, None)

    def _append(self, sources: bytes, steps: int, mask: int, cuts: int, priorities: int, envs: Ints | None) -> None:
        chosen, count = (0, len(self.counts)) if envs is None else (address_of(envs), len(envs))
        if self.arena.writes:
            self.arena.writes.begin()
        given = (self.address, sources, mask, cuts, priorities, chosen, count)
        if not self.pools:
            ring_writes.append(*given, 0, steps, steps, None)
            return
        # Pools make room for the worst case, so they get a long run of steps in pieces.
        piece = max(1, self.length // (128 * max(self.pooled.values())))
        for start in range(0, steps, piece):
            stop = min(start + piece, steps)
            for pool in self.pools:
                pool.reserve(count * (stop - start))
            ring_writes.append(*given, start, stop, steps, self._records)

    def write(self, slots: Ints, leaves: Tensors) -> None:
        """Replaces the values in `slots` of keys that are not pooled. The leaves are as the schema says."""
        leaves = {key: on_host(leaf) for key, leaf in leaves.items()}
        sources = np.array([leaves[key].data_ptr() if key in leaves else 0 for key in self._in_rows], np.int64)
        if self.arena.writes:
            self.arena.writes.begin()
        ring_writes.overwrite(self.address, sources, slots, self._records)

    def recover(self) -> None:
        """Makes a shared ring whole after a process died with the lock. It may itself be cut short and run again."""
        assert self._undo is not None
        noted, row = np.split(self._undo, [ring_writes.UNDO.itemsize])
        undo = noted.view(ring_writes.UNDO)[0]
        if undo["pending"]:
            slot, env = undo["slot"], undo["slot"] // self.length
            self.rows[env, slot % self.length], self.ends[slot] = row, undo["end"]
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
        ring_writes.cut_before_starts(self.address)

    def require_unchanged(self) -> None:
        """Raises if another process has written to the rows, or replaced the ring. Call it after a read."""
        self.arena.require_unchanged()

    def read(self, firsts: Ints, lasts: Ints, batch: tuple[int, ...]) -> Tensors:
        """Returns new tensors, with the keys under "next" from the slots `lasts`, and the others from `firsts`."""
        leaves, targets = self.room_for(batch)
        read_rows(self.address, targets, firsts, lasts)
        for pool in self.pools:
            pool.read(firsts, lasts, np.frombuffer(targets, np.int64))
        return leaves

    def room_for(self, batch: tuple[int, ...]) -> tuple[Tensors, bytes]:
        """Returns an empty tensor for each key, and their addresses as kernels take them."""
        leaves = self._empty_leaves(batch)
        return dict(zip(self.columns.specs, leaves, strict=False)), self._pack(*map(torch.Tensor.data_ptr, leaves))

    def _empty_leaves(self, batch: tuple[int, ...]) -> list[torch.Tensor]:
        """NumPy makes large ones, since it asks for huge pages. torch is quicker for a small batch like the last."""
        if batch in self._forms:
            return list(starmap(self.allocate, self._forms[batch]))
        specs = self.columns.specs.values()
        leaves = [torch.from_numpy(np.empty(batch + spec.dims, carrier(spec.dtype))).view(spec.dtype) for spec in specs]
        if sum(leaf.nbytes for leaf in leaves) < _HUGE_BYTES:
            self._forms = {batch: [(tuple(leaf.shape), leaf.stride(), leaf.dtype) for leaf in leaves]}
        return leaves

    def read_key(self, key: Key, slots: Ints) -> torch.Tensor:
        """Returns the values in `slots` of one key, which is under "next" if it is pooled."""
        spec, flat = self.columns.specs[key], slots.reshape(-1)
        leaf = torch.empty(slots.shape + spec.dims, dtype=spec.dtype, device=CPU)
        if key in self._in_rows:
            targets = (leaf.data_ptr() if other == key else 0 for other in self.columns.specs)
            read_rows(self.address, self._pack(*targets), flat, flat)
        else:
            self.pools[list(self.pooled).index(key[1:])].read_twin(flat, leaf.data_ptr())
        return leaf
