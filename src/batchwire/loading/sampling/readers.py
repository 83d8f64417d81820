"""Reads a stream in the calling thread, or in worker processes whose samples take turns."""

import contextlib
import copy
import functools
import heapq
import inspect
import itertools
import pickle
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import numpy as np

from batchwire import processes
from batchwire.data.samples import is_hugging_face
from batchwire.data.sources.sample_reader import SampleReader, on_cpu
from batchwire.data.sources.stream import StreamSource
from batchwire.errors import BatchwireError, PlanError, SchemaError, warn_user
from batchwire.fields.encoder import MOST_SAMPLES_AHEAD
from batchwire.loading.sampling.reading import Drawn, Reading, has_state, read_failure
from batchwire.loading.sampling.stream import Stream
from batchwire.processes import Channel, Processes, Worker, WorkerLost
from batchwire.rng import rng_key_of

_START_AFRESH = "Make its generator, or open its file, inside its __iter__ or its function"


class Readers:
    """Every pass starts at the stream's beginning, whatever was read before. With processes, only they touch it."""

    def __init__(self, stream: Stream, wanted: Processes) -> None:
        self._stream, self._wanted, self._passes = stream, wanted, 0
        self.count = max(wanted.number, 1) if stream.sharded else 1
        """How many read at once. A second reader of a stream that does not split itself would only repeat its work."""
        self._beginning: Any = None
        """The state to put a stream back to, if it does not start afresh by itself."""
        if wanted.number:
            with self._started([functools.partial(_look, stream)], seed=0) as (worker,):
                (self.source,) = _received(worker, row=int)
        else:
            self.source = self._look_and_rewind()

    def _look_and_rewind(self) -> StreamSource:
        data = self._stream.data
        if is_hugging_face(data, "IterableDataset"):
            self._beginning = {}  # It starts afresh, but from the state that it was last given, unless that is empty.
        elif has_state(data):
            before, states = copy.deepcopy(data.state_dict()), []
            for _ in range(2):
                with contextlib.suppress(BatchwireError):  # The look below raises it again.
                    next(_look(self._stream))
                states.append(pickle.dumps(data.state_dict()))
            self._beginning = None if states[0] == states[1] else before
        self._rewind()
        with on_cpu():
            source = next(_look(self._stream))
        self._rewind()
        return source

    def _rewind(self) -> None:
        if self._beginning is not None:
            self._stream.data.load_state_dict(copy.deepcopy(self._beginning))

    def samples(self, readings: Sequence[Reading]) -> Generator[Drawn, None, None]:
        """Yields a sample of each reader in turn."""
        if not self._wanted.number:
            yield from self._in_this_thread(readings[0])
            return
        seed = rng_key_of(readings[0].seed, readings[0].epoch, f"readers {readings[0].rank}")
        with self._started([reading.samples for reading in readings], seed, readings[0].batch_size) as workers:
            drawn = [_received(worker, reading.row) for worker, reading in zip(workers, readings, strict=True)]
            if not readings[0].epoch and not readings[0].start.taken:
                _warn_of_repeats(drawn)
            yield from heapq.merge(*drawn, key=lambda sample: sample.bookmark.taken)

    def _in_this_thread(self, reading: Reading) -> Iterator[Drawn]:
        self._rewind()
        self._passes = this_pass = self._passes + 1
        is_shared, sample = has_state(self._stream.data), None
        try:
            for sample in reading.samples():
                yield sample
                if is_shared and self._passes != this_pass:
                    raise PlanError(
                        "the stream has one place, and another loop or peek() has moved it during this loop. "
                        "Give that one a loader and a stream of its own"
                    )
            if sample is None and not reading.start.taken and not self._stream.sharded:
                warn_user(
                    "The stream is empty this time, so it may not start again when it is iterated. It then also lost "
                    f"the samples that the loader looked at first. {_START_AFRESH}"
                )
        finally:
            if self._passes == this_pass:
                self._rewind()

    @contextlib.contextmanager
    def _started(self, jobs: Sequence[Callable[[], Any]], seed: int, batch_size: int = 1) -> Iterator[list[Worker]]:
        workers: list[Worker] = []
        info = {"num_workers": len(jobs), "dataset": self._stream.data}
        try:
            for number, job in enumerate(jobs):
                serve = functools.partial(_serve, job, -(-batch_size // len(jobs)))
                workers.append(Worker(self._wanted.context, serve, 1, id=number, seed=seed + number, **info))
            yield workers
        finally:
            processes.close(workers)


def _look(stream: Stream) -> Iterator[StreamSource]:
    """Yields a source that holds the stream's first sample."""
    try:
        processes.enter_sample(0, 0)
        samples = stream.open()  # It stays open until the sample is copied.
        is_used_up = inspect.isgenerator(samples) and stream.open() is samples and not has_state(stream.data)
        first = list(itertools.islice(samples, 1))
    except Exception as cause:
        raise read_failure(cause, 0) from cause
    if is_used_up:
        raise PlanError(f"the stream gives the same generator each time, which can be read only once. {_START_AFRESH}")
    if not first:
        raise SchemaError("the stream is empty, so it has no schema. On several ranks, each needs a sample of it")
    later = itertools.repeat(functools.partial(next, samples), MOST_SAMPLES_AHEAD)
    reader = SampleReader(first[0], stream.data, stream.names, stream.fields, later)
    yield StreamSource(reader, {0: reader.capture(first[0], reader.specs)})


def _serve(job: Callable[[], Iterator[Any]], at_once: int, channels: list[Channel]) -> None:
    """Sends all that a job yields, in lists of `at_once`. It makes the next list while one waits to be taken."""
    (channel,), items, is_first = channels, job(), True
    try:
        with on_cpu():
            while True:
                made, failure = list[Any](), None
                try:
                    made += itertools.islice(items, at_once)
                except BatchwireError as error:
                    failure = error
                data = np.frombuffer(pickle.dumps(made, 5), np.uint8)
                if not is_first:
                    channel.receive()
                buffer, is_first, is_last = channel.room(len(data)), False, not failure and len(made) < at_once
                buffer[:] = data
                channel.send(is_last, buffer)
                if is_last:
                    return
                if failure:
                    channel.receive()
                    raise failure
    except BatchwireError as error:
        channel.send_error(error)


def _received(worker: Worker, row: Callable[[int], int]) -> Iterator[Any]:
    """Yields what `_serve` sends. `row` numbers the worker's samples, for the error if it is lost."""
    (channel,), is_last, count = worker.channels, False, 0
    while not is_last:
        try:
            is_last, buffer = channel.receive()
        except (EOFError, OSError, WorkerLost) as cause:
            position, error = (None, cause) if isinstance(cause, WorkerLost) else worker.loss()
            raise error.at(sample=row(count if position is None else position)) from None
        items = pickle.loads(buffer.data)
        with contextlib.suppress(OSError):  # The worker has ended, and the next turn tells why.
            channel.send("taken")
        count += len(items)
        yield from items


def _warn_of_repeats(drawn: list[Iterator[Drawn]]) -> None:
    """Looks at the first sample of two readers, and puts it back."""
    firsts = [list(itertools.islice(samples, 1)) for samples in drawn[:2]]
    drawn[:2] = map(itertools.chain, firsts, drawn[:2])
    if len(firsts) == 2 and all(firsts) and pickle.dumps(firsts[0][0].values) == pickle.dumps(firsts[1][0].values):
        warn_user(
            "Two worker processes begin the stream with the same sample. With sharded=True it must split itself by "
            "torch.utils.data.get_worker_info() too, or each sample comes once for each process. If it splits only by "
            "rank, pass processes=1"
        )
