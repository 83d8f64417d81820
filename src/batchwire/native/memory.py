"""Addresses as arrays.

Rows live in many mapped files and go to many batches, so kernels are handed addresses rather than one
array. Whoever makes an address checks its bounds and keeps its memory alive.

`NUMBA_BOUNDSCHECK=1` compares an index with the length that its array claims, and never checks an address. So it
sees an index into what `array_at` returns, but not a wrong address or count given to `array_at`, and nothing that
`copy` or `stream` reads or writes.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numpy.typing import NDArray

from batchwire.native.jit import Bytes, Ints, brief_kernel, intrinsic, kernel, routine

CACHE_LINE = 64
_ROWS_AHEAD = 8
_POINTER = ir.IntType(8).as_pointer()


@intrinsic
def copy(_: Any, target: Any, source: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointers = (builder.inttoptr(address, _POINTER) for address in args[:2])
        memcpy = builder.module.declare_intrinsic("llvm.memcpy", [_POINTER, _POINTER, args[2].type])
        volatile = ir.IntType(1)(0)
        builder.call(memcpy, [*pointers, args[2], volatile])

    return types.void(types.int64, types.int64, types.int64), generate


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Asks the CPU to fetch a cache line. A wrong address is harmless."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        i32 = ir.IntType(32)
        prototype = ir.FunctionType(ir.VoidType(), [_POINTER, i32, i32, i32])
        function = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=prototype)
        read, keep, data = i32(0), i32(3), i32(1)
        builder.call(function, [builder.inttoptr(args[0], _POINTER), read, keep, data])

    return types.void(types.int64), generate


@intrinsic
def array_at(_: Any, address: Any, count: Any, dtype: Any) -> Any:
    """A flat array that counts no references."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array = context.make_array(signature.return_type)(context, builder)
        size = args[1].type(context.get_abi_sizeof(array.data.type.pointee))
        data = builder.inttoptr(args[0], array.data.type)
        context.populate_array(array, data=data, shape=[args[1]], strides=[size], itemsize=size, meminfo=None)
        return array._getvalue()

    return types.Array(dtype.dtype, 1, "C")(types.int64, types.int64, dtype), generate


def address_of(array: NDArray[Any]) -> int:
    """For Python code and kernels alike."""
    return array.ctypes.data


@extending.type_callable(address_of)  # type: ignore[untyped-decorator]
def _type_address_of(_: Any) -> Any:
    return lambda array: types.int64


@extending.lower_builtin(address_of, types.Array)  # type: ignore[untyped-decorator]
def _lower_address_of(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.ptrtoint(context.make_array(*signature.args)(context, builder, *args).data, ir.IntType(64))


@intrinsic
def borrowed(_: Any, array: Any) -> Any:
    """A view that counts no references, which are atomic and slow down a loop of slices.

    Give the array to `keep_until_here` after the last use of the view.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        view = context.make_array(array)(context, builder, *args)
        view.meminfo, view.parent = view.meminfo.type(None), view.parent.type(None)
        return view._getvalue()

    return array(array), generate


@intrinsic
def keep_until_here(_: Any, arrays: Any) -> Any:
    """numba frees an array after its last use, and this is one."""
    return types.void(arrays), lambda *_: None


@intrinsic
def _stream_line(_: Any, target: Any, source: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        to, at = (builder.inttoptr(own, ir.VectorType(ir.IntType(64), CACHE_LINE // 8).as_pointer()) for own in args)
        store = builder.store(builder.load(at, align=1), to, align=CACHE_LINE)
        store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))

    return types.void(types.int64, types.int64), generate


@intrinsic
def finish_streaming(_: Any) -> Any:
    """Only after this are other threads sure to see what `stream` wrote."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), generate


@routine
def stream(target: int, source: int, nbytes: int) -> None:
    """Copies past the cache, if `target` starts a line. A plain store first reads its line from memory."""
    at = 0
    while target % CACHE_LINE == 0 and at + CACHE_LINE <= nbytes:
        _stream_line(target + at, source + at)
        at += CACHE_LINE
    if at < nbytes:
        copy(target + at, source + at, nbytes - at)


@routine
def copy_bytes(target: Bytes, source: Bytes) -> None:
    """Copies as much as both arrays hold. Several times faster than numba's slice assignment."""
    copy(address_of(target), address_of(source), min(len(target), len(source)))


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
    return array_at(address, count, np.uint8)  # type: ignore[no-any-return]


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
        copy(targets[i], sources[i], nbytes)


@kernel
def copy_of(sources: Ints, nbytes: Ints) -> tuple[Ints, Bytes]:
    """Copies values of any lengths into one new buffer. Returns their addresses there, and the buffer."""
    total = 0
    for i in range(len(sources)):
        total += nbytes[i]
    buffer, targets = np.empty(total, np.uint8), np.empty(len(sources), np.int64)
    at = address_of(buffer)
    for i in range(len(sources)):
        copy(at, sources[i], nbytes[i])
        targets[i] = at
        at += nbytes[i]
    return targets, buffer
