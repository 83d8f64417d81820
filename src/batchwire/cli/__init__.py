"""The `batchwire` command. Nothing heavy is imported until the arguments are known to be good."""

import importlib
import io
import os
import signal
import sys
import threading
import warnings
from collections.abc import Sequence
from typing import NoReturn

from batchwire.cli import terminal
from batchwire.cli.parser import make_parser
from batchwire.errors import BatchwireError, PlanError

FAILED, MISUSED, INTERRUPTED, PIPE_CLOSED = 1, 2, 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit code."""
    try:
        code = _attempt(argv)
        sys.stdout.flush()
    except BrokenPipeError:
        return PIPE_CLOSED
    except KeyboardInterrupt:
        terminal.tell("interrupted")
        return INTERRUPTED
    return code


def _attempt(argv: Sequence[str] | None) -> int:
    try:
        arguments = make_parser().parse_args(argv)
    except SystemExit as done:
        return int(done.code or 0)
    if getattr(arguments, "progress", False) is None:
        arguments.progress = sys.stderr.isatty()
    _lock_bars_without_a_semaphore()
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: terminal.tell(f"warning: {terminal.one_line(message)}")
            code: int | None = importlib.import_module(f"batchwire.cli.{arguments.command}").run(arguments)
    except BrokenPipeError:
        raise
    except (terminal.UsageError, BatchwireError, OSError, ImportError) as error:
        terminal.tell(f"error: {terminal.one_line(error)}")
        return MISUSED if isinstance(error, terminal.UsageError | PlanError) else FAILED
    return code or 0


def _lock_bars_without_a_semaphore() -> None:
    """Unless processes start by fork, tqdm's own lock is a named semaphore, which Ctrl-C would leak with a warning."""
    from tqdm import tqdm

    tqdm.set_lock(threading.RLock())


def run() -> NoReturn:
    """Runs the command that the process was started with, and ends the process."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    code = main()
    if code == PIPE_CLOSED:  # Or the flush at exit fails too, and says so.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    if code == INTERRUPTED and os.name == "posix":  # A shell stops its loop only for a child that the signal ended.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    sys.exit(code)
