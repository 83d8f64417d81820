"""What a stage did to some images, in the form in which the keys that follow them do the same."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchwire.native.jit import Ints, Records, kernel
from batchwire.native.refs import StoredImage, image_refs
from batchwire.pixels import edits
from batchwire.pixels.programs import WARP, run_warps
from batchwire.pixels.render_plain import BORDERS, source_pixels
from batchwire.pixels.viewport import BILINEAR, X, Y, whole_viewports
from batchwire.schema import Size


class Move(NamedTuple):
    """Each image was either cut through a viewport, or warped by a program."""

    sizes: Ints
    """The height and the width of each image before the move, `[n, 2]`."""
    viewports: Records
    """They show the whole images if there are programs."""
    programs: Records | None = None
    border: str = "constant"

    @classmethod
    def resizing(cls, before: Size, after: Size) -> "Move":
        """The move of one image that is resized."""
        sizes = np.array([before], np.int64)
        viewports = whole_viewports(sizes)
        edits.resize(viewports, after, 0, BILINEAR)
        return cls(sizes, viewports)

    def labels(self, labels: NDArray[Any], at: int) -> NDArray[Any]:
        """Moves unsigned `[H, W]` labels as a mask of image `at` moves. What is uncovered gets the label 0."""
        if self.programs is None:
            constant = self.border == "constant"
            return _through_viewport(labels, self.viewports[at], BORDERS[self.border], constant)
        program = self.programs[at : at + 1].copy()
        if not (program["code"] == WARP).any():
            return labels
        warped, program["bilinear"] = labels.copy(), False
        refs = image_refs([StoredImage.of_pixels(warped[:, :, None])])
        run_warps(refs.table, program, np.zeros((program.shape[1], 1), labels.dtype))
        return warped


@kernel
def _through_viewport(labels: NDArray[Any], viewport: Records, border: int, constant: bool) -> NDArray[Any]:
    down, across = viewport[Y], viewport[X]
    rows, columns = source_pixels(down, border), source_pixels(across, border)
    top, bottom = (down["begin"], down["end"]) if constant else (0, len(rows))
    left, right = (across["begin"], across["end"]) if constant else (0, len(columns))
    out = np.zeros((len(rows), len(columns)), labels.dtype)
    for y in range(top, bottom):
        line, out_line = labels[rows[y]], out[y]
        for x in range(left, right):
            out_line[np.uint64(x)] = line[np.uint64(columns[x])]
    return out
