"""The source for a folder of image files, with a subfolder for each class or with none."""

import itertools
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch

from batchwire.codecs import image_files
from batchwire.data.class_names import LABEL
from batchwire.data.mask_hints import mask_doubts
from batchwire.data.source import spread_rows
from batchwire.data.sources.class_folders import ClassFolders, FileKind
from batchwire.errors import FormatError, SchemaError
from batchwire.fields.base import Field
from batchwire.fields.encoder import Encoder
from batchwire.fields.image import Image
from batchwire.fields.mask import Mask
from batchwire.fields.picture import File
from batchwire.native.refs import Refs, StoredImage, image_refs
from batchwire.schema import Key, Size, Spec

_IMAGE_FILES = FileKind(
    "images",
    (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp"),
    (".gif", ".jfif", ".jpe", ".heic", ".heif", ".avif", ".jxl", ".jp2"),
    "left out {count} files whose extension torchvision's ImageFolder does not take either, such as {example}. "
    "Convert them to JPEG, PNG or WebP.",
)
_IMAGE = ("image",)
_FILES_TO_MEASURE, _FILES_TO_SHOW_VARIETY, _FILES_TO_TRY, _FILES_TO_SHOW_MASKS = 2048, 256, 100, 8
_RGB = Spec.of_images(3)


class FolderSource(ClassFolders):
    """This has the rows and labels of torchvision's `ImageFolder`, leaving out hidden files and folders.

    The first image fixes the depth, as it does for the writer, unless `fields` asks for the high bytes of deeper ones.
    """

    def __init__(self, root: Path, exif: bool, fields: Mapping[Key, Field], classes: list[str] | None = None) -> None:
        field = fields.get(_IMAGE)
        if fields.keys() - {_IMAGE} or not (field is None or isinstance(field, Mask) or _keeps_pixels(field)):
            raise TypeError("an image folder has fields of its own. To convert it, give fields= to batchwire.write")
        super().__init__(root, {_IMAGE: _RGB}, _IMAGE_FILES, classes)
        self._exif = exif and getattr(field, "exif", True)
        self._eight_bits = isinstance(field, Image) and field.dtype == torch.uint8
        self._masks = Encoder(Mask(field.dtype, exif=self._exif)) if isinstance(field, Mask) else None
        self.specs[_IMAGE] = self._first_spec()
        if field is None:
            rows = [row for row in spread_rows(len(self), _FILES_TO_SHOW_MASKS).tolist() if row not in self._faults]
            files = [self._readable_path(row) for row in rows]
            self.doubts += mask_doubts({_IMAGE: files}, 1, len(self.specs), self._root.name)

    def _first_spec(self) -> Spec:
        refusal = None
        for row in itertools.islice((row for row in range(len(self)) if row not in self._faults), _FILES_TO_TRY):
            try:
                data = self._readable_path(row).read_bytes()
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

    def _file_refs(self, paths: list[Path]) -> Refs:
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

    def identity(self) -> bytes:
        return os.fsencode("\0".join(self._files)) + (b"" if self._exif else b"\0\0as stored") + self._numbering

    def measured_specs(self) -> dict[Key, Spec]:
        """Reads the headers of some files from all over the folder. The loader refuses another file that differs."""
        sizes: set[Size] = set()
        for count, row in enumerate(spread_rows(len(self), _FILES_TO_MEASURE).tolist()):
            with self.naming(row):
                sizes.add(image_files.upright_size(self._readable_path(row), self._exif))
            if len(sizes) > 1 and count >= _FILES_TO_SHOW_VARIETY:
                break
        return {**self.specs, _IMAGE: self.specs[_IMAGE].covering(sizes)}

    def sample(self, row: int) -> dict[Key, object]:
        if self._eight_bits or self._masks or not self._exif:  # The writer would take each file as it is, upright.
            return super().sample(row)
        with self.naming(row):
            values: dict[Key, object] = {_IMAGE: self._readable_path(row), LABEL: self._labels[row]}
        return {key: values[key] for key in self.specs}


def _keeps_pixels(field: Field) -> bool:
    return isinstance(field, Image) and replace(field, exif=True) in (Image(), Image(dtype=torch.uint8))
