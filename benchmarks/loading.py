"""Times batchwire beside the loaders that are installed: python benchmarks/loading.py FOLDER_OF_PHOTOS

Every run is a new process, and loaders take turns. A run does one epoch to warm up and to check its output, and then
times whole epochs. Peak memory is the process's peak resident size, plus what its worker processes hold alone.
"""

import argparse
import importlib
import importlib.util
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from loaders.workloads import WORKLOADS
from results import record

# The module that each needs, and the workloads that it can do.
LOADERS = {
    "batchwire": ("batchwire", "L1 L2 L2b L2f L3 L4 L5 RA"),
    "ffcv": ("ffcv", "L1 L2 L2b L3 L4 L5"),
    "dali": ("nvidia.dali", "L1 L3"),
    "spdl": ("spdl", "L1"),
    "litdata": ("litdata", "L1"),
    "dataloader": ("torchvision", "L1 L2f L4 L5 RA"),
    "indexing": ("tensordict", "L5"),
}
SAME_WORK = 0.04
"""How far a peer's mean and deviation of output values may be from ours."""


def installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        return False


def measure(loader: str, name: str, args: argparse.Namespace) -> dict[str, float]:
    import torch

    module, workload = importlib.import_module(f"loaders.with_{loader}"), WORKLOADS[name]
    began = time.perf_counter()
    epoch = module.epochs(name, workload, args.scratch / f"{workload.data}.{loader}", args.threads)
    first_batch, means, deviations, workers = None, [], [], 0
    for values, targets in epoch():
        first_batch = first_batch or time.perf_counter() - began
        if args.job[0] == "start":
            return {"first": first_batch}
        assert (values.shape, values.dtype) == ((workload.batch_size, *workload.shape), torch.float32)
        assert values.is_contiguous(memory_format=torch.channels_last if values.ndim == 4 else torch.contiguous_format)
        assert len(targets) == workload.batch_size
        means.append(float(values.numpy().mean()))
        deviations.append(float(values.numpy().std()))
        if len(means) % 10 == 0:
            workers = max(workers, sum(child.memory_full_info().uss for child in psutil.Process().children()))
    assert len(means) * workload.batch_size == workload.samples
    del values, targets

    began, samples = time.perf_counter(), 0
    while time.perf_counter() - began < args.seconds:
        samples += sum(values.shape[0] for values, _ in epoch())
    rate = samples / (time.perf_counter() - began)
    own = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    moments = {"mean": statistics.mean(means), "deviation": statistics.mean(deviations)}
    return {"rate": rate, "memory": own + workers, "first": first_batch, **moments}


def in_new_process(job: str, loader: str, name: str, scratch: Path, **environment: str) -> str:
    command = [sys.executable, __file__, *sys.argv[1:], "--scratch", scratch, "--job", job, loader, name]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    if done.returncode:
        raise SystemExit(f"{loader} failed on {name}:\n{done.stderr}")
    return done.stdout


def compare(name: str, loaders: list[str], rounds: int, scratch: Path) -> None:
    for loader in loaders:
        if not (scratch / f"{WORKLOADS[name].data}.{loader}").exists():
            in_new_process("prepare", loader, name, scratch)
    runs = {loader: [] for loader in loaders}
    for _ in range(rounds):
        for loader in loaders:
            runs[loader].append(json.loads(in_new_process("measure", loader, name, scratch).splitlines()[-1]))
    print(f"\n{name}: {WORKLOADS[name].summary}")
    print(
        f"{'':12}{'samples/s':>12}{'range':>26}{'batchwire is':>14}{'peak MiB':>10}{'first batch':>13}{'mean':>8}",
        end="",
    )
    print(f"{'deviation':>11}")
    medians = {
        loader: {key: statistics.median(run[key] for run in own) for key in own[0]} for loader, own in runs.items()
    }
    ours = medians["batchwire"]
    for loader, median in medians.items():
        rates = [run["rate"] for run in runs[loader]]
        print(
            f"{loader:12}{median['rate']:12,.0f}{f'{min(rates):,.0f} to {max(rates):,.0f}':>26}"
            f"{ours['rate'] / median['rate']:13.1f}x{median['memory'] / 2**20:10,.0f}{median['first']:11.2f} s"
            f"{median['mean']:8.3f}{median['deviation']:11.3f}",
            flush=True,
        )
        if max(abs(median[moment] - ours[moment]) for moment in ("mean", "deviation")) > SAME_WORK:
            raise SystemExit(f"{loader}'s values are not like batchwire's, so it does other work")
    record(name, {loader: median["rate"] for loader, median in medians.items()})
    if name == "L1":
        first = {loader: median["first"] for loader, median in medians.items() if loader in ("batchwire", "ffcv")}
        cold = statistics.median(cold_start(scratch) for _ in range(rounds))
        print(f"With no compiled kernels on disk, batchwire's first batch takes {cold:.2f} s")
        record("L6", first)
        record("L6 cold", first | {"batchwire": cold})


def cold_start(scratch: Path) -> float:
    with tempfile.TemporaryDirectory() as empty:
        return json.loads(in_new_process("start", "batchwire", "L1", scratch, NUMBA_CACHE_DIR=empty))["first"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path, help="any folder of photos; they are repeated to 4,000 samples")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["L1", "L4", "L5"])
    parser.add_argument("--peers", nargs="*", choices=list(LOADERS)[1:], default=list(LOADERS)[1:])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3, help="runs of each loader; the median is shown")
    parser.add_argument("--seconds", type=float, default=4, help="the least time to measure in each run")
    parser.add_argument("--scratch", type=Path, help="a folder that keeps the packed data between commands")
    parser.add_argument("--job", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        job, loader, name = args.job
        if job != "prepare":
            print(json.dumps(measure(loader, name, args)))
        else:
            workload, module = WORKLOADS[name], importlib.import_module(f"loaders.with_{loader}")
            module.prepare(workload, args.photos, args.scratch, args.scratch / f"{workload.data}.{loader}")
        return

    present = [loader for loader in ("batchwire", *args.peers) if installed(LOADERS[loader][0])]
    print(f"{args.threads} threads. Not installed: {', '.join(sorted(set(args.peers) - set(present))) or 'none'}.")
    with tempfile.TemporaryDirectory() as temporary:
        scratch = (args.scratch or Path(temporary)).absolute()
        scratch.mkdir(parents=True, exist_ok=True)
        for name in args.workloads:
            if WORKLOADS[name].data == "beton" and "ffcv" not in present:
                continue
            compare(name, [loader for loader in present if name in LOADERS[loader][1]], args.rounds, scratch)


if __name__ == "__main__":
    main()
