"""Finds lost picture data in JPEG and PNG files, which Pillow would fill in without a word."""

import io
import re
import struct
import zlib

import simplejpeg
from PIL.JpegImagePlugin import JpegImageFile

from batchwire.codecs.jpeg_header import COMMENT, END, FIRST_APPLICATION, FIRST_RESTART, SCAN, coded_data, segments

END_OF_JPEG = b"\xff\xd9"

_RESTART = re.compile(rb"\xff([\xd0-\xd7])")
_SIZE_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_PROGRESSIVE, _SEQUENTIAL = (0xC2, 0xCA), (0xC0, 0xC1, 0xC9)
_ALL_COEFFICIENTS = bytes([0, 63, 0])
_FILLER = b"\x5a\xc3" * 32
# Stray bytes, and intact files of kinds that Pillow decodes but simplejpeg does not.
_HARMLESS = re.compile("extraneous bytes before marker|subsampling|Unsupported color conversion|lossless")
_INFLATED_AT_ONCE = 1 << 14  # These can become a thousand times as many.


def last_scan(data: memoryview) -> int | None:
    """Where the scan starts that brings the last bit of the picture. libjpeg does not complain if it never comes."""
    missing: dict[int, int] = {}  # For each component, a bit for each coefficient.
    progressive = False
    for marker, start, end in segments(data):
        body = data[start + 4 : end]
        if marker in _SIZE_MARKERS:
            missing, progressive = dict.fromkeys(body[6::3], 2**64 - 1), marker in _PROGRESSIVE
        elif marker == SCAN and len(body) >= 6:
            first, last, bits = body[-3:] if progressive else _ALL_COEFFICIENTS
            if not progressive and body[0] == len(missing):
                return start
            for component in missing.keys() & body[1:-3:2]:
                if bits & 0x0F == 0:
                    missing[component] &= ~((2 << last) - (1 << first))
            if not any(missing.values()):
                return start
    return None


def jpeg_loss(data: memoryview) -> str | None:
    """Why part of the JPEG's picture is lost, or None if nothing shows that it is."""
    last = last_scan(data)
    if last is None:
        return "it is truncated or damaged: a scan is missing"
    bare, scans = _bare(data, last)
    try:
        simplejpeg.decode_jpeg(bare + END_OF_JPEG, "GRAY", min_height=1, min_width=1)
    except ValueError as error:
        complaint = str(error)
        if not _HARMLESS.search(complaint):
            return f"it is truncated or damaged: {complaint}"
        # libjpeg tells only its first complaint, so a harmless one that is not at the very end may hide a loss.
        if not complaint.endswith(f"0x{END:02x}") and (any(map(_skips_a_restart, scans)) or _wants_more(bare)):
            return "it is truncated or damaged: its coded data has a gap"
    return None


def _bare(data: memoryview, last: int) -> tuple[bytes, list[memoryview]]:
    """The file without its end marker and the harmless things that libjpeg warns of, and each scan's coded data."""
    parts: list[bytes | memoryview] = [data[:2]]
    scans, sequential = [], False
    for marker, start, end in segments(data):
        sequential |= marker in _SEQUENTIAL
        whole = data[start:end]
        if marker == SCAN:
            scans.append(coded_data(data, end))
            header = bytes(whole[:-3]) + _ALL_COEFFICIENTS if sequential else whole  # Some cameras leave these zero.
            parts += [header, scans[-1]]
        elif marker != COMMENT and marker & 0xF0 != FIRST_APPLICATION:
            parts.append(whole)
        if start == last:
            break  # What follows the picture cannot harm it.
    return b"".join(parts).rstrip(b"\xff"), scans


def _skips_a_restart(scan: memoryview) -> bool:
    return any(code[0] != FIRST_RESTART + number % 8 for number, code in enumerate(_RESTART.findall(scan)))


def _wants_more(bare: bytes) -> bool:
    """Whether bytes that are added to the end change the picture, which they cannot do to a complete one."""
    plain, filled = (JpegImageFile(io.BytesIO(bare + added + END_OF_JPEG)).tobytes() for added in (b"", _FILLER))
    return plain != filled


def png_loss(data: memoryview, thorough: bool) -> str | None:
    """Why part of the PNG's picture is lost, or None. Pillow looks at neither of the checksums of its pixels.

    If the chunks' checksums are right, that is enough, unless `thorough`. Otherwise zlib's own checksum decides.
    """
    chunks, at, checksums_fit = list[memoryview](), 8, True
    while at + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, at)
        end = at + 8 + length
        if kind != b"IDAT" and chunks:
            break
        if kind == b"IDAT":
            chunks.append(data[at + 8 : end])
            checksums_fit &= zlib.crc32(data[at + 4 : end]).to_bytes(4) == data[end : end + 4]
        at = end + 4
    if checksums_fit and at + 8 <= len(data) and not thorough:
        return None
    inflater = zlib.decompressobj()
    try:
        for chunk in chunks:
            for start in range(0, len(chunk), _INFLATED_AT_ONCE):
                inflater.decompress(chunk[start : start + _INFLATED_AT_ONCE])
                if inflater.eof:
                    return None
    except zlib.error as error:
        return f"it is damaged: {error}"
    return "it is truncated or damaged: its pixels end early"
