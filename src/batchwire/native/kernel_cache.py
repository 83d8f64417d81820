"""Compiled kernels on disk.

numba's own files go stale when a callee in another module changes, can be mixed up by two processes that save at once,
raise when damaged, and are not read where they cannot be written. Here an entry is one file, named for all that it
depends on, renamed into place and checksummed, so it needs no lock and is either right or a miss.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import sys
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np

from batchwire.native.internals import numba_is_tested, private

_PACKAGE = Path(__file__).parents[1]


@functools.cache
def _folders() -> tuple[list[Path], Path | None]:
    """The folders to read, and the one to write, if any. Those are the candidates up to the first writable one."""
    name = f"batchwire-{hashlib.sha256(os.fsencode(_PACKAGE)).hexdigest()[:16]}"  # Installs keep apart.
    candidates = [Path(numba.config.CACHE_DIR, name)] if numba.config.CACHE_DIR else []
    candidates.append(_PACKAGE / "__pycache__")
    with contextlib.suppress(RuntimeError):  # A container's user may have no home.
        candidates.append(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "numba", name))
    for count, folder in enumerate(candidates, 1):
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            return candidates[:count], folder
    return candidates, None


def writable_folder() -> Path | None:
    """Where this process keeps the kernels that it compiles."""
    return _folders()[1]


@functools.cache
def _source_digest() -> str:
    """Of the modules that hold compiled code or its constants, and of those that say how it is compiled."""
    sources = {path: path.read_bytes() for path in sorted(_PACKAGE.rglob("*.py"))}
    compiled = (text for path, text in sources.items() if path.parent.name == "native" or b"native.jit" in text)
    return hashlib.sha256(b"".join(compiled) + numba.__version__.encode()).hexdigest()[:16]


class KernelCache:
    """Stands in for the cache of a numba dispatcher. Any failure is a miss."""

    def __init__(self, function: Callable[..., Any], no_cache: object) -> None:
        self._function, self._no_cache = function, no_cache
        self._name = f"{function.__module__}.{function.__name__}"

    def __getattr__(self, name: str) -> Any:
        """Whatever else numba asks is answered as for a function that has no cache."""
        return getattr(self._no_cache, name)

    def load_overload(self, signature: object, context: Any) -> object:
        for folder in _folders()[0]:
            with contextlib.suppress(Exception):
                entry = (folder / self._file_name(signature, context)).read_bytes()
                checksum, payload = entry[:32], entry[32:]
                if hashlib.sha256(payload).digest() == checksum:
                    _prepare_to_run(context)
                    return private("compiler", "CompileResult")._rebuild(context, *pickle.loads(payload))
        return None

    def save_overload(self, signature: object, compiled: Any) -> None:
        folder = writable_folder()
        if folder is None:
            return
        draft = folder / f"{self._name}-{uuid.uuid4().hex}.tmp"
        try:
            if compiled.library.has_dynamic_globals:  # Those are addresses in this process.
                return
            payload = private("serialize", "dumps")(compiled._reduce())
            folder.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(hashlib.sha256(payload).digest() + payload)
            draft.replace(folder / self._file_name(signature, compiled.target_context))
            for entry in folder.glob(f"{self._name}-*.nbc"):
                if _source_digest() not in entry.name:
                    entry.unlink()
        except Exception:  # A full disk, or a change in numba, costs the next process a compile, nothing more.
            with contextlib.suppress(OSError):
                draft.unlink()

    def _file_name(self, signature: object, context: Any) -> str:
        processor, code = context.codegen().magic_tuple(), self._function.__code__.co_code
        variant = (signature, processor, code, numba.config.BOUNDSCHECK, np.__version__, sys.implementation.cache_tag)
        return f"{self._name}-{_source_digest()}-{hashlib.sha256(repr(variant).encode()).hexdigest()[:32]}.nbc"


def _prepare_to_run(context: Any) -> None:
    """Compiled code needs only numba's runtime. `refresh` also imports all that numba could compile, which is slow."""
    runtime = private("runtime", "rtsys")
    if numba_is_tested() and hasattr(runtime, "initialize"):
        runtime.initialize(context)
    else:
        context.refresh()
