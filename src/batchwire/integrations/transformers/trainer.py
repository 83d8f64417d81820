"""The `Trainer` itself. The stock one resumes through a loader of its own making, and gathers as if ranks were even."""

import contextlib
import copy
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

from batchwire.collectives import td_all_gather
from batchwire.errors import FormatError, MismatchError, PlanError, quote
from batchwire.integrations.transformers.batches import Batches, Filler
from batchwire.loading.loader import Loader

_VERSION = 1
"""Of the file that each rank adds to a checkpoint."""

_START_ANEW = "To start the epoch anew, set ignore_data_skip=True"


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """A `Trainer` whose `train_dataset` and `eval_dataset`, and the argument of `predict`, may each be a `Loader`.

    The loader sets the batch size, the order and the seed, and each checkpoint holds its state. Any other dataset is
    treated as by transformers' own `Trainer`. The arguments and methods are that class's, and change as it does.
    """

    _checkpoint: str | None = None
    _evaluating: Batches | None = None

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        """Trains as `transformers.Trainer.train` does. A checkpoint resumes at the very next batch."""
        given = resume_from_checkpoint
        self._checkpoint = get_last_checkpoint(self.args.output_dir) if given is True else given or None
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def get_train_dataloader(self) -> Any:
        if not isinstance(self.train_dataset, Loader):
            return super().get_train_dataloader()
        if self.args.auto_find_batch_size:
            raise PlanError("a Loader has a batch size of its own. Leave auto_find_batch_size off")
        batches = Batches(self.train_dataset, self)
        if self._checkpoint is not None and not self.args.ignore_data_skip:
            saved = self._saved(Path(self._checkpoint))
            batches.resume(saved["loader"], saved.get("steps"))
        self._checkpoint = None
        return batches

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if not isinstance(dataloader, Batches):
            return super().get_resumed_dataloader(dataloader, num_batches)
        dataloader.align(num_batches)
        return dataloader

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        data = self.eval_dataset[data] if isinstance(data, str) else data
        return Batches(data, self) if isinstance(data, Loader) else super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        is_loader = isinstance(test_dataset, Loader)
        return Batches(test_dataset, self) if is_loader else super().get_test_dataloader(test_dataset)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Saves the model and, for a checkpoint, the loader's state. Every rank calls it before the rest is saved."""
        super().save_model(output_dir, _internal_call)
        if _internal_call and output_dir and self.is_in_train and isinstance(self.train_dataset, Loader):
            Path(output_dir).mkdir(parents=True, exist_ok=True)
            state = self.train_dataset.state_dict()
            saved = {"version": _VERSION, "sizes": self._sizes(), "loader": state}
            if "sources" in state:  # Under other weights, a mixture's epoch may have another length.
                saved["steps"] = len(self.train_dataset)
            torch.save(saved, self._state_file(Path(output_dir)))

    def _state_file(self, checkpoint: Path) -> Path:
        return checkpoint / f"loader_state_{self.args.process_index}.pt"

    def _sizes(self) -> dict[str, int]:
        """What `Trainer` counts its epochs by."""
        return {
            "batch size": self.train_dataset.batch_size,
            "number of ranks": self.args.world_size,
            "gradient_accumulation_steps": self.args.gradient_accumulation_steps,
        }

    def _saved(self, checkpoint: Path) -> Any:
        """Returns what `save_model` wrote for this rank, or raises if this run cannot go on from it."""
        file = self._state_file(checkpoint)
        saved = torch.load(file, "cpu", weights_only=True) if file.exists() else None
        # A rank that the saved run lacked has no file. All ranks must raise, or the others would wait for it.
        if not td_all_gather(torch.tensor(saved is not None, device="cpu")).all() or saved is None:
            raise MismatchError(f"{quote(checkpoint)} was not saved with a Loader on as many ranks. {_START_ANEW}")
        if saved.get("version") != _VERSION:
            found = f"{quote(file)} is of version {saved.get('version')!r}, and this release reads version {_VERSION}"
            raise FormatError(f"{found}. Upgrade batchwire. {_START_ANEW}")
        for name, size in self._sizes().items():
            if saved["sizes"][name] != size:
                found = f"the {name} is {size}, but {saved['sizes'][name]} in {quote(checkpoint)}"
                raise MismatchError(f"{found}, so Trainer would miscount the steps that are left. {_START_ANEW}")
        return saved

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        """Takes the batches of one step, and counts their labels without those of fillers."""
        samples = list(itertools.islice(epoch_iterator, num_batches))
        counted = (inputs.without_loss() if isinstance(inputs, Filler) else inputs for inputs in samples)
        return samples, super().get_batch_samples(counted, num_batches, device)[1]

    def training_step(self, model: torch.nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Any:
        """A filler goes forward and backward, as DDP needs of every rank, but with a loss of zero."""
        if not isinstance(inputs, Filler):
            return super().training_step(model, inputs, num_items_in_batch)
        compute_loss = self.compute_loss  # On the instance, since a subclass's own need not call ours.
        with _replaced(self, compute_loss=lambda *args, **kwargs: compute_loss(*args, **kwargs) * 0):
            return super().training_step(model, inputs, num_items_in_batch)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(dataloader, Batches):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        if self.is_in_train and dataloader.loader is self.train_dataset:
            raise PlanError("evaluating on the training Loader would move its position. Build a second one")
        # Each rank's loss is then the mean of its own batch, and counts once for each of its rows.
        settings = copy.copy(self.args)
        settings.average_tokens_across_devices, settings.per_device_eval_batch_size = False, 1
        dataloader.set_epoch(0)
        dataloader.looks_ahead = True
        with (
            _replaced(self, args=settings, gather_function=dataloader.gather, _evaluating=dataloader),
            _replaced(self.accelerator.gradient_state, dataloader_references=[None, dataloader]),
        ):
            return super().evaluation_loop(dataloader, *args, **kwargs)

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        loss, *outputs = super().prediction_step(*args, **kwargs)
        return (loss if loss is None or self._evaluating is None else loss.repeat(self._evaluating.rows), *outputs)


@contextlib.contextmanager
def _replaced(holder: object, **attributes: object) -> Iterator[None]:
    """Sets attributes for the length of a `with` block."""
    with contextlib.ExitStack() as stack:
        for name, value in attributes.items():
            stack.callback(setattr, holder, name, getattr(holder, name))
            setattr(holder, name, value)
        yield
