"""Times the packing of JPEG files with and without their seek indexes: python benchmarks/packing.py FOLDER_OF_PHOTOS

Every run is a new process, and the two take turns. A run packs once to warm up, and then times a second pack.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from loaders.workloads import photo_paths
from results import record

WAYS = ("batchwire", "without them")


def measure(way: str, args: argparse.Namespace) -> dict[str, float]:
    import batchwire as bw
    from batchwire.codecs import jpeg_index

    if way != "batchwire":
        jpeg_index.index_to_store = lambda image: None
    paths = photo_paths(args.photos)
    samples = [{"image": paths[row % len(paths)]} for row in range(args.samples)]
    with tempfile.TemporaryDirectory() as folder:
        bw.write(Path(folder, "warm"), samples[:50], num_workers=args.threads, progress=False)
        began = time.perf_counter()
        bw.write(Path(folder, "timed"), samples, num_workers=args.threads, progress=False)
        rate = len(samples) / (time.perf_counter() - began)
        return {"rate": rate, "bytes": sum(path.stat().st_size for path in Path(folder, "timed").glob("part-*"))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path, help="any folder of JPEG files; they are repeated")
    parser.add_argument("--samples", type=int, default=3000)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3, help="runs of each way; the median is shown")
    parser.add_argument("--job", choices=WAYS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        print(json.dumps(measure(args.job, args)))
        return

    runs = {way: [] for way in WAYS}
    for way in WAYS * args.rounds:
        output = subprocess.check_output([sys.executable, __file__, *sys.argv[1:], "--job", way], text=True)
        runs[way].append(json.loads(output.splitlines()[-1]))
    rates = {way: statistics.median(run["rate"] for run in runs[way]) for way in WAYS}
    (indexed, plain), sizes = rates.values(), [runs[way][0]["bytes"] for way in WAYS]
    print(f"With seek indexes {indexed:,.0f} files/s, without {plain:,.0f}: {indexed / plain:.2f}x as fast")
    print(f"The indexes add {sizes[0] / sizes[1] - 1:.1%} to the bytes")
    record("packing", rates)


if __name__ == "__main__":
    main()
