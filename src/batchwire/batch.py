"""Between leaves and TensorDicts."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
from tensordict import TensorDict

from batchwire.schema import Key

CPU = torch.device("cpu")

Leaf = TypeVar("Leaf")


def nest(leaves: Mapping[Key, Leaf]) -> dict[str, Any]:
    """Nested dicts, in the order of `leaves`."""
    tree: dict[str, Any] = {}
    for key, leaf in leaves.items():
        node = tree
        for part in key[:-1]:
            node = node.setdefault(part, {})
        node[key[-1]] = leaf
    return tree


def to_tensordict(leaves: Mapping[Key, torch.Tensor], batch_size: Iterable[int]) -> TensorDict:
    """An unlocked TensorDict of tensors that are on the CPU."""
    return TensorDict(nest(leaves), batch_size=torch.Size(batch_size), device=CPU)
