"""Draws shapes with their masks, packs them, and trains a small U-Net to tell which shape each pixel belongs to.

The stages crop, flip and turn each image and its mask together. Add `--preview batch.png` to see that.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import nn
from tqdm import tqdm

import batchwire as bw
from batchwire import stages as S

CLASSES = ("background", "disc", "ring", "triangle")
IGNORED = 255  # The corners that a rotation leaves empty.
SIZE = 32


def scene(seed: int) -> dict:
    """Two shapes of any colour on a noisy ground. Scenes differ in size."""
    rng = np.random.default_rng(seed)
    height, width = rng.integers(40, 56, size=2).tolist()
    image = Image.fromarray(rng.integers(110, size=(height, width, 3), dtype=np.uint8))
    mask = Image.new("L", image.size)
    for label in rng.integers(1, len(CLASSES), size=2).tolist():
        radius, angle = int(rng.integers(8, 12)), int(rng.integers(120))
        centre = int(rng.integers(radius, width - radius)), int(rng.integers(radius, height - radius))
        colour = tuple(rng.integers(100, 256, size=3).tolist())
        for pen, ink in ((ImageDraw.Draw(image), colour), (ImageDraw.Draw(mask), label)):
            if CLASSES[label] == "triangle":
                pen.regular_polygon((*centre, radius + 1), 3, angle, fill=ink)
            else:
                pen.circle(centre, radius, fill=ink if CLASSES[label] == "disc" else None, outline=ink, width=3)
    return {"image": image, "mask": mask}


def block(inputs: int, outputs: int, stride: int = 1, dilation: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=dilation, dilation=dilation, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fine = block(3, 8)
        self.coarse = nn.Sequential(
            block(8, 16, stride=2),
            block(16, 32, stride=2),
            block(32, 32),
            block(32, 8, dilation=2),
            nn.Upsample(scale_factor=4, mode="bilinear"),
        )
        self.head = nn.Sequential(block(16, 8), nn.Conv2d(8, len(CLASSES), 1))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        fine = self.fine(images)
        return self.head(torch.cat([fine, self.coarse(fine)], 1))


@torch.no_grad()
def mean_iou(model: nn.Module, loader: bw.Loader) -> float:
    model.eval()
    confusion = torch.zeros(len(CLASSES), len(CLASSES))
    for batch in loader:
        pairs = batch["mask"] * len(CLASSES) + model(batch["image"]).argmax(1)
        confusion += pairs.flatten().bincount(minlength=confusion.numel()).view_as(confusion)
    hits = confusion.diag()
    return (hits / (confusion.sum(0) + confusion.sum(1) - hits)).mean().item()


def main(folder: Path, epochs: int, preview: Path | None) -> None:
    fields = {"image": bw.fields.Image(), "mask": bw.fields.Mask("uint8")}
    bw.write(folder / "train", map(scene, range(640)), fields)
    bw.write(folder / "test", map(scene, range(640, 768)), fields)

    normalize = S.Normalize(0.3, 0.25)  # It leaves the mask alone.
    augment = [
        S.RandomResizedCrop(SIZE, scale=(0.6, 1)),
        S.RandomHorizontalFlip(),
        S.RandomRotation(20, mask_fill=IGNORED),
    ]
    # Masks are stored as uint8, and the loss wants int64.
    train = bw.Loader(folder / "train", 16, shuffle=True, stages=[*augment, normalize], dtype={"mask": torch.int64})
    test = bw.Loader(folder / "test", 64, stages=[S.Resize((SIZE, SIZE)), normalize], dtype={"mask": torch.int64})
    if preview:
        bw.preview(train, preview, size=4 * SIZE)

    torch.manual_seed(0)
    model = UNet()
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-2, total_steps=epochs * len(train))
    print(f"Mean IoU before training: {mean_iou(model, test):.1%}")
    model.train()
    with tqdm(total=epochs * len(train), desc="Training", unit=" steps") as bar:
        for _ in range(epochs):
            for batch in train:  # "image": [16, 3, 32, 32], "mask": [16, 32, 32]
                loss = nn.functional.cross_entropy(model(batch["image"]), batch["mask"], ignore_index=IGNORED)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                schedule.step()
                bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
                bar.update()
    print(f"Mean IoU on held-out scenes: {mean_iou(model, test):.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--preview", type=Path, help="a PNG file for a contact sheet of the first batch")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:  # Windows keeps mapped files.
        main(Path(scratch), **vars(parser.parse_args()))
