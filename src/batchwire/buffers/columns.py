"""The keys that mean something to a buffer, and the schema that its first step fixes for every later one."""

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any, Self

import torch
from tensordict import TensorDict, is_tensor_collection
from tensordict.utils import is_non_tensor

from batchwire.batch import CPU, assemble, nest
from batchwire.buffers.shortcuts import guards_of
from batchwire.buffers.tensors import as_tensor
from batchwire.dtypes import dtype_name, has_data
from batchwire.errors import SchemaError
from batchwire.schema import Key, Spec, clash, key_name, key_names

REWARD, DONE, TERMINATED, TRUNCATED = (("next", name) for name in ("reward", "done", "terminated", "truncated"))
FLAGS = (DONE, TERMINATED, TRUNCATED)
MASK = ("collector", "mask")
"""False on padding. TorchRL's losses look for this key, and leave those steps out."""
IS_INIT, TRAJECTORY_ID = ("is_init",), ("collector", "traj_ids")
"""A step starts a trajectory where the first is true, or where the second differs from that of the step before."""
END = ("trajectory_end",)
"""True in exported transitions where the next row does not go on from this one, even if no episode ended there."""
INDEX, STEPS, WEIGHT = ("index",), ("steps_to_next_obs",), ("priority_weight",)
"""The keys that a replay buffer adds to a sample."""

Tensors = dict[Key, torch.Tensor]


class Columns:
    """The spec of each leaf in one step, and the batch dimensions that nested TensorDicts have beyond the step's.

    A pickled `RolloutBuffer` names this module, this class and its attributes.
    """

    def __init__(self, specs: dict[Key, Spec], nodes: dict[Key, tuple[int, ...]]) -> None:
        self.specs, self.nodes = specs, nodes

    @classmethod
    def of(cls, steps: Any, batch: tuple[int, ...], reserved: Iterable[Key]) -> Self:
        """Returns the schema of steps of batch size `batch`, which may have none of the `reserved` keys."""
        leaves = leaves_of(steps)
        if not leaves:
            raise SchemaError("the step has no keys")
        for reserved_key in reserved:
            taken = [key for key in leaves if clash(key, [reserved_key])]
            if taken:
                fix = f"Rename or exclude {key_names(taken)}"
                if taken == [MASK]:
                    fix = "Exclude it and pass it as mask=, or the steps that it leaves out would be stored"
                raise SchemaError(f"the buffer writes {key_name(reserved_key)} itself. {fix}")
        for key, leaf in leaves.items():
            if leaf.shape[: len(batch)] != batch:
                fix = ". For a single environment's step, pass TensorDict(step, [])" if batch == (1,) else ""
                raise SchemaError(
                    f"{key_name(key)} has shape {list(leaf.shape)}, which must start with {list(batch)}{fix}"
                )
        specs = {key: Spec("array", leaf.dtype, tuple(leaf.shape[len(batch) :])) for key, leaf in leaves.items()}
        inner = sorted({key[:depth] for key in leaves for depth in range(1, len(key))})
        nodes = {key: tuple(steps.get(key).batch_size[len(batch) :]) for key in inner if is_tensor_collection(steps)}
        return cls(specs, {key: dims for key, dims in nodes.items() if dims})

    def conform(self, steps: Any, batch: tuple[int, ...]) -> Tensors:
        """Returns the leaves, detached, in the schema's order and dtypes. It raises if they do not fit the schema."""
        leaves = leaves_of(steps)
        if leaves.keys() != self.specs.keys():
            missing = [key for key in self.specs if key not in leaves]
            new = [key for key in leaves if key not in self.specs]
            faults = [f"{what} {key_names(keys)}" for what, keys in (("lacks", missing), ("has new", new)) if keys]
            raise SchemaError(f"the step {' and '.join(faults)}. Every step must have the keys of the first")
        for key, spec in self.specs.items():
            leaf, shape = leaves[key], (*batch, *spec.shape)
            if leaf.shape != shape:
                raise SchemaError(f"{key_name(key)} has shape {list(leaf.shape)}, but the buffer takes {list(shape)}")
            if leaf.dtype != spec.dtype and not _fits(leaf.dtype, spec.dtype):
                raise SchemaError(
                    f"{key_name(key)} is {dtype_name(leaf.dtype)}, but the first step made it "
                    f"{dtype_name(spec.dtype)}, which cannot hold every such value. Convert it before adding"
                )
            if leaf.dtype != spec.dtype or leaf.requires_grad:
                leaves[key] = leaf.detach().to(spec.dtype)
        return {key: leaves[key] for key in self.specs}

    def require_episodes(self, purpose: str) -> None:
        """Raises unless the steps have flags that say where an episode ends. The error names `purpose`."""
        flags = [key for key in FLAGS if key in self.specs]
        if not flags:
            raise SchemaError(f"{purpose} must know where episodes end. Give each step one of {key_names(FLAGS)}")
        for key in flags:
            if not self.is_flag(key):
                raise SchemaError(f"{purpose} need one bool a step in {key_name(key)}, not {self.specs[key]}")

    @functools.cached_property
    def rewards(self) -> list[Key]:
        """The keys of the environment's reward, then of any parts of it and of the rewards of groups of agents."""
        return sorted((key for key in self._outcomes() if "reward" in key), key=lambda key: key != REWARD)

    @functools.cached_property
    def flags(self) -> list[Key]:
        """The keys of the environment's bool flags, and of those of groups of agents."""
        named = (key for key in self._outcomes() if ("next", key[-1]) in FLAGS)
        return [key for key in named if self.specs[key].dtype == torch.bool]

    @functools.cached_property
    def group_flags(self) -> list[Key]:
        return [key for key in self.flags if key not in FLAGS]

    def _outcomes(self) -> list[Key]:
        """Lists the keys under "next", apart from the parts of an observation, which may be named anything."""
        return [key for key in self.specs if key[0] == "next" and "observation" not in key]

    def is_flag(self, key: Key) -> bool:
        """Whether `key` is the environment's "done", "terminated" or "truncated", with one bool a step."""
        return key in FLAGS and self.specs[key].dtype == torch.bool and self.specs[key].nbytes == 1

    def build(self, leaves: Tensors, batch: tuple[int, ...], device: torch.device = CPU) -> TensorDict:
        """Makes a TensorDict of leaves whose shapes start with `batch` and which are on `device`."""
        result = assemble(nest(leaves), torch.Size(batch), device)
        for key, dims in self.nodes.items():
            result[key].batch_size = (*batch, *dims)
        return result


class AddressFinder:
    """Finds the addresses of a step's leaves in a microsecond or two, if they are exactly as a kernel needs them."""

    def __init__(self, columns: Columns, num_envs: int) -> None:
        nodes = sorted({key[:depth] for key in columns.specs for depth in range(len(key))})
        # Each nested TensorDict and each leaf, as the number of its parent and its name there.
        self._nodes = [(nodes.index(key[:-1]), key[-1]) for key in nodes[1:]]
        self._leaves = [(nodes.index(key[:-1]), key[-1]) for key in columns.specs]
        self._entries = len(self._nodes) + len(self._leaves)
        # A complex leaf may be conjugated lazily, so it never matches.
        self._forms = [
            (None if spec.dtype.is_complex else spec.dtype, torch.Size((num_envs, *spec.dims)))
            for spec in columns.specs.values()
        ]
        self._guards: Any = None

    def addresses(self, step: Any) -> list[int] | None:
        """Returns each leaf's address in the schema's order, or `None` if the step needs `Columns.conform`."""
        if type(step) is not TensorDict:
            return None
        try:
            contents = [step.items().mapping]  # type: ignore[attr-defined]
            for parent, name in self._nodes:
                node = contents[parent][name]
                if type(node) is not TensorDict:
                    return None
                contents.append(node.items().mapping)  # type: ignore[attr-defined]
            leaves = [contents[parent][name] for parent, name in self._leaves]
            if sum(map(len, contents)) != self._entries:
                return None
            if not (self._guards and self._guards.check(*leaves)) and not self._match(leaves):
                return None
            found = list(map(torch.Tensor.data_ptr, leaves))
        except (KeyError, AttributeError, RuntimeError):  # Some sparse and nested tensors have no shape to ask for.
            return None
        return None if 0 in found else found

    def _match(self, leaves: list[Any]) -> bool:
        for leaf, (dtype, shape) in zip(leaves, self._forms, strict=True):
            if type(leaf) is not torch.Tensor or leaf.dtype is not dtype or leaf.shape != shape:
                return False
            if not leaf.is_cpu or not leaf.is_contiguous() or leaf.is_neg():
                return False
        if self._guards is None:
            self._guards = guards_of(leaves)
        return True


def one_step(step: Any, num_envs: int) -> Any:
    """Returns what `add` was given with the batch size `[num_envs]`. The leaves of a dict are checked later."""
    if not is_tensor_collection(step):
        if isinstance(step, Mapping):
            return step
        raise SchemaError(f"a step is a TensorDict or a dict, not {type(step).__name__}")
    if num_envs == 1 and not step.batch_dims:
        return step.unsqueeze(0)
    if step.batch_size != (num_envs,):
        raise SchemaError(f"add takes one step of batch size [{num_envs}], as num_envs is, not {list(step.batch_size)}")
    return step


def leaves_of(node: Any, path: Key = ()) -> Tensors:
    """Returns the leaves of a TensorDict or of nested dicts as dense tensors, by key."""
    leaves: Tensors = {}
    try:
        items = list(node.items())
    except RuntimeError as error:  # A lazy stack of unequal members.
        raise SchemaError(f"the steps cannot be stacked: {error}") from error
    for name, value in items:
        key = (*path, *name) if isinstance(name, tuple) else (*path, name)
        if type(name) is not str and not all(isinstance(part, str) for part in key):
            raise SchemaError(f"keys must be strings, not {name!r}")
        if not isinstance(value, torch.Tensor):
            if type(value) is not TensorDict and is_non_tensor(value):
                raise SchemaError(f"{key_name(key)} is not a tensor. Leave it out with td.exclude(...)")
            if isinstance(value, Mapping) or is_tensor_collection(value):
                leaves |= leaves_of(value, key)
                continue
            value = as_tensor(key_name(key), value)
        if not has_data(value):
            raise SchemaError(
                f"{key_name(key)} is not a dense tensor with data. Make it one, or leave it out with td.exclude(...)"
            )
        leaves[key] = value
    return leaves


def _fits(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether `target` holds every value of `source`. A test of the actual values could fail hours into a run."""
    if torch.bool in (source, target):
        return source == torch.bool
    if not (target.is_floating_point or target.is_complex):
        if source.is_floating_point or source.is_complex:
            return False
        return torch.iinfo(target).min <= torch.iinfo(source).min and torch.iinfo(source).max <= torch.iinfo(target).max
    wide = torch.finfo(target)
    if not (source.is_floating_point or source.is_complex):
        return math.log2(torch.iinfo(source).max) <= 1 - math.log2(wide.eps)
    narrow = torch.finfo(source)
    return target.is_complex >= source.is_complex and wide.eps <= narrow.eps and wide.max >= narrow.max
