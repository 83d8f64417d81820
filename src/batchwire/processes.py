"""Worker processes for users' Python code: how they start and end, what they see, and how data reaches them."""

import contextlib
import gc
import mmap
import multiprocessing
import os
import pickle
import random
import signal
import stat
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing import reduction
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data._utils import worker as torch_worker

from batchwire.errors import BatchwireError, PlanError, StageError
from batchwire.files import has_memory_files, memory_file
from batchwire.threads import PATIENCE

_WORTH_SHARING = 32 << 10
_IDLE, _STARTING = -1, -2
_ODD, _LOW_BITS = 0x9E3779B1, 2**32 - 1

_position: Any = None
"""In a worker, the position of the sample that it is making. Its parent sees this too."""
_is_dismissed = False


class Processes(NamedTuple):
    """A loader's arguments about worker processes."""

    number: int = 0
    context: Any = None
    """A start method or a context of `multiprocessing`. By default, the one that is set when a worker starts."""
    persistent: bool = False
    is_default: bool = True
    """Whether the user has left `processes=` out, and so may not know of it."""


class WorkerLost(StageError):
    """A worker has died, or cannot hand its rows over, so that it is no use to try its samples again."""


def enter_sample(rng_key: int, position: int) -> None:
    """In a worker, seeds the global generators for one sample, and notes it in case the worker dies.

    Saved loader state relies on these seeds. NumPy and torch have one algorithm and take 32 bits, so they get different
    bits of the key. An odd step gives each position of an epoch its own seed.
    """
    if _position is None:
        return
    _note(position)
    step = position * _ODD
    random.seed(rng_key + step)
    np.random.seed(((rng_key >> 31) + step) & _LOW_BITS)
    torch.default_generator.manual_seed((rng_key + step) & _LOW_BITS)  # `torch.manual_seed` visits every backend.


def _note(position: int) -> None:
    if _position is not None:
        _position.value = position
    if _is_dismissed:
        sys.exit()


class Channel:
    """One end of a pipe. A message may bring bytes with it, which are valid until the receiver has answered.

    Many bytes go through shared memory that has no name, so nothing is left of it once both ends have gone.
    """

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._outgoing = self._incoming = np.empty(0, np.uint8)
        self._unsent_memory: int | None = None

    def room(self, nbytes: int) -> np.ndarray:
        """Returns memory to fill, and to give to the next `send`."""
        if nbytes < _WORTH_SHARING or not has_memory_files():
            return np.empty(nbytes, np.uint8)
        if nbytes > len(self._outgoing):
            size, descriptor = nbytes + nbytes // 4, memory_file("batchwire")
            try:
                os.posix_fallocate(descriptor, 0, size)  # Or a lack of memory would be a SIGBUS later.
                self._outgoing, self._unsent_memory = _mapped(descriptor), descriptor
            except OSError as error:
                os.close(descriptor)
                raise WorkerLost(
                    f"there is no shared memory for its {nbytes:,} bytes ({error.strerror}). "
                    "Allow the job more memory, or use fewer processes="
                ) from None
        return self._outgoing[:nbytes]

    def send(self, message: object, data: np.ndarray | None = None) -> None:
        _note(_IDLE)
        is_shared = data is not None and data.base is self._outgoing
        descriptor, self._unsent_memory = self._unsent_memory, None
        try:
            # The pipe's own pickler would move each tensor to a shared file of its own.
            self.connection.send_bytes(pickle.dumps((message, None if is_shared else data, descriptor is not None), 5))
            if descriptor is not None:
                reduction.send_handle(self.connection, descriptor, 0)
        finally:
            if descriptor is not None:
                os.close(descriptor)

    def send_error(self, error: BatchwireError) -> None:
        """Sends an error with its traceback, and with its cause if that survives pickling."""
        error.add_note(f"In the worker process:\n{''.join(traceback.format_exception(error.__cause__ or error))}")
        try:
            cause = pickle.loads(pickle.dumps(error.__cause__))
        except Exception:
            cause = None
        self.send(_Failure(error, cause))

    def receive(self) -> tuple[Any, np.ndarray]:
        """Returns the next message and its bytes, or raises the error that was sent."""
        _note(_IDLE)
        message, data, has_memory = pickle.loads(self.connection.recv_bytes())
        if has_memory:
            descriptor = reduction.recv_handle(self.connection)
            try:
                self._incoming = _mapped(descriptor)
            finally:
                os.close(descriptor)
        if isinstance(message, _Failure):
            raise message.error from message.cause
        return message, self._incoming if data is None else data

    def close(self) -> None:
        self.connection.close()
        self._outgoing = self._incoming = np.empty(0, np.uint8)


class _Failure(NamedTuple):
    error: BatchwireError
    cause: BaseException | None


def _mapped(descriptor: int) -> np.ndarray:
    return np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)


class Worker:
    """A process that runs `serve(channels)`, and that torch's `get_worker_info` knows by the arguments in `info`."""

    def __init__(self, context: Any, serve: Callable[[list[Channel]], None], channels: int, **info: Any) -> None:
        context = multiprocessing.get_context(context) if context is None or isinstance(context, str) else context
        ours, theirs = zip(*(context.Pipe() for _ in range(channels)), strict=True)
        self.channels, self._parent = [Channel(end) for end in ours], os.getpid()
        self._position = context.RawValue("q", _STARTING)
        self._process = context.Process(target=_main, args=(serve, theirs, self._position, info), daemon=True)
        try:
            self._process.start()
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise PlanError(
                f"processes that start by {context.get_start_method()} need the dataset and the stages pickled: "
                f"{error}. Define functions and classes at the top of a module, and open files at their first use"
            ) from error
        finally:
            for end in theirs:
                end.close()

    def _exit_code(self, patience: float = 0.2) -> int | None:
        """Waits a little for the code, since `join` may return before another thread that collects it has noted it."""
        deadline = time.monotonic() + patience
        while self._process.exitcode is None and time.monotonic() < deadline:
            time.sleep(0.002)
        code: int | None = self._process.exitcode
        return code

    def loss(self) -> tuple[int | None, WorkerLost]:
        """Once a channel has broken, returns the position that the worker was at, if any, and what became of it."""
        code, position = self._exit_code(PATIENCE) or 0, self._position.value
        fate = f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"
        if code == -9:
            fate += ", which often means that memory ran out. Use fewer processes=, or allow the job more memory"
        elif position == _STARTING:
            fate += f" as it started. {_advice_on_starting()}"
        return None if position < 0 else position, WorkerLost(f"its worker process {fate}")


def _advice_on_starting() -> str:
    """A worker that is not forked imports the main program again, which fails in other ways if that has no file."""
    if Path(getattr(sys.modules["__main__"], "__file__", None) or "").is_file():
        return 'If it imports your script, keep the loop under if __name__ == "__main__":'
    return (
        "Unless it is forked, it cannot import a program from a notebook, a prompt or standard input. "
        'Run the program from a file, or pass multiprocessing_context="fork"'
    )


def close(workers: list[Worker]) -> None:
    """Ends the workers, which wakes any thread that waits for one, frees their memory, and empties the list.

    Each may finish the sample that it is making, and is killed if that takes long.
    """
    ours = [worker for worker in workers if worker._parent == os.getpid()]
    workers.clear()
    try:
        for worker in ours:
            worker._process.terminate()
        deadline = time.monotonic() + PATIENCE
        for worker in ours:
            worker._process.join(max(deadline - time.monotonic(), 0))
    finally:
        for worker in ours:
            worker._process.kill()
            worker._process.join()
            worker._exit_code()
            with contextlib.suppress(ValueError):  # Nobody learns of its end if the program ignores SIGCHLD.
                worker._process.close()
            for channel in worker.channels:
                channel.close()


def _main(serve: Callable[[list[Channel]], None], ends: Sequence[Connection], position: Any, info: Any) -> None:
    global _position
    _position = position
    signal.signal(signal.SIGTERM, _dismiss)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which ends its workers.
    gc.freeze()  # The collector would copy the parent's pages, and finalise its garbage.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    torch.set_num_threads(1)
    torch_worker._worker_info = torch_worker.WorkerInfo(**info)
    _reopen_files()
    _note(_IDLE)
    with contextlib.suppress(EOFError, ConnectionError):
        serve([Channel(end) for end in ends])


def _dismiss(*_: object) -> None:
    """Ends the worker between two samples, since the user's code may be halfway through writing a file."""
    global _is_dismissed
    was_dismissed, _is_dismissed = _is_dismissed, True
    if _position.value < 0 and not was_dismissed:
        sys.exit()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _reopen_files() -> None:
    """Gives a forked worker its own position in each file that is open for reading, or workers would move each other's.

    Only Linux has this folder.
    """
    for link in Path("/proc/self/fd").glob("*"):
        descriptor = int(link.name)
        with contextlib.suppress(OSError):
            if not link.lstat().st_mode & stat.S_IWUSR and link.is_file():
                with link.open("rb", buffering=0) as file:
                    file.seek(os.lseek(descriptor, 0, os.SEEK_CUR))
                    os.dup2(file.fileno(), descriptor, os.get_inheritable(descriptor))
