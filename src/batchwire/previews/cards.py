"""What the sheet shows of one sample: which masks, boxes and marks go on which image, and the words below."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from batchwire.data.class_names import LABEL
from batchwire.data.source import spread_rows
from batchwire.fields.base import Marks
from batchwire.fields.table import FIELDS
from batchwire.previews.levels import as_colours
from batchwire.previews.samples import Sample
from batchwire.previews.waves import wave_of
from batchwire.schema import Key, Kind, Spec, quote, shared_depth
from batchwire.stages.conversion import Affine

Names: TypeAlias = Mapping[Key, Sequence[str]]
"""The name of each value of some keys."""

_BOX_LABELS = re.compile("label|class|categor", re.IGNORECASE)
_MOST_LINES, _MOST_NUMBERS, _MOST_CHARACTERS, _MOST_FRAMES = 6, 8, 300, 4


class Box(NamedTuple):
    corners: np.ndarray
    label: int | None
    name: str


@dataclass
class Panel:
    key: Key
    pixels: np.ndarray | None = None
    mask: np.ndarray | None = None
    boxes: list[Box] = field(default_factory=list)
    marks: list[Marks] = field(default_factory=list)

    @property
    def size(self) -> tuple[int, ...]:
        shown = self.mask if self.pixels is None else self.pixels
        assert shown is not None
        return tuple(shown.shape[:2])


class Card(NamedTuple):
    panels: list[Panel]
    lines: list[str]


def cards_of(
    samples: list[Sample],
    kinds: Mapping[Key, Kind],
    specs: Mapping[Key, Spec],
    names: Names,
    undo: Mapping[Key, Affine],
) -> list[Card]:
    images = [key for key, kind in kinds.items() if kind == "image"]
    sounds = [key for key, kind in kinds.items() if kind == "audio"]
    shown = {key: _panels_of(key, samples, undo.get(key)) for key in images}
    labels = {key: _labels_of(key, samples, kinds) for key, kind in kinds.items() if kind == "boxes"}
    told = [key for key, kind in kinds.items() if not (key in images or FIELDS[kind].follows_image)]
    told = [key for key in told if key not in labels.values()]
    told.sort(key=lambda key: key not in names)
    cards = []
    for at, (row, values) in enumerate(samples):
        panels = [panel for key in images for panel in shown[key][at]]
        for key in (key for key, kind in kinds.items() if kind == "mask"):
            for frame_key, mask in _shown_frames(key, values[key], 2).items():
                _add_mask(panels, key, frame_key, mask)
        head = f"#{row}   {'x'.join(map(str, panels[0].size))}" if panels else f"#{row}"
        panels += [Panel(key, wave_of(values[key])) for key in sounds]
        for key, label_key in labels.items():
            numbers = [None] * len(values[key]) if label_key is None else values[label_key].tolist()
            called = names.get(label_key or (), ())
            boxes = (Box(box, label, _short(label, called)) for box, label in zip(values[key], numbers, strict=True))
            _nearest(panels, key).boxes.extend(boxes)
        for key, kind in kinds.items():
            marks = FIELDS[kind].marks(values[key])
            if marks is not None:
                _nearest(panels, key).marks.append(marks)
        words = {key: _duration(values[key], specs.get(key)) for key in sounds}
        lines = [
            f"{title(key)}: {words.get(key) or _described(values[key], names.get(key, ()), key)}"
            for key in told[:_MOST_LINES]
        ]
        cards.append(Card(panels, [head, *lines]))
    return cards


def _panels_of(key: Key, samples: list[Sample], undo: Affine | None) -> list[list[Panel]]:
    """For each sample, the panel of its image, or those of some frames of its clip."""
    shown = [_shown_frames(key, sample.values[key], 3) for sample in samples]
    colours = iter(as_colours([frame for frames in shown for frame in frames.values()], undo))
    return [[Panel(frame_key, next(colours)) for frame_key in frames] for frames in shown]


def _shown_frames(key: Key, picture: np.ndarray, frame_sides: int) -> dict[Key, np.ndarray]:
    """The picture, or a few frames from the first of its clip to the last, each under the key of its panel."""
    if picture.ndim == frame_sides:
        return {key: picture}
    return {(*key, str(frame)): picture[frame] for frame in spread_rows(len(picture), _MOST_FRAMES).tolist()}


def title(key: Key) -> str:
    return _plain("/".join(key))


def _plain(text: object) -> str:
    return quote(str(text)[:_MOST_CHARACTERS])[1:-1].replace('\\"', '"')


def _nearest(panels: Iterable[Panel], key: Key) -> Panel:
    """The panel that is nearest in the tree of keys, which is how the loader pairs a key with an image."""
    return max(panels, key=lambda panel: shared_depth(panel.key, key))


def _add_mask(panels: list[Panel], key: Key, frame_key: Key, mask: np.ndarray) -> None:
    """A mask that has no image of its size, or whose image has a mask already, gets a panel of its own.

    A frame of a clip of masks goes only on the frame of the same number.
    """
    fitting = [panel for panel in panels if panel.pixels is not None and panel.size == mask.shape]
    fitting = [panel for panel in fitting if frame_key == key or panel.key[-1] == frame_key[-1]]
    under = _nearest(fitting, key) if fitting else None
    if under is not None and under.mask is None:
        under.mask = mask
    else:
        panels.append(Panel(frame_key, under.pixels if under else None, mask))


def _labels_of(boxes: Key, samples: list[Sample], kinds: Mapping[Key, Kind]) -> Key | None:
    """A key that is named like labels, and has an integer for each box."""

    def fits(value: Any, count: int) -> bool:
        return isinstance(value, np.ndarray) and value.dtype.kind in "iu" and value.shape == (count,)

    named = [key for key in kinds if _BOX_LABELS.search(key[-1])]
    fitting = [key for key in named if all(fits(values[key], len(values[boxes])) for _, values in samples)]
    return max(fitting, key=lambda key: shared_depth(key, boxes), default=None)


def _short(label: int | None, names: Sequence[str]) -> str:
    return "" if label is None else _plain(names[label] if 0 <= label < len(names) else label)


def _duration(samples: np.ndarray, spec: Spec | None) -> str:
    rate = dict(spec.arguments).get("sample_rate") if spec else None
    return f"{len(samples) / rate:.2f} s at {rate:,} Hz" if rate else f"{len(samples):,} samples"


def _described(value: Any, names: Sequence[str], key: Key) -> str:
    if isinstance(value, bytes):
        return f"{len(value):,} bytes"
    if not isinstance(value, np.ndarray):
        return _plain(value)
    if value.shape in ((), (1,)) and value.dtype.kind in "iu" and 0 <= value.item() < len(names):
        return f"{_plain(names[value.item()])} ({value.item()})"
    if value.ndim == 1 and value.dtype.kind == "f" and (len(names) or key == LABEL) and _is_mixture(value):
        likeliest = [int(label) for label in np.argsort(-value, kind="stable")[:2] if value[label] > 0]
        return ", ".join(f"{_short(label, names)} {value[label]:.0%}" for label in likeliest)
    if value.ndim > 1 or value.size > _MOST_NUMBERS:
        return f"array {list(value.shape)}"
    numbers = ", ".join(f"{one:.4g}" if isinstance(one, float) else str(one) for one in value.reshape(-1).tolist())
    return f"[{numbers}]" if value.ndim else numbers


def _is_mixture(shares: np.ndarray) -> bool:
    return bool((shares >= 0).all() and abs(shares.sum() - 1) < 0.01)
