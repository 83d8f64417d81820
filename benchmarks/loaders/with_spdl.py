"""SPDL's threads, with FFmpeg's filters doing the crop, the resize and the flip as each file is decoded."""

import math
import random

import spdl.io
import torch
from loaders.with_dataloader import normalise
from loaders.workloads import CROP, jpeg_files
from spdl.pipeline import PipelineBuilder


def prepare(workload, photos, scratch, target):
    target.symlink_to(jpeg_files(photos, scratch)[0].parent)


def random_box(width, height):
    for _ in range(10):
        area, aspect = random.uniform(0.08, 1) * width * height, (4 / 3) ** random.uniform(-1, 1)
        across, down = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if across <= width and down <= height:
            return f"{across}:{down}:{random.randint(0, width - across)}:{random.randint(0, height - down)}"
    return f"{min(width, height)}:{min(width, height)}"


def epochs(name, workload, target, threads):
    torch.set_num_threads(1)
    paths = sorted(map(str, target.iterdir()))

    def decode(row):
        packets = spdl.io.demux_image(paths[row])
        box, flip = random_box(packets.width, packets.height), ",hflip" * random.getrandbits(1)
        filters = f"crop={box},scale={CROP}:{CROP}:flags=bilinear{flip},format=rgb24"
        return spdl.io.decode_packets(packets, filter_desc=filters)

    def load(rows):
        pixels = spdl.io.to_torch(spdl.io.convert_frames([decode(row) for row in rows]))
        return normalise(pixels), torch.tensor(rows)

    def epoch():
        rows = PipelineBuilder().add_source(random.sample(range(len(paths)), len(paths))).aggregate(workload.batch_size)
        pipeline = rows.pipe(load, concurrency=threads).add_sink(2).build(num_threads=threads)
        with pipeline.auto_stop():
            yield from pipeline

    return epoch
