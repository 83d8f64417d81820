"""The source for a folder of image files, with a subfolder for each class."""

import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch

from batchwire.data import imagefile
from batchwire.data.cells import Cells, image_cells
from batchwire.data.source import Source
from batchwire.errors import FormatError
from batchwire.jit import Ints
from batchwire.memory import address_of
from batchwire.schema import Key, Size, Spec, quote

_EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")
_IMAGE, _LABEL = ("image",), ("label",)
_FILES_TO_SHOW_VARIETY = 256


class FolderSource(Source):
    """Has the rows and labels of torchvision's `ImageFolder`, leaving out hidden files and folders."""

    def __init__(self, root: Path) -> None:
        self._root = root.absolute()
        self.classes = sorted(path.name for path in root.iterdir() if path.is_dir() and _visible(path.name))
        by_class = [sorted(_images_under(self._root, name, ())) for name in self.classes]
        self._files = [f"{folder}/{name}" for files in by_class for folder, name in files]
        self._labels = np.repeat(np.arange(len(by_class), dtype=np.int64), [len(files) for files in by_class])
        self.specs = {
            _IMAGE: Spec.of_images(3),
            _LABEL: Spec("array", torch.int64, ()),
        }
        if not self._files:
            raise FormatError(
                f"{quote(root)} is neither a dataset (it has no manifest.json) nor an image folder "
                "(it has no images in subfolders, such as cat/1.jpg)"
            )
        if empty := [name for name, files in zip(self.classes, by_class, strict=True) if not files]:
            warnings.warn(
                f"{quote(root / empty[0])} has no images, but takes label {self.classes.index(empty[0])} as a class. "
                "If it is no class, move it away.",
                stacklevel=3,
            )
        loose = sorted(path.name for path in root.iterdir() if _is_image(path.name) and not path.is_dir())
        if loose:
            raise FormatError(f"{quote(root / loose[0])} has no class. Move it into a class's folder, or away")

    def __len__(self) -> int:
        return len(self._files)

    def read(self, rows: Ints, keys: Iterable[Key]) -> dict[Key, Cells]:
        return {key: self._images(rows) if key == _IMAGE else self._label_cells(rows) for key in keys}

    def _images(self, rows: Ints) -> Cells:
        return image_cells([imagefile.read_file(self._path(row).read_bytes(), 3) for row in rows])

    def _label_cells(self, rows: Ints) -> Cells:
        return Cells(address_of(self._labels) + rows * self._labels.itemsize, self._labels)

    def _path(self, row: int) -> Path:
        return self._root / self._files[row]

    def identity(self) -> bytes:
        return os.fsencode("\0".join(self._files))

    def name(self, row: int) -> str:
        return f"sample {row} ({quote(self._path(row))})"

    def measured_specs(self) -> dict[Key, Spec]:
        sizes: set[Size] = set()
        for row in range(len(self)):
            with self.naming(row):
                sizes.add(imagefile.upright_size(self._path(row)))
            if len(sizes) > 1 and row >= _FILES_TO_SHOW_VARIETY:
                break
        return {**self.specs, _IMAGE: self.specs[_IMAGE].covering(sizes)}

    def samples(self) -> Iterator[dict[Key, object]]:
        return ({_IMAGE: self._path(row), _LABEL: label} for row, label in enumerate(self._labels))


def _visible(name: str) -> bool:
    return not name.startswith(".")


def _is_image(name: str) -> bool:
    return _visible(name) and name.lower().endswith(_EXTENSIONS)


def _images_under(root: Path, folder: str, above: tuple[Path, ...]) -> Iterator[tuple[str, str]]:
    real = (root / folder).resolve()
    if real in above or real == root.resolve():
        raise FormatError(f"{quote(root / folder)} links to a folder that contains it. Remove the link")
    with os.scandir(root / folder) as scan:
        entries = [(entry.name, entry.is_dir()) for entry in scan if _visible(entry.name)]
    for name, is_folder in entries:
        if is_folder:
            yield from _images_under(root, f"{folder}/{name}", (*above, real))
        elif _is_image(name):
            yield folder, name
