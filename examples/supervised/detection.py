"""Draws shapes in COCO's format, opens them with torchvision's `CocoDetection`, and trains a small detector.

Images keep their aspect, and each batch is padded to its largest. Add `--preview batch.png` to see one with its boxes.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from tensordict import TensorDict
from torch import nn
from torchvision import ops
from torchvision.datasets import CocoDetection, wrap_dataset_for_transforms_v2
from tqdm import tqdm

import batchwire as bw
from batchwire import stages as S

CLASSES = ("background", "disc", "ring", "triangle")
STRIDE = 8  # The detector predicts once for each cell of this many pixels a side.


def scene(seed: int) -> tuple[Image.Image, list[dict]]:
    """Up to three shapes of any colour on a noisy ground, with COCO's annotations. Scenes differ in size."""
    rng = np.random.default_rng(seed)
    height, width = rng.integers(48, 72, size=2).tolist()
    image, objects = Image.fromarray(rng.integers(110, size=(height, width, 3), dtype=np.uint8)), []
    for label in rng.integers(1, len(CLASSES), size=rng.integers(4)).tolist():
        radius, shape = int(rng.integers(7, 12)), Image.new("1", image.size)
        centre = int(rng.integers(radius, width - radius)), int(rng.integers(radius, height - radius))
        if CLASSES[label] == "triangle":
            ImageDraw.Draw(shape).regular_polygon((*centre, radius + 1), 3, int(rng.integers(120)), fill=1)
        else:
            ImageDraw.Draw(shape).circle(centre, radius, fill=int(CLASSES[label] == "disc"), outline=1, width=3)
        image.paste(tuple(rng.integers(120, 256, size=3).tolist()), mask=shape)
        left, top, right, bottom = shape.getbbox()
        objects.append({"image_id": seed, "category_id": label, "bbox": [left, top, right - left, bottom - top]})
    return image, objects


def make_coco(folder: Path, seeds: range) -> CocoDetection:
    folder.mkdir()
    images, annotations = [], []
    for seed in seeds:
        image, objects = scene(seed)
        image.save(folder / f"{seed}.png")
        images.append({"id": seed, "file_name": f"{seed}.png"})
        annotations += objects
    annotations = [{"id": number, **annotation} for number, annotation in enumerate(annotations)]
    (folder / "instances.json").write_text(json.dumps({"images": images, "annotations": annotations}))
    return CocoDetection(folder, str(folder / "instances.json"))


def block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


class Detector(nn.Module):
    """Each cell tells the class of the object that is centred near it, and the distance to each of its sides."""

    def __init__(self) -> None:
        super().__init__()
        body = block(3, 16, stride=2), block(16, 24, stride=2), block(24, 48, stride=2), block(48, 48)
        self.layers = nn.Sequential(*body, nn.Conv2d(48, len(CLASSES) + 4, 1))

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Returns the logits `[B, cells, classes]`, the boxes `[B, cells, 4]` and the cells' centres `[cells, 2]`."""
        grid = self.layers(images)
        centres = (torch.cartesian_prod(*map(torch.arange, grid.shape[2:])).flip(1) + 0.5) * STRIDE
        logits, sides = grid.flatten(2).mT.split([len(CLASSES), 4], 2)
        reach = (1 + sides) * STRIDE
        return logits, torch.cat([centres - reach[..., :2], centres + reach[..., 2:]], 2), centres


def loss_of(model: Detector, batch: TensorDict) -> torch.Tensor:
    logits, predicted, centres = model(batch["image"])
    # One more box of padding, so that a batch without any object has a nearest one too.
    boxes = nn.functional.pad(batch["target", "boxes"], (0, 0, 0, 1))
    labels = nn.functional.pad(batch["target", "labels"], (0, 1))
    is_padding = torch.arange(boxes.shape[1]) >= batch["target", "boxes_length"][:, None]
    distances = torch.cdist(centres[None], (boxes[..., :2] + boxes[..., 2:]) / 2)
    distance, nearest = distances.masked_fill(is_padding[:, None], torch.inf).min(2)
    is_object = distance < 0.75 * STRIDE
    errors = (predicted - boxes.take_along_dim(nearest[..., None], 1))[is_object].abs() / STRIDE
    classification = nn.functional.cross_entropy(logits.mT, labels.gather(1, nearest) * is_object, reduction="sum")
    return (classification + errors.sum()) / is_object.sum().clamp(min=1)


@torch.no_grad()
def f1_score(model: Detector, loader: bw.Loader) -> float:
    """An object is found by a box of its class that overlaps it with an IoU above 0.5."""
    model.eval()
    found = total = 0
    for batch in loader:
        for logits, boxes, target in zip(*model(batch["image"])[:2], batch["target"], strict=True):
            scores, labels = logits.softmax(1)[:, 1:].max(1)
            kept = ops.nms(boxes, scores, 0.4)
            kept, count = kept[scores[kept] > 0.5], int(target["boxes_length"])
            overlaps = ops.box_iou(target["boxes"][:count], boxes[kept]) > 0.5
            found += int((overlaps & (target["labels"][:count, None] == 1 + labels[kept])).any(1).sum())
            total += count + len(kept)
    return 2 * found / total


def main(folder: Path, epochs: int, preview: Path | None) -> None:
    for split, seeds in (("train", range(640)), ("test", range(640, 768))):
        coco = wrap_dataset_for_transforms_v2(make_coco(folder / f"{split}-coco", seeds), ["boxes", "labels"])
        bw.write(folder / split, coco, names=("image", "target"))

    augment = [
        S.ScaleJitter(64, scale_range=(0.8, 1.1)),
        S.RandomHorizontalFlip(),
        S.RandomTranslate(8),
        S.SanitizeBoundingBoxes(min_size=6),  # A shape that was shifted out loses its box and its label.
    ]
    finish = [S.Normalize(0.3, 0.25), S.PadToLargest(STRIDE)]
    train = bw.Loader(folder / "train", 16, shuffle=True, stages=[*augment, *finish])
    test = bw.Loader(folder / "test", 64, stages=[S.Resize(None, max_size=64), *finish])
    if preview:
        bw.preview(train, preview, classes={("target", "labels"): CLASSES})

    torch.manual_seed(0)
    model = Detector()
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=epochs * len(train))
    print(f"F1 before training: {f1_score(model, test):.1%}")
    model.train()
    with tqdm(total=epochs * len(train), desc="Training", unit=" steps") as bar:
        for _ in range(epochs):
            for batch in train:  # "image": [16, 3, H, W], ("target", "boxes"): [16, most objects, 4]
                loss = loss_of(model, batch)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                schedule.step()
                bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
                bar.update()
    print(f"F1 on held-out scenes: {f1_score(model, test):.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--preview", type=Path, help="a PNG file for a contact sheet of the first batch")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:  # Windows keeps mapped files.
        main(Path(scratch), **vars(parser.parse_args()))
