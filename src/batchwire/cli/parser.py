"""The commands and their flags."""

import argparse
from typing import Any, NoReturn

from batchwire.cli import values
from batchwire.errors import inert

_SOURCES = """\
A SOURCE is a packed dataset's folder or URL; a folder of images, videos or sound
files; a LeRobot dataset; a .npy, .npz, HDF5, CSV, JSON Lines, Parquet, Arrow,
WebDataset .tar, FFCV .beton or Megatron .bin file; or a glob of those. Several
are read as one. x=a.npy y=b.npy gives each .npy file a key."""

_EXIT_CODES = """\
`batchwire COMMAND --help` tells more. The exit code is 0 for success, 1 for data
that is missing, bad or damaged, and 2 for a mistake in the arguments."""


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would stop working when a flag is added.
        super().__init__(allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {inert(message)}. See `{self.prog} --help`\n")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib import metadata

        try:
            print("batchwire", metadata.version("batchwire"))
        except metadata.PackageNotFoundError:
            print("batchwire, not installed")
        parser.exit()


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="batchwire", description="Packs, inspects and times datasets.", epilog=_EXIT_CODES)
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True, title="commands")
    for add in (_pack, _info, _verify, _preview, _bench, _compile):
        add(commands)
    return parser


def _command(commands: Any, name: str, usage: str, purpose: str, more: str, *examples: str) -> argparse.ArgumentParser:
    command: argparse.ArgumentParser = commands.add_parser(
        name,
        help=purpose,
        usage=f"batchwire {name} {usage} [options]",
        description=f"{purpose[0].upper()}{purpose[1:]}.\n\n{more}",
        epilog="examples:" + "".join(f"\n  batchwire {name} {example}" for example in examples),
    )
    return command


def _pack(commands: Any) -> None:
    command = _command(
        commands,
        "pack",
        "SOURCE... DEST",
        "pack data into a dataset, the form that loads fastest",
        f"{_SOURCES}\n\nThe new rows appear all at once or not at all. Nothing is lost unless you ask for\n"
        "images to be re-encoded or converted.",
        "photos/train train --max-side 500 --quality 90 --shuffle",
        "photos/val val --classes train",
        "'shards/*.tar' s3://bucket/train --on-error skip --report skipped.txt",
        "more.parquet train --append --key tokens --field tokens=ragged",
    )
    _add_sources(command)
    command.add_argument("dest", metavar="DEST", help="the dataset's folder or URL")
    modes = command.add_mutually_exclusive_group()
    for mode, text in (("append", "add rows to the dataset at DEST"), ("overwrite", "replace the dataset at DEST")):
        modes.add_argument(f"--{mode}", dest="mode", action="store_const", const=mode, default="create", help=text)
    add = command.add_argument
    add("--shuffle", action="store_true", help="store the rows in random order")
    add("--seed", type=values.whole(0, 2**63 - 1), default=0, metavar="N", help="picks that order (default: 0)")
    add("--on-error", choices=("raise", "skip"), default="raise", help="at a bad sample: stop (default), or go on")
    add("--report", metavar="FILE", help="with --on-error skip, list every sample that is left out here")
    add("--part-size", type=values.size, metavar="SIZE", help="begin a new file after this much (default: 256M)")
    _add_workers(command, "threads that encode")
    _add_progress(command)
    add = command.add_argument_group("images").add_argument
    add("--max-side", type=values.whole(1), metavar="N", help="re-encode as JPEG, shrunk to at most N pixels a side")
    add("--quality", type=values.whole(1, 100), metavar="N", help="re-encode as JPEG of this quality (90 by default)")
    add("--image-mode", choices=("RGB", "L", "RGBA"), help="convert to colour, grey, or colour with alpha")
    _add_reading(command)


def _info(commands: Any) -> None:
    purpose = "show a dataset's rows, keys and classes"
    command = _command(commands, "info", "SOURCE...", purpose, _SOURCES, "train", "s3://bucket/train --json")
    _add_sources(command)
    command.add_argument("--json", action="store_true", help="print one JSON object, with every class name")
    _add_reading(command)


def _verify(commands: Any) -> None:
    purpose = "check every byte of packed datasets against their checksums"
    more = "Each damaged or missing file is named, and makes the exit code 1."
    command = _command(commands, "verify", "DATASET...", purpose, more, "train val", "s3://bucket/train")
    command.add_argument("datasets", nargs="+", metavar="DATASET", help="a packed dataset's folder or URL")
    _add_workers(command, "files that are read at once")
    _add_progress(command)
    _add_storage(command)


def _preview(commands: Any) -> None:
    purpose = "draw samples on a contact sheet, with their labels, masks and boxes"
    examples = "train", "train -o odd.png --rows 17,4096,-1 --size 400"
    command = _command(commands, "preview", "SOURCE...", purpose, _SOURCES, *examples)
    _add_sources(command)
    add = command.add_argument
    add("-o", "--output", default="preview.png", metavar="FILE", help="the PNG file to write (default: preview.png)")
    choose = command.add_mutually_exclusive_group().add_argument
    choose("--count", type=values.whole(1), default=16, metavar="N", help="draw N rows from all over (default: 16)")
    choose("--rows", type=values.rows, metavar="I,J,...", help="draw these rows")
    add("--size", type=values.whole(16), default=224, metavar="N", help="an image's longer side (default: 224)")
    add("--columns", type=values.whole(1), metavar="N", help="samples side by side (default: a square sheet)")
    _add_reading(command)


def _bench(commands: Any) -> None:
    recipes = """\
recipes:
  train        RandomResizedCrop, RandomHorizontalFlip, Normalize
  randaugment  the same, with RandAugment before Normalize
  eval         CenterCrop of 7/8 of the shorter side, Normalize
  none         no stages"""
    purpose = "measure the loader's rate on a dataset, and the time of each step"
    more = f"{_SOURCES}\n\nKernels are compiled before the clock starts.\n\n{recipes}"
    examples = "train", "train --recipe randaugment --size 176 --workers 8 --device cuda"
    command = _command(commands, "bench", "SOURCE...", purpose, more, *examples)
    _add_sources(command)
    add = command.add_argument
    choices = ("train", "randaugment", "eval", "none")
    add("--recipe", choices=choices, metavar="NAME", help="default: train, or none for data without images")
    add("--size", type=values.whole(1, 8192), metavar="N", help="the crop (default: 224, or less for small images)")
    add("--batch-size", type=values.whole(1), default=256, metavar="N", help="default: 256")
    add("--shuffle", choices=("full", "quasi", "none"), default="full", help="the order of rows (default: full)")
    add("--device", help="where batches arrive, such as cuda (default: cpu)")
    add("--seconds", type=values.seconds, default=10.0, metavar="S", help="how long to measure (default: 10)")
    _add_workers(command, "the loader's threads")
    _add_progress(command)
    _add_reading(command)


def _compile(commands: Any) -> None:
    purpose = "fill the cache of kernels, as when building a container image"
    more = """\
It covers rows of arrays, and JPEGs with the recipes of `batchwire bench`. Other
kernels compile on first use. The cache serves only the same model of CPU.
NUMBA_CACHE_DIR picks its folder."""
    commands.add_parser("compile", help=purpose, description=f"{purpose.capitalize()}.\n\n{more}")


def _add_sources(command: argparse.ArgumentParser) -> None:
    command.add_argument("sources", nargs="+", metavar="SOURCE", help="the data to read")


def _add_workers(command: argparse.ArgumentParser, what: str) -> None:
    command.add_argument("--workers", type=values.whole(0, 4096), metavar="N", help=f"{what} (default: one per core)")


def _add_progress(command: argparse.ArgumentParser) -> None:
    text = "show a progress bar (default: if standard error is a terminal)"
    command.add_argument("--progress", action=argparse.BooleanOptionalAction, help=text)


def _add_reading(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("reading").add_argument
    text = "read only this key, such as image or cameras/front; may be repeated"
    add("--key", dest="keys", action="append", type=values.key, metavar="KEY", help=text)
    text = f"read a key of a table, .npy, HDF5 or .tar as one of {', '.join(values.KINDS)}; may be repeated"
    add("--field", dest="fields", action="append", type=values.field, metavar="KEY=KIND", help=text)
    text = "resample audio to this rate: each --field KEY=audio, or else the key audio"
    add("--sample-rate", type=values.whole(1000, 768_000), metavar="HZ", help=text)
    text = "give that audio this many channels; 1 averages them"
    add("--channels", type=values.whole(1, 64), metavar="N", help=text)
    text = "read only this split of an HDF5 file: a list in its mask group, or a group of arrays"
    add("--split", metavar="NAME", help=text)
    text = "number the labels by the classes of this other SOURCE, or by the lines of this .txt file"
    add("--classes", metavar="PATH", help=text)
    text = "number this key's text by the names that occur in it; may be repeated"
    add("--categories", action="append", type=values.key, metavar="KEY", help=text)
    text = "the value of a key where a row has none, as JSON or as plain text; may be repeated"
    add("--fill", action="append", type=values.fill, metavar="KEY=VALUE", help=text)
    add("--no-exif", dest="exif", action="store_false", help="do not turn image files upright by their EXIF data")
    add = _add_storage(command).add_argument
    add("--cache-dir", metavar="FOLDER", help="where parts are downloaded to")
    add("--cache-limit", type=values.size, metavar="SIZE", help="how much that folder may hold, such as 100G")


def _add_storage(command: argparse.ArgumentParser) -> Any:
    group = command.add_argument_group("URLs")
    text = """the arguments of the fsspec file system, such as '{"anon": true}'"""
    group.add_argument("--storage-options", type=values.options, metavar="JSON", help=text)
    return group
