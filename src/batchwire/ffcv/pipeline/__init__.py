"""The names that a custom operation imports. They exist so that its error can say what to write instead."""

from batchwire.ffcv.pipeline.compiler import Compiler
from batchwire.ffcv.pipeline.pipeline_spec import PipelineSpec

__all__ = ["Compiler", "PipelineSpec"]
