"""The peak memory that a loop adds, on large photos and large rows: python benchmarks/memory.py

Each workload runs in a new process, after a small loop that loads the kernels. The figure is private memory, sampled
from outside: the pages of mapped files are left out, since the system takes those back when it needs them. Linux only.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import PIL.Image
import psutil
from results import record

import batchwire as bw
from batchwire import stages as S

MIB, LIMIT = 1 << 20, 1536 << 20
PHOTO_BATCH, PHOTO_SIZE = 256, (4000, 3000)
ROW_BATCH, ROW_BYTES = 32, 6_000_000

CROP = [S.RandomResizedCrop(224)]
PIPELINES = {
    "crop": CROP,
    "two views": [S.Views({"a": CROP, "b": CROP})],
    "rotation first": [S.RandomRotation(10), *CROP],
}
ROWS = {
    "array": (bw.fields.Array(), lambda: np.ones(ROW_BYTES, np.uint8)),
    "ragged": (bw.fields.Ragged(), lambda: np.ones(ROW_BYTES, np.uint8)),
    "bytes": (bw.fields.Bytes(), lambda: b"x" * ROW_BYTES),
    "text": (bw.fields.Text(), lambda: "x" * ROW_BYTES),
    "JSON": (bw.fields.Json(), lambda: {"pages": ["x" * (ROW_BYTES // 100)] * 100}),
}
WORKLOADS = [f"{kind}, {name}" for kind in ("PNG", "JPEG") for name in PIPELINES] + [f"6 MB, {name}" for name in ROWS]


def prepare(workload: str, scratch: Path) -> Path:
    """Two photos of slightly different sizes, or two rows. The loop goes through them again and again."""
    kind, name = workload.split(", ")
    folder = scratch / (name if name in ROWS else kind)
    if folder.exists():
        return folder
    if name in ROWS:
        field, value = ROWS[name]
        bw.write(folder, [{"x": value()}] * 2, {"x": field}, progress=False)
        return folder
    folder.mkdir()
    blobs = PIL.Image.fromarray(np.random.default_rng(0).integers(256, size=(30, 40, 3), dtype=np.uint8))
    for row in range(2):
        photo = blobs.resize((PHOTO_SIZE[0] - 8 * row, PHOTO_SIZE[1]), PIL.Image.Resampling.BICUBIC)
        photo.save(folder / f"{row}.{kind.lower()}", compress_level=1, quality=90)
    return folder


def loop(workload: str, folder: Path, workers: int, batches: int) -> None:
    name = workload.split(", ")[1]
    stages = [] if name in ROWS else [*PIPELINES[name], S.Normalize(0.45, 0.225)]
    batch_size, count = (ROW_BATCH, 10 * batches) if name in ROWS else (PHOTO_BATCH, batches)
    bw.Loader(folder, 2, stages=stages).peek()
    print(flush=True)
    input()
    for _ in bw.Loader(
        folder, batch_size, stages=stages, num_workers=workers, indices=np.arange(count * batch_size) % 2
    ):
        time.sleep(0.2)  # A training step, during which the threads get as far ahead as they may.


def private_bytes(process: psutil.Process) -> int:
    memory = process.memory_info()
    return memory.rss - memory.shared


def peak_added(workload: str, folder: Path) -> int:
    command = [sys.executable, __file__, *sys.argv[1:], "--job", workload, folder]
    with psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as job:
        job.stdout.readline()
        peak = before = private_bytes(job)
        print(file=job.stdin, flush=True)
        while job.poll() is None:
            peak = max(peak, private_bytes(job))
            time.sleep(0.005)
    if job.returncode:
        raise SystemExit(f"{workload} failed")
    return peak - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--batches", type=int, default=4, help="of photos; rows take ten times as many")
    parser.add_argument("--job", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        loop(args.job[0], Path(args.job[1]), args.workers, args.batches)
        return
    print(
        f"Photos of 12 megapixels in batches of {PHOTO_BATCH}, rows in batches of {ROW_BATCH}, {args.workers} threads"
    )
    with tempfile.TemporaryDirectory() as scratch:
        for workload in args.workloads:
            added = peak_added(workload, prepare(workload, Path(scratch)))
            print(
                f"{workload:24}{added / MIB:8,.0f} MiB added{'' if added < LIMIT else ', over the limit'}", flush=True
            )
            record(f"memory {workload}", {"batchwire": added})


if __name__ == "__main__":
    main()
