"""What the commands print."""

import json
import re
import shlex
import sys
from collections.abc import Iterable, Sequence

from batchwire.errors import inert

_FLAGS = {
    'mode="overwrite"': "--overwrite",
    'mode="append"': "--append",
    'with on_error="skip"': "with pack --on-error skip",
    'shuffle="quasi"': "--shuffle quasi",
    'fields.Image(mode="RGB")': "--image-mode RGB",
    'fields.Image(mode="RGBA")': "--image-mode RGBA",
    'fields.Image(mode="L")': "--image-mode L",
    'mode="RGB"': "--image-mode RGB",
    "max_side and quality": "--max-side and --quality",
    "Pass max_side": "Pass --max-side",
    "batchwire.open(..., keys=)": "--key",
    "batchwire.open(..., fill=)": "--fill KEY=VALUE",
    "fill=": "--fill",
    "categories=": "--categories",
    "declare it as fields.Text()": "give --field KEY=text",
    "declare it as fields.Json()": "give --field KEY=json",
    "batchwire.open another cache_dir=": "another --cache-dir",
    "cache_limit=": "--cache-limit",
    'keys="image"': "--key image",
    "classes=names": "--classes",
    "classes=": "--classes",
    "keys=": "--key",
    "fields=": "--field",
    "split=": "--split",
    "device=": "--device ",
}
_QUOTED = r'"(?:\\.|[^"\\])*"'
_WITHOUT_FLAG = rf'(?P<python>(?:fields|classes)=\{{(?:{_QUOTED}|[^"}}])*\}})'
# The last choice passes over a user's text, which messages put in quotes.
_ARGUMENT = re.compile("|".join([_WITHOUT_FLAG, *map(re.escape, _FLAGS), _QUOTED]))
_DECLARATION = re.compile(r'fields=\{"([^"\\]*)": fields\.(\w+)\(\)\}, or fields\.(\w+)\(\)')


class UsageError(Exception):
    """The arguments are at fault, rather than the data."""


def one_line(message: object) -> str:
    """A message of the library, and its notes, with flags in the place of Python's arguments."""
    said = str(message)
    if isinstance(message, OSError) and message.filename is not None and message.strerror:
        said = f"{json.dumps(str(message.filename), ensure_ascii=False)}: {message.strerror}"
    lines = [*said.split("\n"), *getattr(message, "__notes__", ())]
    text = " ".join(filter(None, (line.strip(" ") for line in lines)))
    text = _DECLARATION.sub(_as_field_flags, text)
    return inert(_ARGUMENT.sub(_as_flag, text))


def _as_flag(found: re.Match[str]) -> str:
    if found["python"]:
        return f"batchwire.open(..., {found[0]}) in Python, since no flag does that"
    return _FLAGS.get(found[0], found[0])


def _as_field_flags(found: re.Match[str]) -> str:
    key, first, second = found.groups()
    return ", or ".join(f"--field {shlex.quote(f'{key}={kind.lower()}')}" for kind in (first, second))


def tell(message: str) -> None:
    from tqdm import tqdm

    tqdm.write(f"batchwire: {inert(message)}", file=sys.stderr)  # Above any progress bar.


def print_table(lines: Iterable[Sequence[str]]) -> None:
    cells = [list(map(inert, line)) for line in lines]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for line in cells:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def in_units(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:.1f} {' KMGT'[power]}iB" if power else counted(size, "byte")
