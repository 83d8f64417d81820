"""A stage that edits the samples of chosen rows."""

from collections.abc import Callable

import numpy as np

from batchwire.dtypes import carrier
from batchwire.native.jit import Ints
from batchwire.pixels.user_loop import value_at
from batchwire.schema import Key, Spec
from batchwire.stages.images import is_image
from batchwire.stages.user_kernel import Kernel


class EditRows(Kernel):
    """Calls `function(value)`, in plain Python, to change a NumPy array in place. An image is `[H, W, C]`."""

    random = False

    def __init__(self, name: str, function: Callable[[np.ndarray], None], rows: Ints, key: Key) -> None:
        super().__init__(function, keys=[key])
        self._name, self._rows = name, np.unique(rows)

    @property
    def name(self) -> str:
        return self._name

    def output(self, spec: Spec) -> Spec:
        return spec

    def run(self, spec: Spec, addresses: Ints, sides: Ints, rng_key: int, positions: Ints, rows: Ints) -> None:
        listed = self._rows.searchsorted(rows, "right") > self._rows.searchsorted(rows)
        has_size = is_image(spec)
        for address, size in zip(addresses[listed].tolist(), sides[listed].tolist(), strict=True):
            self.function(value_at(address, (*size, spec.channels) if has_size else spec.dims, carrier(spec.dtype)))
