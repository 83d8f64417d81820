"""Steps that torch does on a whole TensorDict, on its device and in the caller's thread."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from tensordict import TensorDictBase, is_tensor_collection

from batchwire.dtypes import dtype_name
from batchwire.errors import SchemaError
from batchwire.loading.steps.base import Placed, misfit, names_of
from batchwire.rng import generator
from batchwire.schema import Key, Spec, as_key, is_under, key_name, key_names
from batchwire.stages.base import Stage
from batchwire.stages.conversion import Conversion
from batchwire.stages.mixing import Mixing, blend, one_hot
from batchwire.stages.user import PerBatch


class BatchSeed(NamedTuple):
    """All that the random draws for a whole batch depend on."""

    seed: int
    epoch: int
    position: int
    """The position of the batch's first sample."""

    def generator(self, placed: Placed[Stage]) -> np.random.Generator | None:
        """A stage's generator for this batch, or `None` if the stage does not apply to it."""
        if not placed.active(self.seed, self.epoch, np.array([self.position]))[0]:
            return None
        return generator(placed.rng_key(self.seed, self.epoch), self.position)


class BatchStep(Protocol):
    """One piece of the work on a finished batch. Its `str` names it in the plan and in errors."""

    def run(self, batch: TensorDictBase, seed: BatchSeed) -> TensorDictBase: ...


def _tensors(batch: TensorDictBase, keys: Sequence[Key]) -> dict[Key, torch.Tensor]:
    """The tensors at or under the keys. They are looked for in the batch, which a `PerBatch` may have changed."""
    leaves: dict[Key, Any] = {as_key(key): leaf for key, leaf in batch.items(True, True)}
    unknown = [key for key in keys if not any(is_under(leaf, key) for leaf in leaves)]
    if unknown:
        raise SchemaError(f"the batch has no tensor {key_name(unknown[0])}. It has {key_names(leaves)}")
    return {name: leaf for name, leaf in leaves.items() if any(is_under(name, key) for key in keys)}


@dataclass(frozen=True)
class Mix:
    """Runs `MixUp` or `CutMix`."""

    placed: Placed[Mixing]
    keys: Sequence[Key]

    def run(self, batch: TensorDictBase, seed: BatchSeed) -> TensorDictBase:
        stage, images = self.placed.stage, _tensors(batch, self.keys)
        (labels,) = _tensors(batch, [stage.labels]).values()
        if stage.num_classes is not None and labels.ndim == 1 and not labels.is_floating_point():
            labels = one_hot(labels, stage.num_classes)
        if not labels.is_floating_point():
            raise misfit(stage.labels, f"is {dtype_name(labels.dtype)}. Keep it floating, to be mixed")
        rng = seed.generator(self.placed)
        if rng is not None:
            mixed, kept = stage.mix(list(images.values()), rng)
            batch.update(dict(zip(images, mixed, strict=True)))
            labels = blend(labels, kept)
        return batch.set(stage.labels, labels)

    def __str__(self) -> str:
        return f"{key_names([*self.keys, self.placed.stage.labels])}: {names_of([self.placed])[0]}"


@dataclass(frozen=True)
class RunPerBatch:
    """Calls the function of a `PerBatch`."""

    placed: Placed[PerBatch]

    def run(self, batch: TensorDictBase, seed: BatchSeed) -> TensorDictBase:
        stage = self.placed.stage
        if seed.generator(self.placed) is None:
            return batch

        def call(given: Any) -> Any:  # Each key's generator starts alike, so that an image and its mask stay together.
            return stage.function(given, **({"rng": seed.generator(self.placed)} if stage.takes_rng else {}))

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
    """A conversion after a `PerBatch`. It is worked out anew for each batch, whose dtypes are not known before."""

    stage: Conversion
    keys: Sequence[Key]
    on_vectors: bool = False

    def run(self, batch: TensorDictBase, seed: BatchSeed) -> TensorDictBase:
        for key, leaf in _tensors(batch, self.keys).items():
            is_image = leaf.ndim in (4, 5) and not self.on_vectors
            if self.stage.images_only and not (is_image or self.on_vectors):
                raise misfit(key, f"has shape {list(leaf.shape)}, not [B, C, H, W] or [B, T, C, H, W]")
            spec = Spec("image" if is_image else "array", leaf.dtype, tuple(leaf.shape[1:]))
            batch.set(key, self.stage.affine(spec)(leaf))
        return batch

    def __str__(self) -> str:
        return f"{key_names(self.keys)}: {type(self.stage).__name__}"


@dataclass(frozen=True)
class LateFloats:
    """Applies the loader's `dtype=` to the floating leaves that a `PerBatch` has left."""

    dtype: torch.dtype
    spared: Collection[Key]

    def run(self, batch: TensorDictBase, seed: BatchSeed) -> TensorDictBase:
        for key, leaf in list(batch.items(True, True)):
            if leaf.is_floating_point() and not any(is_under(as_key(key), outer) for outer in self.spared):
                batch.set(key, leaf.to(self.dtype))
        return batch

    def __str__(self) -> str:
        return f"dtype={dtype_name(self.dtype)}"
