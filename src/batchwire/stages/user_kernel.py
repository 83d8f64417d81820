"""The stage that compiles the user's own function."""

from collections.abc import Callable
from typing import Any

import numpy as np

from batchwire.dtypes import carrier, dtype_name
from batchwire.errors import PlanError
from batchwire.fields.table import layout_of
from batchwire.native.jit import Ints
from batchwire.pixels.frames import repeated
from batchwire.pixels.user_loop import Loop, compile_loop
from batchwire.schema import Spec
from batchwire.stages.base import Keys
from batchwire.stages.images import frame_count, is_clip, is_image
from batchwire.stages.user import UserStage


class Kernel(UserStage):
    """Compiles `function(value, rng)` with numba, and runs it on each sample's value without the GIL.

    It changes `value` in place, or returns an array of the same shape and dtype. `value` is a NumPy array: `[H, W, C]`
    for an image, and `[1]` for a scalar. `rng` is a NumPy generator, which starts alike for all keys of one sample,
    and for the frames of a clip, which come one at a time.
    Indices are checked, unless `NUMBA_BOUNDSCHECK=0` is set. The function is compiled when the loader is made.

    Args:
        keys: The keys to run on: images, masks, boxes, arrays or ragged ones. By default, every image.

    >>> def drop_a_channel(image, rng):
    ...     image[:, :, rng.integers(0, 3)] = 0
    >>> Kernel(drop_a_channel)
    Kernel(drop_a_channel)
    """

    def __init__(self, function: Callable[..., Any], *, keys: Keys = None) -> None:
        super().__init__(function, keys)
        self._loops: dict[tuple[object, ...], Loop] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_loops": {}}

    def output(self, spec: Spec) -> Spec:
        self._loop(spec)
        return spec

    def run(self, spec: Spec, addresses: Ints, sides: Ints, rng_key: int, positions: Ints, rows: Ints) -> None:
        """`sides`, `[n, 2]`, starts the shape of each value. Its second column is unused for values of one side."""
        count = frame_count(spec)
        if count > 1:
            offsets = np.outer(sides.prod(1) * spec.channels * spec.dtype.itemsize, range(count))
            addresses = (addresses[:, None] + offsets).ravel()
        self._loop(spec)(addresses, repeated(sides, count), rng_key, repeated(positions, count))

    def _loop(self, spec: Spec) -> Loop:
        name = dtype_name(spec.dtype)
        if not layout_of(spec).is_tensor or carrier(spec.dtype).name != name or name == "float16":
            raise PlanError(f"is {spec}, for which numba has no arrays. Use PerSample")
        shape = (None, None, spec.channels) if is_image(spec) else spec.shape[is_clip(spec) :]
        variant = carrier(spec.dtype), max(len(shape), 1), shape[2:]
        if variant not in self._loops:
            self._loops[variant] = compile_loop(getattr(self.function, "py_func", self.function), *variant)
        return self._loops[variant]
