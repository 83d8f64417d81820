"""Loader state names its dataset by a fingerprint. For each kind of source, the release's state is still taken.

A file's fingerprint depends on its bytes, which depend on the library that wrote it, so the files are frozen too.
"""

import datetime
import io
import shutil
import tarfile
import zoneinfo

import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from tensordict import NonTensorStack, TensorDict
from torch.utils.data import ConcatDataset, Subset, TensorDataset

import batchwire as bw
from tests.beton import write_beton
from tests.helpers import encoded, numbers, pack, rows_of
from tests.released.pins import FROZEN, pinned_file, pinned_value

ROWS = 6
PACKED = FROZEN / "dataset-1"
START = datetime.datetime(2020, 2, 28, 12)


def pixels(row):
    return np.full((4, 5, 3), 40 * row, np.uint8)


def table():
    return pa.table(
        {
            "number": pa.array(range(ROWS), pa.int32()),
            "text": [f"row {row}" for row in range(ROWS)],
            "tokens": [list(range(row)) for row in range(ROWS)],
            "point": pa.StructArray.from_arrays([np.arange(ROWS) / 2, np.arange(ROWS) > 2], ["x", "seen"]),
        }
    )


def table_of_times():
    if not isinstance(pa.scalar(START, pa.timestamp("us", "UTC")).as_py().tzinfo, zoneinfo.ZoneInfo):
        pytest.skip("the fingerprint spells a time zone as pyarrow gives it, and this one uses pytz")
    times = [START + datetime.timedelta(days=row) for row in range(ROWS)]
    return pa.table(
        {
            "milliseconds": pa.array(times, pa.timestamp("ms")),
            "zoned": pa.array(times, pa.timestamp("us", "UTC")),
            "day": pa.array([time.date() for time in times]),
            "waited": pa.array([time - START for time in times], pa.duration("us")),
        }
    )


def write_arrow(path):
    with pa.ipc.new_file(path, table().schema) as file:
        file.write_table(table())


def write_tar(path):
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
        for row in range(ROWS):
            for suffix, data in (("png", encoded(pixels(row), "PNG")), ("cls", b"%d" % row), ("json", b'{"a": 1}')):
                member = tarfile.TarInfo(f"{row}.{suffix}")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))


def write_images(folder):
    for row in range(ROWS):
        path = folder / ("cat", "dog")[row % 2] / f"{row}.{'png' if row else 'jpg'}"
        path.parent.mkdir(parents=True, exist_ok=True)
        PIL.Image.fromarray(pixels(row)).save(path)


WRITERS = {
    "table.parquet": lambda path: pq.write_table(table(), path),
    "times.parquet": lambda path: pq.write_table(table_of_times(), path),
    "table.arrow": write_arrow,
    "array.npy": lambda path: np.save(path, np.arange(2 * ROWS, dtype=np.float32).reshape(ROWS, 2)),
    "arrays.npz": lambda path: np.savez_compressed(path, x=np.arange(ROWS), y=np.stack([pixels(1)] * ROWS)),
    "shard.tar.gz": write_tar,
    "images.beton": lambda path: write_beton(
        path, {"image": "raw", "label": "int"}, [(pixels(row), row) for row in range(ROWS)]
    ),
    "images": write_images,
    "parts": lambda path: pack(
        path, [{"row": row, "x": np.zeros(1024, np.uint8)} for row in range(ROWS)], part_size=2048
    ),
}


def file(name):
    return pinned_file(f"sources-1/{name}", WRITERS[name])


class Samples:
    def __init__(self, make):
        self.make = make

    def __len__(self):
        return ROWS

    def __getitem__(self, row):
        return self.make(row)


def plain_sample(row):
    return {"x": np.full(2, row, np.float32), "n": row, "f": row / 2, "name": str(row), "next": {"done": row == 2}}


def torchvision_sample(row):
    from torchvision import tv_tensors

    return {
        "image": tv_tensors.Image(torch.full((3, 4, 5), row, dtype=torch.uint8)),
        "mask": tv_tensors.Mask(torch.full((4, 5), row, dtype=torch.uint8)),
        "boxes": tv_tensors.BoundingBoxes([[0.0, 1, 2, 3]], format="XYXY", canvas_size=(4, 5)),
    }


def keypoints_and_clip(row):
    from torchvision import tv_tensors

    points = tv_tensors.KeyPoints([[1.0, row]], canvas_size=(4, 5))
    return {"points": points, "clip": tv_tensors.Video(torch.full((2, 3, 4, 5), row, dtype=torch.uint8))}


def image_folder_of_torchvision():
    from torchvision.datasets import ImageFolder

    return ImageFolder(file("images"))


def hugging_face():
    import datasets

    return datasets.Dataset(table())


def episodes():
    return bw.open(TensorDict({"x": torch.arange(12), "episode_index": torch.arange(12) // 5}, [12]))


def every_field():
    return bw.open(FROZEN / "dataset-1-fields")


SOURCES = {
    **{name: lambda name=name: file(name) for name in WRITERS},
    "packed": lambda: PACKED,
    "packed, every field": every_field,
    "packed, some keys": lambda: bw.open(PACKED, keys=["label", "raw"]),
    "packed, twice": lambda: [PACKED, PACKED],
    "packed, skipping": lambda: bw.open(PACKED, on_error="skip"),
    "images, as stored": lambda: bw.open(file("images"), exif=False),
    "images, without classes": lambda: file("images") / "dog",
    "Parquet, two shards": lambda: [file("table.parquet")] * 2,
    "Parquet, declared": lambda: bw.open(file("table.parquet"), fields={"tokens": bw.fields.Ragged(length=8)}),
    "dict of npy": lambda: {"x": file("array.npy"), "y": file("array.npy")},
    "pyarrow": table,
    "pyarrow, times": table_of_times,
    "Hugging Face": hugging_face,
    "Hugging Face, selected": lambda: hugging_face().select([4, 0, 3, 1]),
    "TensorDict": lambda: numbers(100),
    "TensorDict, nested": lambda: TensorDict(
        {"next": {"x": torch.arange(ROWS).bfloat16()}, "name": NonTensorStack(*"abcdef")}, [ROWS]
    ),
    "list of dicts": lambda: [plain_sample(row) for row in range(ROWS)],
    "map-style, dicts": lambda: Samples(plain_sample),
    "map-style, tuples": lambda: Samples(lambda row: (PIL.Image.fromarray(pixels(row)), row)),
    "map-style, named": lambda: bw.open(Samples(lambda row: (pixels(row), row)), names=["a", "b"]),
    "map-style, declared": lambda: bw.open(Samples(lambda row: {"a": pixels(row)}), fields={"a": bw.fields.Image()}),
    "map-style, tv_tensors": lambda: Samples(torchvision_sample),
    "map-style, keypoints and clips": lambda: Samples(keypoints_and_clip),
    "ImageFolder": image_folder_of_torchvision,
    "TensorDataset": lambda: TensorDataset(torch.arange(100.0), torch.arange(100)),
    "Subset of map-style": lambda: Subset(Samples(plain_sample), [4, 0, 3, 1]),
    "ConcatDataset of map-style": lambda: ConcatDataset([Samples(plain_sample)] * 2),
    "Subset of packed": lambda: Subset(bw.open(PACKED), [2, 0, 0, 1]),
    "Subset of images": lambda: Subset(bw.open(file("images")), torch.tensor([4, 0, 3, 1])),
    "Subset of TensorDict": lambda: Subset(bw.open(numbers(100)), range(10, 20)),
    "Subset of Subset": lambda: Subset(Subset(bw.open(file("array.npy")), [5, 4, 3, 2]), [3, 0, 1]),
    "ConcatDataset of ours": lambda: ConcatDataset([bw.open(file("images"))] * 2),
    "Subset of ConcatDataset": lambda: Subset(ConcatDataset([bw.open(numbers(4))] * 2), [7, 0, 5, 2]),
    "selected": lambda: bw.open(numbers(9)).select([7, 0, 5, 5]),
    "split": lambda: bw.open(numbers(20)).split([0.5, 0.5], seed=1)[1],
    "renamed": lambda: bw.open(PACKED).rename({"next": "after"}),
    "combined": lambda: bw.open(PACKED).combine({"x": ["label", "half"]}, "float32"),
    "windows": lambda: episodes().windows({"x": [-1, 0, 2]}, drop_last=1),
    "numbered by classes": lambda: bw.open(file("images"), classes=["owl", "dog", "cat"]),
    "list of Subsets": lambda: [Subset(bw.open(numbers(9)), [7, 0, 5]), Subset(bw.open(numbers(9)), [1, 2])],
}


def assert_resumes(name, dataset, **options):
    dataset = bw.open(dataset)
    # Only the rows matter here, so one key is loaded, and it is no picture that would need a crop.
    keys = [key for key, spec in dataset.schema.items() if spec.kind not in ("image", "mask")][:1] or None

    def make():
        return bw.Loader(dataset, 1, seed=5, keys=keys, return_index=True, num_workers=0, **options)

    def record():
        loader = make()
        batches = iter(loader)
        next(batches)
        return {"state": loader.state_dict(), "rest": [batch["index"].item() for batch in batches][:12]}

    pin = pinned_value("fingerprints-1.jsonl", f"{name}, shuffle={options['shuffle']}", record)
    loader = make()
    loader.load_state_dict(pin["state"])
    assert [row for (row,) in rows_of(loader, "index")][:12] == pin["rest"]


@pytest.mark.parametrize("shuffle", [True, "quasi"])
@pytest.mark.parametrize("name", SOURCES)
def test_the_state_of_the_release_resumes_on_each_kind_of_source(name, shuffle):
    assert_resumes(name, SOURCES[name](), shuffle=shuffle)


@pytest.mark.parametrize("shuffle", [True, "quasi"])
def test_the_state_of_the_release_resumes_on_a_url(shuffle, tmp_path):
    url = shutil.copytree(file("parts"), tmp_path / "parts").as_uri()
    assert_resumes("URL", bw.open(url, cache_dir=tmp_path / "cache"), shuffle=shuffle, window_bytes=16_000)
