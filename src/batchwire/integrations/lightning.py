"""Lightning, made to keep TensorDicts whole. The loader itself needs none of this."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from lightning_utilities.core.apply_func import apply_to_collection, is_dataclass_instance

from batchwire.batch import AnyTensorDict, apply, move
from batchwire.collectives import td_all_gather, td_all_reduce, td_broadcast

try:
    import lightning
    from lightning.fabric.plugins import Precision
    from lightning.pytorch import plugins
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("this module needs Lightning: pip install lightning", name=error.name) from error

__all__ = ["Fabric", "precision_plugin"]

_Plugin = TypeVar("_Plugin")


class Fabric(lightning.Fabric):
    """Lightning's Fabric, with the same arguments, for programs that pass TensorDicts around.

    `all_gather`, `all_reduce` and `broadcast` use batchwire's collectives for TensorDicts, also inside containers,
    and treat all else as before. At any precision, a TensorDict goes through `forward` with its batch size.

    >>> from tensordict import TensorDict
    >>> Fabric(accelerator="cpu").all_gather(TensorDict({"a": torch.rand(10, 3)}, [10])).batch_size
    torch.Size([1, 10])
    """

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        if type(self.strategy.precision) is not Precision:  # The plain one converts nothing.
            self.strategy.precision = _keeping_tensordicts(self.strategy.precision)

    def all_gather(self, data: Any, group: Any = None, sync_grads: bool = False) -> Any:
        ours = functools.partial(td_all_gather, group=self if group is None else group, sync_grads=sync_grads)
        return self._split(data, ours, functools.partial(super().all_gather, group=group, sync_grads=sync_grads))

    def all_reduce(self, data: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        op = "sum" if reduce_op is None else reduce_op
        ours = functools.partial(td_all_reduce, op=op, group=self if group is None else group)
        return self._split(data, ours, functools.partial(super().all_reduce, group=group, reduce_op=reduce_op))

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        # All else goes first, since a receiver learns from it whether TensorDicts follow.
        own = _instances(obj, AnyTensorDict) if self.global_rank == src else []
        rest = super().broadcast(_vacated(obj) if own else obj, src)
        if not _instances(rest, _Vacancy):
            return rest
        return _filled(rest, td_broadcast(own or None, src, group=self))

    def _split(self, data: Any, ours: Callable[[Any], Any], theirs: Callable[[Any], Any]) -> Any:
        if not _instances(data, AnyTensorDict):
            return theirs(data)
        # The containers go along, so that TensorDicts are matched by key and not by their order on each rank.
        results = ours(move(apply_to_collection(data, _Leaf, _if_tensordict), self.device))
        return _filled(theirs(_vacated(data)), _instances(results, AnyTensorDict))


class _Vacancy:
    """Marks the place of a TensorDict while Lightning handles the rest."""


class _NoContainer(type):
    def __instancecheck__(cls, value: object) -> bool:
        container = isinstance(value, Mapping | Sequence) or is_dataclass_instance(value)
        return not container or isinstance(value, (AnyTensorDict, str, bytes, range))


class _Leaf(metaclass=_NoContainer):
    """For `isinstance`: a TensorDict, or anything else that holds no further values."""


def _if_tensordict(leaf: object) -> object:
    return leaf if isinstance(leaf, AnyTensorDict) else None


def _instances(data: Any, kind: type) -> list[Any]:
    """Rebuilds nothing, so it takes any object that Fabric could pickle."""
    if isinstance(data, _Leaf):
        return [data] if isinstance(data, kind) else []
    values = data.values() if isinstance(data, Mapping) else data if isinstance(data, Sequence) else _fields(data)
    return [found for value in values for found in _instances(value, kind)]


def _fields(instance: Any) -> list[Any]:
    return [getattr(instance, field.name) for field in dataclasses.fields(instance) if field.init]


def _vacated(data: Any) -> Any:
    return apply_to_collection(data, AnyTensorDict, lambda _: _Vacancy())


def _filled(data: Any, tensordicts: list[Any]) -> Any:
    remaining = iter(tensordicts)
    return apply_to_collection(data, _Vacancy, lambda _: next(remaining))


def precision_plugin(precision: str | plugins.Precision) -> plugins.Precision:
    """A plugin for `Trainer(plugins=...)`, in place of `precision=`, under which batches keep their batch size.

    Args:
        precision: `"bf16-true"`, `"16-true"`, `"64-true"` or `"32-true"`; or any of Trainer's precision plugins.
            The `"-mixed"` modes do not convert batches, so they need no plugin.

    >>> precision_plugin("bf16-true").precision
    'bf16-true'
    """
    if isinstance(precision, plugins.Precision):
        return _keeping_tensordicts(precision)
    if precision in ("bf16-true", "16-true"):
        return _keeping_tensordicts(plugins.HalfPrecision(precision))  # type: ignore[arg-type]
    if precision == "64-true":
        return _keeping_tensordicts(plugins.DoublePrecision())
    if precision == "32-true":
        return plugins.Precision()
    raise ValueError(
        f'precision must be "bf16-true", "16-true", "64-true", "32-true" or a plugin, not {precision!r}. '
        'For a "-mixed" mode, pass Trainer(precision=...) as usual'
    )


def _keeping_tensordicts(plugin: _Plugin) -> _Plugin:
    """A copy of any precision plugin, of a subclass that converts a TensorDict leaf by leaf."""
    if hasattr(plugin, "_keeps_tensordicts"):
        return plugin
    kept: _Plugin = _blank(type(plugin))
    vars(kept).update(vars(plugin))
    return kept


def _blank(base: type) -> Any:
    return object.__new__(_subclass_of(base))


@functools.cache
def _subclass_of(base: type) -> type:
    class TensorDictPrecision(base):  # type: ignore[misc]
        _keeps_tensordicts = True

        def convert_input(self, data: Any) -> Any:
            return _converted(data, super().convert_input)

        def convert_output(self, data: Any) -> Any:
            return _converted(data, super().convert_output)

        def __reduce__(self) -> tuple[Any, ...]:  # The spawn strategies pickle it.
            return _blank, (base,), vars(self)

    return TensorDictPrecision


def _converted(data: Any, convert: Callable[[Any], Any]) -> Any:
    return apply(data, torch.Tensor, convert) if _instances(data, AnyTensorDict) else convert(data)
