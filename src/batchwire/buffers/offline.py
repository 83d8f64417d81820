"""Cuts a dataset into pieces for a replay buffer, so that it need not fit in memory."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict, is_tensor_collection

from batchwire.batch import nest
from batchwire.buffers.columns import DONE, END, REWARD, TERMINATED, TRUNCATED, leaves_of
from batchwire.buffers.tensors import as_tensor, parts_of
from batchwire.errors import SchemaError
from batchwire.native.jit import Ints
from batchwire.schema import key_name

_PIECE_BYTES = 16 << 20


class Piece(NamedTuple):
    """The arguments of an `extend`."""

    steps: Any
    mask: np.ndarray | None
    envs: Ints | None


def is_dataset(data: Any) -> bool:
    indexed = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    is_steps = is_tensor_collection(data) or isinstance(data, Mapping | list | tuple | str | torch.Tensor)
    return indexed and not is_steps


def pieces(dataset: Any, num_envs: int) -> Iterator[Piece]:
    """Yields all the steps of a dataset. Each environment gets a consecutive share of them."""
    if isinstance(dataset, getattr(sys.modules.get("minari"), "MinariDataset", ())):
        return _minari_pieces(dataset, num_envs)
    return _row_pieces(dataset, num_envs)


def _row_pieces(dataset: Any, num_envs: int) -> Iterator[Piece]:
    total = len(dataset)
    if not total:
        return
    first = dataset[0]
    if not is_tensor_collection(first):
        raise SchemaError(f"the dataset gives {type(first).__name__}, not TensorDicts. Pass batchwire.open(dataset)")
    row_bytes = sum(leaf.nbytes for leaf in leaves_of(first).values())
    piece = max(1, _PIECE_BYTES // (num_envs * max(row_bytes, 1)))
    bounds, longest = np.arange(num_envs + 1)[:, None] * total // num_envs, -(-total // num_envs)
    for start in range(0, longest, piece):
        rows = bounds[:-1] + np.arange(start, min(start + piece, longest))
        yield Piece(dataset[np.minimum(rows, total - 1).reshape(-1)].reshape(rows.shape), rows < bounds[1:], None)


def _minari_pieces(dataset: Any, num_envs: int) -> Iterator[Piece]:
    stops, passed = np.arange(1, num_envs + 1) * dataset.total_steps // num_envs, 0
    for episode in dataset.iterate_episodes():
        steps = _steps_of(episode)
        envs = stops.searchsorted(passed + np.arange(len(steps)), "right")
        for env, start, count in zip(*np.unique(envs, return_index=True, return_counts=True), strict=True):
            yield Piece(steps[int(start) : int(start + count)], None, np.array([env]))
        passed += len(steps)


def _steps_of(episode: Any) -> TensorDict:
    """Returns a Minari episode with the keys and dtypes that `Stepper` gives, so that live steps can join it."""
    count, leaves = len(episode), {}
    for key, values in parts_of({"observation": episode.observations, "action": episode.actions}, ()).items():
        leaves[key] = as_tensor(f"{key_name(key)} of Minari's episode {episode.id}", values)
        if key[0] == "observation":
            leaves[key], leaves["next", *key] = leaves[key][:-1], leaves[key][1:]
    terminated, truncated = (
        np.array(flags, bool).reshape(count, 1) for flags in (episode.terminations, episode.truncations)
    )
    outcome = {
        REWARD: np.array(episode.rewards, np.float32).reshape(count, 1),
        TERMINATED: terminated,
        TRUNCATED: truncated,
        DONE: terminated | truncated,
        END: np.arange(count) == count - 1,
    }
    return TensorDict(nest(leaves | {key: torch.from_numpy(array) for key, array in outcome.items()}), [count])
