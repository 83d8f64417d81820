"""A stage that edits the samples of chosen rows."""

from collections.abc import Callable

import numpy as np

from batchwire.dtypes import carrier
from batchwire.native.jit import Ints
from batchwire.native.memory import bytes_at
from batchwire.schema import Key, Spec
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

    def run(self, spec: Spec, addresses: Ints, sides: Ints, stream: int, positions: Ints, rows: Ints) -> None:
        listed = self._rows.searchsorted(rows, "right") > self._rows.searchsorted(rows)
        for address, size in zip(addresses[listed].tolist(), sides[listed].tolist(), strict=True):
            shape = (*size, spec.channels) if spec.kind == "image" else spec.dims
            data = bytes_at(address, int(np.prod(shape)) * spec.dtype.itemsize)
            self.function(data.view(carrier(spec.dtype)).reshape(shape))
