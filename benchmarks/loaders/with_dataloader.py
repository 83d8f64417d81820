"""torch's DataLoader with torchvision v2, on uint8 tensors and persistent workers."""

import functools

import numpy as np
import torch
from loaders.workloads import CROP, MEAN, STD, arrays, copy_originals, jpeg_files
from torch.utils.data import DataLoader, TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.io import decode_image
from torchvision.transforms import v2


def prepare(workload, photos, scratch, target):
    if workload.data in ("photos", "jpegs"):
        target.symlink_to(jpeg_files(photos, scratch)[0].parents[1])
    elif workload.data == "files":
        copy_originals(photos, target)
    else:
        torch.save([torch.from_numpy(array) for array in arrays(workload, photos)], target)


class Small(TensorDataset):
    augment = v2.Compose([v2.RandomHorizontalFlip(), v2.RandomCrop(32, padding=2)])

    def __getitem__(self, row):
        image, label = super().__getitem__(row)
        image, (top, left) = self.augment(image.permute(2, 0, 1)), np.random.randint(25, size=2)
        image[:, top : top + 8, left : left + 8] = 0
        return image, label


def normalise(pixels):
    """uint8 `[B, H, W, C]` as a batch."""
    return (
        pixels.float().sub_(torch.tensor(MEAN * 255).float()).div_(torch.tensor(STD * 255).float()).permute(0, 3, 1, 2)
    )


def normalised(samples):
    pixels = torch.stack([image.permute(1, 2, 0) for image, _ in samples])
    return normalise(pixels), torch.tensor([label for _, label in samples])


def transform_for(name):
    return v2.Compose([v2.RandomResizedCrop(CROP), v2.RandomHorizontalFlip(), *[v2.RandAugment()] * (name == "RA")])


def epochs(name, workload, target, threads):
    if name in ("L4", "L5"):
        dataset = (Small if name == "L4" else TensorDataset)(*torch.load(target))
    else:
        dataset = ImageFolder(target, transform_for(name), loader=functools.partial(decode_image, mode="RGB"))
    collate = None if name == "L5" else normalised
    loader = DataLoader(
        dataset, workload.batch_size, True, num_workers=threads, collate_fn=collate, persistent_workers=True
    )
    return lambda: iter(loader)
