"""How L1 scales with threads, and what the GIL costs it: python benchmarks/threads.py FOLDER_OF_PHOTOS

The settings take turns in one process, and each figure is the median turn. The time under the GIL is sampled from
outside by py-spy, if that is installed.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from loaders import with_batchwire
from loaders.workloads import WORKLOADS
from results import record

from batchwire.cores import share_of_cores

L1 = WORKLOADS["L1"]
SAMPLING_RATE, SAMPLING_SECONDS = 500, 30


def rate(loader, seconds=2):
    began, samples = time.perf_counter(), 0
    while time.perf_counter() - began < seconds:
        samples += sum(len(batch) for batch in loader)
    return samples / (time.perf_counter() - began)


def rate_beside_python(loader):
    """The main thread never lets go of the GIL by itself, so a second thread takes the batches."""
    with ThreadPoolExecutor(1) as taker:
        result = taker.submit(rate, loader)
        while not result.done():
            for _ in range(10_000):
                pass
        return result.result()


def seconds_under_gil(loader, py_spy, output):
    """For each image, over all threads."""
    options = f"record --gil --nonblocking --format raw --rate {SAMPLING_RATE} --duration {SAMPLING_SECONDS}"
    command = [py_spy, *options.split(), "--pid", str(os.getpid()), "--output", output]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as sampler:
        images = rate(loader, SAMPLING_SECONDS + 1) * SAMPLING_SECONDS
    if sampler.returncode:
        raise SystemExit("py-spy failed. It needs the right to trace this process")
    return sum(int(line.split()[-1]) for line in output.read_text().splitlines()) / SAMPLING_RATE / images


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path, help="any folder of photos; they are repeated to 4,000 samples")
    parser.add_argument("--rounds", type=int, default=5, help="turns of each setting")
    parser.add_argument("--scratch", type=Path, help="a folder that keeps the packed data between commands")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        scratch = args.scratch or Path(temporary)
        if not (packed := scratch / "photos.batchwire").exists():
            with_batchwire.prepare(L1, args.photos, scratch, packed)
        counts = [1 << power for power in range(share_of_cores().bit_length())]
        loaders = {count: with_batchwire.loader_for("L1", L1, packed, count) for count in counts}
        rate(loaders[1], 0.1)
        turns = [
            {count: rate(loader) for count, loader in loaders.items()} | {"busy": rate_beside_python(loaders[1])}
            for _ in range(args.rounds)
        ]
        rates = {setting: statistics.median(turn[setting] for turn in turns) for setting in turns[0]}
        for setting, own in rates.items():
            title = "1 thread, beside a Python loop" if setting == "busy" else f"{setting} thread(s)"
            print(f"{title:32}{own:9,.0f} images/s{own / rates[1]:7.2f}x")
        record("L7", {"batchwire": rates["busy"], "idle": rates[1]})
        if 2 in rates:
            record("scaling", {"batchwire": rates[2], "one thread": rates[1]})
        if py_spy := shutil.which(
            "py-spy", path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
        ):
            held = seconds_under_gil(loaders[1], py_spy, Path(temporary) / "stacks")
            print(
                f"The GIL is held for {held * 1e6:.1f} us an image, which bounds the rate at {1 / held:,.0f} images/s"
            )
            record("GIL", {"batchwire": held})


if __name__ == "__main__":
    main()
