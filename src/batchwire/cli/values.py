"""From the text of an argument to its value."""

import json
import math
import re
from argparse import ArgumentTypeError
from collections.abc import Callable
from typing import Any

KINDS = ("array", "audio", "boxes", "bytes", "image", "json", "keypoints", "mask", "masks", "ragged", "text", "video")
"""The kinds that --field offers. They are not read from the table of fields, whose imports would slow --help down."""

_SIZE = re.compile(r"(\d{1,18}(?:\.\d+)?) ?(?:([kmgt])(i?b)?|b)?", re.IGNORECASE)


def whole(least: int, most: int = 2**31 - 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (re.fullmatch(r"[0-9]{1,20}", text) and least <= int(text) <= most):
            raise ArgumentTypeError(f"{text!r} is not a whole number from {least:,} to {most:,}")
        return int(text)

    return parse


def seconds(text: str) -> float:
    try:
        value = float(text)
        if 0 < value < math.inf:
            return value
    except ValueError:
        pass
    raise ArgumentTypeError(f"{text!r} is not a number of seconds above 0")


def size(text: str) -> int:
    """As in GNU's tools, M and MiB are powers of 1024, and MB is a power of 1000."""
    found = _SIZE.fullmatch(text)
    if found:
        number, unit, suffix = found.groups("")
        base, power = 1000 if suffix.lower() == "b" else 1024, "kmgt".index(unit.lower()) + 1 if unit else 0
        value = int(float(number) * base**power)
        if value:
            return value
    raise ArgumentTypeError(f"{text!r} is not a size such as 4096, 64M, 500MB or 1.5GiB")


def rows(text: str) -> list[int]:
    if not re.fullmatch(r"-?[0-9]{1,18}(, ?-?[0-9]{1,18})*", text):
        raise ArgumentTypeError(f"{text!r} is not a list of rows such as 0,5,17")
    return list(map(int, text.split(",")))


def key(text: str) -> tuple[str, ...]:
    if not text.startswith("["):
        return tuple(text.split("/"))
    parts = _json(text)
    if not (isinstance(parts, list) and parts and all(isinstance(part, str) for part in parts)):
        raise ArgumentTypeError(f"""{text!r} is not a key such as image, cameras/front or '["a/b"]'""")
    return tuple(parts)


def field(text: str) -> tuple[tuple[str, ...], str]:
    name, _, kind = text.rpartition("=")
    if not name or kind not in KINDS:
        raise ArgumentTypeError(f"{text!r} is not KEY=KIND, with a kind among {', '.join(KINDS)}")
    return key(name), kind


def fill(text: str) -> tuple[tuple[str, ...], object]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise ArgumentTypeError(f"{text!r} is not KEY=VALUE, such as age=-1 or caption=none")
    parsed = _json(value)
    return key(name), value if parsed is None and value != "null" else parsed


def options(text: str) -> dict[str, Any]:
    parsed = _json(text)
    if not isinstance(parsed, dict):  # The text is not repeated, since it may hold a secret.
        raise ArgumentTypeError("""it must be a JSON object, such as '{"anon": true}'""")
    return parsed


def _json(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None
