"""Addresses as arrays.

Rows live in many mapped files and go to many batches, so kernels are handed addresses rather than one
array. Whoever makes an address checks its bounds and keeps its memory alive. Kernels turn it back into an
array of known length at once, so that `NUMBA_BOUNDSCHECK=1` sees every access.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numpy.typing import NDArray

from batchwire.jit import Bytes, Ints, brief_kernel, intrinsic, kernel, routine

CACHE_LINE = 64
_ROWS_AHEAD = 8


@intrinsic
def _pointer(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], cgutils.voidptr_t)

    return types.voidptr(types.int64), generate


@intrinsic
def _memcpy(_: Any, target: Any, source: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointers = (builder.inttoptr(address, cgutils.voidptr_t) for address in args[:2])
        cgutils.raw_memcpy(builder, *pointers, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Asks the CPU to fetch a cache line. A wrong address is harmless."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        i32 = ir.IntType(32)
        prototype = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, i32, i32, i32])
        function = cgutils.get_or_insert_function(builder.module, prototype, "llvm.prefetch.p0")
        read, keep, data = i32(0), i32(3), i32(1)
        builder.call(function, [builder.inttoptr(args[0], cgutils.voidptr_t), read, keep, data])

    return types.void(types.int64), generate


@routine
def array_at(address: int, count: int, dtype: Any) -> NDArray[Any]:
    return numba.carray(_pointer(address), count, dtype)  # type: ignore[no-any-return]


@routine
def address_of(array: NDArray[Any]) -> int:
    return np.int64(array.ctypes.data)  # type: ignore[return-value]


@routine
def borrowed(array: NDArray[Any]) -> NDArray[Any]:
    """A view of a contiguous array that counts no references, which are atomic and slow down a loop of slices.

    Give the array to `keep_until_here` after the last use of the view.
    """
    return numba.carray(_pointer(address_of(array)), array.shape, array.dtype)  # type: ignore[no-any-return]


@routine
def keep_until_here(arrays: tuple[NDArray[Any], ...]) -> None:
    """numba frees an array after its last use, and this is one."""


@routine
def copy_bytes(target: Bytes, source: Bytes) -> None:
    """Copies as much as both arrays hold. Several times faster than numba's slice assignment."""
    _memcpy(address_of(target), address_of(source), min(len(target), len(source)))


@routine
def stretch_of(starts: Ints, place: int) -> int:
    """The last of the ascending `starts` that is at most `place`. It has no branch for a shuffle to upset."""
    at, count = 0, len(starts)
    while count > 1:
        half = count // 2
        at += half * int(starts[at + half] <= place)
        count -= half
    return at


@brief_kernel
def bytes_at(address: int, count: int) -> Bytes:
    """For Python code: a view that does not keep its memory alive."""
    return array_at(address, count, np.uint8)


@brief_kernel
def progressions(firsts: Ints, counts: Ints, step: int) -> Ints:
    """For each `i` in turn, `counts[i]` numbers that start at `firsts[i]` and are `step` apart."""
    total = 0
    for i in range(len(counts)):
        total += counts[i]
    out, at = np.empty(total, np.int64), 0
    for i in range(len(firsts)):
        for k in range(counts[i]):
            out[at + k] = firsts[i] + k * step
        at += counts[i]
    return out


@kernel
def copy_rows(targets: Ints, sources: Ints, nbytes: int) -> None:
    for i in range(len(targets)):
        if i + _ROWS_AHEAD < len(sources):  # Shuffled rows are cache misses; overlap them.
            for offset in range(0, min(nbytes, 8 * CACHE_LINE), CACHE_LINE):
                prefetch(sources[i + _ROWS_AHEAD] + offset)
        _memcpy(targets[i], sources[i], nbytes)


@kernel
def copy_of(sources: Ints, nbytes: Ints) -> tuple[Ints, Bytes]:
    """Copies values of any lengths into one new buffer. Returns their addresses there, and the buffer."""
    total = 0
    for i in range(len(sources)):
        total += nbytes[i]
    buffer, targets = np.empty(total, np.uint8), np.empty(len(sources), np.int64)
    at = address_of(buffer)
    for i in range(len(sources)):
        _memcpy(at, sources[i], nbytes[i])
        targets[i] = at
        at += nbytes[i]
    return targets, buffer
