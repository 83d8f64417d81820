"""Makes this Linux process look like Windows to batchwire. It cannot be undone, so it is for a process of its own."""

import importlib
import mmap
import os
import pkgutil
import sys
from pathlib import Path

import pyarrow as pa

_MISSING_FROM_OS = "O_NOFOLLOW fork posix_fadvise posix_fallocate register_at_fork sched_getaffinity sendfile"


class _Windows:
    platform = "win32"

    def __getattr__(self, name):
        return getattr(sys, name)


def pretend():
    """Takes away the names that Windows lacks, and refuses what Windows refuses of open and mapped files."""
    import batchwire

    skipped = ("batchwire.__main__", "batchwire.integrations")
    names = [module.name for module in pkgutil.walk_packages(batchwire.__path__, "batchwire.")]
    names = [name for name in names if not name.startswith(skipped)]
    for name in names:  # So that the libraries which they import see Linux.
        importlib.import_module(name)
    for name in [name for name in sys.modules if name.partition(".")[0] == "batchwire"]:
        del sys.modules[name]

    for name in _MISSING_FROM_OS.split():
        delattr(os, name)
    for name in [name for name in vars(mmap) if name.startswith(("MADV_", "MAP_", "PROT_"))]:
        delattr(mmap, name)
    sys.modules |= {"fcntl": None, "sys": _Windows()}
    for name in names:
        importlib.import_module(name)
    sys.modules["sys"] = sys

    os.unlink, os.replace = _refusing(os.unlink, _is_in_use), _refusing(os.replace, _is_in_use)
    pa.memory_map = _refusing(pa.memory_map, lambda path: _is_open(path) and Path(path).name.startswith("batchwire-"))


def _refusing(function, refuses):
    def call(*paths, **options):
        for path in map(os.fsdecode, paths):
            if refuses(os.path.realpath(path)):
                raise PermissionError(13, "the file is being used by another process", path)
        return function(*paths, **options)

    return call


def _is_open(path):
    return any(os.path.realpath(link) == path for link in Path("/proc/self/fd").iterdir())


def _is_in_use(path):
    return _is_open(path) or f"{path}\n" in Path("/proc/self/maps").read_text()
