"""`batchwire bench`."""

import contextlib
import functools
import itertools
import time
from argparse import Namespace
from typing import Literal

import torch
from tqdm import tqdm

from batchwire import stages as S
from batchwire.cli import sources, terminal
from batchwire.cli.terminal import UsageError, counted
from batchwire.data.dataset import Dataset, source_of
from batchwire.errors import SchemaError, inert
from batchwire.loading.arguments import as_device
from batchwire.loading.loader import Loader
from batchwire.loading.runtime.stats import Stats
from batchwire.stages.base import Stage

_ORDERS: dict[str, bool | Literal["quasi"]] = {"full": True, "quasi": "quasi", "none": False}
_CROP = 224


def run(arguments: Namespace) -> None:
    device = _device(arguments.device)
    data = sources.open_sources(arguments)
    if not len(data):
        raise SchemaError("there are no samples to load")
    stages = _recipe(data, arguments.recipe, arguments.size)
    order, workers = _ORDERS[arguments.shuffle], arguments.workers
    make = functools.partial(
        Loader, data, arguments.batch_size, order, stages=stages, device=device, num_workers=workers
    )
    if arguments.progress:
        terminal.tell("warming up, which compiles kernels the first time")
    with contextlib.closing(iter(make())) as batches:
        list(itertools.islice(batches, 2))
    loader = make()  # Another, which has nothing prefetched and no compiling in its statistics.
    samples, seconds, stats = _measure(loader, arguments.seconds, device, arguments.progress)
    terminal.print_table(
        [
            ("stages", ", ".join(map(repr, stages)) or "none"),
            ("loader", f"batches of {arguments.batch_size:,} on {device}, {counted(loader.num_workers, 'worker')}"),
            ("loaded", f"{counted(samples, 'sample')} ({samples / len(data):,.2f} epochs) in {seconds:.2f} s"),
            ("rate", f"{samples / seconds:,.0f} samples/s"),
        ]
    )
    print("\nIn the longest loop:", *map(inert, str(stats).split("\n")), sep="\n")


def _device(name: str | None) -> torch.device:
    device = as_device(name)
    try:
        _wait_for(device)
    except Exception as error:  # Each backend has its own way to say that it is missing.
        raise UsageError(f"--device {device} cannot be used: {str(error).partition('. ')[0]}") from None
    return device


def _wait_for(device: torch.device) -> None:
    torch.ones((), device=device).item()


def _recipe(data: Dataset, name: str | None, size: int | None) -> list[Stage]:
    images = [spec for spec in source_of(data).specs.values() if spec.kind == "image"]
    if name == "none" or not (name or size or images):
        return []
    if not images:
        raise UsageError(f"there is no image among {data.schema}. Name an array or bytes with --field KEY=image")
    largest = images[0].extent[1] if images[0].extent else (_CROP,) if images[0].varies else images[0].size
    size, normalize = size or min(_CROP, *largest), S.Normalize(0.45, 0.225)
    if name == "eval":
        return [S.CenterCrop(size, resize=round(size * 8 / 7)), normalize]
    policy = [S.RandAugment()] if name == "randaugment" else []
    return [S.RandomResizedCrop(size), S.RandomHorizontalFlip(), *policy, normalize]


def _measure(loader: Loader, seconds: float, device: torch.device, progress: bool) -> tuple[int, float, Stats]:
    """Runs over as many epochs as it takes. The last is cut short, so its statistics may be of one batch."""
    bar_format = "Loading: {percentage:3.0f}%|{bar}| {n:.0f}/{total:.0f} s"
    samples, passed, longest, start = 0, 0.0, loader.stats(), time.perf_counter()
    with tqdm(total=seconds, bar_format=bar_format, leave=False, disable=not progress) as bar:
        while passed < seconds:
            with contextlib.closing(iter(loader)) as batches:
                for batch in batches:
                    samples += len(batch)
                    passed = time.perf_counter() - start
                    if passed >= seconds:
                        _wait_for(device)
                        passed = time.perf_counter() - start
                        break
                    bar.update(passed - bar.n)
            longest = max(loader.stats(), longest, key=lambda stats: stats.samples)
    return samples, passed, longest
