"""The optional dependencies, and how a user gets one that is missing."""

import importlib.util


def advice(extra: str) -> str:
    return f'Install the {extra} extra: pip install ".[{extra}]" in a clone of batchwire'


def require(package: str, module: str) -> None:
    """Stops the import of `module` unless `package`, which has an extra of its own name, is installed."""
    if importlib.util.find_spec(package) is None:
        raise ModuleNotFoundError(f"{module} needs {package}. {advice(package)}", name=package)
