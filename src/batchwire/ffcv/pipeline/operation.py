"""The base of decoders and transforms."""

from abc import ABC, abstractmethod
from typing import NoReturn

from batchwire.errors import PlanError
from batchwire.ffcv.chain import Chain
from batchwire.schema import Spec

__all__ = ["Operation"]

INSTEAD = (
    "Write it as batchwire.stages.Kernel(function), which is compiled with numba, or as a torch module: both go in "
    "a pipeline. Or use batchwire.Loader, with stages.PerSample for plain Python or stages.PerBatch for torch"
)
_FFCV_METHODS = ("generate_code", "declare_state_and_memory", "declare_shared_memory", "get_crop_generator")


class Operation:
    """The base of the built-in decoders and transforms. A loader refuses one with code of its own."""

    def _extend(self, chain: Chain) -> None:
        """Adds the operation, with its attributes as they are now."""
        raise PlanError(f"a custom FFCV Operation cannot run here. {INSTEAD}")


class Decoder(Operation, ABC):
    @staticmethod
    @abstractmethod
    def _reads(stored: Spec) -> bool: ...

    def _extend(self, chain: Chain) -> None:
        """The planner decodes by itself."""


def extend(chain: Chain, operation: Operation) -> None:
    is_custom = any(hasattr(operation, name) for name in _FFCV_METHODS)
    (Operation if is_custom else type(operation))._extend(operation, chain)


def refuse_custom(name: str) -> NoReturn:
    raise PlanError(f"{name} is for a custom FFCV Operation, which cannot run here. {INSTEAD}")
