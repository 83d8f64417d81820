"""The kernels that change a ring's rows."""

from typing import Any

import numpy as np
from numba import types

from batchwire.buffers.compact import link, remember_links
from batchwire.buffers.priorities import admit
from batchwire.buffers.rows import (
    IS_FLAG,
    IS_ID,
    IS_INIT_MARK,
    NBYTES,
    OFFSET,
    PLACE,
    RING,
    bytes_of,
    copy_value,
    prefetch_row,
    remainder,
    start_of,
    table_of,
)
from batchwire.native.jit import Ints, Record, Records, hot_brief_kernel, intrinsic, kernel, routine
from batchwire.native.memory import CACHE_LINE, array_at, check_room, copy, prefetch
from batchwire.native.uncached import appended, finish_uncached_stores, line_at, store_line

UNDO = np.dtype(
    [(name, np.int64) for name in ("pending", "slot", "count", "end", "dropped_end")] + [("priority", "f8")]
)
"""What a slot held before the write that is pending. The bytes of its row follow."""
_UNDO_BYTES = UNDO.itemsize
_ENVS_AHEAD = 8


@routine
def _has_start_marks(table: Ints) -> bool:
    for leaf in range(len(table)):  # noqa: SIM110 (numba has no generator expressions)
        if table[leaf, IS_INIT_MARK] or table[leaf, IS_ID]:
            return True
    return False


@routine
def _cut_if_start(ring: Record, env: int, step: int) -> None:
    """Ends the trajectory before a stored step, if that step's marks start one."""
    table, first_row = table_of(ring), ring.rows + env * ring.env_stride
    position, previous = remainder(step, ring.length), remainder(step - 1, ring.length)
    row, previous_row = first_row + position * ring.step_stride, first_row + previous * ring.step_stride
    for leaf in range(len(table)):
        if table[leaf, IS_INIT_MARK] or table[leaf, IS_ID]:
            value = array_at(row + table[leaf, OFFSET], table[leaf, NBYTES], np.uint8)
            before = array_at(previous_row + table[leaf, OFFSET], len(value), np.uint8)
            for byte in range(len(value)):
                if value[byte] != (before[byte] if table[leaf, IS_ID] else 0):
                    array_at(ring.ends, ring.num_envs * ring.length, np.uint8)[env * ring.length + previous] = 1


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
        undo, slots = array_at(ring.undo, 1, UNDO)[0], ring.num_envs * ring.length
        undo.slot, undo.end = slot, array_at(ring.ends, slots, np.uint8)[slot]
        undo.count = array_at(ring.counts, ring.num_envs, np.int64)[slot // ring.length]
        undo.dropped_end = array_at(ring.dropped_ends, ring.num_envs, np.uint8)[slot // ring.length]
        if ring.nodes:
            undo.priority = array_at(ring.sums, ring.nodes, np.float64)[ring.inner_nodes + slot]
        copy(array_at(ring.undo + _UNDO_BYTES, ring.width, np.uint8), 0, ring.rows + start_of(ring, slot), ring.width)
        if pools is not None:
            for p in range(len(pools)):
                remember_links(pools[p], slot, slots)
        _set_pending(ring, True)


@routine
def _set_pending(ring: Record, pending: bool) -> None:
    if ring.undo:
        _keep_order()
        array_at(ring.undo, 1, UNDO)[0].pending = pending
        _keep_order()


@hot_brief_kernel
def append(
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
    ring, sources, items = array_at(address, 1, RING)[0], np.frombuffer(packed, np.int64), envs_given * steps
    length, width, slots = ring.length, ring.width, ring.num_envs * ring.length
    table, rows, ends = table_of(ring), bytes_of(ring), array_at(ring.ends, slots, np.uint8)
    counts, writers = array_at(ring.counts, ring.num_envs, np.int64), array_at(ring.writers, ring.num_envs, np.int64)
    sums, lows = array_at(ring.sums, ring.nodes, np.float64), array_at(ring.lows, ring.inner_nodes, np.float64)
    real, last = array_at(mask, items, np.uint8), array_at(cuts, items, np.uint8)
    given, envs = array_at(priorities, items, np.float64), array_at(chosen, envs_given, np.int64)
    dropped_ends = array_at(ring.dropped_ends, ring.num_envs, np.uint8)
    looks_back = length > 1 and _has_start_marks(table)
    for i in range(-_ENVS_AHEAD, envs_given):
        if i + _ENVS_AHEAD < envs_given:
            env = envs[i + _ENVS_AHEAD] if chosen else i + _ENVS_AHEAD
            position = remainder(counts[env], length)
            prefetch_row(ring.rows + env * ring.env_stride + position * ring.step_stride, width)
            prefetch(ring.ends + env * length + position)
        if i < 0:
            continue
        env = envs[i] if chosen else i
        for item in range(i * steps + start, i * steps + stop):
            if mask and not real[item]:
                continue
            count = counts[env]
            position = remainder(count, length)
            slot, row = env * length + position, env * ring.env_stride + position * ring.step_stride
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
                nbytes = table[leaf, NBYTES]
                source = sources[table[leaf, PLACE]] + item * nbytes
                copy_value(rows, row + table[leaf, OFFSET], source, nbytes)
                if table[leaf, IS_FLAG] and array_at(source, 1, np.uint8)[0]:
                    ended = True
            dropped_ends[env], ends[slot] = ends[slot], ended
            if looks_back and count:
                _cut_if_start(ring, env, count)
            if len(sums):
                admit(sums, lows, slot, given[item] if priorities else -1.0)
            counts[env] = count + 1
            _set_pending(ring, False)


@hot_brief_kernel
def overwrite(address: int, sources: Ints, slots: Ints, pools: Records | None) -> None:
    """`sources` has an address, or 0, for each row of the table."""
    ring = array_at(address, 1, RING)[0]
    table, rows = table_of(ring), bytes_of(ring)
    for i in range(len(slots)):
        if slots[i] >= 0:
            _begin_write(ring, slots[i], pools)
            for leaf in range(len(table)):
                if sources[leaf]:
                    nbytes = table[leaf, NBYTES]
                    copy(rows, start_of(ring, slots[i]) + table[leaf, OFFSET], sources[leaf] + i * nbytes, nbytes)
            _set_pending(ring, False)


@hot_brief_kernel
def append_in_lockstep(address: int, packed: bytes, mask: int) -> bool:
    """A quicker `append` of one step of every environment, for a private ring whose rows lie step by step.

    It does nothing and returns False unless all steps are real and all environments are at one position. Their rows
    are then adjacent, and can be stored past the cache.
    """
    ring, sources = array_at(address, 1, RING)[0], np.frombuffer(packed, np.int64)
    table, envs, length = table_of(ring), ring.num_envs, ring.length
    counts, real = array_at(ring.counts, envs, np.int64), array_at(mask, envs, np.uint8)
    count, apart = counts[0], 0
    for env in range(envs):
        apart |= counts[env] ^ count
    for env in range(envs if mask else 0):
        apart |= real[env] == 0
    if apart:
        return False

    ends, dropped_ends = array_at(ring.ends, envs * length, np.uint8), array_at(ring.dropped_ends, envs, np.uint8)
    position = remainder(count, length)
    for env in range(envs):
        slot = np.uint64(env * length + position)
        dropped_ends[env], counts[env] = ends[slot], count + 1
        if ends[slot]:  # Most are 0, and need not be written back to memory.
            ends[slot] = 0
    _write_step(ring, sources, position)
    for leaf in range(len(table)):
        flags = array_at(sources[table[leaf, PLACE]], envs, np.uint8)
        for env in range(envs if table[leaf, IS_FLAG] else 0):
            if flags[env]:
                ends[env * length + position] = 1
    for env in range(envs if count and length > 1 and _has_start_marks(table) else 0):
        _cut_if_start(ring, env, count)
    sums, lows = array_at(ring.sums, ring.nodes, np.float64), array_at(ring.lows, ring.inner_nodes, np.float64)
    for env in range(envs if len(sums) else 0):
        admit(sums, lows, env * length + position, -1.0)
    return True


@routine
def _write_step(ring: Record, sources: Ints, position: int) -> None:
    """Writes the adjacent rows of one step.

    The first and the last rows are copied plainly, since `appended` would read past the ends of their leaves.
    """
    table, start = table_of(ring), ring.rows + position * ring.step_stride
    first = min(CACHE_LINE, ring.num_envs)
    last = max(ring.num_envs - CACHE_LINE, first)
    _copy_rows(ring, sources, position, int(np.int64(0)), first)  # A literal would compile it once more.
    if first < last:
        address = start + first * ring.width
        check_room(bytes_of(ring), address - ring.rows, (last - first) * ring.width + CACHE_LINE)
        line = line_at(address & -CACHE_LINE)
        for env in range(first, last):
            for leaf in range(len(table)):
                nbytes = table[leaf, NBYTES]
                if nbytes:
                    line = appended(line, address, sources[np.uint64(table[leaf, PLACE])] + env * nbytes, nbytes)
                    address += nbytes
        store_line(address & -CACHE_LINE, line)
        finish_uncached_stores()
    _copy_rows(ring, sources, position, last, ring.num_envs)


@routine
def _copy_rows(ring: Record, sources: Ints, position: int, first: int, stop: int) -> None:
    table, rows = table_of(ring), bytes_of(ring)
    for env in range(first, stop):
        for leaf in range(len(table)):
            at, nbytes = position * ring.step_stride + env * ring.width + table[leaf, OFFSET], table[leaf, NBYTES]
            copy_value(rows, at, sources[table[leaf, PLACE]] + env * nbytes, nbytes)


@kernel
def cut_before_starts(address: int) -> None:
    ring = array_at(address, 1, RING)[0]
    counts = array_at(ring.counts, ring.num_envs, np.int64)
    for env in range(len(counts) if _has_start_marks(table_of(ring)) else 0):
        for step in range(max(counts[env] - ring.length, 0) + 1, counts[env]):
            _cut_if_start(ring, env, step)
