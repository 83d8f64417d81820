"""The same image files as each kind of data that batchwire reads in place."""

import io
import tarfile
from unittest import mock

import numpy as np
import PIL.Image
import pyarrow as pa

import batchwire as bw
from tests import beton


def folder(root, files):
    (root / "files").mkdir()
    for row, data in enumerate(files):
        (root / "files" / f"{row:04}.jpg").write_bytes(data)
    return root / "files"


def tar(root, files, extension="jpg"):
    with tarfile.open(root / "shard.tar", "w") as shard:
        for row, data in enumerate(files):
            member = tarfile.TarInfo(f"{row:04}.{extension}")
            member.size = len(data)
            shard.addfile(member, io.BytesIO(data))
    return root / "shard.tar"


def table(root, files):
    return bw.open(pa.table({"image": files}), fields={"image": bw.fields.Image()})


def ffcv_file(root, files):
    """For JPEGs only."""
    sizes = (PIL.Image.open(io.BytesIO(data)).size for data in files)
    blanks = [(np.broadcast_to(np.uint8(0), (height, width, 3)),) for width, height in sizes]
    with mock.patch.object(beton, "encoded", side_effect=[files[0], *files]):  # It measures the first row beforehand.
        return beton.write_beton(root / "images.beton", {"image": "jpeg"}, blanks)


def encoded_samples(root, files):
    return [{"image": data} for data in files]


def path_samples(root, files):
    return [{"image": path} for path in sorted(folder(root, files).iterdir())]


class OpenedByPillow:
    """Its images have not been loaded."""

    def __init__(self, root, files):
        self.files = files

    def __len__(self):
        return len(self.files)

    def __getitem__(self, row):
        return {"image": PIL.Image.open(io.BytesIO(self.files[row]))}


FOR_ANY_FORMAT = [folder, tar, table, encoded_samples, path_samples, OpenedByPillow]
FOR_JPEGS = [*FOR_ANY_FORMAT, ffcv_file]
