"""Builds TensorDicts from leaves, and searches and changes the containers that hold TensorDicts."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar, runtime_checkable

import torch
from lightning_utilities.core.apply_func import apply_to_collection, is_dataclass_instance
from tensordict import NonTensorData, NonTensorStack, TensorDict, is_tensor_collection

from batchwire.schema import Key

CPU = torch.device("cpu")

Leaves: TypeAlias = dict[Key, Any]
"""Tensors; and for text, bytes and JSON a list of each row's value, or at batch size `[]` the value itself."""

_Value = TypeVar("_Value")


def _has_known_attributes() -> bool:
    """Whether tensordict's private attributes are those that `assemble` and `_stacked` set."""
    wrapper = NonTensorData(data=None, device=CPU)
    examples = NonTensorStack(wrapper), wrapper, getattr(wrapper, "_tensordict", wrapper)
    return [set(vars(example)) for example in examples] == [
        {"_is_locked", "stack_dim", "_batch_size", "tensordicts", "_hook_out", "_hook_in"},
        {"_tensordict", "_non_tensordict", "_is_initialized"},
        {"_device", "_tensordict", "_batch_size", "_td_dim_names"},
    ]


_SKIPS_CONSTRUCTORS = _has_known_attributes()
"""tensordict's constructors check what we know already, which takes most of a small sample, or of a batch of text."""


def assemble(entries: dict[Any, Any], batch_size: torch.Size, device: torch.device | None) -> TensorDict:
    """Makes a TensorDict of entries that are known to fit its batch size and device. It takes over the dicts."""
    if not _SKIPS_CONSTRUCTORS:
        return TensorDict(entries, batch_size, device)
    for name, entry in entries.items():
        if type(entry) is dict:
            entries[name] = assemble(entry, batch_size, device)
    made = object.__new__(TensorDict)
    made._device, made._tensordict, made._batch_size, made._td_dim_names = device, entries, batch_size, None
    return made


def nest(leaves: Mapping[Key, _Value]) -> dict[str, Any]:
    """Arranges the leaves in nested dicts, in their order."""
    tree: dict[str, Any] = {}
    for key, leaf in leaves.items():
        node = tree
        if len(key) > 1:
            for part in key[:-1]:
                node = node.get(part) or node.setdefault(part, {})
        node[key[-1]] = leaf
    return tree


def to_tensordict(leaves: Leaves, batch_size: Iterable[int], device: torch.device = CPU) -> TensorDict:
    """Makes an unlocked TensorDict of leaves that are on `device` already."""
    size = torch.Size(batch_size)
    if device == CPU and all(_has_rows(leaf, size) for leaf in leaves.values()):
        made = {key: _stacked(leaf, device) if type(leaf) is list else leaf for key, leaf in leaves.items()}
        return assemble(nest(made), size, device)

    def wrapped(leaf: Any) -> Any:
        # Each value is given the device here. TensorDict would take three times as long to do that.
        if not size and not isinstance(leaf, torch.Tensor):
            return NonTensorData(data=leaf, device=device)
        return _stacked(leaf, device) if type(leaf) is list else leaf

    return TensorDict(nest({key: wrapped(leaf) for key, leaf in leaves.items()}), batch_size=size, device=device)


def _has_rows(leaf: Any, size: torch.Size) -> bool:
    if type(leaf) is torch.Tensor:
        return len(size) == 1 and leaf.ndim > 0 and leaf.shape[0] == size[0]
    return type(leaf) is list and bool(leaf) and (len(leaf),) == size


def _stacked(values: list[Any], device: torch.device) -> NonTensorStack:
    """Gives each value a wrapper of its own, so that changing one row changes no other."""
    if not (_SKIPS_CONSTRUCTORS and values):
        return NonTensorStack(*(NonTensorData(data=value, device=device) for value in values))
    model: Any = NonTensorData(data=None, device=device)
    wrappers, no_batch, new, put = list[Any](), torch.Size(), object.__new__, object.__setattr__
    for value in values:
        empty, wrapper, fields = new(TensorDict), new(NonTensorData), model._non_tensordict.copy()
        empty._device, empty._tensordict, empty._batch_size, empty._td_dim_names = device, {}, no_batch, None
        fields["data"] = value
        put(wrapper, "_tensordict", empty)
        put(wrapper, "_non_tensordict", fields)
        put(wrapper, "_is_initialized", True)
        wrappers.append(wrapper)
    stack = NonTensorStack(model)
    stack.tensordicts, stack._batch_size = wrappers, torch.Size([len(values)])
    return stack


class _ByPredicate(type):
    def __instancecheck__(cls, value: object) -> bool:
        return bool(is_tensor_collection(value)) and not isinstance(value, type)


class AnyTensorDict(metaclass=_ByPredicate):
    """Lets `isinstance` match a TensorDict of any kind or a tensorclass, which share no base class."""


def find(data: Any, kind: type, path: tuple[Any, ...] = ()) -> dict[tuple[Any, ...], Any]:
    """Returns the values of a kind in nested containers by path, in `apply_to_collection`'s order, rebuilding none."""
    items: Iterable[tuple[Any, Any]]
    if isinstance(data, (AnyTensorDict, str, bytes, range)):
        return {path: data} if isinstance(data, kind) else {}
    if is_dataclass_instance(data):
        items = ((field.name, getattr(data, field.name)) for field in dataclasses.fields(data) if field.init)
    elif isinstance(data, Mapping | Sequence):
        items = data.items() if isinstance(data, Mapping) else enumerate(data)
    else:
        return {path: data} if isinstance(data, kind) else {}
    return {at: found for name, value in items for at, found in find(value, kind, (*path, name)).items()}


@runtime_checkable
class _Movable(Protocol):
    def to(self, *args: Any, **kwargs: Any) -> Any: ...


def apply(data: Any, dtype: type | tuple[type, ...], function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Like Lightning's `apply_to_collection`, but a TensorDict keeps its batch size, names and class.

    Args:
        data: A value, or lists, tuples, dicts, dataclasses and TensorDicts of values.
        dtype: The type, or types, to call `function` on. Inside a TensorDict only tensors are looked at, and
            `function` must keep their batch dimensions.
        function: Called with each such value, then `args` and `kwargs`.

    >>> td = TensorDict({"x": torch.zeros(3)}, [3])
    >>> apply({"batch": td}, torch.Tensor, torch.Tensor.double)["batch"].batch_size
    torch.Size([3])
    """

    def on_leaf(leaf: Any) -> Any:
        return function(leaf, *args, **kwargs) if isinstance(leaf, dtype) else leaf

    def on_value(value: Any) -> Any:
        if isinstance(value, dtype):
            return function(value, *args, **kwargs)
        # Without its device at first, or it would move back what `function` has moved.
        result = value.apply(on_leaf, device=None, filter_empty=False)
        stayed = all(leaf.device == value.device for leaf in result.values(True, True))
        return result.to(value.device) if stayed and value.device is not None else result

    return apply_to_collection(data, (dtype, AnyTensorDict), on_value)


def move(data: _Value, device: torch.device | str | int) -> _Value:
    """Moves everything in `data` that has a `to` method. A TensorDict moves whole, with its batch size.

    >>> move([TensorDict({"x": torch.zeros(3)}, [3]), "name"], "meta")[0].device
    device(type='meta')
    """
    target = torch.device(device)

    def moved(value: _Movable) -> Any:
        result = value.to(target)
        return value if result is None else result

    result: _Value = apply_to_collection(data, _Movable, moved)
    return result
