"""FFCV's `PipelineSpec`, which makes several outputs of one field."""

from batchwire.errors import PlanError

__all__ = ["PipelineSpec"]


class PipelineSpec:
    """Can be imported. Making one raises a `PlanError` that says what to write instead."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise PlanError(
            "PipelineSpec cannot be used here. Give each field a list of operations; for several outputs of one "
            "image, use batchwire.Loader with stages.Views"
        )
