"""The course of one write on one rank: settle the keys, pack the parts, commit."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm

from batchwire.data.dataset import Dataset
from batchwire.data.kinds.encoder import Field
from batchwire.data.kinds.image import Image
from batchwire.data.readers.packed import PackedSource
from batchwire.data.store.joining import joined_classes
from batchwire.data.store.local import LocalTarget
from batchwire.data.store.manifest import Manifest
from batchwire.data.store.parts import PART_BYTES
from batchwire.data.store.target import Target
from batchwire.data.store.transaction import Mode, Transaction, begin
from batchwire.data.writing.feed import Feed
from batchwire.data.writing.packer import Model, Packer, Refusal
from batchwire.data.writing.sharing import commit_together, common_model
from batchwire.data.writing.skipping import Skipped
from batchwire.data.writing.team import Team
from batchwire.dtypes import dtype_name
from batchwire.errors import FormatError, SchemaError
from batchwire.schema import Key, key_name, quote

_CALLER = 3
"""The stack level, in `run`, of whoever called `write`."""


@dataclasses.dataclass(frozen=True)
class Job:
    team: Team
    skipped: Skipped
    part_size: int
    workers: int
    progress: bool

    def run(self, target: Target, mode: Mode, feed: Feed, fields: dict[Key, Field], seed: int | None) -> None:
        """With a seed, the rows are shuffled in a second pass."""
        transaction, own = None, None
        try:
            with begin(target, mode, self.part_size) as transaction:
                model = None
                if mode == "append" and (found := transaction.found) is not None:
                    model = Model(f"in {quote(target.name)}", found.specs)
                    fields = {**_image_fields(found, target), **fields}
                    _check_classes(found, model.place, feed.classes)
                if seed is None:
                    own = self._pack(transaction, feed, fields, model, "Packing")
                else:
                    own = self._pack_twice(transaction, feed, fields, model, seed)
                self.skipped.report(_CALLER)
                if not self.team.decide(bool(own.parts), any):
                    first = "".join(f". All were left out, the first as {why}" for why in self.skipped.reasons[:1])
                    raise SchemaError(f"there are no samples to write{first}")
                commit_together(self.team, transaction, own)
        except Exception:
            # A rank that is lost after the commit has not undone it.
            if not (self.team.stopped and transaction and transaction.offered and own and _lists(target, own)):
                raise

    def _pack(
        self, transaction: Transaction, feed: Feed, fields: dict[Key, Field], model: Model | None, title: str
    ) -> Manifest:
        def refuse(error: Refusal) -> None:
            self.skipped.add(error)
            self.team.watch()
            bar.update()

        total = len(feed.positions) if feed.indexed else feed.length
        title += f" on {self.team.name(0)}" if self.team.size > 1 else ""
        with tqdm(total=total, desc=title, unit=" samples", disable=not self.progress or self.team.rank > 0) as bar:
            packer = Packer(feed, fields, refuse)
            packer.prime(model)
            if self.team.size > 1:
                common = common_model(self.team, packer.specs, feed.classes)
                packer.prime(model or common)
            with packer.batches(self.workers) as batches:
                for rows in batches:
                    transaction.parts.add(rows)
                    self.team.watch()
                    bar.update(len(rows))
        return Manifest(packer.specs, transaction.parts.finish(), feed.classes, _settings(fields))

    def _pack_twice(
        self, transaction: Transaction, feed: Feed, fields: dict[Key, Field], model: Model | None, seed: int
    ) -> Manifest:
        with transaction.target.scratch() as folder:
            with begin(LocalTarget(folder), "create", PART_BYTES) as draft:
                first = self._pack(draft, feed, fields, model, "Packing")
                if not first.parts:
                    return first
                draft.commit(first)
            again = Feed(Dataset(PackedSource(folder)), None, {})
            again.select(0, 1, seed)
            return dataclasses.replace(self._pack(transaction, again, {}, None, "Shuffling"), settings=first.settings)


def _settings(fields: Mapping[Key, Field]) -> dict[Key, dict[str, Any]]:
    """The arguments of image fields that are not the default."""
    changed = {
        key: {name: _plain(value) for name, value in vars(field).items() if value != getattr(Image(), name)}
        for key, field in fields.items()
        if isinstance(field, Image)
    }
    return {key: arguments for key, arguments in changed.items() if arguments}


def _plain(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return dtype_name(value)
    return value.item() if isinstance(value, np.generic) else value


def _image_fields(found: Manifest, target: Target) -> dict[Key, Field]:
    fields: dict[Key, Field] = {}
    for key, arguments in found.settings.items():
        try:
            fields[key] = Image(**arguments)
        except (TypeError, SchemaError) as error:
            raise FormatError(f"{quote(target.name)}: the settings of {key_name(key)} are damaged: {error}") from None
    return fields


def _check_classes(found: Manifest, place: str, classes: list[str] | None) -> None:
    joined_classes({place: found.classes, "in the new samples": classes})
    if found.classes is None and classes is not None:
        warnings.warn(
            f"the labels {place} have no names, so those of the new samples cannot be checked, and are not kept",
            stacklevel=_CALLER + 1,
        )


def _lists(target: Target, own: Manifest) -> bool:
    current = target.manifest()
    return bool(own.parts) and current is not None and own.parts[0] in current.parts
