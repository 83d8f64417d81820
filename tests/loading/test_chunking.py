"""Chunks are cut by the work that samples turn out to take, where no schema tells it."""

import numpy as np
import pytest

import batchwire as bw
from batchwire import stages as S
from batchwire.loading.runtime import chunking
from batchwire.loading.runtime.prefetch import Prefetcher
from tests import outside
from tests.helpers import encoded, pack

BATCH = 64


@pytest.fixture
def chunk_sizes(monkeypatch):
    """Returns a function that gives the number of samples in each chunk of a loop."""
    sizes, fill = [], Prefetcher._fill

    def counting(self, run, work, pieces):
        sizes.append(sum(end - begin for _, begin, end in pieces))
        return fill(self, run, work, pieces)

    def run(data, stages, indices):
        sizes.clear()
        list(bw.Loader(data, BATCH, stages=stages, indices=indices, num_workers=0))
        return list(sizes)

    monkeypatch.setattr(Prefetcher, "_fill", counting)
    monkeypatch.setattr(chunking, "_CHUNK_BYTES", 1 << 20)
    monkeypatch.setattr(chunking, "_JOINED_BYTES", 1 << 17)
    return run


def blank(side):
    return np.zeros((side, side, 3), np.uint8)


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_chunks_start_short_and_then_follow_the_images(tmp_path, chunk_sizes, format):
    data = outside.tar(tmp_path, [encoded(blank(side), format) for side in (4, 200)], format.lower())
    small = chunk_sizes(data, [S.CenterCrop(4)], [0] * 20 * BATCH)
    assert small[0] == 32
    assert max(small) >= 2 * BATCH
    assert chunk_sizes(data, [S.CenterCrop(4)], [1] * 2 * BATCH)[2:] == [8] * 8


def test_a_crop_costs_what_its_codec_decodes(tmp_path, chunk_sizes):
    samples, crop, rows = [{"image": encoded(blank(side))} for side in (400, 401)], [S.CenterCrop(8)], [0] * 2 * BATCH
    tiled = pack(tmp_path / "tiled", samples, {"image": bw.fields.Image(quality=90)})
    assert chunk_sizes(tiled, crop, rows)[-1] >= 32
    assert chunk_sizes(pack(tmp_path / "indexed", samples), crop, rows)[-1] >= 32
    progressive = [{"image": encoded(blank(side), progressive=True)} for side in (400, 401)]
    assert chunk_sizes(pack(tmp_path / "whole", progressive), crop, rows)[-1] <= 3


def test_pictures_that_a_stage_makes_large_count_too(tmp_path, chunk_sizes):
    data = pack(tmp_path, [{"image": blank(4)}], {"image": bw.fields.Image()})
    assert chunk_sizes(data, [S.Resize(200), S.PadToLargest()], [0] * 2 * BATCH)[2:] == [8] * 8
