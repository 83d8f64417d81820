"""A robot's recording, beside LeRobot: python benchmarks/robots.py LEROBOT_V21_FOLDER --lerobot ENVIRONMENT

A sample has one or two frames of each camera, cropped at random to 224x224 as uint8, the next 16 actions, and all the
row's other keys. V2 has the frames packed as images. V3 has no camera, and is timed with and without the task's text.
LeRobot needs an environment of its own:

    micromamba create -p ENVIRONMENT -c conda-forge python=3.12 ffmpeg=7 pip
    ENVIRONMENT/bin/pip install "lerobot[dataset]"

It reads only version 3, so it gets a copy that its own script has converted, with the same encoded frames. It crops
inside its workers, which it keeps. Each contender runs in a new process in each round, and they take turns.
"""

import argparse
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch
from results import record

SIZE, SCALE, ACTIONS = 224, (0.8, 1.0), range(16)
EPOCH, WARM_BATCHES = 1 << 23, 4  # No epoch ends while it is timed.
PEERS = {
    "lerobot": {"video_backend": "torchcodec"},
    "lerobot, pyav": {"video_backend": "pyav"},
    "lerobot, no workers": {"video_backend": "torchcodec"},
}


class Workload(NamedTuple):
    frames: int
    batch_size: int
    peers: tuple[str, ...]
    twin: str | None = None
    """An earlier workload that is the same for the peers, which then need not run again."""
    is_packed: bool = False
    has_task: bool = True
    """Whether batchwire gives the task's text. LeRobot always does."""


WORKLOADS = {
    "V1": Workload(1, 32, ("lerobot", "lerobot, pyav")),
    "V1 two frames": Workload(2, 32, ("lerobot", "lerobot, pyav")),
    "V2": Workload(1, 32, ("lerobot",), "V1", is_packed=True),
    "V2 two frames": Workload(2, 32, ("lerobot",), "V1 two frames", is_packed=True),
    "V3": Workload(0, 256, ("lerobot", "lerobot, no workers"), has_task=False),
    "V3 with task": Workload(0, 256, ("lerobot", "lerobot, no workers"), "V3"),
}


def cameras_of(folder: Path) -> list[str]:
    features = json.loads((folder / "meta" / "info.json").read_text())["features"]
    return [name for name, feature in features.items() if feature["dtype"] == "video"]


def offsets_for(workload: Workload, folder: Path) -> dict[str, range]:
    history = dict.fromkeys(cameras_of(folder), range(1 - workload.frames, 1)) if workload.frames > 1 else {}
    return {"action": ACTIONS, **history}


def ours(workload: Workload, args: argparse.Namespace):
    import batchwire as bw

    ds = bw.open(args.scratch / "packed" if workload.is_packed else args.recording)
    if not workload.frames:
        unwanted = cameras_of(args.recording) + ([] if workload.has_task else ["task"])
        ds = bw.open(args.recording, keys=[key for key in ds.schema if key not in unwanted])
    stages = [bw.stages.RandomResizedCrop(SIZE, SCALE)] if workload.frames else []
    windows, rows = ds.windows(offsets_for(workload, args.recording)), torch.arange(EPOCH) % len(ds)
    return bw.Loader(windows, workload.batch_size, True, stages=stages, indices=rows, num_workers=args.workers)


def theirs(contender: str, workload: Workload, args: argparse.Namespace):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset
    from torchvision.transforms import v2

    root = args.scratch / ("converted" if workload.frames else "without cameras")
    fps = json.loads((root / "meta" / "info.json").read_text())["fps"]
    deltas = {key: [offset / fps for offset in offsets] for key, offsets in offsets_for(workload, root).items()}
    options = {"image_transforms": v2.RandomResizedCrop(SIZE, SCALE), "return_uint8": True, **PEERS[contender]}
    ds = LeRobotDataset("local/recording", root, delta_timestamps=deltas, **options)
    sampler = torch.utils.data.RandomSampler(ds, num_samples=EPOCH)
    workers = 0 if contender == "lerobot, no workers" else args.workers
    return torch.utils.data.DataLoader(ds, workload.batch_size, sampler=sampler, num_workers=workers)


def rate(loader, workload: Workload, args: argparse.Namespace) -> float:
    batches = iter(loader)
    for batch in itertools.islice(batches, WARM_BATCHES):
        assert batch["action"].shape[:2] == (workload.batch_size, len(ACTIONS))
        assert not workload.has_task or len(batch["task"]) == workload.batch_size
        for camera in cameras_of(args.recording) if workload.frames else ():
            assert batch[camera].numel() == workload.batch_size * workload.frames * 3 * SIZE * SIZE
            assert batch[camera].dtype == torch.uint8
    began, samples = time.perf_counter(), 0
    for batch in batches:
        samples += len(batch["action"])
        if time.perf_counter() - began >= args.seconds:
            break
    return samples / (time.perf_counter() - began)


def measure(is_ours: bool, args: argparse.Namespace) -> dict[str, dict[str, float]]:
    """The rates of one library's contenders, by workload."""
    rates = {}
    for name in args.workloads:
        workload = WORKLOADS[name]
        if is_ours:
            rates[name] = {"batchwire": rate(ours(workload, args), workload, args)}
            continue
        known = rates.get(workload.twin, {})
        rates[name] = {
            peer: known.get(peer) or rate(theirs(peer, workload, args), workload, args) for peer in workload.peers
        }
    return rates


def in_lerobots_environment(args: argparse.Namespace, *command: object) -> str:
    variables = {"LD_LIBRARY_PATH": str(args.lerobot / "lib"), "HF_HUB_OFFLINE": "1", "PYTHONPATH": ""}
    variables |= {"HF_HOME": str(args.scratch / "cache")}
    arguments = [args.lerobot / "bin" / "python", *map(str, command)]
    return subprocess.check_output(arguments, text=True, env=os.environ | variables)


def prepare(args: argparse.Namespace) -> None:
    import batchwire as bw

    fields = dict.fromkeys(cameras_of(args.recording), bw.fields.Image(quality=90))
    bw.write(args.scratch / "packed", args.recording, fields, progress=False)
    converted, bare = args.scratch / "converted", args.scratch / "without cameras"
    shutil.copytree(args.recording, converted, copy_function=shutil.copyfile)
    script = "lerobot.scripts.convert_dataset_v21_to_v30"
    in_lerobots_environment(
        args, "-m", script, "--repo-id=local/recording", f"--root={converted}", "--push-to-hub=false"
    )
    shutil.copytree(converted, bare, ignore=shutil.ignore_patterns("videos"))
    info = json.loads((bare / "meta" / "info.json").read_text())
    info["features"] = {name: one for name, one in info["features"].items() if one["dtype"] != "video"}
    (bare / "meta" / "info.json").write_text(json.dumps(info))


def compare(args: argparse.Namespace) -> None:
    job, runs = [__file__, *sys.argv[1:], "--scratch", str(args.scratch), "--job"], []
    for _ in range(args.rounds):
        printed = subprocess.check_output([sys.executable, *job, "ours"], text=True)
        runs += [printed, in_lerobots_environment(args, *job, "theirs")]
    runs = [json.loads(printed.splitlines()[-1]) for printed in runs]
    for name in args.workloads:
        medians = {
            contender: statistics.median(run[name][contender] for run in runs if contender in run[name])
            for contender in ("batchwire", *WORKLOADS[name].peers)
        }
        print(f"\n{name:24}{'samples/s':>12}{'batchwire is':>14}")
        for contender, median in medians.items():
            print(f"{contender:24}{median:12,.0f}{medians['batchwire'] / median:13.2f}x")
        record(name, medians)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recording", type=Path, help="a LeRobot dataset of version 2.1, with videos")
    parser.add_argument("--lerobot", type=Path, required=True, help="the folder of LeRobot's environment")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3, help="runs of each contender; the median is shown")
    parser.add_argument("--seconds", type=float, default=2, help="the time to measure in each run")
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--job", choices=["ours", "theirs"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        print(json.dumps(measure(args.job == "ours", args)))
        return
    with tempfile.TemporaryDirectory() as scratch:
        args.scratch = Path(scratch)
        prepare(args)
        compare(args)


if __name__ == "__main__":
    main()
