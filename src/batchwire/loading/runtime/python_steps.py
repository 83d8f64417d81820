"""Runs a plan's steps on a chunk: those that call the user's Python in a worker process, if there are any."""

import contextlib
import dataclasses
import functools
import multiprocessing.connection
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from queue import SimpleQueue
from typing import Any, TypeAlias

import numpy as np
import torch

from batchwire import processes
from batchwire.data import costs
from batchwire.data.source import Source
from batchwire.data.sources.indexed import IndexedSource, indexed_sources_in
from batchwire.data.sources.sample_reader import on_cpu
from batchwire.data.views.view import View
from batchwire.errors import BatchwireError
from batchwire.fields.table import layout_of
from batchwire.loading.runtime.portions import Finish, Portions, made_by
from batchwire.loading.sampling.protocol import Rows, Work
from batchwire.loading.steps.base import Chunk, Step
from batchwire.loading.steps.user import RunPerSample, python_span
from batchwire.loading.steps.values import INDEX, Read
from batchwire.native import parcels
from batchwire.native.refs import array_refs
from batchwire.processes import Channel, Processes, Worker, WorkerLost
from batchwire.rng import rng_key_of
from batchwire.schema import Key, Spec

CHUNKS_PER_PROCESS = 2
"""A process works on one chunk while a thread takes over the other."""


Run: TypeAlias = Callable[[Chunk, Finish], None]


class Runner:
    """Decides where each step of one plan runs, and keeps the processes that are to outlast a loop."""

    def __init__(self, steps: Sequence[Step], source: Source, wanted: Processes) -> None:
        self._steps, self._source, self._wanted = steps, source, wanted
        self._portions, self._span = Portions(steps, source), python_span(steps)
        self.processes = wanted.number if self._span else 0
        self._kept: _Pool | None = None

    @property
    def starts_processes(self) -> bool:
        """Whether the next loop has to."""
        return self.processes > 0 and self._kept is None

    @contextlib.contextmanager
    def running(self, work: Work, most_processes: int) -> Iterator[Run]:
        """Lasts for a loop, and gives the function with which any thread takes a chunk through all the steps."""
        steps, source, portions = self._steps, self._source if work.source is None else work.source, self._portions
        if work.source is not None:
            assert isinstance(steps[0], Read)
            steps = [dataclasses.replace(steps[0], source=source), *steps[1:]]
            portions = Portions(steps, source)
        if not self.processes:
            yield portions.run
            return
        is_kept, span = self._wanted.persistent, self._span
        pool = self._kept
        if pool is None or not pool.is_usable:
            count = self.processes if is_kept else min(self.processes, most_processes)
            seed = rng_key_of(work.seed, work.epoch, "workers")
            pool = _Pool(self._steps[: span.stop], span.start, self._source, count, self._wanted.context, seed)
        self._kept, before = pool if is_kept else None, Portions(steps[: span.start], source)

        def run(chunk: Chunk, finish: Finish) -> None:
            after = functools.partial(portions.run, finish=finish, first=span.stop)
            before.run(chunk, functools.partial(pool.run, finish=after, source=source, rows=work.rows))

        try:
            yield run
        except BaseException as error:
            # After Ctrl-C, say, a channel may still hold an answer, which the next loop would take for its own.
            pool.is_broken |= not isinstance(error, GeneratorExit | BatchwireError)
            raise
        finally:
            if not (is_kept and pool.is_usable):
                pool.close()


class _Pool:
    """Processes that run `steps[first:]`. Any number of threads may hand them chunks that have had the steps before."""

    def __init__(self, steps: Sequence[Step], first: int, source: Source, count: int, context: Any, seed: int) -> None:
        self._given, self._process = _specs_after(steps[:first]), os.getpid()
        self._free: SimpleQueue[tuple[Worker, Channel]] = SimpleQueue()
        self._workers: list[Worker] = []
        self.is_broken = False
        self.close = weakref.finalize(self, processes.close, self._workers)
        """Frees all that the processes hold. It is called by itself once nothing refers to them."""
        serve, users = functools.partial(_serve, steps, first, source), list(indexed_sources_in(source))
        info = {"num_workers": count, "dataset": users[0].dataset if len(users) == 1 else None}
        with contextlib.ExitStack() as stack:
            stack.push(lambda kind, *_: self.close() if kind else None)
            for indexed in dict.fromkeys(users):
                stack.enter_context(indexed.as_given())
            for number in range(count):
                self._workers.append(Worker(context, serve, CHUNKS_PER_PROCESS, id=number, seed=seed + number, **info))
        for turn in range(CHUNKS_PER_PROCESS):
            for worker in self._workers:
                self._free.put((worker, worker.channels[turn]))

    @property
    def is_usable(self) -> bool:
        """Whether every process is alive, and belongs to the calling one."""
        return not self.is_broken and self._process == os.getpid()

    def run(self, chunk: Chunk, finish: Finish, source: Source, rows: Rows) -> None:
        """Gives each portion that a process makes of the chunk to `finish`, in order."""
        worker, channel = self._free.get()
        portions = _portions(channel, chunk, self._given)
        try:
            while True:
                try:
                    portion = next(portions, None)
                except (EOFError, OSError, WorkerLost) as cause:
                    self.is_broken = True
                    position, error = (None, cause) if isinstance(cause, WorkerLost) else worker.loss()
                    row = int(chunk.rows[0] if position is None else rows(np.array([position]))[0])
                    raise error.at(source.name(row), sample=row) from None
                if portion is None:
                    return
                finish(portion)
        finally:
            with contextlib.suppress(EOFError, OSError, BatchwireError):
                for _ in portions:  # The next chunk must find the channel empty.
                    pass
            self._free.put((worker, channel))


def _portions(channel: Channel, chunk: Chunk, given: dict[Key, Spec]) -> Iterator[Chunk]:
    """Sends a chunk, and yields what comes back. A portion's refs are valid until the next one is asked for."""
    _send(channel, chunk, given)
    done = 0
    while done < len(chunk.rows):
        if done:
            channel.send("next")
        portion = _receive(channel)
        portion.targets = {key: targets[done : done + len(portion.rows)] for key, targets in chunk.targets.items()}
        for title, seconds in portion.seconds.items():
            chunk.seconds[title] += seconds
        portion.seconds, done = chunk.seconds, done + len(portion.rows)
        yield portion


def _send(channel: Channel, chunk: Chunk, specs: dict[Key, Spec]) -> None:
    refs, buffer = parcels.packed(chunk.refs, specs, channel.room)
    for key, sent in refs.items():
        refs[key] = sent._replace(owner=layout_of(specs[key]).owner_to_send(chunk.refs[key].table))
    channel.send(dataclasses.replace(chunk, targets={}, refs=refs), buffer)


def _receive(channel: Channel) -> Chunk:
    chunk, buffer = channel.receive()
    assert isinstance(chunk, Chunk)
    chunk.refs = parcels.unpacked(chunk.refs, buffer)
    return chunk


def _specs_after(steps: Sequence[Step]) -> dict[Key, Spec]:
    """Returns the keys that a chunk has for later steps, once it has had these."""
    specs: dict[Key, Spec] = {}
    for step in steps:
        if isinstance(step, RunPerSample):
            for argument in step.call.arguments:
                del specs[step.call.prefix + argument.key]
        elif isinstance(step, Read) and step.with_index:
            specs[INDEX] = Spec("array", torch.int64, ())
        elif hasattr(step, "key") and isinstance(step.result, Spec):
            specs[step.key] = step.result
        specs |= made_by(step)
    return specs


def _serve(steps: Sequence[Step], first: int, source: Source, channels: list[Channel]) -> None:
    """This is all that a worker process does."""
    read = _SeededRead(**vars(steps[0])) if source.runs_python else steps[0]
    portions, made = Portions([read, *steps[1:]], source), _specs_after(steps)
    by_connection: dict[Any, Channel] = {channel.connection: channel for channel in channels}

    def answer(channel: Channel, last_position: int, portion: Chunk) -> None:
        _send(channel, portion, made)
        portion.seconds.clear()
        if portion.positions[-1] != last_position:
            channel.receive()

    with on_cpu():
        while True:
            # The channel that has waited longest goes first, since the loop needs its chunk first.
            ready = multiprocessing.connection.wait(by_connection)
            connection = next(connection for connection in by_connection if connection in ready)
            channel = by_connection[connection] = by_connection.pop(connection)
            chunk = _receive(channel)
            chunk.seconds.clear()
            try:
                portions.run(chunk, functools.partial(answer, channel, chunk.positions[-1]), first)
            except BatchwireError as error:
                channel.send_error(error)


class _SeededRead(Read):
    """Reads with the global generators seeded for each sample."""

    def run(self, chunk: Chunk) -> None:
        source, rows, positions = self.source, chunk.rows, chunk.positions.tolist()
        rng_key = rng_key_of(chunk.seed, chunk.epoch, "dataset")
        while isinstance(source, View) and type(source).read is View.read:
            rows, source = source.inner_rows(rows), source.inner
        if isinstance(source, IndexedSource):
            chunk.refs = source.read(rows, self.specs, lambda at: processes.enter_sample(rng_key, positions[at]))
        else:  # Other sources may read in any order, and several rows for one.
            parts = []
            for at, position in enumerate(positions):
                processes.enter_sample(rng_key, position)
                parts.append(source.read(rows[at : at + 1], self.specs))
            chunk.refs = costs.joined(parts)
        if self.with_index:
            chunk.refs[INDEX] = array_refs(chunk.rows)
