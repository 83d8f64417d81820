"""The course of one write on one rank: settle the keys, pack the parts, commit."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm

from batchwire.data.class_names import Names, longest_names, names_in
from batchwire.data.dataset import Dataset
from batchwire.data.sources.packed import PackedSource
from batchwire.data.store.base import Destination
from batchwire.data.store.joining import appended_names
from batchwire.data.store.local import LocalDestination
from batchwire.data.store.manifest import INDEXED_VERSION, PLAIN_VERSION, Manifest
from batchwire.data.store.parts import PART_BYTES
from batchwire.data.store.transaction import Mode, Transaction, begin
from batchwire.data.writing.feed import Feed
from batchwire.data.writing.packer import Model, Packer, Refusal
from batchwire.data.writing.sharing import commit_together, common_model
from batchwire.data.writing.skipping import Skipped
from batchwire.data.writing.team import Team
from batchwire.dtypes import dtype_name
from batchwire.errors import FormatError, SchemaError, warn_user
from batchwire.fields.base import Field
from batchwire.fields.image import Image
from batchwire.schema import Key, key_name, quote


@dataclasses.dataclass(frozen=True)
class Job:
    """The settings of a write that hold for all of its passes."""

    team: Team
    skipped: Skipped
    part_size: int
    workers: int
    progress: bool

    def run(self, destination: Destination, mode: Mode, feed: Feed, fields: dict[Key, Field], seed: int | None) -> None:
        """Writes this rank's samples, and commits with the others. With a seed, a second pass shuffles the rows."""
        transaction, written = None, None
        try:
            with begin(destination, mode, self.part_size) as transaction:
                model, found = None, transaction.found if mode == "append" else None
                if found is not None:
                    model = Model(f"in {quote(destination.name)}", found.specs)
                    fields = {**_image_fields(found, destination), **fields}
                    feed.expect_keys(found.specs)
                    feed.expect_arrays(key for key, spec in found.specs.items() if spec.kind != "image")
                if seed is None:
                    written = self._pack(transaction, feed, fields, model, "Packing", found)
                else:
                    written = self._pack_twice(transaction, feed, fields, model, seed, found)
                self.skipped.report()
                if not self.team.decide(bool(written.parts), any):
                    first = "".join(f". All were left out, the first as {why}" for why in self.skipped.reasons[:1])
                    raise SchemaError(f"there are no samples to write{first}")
                commit_together(self.team, transaction, written)
        except Exception:
            # A rank that is lost after the commit has not undone it.
            if not (
                self.team.stopped and transaction and transaction.offered and written and _lists(destination, written)
            ):
                raise

    def _pack(
        self,
        transaction: Transaction,
        feed: Feed,
        fields: dict[Key, Field],
        model: Model | None,
        title: str,
        found: Manifest | None = None,
    ) -> Manifest:
        """Writes the parts, and returns a manifest of them. `found` is the dataset that is appended to."""

        def refuse(error: Refusal) -> None:
            self.skipped.add(error)
            self.team.watch()
            bar.update()

        total = len(feed.positions) if feed.indexed else feed.length
        title += f" on {self.team.name(0)}" if self.team.size > 1 else ""
        with tqdm(total=total, desc=title, unit=" samples", disable=not self.progress or self.team.rank > 0) as bar:
            packer = Packer(feed, fields, refuse)
            packer.prime(model)
            names = feed.names
            if self.team.size > 1:
                names = _common_names(self.team, names)
                common = common_model(self.team, packer.specs)
                packer.prime(model or common)
            for message in _doubts(feed, fields, names, model, found):
                warn_user(message)
            with packer.batches(self.workers) as batches:
                for rows in batches:
                    transaction.parts.add(rows)
                    self.team.watch()
                    bar.update(len(rows))
        parts, version = transaction.parts.finish(), INDEXED_VERSION if packer.has_seek_indexes else PLAIN_VERSION
        return Manifest(packer.specs, parts, names.classes, _settings(fields), names.by_key, version)

    def _pack_twice(
        self,
        transaction: Transaction,
        feed: Feed,
        fields: dict[Key, Field],
        model: Model | None,
        seed: int,
        found: Manifest | None,
    ) -> Manifest:
        """Shuffles samples that come only in order, by packing them into a scratch folder first."""
        with transaction.destination.scratch() as folder:
            with begin(LocalDestination(folder), "create", PART_BYTES) as draft:
                first = self._pack(draft, feed, fields, model, "Packing", found)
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


def _image_fields(found: Manifest, destination: Destination) -> dict[Key, Field]:
    """The image fields that a dataset was written with, so that an append encodes its images alike."""
    fields: dict[Key, Field] = {}
    for key, arguments in found.settings.items():
        try:
            fields[key] = Image(**arguments)
        except (TypeError, SchemaError) as error:
            raise FormatError(
                f"{quote(destination.name)}: the settings of {key_name(key)} are damaged: {error}"
            ) from None
    return fields


def _common_names(team: Team, names: Names) -> Names:
    """The names that any rank has, also one without samples. Those of a rank that has none are taken to be the same."""

    def as_json(names: Names) -> Any:
        return [names.classes, list(names.by_key.items())]

    def parsed(document: Any) -> Names:
        return Names(document[0], {tuple(key): classes for key, classes in document[1]})

    def choose(ranks: list[Any]) -> Any:
        return as_json(longest_names({f"on {team.name(rank)}": parsed(one) for rank, one in enumerate(ranks)}))

    return parsed(team.decide(as_json(names), choose))


def _doubts(
    feed: Feed, fields: Mapping[Key, Field], names: Names, model: Model | None, found: Manifest | None
) -> list[str]:
    """What to warn of before the rows are packed. Raises if the names contradict those of the dataset appended to."""
    settled = {*fields, *(model.specs if model else ())}
    messages = [doubt.message for doubt in feed.doubts if not (doubt.is_about_field and doubt.key in settled)]
    if found is None or model is None:
        return messages
    kept = appended_names({model.place: names_in(found), "in the new samples": names})
    dropped = [f" of {key_name(key)}" for key in names.by_key if key not in kept.by_key]
    if dropped or (names.classes is not None and kept.classes is None):
        messages.append(
            f"the labels{''.join(dropped[:1])} {model.place} have no names, so those of the new samples cannot be "
            "checked, and are not kept. To name them, pack the dataset again after opening it with classes="
        )
    return messages


def _lists(destination: Destination, written: Manifest) -> bool:
    """Whether the published manifest lists the parts that this rank wrote."""
    current = destination.manifest()
    return bool(written.parts) and current is not None and written.parts[0] in current.parts
