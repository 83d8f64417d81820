"""The saved form of a whole replay buffer, for a file and for a `state_dict` alike. `state.py` has the ring's part."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from batchwire.arguments import integer
from batchwire.buffers import state
from batchwire.buffers.arena import Arena
from batchwire.buffers.device_ring import host_ring
from batchwire.buffers.holder import Holder
from batchwire.buffers.ring import DRAWS, Ring
from batchwire.buffers.settings import Settings
from batchwire.errors import BatchwireError, FormatError, PlanError
from batchwire.native.jit import Bytes

_FORMAT, _VERSION = "batchwire-replay", 1


def describe(holder: Holder) -> tuple[dict[str, Any], dict[str, list[Bytes]]]:
    """Returns the header and the sections of a save. The sections are views of the ring, so the caller has the lock."""
    ring, sections = state.describe(host_ring(holder.ring)) if holder.ring else (None, {})
    header = {"format": _FORMAT, "version": _VERSION, "settings": holder.settings.to_json()}
    if holder.shared:
        header["shared"] = True
    if holder.hindsight:
        header["hindsight"] = True
    if holder.limit:
        header["rate_limit"] = holder.limit.to_json(holder.ring)
    draws = holder.ring.tally[DRAWS] if holder.ring else 0
    return {**header, "mapped": holder.folder is not None, "draws": draws, "ring": ring}, sections


def options_of(header: Any) -> dict[str, Any]:
    """Returns the arguments that a saved buffer was made with, but for its devices, path and hindsight."""
    _check_version(header)
    limit = header["rate_limit"]["options"] if "rate_limit" in header else {}
    return {**vars(Settings.from_json(header["settings"])), "shared": header.get("shared", False), **limit}


def restore(holder: Holder, header: Mapping[str, Any], sections: state.Sections) -> None:
    """Gives a buffer the saved contents, generator and beta. If that fails, it keeps its own."""
    settings, saved = holder.settings, Settings.from_json(header["settings"])
    draws = integer("draws", header["draws"], 0)

    def make(arena: Arena) -> Ring | None:
        if header["ring"] is None:
            return None
        shape = (settings.num_envs, settings.length, bool(settings.priority))
        ring = state.restore(header["ring"], sections, *shape, arena)
        holder.check(ring.columns)
        ring.tally[DRAWS] = draws
        if holder.limit:
            holder.limit.restore(ring, header.get("rate_limit"))
        return ring

    holder.replace_ring(make, saved.seed)
    if settings.priority and saved.priority:
        settings.priority.beta = saved.priority.beta


def state_dict(holder: Holder) -> dict[str, Any]:
    with holder.lock:
        header, sections = describe(holder)
        copies = {name: torch.from_numpy(np.concatenate(arrays, axis=None)) for name, arrays in sections.items()}
        holder.require_unchanged()
        return {**header, "sections": copies}


def load_state_dict(holder: Holder, saved: Mapping[str, Any]) -> None:
    try:
        _check_version(saved)
        holder.settings.require_like(Settings.from_json(saved["settings"]))
        require_hindsight(holder, saved)
        restore(holder, saved, state.TensorSections(saved["sections"]))
    except BatchwireError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise FormatError(f"the state of the replay buffer is damaged: {error!r}") from error


def require_hindsight(holder: Holder, header: Mapping[str, Any]) -> None:
    if header.get("hindsight") and not holder.hindsight:
        raise PlanError("the saved buffer relabelled its goals. Pass hindsight= again, with fraction=0 if it is not to")


def _check_version(header: Any) -> None:
    if not isinstance(header, Mapping) or header.get("format") != _FORMAT:
        raise FormatError("not the state of a replay buffer")
    if header.get("version") != _VERSION:
        raise FormatError(
            f"format version {header.get('version')!r} is not one that this release reads ({_VERSION}). "
            "Upgrade batchwire"
        )
