"""`batchwire compile`: runs the usual jobs on a few made samples, which leaves their kernels in the cache."""

import logging
import tempfile
from argparse import Namespace
from pathlib import Path

import numpy as np
import PIL.Image
import torch
from tensordict import TensorDict

from batchwire import fields
from batchwire import stages as S
from batchwire.data.opening import open as open_dataset
from batchwire.data.writing.writer import write
from batchwire.errors import inert
from batchwire.loading.loader import Loader
from batchwire.native.kernel_cache import writable_folder
from batchwire.stages.base import Stage

_ROWS, _SIDE, _CROP = 8, 256, 64


def run(_: Namespace) -> None:
    cache = writable_folder()
    if cache is None:
        raise OSError("no cache folder is writable. Set NUMBA_CACHE_DIR to one that is")
    logging.getLogger("batchwire.compiling").setLevel(logging.ERROR)  # It would suggest this command.
    with tempfile.TemporaryDirectory() as scratch:
        _load_arrays(Path(scratch))
        _load_photos(Path(scratch))
    print(f"Kernels are cached in {inert(str(cache))}")


def _load(data: object, stages: list[Stage], dtype: torch.dtype | None = None) -> None:
    for shuffle in (False, True):
        loader = Loader(data, _ROWS // 2, shuffle, stages=stages, dtype=dtype, num_workers=1)
        for _ in range(2):  # A folder's JPEGs are cropped through their seek indexes from the second epoch on.
            list(loader)


def _load_photos(scratch: Path) -> None:
    folder = scratch / "photos"
    (folder / "noise").mkdir(parents=True)
    for row, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (_ROWS, _SIDE, 2 * _SIDE, 3), np.uint8)):
        PIL.Image.fromarray(pixels[:, row:]).save(folder / "noise" / f"{row}.jpg", quality=90)
    photos = open_dataset(folder)
    write(scratch / "untouched", photos, progress=False)
    write(scratch / "tiled", photos, {"image": fields.Image(max_side=_SIDE, quality=90)}, progress=False)

    training: list[Stage] = [S.RandomResizedCrop(_CROP), S.RandomHorizontalFlip()]
    normalize = S.Normalize(0.45, 0.225)
    for data in (photos, scratch / "untouched", scratch / "tiled"):
        _load(data, training)  # As on the way to a GPU, where the conversion is left to torch.
        _load(data, [S.CenterCrop(_CROP, resize=_SIDE // 2), normalize])
        _load(data, [*training, S.RandAugment(), normalize])
    for dtype in (torch.float16, torch.bfloat16):
        _load(scratch / "tiled", [*training, normalize], dtype)


def _load_arrays(scratch: Path) -> None:
    write(scratch / "arrays", [{"x": np.zeros(4, np.float32), "y": row} for row in range(_ROWS)], progress=False)
    _load(scratch / "arrays", [])
    _load(TensorDict(x=torch.zeros(_ROWS, 4), batch_size=[_ROWS]), [])
