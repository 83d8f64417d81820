import numpy as np
from ffcv import transforms as T
from ffcv.fields import IntField, NDArrayField, RGBImageField, decoders
from ffcv.loader import Loader, OrderOption
from ffcv.writer import DatasetWriter
from loaders.workloads import CROP, MAX_SIDE, MEAN, QUALITY, RESIZE, STD, Photos, arrays


def prepare(workload, photos, scratch, target):
    if workload.data in ("photos", "jpegs", "beton"):  # FFCV always re-encodes.
        samples, field = Photos(photos), RGBImageField("jpg", max_resolution=MAX_SIDE, jpeg_quality=QUALITY)
    else:
        samples = list(zip(*arrays(workload, photos), strict=True))
        field = RGBImageField("raw") if workload.data == "small" else NDArrayField(np.dtype("f4"), workload.shape)
    DatasetWriter(str(target), {"x": field, "y": IntField()}, num_workers=2).from_indexed_dataset(samples)


def epochs(name, workload, target, threads):
    finish = [T.NormalizeImage(MEAN * 255, STD * 255, np.float32), T.ToTensor(), T.ToTorchImage(channels_last=True)]
    training = [decoders.RandomResizedCropRGBImageDecoder((CROP, CROP)), T.RandomHorizontalFlip(), *finish]
    pipeline = {
        "L1": training,
        "L2": training,
        "L2b": training,
        "L3": [decoders.CenterCropRGBImageDecoder((CROP, CROP), CROP / RESIZE), *finish],
        "L4": [decoders.SimpleRGBImageDecoder(), T.RandomHorizontalFlip(), T.RandomTranslate(2), T.Cutout(8), *finish],
        "L5": [decoders.NDArrayDecoder(), T.ToTensor()],
    }[name]
    pipelines = {"x": pipeline, "y": [decoders.IntDecoder(), T.ToTensor()]}
    loader = Loader(str(target), workload.batch_size, threads, order=OrderOption.RANDOM, seed=0, pipelines=pipelines)
    return lambda: iter(loader)
