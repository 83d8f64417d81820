"""The training recipe on the same JPEG files in each format, as a ratio to a packed dataset that keeps their bytes.

Run it from the repository's root: python -m benchmarks.sources
"""

import argparse
import io
import statistics
import tarfile
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import batchwire as bw
from batchwire import stages as S
from batchwire.data.dataset import Dataset
from tests.beton import write_beton
from tests.helpers import MEAN, STD, encoded, photo


def datasets(root: Path, count: int) -> dict[str, Dataset]:
    pixels = [photo(375, 500, seed) for seed in range(count)]
    files = [encoded(own, quality=90) for own in pixels]
    (root / "folder" / "0").mkdir(parents=True)
    with tarfile.open(root / "a.tar", "w") as shard:
        for row, file in enumerate(files):
            (root / "folder" / "0" / f"{row}.jpg").write_bytes(file)
            for name, data in {f"{row}.jpg": file, f"{row}.cls": b"0"}.items():
                member = tarfile.TarInfo(name)
                member.size = len(data)
                shard.addfile(member, io.BytesIO(data))
    pq.write_table(pa.table({"image": files, "label": [0] * count}), root / "a.parquet")
    write_beton(root / "a.beton", {"image": "jpeg", "label": "int"}, [(own, 0) for own in pixels])
    return {
        "packed, JPEG bytes kept": bw.write(root / "packed", root / "folder", progress=False),
        "packed, quality=90": bw.write(
            root / "tiled", root / "folder", {"image": bw.fields.Image(quality=90)}, progress=False
        ),
        ".beton": bw.open(root / "a.beton"),
        "Parquet": bw.open(root / "a.parquet", fields={"image": bw.fields.Image()}),
        "WebDataset": bw.open(root / "a.tar"),
        "image folder": bw.open(root / "folder"),
    }


def rate(loader: bw.Loader) -> float:
    start = time.perf_counter()
    return sum(len(batch) for batch in loader) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=1024)
    parser.add_argument("--epochs", type=int, default=5)
    arguments = parser.parse_args()
    stages = [S.RandomResizedCrop(224), S.RandomHorizontalFlip(), S.Normalize(MEAN, STD)]
    with tempfile.TemporaryDirectory() as root:
        opened = datasets(Path(root), arguments.images)
        loaders = {name: bw.Loader(ds, 64, shuffle=True, stages=stages) for name, ds in opened.items()}
        # The formats take turns, so that all meet the same machine. The first epoch compiles.
        epochs = [{name: rate(loader) for name, loader in loaders.items()} for _ in range(arguments.epochs + 1)][1:]
    rates = {name: statistics.median(epoch[name] for epoch in epochs) for name in loaders}
    print("| Format | Images/s | Ratio |\n|---|---|---|")
    for name, own in rates.items():
        print(f"| {name} | {own:,.0f} | {own / rates['packed, JPEG bytes kept']:.2f} |")


if __name__ == "__main__":
    main()
