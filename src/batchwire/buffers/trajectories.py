"""Finds the ends of trajectories that no flag marks, and sets flags where padding would otherwise continue one."""

import numpy as np
import torch
from tensordict import TensorDictBase

from batchwire.buffers.columns import FLAGS, IS_INIT, TRAJECTORY_ID, Tensors
from batchwire.native.jit import Ints
from batchwire.schema import Key


def before_starts(steps: TensorDictBase, real: torch.Tensor, time: int) -> torch.Tensor:
    """Marks each step whose next real step starts another trajectory.

    `real` and the result have the batch size of `steps`, whose dimension `time` is time.
    """

    def by_step(leaf: torch.Tensor) -> torch.Tensor:
        return leaf.to(real.device).unsqueeze(-1).flatten(real.ndim).movedim(time, -2)

    count = real.shape[time]
    places = torch.where(by_step(real), torch.arange(count, device=real.device)[:, None], count)
    # For each step but the last, the place of the first real step after it, or `count` if there is none.
    following = places[..., 1:, :].flip(-2).cummin(-2).values.flip(-2)
    inside, ends = following.clamp(max=count - 1), torch.zeros_like(places, dtype=torch.bool)
    is_init, ids = steps.get(IS_INIT, None), steps.get(TRAJECTORY_ID, None)
    if isinstance(is_init, torch.Tensor):
        ends[..., :-1, :] |= by_step(is_init).bool().any(-1, keepdim=True).gather(-2, inside)
    if isinstance(ids, torch.Tensor):
        ids = by_step(ids).long()
        ends[..., :-1, :] |= (ids.take_along_dim(inside, -2) != ids[..., :-1, :]).any(-1, keepdim=True)
    ends[..., :-1, :] &= following < count
    return ends.movedim(-2, time).squeeze(-1)


def before_padding(real: np.ndarray) -> Ints:
    """Returns the flat places of the real steps that padding follows. `real` is `[sequences, length]`."""
    flat = real.reshape(-1)  # No sequence starts with padding, so the rows can be read as one.
    return (flat[:-1] > flat[1:]).nonzero()[0]


def stop_traces(leaves: Tensors, flags: list[Key], places: Ints) -> None:
    """Makes the steps at these flat places done, and truncated unless their episode ended there.

    Value estimators read the flags and not the mask, so they would otherwise carry a trace in from the padding.
    The leaves are on the CPU, have two batch dimensions, and are changed in place.
    """
    arrays = {}
    for key in flags:
        array = leaves[key].numpy()
        arrays[key] = array.reshape(len(array) * array.shape[1], -1)
    ended = np.zeros((len(places), 1), bool)
    for key in FLAGS:
        if key in arrays:
            ended |= arrays[key].take(places, 0)
    for key, array in arrays.items():
        # A "done" with neither of the others beside it also means "do not bootstrap", which is not true here.
        if key[-1] == "done" and any((*key[:-1], name) in arrays for name in ("terminated", "truncated")):
            array[places] = True
        elif key[-1] == "truncated":
            array[places[~ended[:, 0]]] = True
