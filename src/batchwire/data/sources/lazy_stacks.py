"""A lazy stack whose rows differ in shape, which has no one tensor for a key and so is read as a list of samples."""

from typing import Any

import torch
from tensordict import LazyStackedTensorDict
from tensordict.utils import is_non_tensor

from batchwire.data.samples import flatten
from batchwire.fields.base import Field
from batchwire.fields.image import IMAGE_DTYPES, Image
from batchwire.fields.mask import Mask
from batchwire.fields.ragged import Ragged
from batchwire.schema import Key


def uneven_fields(data: Any) -> dict[Key, Field]:
    """A field for each key whose shape varies between the rows of a lazy stack. Other data has none."""
    if not isinstance(data, LazyStackedTensorDict) or is_non_tensor(data) or data.stack_dim:
        return {}
    tensors: dict[Key, list[torch.Tensor]] = {}
    for row in data.tensordicts:
        for key, value in flatten(row).items():
            if isinstance(value, torch.Tensor):
                tensors.setdefault(key, []).append(value)
    uneven = {key: rows for key, rows in tensors.items() if len({row.shape for row in rows}) > 1}
    images = {key: rows for key, rows in uneven.items() if _are_images(rows)}
    image_sizes = [[row.shape[1:] for row in rows] for rows in images.values()]
    fields: dict[Key, Field] = {key: Image(channels=len(rows[0])) for key, rows in images.items()}
    for key in uneven.keys() - images.keys():
        fields[key] = Mask() if [row.shape for row in uneven[key]] in image_sizes else Ragged()
    return fields


def _are_images(rows: list[torch.Tensor]) -> bool:
    return all(row.dtype in IMAGE_DTYPES and row.ndim == 3 and len(row) == len(rows[0]) for row in rows)
