"""Learns from a framework which ranks hold parts of one replica of the model, and so must get the same rows.

A framework says that only to a sampler of its own making, for which it would build the loader anew. It has no hook that
a loader could use instead. So when a framework's code looks at the loader, we find the `Fabric`, `Trainer` or
`Accelerator` among the callers, and ask it. None of them is imported here.

In the same way, a loader learns the two things about a Trainer's checkpoints that Trainer does not tell it.
"""

import math
import sys
import warnings
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from batchwire.batch import find
from batchwire.collectives.groups import process_group
from batchwire.errors import PlanError
from batchwire.loading.sampling.sharding import Shard, Sharding

_PACKAGES = ("lightning.", "lightning_fabric.", "pytorch_lightning.", "accelerate.")


class ReplicaSharding(Sharding):
    """Under a framework that splits the model, `shard="auto"` stands for this rank's replica of it."""

    replica: Shard | PlanError | None = None
    """That replica, or the reason why it cannot be known."""

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "replica": None}

    def shard(self) -> Shard:
        if self.replica is None or not self.is_auto:
            return super().shard()
        if isinstance(self.replica, PlanError):
            raise self.replica
        return self.replica


class FollowsReplicas:
    """A base of the loader, which keeps its sharding's `replica` up to date."""

    _sharding: ReplicaSharding

    if not TYPE_CHECKING:  # A type checker would take any attribute for granted.

        def __getattribute__(self, name: str) -> Any:
            # Any attribute, since with use_distributed_sampler=False, Fabric reads nothing but `__dict__`.
            framework = _calling_framework(sys._getframe().f_back)
            if framework is not None and "_sharding" in vars(self):
                is_running = process_group(None) is not None
                self._sharding.replica = _replica(framework) if is_running else None
                if is_running and self._sharding.is_auto:
                    _warn_of_one_device(framework)
            return super().__getattribute__(name)


def _calling_framework(frame: FrameType | None) -> Any:
    """Looks only into a framework's stack frames, since reading a frame's variables keeps their values alive."""
    while frame is not None and str(frame.f_globals.get("__name__")).startswith(_PACKAGES):
        if frame.f_code.co_qualname.startswith(("Fabric.", "Trainer.", "Accelerator.")) and "self" in frame.f_locals:
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


def trainer_is_ahead(frame: FrameType | None) -> bool:
    """Whether the caller is Lightning's Trainer, and holds a batch that it has not trained on.

    It fetches one ahead from a loader that has no length, to learn which batch is the last.
    """
    fit_loop = getattr(_calling_framework(frame), "fit_loop", None)
    return bool(getattr(getattr(fit_loop, "_data_fetcher", None), "batches", None))


def state_left_by_trainer(loader: object, frame: FrameType | None) -> dict[str, Any]:
    """Returns the loader's state in the checkpoint that the calling Trainer resumes, if it has not loaded that state.

    Trainer leaves out all states in a checkpoint from an epoch's end.
    """
    trainer = _calling_framework(frame)
    states = getattr(getattr(trainer, "fit_loop", None), "_combined_loader_states_to_load", None)
    if not states or not trainer.training:
        return {}
    stateful = (one for one in find(trainer.train_dataloader, object).values() if hasattr(one, "load_state_dict"))
    return next((state for one, state in zip(stateful, states, strict=False) if one is loader), {})


def _warn_of_one_device(framework: Any) -> None:
    """A `Trainer(devices=1)` that evaluates on rank 0 after distributed training would see only that rank's share."""
    has_ranks = dist.get_world_size() > 1
    if has_ranks and type(getattr(framework, "strategy", None)).__name__ == "SingleDeviceStrategy":
        warnings.warn(
            f"This {type(framework).__name__} runs on one device, but the process group has {dist.get_world_size()} "
            "ranks, so the loader reads only this rank's share. Pass it shard=None for all the data, or "
            "shard=torch.distributed.group.WORLD for that share",
            stacklevel=1,  # From one place, so that it is shown once.
        )


def _replica(framework: Any) -> Shard | PlanError | None:
    """Returns `None` if each rank has a replica of its own."""
    replica = _of_strategy(framework.strategy) if hasattr(framework, "strategy") else _of_accelerator(framework)
    return None if isinstance(replica, Shard) and replica.world_size == dist.get_world_size() else replica


def _of_strategy(strategy: Any) -> Shard | None:
    try:
        sampler_arguments = getattr(strategy, "distributed_sampler_kwargs", None)
    except RuntimeError:  # It has no device mesh until it is launched, and it looks at the loader again after that.
        return None
    return Shard(sampler_arguments["rank"], sampler_arguments["num_replicas"]) if sampler_arguments else None


def _of_accelerator(accelerator: Any) -> Shard | PlanError | None:
    if accelerator.distributed_type == "MEGATRON_LM":
        return PlanError(
            "with Megatron-LM, Accelerate does not say which ranks share one replica of the model, and those must get "
            "the same rows. Pass the loader shard=(data_parallel_rank, data_parallel_size)"
        )
    mesh = getattr(accelerator.state, "ds_device_mesh", None) or getattr(accelerator.state, "device_mesh", None)
    if mesh is None:
        return None
    # As for Accelerate's own loaders, neighbouring ranks of tensor and context parallelism share a batch.
    sharers = math.prod(mesh[name].size() for name in ("tp", "cp") if name in mesh.mesh_dim_names)
    return Shard(dist.get_rank() // sharers, dist.get_world_size() // sharers)
