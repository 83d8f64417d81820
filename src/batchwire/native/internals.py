"""The way to numba's private names. Whoever asks for one has a way to do without it."""

import importlib
from typing import Any

import numba

NEWEST_TESTED_NUMBA = (0, 68)


def private(module: str, name: str) -> Any:
    """A name in a module of `numba.core`, or None if this release of numba lacks it."""
    try:
        return getattr(importlib.import_module(f"numba.core.{module}"), name)
    except (ImportError, AttributeError):
        return None


def numba_is_tested() -> bool:
    """Whether to skip or replace steps of numba's work, where a change could crash the process rather than raise."""
    return tuple(map(int, numba.__version__.split(".")[:2])) <= NEWEST_TESTED_NUMBA
