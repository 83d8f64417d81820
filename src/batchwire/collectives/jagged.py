"""A `torch.jagged` leaf travels as two plain tensors: its rows end to end, and their lengths."""

from collections.abc import Iterable
from typing import TypeAlias

import numpy as np
import torch

RAGGED = -1
"""Stands for the ragged size in a shape."""

Offsets: TypeAlias = dict[tuple[object, ...], torch.Tensor]
"""Offsets by their device and values. torch combines two jagged tensors only if they share one such object."""


def take_apart(tensor: torch.Tensor) -> tuple[tuple[int, ...], torch.Tensor, torch.Tensor]:
    """Returns the shape, the values with the ragged dimension first, and the lengths, which are on the CPU."""
    shape = tuple(size if isinstance(size, int) else RAGGED for size in tensor.shape)
    values = tensor.values().movedim(shape.index(RAGGED) - 1, 0)
    offsets, with_gaps = tensor.offsets().cpu().long().numpy(), tensor.lengths()  # type: ignore[attr-defined]
    if with_gaps is None:
        return shape, values[offsets[0] : offsets[-1]], torch.from_numpy(np.diff(offsets))
    lengths = with_gaps.cpu().long()
    return shape, select(values, offsets[:-1], lengths.numpy()), lengths


def select(values: torch.Tensor, starts: np.ndarray, lengths: np.ndarray) -> torch.Tensor:
    """Copies the rows that have these starts and lengths, end to end."""
    index = np.arange(lengths.sum()) + np.repeat(starts - (lengths.cumsum() - lengths), lengths)
    return values[torch.from_numpy(index)]


def put_together(shape: tuple[int, ...], values: torch.Tensor, lengths: torch.Tensor, known: Offsets) -> torch.Tensor:
    """Undoes `take_apart`. It uses offsets from `known` if they are equal to its own, and adds its own otherwise."""
    dim, sizes = shape.index(RAGGED), lengths.tolist()
    with torch.enable_grad():  # The values require grad only if the result must.
        if values.dim() == len(shape):  # A scatter with mode="stack" has left a single row.
            return values.movedim(0, dim).contiguous()
        offsets = torch.from_numpy(np.cumsum([0, *sizes]))
        return torch.nested.nested_tensor_from_jagged(
            values.movedim(0, dim - 1).contiguous(),
            known.setdefault((values.device, *offsets.tolist()), offsets.to(values.device)),
            jagged_dim=dim,
            # Without these, to_padded_tensor makes each row as long as all rows together.
            min_seqlen=min(sizes, default=0),
            max_seqlen=max(sizes, default=0),
        )


def known_offsets(tensors: Iterable[torch.Tensor]) -> Offsets:
    """Indexes tensors of offsets for `put_together`."""
    return {(offsets.device, *offsets.tolist()): offsets for offsets in tensors}
