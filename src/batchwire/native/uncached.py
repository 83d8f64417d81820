"""Stores whole cache lines past the cache. A plain store first reads its line from memory."""

from typing import Any

from llvmlite import ir
from numba import extending, types
from numpy.typing import NDArray

from batchwire.native.jit import intrinsic, routine
from batchwire.native.memory import BYTES_AHEAD, CACHE_LINE, address_of, check_room, copy, prefetch

_VECTOR = ir.VectorType(ir.IntType(8), CACHE_LINE)


class _Line(types.Type):  # type: ignore[misc]
    """The bytes of a cache line, as a kernel's variable."""

    def __init__(self) -> None:
        super().__init__("cache line")


@extending.register_model(_Line)
class _InRegister(extending.models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _VECTOR)


@intrinsic
def line_at(_: Any, address: Any) -> Any:
    """The 64 bytes from any address on."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.inttoptr(args[0], _VECTOR.as_pointer()), align=1)

    return _Line()(types.int64), generate


@intrinsic
def _joined(_: Any, head: Any, count: Any, tail: Any) -> Any:
    """The first `count` bytes of one line, and the others of another."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        one = builder.insert_element(_VECTOR(None), builder.trunc(args[1], ir.IntType(8)), ir.IntType(32)(0))
        counts = builder.shuffle_vector(one, one, ir.VectorType(ir.IntType(32), CACHE_LINE)(None))
        return builder.select(builder.icmp_signed("<", _VECTOR(list(range(CACHE_LINE))), counts), args[0], args[2])

    return head(head, types.int64, tail), generate


@intrinsic
def store_line(_: Any, address: Any, line: Any) -> Any:
    """The address must be the start of a cache line."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        store = builder.store(args[1], builder.inttoptr(args[0], _VECTOR.as_pointer()), align=CACHE_LINE)
        store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))

    return types.void(types.int64, line), generate


@intrinsic
def finish_uncached_stores(_: Any) -> Any:
    """Only after this are other threads sure to see what was stored past the cache."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), generate


@routine
def store_uncached(target: NDArray[Any], at: int, source: int, nbytes: int) -> None:
    """Like `copy`, but past the cache if it starts on a cache line."""
    check_room(target, at, nbytes)
    start, done = address_of(target) + at, 0
    while start % CACHE_LINE == 0 and done + CACHE_LINE <= nbytes:
        store_line(start + done, line_at(source + done))
        done += CACHE_LINE
    if done < nbytes:
        copy(target, at + done, source + done, nbytes - done)


@routine
def copy_uncached(target: NDArray[Any], at: int, source: int, nbytes: int) -> None:
    """`store_uncached` for a long run that may start anywhere, and whose source is not in the cache either."""
    head = min(-(address_of(target) + at) % CACHE_LINE, nbytes)
    tail = nbytes - (nbytes - head) % CACHE_LINE
    for ahead in range(0, min(BYTES_AHEAD, nbytes), CACHE_LINE):
        prefetch(source + ahead)
    check_room(target, at, nbytes)
    copy(target, at, source, head)
    for done in range(head, tail, CACHE_LINE):
        prefetch(source + min(done + BYTES_AHEAD, nbytes))
        store_line(address_of(target) + at + done, line_at(source + done))
    copy(target, at + tail, source + tail, nbytes - tail)


@routine
def appended(line: Any, address: int, source: int, nbytes: int) -> Any:
    """Copies to an address whose cache line so far is `line`. It stores the lines that fill up, and returns the last.

    So short values can be joined without a buffer, whose stores would wait behind the slow ones. It reads up to a
    line's length before and after the source.
    """
    start, shift = address & -CACHE_LINE, source - address
    line = _joined(line, address - start, line_at(start + shift))
    while start + CACHE_LINE <= address + nbytes:
        store_line(start, line)
        start += CACHE_LINE
        line = line_at(start + shift)
    return line
