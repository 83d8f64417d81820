"""torch modules in a pipeline."""

import functools
from dataclasses import dataclass

import torch

from batchwire.batch import CPU
from batchwire.errors import SchemaError
from batchwire.ffcv.chain import Call, Chain
from batchwire.ffcv.pipeline.operation import Operation


@dataclass(eq=False)
class ModuleWrapper(Operation):
    """Calls `module` on the field's whole batch, which is on the CPU unless `ToDevice` precedes it.

    A module in a pipeline is wrapped by itself.
    """

    module: torch.nn.Module

    def _extend(self, chain: Chain) -> None:
        function = functools.partial(_call, self.module, chain.device is None)
        chain.add_call(Call(type(self.module).__name__, function, foreign=True))


def _call(module: torch.nn.Module, on_cpu: bool, batch: torch.Tensor) -> torch.Tensor:
    result = module(batch.to(CPU) if on_cpu else batch)
    if not isinstance(result, torch.Tensor) or result.shape[:1] != batch.shape[:1]:
        found = list(result.shape) if isinstance(result, torch.Tensor) else type(result).__name__
        raise SchemaError(f"{type(module).__name__} must return a tensor of {len(batch)} rows, not {found}")
    return result.to(batch.device)
