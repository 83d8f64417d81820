"""`batchwire preview`."""

from argparse import Namespace

from batchwire.cli import sources
from batchwire.cli.terminal import UsageError
from batchwire.previews.preview import preview
from batchwire.schema import quote


def run(arguments: Namespace) -> None:
    output = sources.local_file("--output", arguments.output)
    if output.suffix.lower() != ".png":
        raise UsageError(f"--output must end in .png, unlike {quote(output)}")
    data = sources.open_sources(arguments)
    outside = [row for row in arguments.rows or () if not -len(data) <= row < len(data)]
    if outside:
        raise UsageError(f"--rows has {outside[0]}, which is outside the dataset's {len(data):,} rows")
    preview(data, output, count=arguments.count, rows=arguments.rows, size=arguments.size, columns=arguments.columns)
    print(f"Wrote {quote(output)}")
