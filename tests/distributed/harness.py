"""Runs test functions on real gloo ranks, in processes that are reused from test to test."""

import contextlib
import datetime
import multiprocessing
import multiprocessing.connection
import pickle
import time
import traceback

import torch
import torch.distributed as dist


class RankDied(RuntimeError):
    """A rank's process ended without an answer."""


class Ranks:
    """A pool of processes, of which the first `world_size` form the default process group."""

    def __init__(self, folder):
        self._folder = folder
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["torch", "tensordict", "pytest"])
        self._workers = []
        self._world_size = None
        self._groups_made = 0

    def run(self, world_size, fn, *args, timeout=120, may_die=()):
        """Call the module-level function `fn(*args)` on every rank, and return the results in rank order.

        The first exception on any rank is raised here, and the next run starts new processes.
        The result of a rank that is in `may_die` and does die is a `RankDied`.
        """
        while len(self._workers) < world_size:
            self._start_worker()
        if world_size != self._world_size:
            self._world_size = world_size
            self._groups_made += 1
        store = self._folder / f"store-{self._groups_made}"
        try:
            for rank, (_, pipe) in enumerate(self._workers[:world_size]):
                pipe.send((store, rank, world_size, pickle.dumps((fn, args))))
            results = self._collect(world_size, timeout, may_die)
        except BaseException:
            self.close()
            raise
        if may_die:
            self.close()
        return results

    def close(self):
        for process, pipe in self._workers:
            process.kill()
            process.join()
            pipe.close()
        self._workers, self._world_size = [], None

    def _start_worker(self):
        ours, theirs = self._context.Pipe()
        process = self._context.Process(target=_serve, args=(theirs,))
        process.start()
        theirs.close()
        self._workers.append((process, ours))

    def _collect(self, world_size, timeout, may_die):
        waiting = {pipe: rank for rank, (_, pipe) in enumerate(self._workers[:world_size])}
        results = [None] * world_size
        deadline = time.monotonic() + timeout
        while waiting:
            ready = multiprocessing.connection.wait(list(waiting), max(0, deadline - time.monotonic()))
            if not ready:
                raise TimeoutError(f"ranks {sorted(waiting.values())} gave no answer in {timeout} s")
            for pipe in ready:
                rank = waiting.pop(pipe)
                try:
                    results[rank], trace = pickle.loads(pipe.recv_bytes())
                except (EOFError, ConnectionError):
                    results[rank], trace = RankDied(f"rank {rank} of {world_size} died"), None
                    if rank not in may_die:
                        raise results[rank] from None
                if trace is not None:
                    results[rank].add_note(f"On rank {rank} of {world_size}:\n{trace}")
                    raise results[rank]
        return results


def _serve(pipe):
    torch.set_num_threads(1)
    joined = None
    with contextlib.suppress(EOFError):
        while True:
            store, rank, world_size, call = pipe.recv()
            # Plain pickle copies tensors, where the pipe's own pickler would share their memory.
            try:
                if store != joined:
                    _join(store, rank, world_size)
                    joined = store
                fn, args = pickle.loads(call)
                answer = pickle.dumps((fn(*args), None))
            except BaseException as error:
                answer = pickle.dumps((_portable(error), traceback.format_exc()))
            pipe.send_bytes(answer)


def _join(store, rank, world_size):
    if dist.is_initialized():
        dist.destroy_process_group()
    dist.init_process_group(
        "gloo",
        init_method=store.as_uri(),
        rank=rank,
        world_size=world_size,
        timeout=datetime.timedelta(seconds=120),
    )


def _portable(error):
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(repr(error))
