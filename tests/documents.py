"""Token data of known lengths."""

import numpy as np
import pyarrow as pa

import batchwire as bw


def documents(lengths, dtype=np.int64):
    """A dataset with the keys "row" and "input_ids". Its tokens count through 1 to 50, from row to row."""
    offsets = np.cumsum([0, *lengths])
    tokens = pa.LargeListArray.from_arrays(offsets, (1 + np.arange(offsets[-1]) % 50).astype(dtype))
    table = pa.table({"input_ids": tokens, "row": np.arange(len(offsets) - 1)})
    return bw.open(table, fields={"input_ids": bw.fields.Ragged()})
