"""Stages that run the user's own Python."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from batchwire.fields.base import Field
from batchwire.fields.encoder import declared
from batchwire.fields.table import FIELDS
from batchwire.schema import KeyLike, Kind, as_key
from batchwire.stages.base import Keys, Stage


class UserStage(Stage):
    """A stage that calls a function of the user's."""

    random = True

    def __init__(self, function: Callable[..., Any], keys: Keys) -> None:
        super().__init__(keys)
        if not callable(function):
            raise self._check.refusal("function", "callable", function)
        self.function = function

    @property
    def name(self) -> str:
        called = getattr(self.function, "__name__", type(self.function).__name__)
        return f"{type(self).__name__}({called})"

    def __repr__(self) -> str:
        return self.name


class PerSample(UserStage):
    """Calls `function(sample, rng)` on each sample, in a thread or a worker process. It returns the new sample.

    The sample is a dict of tensors, as `ds[i]` gives them, and `rng` a NumPy generator for this sample alone. The
    result may have other keys. Once torchvision is imported, images, masks, boxes, keypoints and clips have its
    `tv_tensors` types, so that its transforms move them together. To learn the keys, the loader calls the function on
    row 0 when it is made.

    Args:
        keys: The only keys that the function is given and may replace. The others stay as they are, so a function of a
            caption does not slow the images down.
        fields: The fields of some of the result's keys, as for `batchwire.write`, such as
            `{"labels": fields.Ragged(pad_value=-100)}`.
        numpy: Whether values are NumPy arrays instead, with images as `[H, W, C]`, both ways.
        kinds: The kind of some of the result's keys, such as `{"depth": "mask"}`. By default a key keeps its
            kind, and a new key is an array, text or bytes.

    >>> def shout(sample, rng):
    ...     return {**sample, "text": sample["text"].upper()}
    >>> PerSample(shout)
    PerSample(shout)
    """

    def __init__(
        self,
        function: Callable[[dict[str, Any], np.random.Generator], Mapping[str, Any]],
        *,
        keys: Keys = None,
        fields: Mapping[KeyLike, Field] | None = None,
        numpy: bool = False,
        kinds: Mapping[KeyLike, Kind] | None = None,
    ) -> None:
        super().__init__(function, keys)
        self.fields = declared(fields)
        self.numpy = bool(numpy)
        self.kinds = {as_key(key): kind for key, kind in (kinds or {}).items()}
        for kind in self.kinds.values():
            self._check.choice("each of kinds", kind, tuple(FIELDS))
        if self.kinds.keys() & self.fields.keys():
            raise self._check.refusal("kinds", "without the keys of fields=", kinds)


class PerBatch(UserStage):
    """Calls `function(batch)` on each TensorDict, on its device and in the caller's thread. It returns the new batch.

    A function with a parameter named `rng` is also given a NumPy generator for this batch alone. A module is used
    where it is, so put it on the batch's device.

    Args:
        function: A function, a module or a `TensorDictModule`.
        keys: To call it on the tensors of these keys instead, as torchvision's transforms want. It is called once for
            each, so to move an image and its mask alike, it must draw from `rng`.

    >>> PerBatch(torch.nn.Flatten(), keys="image")
    PerBatch(Flatten)
    """

    works_on = frozenset({"batches"})

    def __init__(self, function: Callable[..., Any], *, keys: Keys = None) -> None:
        super().__init__(function, keys)
        try:
            called = function.forward if isinstance(function, torch.nn.Module) else function
            self.takes_rng = "rng" in inspect.signature(called).parameters
        except ValueError:  # Some built-in functions have no signature.
            self.takes_rng = False
