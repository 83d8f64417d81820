"""Things that go wrong at a chosen step of a write."""

import contextlib
import itertools
import os
import signal
import sys
import traceback

_MODULES = ("posix", "fcntl", "io", "_io")
_CHANGES = {"open", "write", "flush", "fsync", "close", "unlink", "replace", "mkdir", "rmdir", "chmod", "flock"}


@contextlib.contextmanager
def at_step(step, action, calls=_CHANGES):
    """Runs `action` just before this thread's call number `step` to the file system. Yields whether it has."""
    count, reached = itertools.count(), []

    def watch(frame, event, function):
        if event == "c_call" and function.__name__ in calls:
            module = function.__module__ or type(function.__self__).__module__
            if module in _MODULES and next(count) == step:
                reached.append(function.__name__)
                action()

    sys.setprofile(watch)
    try:
        yield reached
    finally:
        sys.setprofile(None)


def start(function, *arguments):
    """In a child process."""
    if child := os.fork():
        return child
    try:
        function(*arguments)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def status_of(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def die():
    os.kill(os.getpid(), signal.SIGKILL)
