"""The sampler for a replay buffer, which is an endless stream of its own samples."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from queue import SimpleQueue
from typing import Any, NoReturn

import numpy as np

from batchwire.buffers.ahead import SamplesAhead
from batchwire.buffers.columns import Tensors
from batchwire.buffers.replay import ReplayBuffer
from batchwire.data.sources.drawn import DrawnSource, specs_of
from batchwire.loading.sampling.base import ShardedSampler
from batchwire.loading.sampling.cursor import Place
from batchwire.loading.sampling.protocol import Loop, Work, WorkItem
from batchwire.loading.sampling.saved import STREAM_VERSION, saved_place
from batchwire.loading.sampling.sharding import Sharding
from batchwire.schema import Key
from batchwire.threads import Workers

_DRAWN_AHEAD = 3
"""A batch is drawn when the one so many steps before it is delivered."""
_MADE_AHEAD = _DRAWN_AHEAD - 1
"""The batches that the workers may have. The copy to a device takes one more, and must find it drawn as well."""


class ReplaySampler(ShardedSampler):
    """Each rank draws from its own buffer, or from a shared one, by the positions of its batches."""

    source: DrawnSource

    def __init__(self, replay: ReplayBuffer, sharding: Sharding, batch_size: int, seed: int, has_threads: bool) -> None:
        super().__init__(sharding, batch_size, drop_last=False)
        self.seed, self._has_threads, self.buffer = seed, has_threads, SamplesAhead(replay)
        self.device, example = self.buffer.device, self.buffer.draw(1, seed, 0, 0)
        self.source = DrawnSource(specs_of(example))
        self.source.add(0, example)

    def schedule(self) -> NoReturn:
        raise TypeError("the loader reads a replay buffer, whose samples never end")

    def upcoming(self) -> Work:
        start = self.next_start()
        return self._work(start, _Draws(self, start, None), DrawnSource(self.source.specs))

    def begin(self, keys: Iterable[Key]) -> Loop:
        self.buffer.wait_for_turn()
        start, thread, source = self.next_start(), Workers(1), DrawnSource(self.source.specs)
        draws, delivered = _Draws(self, start, thread if self._has_threads else None), itertools.count(1)
        self.cursor.begin(start)

        def deliver(item: WorkItem) -> None:
            source.remove(item.first)
            self.buffer.count(item.size)
            draws.reach(next(delivered) + _DRAWN_AHEAD)
            if not self.cursor.is_placed:
                self.cursor.place = Place(start.epoch, item.delivered)

        return Loop(self._work(start, draws, source), thread, deliver)

    def _work(self, start: Place, draws: "_Draws", source: DrawnSource) -> Work:
        def items() -> Iterator[WorkItem]:
            for item, leaves in draws:
                source.add(item.first, leaves)
                yield item

        return Work(self.seed, start.epoch, np.asarray, items(), source, _MADE_AHEAD)

    def _identity(self) -> dict[str, Any]:
        return {"dataset": f"replay buffer, {self.source.fingerprint()}", "order": "replay", "seed": self.seed}

    def state_dict(self) -> dict[str, Any]:
        place = self.next_start() if self.cursor.is_placed else self.cursor.place
        return {"version": STREAM_VERSION, **self._identity(), **place._asdict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.cursor.resume(saved_place(state, self._identity(), ()))


class _Draws:
    """The samples of one loop in turn.

    A thread copies each one, but the caller waits until that thread has the buffer's lock. So the caller's next `add`
    or `update_priority` always comes after the draw, and a run does not depend on the timing of threads.
    """

    def __init__(self, sampler: ReplaySampler, start: Place, thread: Workers | None) -> None:
        self._sampler, self._start, self._thread, self._shard = sampler, start, thread, sampler.sharding.shard()
        self._pending: deque[tuple[WorkItem, Callable[[], Tensors]]] = deque()
        self._begun = 0

    def reach(self, count: int) -> None:
        """Begins draws until so many have begun in all."""
        size, step_size = self._sampler.largest_batch, self._sampler.largest_batch * self._shard.world_size
        while self._begun < count:
            step = self._start.position + self._begun * step_size
            item = WorkItem(step + self._shard.rank * size, size, step + step_size)
            self._pending.append((item, self._begin(item)))
            self._begun += 1

    def _begin(self, item: WorkItem) -> Callable[[], Tensors]:
        buffer, arguments = self._sampler.buffer, (item.size, self._sampler.seed, self._start.epoch, item.first)
        if self._thread is None:
            return buffer.draw(*arguments).copy
        signals: SimpleQueue[None] = SimpleQueue()

        def draw() -> Tensors:
            try:
                return buffer.draw(*arguments, settled=lambda: signals.put(None))
            finally:  # It may have failed before that.
                signals.put(None)

        result = self._thread.submit(draw)
        signals.get()
        return result

    def __iter__(self) -> Iterator[tuple[WorkItem, Tensors]]:
        for count in itertools.count(1):
            self.reach(count)
            item, result = self._pending.popleft()
            yield item, result()
