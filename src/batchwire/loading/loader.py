"""`batchwire.Loader`, which makes the engine look like a `DataLoader` to users and frameworks."""

import contextlib
import dataclasses
import sys
from collections.abc import Generator, Iterable, Mapping
from typing import Any, Literal, Self

import torch
from tensordict import TensorDict
from torch.utils.data import DataLoader

from batchwire.arguments import integer
from batchwire.errors import MismatchError
from batchwire.loading import arguments as check
from batchwire.loading import samplers
from batchwire.loading.engine import Engine
from batchwire.loading.frameworks import (
    Recipe,
    RowBatches,
    RowSampler,
    forwarded,
    forwarders,
    rebuildable,
    refuse_to_collate,
)
from batchwire.loading.planning.plan import DTypes, Request
from batchwire.loading.planning.report import PlanReport
from batchwire.loading.replicas import FollowsReplicas, ReplicaSharding, state_left_by_trainer, trainer_is_ahead
from batchwire.loading.runtime.stats import Stats
from batchwire.loading.sampling.indexed import IndexedSampler
from batchwire.loading.sampling.order import OrderFunction
from batchwire.loading.sampling.streaming import StreamSampler
from batchwire.schema import as_keys
from batchwire.stages.base import Keys, Stage
from batchwire.threads import thread_count


class Loader(FollowsReplicas, DataLoader[TensorDict]):
    """Yields TensorDicts of batch size `[batch_size]`. Each loop over it is the next epoch.

    A batch is yours: it is never overwritten. A sample's values depend on the seed, the epoch and its position
    in the epoch's order, and on nothing else, such as the number of workers or ranks.

    Args:
        dataset: Anything that `batchwire.open` or `batchwire.stream` takes or returns. Or a `ReplayBuffer`, whose
            samples are drawn three batches ahead, and without end.
        batch_size: Samples in a batch, on each rank. With `max_tokens`, the most samples, if it is given.
        shuffle: Whether each epoch has a new random order. `"quasi"` is for data larger than memory: it reads long
            runs of rows ahead, and mixes them within a window. That order depends on the world and batch size.
        max_tokens: Fills each batch up to this many rows times the longest row, padding included, for every ragged key.
            With `shuffle=True` a batch has rows of like length, and without it the next rows in order.
        stages: What to do to each sample, from `batchwire.stages`. An impossible list is refused here.
        device: Where batches arrive. By default the CPU, whatever torch's default device.
        dtype: Casts the floating leaves, boxes aside, after the stages; or `{key: dtype}`.
        num_workers: Threads. By default this rank's share of the cores; 0 works in the calling thread.
        processes: Worker processes for your own `__getitem__`, iterator and `PerSample`. In them, the global generators
            of Python, NumPy and torch are seeded for each sample. By default there are none.
        persistent_workers: Whether the processes outlast a loop. They then miss later changes to your dataset.
        multiprocessing_context: How they start, such as `"spawn"`. By default as `multiprocessing` is set to.
        drop_last: Whether to leave out a last step that is not full. If not, every sample comes exactly once
            over all ranks, and all ranks take the same number of steps.
        seed: Fixes the order and the stages' draws. It must be the same on all ranks.
        shard: Whose share to load. `"auto"`: that of this rank in the default process group, looked up when a
            loop starts, or of its replica of the model under a framework that splits one. Or `None` for all of the
            data, `(rank, world_size)`, a process group or a 1-D mesh.
        return_index: Whether to add the key `"index"`, with each sample's row.
        keys: The keys to load, in this order. By default all.
        indices: The rows to load. By default all.
        weights: One for each row, or each of `indices`. An epoch then draws as many samples, with replacement.
        order: Your own `order(epoch, rng)`, which returns the epoch's rows; `rng` is a NumPy generator.
        window_bytes: How much stored data each rank holds at a time with `shuffle="quasi"`, or fetches ahead from
            object storage. More mixes better. By default 1 GiB, or for a URL what suits its cache.
        memory_format: `torch.channels_last` for images in that format.

    >>> data = TensorDict({"x": torch.arange(5.0), "y": torch.arange(5)}, [5])
    >>> [batch["y"].tolist() for batch in Loader(data, batch_size=2)]
    [[0, 1], [2, 3], [4]]
    """

    # Accelerate then passes the loader through, rather than shard it again, and saves its state.
    _is_accelerate_prepared = True
    use_stateful_dataloader = True

    @rebuildable
    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = check.ONE_ROW,
        shuffle: bool | Literal["quasi"] = False,
        *,
        max_tokens: int | None = None,
        stages: Iterable[Stage] = (),
        device: torch.device | str | int | None = None,
        dtype: DTypes = None,
        num_workers: int | None = None,
        processes: int | None = None,
        persistent_workers: bool = False,
        multiprocessing_context: Any = None,
        drop_last: bool = False,
        seed: int = 0,
        shard: Any = "auto",
        return_index: bool = False,
        keys: Keys = None,
        indices: Any = None,
        weights: Any = None,
        order: OrderFunction | None = None,
        window_bytes: int | None = None,
        memory_format: torch.memory_format = torch.contiguous_format,
        **unknown: Any,
    ) -> None:
        check.refuse_unknown(unknown)
        stages, keys = check.as_stages(stages), None if keys is None else as_keys(keys)
        (batch_size, max_tokens), seed = check.as_sizes(batch_size, max_tokens), integer("seed", seed)
        self._processes = check.as_processes(processes, multiprocessing_context, persistent_workers)
        self._sharding = ReplicaSharding(shard)
        self._sharding.shard()  # Checks the argument.

        dataset, orders = samplers.opened(dataset, keys), (indices, weights, order, window_bytes)
        given = samplers.Sampling(dataset, batch_size, max_tokens, shuffle, bool(drop_last), seed, *orders, num_workers)
        request = Request(stages, keys, return_index, memory_format, max_tokens=max_tokens)
        self._sampler = samplers.sampler_for(given, request, self._sharding, self._processes)
        self._recipe = Recipe(
            given._asdict()
            | {"shard": shard, "processes": processes, "persistent_workers": persistent_workers}
            | {"multiprocessing_context": multiprocessing_context},
            request.placed(check.as_device(self._sampler.device if device is None else device), dtype),
        )

        sampler, batch_size = RowSampler(self._sampler, self._recipe), batch_size or self._sampler.largest_batch
        super().__init__(dataset, batch_size, sampler=sampler, collate_fn=refuse_to_collate, drop_last=drop_last)
        vars(self)["batch_sampler"] = RowBatches(sampler, batch_size, drop_last)
        self.num_workers = thread_count(num_workers)
        self._start_up()

    def _start_up(self) -> None:
        """Makes the parts that are not pickled."""
        threads = self._recipe.arguments["num_workers"]
        self._engine = Engine(self._sampler.source, self._sampler, self._recipe.request, threads, self._processes)
        self.plan = PlanReport(self._engine.plan, has_processes=self._processes.number > 0)
        vars(self).update(forwarders(self))

    def __repr__(self) -> str:
        request, arguments = self._recipe.request, self._recipe.arguments
        shown = {name: arguments[name] for name in ("batch_size", "max_tokens", "shuffle")}
        shown |= {"stages": request.stages, "processes": self._processes.number}
        shown |= {"drop_last": self.drop_last, "seed": arguments["seed"]}
        shown |= {"device": request.device.type != "cpu" and str(request.device)}
        options = "".join(f", {name}={value!r}" for name, value in shown.items() if value)
        return f"{type(self).__name__}({self.dataset!r}{options}) -> {self.plan.schema}"

    def __len__(self) -> int:
        """The steps of a whole epoch, also after a resume. A stream of unknown length raises a `TypeError`."""
        return len(self._sampler.schedule())

    def __iter__(self) -> Generator[TensorDict, None, None]:  # type: ignore[override]
        # A generator, so the epoch is chosen at the first `next`: Trainer calls `iter` long before.
        left = state_left_by_trainer(self, sys._getframe().f_back)
        if isinstance(self._sampler, IndexedSampler) and self._sampler.has_lost_progress(left):
            raise MismatchError(
                "Trainer has not loaded the loader's state, as it never does at an epoch's end, so the mixture would "
                "repeat or skip rows. Pass Trainer callbacks=[batchwire.integrations.lightning.ExactResume()]"
            )
        if isinstance(self.batch_sampler, RowBatches):
            yield from self._engine.loop()
            return
        # Trainer.predict learns each batch's rows by watching its own batch sampler being read.
        watched = iter(() if self.batch_sampler is None else self.batch_sampler)
        with contextlib.closing(self._engine.loop()) as batches:
            for batch in batches:
                next(watched, None)
                yield batch

    @forwarded
    def peek(self) -> TensorDict:
        """The batch that the next loop would start with. It changes no state, so one rank alone may call it."""
        return self._engine.peek()

    @forwarded
    def stats(self) -> Stats:
        """Where the time of the current or latest loop went: each step of the plan, and how long the loop waited."""
        return self._engine.clock.stats()

    @forwarded
    def set_epoch(self, epoch: int) -> None:
        """Makes the next loop this epoch. After `load_state_dict`, the state's own epoch keeps its position."""
        self._sampler.set_epoch(epoch)

    @forwarded
    def set_stages(self, stages: Iterable[Stage]) -> None:
        """Replaces the stages from the next loop on. The epoch and the position stay as they are."""
        stages = check.as_stages(stages)
        samplers.check_new_stages(self._sampler, stages)
        replan(self, dataclasses.replace(self._recipe.request, stages=stages))

    @forwarded
    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch delivered, as a small dict of JSON values, equal on all ranks.

        A stream that has a `state_dict` of its own adds that, and one that splits itself adds its rank's place.
        """
        if isinstance(self._sampler, StreamSampler):
            return self._sampler.state_dict(before_latest=trainer_is_ahead(sys._getframe(1)))
        return self._sampler.state_dict()

    @forwarded
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next loop go on from `state`, at any world size and batch size.

        Raises `MismatchError` for the state of another dataset, order, token budget or seed. A mixture's weights may
        differ, and it may have more sources.
        """
        self._sampler.load_state_dict(state)

    @forwarded
    def to(self, target: Any = None, dtype: DTypes = None, *, device: Any = None) -> Self:
        """Sets the device, the floating dtype, or both to a model's, from the next loop on. Returns the loader.

        >>> loader = Loader(TensorDict({"x": torch.zeros(4)}, [4]), 4)
        >>> loader.to(torch.nn.Linear(1, 1, dtype=torch.float64)).peek()["x"].dtype
        torch.float64
        """
        if isinstance(target, torch.nn.Module):
            target, followed = check.placement_of(target)
            dtype = followed if dtype is None else dtype
        elif check.is_dtype(target):
            target, dtype = None, target
        request = self._recipe.request
        device = next(given for given in (device, target, request.device) if given is not None)
        replan(self, request.placed(check.as_device(device), dtype))
        return self

    def __getstate__(self) -> dict[str, Any]:
        remade = {"_engine", "plan", *forwarders(self)}
        return {name: value for name, value in vars(self).items() if name not in remade}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_up()


def request_of(loader: Loader) -> Request:
    """Returns the arguments that shape a loader's batches, as they stand."""
    return loader._recipe.request


def replan(loader: Loader, request: Request) -> None:
    """Gives a loader other arguments for its batches, from the next loop on."""
    loader._engine.replan(request)
    loader._recipe.request = request
    loader.plan._plan = loader._engine.plan  # In place, since Fabric's wrapper holds the same report.


def next_epoch_of(loader: Loader) -> int:
    """Returns the epoch of a loader's next loop."""
    return loader._sampler.next_start().epoch
