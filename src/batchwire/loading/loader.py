"""`batchwire.Loader`."""

import contextlib
import itertools
import os
import warnings
from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import Any, Literal, Self

import torch
from tensordict import TensorDict
from torch.utils.data import DataLoader

from batchwire.arguments import integer
from batchwire.data import opening
from batchwire.data.dataset import source_of
from batchwire.errors import PlanError
from batchwire.loading import arguments as check
from batchwire.loading.frameworks import (
    Recipe,
    RowBatches,
    RowSampler,
    forwarded,
    forwarders,
    rebuildable,
    refuse_to_collate,
)
from batchwire.loading.planning.plan import DTypes, Request, make_plan
from batchwire.loading.planning.report import PlanReport
from batchwire.loading.replicas import FollowsReplicas
from batchwire.loading.runtime.prefetch import Prefetcher
from batchwire.loading.runtime.stats import Clock, Stats
from batchwire.loading.runtime.transfer import Transfer
from batchwire.loading.sampling.agreement import Agreement
from batchwire.loading.sampling.cursor import Cursor, Place
from batchwire.loading.sampling.order import Order, OrderFunction
from batchwire.loading.sampling.quasi import QuasiOrder
from batchwire.loading.sampling.readahead import ReadAhead
from batchwire.loading.sampling.sharding import Schedule, Slice, group_of
from batchwire.schema import as_keys
from batchwire.stages.base import Keys, Stage
from batchwire.threads import thread_count


class Loader(FollowsReplicas, DataLoader[TensorDict]):
    """Yields TensorDicts of batch size `[batch_size]`. Each loop over it is the next epoch.

    A batch is yours: it is never overwritten. A sample's values depend on the seed, the epoch and its position
    in the epoch's order, and on nothing else, such as the number of workers or ranks.

    Args:
        dataset: Anything that `batchwire.open` takes.
        batch_size: Samples in a batch, on each rank.
        shuffle: Whether each epoch has a new random order. `"quasi"` is for data larger than memory: it reads long
            runs of rows ahead, and mixes them within a window. That order depends on the world and batch size.
        stages: What to do to each sample, from `batchwire.stages`. An impossible list is refused here.
        device: Where batches arrive. By default the CPU, whatever torch's default device.
        dtype: Casts the floating leaves, boxes aside, after the stages; or `{key: dtype}`.
        num_workers: Threads. By default this rank's share of the cores; 0 works in the calling thread.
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
        memory_format: `torch.channels_last` for that layout of the images.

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
        batch_size: int = 1,
        shuffle: bool | Literal["quasi"] = False,
        *,
        stages: Iterable[Stage] = (),
        device: torch.device | str | int | None = None,
        dtype: DTypes = None,
        num_workers: int | None = None,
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
        if not isinstance(stages, Iterable):
            raise PlanError(f"stages must be a list, such as [{stages!r}]")
        opened = opening.open(dataset)
        self._source = source_of(opened)
        batch_size = integer("batch_size", batch_size, 1)
        window_bytes = self._source.window_bytes if window_bytes is None else window_bytes
        seed, window_bytes = integer("seed", seed), integer("window_bytes", window_bytes, 1)
        if isinstance(shuffle, str) and shuffle == "quasi":
            check.refuse_with_quasi(weights=weights, order=order)
            rows: Order = QuasiOrder(self._source, seed, indices, window_bytes)
        else:
            rows = Order(len(self._source), shuffle, seed, indices, weights, order)
        self._cursor = Cursor(self._source, rows, batch_size, bool(drop_last), shard)
        self._cursor.schedule()  # Checks `shard`.
        self._recipe = Recipe(
            {"dataset": opened, "batch_size": batch_size, "shuffle": shuffle, "num_workers": num_workers, "seed": seed}
            | {"shard": shard, "indices": indices, "weights": weights, "order": order, "window_bytes": window_bytes},
            Request(list(stages), None if keys is None else as_keys(keys), return_index, memory_format).placed(
                check.as_device(device), dtype
            ),
        )
        self._warned = False

        sampler = RowSampler(self._cursor, self._recipe)
        super().__init__(opened, batch_size, sampler=sampler, collate_fn=refuse_to_collate, drop_last=drop_last)
        vars(self)["batch_sampler"] = RowBatches(sampler, batch_size, drop_last)
        self.num_workers = thread_count(num_workers)
        self._start_up()

    def _start_up(self) -> None:
        """Makes all that is not pickled."""
        self._agreement: Agreement | None = None
        self._clock = Clock()
        self._replan(self._recipe.request)
        vars(self).update(forwarders(self))

    def _replan(self, request: Request) -> None:
        plan = make_plan(self._source, request)
        self._recipe.request = request
        self._prefetcher = Prefetcher(self._source, self._cursor.order, plan, self._cursor.batch_size)
        self._transfer = Transfer(plan)
        self.plan: PlanReport = vars(self).get("plan") or PlanReport(plan)
        self.plan._plan = plan  # In place, since Fabric's wrapper holds the same report.

    def __len__(self) -> int:
        """The steps of a whole epoch, also after a resume."""
        return len(self._cursor.schedule())

    def __iter__(self) -> Generator[TensorDict, None, None]:  # type: ignore[override]
        # A generator, so the epoch is chosen at the first `next`: Trainer calls `iter` long before.
        cursor = self._cursor
        start = cursor.upcoming()
        schedule = cursor.schedule(start.position)
        self._warn_of_empty_batches(schedule)
        checks = self._agree_with_ranks(start, len(schedule))
        # Trainer.predict learns each batch's rows by watching its own batch sampler being read.
        watched = (
            itertools.repeat(None) if isinstance(self.batch_sampler, RowBatches) else iter(self.batch_sampler or ())
        )
        splits, process = cursor.deal(start), os.getpid()
        cursor.begin()
        with self._reading(start, schedule) as (ahead, batches):
            for own, batch in batches:
                next(checks)
                ahead.delivered(own.delivered)
                next(watched, None)
                cursor.advance(Place(start.epoch, own.delivered), splits)
                yield batch
                if os.getpid() != process:
                    raise PlanError("this loop began before a fork, and its threads stayed there. Start a new loop")

    @contextlib.contextmanager
    def _reading(
        self, start: Place, schedule: Schedule
    ) -> Iterator[tuple[ReadAhead, Iterator[tuple[Slice, TensorDict]]]]:
        window_bytes = self._recipe.arguments["window_bytes"]
        windows = self._cursor.order.windows(self._source, *start, window_bytes)
        ahead = ReadAhead(self._source, self.plan._plan.sources, windows or (), window_bytes)
        self._clock = clock = Clock()
        batches = self._batches(start.epoch, ahead.ahead_of(schedule), self._workers(), clock)
        # The source hears of the end first, so that it can wake workers that wait for it.
        with contextlib.closing(batches), self._source.looping(scattered=windows is None), ahead.running():
            yield ahead, clock.timing(batches)

    def _workers(self) -> int:
        return thread_count(self._recipe.arguments["num_workers"])

    def _batches(
        self, epoch: int, slices: Iterable[Slice], workers: int, clock: Clock
    ) -> Generator[tuple[Slice, TensorDict], None, None]:
        transfer = self._transfer
        with contextlib.closing(self._prefetcher.batches(epoch, slices, workers, clock)) as filled:
            yield from transfer.deliver(filled, clock)

    def _agree_with_ranks(self, start: Place, steps: int) -> Iterator[None]:
        """Returns the checks to make before each step."""
        cursor = self._cursor
        group = group_of(cursor.shard)
        if group is None or group.size() == 1:
            return itertools.repeat(None)
        if self._agreement is None or self._agreement.group is not group:
            self._agreement = Agreement(group)
        sizes = {"batch size": cursor.batch_size, "drop_last": cursor.drop_last, **cursor.history(start)}
        return self._agreement.begin(start, steps, {**cursor.identity, **sizes}, cursor.is_placed)

    def _warn_of_empty_batches(self, schedule: Schedule) -> None:
        if schedule.has_empty_batches and not self._warned:
            self._warned = True
            warnings.warn(
                f"{schedule.length - schedule.start} samples cannot give each of {schedule.shard.world_size} ranks "
                f"one in each of {len(schedule)} step(s), so some batches have size 0. drop_last=True avoids that.",
                stacklevel=3,
            )

    @forwarded
    def peek(self) -> TensorDict:
        """The batch that the next loop would start with. It changes no state, so one rank alone may call it."""
        start = self._cursor.upcoming()
        self._cursor.deal(start)
        first = itertools.islice(self._cursor.schedule(start.position), 1)
        for _, batch in self._batches(start.epoch, first, 0, Clock()):
            return batch
        raise PlanError("the loader has no batches: it has no rows, or drop_last=True and too few for one step")

    @forwarded
    def stats(self) -> Stats:
        """Where the time of the current or latest loop went: each step of the plan, and how long the loop waited."""
        return self._clock.stats()

    @forwarded
    def set_epoch(self, epoch: int) -> None:
        """Makes the next loop this epoch. After `load_state_dict`, the state's own epoch keeps its position."""
        self._cursor.set_epoch(epoch)

    @forwarded
    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch delivered, as a small dict of JSON values, equal on all ranks."""
        return self._cursor.state_dict()

    @forwarded
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next loop go on from `state`, at any world size and batch size.

        Raises `MismatchError` for the state of another dataset, order or seed.
        """
        self._cursor.load_state_dict(state)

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
        self._replan(request.placed(check.as_device(device), dtype))
        return self

    def __getstate__(self) -> dict[str, Any]:
        remade = {"_agreement", "_clock", "_prefetcher", "_transfer", "plan", *forwarders(self)}
        return {name: value for name, value in vars(self).items() if name not in remade}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_up()
