"""Turns filled host tensors into the TensorDicts that the caller gets. It all runs in the caller's thread."""

import time
from collections.abc import Iterable, Iterator
from typing import TypeAlias, cast

import torch
from tensordict import TensorDict, TensorDictBase

from batchwire.batch import Leaves, to_tensordict
from batchwire.errors import BatchwireError, stage_failure
from batchwire.fields.table import layout_of
from batchwire.loading.planning.plan import Plan, TorchCast
from batchwire.loading.runtime.stats import Clock
from batchwire.loading.sampling.protocol import Work, WorkItem
from batchwire.loading.steps.batch import BatchSeed

_Batches: TypeAlias = Iterator[tuple[WorkItem, Leaves]]


def uses_cuda_streams(device: torch.device) -> bool:
    return device.type == "cuda"


class Transfer:
    """Moves each batch to the device, and runs the casts and batch stages that the plan leaves to torch."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._tensors = [key for key, spec in plan.staged.items() if layout_of(spec).is_tensor]
        self._batch_steps = [(str(step), step) for step in plan.batch_steps]
        self._cuda_stream: torch.cuda.Stream | None = None  # Kept, since each one has device memory of its own.

    def deliver(self, work: Work, filled: _Batches, clock: Clock) -> Iterator[tuple[WorkItem, TensorDict]]:
        plan, device = self._plan, self._plan.device
        batches: _Batches = ((item, _cast(leaves, plan.before_transfer, clock)) for item, leaves in filled)
        if device.type != "cpu":
            device = torch.empty(0, device=device).device  # "cuda" is the current device, as of now.
            if uses_cuda_streams(device):
                batches = self._overlapped(batches, device)
            else:
                batches = ((item, self._moved(leaves, device, non_blocking=False)) for item, leaves in batches)
        for item, leaves in batches:
            batch: TensorDictBase = to_tensordict(_cast(leaves, plan.after_transfer, clock), (item.size,), device)
            for title, step in self._batch_steps:
                began = time.perf_counter()
                try:
                    batch = step.run(batch, BatchSeed(work.seed, work.epoch, item.first))
                except Exception as cause:
                    raise stage_failure(cause, f"the batch at position {item.first}", title) from cause
                clock.steps[title] += time.perf_counter() - began
            yield item, cast(TensorDict, batch)

    def _moved(self, leaves: Leaves, device: torch.device, non_blocking: bool) -> Leaves:
        with torch.inference_mode(False):  # It may be copied during one step and used in the next.
            return leaves | {key: leaves[key].to(device, non_blocking=non_blocking) for key in self._tensors}

    def _overlapped(self, batches: _Batches, device: torch.device) -> _Batches:
        """Starts each copy on a second CUDA stream one step early, so that it runs during the training step."""
        if self._cuda_stream is None or self._cuda_stream.device != device:
            self._cuda_stream = torch.cuda.Stream(device)
        cuda_stream, sent, failure = self._cuda_stream, None, None
        try:
            for item, leaves in batches:
                with torch.cuda.stream(cuda_stream):
                    arriving, sent = (
                        sent,
                        (item, self._moved(leaves, device, non_blocking=True), cuda_stream.record_event()),
                    )
                if arriving:
                    yield self._received(*arriving, device)
        except BatchwireError as error:  # The batch before the faulty one is still good.
            failure = error
        if sent:
            yield self._received(*sent, device)
        if failure:
            raise failure

    def _received(
        self, item: WorkItem, leaves: Leaves, copied: torch.cuda.Event, device: torch.device
    ) -> tuple[WorkItem, Leaves]:
        current = torch.cuda.current_stream(device)
        current.wait_event(copied)
        for key in self._tensors:  # Or our CUDA stream could reuse their memory while the caller's reads it.
            leaves[key].record_stream(current)
        return item, leaves


def _cast(leaves: Leaves, casts: Iterable[TorchCast], clock: Clock) -> Leaves:
    for conversion in casts:
        began = time.perf_counter()
        leaves[conversion.key] = conversion.cast.affine(leaves[conversion.key])
        clock.steps[conversion.title] += time.perf_counter() - began
    return leaves
