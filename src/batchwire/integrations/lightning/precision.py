"""Precision plugins that convert a TensorDict leaf by leaf. Lightning's own rebuild it without its batch size."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from lightning.pytorch import plugins

from batchwire.batch import AnyTensorDict, apply, find

_Plugin = TypeVar("_Plugin")


def precision_plugin(precision: str | plugins.Precision) -> plugins.Precision:
    """A plugin for `Trainer(plugins=...)`, in place of `precision=`, under which batches keep their batch size.

    Args:
        precision: `"bf16-true"`, `"16-true"`, `"64-true"` or `"32-true"`; or any of Trainer's precision plugins.
            The `"-mixed"` modes do not convert batches, so they need no plugin.

    >>> precision_plugin("bf16-true").precision
    'bf16-true'
    """
    if isinstance(precision, plugins.Precision):
        return keeping_tensordicts(precision)
    if precision in ("bf16-true", "16-true"):
        return keeping_tensordicts(plugins.HalfPrecision(precision))  # type: ignore[arg-type]
    if precision == "64-true":
        return keeping_tensordicts(plugins.DoublePrecision())
    if precision == "32-true":
        return plugins.Precision()
    raise ValueError(
        f'precision must be "bf16-true", "16-true", "64-true", "32-true" or a plugin, not {precision!r}. '
        'For a "-mixed" mode, pass Trainer(precision=...) as usual'
    )


def keeping_tensordicts(plugin: _Plugin) -> _Plugin:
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
    return apply(data, torch.Tensor, convert) if find(data, AnyTensorDict) else convert(data)
