"""Lays cards out on a sheet, and paints them."""

import colorsys
import functools
import math

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from batchwire.errors import SchemaError
from batchwire.native.refs import check_pixels
from batchwire.previews.cards import Box, Card, Panel, title

_PAPER, _INK, _FAINT, _BOX = (245, 245, 245), (20, 20, 20), (110, 110, 110), (255, 230, 0)
_GAP, _LINE, _FONT_SIZE, _NARROWEST, _DOT = 8, 16, 12, 140, 3
_IGNORED = 255
"""With negative numbers, the usual marks of pixels that have no label."""


def sheet_of(cards: list[Card], size: int, columns: int | None) -> Image.Image:
    panels = max(len(card.panels) for card in cards)
    top = _LINE if panels > 1 else 0
    tallest = max(_fitted(panel, size)[1] for card in cards for panel in card.panels)
    width = max(panels * (size + _GAP // 2) - _GAP // 2, _NARROWEST) + _GAP
    height = top + tallest + _LINE * len(cards[0].lines) + _GAP
    columns = min(columns or max(1, round(math.sqrt(len(cards) * height / width))), len(cards))
    whole = _GAP + columns * width, _GAP + math.ceil(len(cards) / columns) * height
    try:
        check_pixels(whole[1], whole[0])
    except ValueError:
        raise SchemaError(f"the sheet would be {whole[1]}x{whole[0]} pixels. Draw fewer samples, or smaller") from None
    sheet = Image.new("RGB", whole, _PAPER)
    pen = ImageDraw.Draw(sheet)
    for at, card in enumerate(cards):
        left, upper = _GAP + at % columns * width, _GAP + at // columns * height
        for number, panel in enumerate(card.panels):
            x = left + number * (size + _GAP // 2)
            sheet.paste(_painted(panel, size), (x, upper + top))
            if top:
                pen.text((x, upper), _cut(title(panel.key), size), _FAINT, _font())
        below = upper + top + max(_fitted(panel, size)[1] for panel in card.panels) + 1
        for number, line in enumerate(card.lines):
            pen.text((left, below + number * _LINE), _cut(line, width - _GAP), _INK if number else _FAINT, _font())
    return sheet


@functools.cache
def _font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Prefers a font of the system, since Pillow's own has few letters beyond ASCII."""
    for name in ("DejaVuSans.ttf", "Arial Unicode.ttf", "arial.ttf"):
        try:
            return ImageFont.truetype(name, _FONT_SIZE)
        except (OSError, ImportError):
            continue
    return ImageFont.load_default(_FONT_SIZE)


def _cut(text: str, width: int) -> str:
    if _font().getlength(text) <= width:
        return text
    text = text[: width // 3]
    while text and _font().getlength(f"{text}...") > width:
        text = text[:-1]
    return f"{text}..."


def _fitted(panel: Panel, size: int) -> tuple[int, int]:
    """The width and height of a panel whose longer side is scaled to `size`."""
    height, width = (max(1, round(side * size / max(panel.size))) for side in panel.size)
    return width, height


def _painted(panel: Panel, size: int) -> Image.Image:
    fitted = _fitted(panel, size)
    picture = Image.new("RGB", fitted, "black" if panel.pixels is None else "grey")
    if panel.pixels is not None:
        # Small images are not smoothed, so that what shows is what a model gets.
        method = Image.Resampling.NEAREST if size >= 2 * max(panel.size) else Image.Resampling.BICUBIC
        image = Image.fromarray(panel.pixels).resize(fitted, method)
        picture.paste(image, mask=image if image.mode == "RGBA" else None)
    if panel.mask is not None:
        tint = _tint(panel.mask, fitted, 255 if panel.pixels is None else 120)
        picture.paste(tint, mask=tint)
    for marks in panel.marks:
        for number, region in enumerate(marks.regions):
            tint = _tint(region * (1 + number % (_IGNORED - 1)), fitted, 90)
            picture.paste(tint, mask=tint)
    scale, pen = np.divide(fitted, panel.size[::-1]), ImageDraw.Draw(picture)
    for box in panel.boxes:
        _outline(picture, box, np.tile(scale, 2))
    for marks in panel.marks:
        for number, points in enumerate(marks.points):
            centres = (points + 0.5) * scale
            for x, y in centres[((centres >= 0) & (centres <= fitted)).all(1)].tolist():
                pen.ellipse((x - _DOT, y - _DOT, x + _DOT, y + _DOT), _colour(1 + number), _INK)
    return picture


def _colour(label: int) -> tuple[int, ...]:
    """A label's colour. Multiples of the golden ratio keep the hues of near numbers apart."""
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb((label - 1) * 0.618034 % 1, 0.75, 1))


def _tint(mask: np.ndarray, fitted: tuple[int, int], opacity: int) -> Image.Image:
    """Colours a mask. Label 0 is clear, and each region has an opaque edge."""
    across, down = (
        (np.arange(new) * 2 + 1) * old // (2 * new) for new, old in zip(fitted, mask.shape[::-1], strict=True)
    )
    shown = np.nan_to_num(mask[np.ix_(down, across)]).round() if mask.dtype.kind == "f" else mask[np.ix_(down, across)]
    labels, which = np.unique(shown, return_inverse=True)
    colours = [(255, 255, 255) if label < 0 or label == _IGNORED else _colour(label) for label in labels.tolist()]
    around = np.pad(shown, 1, mode="edge")
    edge = np.any(
        [near != shown for near in (around[2:, 1:-1], around[:-2, 1:-1], around[1:-1, 2:], around[1:-1, :-2])], 0
    )
    alpha = np.where(shown == 0, 0, np.where(edge, 255, opacity))
    return Image.fromarray(np.dstack([np.array(colours)[which.reshape(shown.shape)], alpha]).astype(np.uint8))


def _outline(picture: Image.Image, box: Box, scale: np.ndarray) -> None:
    corners = np.nan_to_num(box.corners * scale).clip(-4, np.tile(picture.size, 2) + 4).round()
    left, top, right, bottom = map(int, corners)
    if right <= left or bottom <= top:  # Such as one that a crop left outside.
        return
    pen, colour = ImageDraw.Draw(picture), _BOX if box.label is None else _colour(box.label)
    pen.rectangle((left, top, right - 1, bottom - 1), outline=colour, width=2)
    if box.name:
        name, place = _cut(box.name, picture.width), (max(left, 0), top - _LINE + 1 if top >= _LINE else max(top, 0))
        pen.rectangle((place, (place[0] + _font().getlength(name) + 3, place[1] + _LINE - 2)), fill=colour)
        pen.text((place[0] + 2, place[1]), name, _INK, _font())
