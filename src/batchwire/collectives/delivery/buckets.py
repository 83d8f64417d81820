"""Cuts a call's tensors into buckets that travel one after another, which bounds the memory for staging."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from batchwire.collectives.handshake import Rounds


class Bucket(NamedTuple):
    """Flat parts of inputs that have one dtype and op, and the places of their results."""

    op: str
    sources: list[torch.Tensor]
    targets: list[torch.Tensor]

    @property
    def length(self) -> int:
        return sum(map(torch.Tensor.numel, self.targets))

    def parts(self, buffer: torch.Tensor) -> list[torch.Tensor]:
        """Cuts a buffer along its last dimension into a part for each target."""
        edges = itertools.accumulate(map(torch.Tensor.numel, self.targets), initial=0)
        return [buffer[..., start:stop] for start, stop in itertools.pairwise(edges)]

    def staging(self, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """Returns one buffer for all the results, which is their own memory if that is possible."""
        first = self.targets[0]
        if len(self.targets) == 1 and (first.dtype, first.device) == (dtype, device):
            return first
        return torch.empty(self.length, dtype=dtype, device=device)

    def pack(self, buffer: torch.Tensor) -> torch.Tensor:
        """Copies the sources into a buffer, and returns it. torch skips a copy onto the very same memory."""
        if buffer is not self.sources[0]:
            for part, source in zip(self.parts(buffer), self.sources, strict=True):
                part.copy_(source.to(buffer.device))
        return buffer

    def unpack(self, buffer: torch.Tensor) -> None:
        """Copies a buffer into the targets."""
        if buffer is not self.targets[0]:
            for part, target in zip(self.parts(buffer), self.targets, strict=True):
                target.copy_(part.to(target.device))


def buckets(leaves: Iterable[tuple[str, torch.Tensor, torch.Tensor]], small: int, limit: int) -> Iterator[Bucket]:
    """Takes each leaf's op, input and contiguous result, and yields buckets of at most `limit` bytes of input.

    Leaves under `small` bytes share buckets. The cuts depend on ops, dtypes and sizes alone, so all ranks cut alike.
    """
    filling: dict[tuple[str, torch.dtype], tuple[Bucket, int]] = {}
    for op, source, target in leaves:
        if source.nbytes >= small:
            parts = _cut(source.reshape(-1), limit)
            places = parts if target is source else _cut(target.view(-1), limit // source.itemsize * target.itemsize)
            for part, place in zip(parts, places, strict=True):
                yield Bucket(op, [part], [place])
        elif source.nbytes:
            bucket, used = filling.get((op, source.dtype)) or (Bucket(op, [], []), 0)
            if used + source.nbytes > limit:
                yield bucket
                bucket, used = Bucket(op, [], []), 0
            bucket.sources.append(source.reshape(-1))
            bucket.targets.append(target.view(-1))
            filling[op, source.dtype] = bucket, used + source.nbytes
    yield from (bucket for bucket, _ in filling.values())


def _cut(flat: torch.Tensor, limit: int) -> Sequence[torch.Tensor]:
    return [flat] if flat.nbytes <= limit else flat.split(limit // flat.itemsize)


def overlapped(steps: Iterable[Rounds], ahead: int = 0) -> Rounds:
    """Runs generators that each yield before they wait, so that one's data travels while the last one is finished.

    `ahead` more of them are started early.
    """
    started: deque[Rounds] = deque()
    running: list[Rounds] = []
    works: Sequence[dist.Work] = ()
    for step in steps:
        works = next(step)
        started.append(step)
        if len(started) > ahead:
            running = [started.popleft(), *_advanced(running)]
    yield works
    for step in started:
        running = [step, *_advanced(running)]
    while running:
        running = _advanced(running)


def _advanced(steps: list[Rounds]) -> list[Rounds]:
    """Takes each step to its next pause, and returns those that have not ended."""
    return [step for step in steps if next(step, None) is not None]
