"""Three pipelines that fail in FFCV, each in every order that users wrote it in."""

import itertools

import numpy as np
import torch

from batchwire.ffcv.fields.decoders import (
    CenterCropRGBImageDecoder,
    IntDecoder,
    NDArrayDecoder,
    RandomResizedCropRGBImageDecoder,
    SimpleRGBImageDecoder,
)
from batchwire.ffcv.loader import Loader, OrderOption
from batchwire.ffcv.transforms import (
    Convert,
    NormalizeImage,
    RandomHorizontalFlip,
    Squeeze,
    ToDevice,
    ToTensor,
    ToTorchImage,
)
from tests import helpers
from tests.beton import write_beton

MEAN, STD = np.array(helpers.MEAN) * 255, np.array(helpers.STD) * 255
ROWS = 23


def small_images():
    return [helpers.photo(12, 16, seed) for seed in range(ROWS)]


def large_images():
    return [helpers.photo(250 + 3 * seed, 330 - 5 * seed, seed) for seed in range(ROWS)]


def write_files(folder):
    """For each pipeline, a .beton file in which a sample's label is its row."""
    small = [(image, np.array([row], np.int32)) for row, image in enumerate(small_images())]
    large = [(image, row) for row, image in enumerate(large_images())]
    raw = write_beton(folder / "a.beton", {"image": "raw", "label": "ndarray"}, small)
    jpeg = write_beton(folder / "b.beton", {"image": "jpeg", "label": "int"}, large)
    return {"small": raw, "training": jpeg, "validation": jpeg}


def image_endings(dtype, device):
    """Four orders in which the last operations on an image can be written."""
    normalize, tensor, there, torch_image = (
        NormalizeImage(MEAN, STD, dtype),
        ToTensor(),
        ToDevice(device),
        ToTorchImage(),
    )
    return [
        [normalize, tensor, torch_image, there],
        [tensor, there, torch_image, normalize],
        [normalize, tensor, there, torch_image],
        [tensor, torch_image, normalize, there],
    ]


def small_pipelines(path, device="cpu"):
    endings = itertools.cycle(image_endings(np.float32, device))
    for dtype, place in itertools.product((np.int64, torch.int64), (1, 2, 3)):
        label = [NDArrayDecoder(), ToTensor(), ToDevice(device)]
        label.insert(place, Convert(dtype))
        pipelines = {"image": [SimpleRGBImageDecoder(), *next(endings)], "label": label}
        yield Loader(
            path, 4, num_workers=16, order=OrderOption.RANDOM, distributed=True, drop_last=False, pipelines=pipelines
        )


def _imagenet(path, start, device, **options):
    for ending in image_endings(np.float16, device):
        label = [IntDecoder(), ToTensor(), Squeeze(), ToDevice(device, non_blocking=True)]
        yield Loader(path, 4, pipelines={"image": [*start, *ending], "label": label}, **options)


def training_pipelines(path, device="cpu"):
    start = [RandomResizedCropRGBImageDecoder((224, 224)), RandomHorizontalFlip()]
    return _imagenet(path, start, device, order=OrderOption.QUASI_RANDOM, os_cache=False, drop_last=True)


def validation_pipelines(path, device="cpu"):
    start = [CenterCropRGBImageDecoder((224, 224), ratio=224 / 256)]
    return _imagenet(path, start, device, order=OrderOption.SEQUENTIAL, drop_last=False)


PIPELINES = {"small": small_pipelines, "training": training_pipelines, "validation": validation_pipelines}


def column(batches, key):
    return torch.cat([batch[key] for batch in batches])
