"""FFCV's `Compiler`, which only a custom operation needs."""

from typing import NoReturn

from batchwire.ffcv.pipeline.operation import refuse_custom

__all__ = ["Compiler"]


class Compiler:
    """Its settings cannot change a batch and are ignored. Its other methods raise a `PlanError`."""

    @staticmethod
    def set_enabled(b: bool) -> None:
        """Kernels are always compiled."""

    @staticmethod
    def set_num_threads(n: int) -> None:
        """Each loader has its own `num_workers`."""

    @staticmethod
    def compile(code: object, signature: object = None) -> NoReturn:
        refuse_custom("Compiler.compile")

    @staticmethod
    def get_iterator() -> NoReturn:
        refuse_custom("Compiler.get_iterator")
