"""The release's loader state is taken where a reader gives other keys or kinds than the release did."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from torch.utils.data import ConcatDataset, StackDataset, Subset

import batchwire as bw
from tests.released.pins import pinned_file, pinned_value

FRAME = pd.DataFrame({"row": np.arange(12), "label": np.arange(12) % 2}).iloc[[5, 0, 11, 3, 2, 8, 9, 1]]


def indexed():
    return pinned_file("tables-1/indexed.parquet", FRAME.to_parquet)


def partitioned():
    def write(path):
        FRAME.to_parquet(path, partition_cols=["label"], basename_template="part-{i}.parquet")

    return pinned_file("tables-1/partitioned", write) / "*" / "*.parquet"


def scenes(**options):
    fields = {"image": bw.fields.Image(), "mask": bw.fields.Mask(), "tokens": bw.fields.Ragged()}
    pixels = np.zeros((4, 5, 3), np.uint8)
    rows = [{"row": row, "image": pixels, "mask": pixels[..., 0], "tokens": [1, 2], "text": "a"} for row in range(9)]
    return bw.open(rows, fields=fields, **options)


class Passing:
    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, row):
        return self.dataset[row]


SOURCES = {
    "index": indexed,
    "index, in memory": lambda: pa.Table.from_pandas(FRAME),
    "index, joined": lambda: [bw.open(indexed()), bw.open(indexed())],
    "index, some keys": lambda: bw.open(bw.open(indexed()), keys=["label", "row"]),
    "index, Subset": lambda: Subset(bw.open(indexed()), [7, 1, 2, 4]),
    "index, wrapper": lambda: Passing(bw.open(indexed())),
    "partitions": partitioned,
    "partitions, one key": lambda: bw.open(partitioned(), keys="row"),
    "partitions, Subset": lambda: Subset(bw.open(partitioned()), [7, 1, 2, 4]),
    "Subset": lambda: Subset(scenes(), [7, 1, 2, 4]),
    "Subset, some keys": lambda: bw.open(Subset(scenes(), [7, 1, 2, 4]), keys=["mask", "row"]),
    "Subset, declared": lambda: bw.open(Subset(scenes(), [7, 1, 2, 4]), fields={"image": bw.fields.Image()}),
    "Subsets in a list": lambda: [Subset(scenes(), [7, 1]), Subset(scenes(), [2, 4, 0])],
    "ConcatDataset": lambda: ConcatDataset([Subset(scenes(), [7, 1]), scenes()]),
    "StackDataset": lambda: StackDataset(row=list(range(9)), scene=scenes()),
    "wrapper": lambda: Passing(scenes()),
    "rows": lambda: list(scenes()),
}


@pytest.mark.parametrize("shuffle", [True, "quasi"])
@pytest.mark.parametrize("name", SOURCES)
def test_the_state_of_the_release_resumes(name, shuffle):
    def make():
        return bw.Loader(SOURCES[name](), 1, shuffle, seed=3, keys="row", num_workers=0)

    def record():
        loader = make()
        batches = iter(loader)
        next(batches)
        return {"state": loader.state_dict(), "rest": [batch["row"].item() for batch in batches]}

    pin = pinned_value("changed-keys-1.jsonl", f"{name}, shuffle={shuffle}", record)
    loader = make()
    loader.load_state_dict(pin["state"])
    assert [batch["row"].item() for batch in loader] == pin["rest"]
