"""Samples stacks of frames and shifts them as DrQ does, beside TorchRL: python benchmarks/buffers_frames.py

A batch has 256 transitions. The observation and the next one are four frames of 84x84 pixels, and each is padded by
four pixels from its edge and cut back at a place of its own. Both buffers store whole stacks, and may use every core.
TorchRL is tried with three ways to shift in torch, with and without prefetching, and its fastest counts. "drq" is
TorchRL with the `grid_sample` that DrQ-v2 uses, which gives floats. Every run is a new process, and they take turns.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import time

import torch
from results import record
from tensordict import TensorDict
from torch.nn import functional

BATCH_SIZE, STACK, SIDE, PAD = 256, 4, 84, 4
KEYS = ("observation", ("next", "observation"))
CONTENDERS = ("batchwire", "torchrl", "drq")


def transitions(size: int) -> TensorDict:
    now, then = torch.randint(256, (2, size, STACK, SIDE, SIDE), dtype=torch.uint8)
    after = {"observation": then, "reward": torch.rand(size, 1), "done": torch.zeros(size, 1, dtype=torch.bool)}
    return TensorDict(
        {"observation": now, "action": torch.rand(size, 6), "row": torch.arange(size), "next": after}, [size]
    )


def by_indexing(stacks, corners):
    windows = functional.pad(stacks, [PAD] * 4, "replicate").unfold(2, SIDE, 1).unfold(3, SIDE, 1)
    return windows[torch.arange(len(stacks)), :, corners[:, 0], corners[:, 1]]


def by_slicing(stacks, corners):
    padded = functional.pad(stacks, [PAD] * 4, "replicate")
    return torch.stack(
        [one[:, y : y + SIDE, x : x + SIDE] for one, (y, x) in zip(padded, corners.tolist(), strict=True)]
    )


def by_grid_sample(stacks, corners):
    padded, side = functional.pad(stacks.float(), [PAD] * 4, "replicate"), SIDE + 2 * PAD
    places = torch.cartesian_prod(torch.arange(SIDE), torch.arange(SIDE)).view(SIDE, SIDE, 2).flip(-1)
    grid = (2 * places + 1) / side - 1 + (2 * corners.flip(-1) / side)[:, None, None]
    return functional.grid_sample(padded, grid, align_corners=False)


def ways(contender: str, steps: TensorDict):
    """Yields an endless iterator of batches for each of a contender's settings."""
    if contender == "batchwire":
        import batchwire as bw

        replay = bw.ReplayBuffer(len(steps))
        replay.extend(steps)
        shifts = [bw.stages.RandomCrop(SIDE, PAD, padding_mode="edge", keys=key) for key in KEYS]
        yield iter(bw.Loader(replay, BATCH_SIZE, stages=shifts))
        return
    from torchrl.data import ReplayBuffer, TensorStorage

    shifts = [by_grid_sample] if contender == "drq" else [by_indexing, by_slicing]
    cores = len(os.sched_getaffinity(0))
    for shift, (prefetch, threads) in itertools.product(shifts, [(None, cores), (cores, 1)]):

        def shifted(batch, shift=shift):
            return batch.update({key: shift(batch[key], torch.randint(2 * PAD + 1, (len(batch), 2))) for key in KEYS})

        torch.set_num_threads(threads)
        replay = ReplayBuffer(storage=TensorStorage(steps), batch_size=BATCH_SIZE, prefetch=prefetch, transform=shifted)
        yield (replay.sample() for replay in itertools.repeat(replay))


def check(batch: TensorDict, steps: TensorDict) -> None:
    corners = torch.cartesian_prod(*[torch.arange(2 * PAD + 1)] * 2)
    for key, at in itertools.product(KEYS, range(4)):
        assert batch[key].shape == (BATCH_SIZE, STACK, SIDE, SIDE)
        possible = by_slicing(steps[key][batch["row"][at]].expand(len(corners), -1, -1, -1), corners)
        assert (possible == batch[key][at].float().round()).flatten(1).all(1).any()


def measure(contender: str, size: int, seconds: float) -> float:
    """The transitions a second of a contender's best settings."""
    steps, rates = transitions(size), []
    for batches in ways(contender, steps):
        check(next(batches), steps)
        for _ in range(5):
            next(batches)
        began, count = time.perf_counter(), 0
        while time.perf_counter() - began < seconds:
            count += len(next(batches))
        rates.append(count / (time.perf_counter() - began))
    return max(rates)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", type=int, default=10_000, help="stored transitions, of 56 kB each")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each contender; the median is shown")
    parser.add_argument("--seconds", type=float, default=1.5, help="the time to measure each setting for")
    parser.add_argument("--job", choices=CONTENDERS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        print(json.dumps(measure(args.job, args.size, args.seconds)))
        return
    runs = {contender: [] for contender in CONTENDERS}
    for _, contender in itertools.product(range(args.rounds), CONTENDERS):
        command = [sys.executable, __file__, *sys.argv[1:], "--job", contender]
        runs[contender].append(json.loads(subprocess.check_output(command, text=True).splitlines()[-1]))
    rates = {contender: statistics.median(its_runs) for contender, its_runs in runs.items()}
    print(f"{'':12}{'transitions/s':>14}{'ms a batch':>12}{'batchwire is':>14}")
    for contender, rate in rates.items():
        print(f"{contender:12}{rate:14,.0f}{1e3 * BATCH_SIZE / rate:12.2f}{rates['batchwire'] / rate:13.2f}x")
    record("R7", rates)


if __name__ == "__main__":
    main()
