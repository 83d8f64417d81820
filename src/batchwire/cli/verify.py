"""`batchwire verify`."""

from argparse import Namespace

from batchwire.cli import FAILED, sources, terminal
from batchwire.data.verification import verify
from batchwire.errors import FormatError


def run(arguments: Namespace) -> int:
    sources.check_storage_options(arguments, arguments.datasets)
    intact = [_is_intact(path, arguments) for path in arguments.datasets]
    return 0 if all(intact) else FAILED


def _is_intact(path: str, arguments: Namespace) -> bool:
    options = sources.storage_options_for(path, arguments)
    try:
        with sources.reaching([path]):
            verify(path, storage_options=options, num_workers=arguments.workers, progress=arguments.progress)
    except (FormatError, OSError) as error:
        for fault in str(error).split("\n") if isinstance(error, FormatError) else [error]:
            terminal.tell(f"error: {terminal.one_line(fault)}")
        return False
    print(f"{sources.shown(path)} is intact", flush=True)
    return True
