"""How batchwire compiles: serial numba kernels, cached on disk.

Kernels are serial because `parallel=True` is unsafe under threads and fork. The loader's own threads
supply the parallelism. A module that holds compiled code, or a constant that compiled code reads, must
import this one: that is how the cache learns that it is stale.

The disk cache and a quicker way to compile routines rest on private names of numba. Where one is missing or has
changed, numba's stock pipeline compiles the same kernels, and each process compiles for itself.
"""

import contextlib
import functools
import hashlib
import importlib
import inspect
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
from numpy.typing import NDArray

Bytes: TypeAlias = NDArray[np.uint8]
Ints: TypeAlias = NDArray[np.int64]
Floats: TypeAlias = NDArray[np.float32]
Records: TypeAlias = NDArray[np.void]
Record: TypeAlias = Any

Function = TypeVar("Function", bound=Callable[..., Any])

_NEWEST_TESTED_NUMBA = (0, 68)


def _private(module: str, name: str) -> Any:
    """A name in a module of `numba.core`, or None if this release of numba lacks it."""
    try:
        return getattr(importlib.import_module(f"numba.core.{module}"), name)
    except (ImportError, AttributeError):
        return None


_OPTIONS: dict[str, object] = {"error_model": "numpy"}
if hasattr(_private("cpu", "CPUTargetOptions"), "no_cfunc_wrapper"):
    _OPTIONS["no_cfunc_wrapper"] = True  # That wrapper is one more copy to compile.

# A child forked while a worker compiles would wait for this lock for ever. Windows has no fork.
_lock = _private("compiler_lock", "global_compiler_lock")
if hasattr(os, "register_at_fork") and hasattr(_lock, "acquire") and hasattr(_lock, "release"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def kernel(function: Function) -> Function:
    """Compiles a module-level function of arrays, which then runs without the GIL."""
    return _compile(function, nogil=True)


def brief_kernel(function: Function) -> Function:
    """Compiles bookkeeping of nanoseconds a sample. It keeps the GIL, since winning that back can take 5 ms."""
    return _compile(function, nogil=False)


def routine(function: Function) -> Function:
    """Marks a helper that is compiled into each kernel that calls it."""
    register = extending.register_jitable(forceinline=True, pipeline_class=_routine_pipeline(), **_OPTIONS)
    return cast(Function, register(function))


def intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    """Marks a helper for kernels that is written in LLVM's own terms. It is given constants as literal types."""
    return cast(Callable[..., Any], extending.intrinsic(prefer_literal=True)(definition))


def check_index(context: Any, builder: Any, index: Any, length: Any) -> None:
    """Under `NUMBA_BOUNDSCHECK=1`, makes an intrinsic raise `IndexError` unless the index is below the length."""
    check = _private("cgutils", "do_boundscheck")
    if check is not None and getattr(context, "enable_boundscheck", False):
        check(context, builder, index, length)


def _compile(function: Function, nogil: bool) -> Function:
    dispatcher = numba.njit(function, nogil=nogil, **_OPTIONS)
    # This fails if no cache folder is writable, or numba's cache has changed. The kernel is then compiled per process.
    with contextlib.suppress(Exception):
        dispatcher._cache = _Cache(function, dispatcher._cache)
    return cast(Function, dispatcher)


@functools.cache
def _routine_pipeline() -> type | None:
    """A compiler that makes no machine code of a routine, or None for numba's own.

    It replaces steps in the middle of numba's work, where a change could crash the process rather than raise. So it is
    used only with the releases that it was tested with.
    """
    compiler, library = _private("compiler", "Compiler"), _private("codegen", "JITCodeLibrary")
    replaced = ("_optimize_final_module", "_finalize_final_module", "_finalized", "codegen")
    if not (
        tuple(map(int, numba.__version__.split(".")[:2])) <= _NEWEST_TESTED_NUMBA
        and compiler is not None
        and list(inspect.signature(compiler).parameters)[:3] == ["typingctx", "targetctx", "library"]
        and all(hasattr(library, name) for name in replaced)
        and list(inspect.signature(library).parameters) == ["codegen", "name"]
        and hasattr(_private("codegen", "JITCPUCodegen"), "set_env")
    ):
        return None

    class ForLinking(library):  # type: ignore[misc,valid-type]
        """Code that only ever runs inside a kernel, and is optimised there.

        numba would also optimise it and make machine code of it by itself, again at each depth of calls. That is a
        fifth of the time to compile. Its passes over single functions stay: they remove the counting of references.
        """

        def _optimize_final_module(self) -> None:
            pass

        def _finalize_final_module(self) -> None:
            self._finalized = True

        @property
        def codegen(self) -> object:
            """There is no machine code to give an environment to. Only Python objects need one."""
            return SimpleNamespace(set_env=lambda *_: None)

    class RoutineCompiler(compiler):  # type: ignore[misc,valid-type]
        def __init__(self, typing: Any, target: Any, _: Any, *rest: Any, **named: Any) -> None:
            super().__init__(typing, target, ForLinking(target.codegen(), "routine"), *rest, **named)

    return RoutineCompiler


@functools.cache
def _source_digest() -> str:
    sources = (path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    compiled = b"".join(source for source in sources if b"batchwire.native.jit" in source)
    return hashlib.sha256(compiled + numba.__version__.encode()).hexdigest()[:16]


class _Cache:
    """A kernel's cache, in which numba's own cache keeps its data in `_Entries`. Any failure is a miss."""

    def __init__(self, function: Callable[..., Any], no_cache: object) -> None:
        self._no_cache = no_cache
        self._stock = _private("caching", "FunctionCache")(function)
        self.cache_path = self._stock.cache_path
        self._entries = _Entries(Path(self.cache_path), f"{function.__module__}.{function.__name__}")
        self._stock._cache_file = self._entries

    def __getattr__(self, name: str) -> Any:
        """Whatever else numba asks is answered as for a function that has no cache."""
        return getattr(self._no_cache, name)

    def load_overload(self, *args: Any, **named: Any) -> object:
        with contextlib.suppress(Exception):
            return self._stock.load_overload(*args, **named)
        return None

    def save_overload(self, *args: Any, **named: Any) -> None:
        # numba tries to load before it saves. If that passed the entries by, it would write its own, unsafe files.
        if self._entries.were_consulted:
            with contextlib.suppress(Exception):
                self._stock.save_overload(*args, **named)


class _Entries:
    """Stands in for numba's index and data files.

    numba's own files go stale when a callee in another module changes, can be mixed up by two processes
    that save at once, and raise when damaged. Here an entry is one file, named for all that it depends
    on, renamed into place and checksummed, so it needs no lock and is either right or a miss.
    """

    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self._name = folder, name
        self.were_consulted = False

    def _path(self, key: object) -> Path:
        variant = repr((key, numba.config.BOUNDSCHECK, np.__version__)).encode()
        return self._folder / f"{self._name}-{_source_digest()}-{hashlib.sha256(variant).hexdigest()[:32]}.nbc"

    def load(self, key: object) -> object:
        self.were_consulted = True
        try:
            entry = self._path(key).read_bytes()
        except OSError:
            return None
        checksum, payload = entry[:32], entry[32:]
        return pickle.loads(payload) if hashlib.sha256(payload).digest() == checksum else None

    def save(self, key: object, compiled: object) -> None:
        payload = _private("serialize", "dumps")(compiled)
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
