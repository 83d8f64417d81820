"""A Fabric whose collectives and precision keep TensorDicts whole."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import lightning
from lightning.fabric.plugins import Precision
from lightning_utilities.core.apply_func import apply_to_collection

from batchwire.batch import AnyTensorDict, find, move
from batchwire.collectives import td_all_gather, td_all_reduce, td_broadcast
from batchwire.integrations.lightning.precision import keeping_tensordicts


class Fabric(lightning.Fabric):
    """Lightning's Fabric, with the same arguments, for programs that pass TensorDicts around.

    `all_gather`, `all_reduce` and `broadcast` use batchwire's collectives for TensorDicts, also inside containers,
    and treat all else as before. At any precision, a TensorDict goes through `forward` with its batch size.

    >>> import torch
    >>> from tensordict import TensorDict
    >>> Fabric(accelerator="cpu").all_gather(TensorDict({"a": torch.rand(10, 3)}, [10])).batch_size
    torch.Size([1, 10])
    """

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        if type(self.strategy.precision) is not Precision:  # The plain one converts nothing.
            self.strategy.precision = keeping_tensordicts(self.strategy.precision)

    def all_gather(self, data: Any, group: Any = None, sync_grads: bool = False) -> Any:
        ours = functools.partial(td_all_gather, group=self if group is None else group, sync_grads=sync_grads)
        return self._split(data, ours, functools.partial(super().all_gather, group=group, sync_grads=sync_grads))

    def all_reduce(self, data: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        op = "sum" if reduce_op is None else reduce_op
        ours = functools.partial(td_all_reduce, op=op, group=self if group is None else group)
        return self._split(data, ours, functools.partial(super().all_reduce, group=group, reduce_op=reduce_op))

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        # All else goes first, since a receiver learns from it whether TensorDicts follow.
        tensordicts = list(find(obj, AnyTensorDict).values()) if self.global_rank == src else []
        rest = super().broadcast(_vacated(obj) if tensordicts else obj, src)
        if not find(rest, _Vacancy):
            return rest
        return _filled(rest, td_broadcast(tensordicts or None, src, group=self))

    def _split(self, data: Any, ours: Callable[[Any], Any], theirs: Callable[[Any], Any]) -> Any:
        if isinstance(data, AnyTensorDict):
            return ours(move(data, self.device))
        found = find(data, AnyTensorDict)
        if not found:
            return theirs(data)
        # Under their paths, so that TensorDicts are matched by key and not by their order on each rank.
        results = ours(move({repr(list(path)): td for path, td in found.items()}, self.device))
        return _filled(theirs(_vacated(data)), results.values())


class _Vacancy:
    """Marks the place of a TensorDict while Lightning handles the rest."""


def _vacated(data: Any) -> Any:
    return apply_to_collection(data, AnyTensorDict, lambda _: _Vacancy())


def _filled(data: Any, tensordicts: Iterable[Any]) -> Any:
    remaining = iter(tensordicts)
    return apply_to_collection(data, _Vacancy, lambda _: next(remaining))
