"""The parts of a `DataLoader` that Fabric, Trainer and Accelerate look at. None of them is imported here."""

import copy
import functools
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar, cast

import numpy as np
from torch.utils.data import DistributedSampler

from batchwire.errors import PlanError
from batchwire.loading.planning.plan import Request
from batchwire.loading.sampling.base import ShardedSampler
from batchwire.loading.sampling.indexed import IndexedSampler

Method = TypeVar("Method", bound=Callable[..., Any])


@dataclass
class Recipe:
    """All that it takes to build a loader again."""

    arguments: dict[str, Any]
    request: Request


class RowSampler(DistributedSampler[int]):
    """This rank's rows. Being a `DistributedSampler` tells a framework not to shard a second time."""

    def __init__(self, inner: ShardedSampler, recipe: Recipe) -> None:
        self.inner, self.recipe = inner, recipe
        self.dataset, self.shuffle = recipe.arguments["dataset"], recipe.arguments["shuffle"]
        self.seed, self.drop_last = recipe.arguments["seed"], inner.drop_last

    @property
    def rank(self) -> int:  # type: ignore[override]
        return self.inner.sharding.shard().rank

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return self.inner.sharding.shard().world_size

    @property
    def epoch(self) -> int:  # type: ignore[override]
        return self.inner.cursor.place.epoch

    def set_epoch(self, epoch: int) -> None:
        self.inner.cursor.hint_epoch(epoch)

    def batches(self) -> Iterator[list[int]]:
        """A stream's rows are not known until it is read, so it has none here."""
        if not isinstance(self.inner, IndexedSampler):
            return iter(())
        work = self.inner.upcoming()
        return (work.rows(np.arange(item.first, item.first + item.size)).tolist() for item in work.items)

    def __iter__(self) -> Iterator[int]:
        return (row for rows in self.batches() for row in rows)

    def __len__(self) -> int:
        return self.inner.samples()


class RowBatches:
    """The rows of each batch of the next loop. `Trainer.predict` rebuilds this to learn its `batch_indices`."""

    def __init__(self, sampler: RowSampler, batch_size: int, drop_last: bool) -> None:
        self.sampler, self.batch_size, self.drop_last = copy.copy(sampler), batch_size, drop_last

    def __iter__(self) -> Iterator[list[int]]:
        return self.sampler.batches()

    def __len__(self) -> int:
        return len(self.sampler.inner.schedule())


def refuse_to_collate(samples: object) -> NoReturn:
    raise PlanError(
        "a plain DataLoader was built from the parts of a batchwire Loader, and would leave out its stages. "
        "To skip batches after a resume, use loader.load_state_dict"
    )


def is_rebuild(kwargs: Mapping[str, Any]) -> bool:
    """Whether a framework is calling a loader's constructor again, with a batch sampler of its own making."""
    batches = kwargs.get("batch_sampler")
    return isinstance(batches, RowBatches) or isinstance(getattr(batches, "sampler", None), RowSampler)


def rebuildable(init: Method) -> Method:
    """Lets `Trainer.predict` call a constructor again, with a `DataLoader`'s arguments and a new batch sampler.

    That sampler carries the loader's true arguments.
    """

    @functools.wraps(init)
    def construct(self: Any, *args: Any, **kwargs: Any) -> None:
        if not is_rebuild(kwargs):
            init(self, *args, **kwargs)
            return
        batches = kwargs["batch_sampler"]
        if not isinstance(batches.sampler, RowSampler):
            raise PlanError(
                "a framework tried to replace the loader's sampler, as Trainer(overfit_batches=) does. "
                "Leave that option out, and pass the loader indices=range(n)"
            )
        arguments, request = batches.sampler.recipe.arguments, batches.sampler.recipe.request
        shaping = {name: getattr(request, name) for name in ("stages", "keys", "return_index", "memory_format")}
        arguments = arguments | {"drop_last": batches.drop_last}
        init(self, **arguments, **shaping, device=request.device, dtype=request.dtype_by_key)
        self.to(dtype=request.floating_dtype)
        batches.sampler.inner = self.sampler.inner
        vars(self)["batch_sampler"] = batches

    return cast(Method, construct)


class _Forwarded:
    """A method that wins over the instance's entry of its name, by having `__set__`. That entry is only for copying."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self._method if instance is None else types.MethodType(self._method, instance)

    def __set__(self, instance: object, value: object) -> None:
        raise AttributeError(f"{self._method.__name__} cannot be replaced on an instance. Override it in a subclass")


def forwarded(method: Method) -> Method:
    """Marks a method that must work on Fabric's wrapper, which copies `__dict__` and forwards nothing."""
    return cast(Method, _Forwarded(method))


def forwarders(loader: object) -> dict[str, Callable[..., Any]]:
    """Returns `__dict__` entries for the marked methods. They are weak, so a dropped loader is freed at once."""
    names = (name for cls in type(loader).__mro__ for name, value in vars(cls).items() if isinstance(value, _Forwarded))
    return {name: functools.partial(_call, weakref.ref(loader), name) for name in names}


def _call(reference: weakref.ref[object], name: str, /, *args: Any, **kwargs: Any) -> Any:
    loader = reference()
    return getattr(type(loader), name)(loader, *args, **kwargs)
