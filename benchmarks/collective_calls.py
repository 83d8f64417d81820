"""Counts what one rank asks of its backend in each collective, at 8, 64 and 1,024 ranks.

    python benchmarks/collective_calls.py

torch's fake backend gives one process any number of ranks and moves no data, so nothing is timed, and the ranks seem
to bring equal sizes. Each has two float32 leaves of 128 KiB, and the checks are on. Rank 0 is counted, which is the
source or the target where there is one. The all-gather at 1,024 ranks is the row C6.
"""

import contextlib
import functools

import torch
import torch.distributed as dist
from tensordict import TensorDict
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

import batchwire as bw

SIZES = (8, 64, 1024)
OPERATIONS = {
    "td_all_gather": functools.partial(bw.td_all_gather, mode="cat"),
    "td_gather": functools.partial(bw.td_gather, mode="cat"),
    "td_broadcast": bw.td_broadcast,
    "td_scatter": lambda td: bw.td_scatter(td.flatten(), mode="cat"),
    "td_all_to_all": lambda td: bw.td_all_to_all(td.flatten(), mode="cat"),
    "td_all_reduce": bw.td_all_reduce,
    "td_reduce": bw.td_reduce,
    "td_reduce_scatter": lambda td: bw.td_reduce_scatter(td.flatten(), mode="cat"),
}


class BackendCalls(TorchDispatchMode):
    """Notes, for each call to the backend, the bytes of its largest buffer."""

    def __init__(self):
        super().__init__()
        self.nbytes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "c10d":
            items = [item for arg in args for item in (arg if isinstance(arg, list) else [arg])]
            self.nbytes.append(max(item.nbytes for item in items if isinstance(item, torch.Tensor)))
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def fake_ranks(size):
    dist.init_process_group("fake", rank=0, world_size=size, store=FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


def table():
    """Returns the table in Markdown, as the manual has it."""
    td = TensorDict({key: torch.zeros(64, 512) for key in "ab"}, [64, 512])
    rows = {name: [f"`{name}`"] for name in OPERATIONS}
    for size in SIZES:
        with fake_ranks(size):
            for name, operation in OPERATIONS.items():
                with BackendCalls() as calls:
                    operation(td)
                rows[name].append(f"{len(calls.nbytes)} calls, {sum(calls.nbytes):,} bytes")
    lines = [["Operation", *(f"{size:,} ranks" for size in SIZES)], *rows.values()]
    header, *body = ("| " + " | ".join(cells) + " |" for cells in lines)
    return "\n".join([header, "|---" * len(lines[0]) + "|", *body])


if __name__ == "__main__":
    print(table())
