"""LitData on local chunks of the JPEG files' own bytes, with the transforms of the DataLoader peer."""

import litdata
import PIL.Image
from loaders.with_dataloader import normalised, transform_for
from loaders.workloads import jpeg_files


def sample(path):
    return PIL.Image.open(path), int(path.rpartition("/")[2].removesuffix(".jpg"))


def prepare(workload, photos, scratch, target):
    paths = list(map(str, jpeg_files(photos, scratch)))
    litdata.optimize(sample, paths, output_dir=str(target), chunk_bytes="64MB", num_workers=2)


def collated(samples):
    """As `[B, H, W, C]`, since LitData would copy a batch that is not contiguous."""
    pixels, labels = normalised(samples)
    return pixels.permute(0, 2, 3, 1), labels


def epochs(name, workload, target, threads):
    transform = transform_for(name)
    dataset = litdata.StreamingDataset(str(target), shuffle=True, transform=lambda row: (transform(row[0]), row[1]))
    loader = litdata.StreamingDataLoader(
        dataset, batch_size=workload.batch_size, num_workers=threads, collate_fn=collated, persistent_workers=True
    )
    return lambda: ((pixels.permute(0, 3, 1, 2), labels) for pixels, labels in loader)
