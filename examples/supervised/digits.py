"""Packs scikit-learn's digits, trains a small CNN on two CPU ranks, and gathers the predictions: `make demo`."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from lightning.fabric import Fabric
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tensordict import TensorDict
from torch import nn
from tqdm import trange

import batchwire as bw
from batchwire import stages as S

EPOCHS = 15


def pack(folder: Path) -> None:
    digits = load_digits()
    pixels = (digits.images * 15).astype(np.uint8)  # from 0..16
    samples = [{"image": image, "label": label} for image, label in zip(pixels, digits.target, strict=True)]
    train, test = train_test_split(samples, test_size=0.25, stratify=digits.target, random_state=0)
    bw.write(folder / "train", train, fields={"image": bw.fields.Image()})
    bw.write(folder / "test", test, fields={"image": bw.fields.Image()})


def network() -> nn.Module:
    layers = []
    for inputs, outputs in ((1, 16), (16, 32)):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 4 * 4, 64), nn.ReLU(), nn.Linear(64, 10))


def main(fabric: Fabric, folder: Path) -> None:
    if fabric.is_global_zero:
        pack(folder)
    folder = fabric.broadcast(folder)

    resize, normalize = S.Resize(16), S.Normalize(0.3, 0.35)
    train = bw.Loader(folder / "train", 32, shuffle=True, stages=[resize, S.RandomTranslate(1), normalize])
    test = bw.Loader(folder / "test", 64, stages=[resize, normalize])
    train, test = fabric.setup_dataloaders(train, test)

    torch.manual_seed(0)
    model = network()
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=EPOCHS * len(train))
    model, optimizer = fabric.setup(model, optimizer)
    for _ in trange(EPOCHS, desc="Training", unit=" epochs", disable=not fabric.is_global_zero):
        for batch in train:
            optimizer.zero_grad()
            fabric.backward(nn.functional.cross_entropy(model(batch["image"]), batch["label"]))
            optimizer.step()
            schedule.step()

    model.eval()
    with torch.no_grad():
        results = [
            TensorDict({"prediction": model(batch["image"]).argmax(1), "label": batch["label"]}, batch.batch_size)
            for batch in test
        ]
    everyone = bw.td_all_gather(torch.cat(results), mode="cat")
    accuracy = (everyone["prediction"] == everyone["label"]).double().mean()
    fabric.print(f"Held-out accuracy: {accuracy:.1%}")
    fabric.print(f"Gathered batch size: {list(everyone.batch_size)}, from {fabric.world_size} ranks")


if __name__ == "__main__":
    fabric = Fabric(accelerator="cpu", devices=2)
    fabric.launch()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:  # Windows keeps mapped files.
        main(fabric, Path(scratch))
