"""Data larger than memory, and very many rows: python benchmarks/scale.py {quasi,rows}

Linux only. Each figure comes from a new process, and the cases take turns. `--scratch` should be on the disk that is
to be measured, and not in memory.
"""

import argparse
import ctypes
import itertools
import json
import mmap
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import simplejpeg
import torch
from tensordict import TensorDict

import batchwire as bw
from batchwire.data.dataset import Dataset
from batchwire.data.source import ReadAhead
from batchwire.data.sources.packed import PackedSource

MIB, BATCH = 1 << 20, 256
PHOTO_BYTES = 110_000  # As an average ImageNet file.


def parts_of(folder: Path) -> list[Path]:
    return sorted(folder.glob("part-*.arrow"))


def drop_cache(folder: Path) -> None:
    for path in parts_of(folder):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cached_bytes(folder: Path) -> int:
    total, libc = 0, ctypes.CDLL(None)
    for path in parts_of(folder):
        with pa.memory_map(str(path)) as file:
            mapping = file.read_buffer(1).parent  # Asking for all would fetch some.
        pages = np.zeros(-(-mapping.size // mmap.PAGESIZE), np.uint8)
        failed = libc.mincore(ctypes.c_void_p(mapping.address), ctypes.c_size_t(mapping.size), pages.ctypes)
        assert not failed
        total += np.count_nonzero(pages & 1) * mmap.PAGESIZE
    return int(total)


class Forgetful(PackedSource, ReadAhead):
    """Drops rows from the page cache once the loader is done with them, as a system short of memory would."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.blocks, rows = [], 0
        for path in parts_of(folder):
            with pa.memory_map(str(path)) as file:
                mapping = file.read_buffer(1).parent  # Asking for all would fetch some.
            reader, descriptor = pa.ipc.open_file(mapping), os.open(path, os.O_RDONLY)
            for block in map(reader.get_batch, range(reader.num_record_batches)):
                values = max(filter(None, block["x"].buffers()), key=len)
                self.blocks.append((rows, len(block), descriptor, values.address - mapping.address))
                rows += len(block)
        self.reclaimer = ThreadPoolExecutor(1)
        self.starts = np.array([block[0] for block in self.blocks])

    @property
    def read_ahead(self):
        return self

    def will_read(self, spans, keys):
        super().read_ahead.will_read(spans, keys)

    def done_with(self, spans, keys):
        super().read_ahead.done_with(spans, keys)
        self.reclaimer.submit(self.drop, spans)  # The system reclaims in a thread of its own too.

    def drop(self, spans):
        for begin, end in spans.tolist():
            touched = self.blocks[self.starts.searchsorted(begin, "right") - 1 : self.starts.searchsorted(end)]
            for first, count, descriptor, offset in touched:
                low, high = (PHOTO_BYTES * row for row in (max(begin - first, 0), min(end - first, count)))
                os.posix_fadvise(descriptor, offset + low, high - low, os.POSIX_FADV_DONTNEED)


def cold_epoch(folder: Path, case: str, window_bytes: int) -> dict[str, float]:
    """The two sequential cases read each page once, so they are spared the cost of dropping it."""
    size, process = sum(path.stat().st_size for path in parts_of(folder)), psutil.Process()
    options = {"shuffle": "quasi" if case.startswith("quasi") else False, "window_bytes": window_bytes}
    if bw.open(folder).schema["x"].kind == "image":
        options["stages"] = [bw.stages.RandomResizedCrop(224)]
    list(bw.Loader(folder, BATCH, indices=range(BATCH), **options))  # Loads the kernels.
    loader = bw.Loader(Dataset(Forgetful(folder)), BATCH, **options)
    drop_cache(folder)
    resident, read, began = process.memory_info().rss, process.io_counters().read_bytes, time.perf_counter()
    peak = cached = 0
    if case == "read()":
        buffer = bytearray(4 * MIB)
        for path in parts_of(folder):
            with path.open("rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass
    else:
        seen = []
        for batch in loader:
            seen += batch["row"].tolist()
            peak = max(peak, process.memory_info().rss - resident)
            if case == "quasi, watched":
                cached = max(cached, cached_bytes(folder))
        assert sorted(seen) == list(range(len(loader.dataset)))
    rate = size / MIB / (time.perf_counter() - began)
    return {"rate": rate, "read": (process.io_counters().read_bytes - read) / size, "peak": peak, "cached": cached}


def jpeg() -> bytes:
    pixels = np.random.default_rng(0).integers(0, 256, (375, 500, 3), np.uint8)
    files = (simplejpeg.encode_jpeg(pixels, quality, colorsubsampling="420") for quality in range(95, 0, -1))
    return next(file for file in files if len(file) <= PHOTO_BYTES).ljust(PHOTO_BYTES, b"\0")


def quasi(args: argparse.Namespace, folder: Path) -> None:
    rows, window_bytes = int(args.gib * 2**30) // PHOTO_BYTES, int(args.gib * 2**30) // 4
    noise = np.random.default_rng(0).integers(0, 256, PHOTO_BYTES + rows, np.uint8)
    values = itertools.repeat(jpeg(), rows) if args.decode else (noise[at : at + PHOTO_BYTES] for at in range(rows))
    bw.write(folder, ({"x": value, "row": row} for row, value in enumerate(values)), progress=False)
    cases = ["read()", "sequential", "quasi"]
    runs = in_turns(args.runs, {case: ("cold_epoch", folder, case, window_bytes) for case in cases})
    watched = in_new_process("cold_epoch", folder, "quasi, watched", window_bytes)
    print(f"{args.gib} GiB in rows of {PHOTO_BYTES:,} bytes, window_bytes={window_bytes // MIB} MiB, cold cache\n")
    print("| | MiB/s | Of sequential | Of read() | Bytes read, of the data's | Peak resident MiB, added |")
    print("|---|---|---|---|---|---|")
    for case, run in runs.items():
        ratios = " | ".join(f"{run['rate'] / runs[other]['rate']:.0%}" for other in ("sequential", "read()"))
        print(f"| {case} | {run['rate']:.0f} | {ratios} | {run['read']:.2f} | {run['peak'] / MIB:.0f} |")
    print(f"\nThe page cache held at most {watched['cached'] / MIB:.0f} MiB of the data during a quasi epoch.")


def small_rows(folder: Path, steps: int) -> dict[str, float]:
    def private_bytes() -> int:
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared  # Leaves out the mapped file.

    bw.open(TensorDict({"row": torch.arange(1)}, [1]))  # Leaves imports out.
    began = time.perf_counter()
    dataset = bw.open(folder)
    figures = {"open": time.perf_counter() - began}
    list(bw.Loader(dataset, BATCH, shuffle=True, indices=[0] * 99 * BATCH))  # Loads the kernels.
    before = private_bytes()
    for shuffle in (True, "quasi"):
        loader = bw.Loader(dataset, BATCH, shuffle)
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        for _ in range(2):  # The first round maps the pages.
            began = time.perf_counter()
            assert sum(1 for _ in itertools.islice(batches, steps)) == steps
            figures[str(shuffle)] = (time.perf_counter() - began) / steps
        figures.setdefault("memory", (private_bytes() - before) / len(dataset))
        del batches
    return figures


def rows(args: argparse.Namespace, folder: Path) -> None:
    cases = {}
    for millions in args.millions:
        numbers = torch.arange(int(millions * 1e6))
        data = TensorDict({"row": numbers, "x": numbers.view(torch.float32).view(-1, 2)}, [len(numbers)])
        bw.write(folder / str(millions), data, progress=False)
        cases[millions] = ("small_rows", folder / str(millions), args.steps)
    runs = in_turns(args.runs, cases)
    print(f"Rows of 16 bytes in the page cache, in batches of {BATCH}\n")
    print("| Million rows | Open, ms | Shuffled batch, us | Of the first | Bytes of memory a row | Quasi batch, us |")
    print("|---|---|---|---|---|---|")
    for millions, run in runs.items():
        ratio = run["True"] / runs[args.millions[0]]["True"]
        print(
            f"| {millions:g} | {run['open'] * 1e3:.0f} | {run['True'] * 1e6:.0f} | {ratio:.2f}x "
            f"| {run['memory']:.2f} | {run['quasi'] * 1e6:.0f} |"
        )


def in_new_process(*call: object) -> dict[str, float]:
    command = [sys.executable, __file__, "measure", json.dumps(call, default=str)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def in_turns(count: int, calls: dict) -> dict:
    """The median of each figure of each case."""
    turns = [{case: in_new_process(*call) for case, call in calls.items()} for _ in range(count)]
    return {
        case: {name: statistics.median(turn[case][name] for turn in turns) for name in turns[0][case]} for case in calls
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=["quasi", "rows"])
    parser.add_argument("--scratch", type=Path, help="where to write the data, which is deleted afterwards")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--gib", type=float, default=4, help="quasi: the size of the data, four times the window")
    parser.add_argument("--decode", action="store_true", help="quasi: crop JPEGs, rather than only copy bytes")
    parser.add_argument("--millions", type=float, nargs="+", default=[1, 10, 100], help="rows: the sizes")
    parser.add_argument("--steps", type=int, default=10_000, help="rows: batches to time")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        {"quasi": quasi, "rows": rows}[args.benchmark](args, Path(scratch) / "data")


if __name__ == "__main__":
    if sys.argv[1:2] == ["measure"]:
        name, folder, *arguments = json.loads(sys.argv[2])
        print(json.dumps({"cold_epoch": cold_epoch, "small_rows": small_rows}[name](Path(folder), *arguments)))
    else:
        main()
