"""The optional dependencies, and how a user gets one that is missing."""

import importlib.util
from typing import Any

_REQUIREMENTS = {
    "accelerate": ["accelerate"],
    "gymnasium": ["gymnasium>=1.4"],
    "hdf5": ["h5py>=3.11"],
    "lightning": ["lightning"],
    "media": ["av>=18"],
    "s3": ["s3fs"],
    "transformers": ["transformers>=5.27", "accelerate"],
}


def advice(extra: str) -> str:
    """The sentence that tells a user how to install an extra.

    It names the extra's packages and not batchwire, which is on no index, so it works however batchwire was installed.
    """
    requirements = " ".join(f'"{requirement}"' for requirement in _REQUIREMENTS[extra])
    return f"Install the packages of the {extra} extra: pip install {requirements}"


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
