"""What every source must do, checked one way."""

import pickle

import numpy as np
import torch

import batchwire as bw
from tests.helpers import pack


def assert_value(got, expected):
    if isinstance(expected, np.ndarray | np.generic):
        expected = torch.from_numpy(np.array(expected, expected.dtype.newbyteorder("=")))
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(got, expected, rtol=0, atol=0)
    else:
        assert got == expected


def assert_reads(data, expected, tmp_path, **options):
    """`expected` has each key's values. They come by index, after pickling, once packed, and from a loader."""
    ds = bw.open(data, **options)
    assert list(ds.schema) == list(expected)
    copy, packed = pickle.loads(pickle.dumps(ds)), pack(tmp_path / "packed", ds if options else data, mode="overwrite")
    for opened in (ds, copy, packed):
        assert opened.classes == ds.classes
        assert [spec.kind for spec in opened.schema.values()] == [spec.kind for spec in ds.schema.values()]
        rows = list(opened)
        for key, values in expected.items():
            for row, value in zip(rows, values, strict=True):
                assert_value(row[key], value)
    seen = []
    for batch in bw.Loader(ds if options else data, 3, shuffle=True, return_index=True):
        for at, row in enumerate(batch["index"].tolist()):
            seen.append(row)
            for key, values in expected.items():
                value = batch[key][at]
                if ds.schema[key].kind in ("ragged", "boxes"):
                    length = f"{key}_length" if isinstance(key, str) else (*key[:-1], f"{key[-1]}_length")
                    value = value[: batch[length][at]]
                assert_value(value, values[row])
    assert sorted(seen) == list(range(len(ds)))
    return ds
