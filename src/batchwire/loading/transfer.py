"""From filled host tensors to the TensorDicts that the caller gets. It all runs in the caller's thread."""

from collections.abc import Iterator
from typing import TypeAlias

import torch
from tensordict import TensorDict

from batchwire.batch import to_tensordict
from batchwire.errors import BatchwireError
from batchwire.loading.plan import Plan
from batchwire.loading.sharding import Slice
from batchwire.schema import Key

Filled: TypeAlias = Iterator[tuple[Slice, dict[Key, torch.Tensor]]]
Batches: TypeAlias = Iterator[tuple[Slice, TensorDict]]


def uses_streams(device: torch.device) -> bool:
    return device.type == "cuda"


class Transfer:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._side: torch.cuda.Stream | None = None  # Kept: each stream has device memory of its own.

    def deliver(self, filled: Filled) -> Batches:
        plan = self._plan
        batches: Batches = ((own, self._on_host(leaves, own.size)) for own, leaves in filled)
        if uses_streams(plan.device):
            batches = self._overlapped(batches)
        elif plan.device.type != "cpu":
            batches = ((own, batch.to(plan.device)) for own, batch in batches)
        for own, batch in batches:
            for key, cast, _ in plan.after_transfer:
                batch.set(key, cast.affine(batch.get(key)))
            yield own, batch

    def _on_host(self, leaves: dict[Key, torch.Tensor], size: int) -> TensorDict:
        for key, cast, _ in self._plan.before_transfer:
            leaves[key] = cast.affine(leaves[key])
        return to_tensordict(leaves, (size,))

    def _overlapped(self, batches: Batches) -> Batches:
        """Starts each copy on a side stream one step early, so that it runs during the training step."""
        device = self._plan.device
        if device.index is None:
            device = torch.device(device.type, torch.cuda.current_device())
        if self._side is None or self._side.device != device:
            self._side = torch.cuda.Stream(device)
        side, sent, failure = self._side, None, None
        try:
            for own, batch in batches:
                with torch.cuda.stream(side):
                    arriving, sent = sent, (own, batch.to(device, non_blocking=True), side.record_event())
                if arriving:
                    yield _received(*arriving)
        except BatchwireError as error:  # The batch before the faulty one is still good.
            failure = error
        if sent:
            yield _received(*sent)
        if failure:
            raise failure


def _received(own: Slice, batch: TensorDict, copied: torch.cuda.Event) -> tuple[Slice, TensorDict]:
    current = torch.cuda.current_stream(batch.device)
    current.wait_event(copied)
    for leaf in batch.values(include_nested=True, leaves_only=True):
        leaf.record_stream(current)  # Or the side stream could reuse its memory while the caller's reads it.
    return own, batch
