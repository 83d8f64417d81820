import contextlib
import functools
import io
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import tensordict
import torch
from tensordict import TensorDict

import batchwire as bw
from batchwire import stages as S

ROOT = Path(__file__).parents[1]
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
PHOTO_SIZES = [
    (375, 500),
    (427, 301),
    (64, 64),
    (56, 75),
    (17, 333),
    (200, 9),
    (1, 1),
    (129, 257),
    (96, 128),
    (31, 47),
]

has_text_in_no_rows = pytest.mark.skipif(
    tensordict.__version__.startswith("0.14."), reason="tensordict 0.14 cannot hold a stack of no Python values"
)


@functools.cache
def _scenes():
    from sklearn.datasets import load_sample_images

    return load_sample_images().images


def photo(height, width, seed=0):
    """A piece of one of the two photos that scikit-learn ships."""
    rng = np.random.default_rng(seed)
    scene = _scenes()[seed % 2]
    top, left = rng.integers(scene.shape[0] - height + 1), rng.integers(scene.shape[1] - width + 1)
    return scene[top : top + height, left : left + width].copy()


def encoded(pixels, format="JPEG", mode=None, **options):
    image, file = PIL.Image.fromarray(pixels), io.BytesIO()
    (image.convert(mode) if mode else image).save(file, format, **options)
    return file.getvalue()


def chw(pixels):
    pixels = np.array(pixels)
    return torch.from_numpy(pixels.reshape(*pixels.shape[:2], -1)).permute(2, 0, 1)


def pack(folder, samples, fields=None, **options):
    return bw.write(folder, samples, fields, progress=False, **options)


def numbers(rows):
    return TensorDict({"row": torch.arange(rows, device="cpu")}, [rows])


def rows_of(batches, key="row"):
    return [batch[key].tolist() for batch in batches]


def flat(lists):
    return [item for items in lists for item in items]


def training_stages(size=32):
    return [
        S.RandomResizedCrop(size),
        S.RandomHorizontalFlip(),
        S.RandomTranslate(2),
        S.Cutout(4),
        S.Normalize(MEAN, STD),
    ]


def assert_same_batches(got, expected):
    got, expected = list(got), list(expected)
    assert len(got) == len(expected) > 0
    for one, other in zip(got, expected, strict=True):
        assert one.batch_size == other.batch_size
        assert list(one.keys(True, True)) == list(other.keys(True, True))
        torch.testing.assert_close(one.to_dict(), other.to_dict(), rtol=0, atol=0, equal_nan=True)


def python(*arguments, check=True, cwd=ROOT, **environment):
    """Runs a new interpreter, and returns what it printed."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, **{name: str(value) for name, value in environment.items()}},
        capture_output=True,
        text=True,
        cwd=cwd,
        timeout=280,
    )
    assert (done.returncode == 0) == check, done.stdout + done.stderr
    return done.stdout


def lazy_device():
    import torch._lazy.ts_backend

    with contextlib.suppress(RuntimeError):  # It can be set up only once.
        torch._lazy.ts_backend.init()
    return torch.device("lazy")
