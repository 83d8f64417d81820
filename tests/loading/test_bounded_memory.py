"""Memory is a few batches and a bounded amount besides, however large the rows turn out to be."""

import contextlib
import functools
import itertools
import threading
import tracemalloc

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import batchwire as bw
from batchwire import stages as S
from batchwire.data import costs
from batchwire.data.dataset import source_of
from batchwire.loading.runtime.prefetch import Prefetcher
from tests import outside
from tests.helpers import assert_same_batches, encoded, flat, pack, photo, rows_of

MIB = 1 << 20
SIDE, ROWS = 1024, 48  # 144 MiB of pixels, in files of a few kilobytes.
CROP = S.RandomResizedCrop(8)


@functools.cache
def blank(format, side=SIDE):
    return encoded(np.zeros((side, side, 3), np.uint8), format)


def peak_of(function):
    """NumPy's and numba's memory is traced too."""
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def peak_of_a_batch(data, stages):
    bw.Loader(data, 2, stages=stages).peek()  # Compiling takes memory too.
    return peak_of(bw.Loader(data, ROWS, stages=stages).peek)


def unchanged(sample, rng):
    return sample


@pytest.mark.parametrize("make", outside.FOR_ANY_FORMAT)
def test_files_that_are_decoded_as_they_are_read_are_not_all_held(tmp_path, make):
    assert peak_of_a_batch(make(tmp_path, [blank("PNG", 8)] * 2 + [blank("PNG")] * (ROWS - 2)), [CROP]) < 64 * MIB


PIPELINES = {
    "views": [S.Views({"a": [CROP], "b": [CROP]})],
    "rotation": [S.RandomRotation(10), CROP],
    "colour": [S.ColorJitter(0.4), CROP],
    "function": [S.PerSample(unchanged), CROP],
    "padded": [S.ColorJitter(0.4), S.ScaleJitter(16), S.PadToLargest()],
}


@pytest.mark.parametrize("stages", PIPELINES.values(), ids=PIPELINES)
def test_stages_before_the_crop_do_not_hold_all_the_pixels(tmp_path, stages):
    assert peak_of_a_batch(outside.ffcv_file(tmp_path, [blank("JPEG")] * ROWS), stages) < 80 * MIB


@pytest.mark.parametrize("field", [bw.fields.Image(), bw.fields.Image(quality=90)], ids=["kept", "re-encoded"])
def test_packed_photos_are_not_all_held(tmp_path, field):
    ds = pack(tmp_path, [{"image": blank("JPEG")}], {"image": field})
    assert peak_of_a_batch([ds] * ROWS, PIPELINES["views"]) < 80 * MIB


def test_the_frames_of_large_clips_are_not_all_held():
    clips = {"clip": torch.zeros(ROWS, 4, 3, SIDE // 2, SIDE // 2, dtype=torch.uint8)}
    assert peak_of_a_batch(TensorDict(clips, [ROWS]), [S.ColorJitter(0.4, keys="clip"), CROP]) < 80 * MIB


def enlarged(sample, rng):
    return {"image": torch.zeros(3, SIDE, SIDE, dtype=torch.uint8)}


@pytest.mark.parametrize(
    "stages", [[S.Resize(SIDE), S.Resize(16)], [S.PerSample(enlarged)]], ids=["resize", "function"]
)
def test_pictures_that_a_stage_makes_large_are_not_all_held(tmp_path, stages):
    assert peak_of_a_batch(pack(tmp_path, [{"image": blank("PNG", 8)}] * ROWS), [*stages, CROP]) < 64 * MIB


def test_large_values_that_a_function_reduces_are_not_all_held(tmp_path):
    ds = pack(tmp_path, [{"audio": bytes(4 * MIB)}], {"audio": bw.fields.Bytes()})
    measure = S.PerSample(lambda sample, rng: {"length": len(sample["audio"])})
    assert peak_of_a_batch([ds] * ROWS, [measure]) < 48 * MIB


LARGE_VALUES = {
    "bytes": (bw.fields.Bytes(), lambda size: bytes(size)),
    "text": (bw.fields.Text(), lambda size: "x" * size),
    "json": (bw.fields.Json(), lambda size: {"parts": ["x" * size]}),
    "ragged": (bw.fields.Ragged(), lambda size: np.zeros(size, np.uint8)),
}


@pytest.mark.parametrize(("field", "value"), LARGE_VALUES.values(), ids=LARGE_VALUES)
def test_only_a_few_batches_of_large_values_are_made_ahead(tmp_path, monkeypatch, field, value):
    monkeypatch.setattr("batchwire.loading.runtime.prefetch._COLLATED_BYTES", MIB)
    ds = pack(tmp_path, [{"x": value(MIB // 4)}], {"x": field})
    asked = []

    def counting(items):
        for item in items:
            asked.append(item)
            yield item

    loader = bw.Loader(ds, 4, indices=[0] * 400, num_workers=8)
    batches = Prefetcher.batches
    monkeypatch.setattr(
        Prefetcher, "batches", lambda self, work, *rest: batches(self, work._replace(items=counting(work.items)), *rest)
    )
    assert max(len(asked) - delivered for delivered, _ in enumerate(loader)) <= 4


def test_small_values_are_made_on_all_threads(tmp_path):
    together = threading.Barrier(6)

    def meet(sample, rng):
        if 10 <= sample["row"] < 16:
            together.wait(60)
        return sample

    ds = pack(tmp_path, [{"row": row, "caption": "a cat"} for row in range(20)])
    assert flat(rows_of(bw.Loader(ds, 1, stages=[S.PerSample(meet)], num_workers=6))) == list(range(20))


def test_reading_through_large_rows_holds_few_of_them(tmp_path):
    source = source_of(pack(tmp_path, [{"x": b"a"}, {"x": bytes(MIB)}], {"x": bw.fields.Bytes()}))
    rows = np.array([1] * 50 + [0] * 500)
    reads = [list(map(len, refs["x",].table)) for refs in costs.read_through(source, rows, [("x",)])]
    assert flat(reads) == [MIB] * 50 + [1] * 500
    assert max(map(sum, reads)) == MIB
    assert len(reads) < 100


def test_looking_for_rows_to_skip_holds_few_large_ones(tmp_path):
    shard = outside.tar(tmp_path, [bytes(MIB)] * ROWS, "bin")
    bw.open(shard, on_error="skip")
    assert peak_of(lambda: bw.open(shard, on_error="skip")) < 8 * MIB


def test_jpegs_that_are_written_as_pixels_are_not_all_held(tmp_path):
    kept = pack(tmp_path / "kept", [{"image": blank("JPEG")}])
    pack(tmp_path / "warm", kept, {"image": bw.fields.Image(mode="RGBA")})
    convert = functools.partial(
        pack, tmp_path / "raw", [kept] * 24, {"image": bw.fields.Image(mode="RGBA")}, num_workers=0
    )
    assert peak_of(convert) < 64 * MIB


class Scenes:
    """Counts how often each sample is made."""

    def __init__(self, broken=None):
        self.made, self.broken = [], broken

    def __len__(self):
        return 21

    def __getitem__(self, row):
        self.made.append(row)
        pixels = photo(20 + 7 * (row % 5), 30 + row, row)
        return {
            "image": encoded(pixels, "PNG")[: 60 if row == self.broken else None],
            "mask": pixels[:, :, 0] // 64,
            "boxes": np.array([[1, 2, 10, 12]] * (1 + row % 3), np.float32),
            "caption": "a" * row,
            "row": row,
        }


def scene_loader(scenes, batch_size, **options):
    ds = bw.open(scenes, fields={"mask": bw.fields.Mask(), "boxes": bw.fields.Boxes()})
    jitter = S.PerSample(lambda sample, rng: {**sample, "noise": rng.random()})
    views = S.Views({"a": [S.ColorJitter(0.4), CROP], "b": [S.RandomRotation(20), CROP]})
    return bw.Loader(ds, batch_size, stages=[S.RandomHorizontalFlip(), S.RandomRotation(10), jitter, views], **options)


@pytest.mark.parametrize("portion", [1, 10_000, 1 << 20])
@pytest.mark.parametrize("batch_size", [2, 16])
def test_portions_change_no_bit_and_make_no_sample_twice(monkeypatch, portion, batch_size):
    expected = list(scene_loader(Scenes(), batch_size, num_workers=0))
    monkeypatch.setattr(costs, "PORTION_BYTES", portion)
    scenes = Scenes()
    loader = scene_loader(scenes, batch_size, num_workers=2)
    scenes.made.clear()
    batches = list(loader)
    assert sorted(scenes.made) == list(range(21))
    assert flat(batch["caption"] for batch in batches) == ["a" * row for row in range(21)]
    assert_same_batches(*([batch.exclude("caption") for batch in run] for run in (batches, expected)))


def test_a_fault_in_a_later_portion_is_named_after_the_batches_before_it(monkeypatch):
    monkeypatch.setattr(costs, "PORTION_BYTES", 10_000)
    with contextlib.closing(iter(scene_loader(Scenes(broken=14), 8))) as batches:
        assert rows_of(itertools.islice(batches, 1)) == [list(range(8))]
        with pytest.raises(bw.FormatError, match="sample 14"):
            next(batches)
