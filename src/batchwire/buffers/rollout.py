"""`batchwire.RolloutBuffer`. Its pickles name this module and the attributes, so those keep their names."""

import copy
import itertools
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from batchwire.arguments import integer
from batchwire.batch import CPU
from batchwire.buffers.columns import DONE, FLAGS, MASK, TERMINATED, TRUNCATED, Columns, Tensors, leaves_of, one_step
from batchwire.buffers.processes import SentByValue
from batchwire.buffers.steps import many_steps
from batchwire.buffers.tensors import as_mask, spread
from batchwire.buffers.trajectories import before, before_starts, stopping_flags
from batchwire.collectives import td_all_gather
from batchwire.errors import PlanError, SchemaError
from batchwire.native.jit import Ints
from batchwire.rng import rng_key_of
from batchwire.schema import key_name


class RolloutBuffer(SentByValue):
    """Collects `steps` steps of `num_envs` environments for an on-policy update, and deals them out in minibatches.

    The first step fixes the keys, shapes and dtypes. Bad input raises and changes nothing.

    Args:
        steps: The steps of each environment that fill it.
        num_envs: The environments that a step covers.
        device: Where the steps are kept. `None` is the CPU.
        seed: Of the shuffles.

    >>> rollout = RolloutBuffer(steps=4, num_envs=2)
    >>> while not rollout.full:
    ...     rollout.add(TensorDict({"observation": torch.rand(2, 3)}, [2]))
    >>> rollout.data.batch_size, [len(batch) for batch in rollout.minibatches(4, epochs=2)]
    (torch.Size([2, 4]), [4, 4, 4, 4])
    """

    def __init__(
        self, steps: int, num_envs: int = 1, device: torch.device | str | int | None = None, seed: int = 0
    ) -> None:
        self._steps, self._num_envs = integer("steps", steps, 1), integer("num_envs", num_envs, 1)
        self._device = CPU if device is None else torch.device(device)
        self._seed = integer("seed", seed)
        self._shuffles = [0]  # How many there have been. It is in a list, since the result of `gather` shares it.
        self._columns: Columns | None = None
        self.clear()

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        if isinstance(attributes["_shuffles"], itertools.count):  # As the first release pickled it.
            self._shuffles = [next(attributes["_shuffles"])]

    def clear(self) -> None:
        """Starts the next rollout, in new memory: `data` and minibatches that were kept stay as they are."""
        self._leaves: Tensors = {}
        self._data: TensorDict | None = None
        self._added = 0

    @property
    def steps(self) -> int:
        return self._steps

    @property
    def num_envs(self) -> int:
        return self._num_envs

    @property
    def full(self) -> bool:
        return self._added == self._steps

    @property
    def data(self) -> TensorDict:
        """The full rollout, of batch size `[num_envs, steps]`. Keys that are set in it show in the minibatches.

        `("collector", "mask")` is False where an environment took no real step.
        """
        if self._data is None:
            raise PlanError(f"the rollout has {self._added} of its {self._steps} steps. Add steps until it is full")
        return self._data

    def __repr__(self) -> str:
        return f"RolloutBuffer({self._added} of {self._steps} steps, num_envs={self._num_envs})"

    def add(self, step: Any, mask: Any = None) -> None:
        """Copies in one step of batch size `[num_envs]`, from any device. A dict of arrays will do.

        `mask` is bool `[num_envs]`, and False for the environments that took no real step.
        """
        if self.full:
            raise PlanError(f"the rollout has all its {self._steps} steps. Call clear() to start the next")
        self._store(one_step(step, self._num_envs), (self._num_envs,), mask, 1)

    def extend(self, steps: Any, mask: Any = None) -> None:
        """Copies in steps of batch size `[num_envs, T]`, or `[T]` for one environment. A dict of arrays will do.

        `mask` has that shape too. A `("collector", "mask")` among the steps serves as one.
        """
        steps, mask = many_steps(steps, mask, self._num_envs, self._columns)
        count, room = steps.batch_size[-1], self._steps - self._added
        if count > room:
            raise PlanError(
                f"the rollout has room for {room} more of its {self._steps} steps, not {count}. "
                f"Give it steps[..., :{room}], and the rest after clear()"
            )
        if count:
            self._store(steps, tuple(steps.batch_size), mask, count)

    def _store(self, steps: Any, batch: tuple[int, ...], mask: Any, count: int) -> None:
        """Copies in `count` steps of each environment, which have the batch size `batch`."""
        shape = (self._num_envs, self._steps)
        columns = self._columns or Columns.of(steps, batch, [MASK])
        leaves = columns.conform(steps, batch)
        leaves[MASK] = (
            torch.ones(batch, dtype=torch.bool, device=self._device) if mask is None else as_mask(mask, batch)
        )
        # Steps are often collected in inference mode, whose tensors could not be trained on.
        with torch.inference_mode(False):
            self._leaves = self._leaves or {
                key: torch.empty((*shape, *leaf.shape[len(batch) :]), dtype=leaf.dtype, device=self._device)
                for key, leaf in leaves.items()
            }
        one_each = batch == (self._num_envs,) and count == 1
        for key, leaf in leaves.items():
            stored = self._leaves[key]
            (stored.select(1, self._added) if one_each else stored.narrow(1, self._added, count)).copy_(leaf)
        self._columns, self._added = columns, self._added + count
        if self.full:
            self._data = columns.build(self._leaves, shape, self._leaves[MASK].device)

    def cut(self, mask: Any = None) -> None:
        """Says that the next step will not go on from the last, as after a reset in mid-episode.

        The newest real step becomes done, and truncated unless its episode ended. `mask` is bool `[num_envs]`, and
        picks the environments. By default it is all of them.
        """
        chosen = None if mask is None else as_mask(mask, (self._num_envs,)).to(self._device)
        if not self._columns or not self._leaves:
            return
        self._columns.require_episodes("cuts")
        flags = self._columns.flags
        if TRUNCATED not in flags and not (DONE in flags and TERMINATED in flags):
            raise SchemaError(f"a cut is marked as a truncation. Give each step a bool {key_name(TRUNCATED)}")
        added = {key: self._leaves[key][:, : self._added] for key in (MASK, *flags)}
        real = added[MASK] if chosen is None else added[MASK] & chosen[:, None]
        newest = real & (real.cumsum(1) == real.sum(1, keepdim=True))
        for key, flag in stopping_flags(added, flags, newest).items():
            added[key].copy_(flag)

    def gather(self, group: Any = None) -> Self:
        """A full buffer with the environments of every rank, rank 0's first, by `td_all_gather`. All ranks call it.

        It carries on this buffer's shuffles, so ranks with the same seed get the same minibatches.
        """
        everyone = copy.copy(self)
        everyone._data = data = td_all_gather(self.data, mode="cat", group=group)
        everyone._num_envs, everyone._leaves = data.batch_size[0], {}
        return everyone

    def minibatches(self, size: int, epochs: int = 1, length: int | None = None) -> Iterator[TensorDictBase]:
        """Every real step once an epoch, shuffled, in minibatches of batch size `[size]`.

        Where `size` does not divide the steps, all minibatches are a little smaller, so that none is a lone row.

        Args:
            size: Steps in a minibatch or, with `length`, sequences.
            epochs: Passes over the rollout, each in a new order.
            length: Gives `[size, length]`, for a recurrent policy. A sequence stays within one trajectory; past its end
                it is zeros, and `("collector", "mask")` is False. The step before that padding is done, and
                truncated unless its episode ended.
        """
        size, epochs, data = integer("size", size, 1), integer("epochs", epochs, 1), self.data
        real = data[MASK].cpu().numpy()
        if not real.any():
            raise PlanError("every step of the rollout was masked out")
        if length is None:
            # Counted as if nothing were masked, so that all ranks take the same number of optimiser steps.
            items, most = np.flatnonzero(real), real.size
        else:
            items = _sequences(real, self._ends(), integer("length", length, 1))
            most = len(items)
        count = max(1, min(-(-most // size), len(items) // min(size, 2)))
        rng_keys = [rng_key_of(self._seed, self._shuffles[0] + epoch, "rollout") for epoch in range(epochs)]
        self._shuffles[0] += epochs
        orders = (np.random.default_rng(rng_key).permutation(len(items)) for rng_key in rng_keys)
        return _deal(data, (items[part] for order in orders for part in np.array_split(order, count)), length is None)

    def _ends(self) -> np.ndarray:
        """Marks the steps that are the last of their trajectory, in the shape `[num_envs, steps]`."""
        data = self.data
        Columns.of(data, tuple(data.batch_size), []).require_episodes("sequences")
        found = (data.get(key, None) for key in FLAGS)
        flags = [flag.reshape(data.batch_size) for flag in found if flag is not None]
        return torch.stack([*flags, before_starts(data, data[MASK], time=1)]).any(0).cpu().numpy()


def _sequences(real: np.ndarray, ends: np.ndarray, length: int) -> Ints:
    """Cuts the trajectories into `[sequences, length]` positions in the flattened rollout, with -1 for padding."""
    positions = np.flatnonzero(real)
    envs, order = positions // real.shape[1], np.arange(len(positions))
    begins = np.concatenate([[True], ends.reshape(-1)[positions[:-1]] | (envs[1:] != envs[:-1])])
    columns = (order - np.maximum.accumulate(np.where(begins, order, 0))) % length
    rows = np.cumsum(columns == 0) - 1
    table = np.full((rows[-1] + 1, length), -1, np.int64)
    table[rows, columns] = positions
    return table


def _deal(data: TensorDict, parts: Iterator[Ints], drop_mask: bool) -> Iterator[TensorDictBase]:
    """Yields a minibatch for each array of positions in the flattened rollout. A position of -1 gives zeros."""
    source = data.exclude(MASK).filter_empty_() if drop_mask else data
    columns = Columns.of(source, tuple(data.batch_size), [])
    flat = {key: leaf.detach().flatten(0, 1) for key, leaf in leaves_of(source).items()}
    device = data[MASK].device
    for part in parts:
        rows = torch.from_numpy(part).to(device)
        leaves = {key: leaf[rows] for key, leaf in flat.items()}
        if (part < 0).any():
            padding = rows < 0
            leaves = {key: torch.where(spread(padding, leaf), leaf.new_zeros(()), leaf) for key, leaf in leaves.items()}
            leaves |= stopping_flags(leaves, columns.flags, ~padding & before(padding))
        yield columns.build(leaves, part.shape, device)
