"""Packed sequences, beside TRL and datasets: python benchmarks/tokens.py

40,000 documents of about 460 tokens are packed whole into rows of 2,048. T1 loads shuffled batches of 16, with int64
tokens, positions and labels. T2 is the packing itself, from a `datasets.Dataset` in memory. Every run is a new process,
and the contenders take turns. It needs `pip install --no-deps trl`.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import torch
from results import record

LENGTH, BATCH_SIZE, NO_LOSS = 2048, 16, -100


def documents(count: int) -> datasets.Dataset:
    rng = np.random.default_rng(0)
    offsets = np.append(0, rng.lognormal(5.77, 0.9, count).astype(np.int32).clip(1, LENGTH).cumsum())
    tokens = rng.integers(1, 50_000, offsets[-1], np.int32)
    return datasets.Dataset(pa.table({"input_ids": pa.ListArray.from_arrays(offsets, tokens)}), fingerprint="documents")


def collate(rows: list[dict]) -> dict[str, torch.Tensor]:
    """Makes what batchwire does of TRL's rows. TRL's own collator is slower, since it goes through lists."""
    tokens, positions = np.zeros((2, len(rows), LENGTH), np.int64)
    labels, places = np.full_like(tokens, NO_LOSS), np.arange(LENGTH)
    for i, row in enumerate(rows):
        used, starts = len(row["input_ids"]), np.append(0, row["seq_lengths"].cumsum())
        tokens[i, :used] = labels[i, :used] = row["input_ids"]
        positions[i] = places - np.repeat(starts, np.append(row["seq_lengths"], LENGTH - used))
        labels[i, starts[:-1]] = NO_LOSS
    leaves = {"input_ids": tokens, "position_ids": positions, "labels": labels}
    return {key: torch.from_numpy(leaf) for key, leaf in leaves.items()}


def rate(work: Callable[[], object], tokens: int, seconds: float) -> float:
    began, runs = time.perf_counter(), 0
    while not runs or time.perf_counter() - began < seconds:
        work()
        runs += 1
    return runs * tokens / (time.perf_counter() - began)


def measure(contender: str, args: argparse.Namespace) -> dict[str, float]:
    """Tokens a second, without the padding. A peer runs with and without worker processes, and the better counts."""
    data = documents(args.documents)
    tokens = len(data.data["input_ids"].chunk(0).values)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "stored"
        if contender == "batchwire":
            import batchwire as bw

            packers = [lambda: bw.open(data).pack_sequences(LENGTH)]
            packers[0]()  # Loads the kernels.
            packed = bw.write(folder, data, progress=False).pack_sequences(LENGTH)
            loaders = [bw.Loader(packed, BATCH_SIZE, True, num_workers=args.workers)]
        else:
            from trl.data_utils import pack_dataset

            datasets.disable_progress_bars()
            options = {}, {"num_proc": args.workers}
            packers = [lambda option=option: pack_dataset(data, LENGTH, "bfd", option) for option in options]
            packers[0]().save_to_disk(folder)
            packed = datasets.load_from_disk(folder).with_format("numpy", dtype=np.int32)
            options = {}, {"num_workers": args.workers, "persistent_workers": True}
            loaders = [
                torch.utils.data.DataLoader(packed, BATCH_SIZE, True, collate_fn=collate, **option)
                for option in options
            ]
        for loader in loaders:  # This also warms it up.
            assert sum(int((batch["labels"] != NO_LOSS).sum()) for batch in loader) == tokens - len(data)
        return {
            "T1": max(rate(lambda loader=loader: sum(1 for _ in loader), tokens, args.seconds) for loader in loaders),
            "T2": max(rate(packer, tokens, args.seconds / 2) for packer in packers),
            "fill": tokens / (len(packed) * LENGTH),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--documents", type=int, default=40_000)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3, help="runs of each contender; the median is shown")
    parser.add_argument("--seconds", type=float, default=2, help="the least time to load for in each run")
    parser.add_argument("--job", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        print(json.dumps(measure(args.job, args)))
        return
    runs = {"batchwire": [], "trl": []}
    for _ in range(args.rounds):
        for contender, its_runs in runs.items():
            command = [sys.executable, __file__, *sys.argv[1:], "--job", contender]
            its_runs.append(json.loads(subprocess.check_output(command, text=True).splitlines()[-1]))
    ours, theirs = ({name: statistics.median(run[name] for run in its) for name in its[0]} for its in runs.values())
    print(f"{'':28}{'batchwire':>16}{'peer':>16}")
    for name, title, peer in ("T1", "loading, tokens/s", "dataloader"), ("T2", "packing, tokens/s", "trl"):
        print(f"{name} {title:25}{ours[name]:16,.0f}{theirs[name]:16,.0f}{ours[name] / theirs[name]:9.1f}x")
        record(name, {"batchwire": ours[name], peer: theirs[name]})
    print(f"{'   fill':28}{ours['fill']:16.2%}{theirs['fill']:16.2%}")


if __name__ == "__main__":
    main()
