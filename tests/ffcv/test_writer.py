import io
import multiprocessing
import tarfile

import numpy as np
import PIL.Image
import pytest
import torch

import batchwire as bw
from batchwire.ffcv import DatasetWriter, Loader
from batchwire.ffcv import fields as F
from tests.ffcv.pipelines import column
from tests.helpers import encoded, photo


def written(path, fields, samples, workers=1, **options):
    DatasetWriter(str(path), fields, num_workers=workers).from_indexed_dataset(samples, **options)
    return Loader(str(path), 1)


@pytest.mark.parametrize("workers", [1, 2])
def test_every_field_comes_back_from_a_folder_named_beton(tmp_path, workers):
    fields = {
        "image": F.RGBImageField(),
        "label": F.IntField(),
        "weight": F.FloatField(),
        "vec": F.NDArrayField(np.dtype("float32"), (2, 2)),
        "tensor": F.TorchTensorField(torch.bfloat16, (3,)),
        "blob": F.BytesField(),
        "meta": F.JSONField(),
    }
    pixels, vec, tensor = photo(5, 7), np.arange(4, dtype="f4"), torch.arange(3).bfloat16()
    samples = [
        (pixels, np.int32(3), np.float32(0.5), vec, tensor, np.arange(1, 3, dtype="u1"), {1: (2, "é")}),
        (PIL.Image.fromarray(pixels), torch.tensor([4]), 2, vec.reshape(2, 2), -tensor, b"", None),
        (pixels[::-1], 5.0, torch.tensor(0.25), vec, tensor, b"abc", [True]),
    ]
    with torch.device("meta"):
        batches = list(written(tmp_path / "train.beton", fields, samples, workers, chunksize=2))
    assert list(batches[0].keys()) == list(fields) == list(bw.open(tmp_path / "train.beton").schema)
    image, label, weight, vecs, tensors, blob, meta = (column(batches, key) for key in fields)
    assert np.array_equal(image, [pixels, pixels, pixels[::-1]])
    assert (label.dtype, label.tolist()) == (torch.int64, [[3], [4], [5]])
    assert (weight.dtype, weight.tolist()) == (torch.float64, [[0.5], [2], [0.25]])
    np.testing.assert_array_equal(vecs.numpy(), np.stack([vec.reshape(2, 2)] * 3), strict=True)
    torch.testing.assert_close(tensors, torch.stack([tensor, -tensor, tensor]))
    assert blob.tolist() == [[1, 2, 0], [0, 0, 0], [97, 98, 99]]
    assert F.JSONField.unpack(meta) == [{"1": [2, "é"]}, None, [True]]


@pytest.mark.parametrize(
    ("options", "lossy"),
    [
        ({"write_mode": "raw"}, [0]),
        ({"write_mode": "jpg"}, [40]),
        ({"write_mode": "smart"}, [0]),
        ({"write_mode": "smart", "smart_threshold": 3 * 32 * 49}, [20]),
        ({"write_mode": "proportion", "compress_probability": 0.25}, range(4, 17)),
    ],
)
def test_the_write_mode_picks_the_images_that_become_jpegs(tmp_path, options, lossy):
    images = [photo(32, 30 + seed, seed) for seed in range(40)]
    DatasetWriter(tmp_path, {"image": F.RGBImageField(**options)}).from_indexed_dataset([(image,) for image in images])
    stored = (sample["image"].permute(1, 2, 0).numpy().astype(int) for sample in bw.open(tmp_path))
    errors = np.array([np.abs(got - image).mean() for got, image in zip(stored, images, strict=True)])
    assert np.count_nonzero(errors) in lossy
    jpegs = (np.asarray(PIL.Image.open(io.BytesIO(encoded(image, quality=90))), int) for image in images)
    by_pillow = [np.abs(jpeg - image).mean() for jpeg, image in zip(jpegs, images, strict=True)]
    np.testing.assert_allclose(errors[errors > 0], np.array(by_pillow)[errors > 0], rtol=0.25)


def test_max_resolution_shrinks_to_ffcvs_sizes_and_keeps_raw_images_raw(tmp_path):
    images = [photo(75, 101), photo(20, 30)]
    writer = DatasetWriter(tmp_path, {"image": F.RGBImageField(max_resolution=40)})
    writer.from_indexed_dataset([(image,) for image in images])
    shrunk, kept = (sample["image"].permute(1, 2, 0) for sample in bw.open(tmp_path))
    assert np.array_equal(shrunk, PIL.Image.fromarray(images[0]).resize((40, 29), PIL.Image.Resampling.BILINEAR))
    assert np.array_equal(kept, images[1])


def test_indices_choose_and_shuffle_rows_and_a_second_write_replaces_the_first(tmp_path):
    def stored(**options):
        return column(written(tmp_path, {"y": F.IntField()}, [(i,) for i in range(30)], **options), "y")[:, 0].tolist()

    assert stored(indices=[5, 1, 5]) == [5, 1, 5]
    indices = list(range(0, 30, 2))
    shuffled = stored(indices=indices, shuffle_indices=True)
    assert sorted(shuffled) == indices != shuffled


class Faulty:
    def __len__(self):
        return 50

    def __getitem__(self, index):
        return (1 // (index - 7),)


@pytest.mark.parametrize("workers", [1, 2])
def test_an_error_of_the_dataset_names_its_index_and_keeps_the_old_rows(tmp_path, workers):
    fields, before = {"y": F.IntField()}, set(multiprocessing.active_children())
    written(tmp_path, fields, [(1,)])
    with pytest.raises(bw.SchemaError, match=r"sample 5 .*dataset\[7\] raised ZeroDivisionError"):
        written(tmp_path, fields, Faulty(), workers, indices=range(2, 50), chunksize=4)
    assert len(bw.open(tmp_path)) == 1
    assert set(multiprocessing.active_children()) <= before


class Custom(F.Field):
    pass


class Overriding(F.BytesField):
    def encode(self, destination, field, malloc):
        pass


@pytest.mark.parametrize(
    ("field", "sample", "message"),
    [
        (Custom(), (1,), r'fields\["x"\], Custom: a custom FFCV Field .*batchwire.fields'),
        (Overriding(), (1,), "a custom FFCV Field"),
        (F.IntField, (1,), "is not a field"),
        (F.RGBImageField("png"), (1,), "write_mode must be"),
        (F.RGBImageField(jpeg_quality=0), (1,), "jpeg_quality must be"),
        (F.RGBImageField(), (PIL.Image.new("L", (2, 2)),), r'sample 0 .*"x": .*convert\("RGB"\)'),
        (F.RGBImageField(), (np.zeros((2, 2, 3)),), "must be uint8"),
        (F.IntField(), (1.5,), 'sample 0: "x": found float64'),
        (F.IntField(), (1, 2), "an item for each of 1 field.*not 2 items"),
        (F.IntField(), {"x": 1}, "not a dict"),
        (F.NDArrayField(np.dtype("float32"), (2,)), (np.zeros(2, "int32"),), "found int32"),
        (F.NDArrayField(np.dtype("float32"), (2,)), (np.zeros(3, "float32"),), r"found float32 \[3\]"),
        (F.BytesField(), (np.array([300]),), "found int64"),
    ],
)
def test_what_would_not_come_back_is_refused(tmp_path, field, sample, message):
    with pytest.raises(bw.SchemaError, match=message):
        written(tmp_path, {"x": field}, [sample])


def test_a_file_of_ffcvs_is_not_replaced(files):
    with pytest.raises(FileExistsError, match="is a file, and a dataset here is a folder"):
        written(files["small"], {"y": F.IntField()}, [(1,)])
    assert files["small"].is_file()


def test_webdataset_shards_go_through_the_users_pipeline(tmp_path):
    images = [photo(6, 8, seed) for seed in range(4)]
    for row, image in enumerate(images):
        with tarfile.open(tmp_path / f"{row // 2}.tar", "a") as shard:
            for name, data in {f"{row}.png": encoded(image, "PNG"), f"{row}.cls": b"%d" % row}.items():
                (tmp_path / name).write_bytes(data)
                shard.add(tmp_path / name, name)
    writer = DatasetWriter(tmp_path / "out", {"image": F.RGBImageField(), "label": F.IntField()})
    shards = [str(tmp_path / name) for name in ("0.tar", "1.tar")]
    writer.from_webdataset(shards, lambda dataset: dataset.decode("rgb8").to_tuple("png", "cls"))
    stored, labels = Loader(tmp_path / "out", 4).peek().values()
    assert np.array_equal(stored, images)
    assert labels.flatten().tolist() == [0, 1, 2, 3]
