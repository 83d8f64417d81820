"""Times a buffer that processes share, beside TorchRL's: python benchmarks/buffers_shared.py

Two actor processes add chunks of 64 steps as fast as they can, while a learner samples 256 by priority and updates
the priorities. Both sides' rates are given, since either can be had at the other's cost. Each turn has new processes.
"""

import argparse
import json
import multiprocessing
import statistics
import subprocess
import sys
import time

from buffers_with import workloads as w
from results import record

ACTORS, CHUNK, TARGET = 2, 64, 3
ROWS = {"R6": "transitions sampled", "R6 adds": "transitions added"}


def with_batchwire(size):
    import batchwire as bw

    replay = bw.ReplayBuffer(size, ACTORS, priority=bw.Prioritized(w.ALPHA, w.BETA), shared=True)
    replay.extend(w.as_tensordict(w.transitions(ACTORS, size // ACTORS)))
    return replay, lambda chunk, actor: replay.extend(chunk, envs=[actor])


def with_torchrl(size):
    from torchrl.data import LazyTensorStorage, TensorDictPrioritizedReplayBuffer

    # Its priorities can be used across processes only with sync=False, where the learner alone has them.
    storage = LazyTensorStorage(size)
    replay = TensorDictPrioritizedReplayBuffer(alpha=w.ALPHA, beta=w.BETA, storage=storage, shared=True, sync=False)
    replay.extend(w.as_tensordict(w.transitions(size)))
    storage[:].share_memory_()
    replay.share()
    return replay, lambda chunk, actor: replay.extend(chunk.copy())


LIBRARIES = {"batchwire": with_batchwire, "torchrl": with_torchrl}


def measure(library: str, size: int, seconds: float) -> dict[str, float]:
    import torch

    torch.set_num_threads(1)
    (replay, add), errors = LIBRARIES[library](size), w.td_errors()
    context = multiprocessing.get_context("fork")
    added, stop = context.RawArray("q", ACTORS), context.RawValue("b")

    def act(actor):
        chunk = w.as_tensordict(w.transitions(CHUNK))
        chunk["action"] = -torch.ones_like(chunk["action"])  # So the learner can tell that these reach it.
        while not stop.value:
            add(chunk, actor)
            added[actor] += CHUNK

    def learn():
        batch = replay.sample(w.BATCH_SIZE)
        replay.update_priority(batch["index"], next(errors))
        return batch

    learn()
    actors = [context.Process(target=act, args=[actor], daemon=True) for actor in range(ACTORS)]
    for actor in actors:
        actor.start()
    while not all(added):
        assert all(actor.is_alive() for actor in actors)
        learn()
    began, before, calls = time.perf_counter(), sum(added), 0
    while time.perf_counter() - began < seconds:
        learn()
        calls += 1
    taken, rows, stop.value = time.perf_counter() - began, sum(added) - before, True
    for actor in actors:
        actor.join()
    batch = learn()
    w.check("R2", (batch["observation"], batch["next", "observation"]))
    assert (batch["action"] < 0).any()
    return {"R6": calls * w.BATCH_SIZE / taken, "R6 adds": rows / taken}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", type=int, default=100_000, help="transitions in the buffer")
    parser.add_argument("--turns", type=int, default=3, help="turns of each library; the median is shown")
    parser.add_argument("--seconds", type=float, default=3, help="the time of a turn")
    parser.add_argument("--job", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        print(json.dumps(measure(args.job, args.size, args.seconds)))
        return
    turns = {library: [] for library in LIBRARIES}
    for library in [*LIBRARIES] * args.turns:
        printed = subprocess.check_output([sys.executable, __file__, *sys.argv[1:], "--job", library])
        turns[library].append(json.loads(printed.splitlines()[-1]))
    for row, title in ROWS.items():
        rates = {library: statistics.median(turn[row] for turn in turns[library]) for library in LIBRARIES}
        record(row, rates)
        ratio = rates["batchwire"] / rates["torchrl"]
        print(
            f"R6 {title} a second: batchwire {rates['batchwire']:,.0f}, TorchRL {rates['torchrl']:,.0f}. "
            f"{ratio:.1f}x, of {TARGET}x: {'met' if ratio >= TARGET else 'MISSED'}"
        )


if __name__ == "__main__":
    main()
