"""A loader that the release pickled, with its dataset, gives the batches and the state of a new one."""

import pickle
from pathlib import Path

import pytest
from torch.utils.data import Subset

import batchwire as bw
from batchwire import fields as F
from batchwire import stages as S
from tests.helpers import numbers, photo
from tests.released.pins import FROZEN, pinned_file

SOURCES = FROZEN / "sources-1"


def samples():
    rows = [{"image": photo(4, 6, row), "tokens": [1] * (1 + row), "label": row} for row in range(4)]
    return bw.open(rows, fields={"image": F.Image(), "tokens": F.Ragged()})


DATA = {
    "packed": lambda: FROZEN / "dataset-1",
    "some keys": lambda: bw.open(FROZEN / "dataset-1", keys="label"),
    "joined": lambda: [bw.open(numbers(3)), bw.open(numbers(2))],
    "subset": lambda: Subset(bw.open(FROZEN / "dataset-1", keys="label"), [2, 0, 1]),
    "folder": lambda: SOURCES / "images",
    "table": lambda: SOURCES / "table.parquet",
    "arrays": lambda: SOURCES / "arrays.npz",
    "tar": lambda: SOURCES / "shard.tar.gz",
    "beton": lambda: SOURCES / "images.beton",
    "tensors": lambda: numbers(5),
    "samples": samples,
}


class Pickler(pickle.Pickler):
    """Paths are stored relative to the frozen files, which lie elsewhere in each checkout."""

    def persistent_id(self, value):
        return value.relative_to(FROZEN).as_posix() if isinstance(value, Path) else None


class Unpickler(pickle.Unpickler):
    def persistent_load(self, name):
        return FROZEN / name


@pytest.mark.parametrize("name", DATA)
def test_a_pickled_loader_of_the_release_works(name):
    def make():
        data = bw.open(DATA[name]())
        has_images = any(spec.kind == "image" for spec in data.schema.values())
        return bw.Loader(data, 1, shuffle=True, seed=3, stages=[S.Resize((4, 4))] * has_images)

    def write(path):
        with path.open("wb") as file:
            Pickler(file).dump(make())

    with pinned_file(f"loader-pickles-1/{name.replace(' ', '-')}.pickle", write).open("rb") as file:
        loaded = Unpickler(file).load()
    new = make()
    for one, other in zip(loaded, new, strict=True):
        assert list(one.keys(True, True)) == list(other.keys(True, True))
        assert (one == other).all()
    assert loaded.state_dict() == new.state_dict()
