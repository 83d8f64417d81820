"""FFCV's API on batchwire's loader: put `batchwire.` before each `ffcv` import, and unpack `batch.values()`."""

from batchwire.ffcv.loader import Loader
from batchwire.ffcv.writer import DatasetWriter

__all__ = ["DatasetWriter", "Loader"]
