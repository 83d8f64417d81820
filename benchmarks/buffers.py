"""Times batchwire's buffers beside TorchRL, cpprb and Stable-Baselines3: python benchmarks/buffers.py

Each library has a process of its own with one thread. They take many short turns, since a shared machine's speed
changes from one second to the next. A transition has 17 observations and 6 actions, or 48 and 12 with 4,096
environments. The buffers are full, and samples are torch tensors. Each library is given steps in the form that it
prefers.
"""

import argparse
import contextlib
import importlib
import importlib.util
import itertools
import json
import statistics
import subprocess
import sys
import time

from buffers_with.workloads import SUMMARIES, check
from results import record

LIBRARIES = ("batchwire", "torchrl", "cpprb", "stable_baselines3", "plain_torch")
# The peer that each workload is judged against (None is the fastest), and the ratio to reach.
TARGETS = {"R1": (None, 3), "R2": (None, 3), "R3": ("stable_baselines3", 0.8), "R4": (None, 20), "R5": (None, 1)}
FRAME_TARGET = 7800


def seconds_per_call(call, seconds: float) -> float:
    for _ in range(10):
        call()
    began, calls = time.perf_counter(), 0
    while time.perf_counter() - began < seconds:
        for _ in range(10):
            call()
        calls += 10
    return (time.perf_counter() - began) / calls


def serve(library: str, size: int, seconds: float) -> None:
    """Times each workload that standard input names. Of a library's several ways to do one, the fastest counts."""
    import torch

    torch.set_num_threads(1)
    ways = {name: [] for name in TARGETS}
    with contextlib.redirect_stdout(sys.stderr):
        for name, call in importlib.import_module(f"buffers_with.{library}").contenders(size):
            check(name, call())
            ways[name].append(call)
    print("ready", flush=True)
    for line in sys.stdin:
        times = [seconds_per_call(call, seconds) for call in ways[line.strip()]]
        print(json.dumps(min(times, default=None)), flush=True)


def measure_frames(size: int) -> dict[str, float]:
    """Bytes a transition after a compact buffer has wrapped around, by its own count and by the system's."""
    import psutil
    from buffers_with.batchwire import frame_buffer, frame_episodes

    episodes = frame_episodes()
    frame_buffer(1000).extend(next(episodes))  # Compiles.
    replay, before = frame_buffer(size), psutil.Process().memory_info().rss
    for _ in range(size // 1000 + 3):
        replay.extend(next(episodes))
    resident = psutil.Process().memory_info().rss - before
    return {"allocated": replay.nbytes / len(replay), "resident": resident / len(replay)}


def command(job: str, size: int, seconds: float) -> list[str]:
    return [sys.executable, __file__, "--job", job, "--sizes", str(size), "--seconds", str(seconds)]


def in_turns(
    libraries: list[str], names: list[str], size: int, turns: int, seconds: float
) -> dict[str, dict[str, float]]:
    """For each workload, each library's median seconds per call."""
    times = {name: {library: [] for library in libraries} for name in names}
    with contextlib.ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        servers = {
            lib: stack.enter_context(subprocess.Popen(command(lib, size, seconds), **pipes)) for lib in libraries
        }
        for library, server in servers.items():
            if "ready\n" not in server.stdout:
                raise SystemExit(f"{library} failed")
        for _, name, library in itertools.product(range(turns), names, libraries):
            print(name, file=servers[library].stdin, flush=True)
            times[name][library].append(json.loads(servers[library].stdout.readline()))
    return {name: {lib: statistics.median(own) for lib, own in row.items() if own[0]} for name, row in times.items()}


def compare(libraries: list[str], names: list[str], size: int, turns: int, seconds: float) -> None:
    medians = in_turns(libraries, names, size, turns, seconds)
    print(f"\n{size:,} transitions. Microseconds per call (and that time over batchwire's).")
    print(f"{'':36}" + "".join(f"{library:>20}" for library in libraries) + "  target")
    for name, times in medians.items():
        judge, target = TARGETS[name]
        record(f"{name} {size}", times)
        ratios = {library: value / times["batchwire"] for library, value in times.items()}
        cells = [f"{1e6 * times[lib]:,.1f} ({ratios[lib]:.1f}x)" if lib in times else "-" for lib in libraries]
        judged = [ratio for lib, ratio in ratios.items() if lib != "batchwire" and judge in (None, lib)]
        verdict = "no peer" if not judged else "met" if min(judged) >= target else "MISSED"
        row = f"{name} {SUMMARIES[name]:33}" + "".join(f"{cell:>20}" for cell in cells)
        print(f"{row}  {target}x {judge or 'the best'}: {verdict}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", type=int, nargs="+", default=[100_000, 1_000_000], help="multiples of 8, from 4,096")
    parser.add_argument("--workloads", nargs="+", choices=[*TARGETS, "frames"], default=[*TARGETS, "frames"])
    parser.add_argument("--peers", nargs="*", choices=LIBRARIES[1:], default=LIBRARIES[1:])
    parser.add_argument("--turns", type=int, default=21, help="turns of each library; the median is shown")
    parser.add_argument("--seconds", type=float, default=0.06, help="the least time of a turn")
    parser.add_argument("--frames", type=int, default=100_000, help="transitions of the compact buffer")
    parser.add_argument("--job", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job == "frames":
        print(json.dumps(measure_frames(args.sizes[0])))
    elif args.job:
        serve(args.job, args.sizes[0], args.seconds)
    if args.job:
        return

    present = [
        library for library in ("batchwire", *args.peers) if importlib.util.find_spec(library.removeprefix("plain_"))
    ]
    print(f"Not installed: {', '.join(sorted(set(args.peers) - set(present))) or 'none'}.")
    names = [name for name in args.workloads if name in TARGETS]
    for size in args.sizes if names else ():
        compare(present, names, size, args.turns, args.seconds)
    if "frames" not in args.workloads:
        return
    frames = json.loads(subprocess.check_output(command("frames", args.frames, 0)).splitlines()[-1])
    record("frames", {"batchwire": max(frames.values())})
    print(
        f"\nCompact storage of {args.frames:,} 4 x 84 x 84 observations, in episodes of 1,000 steps: "
        f"{frames['allocated']:,.0f} bytes a transition allocated, {frames['resident']:,.0f} resident. "
        f"At most {FRAME_TARGET:,}: {'met' if max(frames.values()) <= FRAME_TARGET else 'MISSED'}"
    )


if __name__ == "__main__":
    main()
