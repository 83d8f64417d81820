"""Times batchwire's collectives on gloo, beside tensordict's, Fabric's and one raw call on a flat tensor.

    python benchmarks/collectives.py [C1 C2 C3 C4 C5 memory]

Every contender starts from the same TensorDict, and leaves it unchanged except in C5, where all work in place.
batchwire's checks are on.
The contenders take turns, and each figure is the median of the turns. Needs lightning; memory needs Linux.
"""

import argparse
import re
import statistics
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from results import record
from tensordict import TensorDict

import batchwire as bw

KIB, MIB = 1 << 10, 1 << 20
ROWS = 16
# Name, leaves, bytes per leaf, calls per turn.
WORKLOADS = [("C1", 8, KIB, 50), ("C2", 64, KIB, 20), ("C3", 8, 8 * MIB, 1)]


def make(leaves, leaf_bytes, rank):
    generator = torch.Generator().manual_seed(rank)
    shape = (ROWS, leaf_bytes // 4 // ROWS)
    return TensorDict({f"k{index}": torch.rand(shape, generator=generator) for index in range(leaves)}, [ROWS])


def gathers(fabric, td):
    flat = torch.cat([leaf.flatten() for leaf in td.values()])
    all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    return {
        "batchwire": lambda: bw.td_all_gather(td),
        "tensordict": lambda: torch.stack(td.all_gather()),
        "fabric": lambda: fabric.all_gather(td),
        "raw": lambda: all_gather(flat.new_empty(fabric.world_size * len(flat)), flat),
    }


def reductions(fabric, td):
    flat = torch.cat([leaf.flatten() for leaf in td.values()])

    def with_tensordict():
        total = td.clone()
        total.all_reduce(bucket_bytes=25 * MIB)
        return total

    return {
        "batchwire": lambda: bw.td_all_reduce(td, "sum"),
        "tensordict": with_tensordict,
        "fabric": lambda: fabric.all_reduce(td.clone(), reduce_op="sum"),
        "raw": lambda: dist.all_reduce(flat.clone()),
    }


def reductions_in_place(fabric, td):
    flat = torch.cat([leaf.flatten() for leaf in td.values()])
    return {"batchwire": lambda: bw.td_all_reduce(td, "sum", out=td), "raw": lambda: dist.all_reduce(flat) or flat}


def broadcasts_in_place(fabric, td):
    flat = torch.cat([leaf.flatten() for leaf in td.values()])
    return {"batchwire": lambda: bw.td_broadcast(td, 0, out=td), "raw": lambda: dist.broadcast(flat, 0) or flat}


# Row, operation, contenders, and the workload's leaves, bytes per leaf and calls per turn.
TABLE = [
    *((name, "all-gather", gathers, *workload) for name, *workload in WORKLOADS),
    *((f"C4/{name}", "all-reduce", reductions, *workload) for name, *workload in WORKLOADS),
    ("C5/reduce", "all-reduce, out=", reductions_in_place, 8, 8 * MIB, 1),
    ("C5/broadcast", "broadcast, out=", broadcasts_in_place, 8, 8 * MIB, 1),
]
NAMES = ["C1", "C2", "C3", "C4", "C5", "memory"]
PEERS = ("tensordict", "fabric", "raw")


def require_same_results(contenders):
    ours = contenders["batchwire"]().to_dict()
    if "tensordict" in contenders:
        for peer in ("tensordict", "fabric"):
            torch.testing.assert_close(ours, dict(contenders[peer]().items()))
    else:
        torch.testing.assert_close(torch.cat([leaf.flatten() for leaf in ours.values()]), contenders["raw"]())


def median_seconds(contenders, calls, turns):
    """Seconds per call on the slowest rank. A first turn warms up and is not counted."""
    times = {name: [] for name in contenders}
    for _ in range(turns + 1):
        for name, contender in contenders.items():
            dist.barrier()
            start = time.perf_counter()
            for _ in range(calls):
                contender()
            elapsed = torch.tensor(time.perf_counter() - start, dtype=torch.float64)
            dist.all_reduce(elapsed, dist.ReduceOp.MAX)
            times[name].append(elapsed.item() / calls)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def resident_bytes(field):
    return KIB * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def peak_extra_bytes(contender):
    """The largest rise in resident memory, on any rank, during one call."""
    dist.barrier()
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's own peak
    before = resident_bytes("VmRSS")
    contender()
    rise = torch.tensor(resident_bytes("VmHWM") - before)
    dist.all_reduce(rise, dist.ReduceOp.MAX)
    return rise.item()


def report_memory(fabric):
    # Leaves this large are mapped and unmapped by the allocator, so no call reuses another's pages.
    td = make(2, 40 * MIB, fabric.global_rank)
    result_bytes = fabric.world_size * td.bytes()
    fabric.print(f"\nPeak extra memory of an all-gather, over the result's {result_bytes // MIB} MiB")
    for name, contender in gathers(fabric, td).items():
        fabric.print(f"  {name:<11}{peak_extra_bytes(contender) / result_bytes:5.2f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", default=NAMES, help=f"any of {', '.join(NAMES)}; by default all")
    parser.add_argument("--ranks", type=int, default=2, help="processes, at least 2")
    parser.add_argument("--turns", type=int, default=25, help="timed turns per contender")
    args = parser.parse_args()
    if args.ranks < 2 or args.turns < 1:
        parser.error("--ranks must be at least 2, and --turns at least 1")
    if not set(args.rows) <= set(NAMES):
        parser.error(f"the rows are {', '.join(NAMES)}")
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", ".*all_gather is deprecated")  # from inside Fabric
    fabric = Fabric(accelerator="cpu", devices=args.ranks)
    fabric.launch()

    fabric.print(f"{args.ranks} gloo ranks. Milliseconds per call (and that time over batchwire's).")
    fabric.print(f"{'':<44}{'batchwire':>10}" + "".join(f"{name:>20}" for name in PEERS))
    for label, operation, contenders_for, leaves, leaf_bytes, calls in TABLE:
        if label.split("/")[0] not in args.rows:
            continue
        contenders = contenders_for(fabric, make(leaves, leaf_bytes, fabric.global_rank))
        require_same_results(contenders)
        seconds = median_seconds(contenders, calls, args.turns)
        if fabric.is_global_zero:
            record(label, seconds)
        ours = seconds["batchwire"]
        cells = {name: f"{1e3 * peer:.2f} ({peer / ours:.2f}x)" for name, peer in seconds.items()}
        title = f"{label:<13}{operation} {leaves} x {leaf_bytes // KIB} KiB"
        fabric.print(f"{title:<44}{1e3 * ours:>10.2f}" + "".join(f"{cells.get(name, ''):>20}" for name in PEERS))
    if "memory" in args.rows and Path("/proc/self/clear_refs").exists():
        report_memory(fabric)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
