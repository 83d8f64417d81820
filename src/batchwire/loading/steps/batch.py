"""Steps that torch does on a whole TensorDict, on its device and in the caller's thread."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from tensordict import TensorDictBase, is_tensor_collection

from batchwire.dtypes import dtype_name
from batchwire.errors import SchemaError
from batchwire.loading.steps.base import Placed, names_of
from batchwire.rng import generator
from batchwire.schema import Key, Spec, as_key, is_under, key_name, key_names
from batchwire.stages.base import Stage
from batchwire.stages.conversion import Conversion
from batchwire.stages.mixing import Mixing, blend, one_hot
from batchwire.stages.user import PerBatch


class BatchSeed(NamedTuple):
    """What a batch's draws depend on."""

    seed: int
    epoch: int
    position: int
    """That of its first sample."""

    def generator(self, placed: Placed[Stage]) -> np.random.Generator | None:
        """None if the stage sits this batch out."""
        if not placed.active(self.seed, self.epoch, np.array([self.position]))[0]:
            return None
        return generator(placed.rng_key(self.seed, self.epoch), self.position)


class BatchStep(Protocol):
    def run(self, batch: TensorDictBase, moment: BatchSeed) -> TensorDictBase: ...


def _tensors(batch: TensorDictBase, keys: Sequence[Key]) -> dict[Key, torch.Tensor]:
    """Those at or under the keys. After a `PerBatch`, only the batch can tell."""
    leaves: dict[Key, Any] = {as_key(key): leaf for key, leaf in batch.items(True, True)}
    if unknown := [key for key in keys if not any(is_under(leaf, key) for leaf in leaves)]:
        raise SchemaError(f"the batch has no tensor {key_name(unknown[0])}. It has {key_names(leaves)}")
    return {name: leaf for name, leaf in leaves.items() if any(is_under(name, key) for key in keys)}


@dataclass(frozen=True)
class Mix:
    placed: Placed[Mixing]
    keys: Sequence[Key]

    def run(self, batch: TensorDictBase, moment: BatchSeed) -> TensorDictBase:
        stage, images = self.placed.stage, _tensors(batch, self.keys)
        (labels,) = _tensors(batch, [stage.labels]).values()
        if stage.num_classes is not None and labels.ndim == 1 and not labels.is_floating_point():
            labels = one_hot(labels, stage.num_classes)
        if not labels.is_floating_point():
            raise SchemaError(f"{key_name(stage.labels)} is {dtype_name(labels.dtype)}. Keep it floating, to be mixed")
        if (rng := moment.generator(self.placed)) is not None:
            mixed, kept = stage.mix(list(images.values()), rng)
            batch.update(dict(zip(images, mixed, strict=True)))
            labels = blend(labels, kept)
        return batch.set(stage.labels, labels)

    def __str__(self) -> str:
        return f"{key_names([*self.keys, self.placed.stage.labels])}: {names_of([self.placed])[0]}"


@dataclass(frozen=True)
class RunPerBatch:
    placed: Placed[PerBatch]

    def run(self, batch: TensorDictBase, moment: BatchSeed) -> TensorDictBase:
        stage = self.placed.stage
        if moment.generator(self.placed) is None:
            return batch

        def call(given: Any) -> Any:  # Each key's generator starts alike, so that an image and its mask stay together.
            return stage.function(given, **({"rng": moment.generator(self.placed)} if stage.takes_rng else {}))

        if stage.keys is not None:
            return batch.update({key: call(leaf) for key, leaf in _tensors(batch, stage.keys).items()})
        result: TensorDictBase = call(batch)
        if not is_tensor_collection(result):
            raise SchemaError(
                f"the function must return a TensorDict, not {type(result).__name__}. For one of tensors, give keys="
            )
        return result

    def __str__(self) -> str:
        return self.placed.stage.name


@dataclass(frozen=True)
class LateConversion:
    """One that follows a `PerBatch`, and so is planned for each batch."""

    stage: Conversion
    keys: Sequence[Key]

    def run(self, batch: TensorDictBase, moment: BatchSeed) -> TensorDictBase:
        for key, leaf in _tensors(batch, self.keys).items():
            if self.stage.images_only and leaf.ndim != 4:
                raise SchemaError(f"{key_name(key)} has shape {list(leaf.shape)}, not [B, C, H, W]")
            spec = Spec("image" if leaf.ndim == 4 else "array", leaf.dtype, tuple(leaf.shape[1:]))
            batch.set(key, self.stage.affine(spec)(leaf))
        return batch

    def __str__(self) -> str:
        return f"{key_names(self.keys)}: {type(self.stage).__name__}"


@dataclass(frozen=True)
class LateFloats:
    """The loader's `dtype=`, after a `PerBatch`."""

    dtype: torch.dtype
    spared: Collection[Key]

    def run(self, batch: TensorDictBase, moment: BatchSeed) -> TensorDictBase:
        for key, leaf in list(batch.items(True, True)):
            if leaf.is_floating_point() and not any(is_under(as_key(key), own) for own in self.spared):
                batch.set(key, leaf.to(self.dtype))
        return batch

    def __str__(self) -> str:
        return f"dtype={dtype_name(self.dtype)}"
