"""A loader that takes FFCV's arguments, and translates them for `batchwire.Loader`."""

import enum
import functools
import secrets
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NoReturn, cast

import numpy as np
import torch
from tensordict import TensorDict

from batchwire.arguments import integer
from batchwire.data import opening
from batchwire.data.dataset import Dataset, as_rows, source_of
from batchwire.errors import PlanError
from batchwire.ffcv.fields.base import INSTEAD
from batchwire.ffcv.source import Shaped
from batchwire.ffcv.translation import Translation, loaded
from batchwire.loading.frameworks import Method, forwarded, is_rebuild
from batchwire.loading.loader import Loader as NativeLoader
from batchwire.loading.loader import next_epoch_of, replan, request_of
from batchwire.schema import KeyLike, as_key
from batchwire.stages.base import Stage

_FIXED = ("fname", "seed", "indices", "distributed")


class OrderOption(enum.Enum):
    """These stand for `shuffle=False`, `True` and `"quasi"` of `batchwire.Loader`."""

    SEQUENTIAL = enum.auto()
    RANDOM = enum.auto()
    QUASI_RANDOM = enum.auto()


_SHUFFLES: dict[OrderOption, bool | Literal["quasi"]] = {
    OrderOption.SEQUENTIAL: False,
    OrderOption.RANDOM: True,
    OrderOption.QUASI_RANDOM: "quasi",
}


class _Data(Dataset):
    """Carries FFCV's arguments, since the dataset is what reaches a loader that a framework rebuilds."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        source = source_of(opening.open(arguments["fname"]))
        self.arguments, self.fields = arguments, list(source.specs)
        self.pipelines = loaded(arguments["pipelines"], source.specs)
        self._shaped = Shaped(source, list(self.pipelines), arguments["fname"])
        super().__init__(self._shaped)

    def translate(self) -> Translation:
        return Translation(self.pipelines, self._shaped.stored, len(self))


def _rebuildable(init: Method) -> Method:
    """`Trainer.predict` calls the constructor again, with a batch sampler that `batchwire.Loader` rebuilds from."""

    @functools.wraps(init)
    def construct(self: "Loader", *args: Any, **kwargs: Any) -> None:
        if is_rebuild(kwargs):
            NativeLoader.__init__(self, None, batch_sampler=kwargs["batch_sampler"])
            self._adopt(self._data.translate())
            self._retranslate()
        else:
            init(self, *args, **kwargs)

    return cast(Method, construct)


class Loader(NativeLoader):
    """A `batchwire.Loader` that takes FFCV's arguments. Unpack a batch with `images, labels = batch.values()`.

    Args:
        fname: A `.beton` file, what `DatasetWriter` wrote, or anything else that `batchwire.open` takes.
        batch_size: Samples in a batch, on each rank.
        num_workers: Threads. Under 1, this rank's share of the cores.
        os_cache: Ignored. `QUASI_RANDOM` bounds the memory by itself.
        distributed: `False` loads all of the data on each rank. Otherwise ranks share it, if there are any.
        seed: Fixes the order and every draw. By default 0, or a random one with `distributed=False`.
        indices: The rows to load. By default all.
        pipelines: For some fields, a decoder and transforms; or `None`, which leaves the field out.
        custom_fields: Must be empty.
        batches_ahead: Ignored.
        recompile: Whether to plan again at each epoch. That happens anyway once an operation's attribute is set.

    >>> from batchwire.ffcv.transforms import Squeeze
    >>> data = TensorDict({"x": torch.zeros(5).double(), "y": torch.arange(5)}, [5])
    >>> for batch in Loader(data, 2, pipelines={"y": [Squeeze()]}):
    ...     x, y = batch.values()
    ...     print(x.tolist(), y.tolist())
    [[0.0], [0.0]] [0, 1]
    [[0.0], [0.0]] [2, 3]
    """

    fname: Any
    seed: int
    indices: np.ndarray
    distributed: bool | None

    @_rebuildable
    def __init__(
        self,
        fname: Any,
        batch_size: int,
        num_workers: int = -1,
        os_cache: bool = True,
        order: OrderOption = OrderOption.SEQUENTIAL,
        distributed: bool | None = None,
        seed: int | None = None,
        indices: Sequence[int] | np.ndarray | None = None,
        pipelines: Mapping[str, Sequence[Any] | None] | None = None,
        custom_fields: Mapping[str, type] | None = None,
        drop_last: bool = True,
        batches_ahead: int = 3,
        recompile: bool = False,
        **unknown: Any,
    ) -> None:
        for name in unknown:
            raise TypeError(f"FFCV's Loader has no argument {name!r}. For more options, use batchwire.Loader")
        if custom_fields:
            raise PlanError(f"custom_fields: a custom FFCV Field cannot be read here. {INSTEAD}")
        if not isinstance(order, OrderOption):
            raise PlanError(
                f"order must be an OrderOption of batchwire.ffcv.loader, not {order!r}. For an order of your own, use "
                "batchwire.Loader(order=function)"
            )
        shares = distributed is None or bool(distributed)
        if seed is None:
            seed = 0 if shares else secrets.randbits(31)
        data = _Data(
            {"fname": fname, "batch_size": batch_size, "num_workers": num_workers, "order": order, "seed": seed}
            | {"distributed": distributed, "indices": indices, "pipelines": dict(pipelines or {})}
            | {"drop_last": drop_last, "recompile": recompile}
        )
        translation = data.translate()
        super().__init__(
            data,
            batch_size,
            _SHUFFLES[order],
            stages=translation.stages,
            device=translation.device,
            dtype=translation.dtypes,
            num_workers=num_workers if integer("num_workers", num_workers) > 0 else None,
            drop_last=drop_last,
            seed=seed,
            shard="auto" if shares else None,
            indices=indices,
            memory_format=translation.memory_format,
        )
        translation.batch_calls.rehearse(self.plan.schema.specs)
        self._adopt(translation)

    @property
    def _data(self) -> _Data:
        return cast(_Data, self.dataset)

    def _adopt(self, translation: Translation) -> None:
        """Keeps the first translation, and sets the attributes of FFCV's loader that cannot change."""
        self._translation, arguments = translation, self._data.arguments
        given, length = arguments["indices"], len(self._data)
        rows = np.arange(length) if given is None else as_rows(given, length)
        rows.flags.writeable = False
        vars(self).update({name: arguments[name] for name in _FIXED}, indices=rows)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED:
            raise AttributeError(f"{name} cannot change once a loader is made. Make another, with {name}=")
        super().__setattr__(name, value)

    def _follow_operations(self) -> None:
        """Plans again if an operation's attribute has been set since the last plan."""
        if self._data.arguments["recompile"] or self._translation.is_stale():
            self._retranslate()

    def _retranslate(self) -> None:
        new, request = self._data.translate(), request_of(self)
        device = request.device if new.device == self._translation.device else new.device  # `to` may have set it.
        replan(self, replace(request, stages=new.stages, memory_format=new.memory_format, device=device))
        new.batch_calls.rehearse(self.plan.schema.specs)
        self._translation = new

    def __iter__(self) -> Generator[TensorDict, None, None]:  # type: ignore[override]
        self._follow_operations()
        yield from super().__iter__()

    @forwarded
    def peek(self) -> TensorDict:
        """The batch that the next loop would start with. It changes no state, so one rank alone may call it."""
        self._follow_operations()
        return super().peek()

    @forwarded
    def set_stages(self, stages: Iterable[Stage]) -> NoReturn:
        """Is refused, since the stages would replace every pipeline, and with it the batch's shapes."""
        raise PlanError(
            "FFCV's Loader makes its stages from its pipelines. Set an operation's attribute between epochs, as in "
            "decoder.output_size = (192, 192), or use batchwire.Loader"
        )

    @property
    def next_epoch(self) -> int:
        """The epoch of the next loop. Setting it is `set_epoch`."""
        return next_epoch_of(self)

    @next_epoch.setter
    def next_epoch(self, epoch: int) -> None:
        self.set_epoch(epoch)

    @forwarded
    def filter(self, field_name: KeyLike, condition: Callable[[torch.Tensor], object]) -> "Loader":
        """Returns a new loader of the rows for which `condition(value)` holds, after the value's pipeline."""
        key, arguments = as_key(field_name), self._data.arguments
        only = dict.fromkeys(self._data.fields) | {key: self._data.pipelines.get(key, [])}
        each_once: dict[str, Any] = {"order": OrderOption.SEQUENTIAL, "distributed": False, "drop_last": False}
        each_once["pipelines"] = only
        batches = Loader(**arguments | each_once)
        kept = [bool(condition(value)) for batch in batches for value in batch[key]]
        filtered = Loader(**arguments | {"indices": self.indices[np.array(kept, bool)]})
        request = request_of(self)
        return filtered.to(request.device, request.dtype_by_key).to(dtype=request.floating_dtype)
