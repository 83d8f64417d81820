"""What flash attention needs to know about the rows of `Dataset.pack_sequences`."""

from typing import Any

import torch


def attention_offsets(position_ids: torch.Tensor) -> dict[str, Any]:
    """Tells flash attention where the documents of packed rows are: `model(**batch, **attention_offsets(...))`.

    Args:
        position_ids: `[B, length]`, which restart at 0 with each document.

    Returns:
        transformers' `cu_seq_lens_q` and `cu_seq_lens_k`, the int32 bounds of the documents in the flattened batch; and
            `max_length_q` and `max_length_k`, the longest document's length as an `int`. Padding counts as a document.

    >>> attention_offsets(torch.tensor([[0, 1, 2, 0], [0, 1, 0, 1]]))["cu_seq_lens_q"]
    tensor([0, 3, 4, 6, 8], dtype=torch.int32)
    """
    if not isinstance(position_ids, torch.Tensor):
        raise TypeError(f'attention_offsets takes batch["position_ids"], not a {type(position_ids).__name__}')
    are_first = position_ids == 0
    are_first[..., :1] = True
    starts = are_first.flatten().nonzero().flatten()
    bounds = torch.cat([starts, starts.new_full([1], position_ids.numel())]).int()
    longest = int(bounds.diff().max()) if len(starts) else 0
    return {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": longest, "max_length_k": longest}
