"""TensorDicts from disk to device to the other ranks."""

import importlib
from typing import TYPE_CHECKING

from batchwire.errors import BatchwireError, FormatError, MismatchError, PlanError, SchemaError, StageError

if TYPE_CHECKING:
    from batchwire import fields, stages
    from batchwire.batch import apply, move
    from batchwire.buffers.advantage import gae, vtrace
    from batchwire.buffers.hindsight import Hindsight
    from batchwire.buffers.priorities import Prioritized
    from batchwire.buffers.replay import ReplayBuffer
    from batchwire.buffers.rollout import RolloutBuffer
    from batchwire.collectives import (
        micro_batches,
        td_all_gather,
        td_all_reduce,
        td_all_to_all,
        td_balance,
        td_broadcast,
        td_gather,
        td_recv,
        td_reduce,
        td_reduce_scatter,
        td_scatter,
        td_send,
    )
    from batchwire.data.dataset import Dataset
    from batchwire.data.mixing import mix
    from batchwire.data.opening import open
    from batchwire.data.verification import verify
    from batchwire.data.views.attention import attention_offsets
    from batchwire.data.writing.writer import write
    from batchwire.loading.loader import Loader
    from batchwire.loading.sampling.stream import stream
    from batchwire.previews.preview import preview

__all__ = [
    "BatchwireError",
    "Dataset",
    "FormatError",
    "Hindsight",
    "Loader",
    "MismatchError",
    "PlanError",
    "Prioritized",
    "ReplayBuffer",
    "RolloutBuffer",
    "SchemaError",
    "StageError",
    "apply",
    "attention_offsets",
    "fields",
    "gae",
    "micro_batches",
    "mix",
    "move",
    "open",
    "preview",
    "stages",
    "stream",
    "td_all_gather",
    "td_all_reduce",
    "td_all_to_all",
    "td_balance",
    "td_broadcast",
    "td_gather",
    "td_recv",
    "td_reduce",
    "td_reduce_scatter",
    "td_scatter",
    "td_send",
    "verify",
    "vtrace",
    "write",
]

# Names load on first use, so that a program which only gathers imports neither numba nor pyarrow.
_SUBMODULES = ("fields", "stages")
_HOMES = {
    "Dataset": "data.dataset",
    "Hindsight": "buffers.hindsight",
    "Loader": "loading.loader",
    "Prioritized": "buffers.priorities",
    "ReplayBuffer": "buffers.replay",
    "RolloutBuffer": "buffers.rollout",
    "apply": "batch",
    "attention_offsets": "data.views.attention",
    "gae": "buffers.advantage",
    "micro_batches": "collectives",
    "mix": "data.mixing",
    "move": "batch",
    "open": "data.opening",
    "preview": "previews.preview",
    "stream": "loading.sampling.stream",
    "verify": "data.verification",
    "vtrace": "buffers.advantage",
    "write": "data.writing.writer",
    **{name: "collectives" for name in __all__ if name.startswith("td_")},
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _SUBMODULES:
            return importlib.import_module(f"batchwire.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'batchwire' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"batchwire.{_HOMES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return __all__
