"""What Lightning needs to keep TensorDicts whole and to resume exactly. The loader itself works without it."""

from batchwire import extras

extras.require("lightning", __name__)

from batchwire.integrations.lightning.fabric import Fabric
from batchwire.integrations.lightning.precision import precision_plugin
from batchwire.integrations.lightning.resume import ExactResume

__all__ = ["ExactResume", "Fabric", "precision_plugin"]
