"""Writes new values into stored steps, for `ReplayBuffer.update`."""

from collections.abc import Container, Mapping
from typing import Any

from tensordict import is_tensor_collection

from batchwire.buffers.columns import IS_INIT, TRAJECTORY_ID, Columns, leaves_of
from batchwire.buffers.ring_tensors import RingTensors
from batchwire.buffers.tensors import as_index
from batchwire.errors import SchemaError
from batchwire.schema import Key, key_name


def update(ring: RingTensors, index: Any, values: Any, pooled: Container[Key], n_step: int) -> None:
    indices = as_index(index)
    if not (isinstance(values, Mapping) or is_tensor_collection(values)):
        raise SchemaError(f'values is a dict or a TensorDict, such as {{"latent": z}}, not {type(values).__name__}')
    specs = ring.columns.specs
    keys = list(leaves_of(values))
    for key in keys:
        if key not in specs:
            raise SchemaError(f"the buffer has no {key_name(key)}. Give every step that key from the first, as zeros")
        if key in (*ring.columns.flags, IS_INIT, TRAJECTORY_ID):
            raise SchemaError(f"{key_name(key)} says where trajectories end, so it cannot be updated")
        if (key[1:] if key[0] == "next" else key) in pooled:
            raise SchemaError(f"steps share the frames of {key_name(key)}. To update it, leave out compact=")
        if key[0] == "next" and n_step > 1:
            raise SchemaError(
                f"with n_step={n_step}, a sample's {key_name(key)} is not of the step that its index names"
            )
    leaves = Columns({key: specs[key] for key in keys}, {}).conform(values, tuple(indices.shape))
    slots, foreign = ring.slots_of(indices.to(ring.counts.device).reshape(-1))
    ring.write(slots, {key: leaf.reshape(len(slots), *specs[key].dims) for key, leaf in leaves.items()}, foreign)
