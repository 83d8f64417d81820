"""`batchwire.mix`: checks the sources and their weights."""

import math
from collections.abc import Iterable, Mapping, Set
from typing import Any

from batchwire.arguments import Checks
from batchwire.data import opening
from batchwire.data.dataset import Dataset, source_of
from batchwire.data.source import Source
from batchwire.data.views.interleaving import MOST_PLACES
from batchwire.data.views.mixture import Mixture
from batchwire.errors import PlanError, SchemaError, warn_user
from batchwire.schema import KeyLike, as_key, clash, key_name, quote

_check = Checks("mix")


def mix(
    datasets: Mapping[str, Any] | list[Any],
    weights: Mapping[str, float] | Iterable[float],
    *,
    length: int | None = None,
    source_key: KeyLike | None = None,
) -> Dataset:
    """A view that takes rows from several datasets by turns, and holds each to its share.

    A `Loader` shuffles within each source, and a source gives all its rows before it repeats one, across epochs too.
    A saved loader state can be loaded under other weights, and each source then goes on where it was.

    Args:
        datasets: The sources by name, each anything that `batchwire.open` takes. They must have the same keys and
            fields. Those in a list are called "0", "1" and so on.
        weights: Each source's share of the rows, by name or in order. They need not sum to 1. A source with a
            weight of 0 gives no rows.
        length: The rows in an epoch. By default, as many as it takes for every source to give all of its own.
        source_key: A key to add, with the name of each row's source.

    >>> import torch
    >>> many, few = {"x": torch.arange(6)}, {"x": torch.tensor([-1, -2])}
    >>> mixed = mix({"many": many, "few": few}, {"many": 2, "few": 1}, source_key="source")
    >>> mixed["x"].tolist(), mixed["source"][:3]
    ([0, -1, 1, 2, -2, 3, 4, -1, 5], ['many', 'few', 'many'])
    """
    sources = _opened(datasets)
    shares = _shares(sources, weights)
    length = None if length is None else Checks("mix", bits=48).integer("length", length, 1)
    key = None if source_key is None else as_key(source_key)
    taken = None if key is None else clash(key, next(iter(sources.values())).specs)
    if taken is not None:
        raise SchemaError(f"mix: the sources have the key {key_name(taken)} already. Choose another source_key=")
    mixture = Mixture(sources, shares, length, key)
    for doubt in mixture.inner.doubts:
        warn_user(doubt.message)
    return Dataset(mixture)


def _opened(datasets: Any) -> dict[str, Source]:
    named = {str(at): data for at, data in enumerate(datasets)} if isinstance(datasets, list | tuple) else datasets
    if not (isinstance(named, Mapping) and named and all(isinstance(name, str) for name in named)):
        raise PlanError(f"mix: datasets must be a dict of names and datasets, or a list, not {repr(datasets)[:60]}")
    sources = {}
    for name, data in named.items():
        try:
            sources[name] = source_of(opening.open(data))
        except Exception as error:
            error.add_note(f"This is about source {quote(name)} of mix.")
            raise
        if not len(sources[name]):
            raise PlanError(f"mix: source {quote(name)} has no rows. Leave it out")
    return sources


def _shares(sources: Mapping[str, Source], weights: Any) -> list[float]:
    """The weights in the order of the sources, scaled to a sum of 1."""
    names = ", ".join(map(quote, sources))
    if not isinstance(weights, Mapping):
        listed = list(weights) if isinstance(weights, Iterable) and not isinstance(weights, Set) else []
        if len(listed) != len(sources):
            raise _check.refusal("weights", f"a dict or a list with a number for each of the sources {names}", weights)
        weights = dict(zip(sources, listed, strict=True))
    for name in weights:
        if name not in sources:
            shown = quote(name) if isinstance(name, str) else f"the {type(name).__name__} {name!r}"
            raise PlanError(f"mix: there is a weight for {shown}, but the sources are {names}")
    for name in sources:
        if name not in weights:
            raise PlanError(f"mix: source {quote(name)} has no weight. Give it one, which may be 0")
    numbers = [_check.number(f"the weight of source {quote(name)}", weights[name], math.inf) for name in sources]
    if not any(numbers):
        raise PlanError(f"mix: the weights of {names} are all 0, so no row can be drawn")
    largest = max(numbers)
    total = math.fsum(number / largest for number in numbers)
    shares = [number / largest / total for number in numbers]
    for (name, source), share in zip(sources.items(), shares, strict=True):
        if 0 < share * MOST_PLACES < len(source):
            raise PlanError(f"mix: the weight of source {quote(name)} is too small ever to give its rows. Make it 0")
    return shares
