"""Writes FFCV's .beton format from its description, with nothing of the reader's."""

import json
import random
import struct

import numpy as np

from tests.helpers import encoded

TYPES = {"float": 0, "int": 1, "raw": 2, "jpeg": 2, "bytes": 3, "ndarray": 4, "json": 5, "tensor": 6}
PAGE = 512


def write_beton(path, fields, samples):
    """`fields` maps each name to a key of TYPES, and `samples` are tuples. Returns the path."""
    head = b""
    for (name, kind), value in zip(fields.items(), samples[0], strict=True):
        arguments = b""
        if kind in ("ndarray", "tensor"):
            text = json.dumps(value.dtype.descr).encode()
            arguments = struct.pack("<33Q", *value.shape, *[0] * (32 - value.ndim), len(text)) + text
        head += struct.pack("<B16s1024s", TYPES[kind], name.encode(), arguments)
    rows_end = 24 + len(head) + len(samples) * len(_row(fields, samples[0], lambda payload: 0))
    pages_at, pages, table, rows = -(-rows_end // PAGE) * PAGE, bytearray(), [], []

    def allocate(payload):
        table.append((len(rows), pages_at + len(pages), len(payload)))
        pages.extend(payload)
        return table[-1][1]

    for sample in samples:
        rows.append(_row(fields, sample, allocate))
    pages.extend(bytes(-len(pages) % PAGE))
    random.Random(0).shuffle(table)
    header = struct.pack("<HHIQQ", 2, len(fields), PAGE, len(samples), pages_at + len(pages))
    front = (header + head + b"".join(rows)).ljust(pages_at, b"\0")
    path.write_bytes(front + pages + b"".join(struct.pack("<3Q", *entry) for entry in table))
    return path


def _row(fields, sample, allocate):
    row, widest = b"", 1
    for kind, value in zip(fields.values(), sample, strict=True):
        alignment = 8 if kind in ("float", "int", "ndarray", "tensor") else 1
        row += bytes(-len(row) % alignment) + _ref(kind, value, allocate)
        widest = max(widest, alignment)
    return row + bytes(-len(row) % widest)


def _ref(kind, value, allocate):
    if kind in ("float", "int"):
        return struct.pack("<d" if kind == "float" else "<q", value)
    if kind in ("raw", "jpeg"):
        payload = value.tobytes() if kind == "raw" else encoded(value, quality=90)
        return struct.pack("<BHHQ", kind == "raw", value.shape[1], value.shape[0], allocate(payload))
    if kind in ("bytes", "json"):
        payload = value if kind == "bytes" else json.dumps(value).encode() + b"\0"
        return struct.pack("<QQ", allocate(payload), len(payload))
    return struct.pack("<Q", allocate(np.asarray(value).tobytes()))
