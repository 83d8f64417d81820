"""The keys of a language model's batch, as transformers names them."""

TOKENS, LABELS, POSITIONS, MASK = ("input_ids",), ("labels",), ("position_ids",), ("attention_mask",)
