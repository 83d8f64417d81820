"""What one field's pipeline becomes: stages for the planner, and then torch calls on the batch."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase

from batchwire.errors import PlanError
from batchwire.schema import Key, Spec, key_name
from batchwire.stages import Convert, Kernel
from batchwire.stages.base import Stage


class Call(NamedTuple):
    """A torch function that one field's whole batch goes through."""

    name: str
    function: Callable[..., torch.Tensor]
    seeded: bool = False
    """Whether it also takes the batch's seed, which is the same for all fields."""
    foreign: bool = False
    """Whether it is the user's code."""


class Chain:
    """Collects one field's operations. As many as possible become stages, which the planner fuses."""

    def __init__(self, key: Key, stored: Spec, rows: int) -> None:
        self.key, self.stored, self.rows = key, stored, rows
        self.stages: list[Stage] = []
        self.dtype = stored.dtype
        """The dtype that the stages yield."""
        self.changed_by: str | None = None
        """The last call that changes values. Once there is one, no stage can be added."""
        self.device: torch.device | None = None
        self.memory_format: torch.memory_format | None = None
        """It is None while the channels are the last dimension."""
        self.mixups: set[tuple[float, bool]] = set()
        self.is_image = stored.kind == "image"
        self._calls: list[Call] = []

    def add_stage(self, stage: Stage) -> None:
        if self.changed_by:
            raise PlanError(f"it works on samples, so move it before {self.changed_by}")
        self.stages.append(stage)
        self.is_image |= not isinstance(stage, Convert | Kernel)  # The others take a plain array for an image.

    def add_reshape(self, name: str, function: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Adds a function that changes only shape and strides, so that later stages may run before it."""
        self._calls.append(Call(name, function))

    def add_call(self, call: Call) -> None:
        self._calls.append(call)
        self.changed_by = call.name

    @property
    def calls(self) -> list[Call]:
        if not self.is_image:
            return self._calls
        return [Call("as [H, W, C]", functools.partial(_interleaved, grey=len(self.stored.shape) == 2)), *self._calls]


def _interleaved(images: torch.Tensor, grey: bool) -> torch.Tensor:
    return images[:, 0] if grey else images.permute(0, 2, 3, 1)


class BatchCalls:
    """Runs every field's calls on a batch."""

    def __init__(self, chains: Sequence[Chain]) -> None:
        self._calls = {chain.key: chain.calls for chain in chains if chain.calls}
        self._seeded = any(call.seeded for calls in self._calls.values() for call in calls)
        self.__name__ = "; ".join(
            f"{key_name(key)}: {', '.join(call.name for call in calls)}" for key, calls in self._calls.items()
        )

    def __bool__(self) -> bool:
        return bool(self._calls)

    def __call__(self, batch: TensorDictBase, rng: np.random.Generator) -> TensorDictBase:
        seed = int(rng.integers(2**63)) if self._seeded else 0
        for key, calls in self._calls.items():
            value = batch.get(key)
            for call in calls:
                value = _run(call, value, seed)
            batch.set(key, value)
        return batch

    def rehearse(self, specs: Mapping[Key, Spec]) -> None:
        """Tries each field's calls on zeros, up to any code of the user's, so that an impossible one fails early."""
        for key, calls in self._calls.items():
            value = torch.zeros((2, *specs[key].dims), dtype=specs[key].dtype, device="cpu")
            for call in calls:
                if call.foreign:
                    break
                try:
                    value = _run(call, value, 0)
                except (ValueError, RuntimeError, IndexError) as error:
                    raise PlanError(f"pipelines[{key_name(key)}], {call.name}: {error}") from None


def _run(call: Call, value: torch.Tensor, seed: int) -> torch.Tensor:
    return call.function(value, seed) if call.seeded else call.function(value)
