"""Turns the samples of a user's dataset or stream into refs."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from batchwire.data.first_sample import examined
from batchwire.data.origins import with_specs
from batchwire.data.samples import flatten, tuple_names
from batchwire.errors import SchemaError
from batchwire.fields.base import Field
from batchwire.fields.encoder import settled_encoder, whole_keys
from batchwire.native.refs import Refs
from batchwire.schema import Key


class SampleReader:
    """The first sample of `data` fixes the schema, and every other sample is held to it.

    `later` are functions that make other samples. They are called only where the first leaves its objects' keys open.
    """

    def __init__(
        self,
        first: object,
        data: object,
        names: Sequence[Key] | None,
        fields: Mapping[Key, Field],
        later: Iterable[Callable[[], object]] = (),
    ) -> None:
        self._names, self._whole = tuple_names(first, names, list(fields)), whole_keys(fields)
        self._declared = set(fields)
        try:
            flat = self.flat(first)
            self.kept, self.class_names, self.doubts = examined(flat, data, fields)
            self._encoder = settled_encoder(with_specs(flat, self.kept), self._sound(later), fields)
        except SchemaError as error:
            raise error.at(sample=0) from None
        self.specs = self._encoder.specs

    def _sound(self, makers: Iterable[Callable[[], object]]) -> Iterator[dict[Key, object]]:
        for make in makers:
            with contextlib.suppress(Exception):  # The sample fails when it is loaded, or is skipped.
                yield with_specs(self.flat(make()), self.kept)

    def flat(self, sample: object) -> dict[Key, object]:
        return flatten(sample, self._names, self._whole, self._declared)

    def capture(self, sample: object, keys: Iterable[Key]) -> dict[Key, Any]:
        """Checks and copies a sample's values. Call it before the next sample is made."""
        flat = self.flat(sample)
        return self._encoder.capture(with_specs(flat, self.kept) if self.kept else flat, keys)

    def refs(self, captured: Sequence[Mapping[Key, Any]], keys: Iterable[Key]) -> dict[Key, Refs]:
        return {key: self._encoder.refs(key, [sample[key] for sample in captured]) for key in keys}


def on_cpu() -> contextlib.AbstractContextManager[Any]:
    """Threads do not inherit a default device, so the calling thread and its forks must not use theirs either."""
    return contextlib.nullcontext() if torch.empty(0).is_cpu else torch.device("cpu")
