"""Trains one small CNN on Fashion-MNIST through batchwire and through DataLoader: python benchmarks/end_to_end.py

Both get the same pixels in memory, crop, flip, model, optimiser and seeds. Every run is a new process, the loaders take
turns, and the time covers making the loader and training. The data is Debian's dataset-fashion-mnist.
"""

import argparse
import gzip
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
from results import record
from tensordict import TensorDict
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision.transforms import v2

import batchwire as bw
from batchwire import stages as S

MEAN, STD, BATCH_SIZE = 0.286, 0.353, 128


def read(folder, split):
    def array(name, header):
        return torch.tensor(np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=header))

    return array(f"{split}-images-idx3-ubyte.gz", 16).view(-1, 28, 28), array(f"{split}-labels-idx1-ubyte.gz", 8).long()


def normalised(pixels):
    return (pixels / 255 - MEAN) / STD


def with_batchwire(pixels, labels, seed):
    stages = [S.RandomCrop(28, padding=2, keys="image"), S.RandomHorizontalFlip(), S.Normalize(MEAN, STD)]
    data = TensorDict({"image": pixels, "label": labels}, [len(labels)])
    loader = bw.Loader(data, BATCH_SIZE, shuffle=True, stages=stages, seed=seed)
    return lambda: (batch.values() for batch in loader)


class Augmented(TensorDataset):
    augment = v2.Compose([v2.RandomCrop(28, padding=2), v2.RandomHorizontalFlip()])

    def __getitem__(self, row):
        image, label = super().__getitem__(row)
        return self.augment(image[None]), label


def with_dataloader(pixels, labels, workers):
    loader = DataLoader(
        Augmented(pixels, labels), BATCH_SIZE, True, num_workers=workers, persistent_workers=workers > 0
    )
    return lambda: ((normalised(images), targets) for images, targets in loader)


def train(contender, seed, args):
    def block(inputs, outputs):
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())

    (pixels, labels), (test_pixels, test_labels) = read(args.data, "train"), read(args.data, "t10k")
    torch.manual_seed(seed)
    model = nn.Sequential(
        block(1, 16), block(16, 32), nn.Flatten(), nn.Linear(32 * 49, 128), nn.ReLU(), nn.Linear(128, 10)
    )
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, args.epochs * -(-len(labels) // BATCH_SIZE))
    began = time.perf_counter()
    if contender == "batchwire":
        epoch = with_batchwire(pixels, labels, seed)
    else:
        torch.set_num_threads(max(torch.get_num_threads() - int(contender), 1))
        epoch = with_dataloader(pixels, labels, int(contender))
    for _ in range(args.epochs):
        for images, targets in epoch():
            nn.functional.cross_entropy(model(images), targets).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    seconds = time.perf_counter() - began
    with torch.no_grad():
        right = model.eval()(normalised(test_pixels[:, None])).argmax(1) == test_labels
    return {"seconds": seconds, "accuracy": right.float().mean().item()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3, help="seeds; the median is shown")
    parser.add_argument("--workers", nargs="+", default=["0", "1", "2"], help="DataLoader's; its fastest counts")
    parser.add_argument("--job", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not args.data.is_dir():
        raise SystemExit(f"{str(args.data)!r} is missing. Install dataset-fashion-mnist, or give --data")
    if args.job:
        print(json.dumps(train(args.job[0], int(args.job[1]), args)))
        return
    runs = {contender: [] for contender in ("batchwire", *args.workers)}
    for seed in range(args.rounds):
        for contender, own in runs.items():
            own.append(json.loads(subprocess.check_output([sys.executable, *sys.argv, "--job", contender, str(seed)])))
    medians = {name: {key: statistics.median(run[key] for run in own) for key in own[0]} for name, own in runs.items()}
    for name, median in medians.items():
        title = name if name == "batchwire" else f"DataLoader, {name} worker(s)"
        print(f"{title:26}{median['seconds']:7.1f} s{median['accuracy']:8.1%}")
    best = {"batchwire": medians.pop("batchwire"), "dataloader": min(medians.values(), key=lambda own: own["seconds"])}
    record("training", {name: own["seconds"] for name, own in best.items()})
    record("accuracy", {name: own["accuracy"] for name, own in best.items()})


if __name__ == "__main__":
    main()
