"""What every loader is asked to do, and the data to do it on."""

import itertools
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import PIL.Image

MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
MAX_SIDE, QUALITY, CROP, RESIZE = 500, 90, 224, 256


@dataclass(frozen=True)
class Workload:
    summary: str
    data: str
    samples: int
    batch_size: int
    shape: tuple[int, ...]


WORKLOADS = {
    "L1": Workload("photos; random resized crop, flip, normalise", "photos", 4000, 100, (3, CROP, CROP)),
    "L2": Workload("L1 on JPEG files left as they were", "jpegs", 4000, 100, (3, CROP, CROP)),
    "L2b": Workload("L1 on the .beton file that FFCV wrote", "beton", 4000, 100, (3, CROP, CROP)),
    "L2f": Workload("L1 on a folder of the original files, from the second epoch", "files", 4000, 100, (3, CROP, CROP)),
    "L3": Workload("photos; 256/224 centre crop, normalise", "photos", 4000, 100, (3, CROP, CROP)),
    "L4": Workload("32x32 images; flip, translate, cutout, normalise", "small", 50_000, 500, (3, 32, 32)),
    "L5": Workload("rows of 128 float32 and a target", "rows", 200_000, 1000, (128,)),
    "RA": Workload("L1 with RandAugment before normalising", "photos", 4000, 100, (3, CROP, CROP)),
}


def photo_paths(folder: Path) -> list[Path]:
    paths = sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
    if not paths:
        raise SystemExit(f"there are no JPEG or PNG files under {str(folder)!r}")
    return paths[: WORKLOADS["L1"].samples]


class Photos:
    """The photos as (pixels, label), repeated to the workload's length."""

    def __init__(self, folder: Path) -> None:
        self.paths = photo_paths(folder)

    def __len__(self) -> int:
        return WORKLOADS["L1"].samples

    def __getitem__(self, row: int) -> tuple[np.ndarray, int]:
        with PIL.Image.open(self.paths[row % len(self.paths)]) as image:
            return np.array(image.convert("RGB")), row


def jpeg_files(photos: Path, scratch: Path) -> list[Path]:
    """The photos as ordinary JPEG files of the size and quality that the packed formats get."""
    folder, samples = scratch / "jpegs" / "all", Photos(photos)
    paths = [folder / f"{row:05}.jpg" for row in range(len(samples))]
    if not folder.exists():
        folder.mkdir(parents=True)
        for row, path in enumerate(paths):
            if row >= len(samples.paths):
                path.write_bytes(paths[row % len(samples.paths)].read_bytes())
                continue
            image = PIL.Image.fromarray(samples[row][0])
            image.thumbnail((MAX_SIDE, MAX_SIDE))
            image.save(path, quality=QUALITY)
    return paths


def copy_originals(photos: Path, folder: Path) -> None:
    """Makes an image folder of the photos as they are, repeated to the workload's length."""
    (folder / "all").mkdir(parents=True)
    for row, path in zip(range(WORKLOADS["L2f"].samples), itertools.cycle(photo_paths(photos))):
        shutil.copyfile(path, folder / "all" / f"{row:05}{path.suffix}")


def arrays(workload: Workload, photos: Path) -> tuple[np.ndarray, np.ndarray]:
    """The values and targets of L4 or L5."""
    if workload.data == "rows":
        values = np.random.default_rng(0).random((workload.samples, *workload.shape), np.float32)
    else:
        thumbnails = [np.array(PIL.Image.open(path).convert("RGB").resize((32, 32))) for path in photo_paths(photos)]
        values = np.resize(np.stack(thumbnails), (workload.samples, 32, 32, 3))
    return values, np.arange(workload.samples)
