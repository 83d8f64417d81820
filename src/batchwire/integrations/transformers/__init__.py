"""transformers' `Trainer`, for a `Loader` in the place of a dataset."""

from batchwire import extras

extras.require("transformers", __name__)

from batchwire.integrations.transformers.trainer import Trainer

__all__ = ["Trainer"]
