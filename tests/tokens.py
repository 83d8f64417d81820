"""Documents whose tokens tell where they came from, and the files that other tools keep tokens in."""

import itertools
import struct

import numpy as np
import pyarrow as pa

import batchwire as bw

PAD, SEPARATOR, NO_LOSS = 0, 1, -100
MEGATRON_TYPES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "float64": 6, "float32": 7, "uint16": 8}


def documents(lengths):
    """Every token is another number, from 2 up."""
    bounds = itertools.accumulate(map(int, lengths), initial=2)
    return [list(range(first, end)) for first, end in itertools.pairwise(bounds)]


def corpus(lists, dtype="int32", **others):
    column = pa.array(lists, pa.list_(pa.from_numpy_dtype(dtype)))
    return bw.open(pa.table({"input_ids": column, **others}))


def numbered_corpus(lengths):
    """A dataset with the keys "input_ids" and "row". Its tokens count through 1 to 50, as a tiny vocabulary needs."""
    offsets = np.cumsum([0, *lengths])
    tokens = pa.LargeListArray.from_arrays(offsets, 1 + np.arange(offsets[-1]) % 50)
    table = pa.table({"input_ids": tokens, "row": np.arange(len(offsets) - 1)})
    return bw.open(table, fields={"input_ids": bw.fields.Ragged()})


def segments(row, key="input_ids"):
    """A packed row's values, cut where its positions restart."""
    starts = np.flatnonzero(row["position_ids"].numpy() == 0)
    return [part.tolist() for part in np.split(row[key].numpy(), starts[1:])]


def texts(rows):
    """The segments of all rows, without the padding."""
    return [segment for row in rows for segment in segments(row) if segment[0] != PAD]


def write_megatron(prefix, sequences, dtype="uint16", bounds=None):
    """`bounds` are the sequences at which documents begin, and then the number of sequences."""
    bounds = range(len(sequences) + 1) if bounds is None else bounds
    lengths = np.array(list(map(len, sequences)), "<i4")
    offsets = (np.cumsum(lengths) - lengths) * np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, MEGATRON_TYPES[dtype], len(sequences), len(bounds))
    arrays = lengths, offsets.astype("<i8"), np.array(bounds, "<i8")
    prefix.with_suffix(".idx").write_bytes(header + b"".join(array.tobytes() for array in arrays))
    np.array(list(itertools.chain(*sequences)), dtype).tofile(prefix.with_suffix(".bin"))
    return prefix.with_suffix(".bin")
