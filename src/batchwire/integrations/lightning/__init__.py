"""What Lightning needs to keep TensorDicts whole and to resume exactly. The loader itself works without it."""

from lightning_utilities.core.imports import package_available

if not package_available("lightning"):
    raise ModuleNotFoundError("this module needs Lightning: pip install lightning", name="lightning")

from batchwire.integrations.lightning.fabric import Fabric
from batchwire.integrations.lightning.precision import precision_plugin
from batchwire.integrations.lightning.resume import ExactResume

__all__ = ["ExactResume", "Fabric", "precision_plugin"]
