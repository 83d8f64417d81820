"""Accelerate takes a `Loader` as it is, and saves its state, but does not move its batches. This does."""

from typing import TYPE_CHECKING, Any

from batchwire import extras
from batchwire.errors import PlanError
from batchwire.loading.loader import Loader

if TYPE_CHECKING:
    from accelerate import Accelerator

extras.require("accelerate", __name__)

__all__ = ["prepare"]


def prepare(accelerator: "Accelerator", *objects: Any) -> Any:
    """`accelerator.prepare(*objects)`, with the batches of each `Loader` on `accelerator.device`.

    Example:
        `model, optimizer, loader = prepare(accelerator, model, optimizer, loader)`
    """
    for loader in objects:
        if not isinstance(loader, Loader):
            continue
        if accelerator.split_batches:
            raise PlanError("a Loader's batch_size is per rank. Leave split_batches off, and divide batch_size instead")
        if accelerator.device_placement:
            loader.to(accelerator.device)
    return accelerator.prepare(*objects)
