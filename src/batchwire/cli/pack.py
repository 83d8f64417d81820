"""`batchwire pack`."""

import contextlib
from argparse import Namespace
from collections.abc import Callable, Iterator

import torch

from batchwire.cli import sources, terminal
from batchwire.cli.terminal import UsageError, counted
from batchwire.data.dataset import Dataset, source_of
from batchwire.data.store.parts import PART_BYTES
from batchwire.data.writing.writer import write
from batchwire.errors import BatchwireError, SchemaError
from batchwire.fields.base import Field
from batchwire.fields.image import Image
from batchwire.schema import KeyLike, Spec, key_name, quote

_MOST_NAMED = 20


def run(arguments: Namespace) -> None:
    if arguments.report is not None and arguments.on_error != "skip":
        raise UsageError("--report lists the samples that are left out, so it needs --on-error skip")
    image = _image_field(arguments)
    data = sources.open_sources(arguments, arguments.dest)
    fields = {} if image is None else _fields(data, image)
    with _skipping(arguments) as skipped, sources.reaching([arguments.dest]):
        packed = write(
            arguments.dest,
            data,
            fields,
            mode=arguments.mode,
            shuffle=arguments.shuffle,
            seed=arguments.seed,
            on_error=skipped if arguments.on_error == "skip" else "raise",
            part_size=arguments.part_size or PART_BYTES,
            storage_options=sources.storage_options_for(arguments.dest, arguments),
            num_workers=arguments.workers,
            progress=arguments.progress,
        )
    size = terminal.in_units(source_of(packed).stored_bytes() or 0)
    listed = f", which {quote(arguments.report)} lists" if arguments.report else ""
    left_out = f" Left out {counted(skipped.count, 'sample')}{listed}." if skipped.count else ""
    print(
        f"Packed {counted(len(data) - skipped.count, 'sample')}.{left_out} "
        f"{sources.shown(arguments.dest)} has {counted(len(packed), 'row')} in {size}."
    )


def _image_field(arguments: Namespace) -> Image | None:
    """The image field that the flags ask for. With no flag there is none, so that an append keeps its settings."""
    settings = {"max_side": arguments.max_side, "quality": arguments.quality, "mode": arguments.image_mode}
    if not any(settings.values()):
        return None
    if arguments.image_mode == "RGBA" and (arguments.max_side or arguments.quality):
        raise UsageError("JPEG has no alpha channel, so --image-mode RGBA cannot go with --max-side or --quality")
    try:
        return Image(**settings)
    except SchemaError as error:
        raise UsageError(f"--max-side is too large. {error}") from None


def _fields(data: Dataset, image: Image) -> dict[KeyLike, Field]:
    specs = source_of(data).specs
    faults = {key: _unfit(spec, image) for key, spec in specs.items() if spec.kind == "image"}
    fields: dict[KeyLike, Field] = {key: image for key, fault in faults.items() if fault is None}
    notes = [f"{key_name(key)} {fault}" for key, fault in faults.items() if fault is not None]
    if not fields:
        reason = "; ".join(notes) or f"the keys are {data.schema}. Name an array or bytes with --field KEY=image"
        raise UsageError(f"there is no image to re-encode or convert: {reason}")
    for note in notes:
        terminal.tell(f"warning: {note}, so it is stored as it is")
    return fields


def _unfit(spec: Spec, image: Image) -> str | None:
    """Why the images of a spec cannot be re-encoded or converted, if they cannot."""
    if spec.dtype != torch.uint8:
        return "has 16 bits a channel"
    if spec.channels not in ((1, 2, 3, 4) if image.mode else (1, 3)):
        return f"has {spec.channels} channels{' and no --image-mode is given' if spec.channels < 5 else ''}"
    return None


class _Skipped:
    def __init__(self, record: Callable[[str], object] | None) -> None:
        self._record, self.count = record, 0

    def __call__(self, error: BatchwireError) -> None:
        self.count += 1
        if self._record:
            self._record(f"{terminal.one_line(error)}\n")
        elif self.count <= _MOST_NAMED:
            terminal.tell(f"left out {terminal.one_line(error)}")
        elif self.count == _MOST_NAMED + 1:
            terminal.tell("left out more, which are only counted. --report FILE would list them all")


@contextlib.contextmanager
def _skipping(arguments: Namespace) -> Iterator[_Skipped]:
    if arguments.report is None:
        yield _Skipped(None)
        return
    with sources.local_file("--report", arguments.report).open("w", encoding="utf-8") as report:
        yield _Skipped(report.write)
