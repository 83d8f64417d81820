"""Where the files in a tar archive lie.

`tarfile` takes several times as long for each member, and every rank lists every shard when it starts.
"""

import re
import struct
import zlib
from collections.abc import Iterator

from batchwire.errors import FormatError
from batchwire.native.jit import Bytes
from batchwire.schema import quote

_BLOCK = 512
_HEADER = struct.Struct("100s24x12s12x8sc100x6s82x155s12x")  # name, size, checksum, type, magic, prefix
_FILES = (b"0", b"\0", b"7")
_PAX, _LONG_NAME, _IGNORED = b"x", b"L", (b"5", b"g", b"K", b"V")
_PAX_RECORD = re.compile(rb"(?:^|\n)\d+ (path|size|GNU\.sparse\.\w+)=([^\n]*)")
_END = bytes(_BLOCK)
_MOST_PADDING = 1 << 20  # More zeros than this are a download that never filled its file.


def tar_members(data: Bytes) -> Iterator[tuple[str, int, int]]:
    """The name, offset and size of each file, in the ustar, GNU or pax format."""
    view, at, last, extended = data.data, 0, 0, dict[bytes, bytes]()
    while at < min(len(view), last + _MOST_PADDING):
        header = bytes(view[at : at + _BLOCK])
        at += _BLOCK
        if header == _END:  # Archives that were joined with `cat` go on after their end.
            if at == len(view):
                return
            continue
        if len(header) < _BLOCK:
            break
        name, size, kind = _parse(header, extended, at - _BLOCK)
        if at + size > len(view):
            break
        if kind == _PAX:
            extended.update(_PAX_RECORD.findall(view[at : at + size]))
        elif kind == _LONG_NAME:
            extended[b"path"] = bytes(view[at : at + size]).rstrip(b"\0")
        elif kind in _FILES and extended.keys() <= {b"path", b"size"}:
            yield name, at, size
            extended = {}
        elif kind in _IGNORED:
            extended = {}
        else:
            raise FormatError(
                f"{quote(name)} is a link or a special file. Make the shard with tar --dereference --hard-dereference"
            )
        at = last = at + size + -size % _BLOCK
    raise FormatError("it is truncated, or is no tar archive")


def _parse(header: bytes, extended: dict[bytes, bytes], at: int) -> tuple[str, int, bytes]:
    name, stored_size, checksum, kind, magic, prefix = _HEADER.unpack(header)
    try:
        size = int(extended[b"size"]) if b"size" in extended else _number(stored_size)
        sound = size >= 0 and _number(checksum) == _sum(header) - sum(checksum) + sum(b" " * len(checksum))
    except ValueError:
        sound = False
    if not sound:
        raise FormatError(f"it is damaged at byte {at}, or is no tar archive")
    name = name.partition(b"\0")[0]
    if magic == b"ustar\0" and prefix[0]:
        name = prefix.partition(b"\0")[0] + b"/" + name
    return extended.get(b"path", name).decode(errors="backslashreplace"), size, kind


def _number(field: bytes) -> int:
    return int.from_bytes(field[1:]) if field[0] == 0x80 else int(field.partition(b"\0")[0].strip() or b"0", 8)


def _sum(header: bytes) -> int:
    """The low half of Adler-32 is one more than the sum of the bytes, and 256 of them cannot wrap it."""
    return (zlib.adler32(header[:256]) & 0xFFFF) + (zlib.adler32(header[256:]) & 0xFFFF) - 2
