"""Checks the part of a saved state that all samplers share."""

from collections.abc import Iterable, Mapping
from typing import Any

from batchwire.errors import FormatError, MismatchError
from batchwire.loading.sampling.cursor import Place

ROWS_VERSION, STREAM_VERSION = 1, "stream 1"


def saved_place(state: Mapping[str, Any], identity: Mapping[str, Any], others: Iterable[str]) -> Place:
    """Checks that a state fits a loader's `identity` and has the `others` entries too, and returns its place."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise FormatError("this is not a loader's state. Pass what loader.state_dict() returned")
    if state["version"] not in (ROWS_VERSION, STREAM_VERSION):
        raise FormatError(
            f"loader state of version {state['version']!r} is not one that this release reads ({ROWS_VERSION} or "
            f"{STREAM_VERSION!r}). Upgrade batchwire"
        )
    for name in (*identity, *Place._fields, *others):
        if name not in state:
            raise FormatError(f"the loader state is damaged: it lacks {name!r}")
        if name in identity and state[name] != identity[name]:
            raise MismatchError(
                f"the state is from another {name}: {state[name]!r}, where this loader has {identity[name]!r}. "
                "Build the loader as it was, or start a new epoch with set_epoch instead"
            )
    place = Place(state["epoch"], state["position"])
    if not all(type(count) is int and count >= 0 for count in place):
        raise FormatError(f"the loader state is damaged: no epoch has {place}")
    return place
