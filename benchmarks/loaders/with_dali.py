"""DALI on the CPU."""

import torch
from loaders.workloads import CROP, MEAN, RESIZE, STD, jpeg_files
from nvidia.dali import fn, pipeline_def, types


def prepare(workload, photos, scratch, target):
    target.symlink_to(jpeg_files(photos, scratch)[0].parents[1])


def epochs(name, workload, target, threads):
    @pipeline_def(batch_size=workload.batch_size, num_threads=threads, device_id=None, seed=0)
    def pipeline():
        files, labels = fn.readers.file(file_root=str(target), random_shuffle=True)
        if name == "L3":
            images, mirror = fn.resize(fn.decoders.image(files), resize_shorter=RESIZE), 0
        else:
            crops = fn.decoders.image_random_crop(files, random_area=(0.08, 1.0))
            images, mirror = fn.resize(crops, size=(CROP, CROP)), fn.random.coin_flip()
        options = {"mean": list(MEAN * 255), "std": list(STD * 255), "dtype": types.FLOAT, "output_layout": "HWC"}
        return fn.crop_mirror_normalize(images, crop=(CROP, CROP), mirror=mirror, **options), labels

    running = pipeline()
    running.build()

    def epoch():
        for _ in range(workload.samples // workload.batch_size):
            images, labels = (torch.from_dlpack(output.as_tensor()) for output in running.run())
            yield images.permute(0, 3, 1, 2), labels

    return epoch
