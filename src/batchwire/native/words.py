"""Bytes read and written eight at a time, and searched and hashed at the speed of memory.

A *word* is a uint64 at any alignment. Loads and stores check their bounds under `NUMBA_BOUNDSCHECK=1`.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from batchwire.native.jit import Bytes, check_index, intrinsic, kernel, routine
from batchwire.native.memory import address_of

_memchr = types.ExternalFunction("memchr", types.intp(types.intp, types.intc, types.intp))

_P1, _P2, _P3 = np.uint64(0x9E3779B185EBCA87), np.uint64(0xC2B2AE3D27D4EB4F), np.uint64(0x165667B19E3779F9)
_P4, _P5, _ZERO = np.uint64(0x85EBCA77C2B2AE63), np.uint64(0x27D4EB2F165667C5), np.uint64(0)


def _word_pointer(context: Any, builder: Any, kind: Any, array: Any, at: Any) -> Any:
    array = context.make_array(kind)(context, builder, array)
    for index in (at, builder.add(at, at.type(7))):
        check_index(context, builder, index, array.nitems)
    return builder.bitcast(builder.gep(array.data, [at]), ir.IntType(64).as_pointer())


@intrinsic
def word_at(_: Any, data: Any, at: Any) -> Any:
    """The little-endian word that starts at byte `at`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_word_pointer(context, builder, data, *args), align=1)

    return types.uint64(data, types.int64), generate


@intrinsic
def set_word(_: Any, data: Any, at: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _word_pointer(context, builder, data, args[0], args[1]), align=1)

    return types.void(data, types.int64, types.uint64), generate


@intrinsic
def swapped(_: Any, word: Any) -> Any:
    """The word with its bytes in reverse order."""
    return types.uint64(types.uint64), lambda context, builder, signature, args: builder.bswap(args[0])


@intrinsic
def _rotated(_: Any, word: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.or_(builder.shl(*args), builder.lshr(args[0], builder.sub(args[1].type(64), args[1])))

    return types.uint64(types.uint64, types.uint64), generate


@routine
def find_byte(data: Bytes, byte: int, start: int, end: int) -> int:
    """The first place from `start` up to `end` that holds this byte, or `end`. Both must lie inside the array."""
    found = _memchr(address_of(data) + start, np.int32(byte), end - start)
    return found - address_of(data) if found else end


@routine
def _round(lane: Any, word: Any) -> Any:
    return _rotated(lane + word * _P2, 31) * _P1


@kernel
def xxh64(data: Bytes, seed: int) -> int:
    """The XXH64 hash. It and its seed are signed here, as NumPy's int64 is."""
    start, at, size = np.uint64(seed), 0, len(data)
    total = start + _P5
    if size >= 32:
        a, b, c, d = start + _P1 + _P2, start + _P2, start, start - _P1
        while at + 32 <= size:
            a, b = _round(a, word_at(data, at)), _round(b, word_at(data, at + 8))
            c, d = _round(c, word_at(data, at + 16)), _round(d, word_at(data, at + 24))
            at += 32
        total = _rotated(a, 1) + _rotated(b, 7) + _rotated(c, 12) + _rotated(d, 18)
        for lane in (a, b, c, d):
            total = (total ^ _round(_ZERO, lane)) * _P1 + _P4
    total += np.uint64(size)
    while at + 8 <= size:
        total = _rotated(total ^ _round(_ZERO, word_at(data, at)), 27) * _P1 + _P4
        at += 8
    if at + 4 <= size:
        half = data[at] | data[at + 1] << 8 | data[at + 2] << 16 | data[at + 3] << 24
        total = _rotated(total ^ np.uint64(half) * _P1, 23) * _P2 + _P3
        at += 4
    while at < size:
        total = _rotated(total ^ np.uint64(data[at]) * _P5, 11) * _P1
        at += 1
    total = (total ^ total >> 33) * _P2
    total = (total ^ total >> 29) * _P3
    return int(np.int64(total ^ total >> 32))
