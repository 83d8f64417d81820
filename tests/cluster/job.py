"""What the ranks of `two_hosts.py` run under torchrun: `pack`, or `train` from the last checkpoint."""

import argparse
import datetime
import io
import json
import time
from pathlib import Path

import numpy as np
import s3fs
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import batchwire as bw
from tests import s3server

URL, CHECKPOINT = f"s3://{s3server.BUCKET}/train", f"s3://{s3server.BUCKET}/checkpoint.pt"
SAMPLES, FEATURES, CLASSES, EPOCHS = 20_011, 256, 10, 3
PART_SIZE = 256 << 10
CACHE_LIMIT = 24 * PART_SIZE
CHECKPOINT_STEPS = 10


class Blobs:
    """Noise, with a bump at the feature that the label names."""

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        rng = np.random.default_rng(index)
        x, label = rng.standard_normal(FEATURES, np.float32), int(rng.integers(CLASSES))
        x[label] += 4
        return {"id": index, "x": x, "label": label}


def pack(options):
    bw.write(URL, Blobs(), group=dist.group.WORLD, part_size=PART_SIZE, storage_options=options, progress=False)


def train(options, disk, log):
    data = bw.open(URL, storage_options=options, cache_dir=disk / "cache", cache_limit=CACHE_LIMIT)
    loader = bw.Loader(data, 64, "quasi", window_bytes=7 * PART_SIZE, num_workers=1)
    model = torch.nn.Linear(FEATURES, CLASSES)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    stateful = {"loader": loader, "model": model, "optimizer": optimizer}
    files, step, seen = s3fs.S3FileSystem(**options), 0, torch.zeros(EPOCHS, SAMPLES, dtype=torch.int64)

    def save():
        if dist.get_rank() == 0:
            buffer = io.BytesIO()
            torch.save(
                {"step": step, "seen": seen} | {name: one.state_dict() for name, one in stateful.items()}, buffer
            )
            files.pipe_file(CHECKPOINT, buffer.getvalue())

    if files.exists(CHECKPOINT):
        checkpoint = load_checkpoint(files)
        step, seen = checkpoint["step"], checkpoint["seen"]
        for name, one in stateful.items():
            one.load_state_dict(checkpoint[name])

    parallel = DistributedDataParallel(model)
    for epoch in range(loader.state_dict()["epoch"], EPOCHS):
        for batch in loader:
            logits = parallel(batch["x"])
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(logits, batch["label"]).backward()
            optimizer.step()
            step += 1
            print(json.dumps({"step": step, "epoch": epoch, "ids": batch["id"].tolist()}), file=log, flush=True)
            everyones = bw.td_all_gather(batch.select("id"), mode="cat")
            seen[epoch] += torch.bincount(everyones["id"], minlength=SAMPLES)
            if step % CHECKPOINT_STEPS == 0:
                save()
            time.sleep(0.03)  # Stands in for a real model, so that there is time to lose a host.
    save()


def load_checkpoint(files):
    files.invalidate_cache()
    return torch.load(io.BytesIO(files.cat_file(CHECKPOINT)), weights_only=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["pack", "train"])
    parser.add_argument("endpoint")
    parser.add_argument("disk", type=Path, help="this host's own folder")
    arguments = parser.parse_args()
    options = s3server.options(arguments.endpoint)
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
    if arguments.task == "pack":
        pack(options)
    else:
        with (arguments.disk / f"steps-{dist.get_rank()}-of-{dist.get_world_size()}.jsonl").open("w") as log:
            train(options, arguments.disk, log)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
