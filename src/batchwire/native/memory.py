"""Addresses as arrays.

Rows live in many mapped files and go to many batches, so kernels are handed addresses rather than one
array. Whoever makes an address checks its bounds and keeps its memory alive.

`NUMBA_BOUNDSCHECK=1` compares an index with the length that its array claims, and never checks an address. So it
sees an index into what `array_at` returns, and all that `copy` writes. It does not see a wrong address or count given
to `array_at`, nor what `copy` reads.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numpy.typing import NDArray

from batchwire.native.jit import Bytes, Ints, brief_kernel, check_index, intrinsic, kernel, routine

CACHE_LINE = 64
BYTES_AHEAD = 8192
"""How far ahead a long copy prefetches."""
_POINTER = ir.IntType(8).as_pointer()


def _checked_pointer(context: Any, builder: Any, kind: Any, target: Any, at: Any, nbytes: Any) -> Any:
    """Points to byte `at` of a contiguous array. Under `NUMBA_BOUNDSCHECK=1`, `nbytes` must fit from there on."""
    array = context.make_array(kind)(context, builder, target)
    limit = builder.add(builder.mul(array.nitems, array.itemsize), at.type(1))
    check_index(context, builder, at, limit)
    check_index(context, builder, nbytes, builder.sub(limit, at))
    return builder.gep(builder.bitcast(array.data, _POINTER), [at])


@intrinsic
def check_room(_: Any, target: Any, at: Any, nbytes: Any) -> Any:
    """The check that `copy` makes under `NUMBA_BOUNDSCHECK=1`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _checked_pointer(context, builder, target, *args)

    return types.void(target, types.int64, types.int64), generate


@intrinsic
def copy(_: Any, target: Any, at: Any, source: Any, nbytes: Any) -> Any:
    """Copies `nbytes` from the address `source` into a contiguous array, from its byte `at` on."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        array, offset, address, count = args
        start = _checked_pointer(context, builder, target, array, offset, count)
        memcpy = builder.module.declare_intrinsic("llvm.memcpy", [_POINTER, _POINTER, count.type])
        volatile = ir.IntType(1)(0)
        builder.call(memcpy, [start, builder.inttoptr(address, _POINTER), count, volatile])

    return types.void(target, types.int64, types.int64, types.int64), generate


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Asks the CPU to fetch a cache line. A wrong address is harmless.

    It asks for the second-level cache, which can wait for several times as many lines at once as the first.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        i32 = ir.IntType(32)
        prototype = ir.FunctionType(ir.VoidType(), [_POINTER, i32, i32, i32])
        function = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=prototype)
        read, second_level, data = i32(0), i32(2), i32(1)
        builder.call(function, [builder.inttoptr(args[0], _POINTER), read, second_level, data])

    return types.void(types.int64), generate


@intrinsic
def array_at(_: Any, address: Any, count: Any, dtype: Any) -> Any:
    """A flat array of `count` elements at an address. It does not keep that memory alive."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array = context.make_array(signature.return_type)(context, builder)
        size = args[1].type(context.get_abi_sizeof(array.data.type.pointee))
        data = builder.inttoptr(args[0], array.data.type)
        context.populate_array(array, data=data, shape=[args[1]], strides=[size], itemsize=size, meminfo=None)
        return array._getvalue()

    return types.Array(dtype.dtype, 1, "C")(types.int64, types.int64, dtype), generate


def address_of(array: NDArray[Any]) -> int:
    """The address of an array's first element, for Python code and kernels alike."""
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
    """Keeps the arrays alive up to this call, since numba frees an array after its last use."""
    return types.void(arrays), lambda *_: None


@routine
def copy_from_afar(target: NDArray[Any], at: int, source: int, nbytes: int) -> None:
    """`copy` for one of many runs that follow each other in memory, and are not in the cache."""
    if nbytes < CACHE_LINE:
        copy(target, at, source, nbytes)
        return
    for done in range(0, nbytes - CACHE_LINE, CACHE_LINE):
        prefetch(source + done + BYTES_AHEAD)
        copy(target, at + done, source + done, CACHE_LINE)
    copy(target, at + nbytes - CACHE_LINE, source + nbytes - CACHE_LINE, CACHE_LINE)


@routine
def copy_bytes(target: Bytes, source: Bytes) -> None:
    """Copies as much as both arrays hold. It is several times faster than numba's slice assignment."""
    copy(target, 0, address_of(source), min(len(target), len(source)))


@routine
def clear(address: int, nbytes: int) -> None:
    target = array_at(address, nbytes, np.uint8)
    for i in range(nbytes):
        target[i] = 0


@brief_kernel
def bytes_at(address: int, count: int) -> Bytes:
    """`array_at` for Python code, as bytes."""
    return array_at(address, count, np.uint8)  # type: ignore[no-any-return]


@kernel
def copy_of(sources: Ints, nbytes: Ints) -> tuple[Ints, Bytes]:
    """Copies values of any lengths into one new buffer. Returns their addresses there, and the buffer."""
    total = 0
    for i in range(len(sources)):
        total += nbytes[i]
    buffer, addresses = np.empty(total, np.uint8), np.empty(len(sources), np.int64)
    at = 0
    for i in range(len(sources)):
        copy(buffer, at, sources[i], nbytes[i])
        addresses[i] = address_of(buffer) + at
        at += nbytes[i]
    return addresses, buffer
