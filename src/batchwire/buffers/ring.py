"""The storage under a replay buffer: for each environment a circle of slots, and for each slot one row of bytes.

Step number `t` of environment `e` is in slot `e * length + t % length`. A slot of -1 is padding, and reads as zeros.
"""

from pathlib import Path

import numpy as np
import torch

from batchwire.batch import CPU
from batchwire.buffers.allocation import Allocation, clear
from batchwire.buffers.columns import IS_INIT, TRAJECTORY_ID, AddressFinder, Columns, Tensors
from batchwire.buffers.compact import POOL, Pool, link
from batchwire.buffers.priorities import Doubles, SumTree, admit
from batchwire.buffers.processes import WriteCounter
from batchwire.dtypes import as_dtype, carrier
from batchwire.native.jit import Bytes, Ints, Records, brief_kernel, kernel, routine
from batchwire.native.memory import CACHE_LINE, address_of, array_at, copy, prefetch
from batchwire.schema import Key

# The table has a row for each leaf that is not pooled: its place in the schema, its bytes in a slot, and its roles.
_PLACE, _OFFSET, _NBYTES, _IS_NEXT, _IS_FLAG, _IS_INIT, _IS_ID = range(7)
_ROWS_AHEAD = 16
_NO_TREE = np.zeros(0)


class Ring:
    """Holds a buffer's transitions.

    `rows` has each slot's bytes, `ends` whether a slot is the last of its trajectory, and `counts` how many steps each
    environment has ever added. `pooled` gives the depth of the stack for each key that is kept in a `Pool`.
    """

    def __init__(
        self, columns: Columns, num_envs: int, length: int, pooled: dict[Key, int], tree: bool, folder: Path | None
    ) -> None:
        slots = num_envs * length
        self.columns, self.length, self.pooled = columns, length, pooled
        self.finder = AddressFinder(columns, num_envs)
        self.counts, self.ends = np.zeros(num_envs, np.int64), np.zeros(slots, np.uint8)
        self.tree = SumTree(slots) if tree else None
        self._nodes = (self.tree.sums, self.tree.lows) if self.tree else (_NO_TREE, _NO_TREE)
        self._records = np.zeros(len(pooled), POOL) if pooled else None
        self.pools = [
            Pool(key, depth, columns, slots, folder, record)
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
        self._memory = Allocation(slots * width, folder)
        self.rows = self._memory.view().reshape(slots, width)
        self._writes = None if folder is None else WriteCounter()

    @property
    def stored(self) -> Ints:
        """How many steps each environment has in store."""
        return np.minimum(self.counts, self.length)

    @property
    def nbytes(self) -> int:
        arrays = (self.rows, self.ends, self.counts, *self._nodes)
        return sum(array.nbytes for array in arrays) + sum(pool.nbytes for pool in self.pools)

    def append(self, addresses: list[int], steps: int, mask: int, cuts: int) -> None:
        """Copies in leaves of batch size `[num_envs, steps]` from their addresses, which are in the schema's order.

        `mask` and `cuts` are the addresses of bool arrays of that shape, or 0. They say which steps are real, and after
        which a trajectory ends.
        """
        sources = np.array(addresses, np.int64)
        if self._writes:
            self._writes.begin()
        # Pools make room for the worst case, so they get a long run of steps in pieces.
        piece = max(1, self.length // (128 * max(self.pooled.values()))) if self.pools else steps
        for start in range(0, steps, piece):
            stop = min(start + piece, steps)
            for pool in self.pools:
                pool.reserve(len(self.counts) * (stop - start))
            _append(
                sources, mask, cuts, start, stop, steps,
                self._table, self.rows, self.ends, self.counts, *self._nodes, self._records,
            )  # fmt: skip

    def cut(self, mask: np.ndarray | bool = True) -> None:
        """Ends the trajectory at the newest step of each environment in `mask`."""
        envs = np.flatnonzero((self.counts > 0) & mask)
        self.ends[envs * self.length + (self.counts[envs] - 1) % self.length] = 1

    def cut_before_starts(self) -> None:
        """Ends a trajectory wherever the next stored step starts one. A save need not have those ends."""
        _cut_before_starts(self._table, self.rows, self.ends, self.counts)

    def require_unchanged(self) -> None:
        """Raises if another process has written to the rows. Call it after a read."""
        if self._writes:
            self._writes.require_none_since_fork()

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
        """Returns the values in `slots` of one key under "next"."""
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
def _starts_trajectory(table: Ints, rows: Bytes, slot: int, previous: int) -> bool:
    for leaf in range(len(table)):
        if table[leaf, _IS_INIT] or table[leaf, _IS_ID]:
            for byte in range(table[leaf, _OFFSET], table[leaf, _OFFSET] + table[leaf, _NBYTES]):
                if rows[slot, byte] != (rows[previous, byte] if table[leaf, _IS_ID] else 0):
                    return True
    return False


@kernel
def _cut_before_starts(table: Ints, rows: Bytes, ends: Bytes, counts: Ints) -> None:
    length = len(ends) // len(counts)
    for env in range(len(counts) if _has_start_marks(table) else 0):
        for step in range(max(counts[env] - length, 0) + 1, counts[env]):
            previous = env * length + (step - 1) % length
            if _starts_trajectory(table, rows, env * length + step % length, previous):
                ends[previous] = 1


@brief_kernel
def _append(
    sources: Ints,
    mask: int,
    cuts: int,
    start: int,
    stop: int,
    steps: int,
    table: Ints,
    rows: Bytes,
    ends: Bytes,
    counts: Ints,
    sums: Doubles,
    lows: Doubles,
    pools: Records | None,
) -> None:
    """Stores rows, links, ends and priorities in one kernel, so that an interrupt cannot leave half a transition."""
    length = len(ends) // len(counts)
    looks_back = length > 1 and _has_start_marks(table)
    real, last = array_at(mask, len(counts) * steps, np.uint8), array_at(cuts, len(counts) * steps, np.uint8)
    for env in range(len(counts)):
        for item in range(env * steps + start, env * steps + stop):
            if mask and not real[item]:
                continue
            count = counts[env]
            slot = env * length + count % length
            if pools is not None:  # numba compiles this only for a compact buffer.
                previous = env * length + (count - 1) % length if count else -1
                for p in range(len(pools)):
                    link(pools[p], sources, item, slot, previous, count >= length, len(ends))
            ends[slot] = cuts != 0 and last[item] != 0
            row = slot * rows.shape[1]
            for leaf in range(len(table)):
                nbytes = table[leaf, _NBYTES]
                copy(rows, row + table[leaf, _OFFSET], sources[table[leaf, _PLACE]] + item * nbytes, nbytes)
                if table[leaf, _IS_FLAG] and rows[slot, table[leaf, _OFFSET]]:
                    ends[slot] = 1
            if looks_back and count:
                previous = env * length + (count - 1) % length
                if _starts_trajectory(table, rows, slot, previous):
                    ends[previous] = 1
            if len(sums):
                admit(sums, lows, slot)
            counts[env] = count + 1


@kernel
def _read(targets: Ints, firsts: Ints, lasts: Ints, table: Ints, rows: Bytes) -> None:
    base, width = address_of(rows), rows.shape[1]
    for i in range(-_ROWS_AHEAD, len(firsts)):
        if i + _ROWS_AHEAD < len(firsts):  # Random rows are cache misses; overlap them.
            first, last = firsts[i + _ROWS_AHEAD], lasts[i + _ROWS_AHEAD]
            for offset in range(0, min(width, 8 * CACHE_LINE) + CACHE_LINE - 1, CACHE_LINE):
                prefetch(base + first * width + min(offset, width - 1))
                if last != first:
                    prefetch(base + last * width + min(offset, width - 1))
        for leaf in range(len(table) if i >= 0 else 0):
            slot, nbytes = lasts[i] if table[leaf, _IS_NEXT] else firsts[i], table[leaf, _NBYTES]
            target = array_at(targets[table[leaf, _PLACE]] + i * nbytes, nbytes, np.uint8)
            source = base + slot * width + table[leaf, _OFFSET]
            if slot < 0:
                clear(address_of(target), nbytes)
            elif nbytes == 1:  # A copy of constant size is one instruction, and not a call.
                copy(target, 0, source, 1)
            elif nbytes == 4:
                copy(target, 0, source, 4)
            else:
                copy(target, 0, source, nbytes)
