"""What the ranks of one write must agree on, and how their parts become one commit."""

import hashlib
from typing import Any

from batchwire.data.store.blocks import record_batch
from batchwire.data.store.joining import joined
from batchwire.data.store.manifest import Manifest
from batchwire.data.store.transaction import Transaction
from batchwire.data.writing.feed import Feed
from batchwire.data.writing.packer import Model
from batchwire.data.writing.team import Team
from batchwire.errors import MismatchError, SchemaError
from batchwire.fields.base import Field
from batchwire.fields.encoder import SampleEncoder
from batchwire.fields.table import entry_of, layout_of, spec_of_entry
from batchwire.schema import Key, Spec


def require_same_samples(team: Team, feed: Feed, fields: dict[Key, Field]) -> None:
    """Refuses ranks whose samples differ. Each takes only a share of its samples, so the rest would be lost."""
    fix = "If each rank has samples of its own, pass sharded=True"
    if not feed.indexed:
        raise TypeError(f"with group=, samples need a length and an index, so that each rank can take its share. {fix}")

    def compare(digests: list[str]) -> None:
        rank = next((rank for rank, digest in enumerate(digests) if digest != digests[0]), None)
        if rank is not None:
            raise MismatchError(f"write: the samples on {team.name(rank)} are not those on {team.name(0)}. {fix}")

    team.decide(_digest(feed, fields), compare)


def common_model(team: Team, specs: dict[Key, Spec]) -> Model | None:
    """The keys on the first rank that has a sample, as one process would have taken them from the first of all."""

    def first(ranks: list[Any]) -> Any:
        return next(([rank, entries] for rank, entries in enumerate(ranks) if entries), None)

    # No picture has been measured yet, and an entry must have a size.
    entries = [entry_of(key, spec.sized((1, 1)) if layout_of(spec).has_size else spec) for key, spec in specs.items()]
    chosen = team.decide(entries, first)
    if chosen is None:
        return None
    return Model(f"on {team.name(chosen[0])}", {tuple(entry["key"]): spec_of_entry(entry) for entry in chosen[1]})


def commit_together(team: Team, transaction: Transaction, written: Manifest) -> None:
    """Commits the parts of all ranks, which must have finished. After this call, no failure removes a rank's parts."""

    def commit(texts: list[str | None]) -> None:
        shares = {f"on {team.name(rank)}": text for rank, text in enumerate(texts)}
        transaction.commit(joined({at: Manifest.parse(text.encode(), at) for at, text in shares.items() if text}))

    transaction.offered = True
    team.decide(written.to_bytes().decode() if written.parts else None, commit)


def _digest(feed: Feed, fields: dict[Key, Field]) -> str:
    """Hashes the length, a source's fingerprint, and the first, middle and last sample if they need no download."""
    length = feed.length or 0
    digest = hashlib.sha256(str(length).encode())
    if feed.source is not None and not feed.source.runs_python:
        digest.update(feed.source.fingerprint().encode())  # That of a `Subset` does not cover the data in it.
        if feed.source.read_ahead.parts() is not None:
            return digest.hexdigest()
    for _, sample in map(feed.fetch, (0, length // 2, length - 1) if length else ()):
        if isinstance(sample, dict):
            try:
                encoder = SampleEncoder(dict(sorted(sample.items(), key=lambda item: item[0])), fields)
                digest.update(record_batch(encoder.columns([encoder.capture(sample)])).serialize())
            except SchemaError:
                digest.update(b"refused")  # The rank whose share it is reports it.
    return digest.hexdigest()
