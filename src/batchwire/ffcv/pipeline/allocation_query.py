"""FFCV's `AllocationQuery`, which only a custom operation needs."""

from batchwire.ffcv.pipeline.operation import refuse_custom

__all__ = ["AllocationQuery"]


class AllocationQuery:
    """Can be imported. Making one raises a `PlanError` that says what to write instead."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        refuse_custom("AllocationQuery")
