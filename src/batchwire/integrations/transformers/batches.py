"""A loader's batches as `Trainer` wants them: dicts of a model's arguments, with rows on every rank."""

import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from accelerate.utils import recursively_apply
from tensordict import TensorDictBase
from tensordict.utils import is_non_tensor

from batchwire.collectives import td_all_gather, td_broadcast
from batchwire.errors import PlanError
from batchwire.integrations.accelerate import prepare
from batchwire.loading.loader import Loader, next_epoch_of, request_of
from batchwire.native.segments import NO_LOSS
from batchwire.stages.sequences import PadSequences


class Filler(dict[str, Any]):
    """Another rank's inputs, for a step in which this rank has no rows. The model's results on them are not used."""

    def without_loss(self) -> dict[str, Any]:
        return {**self, **{key: torch.tensor([NO_LOSS]) for key in ("labels", "shift_labels") if key in self}}


class Batches:
    """A loader's batches as a model's arguments, with the members that `Trainer` and Accelerate look for."""

    remainder, end_of_dataloader = -1, False
    looks_ahead = False
    """Whether to keep `end_of_dataloader` right. In training, that would move the loader's state a batch too far."""

    def __init__(self, loader: Loader, trainer: Any) -> None:
        collator = trainer.data_collator
        if (
            collator is not transformers.default_data_collator
            and type(collator) is not transformers.DataCollatorWithPadding
        ):
            raise PlanError("a Loader makes its batches without a data_collator. Do its work in a PerBatch stage")
        for stage in request_of(loader).stages:
            if isinstance(stage, PadSequences) and stage.side == "left" and stage.keeps_lengths:
                raise PlanError('Trainer takes a key with a "_length" to be padded on the right. Leave lengths= off')
        self.loader, self.dataset, self._trainer = prepare(trainer.accelerator, loader), loader.dataset, trainer
        self.rows = 0
        """The rows of the latest batch that count."""
        self._resumed_epoch: int | None = None
        self._epochs_ahead = 0
        self._state_to_align: Any = None

    def __len__(self) -> int:
        return len(self.loader)

    def resume(self, state: Any, saved_steps: int | None) -> None:
        """Loads the loader's state. `saved_steps` is the length that a mixture's epoch had when that was saved."""
        self.loader.load_state_dict(state)
        if saved_steps not in (None, len(self)):
            self._state_to_align = state
            self.align(0)
        self._resumed_epoch = next_epoch_of(self.loader)

    def align(self, steps: int) -> None:
        """Puts a mixture whose epoch has changed in length where `Trainer` reckons it to be in that epoch.

        Its sources go on where they were, whatever the position.
        """
        state = self._state_to_align
        if state is not None:
            self.loader.load_state_dict(state | {"position": steps * state["global_batch"]})

    def set_epoch(self, epoch: int) -> None:
        """After a resume the loader's own count holds: `Trainer` cannot tell the epoch of data that has no length."""
        if self._resumed_epoch is not None:
            self._epochs_ahead, self._resumed_epoch = self._resumed_epoch - epoch, None
        self.loader.set_epoch(epoch + self._epochs_ahead)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        if self.looks_ahead:
            pairs: Iterator[tuple[Any, Any]] = itertools.pairwise(itertools.chain(self.loader, [None]))
            batches = ((batch, following is None) for batch, following in pairs)
        else:
            batches = ((batch, False) for batch in self.loader)
        for batch, self.end_of_dataloader in batches:
            self.rows = len(batch)
            counts = td_all_gather(torch.tensor(self.rows, device="cpu"))
            if not counts.all():
                fullest = int(counts.argmax())
                filler = td_broadcast(batch if fullest == self._trainer.args.process_index else None, src=fullest)
            yield self._inputs(batch) if self.rows else Filler(self._inputs(filler))

    def _inputs(self, batch: Any) -> dict[str, Any]:
        """Does what transformers' default collators do: names the labels, pads, and leaves unused keys out."""
        trainer = self._trainer
        inputs = _plain(batch)
        for suffix in ("", "_length"):
            for name in ("label", "label_ids"):
                if name + suffix in inputs and "labels" + suffix not in inputs and name not in trainer.label_names:
                    inputs["labels" + suffix] = inputs.pop(name + suffix)
        model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
        model = model.get_base_model() if hasattr(model, "get_base_model") else model  # PEFT's takes **kwargs.
        taken = {*inspect.signature(model.forward).parameters, *trainer.label_names, "labels"}
        if "labels_length" in inputs:
            labels = inputs["labels"] if inputs["labels"].is_floating_point() else inputs["labels"].long()
            inputs["labels"] = labels.masked_fill(_padding(labels, inputs["labels_length"]), NO_LOSS)
        if "input_ids_length" in inputs:
            tokens, pad = inputs["input_ids"].long(), getattr(getattr(model, "config", None), "pad_token_id", None)
            padding = _padding(tokens, inputs["input_ids_length"])
            inputs["input_ids"] = tokens if pad is None else tokens.masked_fill(padding, pad)
            # With a mask, documents that are told apart by their positions would attend to each other.
            if "attention_mask" in taken and "position_ids" not in inputs:
                inputs.setdefault("attention_mask", (~padding).long())
        return {key: inputs[key] for key in inputs if key in taken or not trainer.args.remove_unused_columns}

    def gather(self, values: Any) -> Any:
        """Joins the ranks' results of one step, in the order of their rows."""
        # The ranks of one replica of the model have the same rows, so only the first of them gives its results.
        ranks_per_replica = self._trainer.args.world_size // self.loader.sampler.num_replicas
        gives = self.rows > 0 and self._trainer.args.process_index % max(ranks_per_replica, 1) == 0
        rows = recursively_apply(lambda tensor: torch.atleast_1d(tensor)[: None if gives else 0], values)
        return td_all_gather(rows, mode="cat")


def _plain(batch: TensorDictBase) -> dict[str, Any]:
    """The batch as nested dicts, with lists of Python values."""
    return {
        key: value.tolist() if is_non_tensor(value) else _plain(value) if isinstance(value, TensorDictBase) else value
        for key, value in batch.items()
    }


def _padding(padded: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    """True where a ragged key was padded."""
    places = torch.arange(padded.shape[1], device=padded.device)
    return (places >= lengths[:, None]).view(*padded.shape[:2], *[1] * (padded.ndim - 2))
