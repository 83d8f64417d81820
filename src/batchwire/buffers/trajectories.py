"""Finds the ends of trajectories that no flag marks, and sets flags where a trace would otherwise pass one."""

import torch
from tensordict import TensorDictBase

from batchwire.buffers.columns import FLAGS, IS_INIT, TRAJECTORY_ID, Tensors
from batchwire.buffers.tensors import spread
from batchwire.schema import Key


def next_real(real: torch.Tensor) -> torch.Tensor:
    """Returns the place of the first real step after each step, or the number of steps if there is none.

    Time is the last dimension but one.
    """
    count = real.shape[-2]
    places = torch.where(real, torch.arange(count, device=real.device)[:, None], count)
    later = torch.cat([places[..., 1:, :], torch.full_like(places[..., :1, :], count)], -2)
    return later.flip(-2).cummin(-2).values.flip(-2)


def before_starts(steps: TensorDictBase, real: torch.Tensor, time: int) -> torch.Tensor:
    """Marks each step whose next real step starts another trajectory.

    `real` and the result have the batch size of `steps`, whose dimension `time` is time.
    """

    def by_step(leaf: torch.Tensor) -> torch.Tensor:
        return leaf.to(real.device).unsqueeze(-1).flatten(real.ndim).movedim(time, -2)

    count, following = real.shape[time], next_real(by_step(real))
    inside, ends = following.clamp(max=count - 1), torch.zeros_like(following, dtype=torch.bool)
    is_init, ids = steps.get(IS_INIT, None), steps.get(TRAJECTORY_ID, None)
    if isinstance(is_init, torch.Tensor):
        ends |= by_step(is_init).bool().any(-1, keepdim=True).gather(-2, inside)
    if isinstance(ids, torch.Tensor):
        ids = by_step(ids).long()
        ends |= (ids.take_along_dim(inside, -2) != ids).any(-1, keepdim=True)
    return (ends & (following < count)).movedim(-2, time).squeeze(-1)


def before(marks: torch.Tensor) -> torch.Tensor:
    """Marks the steps that a marked step follows. `marks` is `[sequences, length]`."""
    return torch.cat([marks[:, 1:], torch.zeros_like(marks[:, :1])], 1)


def stopping_flags(leaves: Tensors, flags: list[Key], last: torch.Tensor) -> Tensors:
    """Returns new flags that make the steps marked in `last` done, and truncated unless their episode ended there.

    Value estimators read the flags and not the mask, so they would otherwise carry a trace in from what follows.
    """
    unflagged = last
    for key in flags:
        if key in FLAGS:
            unflagged = unflagged & ~leaves[key].reshape(last.shape)
    changed = {}
    for key in flags:
        # A "done" with neither of the others beside it also means "do not bootstrap", which is not true here.
        if key[-1] == "done" and any((*key[:-1], name) in flags for name in ("terminated", "truncated")):
            changed[key] = leaves[key] | spread(last, leaves[key])
        elif key[-1] == "truncated":
            changed[key] = leaves[key] | spread(unflagged, leaves[key])
    return changed
