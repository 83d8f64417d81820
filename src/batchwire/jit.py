"""How batchwire compiles: serial numba kernels, cached on disk.

Kernels are serial because `parallel=True` is unsafe under threads and fork. The loader's own threads
supply the parallelism. A module that holds compiled code, or a constant that compiled code reads, must
import this one: that is how the cache learns that it is stale.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import uuid
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeAlias, TypeVar, cast

import numba
import numpy as np
from numba import extending
from numba.core import caching, codegen, compiler, compiler_lock, serialize
from numpy.typing import NDArray

Bytes: TypeAlias = NDArray[np.uint8]
Ints: TypeAlias = NDArray[np.int64]
Floats: TypeAlias = NDArray[np.float32]
Records: TypeAlias = NDArray[np.void]
Record: TypeAlias = Any

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}  # That wrapper is one more copy to compile.

if hasattr(os, "register_at_fork"):  # A child forked while a worker compiles would wait for that lock for ever.
    _lock = compiler_lock.global_compiler_lock
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def kernel(function: Function) -> Function:
    """Compiles a module-level function of arrays, which then runs without the GIL."""
    return _compile(function, nogil=True)


def brief_kernel(function: Function) -> Function:
    """A kernel for bookkeeping of nanoseconds a sample. It keeps the GIL: winning it back can take 5 ms."""
    return _compile(function, nogil=False)


def routine(function: Function) -> Function:
    """A helper for kernels, compiled into each kernel that calls it."""
    return cast(Function, extending.register_jitable(forceinline=True, pipeline_class=_Routine, **_OPTIONS)(function))


def intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    """A helper for kernels that is written in LLVM's own terms. It is given constants as literal types."""
    return cast(Callable[..., Any], extending.intrinsic(prefer_literal=True)(definition))


def _compile(function: Function, nogil: bool) -> Function:
    dispatcher = numba.njit(function, nogil=nogil, **_OPTIONS)
    # numba raises RuntimeError when no cache folder is writable. The kernel is then compiled per process.
    with contextlib.suppress(RuntimeError):
        cache = _Cache(function)
        cache._cache_file = _Entries(Path(cache.cache_path), f"{function.__module__}.{function.__name__}")
        dispatcher._cache = cache
    return cast(Function, dispatcher)


class _Routine(compiler.Compiler):  # type: ignore[misc]
    def __init__(self, typing: Any, target: Any, _: Any, *rest: Any) -> None:
        super().__init__(typing, target, _ForLinking(target.codegen(), "routine"), *rest)


class _ForLinking(codegen.JITCodeLibrary):  # type: ignore[misc]
    """Code that only ever runs inside a kernel, and is optimised there.

    numba would also optimise it and make machine code of it by itself, again at each depth of calls. That is a fifth
    of the time to compile. Its passes over single functions stay, since they remove the counting of references.
    """

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    @property
    def codegen(self) -> object:
        """There is no machine code to give an environment to. Only Python objects need one."""
        return SimpleNamespace(set_env=lambda *_: None)


@functools.cache
def _source_digest() -> str:
    sources = (path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    compiled = b"".join(source for source in sources if b"batchwire.jit" in source)
    return hashlib.sha256(compiled + numba.__version__.encode()).hexdigest()[:16]


class _Cache(caching.FunctionCache):  # type: ignore[misc]
    def save_overload(self, *args: Any) -> None:
        with contextlib.suppress(OSError):  # The folder was writable at import, and need not be now.
            super().save_overload(*args)


class _Entries:
    """Stands in for numba's index and data files.

    numba's own files go stale when a callee in another module changes, can be mixed up by two processes
    that save at once, and raise when damaged. Here an entry is one file, named for all that it depends
    on, renamed into place and checksummed, so it needs no lock and is either right or a miss.
    """

    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self._name = folder, name

    def _path(self, key: object) -> Path:
        variant = repr((key, numba.config.BOUNDSCHECK, np.__version__)).encode()
        return self._folder / f"{self._name}-{_source_digest()}-{hashlib.sha256(variant).hexdigest()[:32]}.nbc"

    def load(self, key: object) -> object:
        try:
            entry = self._path(key).read_bytes()
        except OSError:
            return None
        checksum, payload = entry[:32], entry[32:]
        return pickle.loads(payload) if hashlib.sha256(payload).digest() == checksum else None

    def save(self, key: object, compiled: object) -> None:
        payload = serialize.dumps(compiled)
        draft = self._folder / f"{self._name}-{uuid.uuid4().hex}.tmp"
        try:
            draft.write_bytes(hashlib.sha256(payload).digest() + payload)
            draft.replace(self._path(key))
            for entry in self._folder.glob(f"{self._name}-*.nbc"):
                if _source_digest() not in entry.name:
                    entry.unlink()
        except OSError:  # A full or read-only disk costs the next process a compile, nothing more.
            with contextlib.suppress(OSError):
                draft.unlink()
