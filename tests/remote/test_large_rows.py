import numpy as np

import batchwire as bw
from batchwire import stages as S
from batchwire.data.remote.reader import Reader
from batchwire.loading.runtime import chunking
from tests.helpers import pack


def test_large_photos_from_many_parts_are_copied_a_chunks_worth_at_a_time(store, monkeypatch):
    photos = [{"image": np.zeros((1000, 1000 - row, 3), np.uint8)} for row in range(4)]
    pack(store.folder, photos, {"image": bw.fields.Image()}, part_size=1)
    counts, read = [], Reader.read
    monkeypatch.setattr(Reader, "read", lambda self, rows, keys: counts.append(len(rows)) or read(self, rows, keys))
    monkeypatch.setattr(chunking, "_CHUNK_BYTES", 12 << 20)
    bw.Loader(store.open(), 16, stages=[S.CenterCrop(8)], indices=[0, 1, 2, 3] * 4).peek()
    assert counts == [4] * 4
