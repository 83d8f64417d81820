"""Unchanged Datasets, beside a DataLoader with as many workers: python benchmarks/own_datasets.py FOLDER_OF_PHOTOS

Every run is a new process, and the loaders take turns. A run does one epoch to warm up, times whole epochs, and then
samples its memory through one more. That is the proportional size of the process and its workers, which counts a shared
page once; "added" leaves out what the process had before the loader was made, such as its imports. Linux only.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import PIL.Image
import psutil
import torch
from loaders.workloads import MEAN, STD, photo_paths
from results import record
from torch.utils.data import DataLoader, Dataset, TensorDataset
from torchvision.transforms import v2

MIB, FEATURES = 1 << 20, 20
PEERS = {"dataloader": {}, "dataloader, persistent": {"persistent_workers": True}}
OURS = {"batchwire": {}, "batchwire, persistent": {"persistent_workers": True}}


class Photos(Dataset):
    def __init__(self, rows: int, folder: Path) -> None:
        self.rows, self.paths = rows, photo_paths(folder)
        floats = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN.tolist(), STD.tolist())]
        self.transform = v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), *floats])

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, row: int) -> tuple[torch.Tensor, int]:
        with PIL.Image.open(self.paths[row % len(self.paths)]) as image:
            return self.transform(image.convert("RGB")), row


class Computing(Dataset):
    """A fixed amount of pure Python, which takes about 1 ms."""

    def __init__(self, rows: int, folder: Path) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, row: int) -> tuple[torch.Tensor, int]:
        return torch.full((FEATURES,), float(sum(n * n % 7 for n in range(15_000)))), row


class Waiting(Computing):
    def __getitem__(self, row: int) -> tuple[torch.Tensor, int]:
        time.sleep(0.005)
        return torch.full((FEATURES,), float(row)), row


def tensors(rows: int, folder: Path) -> TensorDataset:
    return TensorDataset(torch.rand(rows, FEATURES), torch.arange(rows))


# What makes each dataset, its rows, the batch size, and the workers if they are not as many as --workers.
WORKLOADS = {
    "D1 photos": (Photos, 2048, 64, None),
    "D1 python": (Computing, 8192, 64, None),
    "D1 waiting": (Waiting, 8192, 64, 8),
    "D2": (tensors, 200_000, 256, None),
}


def loader_for(contender: str, data: Dataset, batch_size: int, workers: int):
    if contender == "dataloader, no workers":
        return DataLoader(data, batch_size, True)
    if contender in PEERS:
        return DataLoader(data, batch_size, True, num_workers=workers, **PEERS[contender])
    import batchwire as bw

    if isinstance(data, TensorDataset):
        return bw.Loader(data, batch_size, True, num_workers=workers)
    return bw.Loader(data, batch_size, True, processes=workers, **OURS[contender])


def labels_of(loader):
    for batch in loader:
        _, labels = batch if isinstance(batch, list) else batch.values()
        yield labels


def memory() -> int:
    me = psutil.Process()
    sizes = []
    for process in (me, *me.children()):
        with contextlib.suppress(psutil.Error):  # A worker may have finished.
            sizes.append(process.memory_full_info().pss)
    return sum(sizes)


def measure(contender: str, name: str, args: argparse.Namespace) -> dict[str, float]:
    make, rows, batch_size, workers = WORKLOADS[name]
    data = make(int(rows * args.scale), args.photos)
    if contender in OURS:  # Loads the kernels.
        loader_for(contender, tensors(1, args.photos), 1, 0).peek()
    before = memory()
    loader = loader_for(contender, data, batch_size, workers or args.workers)
    assert torch.cat([labels.clone() for labels in labels_of(loader)]).sort().values.equal(torch.arange(len(data)))

    began, samples = time.perf_counter(), 0
    while time.perf_counter() - began < args.seconds:
        samples += sum(map(len, labels_of(loader)))
    rate = samples / (time.perf_counter() - began)

    peak = 0
    for step, _ in enumerate(loader):
        if step % max(len(loader) // 8, 1) == 0:
            time.sleep(args.seconds / 8)  # A training step, during which the workers get as far ahead as they may.
            peak = max(peak, memory())
    return {"rate": rate, "memory": peak, "added": peak - before}


def compare(name: str, rounds: int) -> None:
    contenders = [*OURS, *PEERS] if name != "D2" else ["batchwire", *PEERS, "dataloader, no workers"]
    runs = {contender: [] for contender in contenders}
    for _ in range(rounds):
        for contender in contenders:
            command = [sys.executable, __file__, *sys.argv[1:], "--job", contender, name]
            runs[contender].append(json.loads(subprocess.check_output(command, text=True).splitlines()[-1]))
    medians = {
        contender: {figure: statistics.median(run[figure] for run in its_runs) for figure in its_runs[0]}
        for contender, its_runs in runs.items()
    }
    best_peer = max(median["rate"] for contender, median in medians.items() if contender not in OURS)
    print(f"\n{name:24}{'samples/s':>12}{'of best peer':>14}{'peak MiB':>10}{'added MiB':>11}")
    for contender, median in medians.items():
        rate, peak, added = median["rate"], median["memory"] / MIB, median["added"] / MIB
        print(f"{contender:24}{rate:12,.0f}{rate / best_peer:13.2f}x{peak:10,.0f}{added:11,.0f}", flush=True)
    best = max(median["rate"] for contender, median in medians.items() if contender in OURS)
    record(name, {"batchwire": best, "dataloader": best_peer})
    record(f"memory {name}", {contender: median["added"] for contender, median in medians.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path, help="any folder of photos")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3, help="runs of each loader; the median is shown")
    parser.add_argument("--seconds", type=float, default=4, help="the least time to measure in each run")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the rows of an epoch")
    parser.add_argument("--job", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        print(json.dumps(measure(*args.job, args)))
        return
    for name in args.workloads:
        compare(name, args.rounds)


if __name__ == "__main__":
    main()
