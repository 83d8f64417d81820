"""The optional dependencies, and how a user gets one that is missing."""

import importlib.util
from typing import Any


def advice(extra: str) -> str:
    """The sentence that tells a user how to install an extra."""
    return f'Install the {extra} extra: pip install ".[{extra}]" in a clone of batchwire'


def require(package: str, module: str) -> None:
    """Stops the import of `module` unless `package`, which has an extra of its own name, is installed."""
    if importlib.util.find_spec(package) is None:
        raise ModuleNotFoundError(f"{module} needs {package}. {advice(package)}", name=package)


def imported(package: str, extra: str, purpose: str) -> Any:
    """Imports a package when it is first needed. `purpose` starts the message if it is missing."""
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"{purpose} needs {package}. {advice(extra)}", name=package) from error
