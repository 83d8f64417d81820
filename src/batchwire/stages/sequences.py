"""The stage that pads ragged keys as a model wants them."""

from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Literal

from batchwire.fields.table import field_of, layout_of
from batchwire.schema import Key, KeyLike, Spec, as_key, is_under
from batchwire.stages.base import Keys, Stage


def is_sequence(spec: Spec) -> bool:
    """Whether a key is ragged, and not the objects in an image."""
    return layout_of(spec).has_lengths and not field_of(spec).follows_image


class PadSequences(Stage):
    """Pads ragged keys in the way that a model wants, whatever their fields say, and adds an attention mask.

    By default a batch is then what transformers takes, in `model(**batch)`. For `generate`, pad on the left.

    Args:
        value: What to pad with, by key. One number is for `"input_ids"`, or without that key for all. Any other key
            keeps its field's `pad_value`, except that `"labels"` beside `"input_ids"` get -100, which has no loss.
        side: Where the padding goes.
        multiple: The padded length is rounded up to a multiple of this. A loader's `max_tokens` allows for that.
        mask: The key for a mask of `"input_ids"`, or without those of the first key; or `{mask: ragged key}`; or
            `None`. A mask is int64 `[B, length]`, and 0 at padding. A ragged key of that name in the data stays.
        lengths: Whether to keep the `"_length"` keys.
        keys: The ragged keys to pad. By default all, except for boxes, keypoints and masks.

    >>> import batchwire as bw
    >>> prompts = bw.open([{"input_ids": [5, 6, 7]}, {"input_ids": [8]}], fields={"input_ids": bw.fields.Ragged()})
    >>> batch = bw.Loader(prompts, 2, stages=[PadSequences(99, "left", multiple=4)]).peek()
    >>> {key: leaf.tolist() for key, leaf in batch.items()}
    {'input_ids': [[99, 5, 6, 7], [99, 99, 99, 8]], 'attention_mask': [[0, 1, 1, 1], [0, 0, 0, 1]]}
    """

    works_on = frozenset({"batches"})

    def __init__(
        self,
        value: float | Mapping[KeyLike, float] | None = None,
        side: Literal["right", "left"] = "right",
        multiple: int = 1,
        *,
        mask: KeyLike | Mapping[KeyLike, KeyLike] | None = "attention_mask",
        lengths: bool = False,
        keys: Keys = None,
    ) -> None:
        super().__init__(keys, value=value, side=side, multiple=multiple)
        self.value: float | dict[Key, float] = {}
        if isinstance(value, Mapping):
            self.value = {as_key(key): self._number(one) for key, one in value.items()}
        elif value is not None:
            self.value = self._number(value)
        self.side = self._check.choice("side", side, ("right", "left"))
        self.multiple = self._check.integer("multiple", multiple, 1)
        self.mask: Key | dict[Key, Key] = {}
        if isinstance(mask, Mapping):
            self.mask = {as_key(name): as_key(key) for name, key in mask.items()}
        elif isinstance(mask, bool):
            raise self._check.refusal("mask", 'a key such as "attention_mask", a dict or None', mask)
        elif mask is not None:
            self.mask = as_key(mask)
        self.keeps_lengths = bool(lengths)

    def _number(self, value: object) -> float:
        number = value.item() if hasattr(value, "item") and not getattr(value, "ndim", 0) else value
        if not isinstance(number, Real):
            raise self._check.refusal("value", "a number, or a dict with one for some keys", value)
        return number  # type: ignore[return-value]

    def applies_to(self, key: Key) -> bool:
        return self.keys is None or any(is_under(key, outer) for outer in self.keys)


def length_multiples(specs: Mapping[Key, Spec], stages: Iterable[object]) -> dict[Key, int]:
    """Returns the sequences among some keys, each with the multiple to which the stages round its length up."""
    pads = [stage for stage in stages if isinstance(stage, PadSequences)]
    keys = (key for key, spec in specs.items() if is_sequence(spec))
    return {key: next((stage.multiple for stage in pads if stage.applies_to(key)), 1) for key in keys}
