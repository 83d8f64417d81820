"""FFCV's loader."""

from batchwire.ffcv.loader.loader import Loader, OrderOption

__all__ = ["Loader", "OrderOption"]
