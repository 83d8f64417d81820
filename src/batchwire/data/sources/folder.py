"""The source for a folder of image files, with a subfolder for each class or with none."""

import itertools
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from batchwire.codecs import image_files
from batchwire.data.class_names import LABEL, Doubt
from batchwire.data.mask_hints import mask_doubts
from batchwire.data.source import Source, spread_rows
from batchwire.data.sources.folder_hints import METADATA, folder_doubt
from batchwire.data.views.relabelled import label_numbers
from batchwire.errors import FormatError, SchemaError
from batchwire.fields.base import Field
from batchwire.fields.encoder import Encoder
from batchwire.fields.image import Image
from batchwire.fields.mask import Mask
from batchwire.fields.picture import File
from batchwire.native.jit import Ints
from batchwire.native.refs import Refs, StoredImage, array_refs, image_refs
from batchwire.schema import Key, Size, Spec, quote

_EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")
_PASSED_OVER = (".gif", ".jfif", ".jpe", ".heic", ".heif", ".avif", ".jxl", ".jp2")
_IMAGE = ("image",)
_FILES_TO_MEASURE, _FILES_TO_SHOW_VARIETY, _FILES_TO_TRY, _FILES_TO_SHOW_MASKS = 2048, 256, 100, 8
_RGB = Spec.of_images(3)


class _Entry(NamedTuple):
    """A file in the folder, and why it cannot be read if that is known. Entries sort as torchvision walks them."""

    folder: str
    name: str
    fault: str = ""


class FolderSource(Source):
    """This has the rows and labels of torchvision's `ImageFolder`, leaving out hidden files and folders.

    What is known to be unreadable is a row too, so that it fails, or is skipped, as a damaged file does. The first
    image fixes the depth, as it does for the writer, unless `fields` asks for the high bytes of deeper ones.
    `classes` are the names in the order of their labels, where the default is the subfolders in sorted order.
    """

    def __init__(self, root: Path, exif: bool, fields: Mapping[Key, Field], classes: list[str] | None = None) -> None:
        field = fields.get(_IMAGE)
        if fields.keys() - {_IMAGE} or not (field is None or isinstance(field, Mask) or _keeps_pixels(field)):
            raise TypeError("an image folder has fields of its own. To convert it, give fields= to batchwire.write")
        self._root, self._exif = root.absolute(), exif and getattr(field, "exif", True)
        self._eight_bits = isinstance(field, Image) and field.dtype == torch.uint8
        self._masks = Encoder(Mask(field.dtype, exif=self._exif)) if isinstance(field, Mask) else None
        folders, by_class, classless, metadata = _scan(self._root)
        filled = [name for name, entries in zip(folders, by_class, strict=True) if _any_sound(entries)]
        self.specs, self.doubts = {_IMAGE: _RGB}, []
        numbers = np.arange(len(folders) + 1, dtype=np.int64)
        if filled:
            self.classes, self.specs[LABEL] = classes or folders, Spec("array", torch.int64, ())
            homeless = "it has no class. Move it into a class's folder, or away"
            classless = [entry._replace(fault=entry.fault or homeless) for entry in classless]
            if classes is None:
                self._doubt_empty(folders, by_class)
            else:
                labels = dict(zip(filled, self._numbers(filled, classes), strict=True))
                numbers[:-1] = [labels.get(name, number) for number, name in enumerate(folders)]
        doubt = folder_doubt(self._root, filled, metadata) if classes is None else None
        if doubt:
            self.doubts.append(Doubt(LABEL, doubt))
        groups = [*by_class, classless]
        self._files = [f"{entry.folder}/{entry.name}" for entries in groups for entry in entries]
        self._labels = np.repeat(numbers, [len(entries) for entries in groups])
        self._numbering = b"" if (np.arange(len(numbers)) == numbers).all() else b"\0\0" + numbers.tobytes()
        entries = (entry for entries in groups for entry in entries)
        self._faults = {row: entry.fault for row, entry in enumerate(entries) if entry.fault}
        self.specs[_IMAGE] = self._first_spec()
        if field is None:
            rows = [row for row in spread_rows(len(self), _FILES_TO_SHOW_MASKS).tolist() if row not in self._faults]
            files = [self._sound_path(row) for row in rows]
            self.doubts += mask_doubts({_IMAGE: files}, 1, len(self.specs), self._root.name)

    def _numbers(self, filled: list[str], classes: list[str]) -> list[int]:
        try:
            return label_numbers(filled, classes)
        except SchemaError as error:
            raise error.at(quote(self._root)) from None

    def _first_spec(self) -> Spec:
        refusal = None
        for row in itertools.islice((row for row in range(len(self)) if row not in self._faults), _FILES_TO_TRY):
            try:
                data = self._sound_path(row).read_bytes()
                if self._masks is None:
                    return self._spec_of(data)
                self._masks.encode([self._masks.capture(data)], verify=True)
                return self._masks.spec
            except (FormatError, SchemaError, OSError) as error:
                refusal = refusal or SchemaError(str(error)).at(self.name(row), sample=row)
        if self._masks and refusal:
            raise refusal
        return _RGB

    def _spec_of(self, data: bytes) -> Spec:
        if self._eight_bits or data.startswith(image_files.JPEG_MAGIC):
            return _RGB
        header = image_files.read_header(data)
        return _RGB if header.dtype == torch.uint8 else Spec.of_images(header.channels, header.dtype)

    def _doubt_empty(self, classes: list[str], by_class: list[list[_Entry]]) -> None:
        empty = [name for name, entries in zip(classes, by_class, strict=True) if not entries]
        if empty:
            message = (
                f"{quote(self._root / empty[0])} has no images, but takes label {classes.index(empty[0])} as a class. "
                "If it is no class, move it away. If it is one, name the classes with classes="
            )
            self.doubts.append(Doubt(LABEL, message))

    def __len__(self) -> int:
        return len(self._files)

    def read(self, rows: Ints, keys: Iterable[Key]) -> dict[Key, Refs]:
        paths = [self._sound_path(row) for row in rows.tolist()]
        return {key: self._images(paths) if key == _IMAGE else array_refs(self._labels[rows]) for key in keys}

    def _images(self, paths: list[Path]) -> Refs:
        try:
            return image_refs([self._image(path.read_bytes()) for path in paths])
        except OSError as error:
            raise FormatError(f"it cannot be read: {error.strerror}") from error

    def _image(self, data: bytes) -> StoredImage:
        if self._masks:
            mask: StoredImage = self._masks.encode([File(data, None)], verify=False)[0]
            return mask
        found, first = self._spec_of(data), self.specs[_IMAGE]
        if found != first:
            raise SchemaError(
                f"it is {found}, but the folder's first image is {first}. To read them all as 8-bit RGB, open the "
                'folder with fields={"image": fields.Image(dtype="uint8")}'
            )
        if found.dtype == torch.uint8:
            return image_files.read_file(data, found.channels, self._exif)
        return image_files.read_deep_file(data, self._exif)

    def _sound_path(self, row: int) -> Path:
        if row in self._faults:
            raise FormatError(self._faults[row])
        return self._root / self._files[row]

    def known_faults(self) -> Ints:
        return np.array(list(self._faults), np.int64)

    def identity(self) -> bytes:
        return os.fsencode("\0".join(self._files)) + (b"" if self._exif else b"\0\0as stored") + self._numbering

    def name(self, row: int) -> str:
        return f"sample {row} ({quote(self._root / self._files[row])})"

    def measured_specs(self) -> dict[Key, Spec]:
        """Reads the headers of some files from all over the folder. The loader refuses another file that differs."""
        sizes: set[Size] = set()
        for count, row in enumerate(spread_rows(len(self), _FILES_TO_MEASURE).tolist()):
            with self.naming(row):
                sizes.add(image_files.upright_size(self._sound_path(row), self._exif))
            if len(sizes) > 1 and count >= _FILES_TO_SHOW_VARIETY:
                break
        return {**self.specs, _IMAGE: self.specs[_IMAGE].covering(sizes)}

    def sample(self, row: int) -> dict[Key, object]:
        if self._eight_bits or self._masks or not self._exif:  # The writer would take each file as it is, upright.
            return super().sample(row)
        with self.naming(row):
            values: dict[Key, object] = {_IMAGE: self._sound_path(row), LABEL: self._labels[row]}
        return {key: values[key] for key in self.specs}


def _any_sound(entries: list[_Entry]) -> bool:
    return any(not entry.fault for entry in entries)


def _keeps_pixels(field: Field) -> bool:
    return isinstance(field, Image) and replace(field, exif=True) in (Image(), Image(dtype=torch.uint8))


def _scan(root: Path) -> tuple[list[str], list[list[_Entry]], list[_Entry], list[Path]]:
    """The subfolders, the images under each, the images beside them, and the files of metadata."""
    above = (root.resolve(),)
    classes, classless = _listing(root, ".")
    groups = [*(sorted(_entries_under(root, name, above)) for name in classes), sorted(classless)]
    metadata = [root / entry.folder / entry.name for entries in groups for entry in entries if entry.name in METADATA]
    if metadata:
        groups = [[entry for entry in entries if entry.name not in METADATA] for entries in groups]
    others = [entry for entries in groups for entry in entries if entry.name.lower().endswith(_PASSED_OVER)]
    if others:
        warnings.warn(
            f"left out {len(others)} files whose extension torchvision's ImageFolder does not take either, such as "
            f"{quote(root / others[0].folder / others[0].name)}. Convert them to JPEG, PNG or WebP.",
            stacklevel=2,
        )
        groups = [[entry for entry in entries if not entry.name.lower().endswith(_PASSED_OVER)] for entries in groups]
    return classes, groups[:-1], groups[-1], metadata


def _entries_under(root: Path, folder: str, above: tuple[Path, ...]) -> Iterator[_Entry]:
    real = (root / folder).resolve()
    if any(parent.is_relative_to(real) for parent in above):
        yield _Entry(folder, "", "it links to a folder that contains it. Remove the link")
        return
    try:
        folders, files = _listing(root, folder)
    except OSError as error:
        yield _Entry(folder, "", f"it cannot be listed: {error.strerror}")
        return
    yield from files
    for name in folders:
        yield from _entries_under(root, f"{folder}/{name}", (*above, real))


def _listing(root: Path, folder: str) -> tuple[list[str], list[_Entry]]:
    folders, files = [], []
    with os.scandir(root / folder) as scan:
        for entry in (entry for entry in scan if not entry.name.startswith(".")):
            # A link to a disk that is not mounted may stand for a whole class.
            if entry.is_symlink() and not Path(entry).exists():
                if entry.name.lower().endswith(_EXTENSIONS) or "." not in entry.name:
                    files.append(_Entry(folder, entry.name, "it is a link that leads nowhere. Mend it, or remove it"))
            elif entry.is_dir():
                folders.append(entry.name)
            elif entry.name.lower().endswith(_EXTENSIONS + _PASSED_OVER) or entry.name in METADATA:
                files.append(_Entry(folder, entry.name, "" if entry.is_file() else "it is not a regular file"))
    return sorted(folders), files
