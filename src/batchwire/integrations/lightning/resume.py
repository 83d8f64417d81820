"""A callback that corrects the resumes that Trainer gets wrong by itself."""

from typing import Any

import lightning
from lightning.fabric.utilities.data import sized_len

from batchwire.batch import find
from batchwire.loading.loader import Loader
from batchwire.loading.sampling.stream import Stream


class ExactResume(lightning.Callback):
    """Makes `fit(ckpt_path=...)` go on from a `Loader`'s very next sample, in every case.

    Without it, Trainer cuts an epoch short when it resumes at a larger batch size or world size, since it counts
    batches. And it does not load the state in a checkpoint from an epoch's end, so a loader that had looped more often
    than Trainer repeats an order.

    >>> trainer = lightning.Trainer(callbacks=[ExactResume()], logger=False)
    """

    def __init__(self) -> None:
        self._states: list[dict[str, Any]] = []

    def on_load_checkpoint(self, trainer: lightning.Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit":
            self._states = (
                checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {}).get("combined_loader", [])
            )

    def on_train_start(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        states, self._states = self._states, []
        if not states:
            return
        progress = trainer.fit_loop.epoch_loop.batch_progress
        mid_epoch = trainer.fit_loop.restarting and not progress.is_last_batch and progress.current.ready > 0
        loaders = list(find(trainer.train_dataloader, object).values())
        stateful = [
            loader for loader in loaders if hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
        ]
        for loader, state in zip(stateful, states, strict=True):
            if isinstance(loader, Loader):
                loader.load_state_dict(state)
                if state["position"] and not mid_epoch:  # Trainer had left that epoch, as with limit_train_batches.
                    loader.set_epoch(state["epoch"] + 1)
        self._correct_progress(trainer, loaders, mid_epoch)

    @staticmethod
    def _correct_progress(trainer: lightning.Trainer, loaders: list[Any], mid_epoch: bool) -> None:
        """Brings Trainer's own place in the epoch in line with that of the loader."""
        progress = trainer.fit_loop.epoch_loop.batch_progress
        if sized_len(trainer.fit_loop._combined_loader) is None:  # Trainer has fetched ahead, from before the state.
            iter(trainer.fit_loop._data_fetcher or ())
        elif len(loaders) == 1 and isinstance(loaders[0], Loader) and trainer.fit_loop.restarting:
            loader, taken = loaders[0], trainer.num_training_batches
            if mid_epoch and isinstance(loader.dataset, Stream):
                return
            if mid_epoch:  # Trainer ends the epoch at `len(loader)`, so count back from there.
                taken = len(loader) - sum(1 for _ in loader.batch_sampler or ())
            if progress.current.ready:
                progress.current.increment_by(int(taken) - progress.current.ready)
