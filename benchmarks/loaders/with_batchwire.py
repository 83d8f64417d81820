import importlib

import torch
from loaders.workloads import CROP, MAX_SIDE, MEAN, QUALITY, RESIZE, STD, Photos, arrays, copy_originals, jpeg_files

import batchwire as bw
from batchwire import Loader
from batchwire import stages as S


def prepare(workload, photos, scratch, target):
    if workload.data == "beton":
        importlib.import_module("loaders.with_ffcv").prepare(workload, photos, scratch, target.with_suffix(".beton"))
        target.touch()
        return
    if workload.data == "files":
        copy_originals(photos, target)
        return
    field = bw.fields.Array() if workload.data == "rows" else bw.fields.Image()
    if workload.data == "photos":
        samples, field = Photos(photos), bw.fields.Image(max_side=MAX_SIDE, quality=QUALITY)
    elif workload.data == "jpegs":
        samples = [(path, row) for row, path in enumerate(jpeg_files(photos, scratch))]
    else:
        samples = zip(*arrays(workload, photos), strict=True)
    bw.write(target, samples, {"x": field}, names=("x", "y"), progress=False)


def loader_for(name, workload, target, threads):
    normalize = S.Normalize(MEAN, STD)
    training = [S.RandomResizedCrop(CROP), S.RandomHorizontalFlip(), normalize]
    stages = {
        "L1": training,
        "L2": training,
        "L2b": training,
        "L2f": training,
        "L3": [S.CenterCrop(CROP, resize=RESIZE), normalize],
        "L4": [S.RandomHorizontalFlip(), S.RandomTranslate(2), S.Cutout(8), normalize],
        "L5": [],
        "RA": [*training[:2], S.RandAugment(), normalize],
    }[name]
    data = target.with_suffix(".beton") if workload.data == "beton" else target
    return Loader(
        data, workload.batch_size, True, stages=stages, num_workers=threads, memory_format=torch.channels_last
    )


def epochs(name, workload, target, threads):
    loader = loader_for(name, workload, target, threads)
    values, targets = ("image", "label") if workload.data == "files" else ("x", "y")
    return lambda: ((batch[values], batch[targets]) for batch in loader)
