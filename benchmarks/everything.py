"""Runs every workload beside the peers, and writes the docs' table and chart: python benchmarks/everything.py PHOTOS

It takes over an hour on two cores, and ends with the rows that are under their targets. The figures are kept in
docs/assets/benchmarks.json, so `--only` can measure some anew and leave the rest.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt
from results import VARIABLE

HERE = Path(__file__).parent
PAGE, ASSETS = HERE.parent / "docs" / "performance.md", HERE.parent / "docs" / "assets"
NAMES = {
    "ffcv": "FFCV",
    "dali": "DALI",
    "spdl": "SPDL",
    "litdata": "LitData",
    "dataloader": "DataLoader",
    "indexing": "td[index]",
    "fabric": "Fabric",
    "raw": "one raw call",
    "torchrl": "TorchRL",
    "drq": "TorchRL with DrQ-v2's shift",
    "trl": "TRL",
    "lerobot": "LeRobot",
    "lerobot, pyav": "LeRobot with PyAV",
    "lerobot, no workers": "LeRobot without workers",
    "stable_baselines3": "SB3",
    "plain_torch": "a torch copy for each key",
}


class Row(NamedTuple):
    title: str
    unit: str
    """`/s` for a rate, and otherwise the unit in which seconds are shown."""
    judge: str | None
    """The peer that the target is about. None is the fastest."""
    target: float | None


SCALES = {"/s": 1, " s": 1, " ms": 1e3, " µs": 1e6}
BUFFER_ROWS = {
    "R1": Row("Sample 256", " µs", None, 3),
    "R2": Row("Prioritised sample and update", " µs", None, 3),
    "R3": Row("Add a step of 8 environments", " µs", "stable_baselines3", 0.8),
    "R5": Row("Add a step of 4,096 environments", " µs", None, 1),
}
ROWS = {
    "L1": Row("Re-encoded photos, random resized crop", "/s", "ffcv", 4),
    "L2": Row("The same on untouched JPEGs, packed", "/s", "ffcv", 3),
    "L2b": Row("The same on FFCV's own file", "/s", "ffcv", 3),
    "L2f": Row("The same on a folder of original files", "/s", "dataloader", 3.5),
    "packing": Row("Packing JPEGs with their seek indexes", "/s", "without them", 0.5),
    "L3": Row("Re-encoded photos, centre crop", "/s", "ffcv", 3),
    "L4": Row("32x32 images", "/s", "ffcv", 10),
    "L5": Row("Rows of 128 floats", "/s", "indexing", 2),
    "RA": Row("Re-encoded photos with RandAugment", "/s", "dataloader", 3),
    "L6": Row("First batch", " s", "ffcv", 20),
    "L6 cold": Row("First batch, compiling", " s", "ffcv", 2),
    "L7": Row("One thread beside a Python loop", "/s", "idle", 0.5),
    "scaling": Row("Re-encoded photos on two threads", "/s", "one thread", 1.8),
    "training": Row("A CNN on Fashion-MNIST", " s", "dataloader", None),
    "D1 photos": Row("Your Dataset: Pillow and torchvision", "/s", "dataloader", 1),
    "D1 python": Row("Your Dataset: 1 ms of Python", "/s", "dataloader", 1),
    "D1 waiting": Row("Your Dataset: 5 ms of waiting, on 8 workers", "/s", "dataloader", 1),
    "D2": Row("A TensorDataset of 20 floats a row", "/s", "dataloader", 10),
    "V1": Row("A robot's AV1 frame, cropped, and 16 actions", "/s", "lerobot", 1.3),
    "V1 two frames": Row("Two such frames, and 16 actions", "/s", "lerobot", 1.3),
    "V2": Row("A robot's frame, packed as an image", "/s", "lerobot", 3),
    "V2 two frames": Row("Two frames, packed as images", "/s", "lerobot", 3),
    "V3": Row("A robot's numbers alone, with 16 actions", "/s", None, 50),
    "V3 with task": Row("Those numbers, and the task's text", "/s", None, 50),
    "T1": Row("Packed tokens, with positions and labels", "/s", "dataloader", 15),
    "T2": Row("Packing 40,000 documents, in tokens", "/s", "trl", 20),
    "C1": Row("All-gather, 8 x 1 KiB", " ms", "raw", 1 / 1.5),
    "C2": Row("All-gather, 64 x 1 KiB", " ms", "tensordict", 5),
    "C3": Row("All-gather, 8 x 8 MiB", " ms", "tensordict", 5),
    "C4/C1": Row("All-reduce, 8 x 1 KiB", " ms", "tensordict", 1.5),
    "C4/C2": Row("All-reduce, 64 x 1 KiB", " ms", "tensordict", 1.5),
    "C4/C3": Row("All-reduce, 8 x 8 MiB", " ms", "tensordict", 1),
    "C5/reduce": Row("All-reduce in place, 8 x 8 MiB", " ms", "raw", 0.9),
    "C5/broadcast": Row("Broadcast in place, 8 x 8 MiB", " ms", "raw", 0.9),
    **{
        f"{name} {size}": row._replace(title=f"{row.title}, {size:,} stored")
        for name, row in BUFFER_ROWS.items()
        for size in (100_000, 1_000_000)
    },
    "R6": Row("A learner samples while two actors add", "/s", "torchrl", 3),
    "R6 adds": Row("Two actors add while a learner samples", "/s", "torchrl", 3),
    "R7": Row("256 stacks of frames, sampled and shifted", "/s", "torchrl", 5),
    "R4 1000000": Row("GAE on 64 x 512", " µs", None, 20),
}


def commands(photos: Path, scratch: Path, robot: Sequence[Path] = ()) -> dict[str, list]:
    loading = ["loading.py", photos, "--scratch", scratch, "--workloads"]
    return {
        **{name: [*loading, name] for name in ("L1", "L2", "L2b", "L2f", "L3", "L4", "L5", "RA")},
        "threads": ["threads.py", photos, "--scratch", scratch],
        "packing": ["packing.py", photos],
        "training": ["end_to_end.py"],
        "own datasets": ["own_datasets.py", photos],
        "tokens": ["tokens.py"],
        **({"robots": ["robots.py", robot[0], "--lerobot", robot[1]]} if robot else {}),
        "collectives": ["collectives.py"],
        "backend calls": ["collective_calls.py"],
        "buffers": ["buffers.py"],
        "shared buffers": ["buffers_shared.py"],
        "frames": ["buffers_frames.py"],
    }


def ratios(row: Row, figures: dict[str, float]) -> dict[str, float]:
    """How many times faster batchwire is than each peer, with the one that the target is about first."""
    ours, power = figures["batchwire"], 1 if row.unit == "/s" else -1
    found = {peer: (ours / value) ** power for peer, value in figures.items() if peer != "batchwire"}
    return dict(sorted(found.items(), key=lambda item: (item[0] != row.judge, item[1])))


def shown(value: float) -> str:
    return f"{float(f'{value:.3g}'):,g}" if value < 1e5 else f"{float(f'{value:.3g}'):,.0f}"


def table(results: dict[str, dict[str, float]]) -> str:
    lines = ["| Workload | batchwire | Times as fast as | Other peers |", "|---" * 4 + "|"]
    for name, figures in results.items():
        row = ROWS[name]
        (judge, ratio), *others = ratios(row, figures).items()
        rest = ", ".join(f"{NAMES.get(peer, peer)} {shown(float(f'{own:.2g}'))}x" for peer, own in others)
        ours = shown(figures["batchwire"] * SCALES[row.unit]) + row.unit
        lines.append(f"| {row.title} | {ours} | {NAMES.get(judge, judge)} **{ratio:.2f}x** | {rest} |")
    return "\n".join(lines).replace("td[index]", "`td[index]`")


def print_misses(results: dict[str, dict[str, float]]) -> None:
    for name, row in ROWS.items():
        ratio = next(iter(ratios(row, results[name]).values()), None) if name in results else None
        if ratio is not None and row.target is not None and ratio < row.target:
            print(f"Under its target: {name}, {row.title}: {ratio:.2f}x of {row.target:.2g}x")


def draw(results: dict[str, dict[str, float]]) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "batchwire", "font.size": 9})
    bars = {
        name: next(iter(ratios(ROWS[name], own).items()))
        for name, own in results.items()
        if name not in ("L7", "scaling")
    }
    figure, axes = plt.subplots(figsize=(7.5, 0.24 * len(bars) + 0.8), layout="constrained")
    drawn = axes.barh([ROWS[name].title for name in bars], [ratio - 1 for _, ratio in bars.values()], left=1)
    axes.bar_label(drawn, [f"{ratio:.1f}x {NAMES.get(peer, peer)}" for peer, ratio in bars.values()], padding=3)
    axes.set(xscale="log", xlabel="times as fast as the peer", ylim=(len(bars) - 0.4, -0.6))
    axes.set_xlim(0.25, 3 * max(ratio for _, ratio in bars.values()))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(ASSETS / "benchmarks.svg", metadata={"Date": None, "Creator": None})


def publish(results: dict[str, dict[str, float]]) -> None:
    (ASSETS / "benchmarks.json").write_text(json.dumps(results, indent=1) + "\n")
    compared = {name: results[name] for name in ROWS if len(results.get(name, ())) > 1}
    between_marks = re.compile(r"(?<=<!-- table -->\n).*(?=<!-- end of table -->)", re.DOTALL)
    PAGE.write_text(between_marks.sub(lambda _: f"\n{table(compared)}\n\n", PAGE.read_text()))
    draw(compared)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path, help="any folder of photos; they are repeated to 4,000 samples")
    parser.add_argument(
        "--only", nargs="*", choices=commands(HERE, HERE, [HERE] * 2), help="with none, it only redraws"
    )
    parser.add_argument("--robot", type=Path, nargs=2, default=(), help="the recording and environment for robots.py")
    parser.add_argument("--scratch", type=Path, help="a folder that keeps the packed data between commands")
    args = parser.parse_args()
    kept = ASSETS / "benchmarks.json"
    results = json.loads(kept.read_text()) if args.only is not None and kept.exists() else {}
    with tempfile.TemporaryDirectory() as temporary:
        for name, (script, *arguments) in commands(args.photos, args.scratch or Path(temporary), args.robot).items():
            if args.only is None or name in args.only:
                lines = Path(temporary) / f"{name}.jsonl"
                lines.touch()
                subprocess.run(
                    [sys.executable, HERE / script, *arguments], check=True, env=os.environ | {VARIABLE: lines}
                )
                results |= {entry["row"]: entry["figures"] for entry in map(json.loads, lines.read_text().splitlines())}
                publish(results)
    publish(results)
    print_misses(results)


if __name__ == "__main__":
    main()
