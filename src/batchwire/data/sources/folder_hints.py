"""Spots folders whose subfolders are not the classes of the files in them."""

import re
from collections.abc import Sequence
from pathlib import Path

from batchwire.data.sources.lerobot_metadata import is_lerobot
from batchwire.schema import quote

METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
"""The files in which Hugging Face's image folders keep their labels."""

_SPLIT = re.compile(
    r"(?:.*[-_ ])?(?:(train)(?:ing)?|(val)(?:id|idation)?|(test)(?:ing)?|(dev)|(eval))[-_ ]?(?:\d+|set|data|images)?",
    re.IGNORECASE,
)
_IMAGES = re.compile(r"(jpeg)?images|imgs?", re.IGNORECASE)
_TARGETS = re.compile(r"masks?|labels?|annotations?|segmentation.*", re.IGNORECASE)


def folder_doubt(root: Path, classes: Sequence[str], metadata: Sequence[Path]) -> str | None:
    """Says why the labels may be wrong, and what to do. `classes` are the subfolders that hold images."""
    confirm = "If the subfolders are the classes, name them with classes=" if classes else ""
    if metadata:
        confirm = confirm or 'For the images alone, open the folder with keys="image"'
        return (
            f"{quote(metadata[0])} is not read, so its columns are left out. To have them, open that file, with "
            f"its column of paths declared as fields.Image(). {confirm}"
        )
    recording = next(filter(is_lerobot, (root / name for name in classes)), None)
    if recording:
        return (
            f"{quote(recording)} is taken for a class, but is a LeRobot dataset. Open that folder itself, "
            f"for its steps and actions. {confirm}"
        )
    if _are_splits(classes):
        split = next(name for name in reversed(classes) if _SPLIT.fullmatch(name))
        return (
            f"the subfolders of {quote(root)} are taken for its classes, but look like splits. "
            f"Open one, such as {quote(root / split)}. {confirm}"
        )
    images = [name for name in classes if _IMAGES.fullmatch(name)]
    if images and (len(classes) == 1 or any(map(_TARGETS.fullmatch, classes))):
        return (
            f"{quote(root / images[0])} is taken for a class, so the labels say nothing about its images. "
            f"Open that folder itself, for images without labels. {confirm}"
        )
    return None


def _are_splits(classes: Sequence[str]) -> bool:
    """A "train" among buses and trucks is a class, and so are a "bullet_train" and a "freight_train"."""
    matches = [match for match in map(_SPLIT.fullmatch, classes) if match]
    sorts = {match.lastindex for match in matches}
    return bool(matches) and 2 * len(matches) >= len(classes) and (len(sorts) > 1 or len(classes) == 1)
