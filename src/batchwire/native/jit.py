"""How batchwire compiles: serial numba kernels, cached on disk.

Kernels are serial because `parallel=True` is unsafe under threads and fork. The loader's own threads
supply the parallelism. A module that holds compiled code, or a constant that compiled code reads, must
import this one: that is how the cache learns that it is stale.
"""

import os
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import numba
import numpy as np
from numba import extending
from numba.core import event
from numpy.typing import NDArray

from batchwire.native.internals import private
from batchwire.native.kernel_cache import KernelCache
from batchwire.native.pipelines import pipelines
from batchwire.native.waiting import Watcher

Bytes: TypeAlias = NDArray[np.uint8]
Ints: TypeAlias = NDArray[np.int64]
Floats: TypeAlias = NDArray[np.float32]
Records: TypeAlias = NDArray[np.void]
Record: TypeAlias = Any

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS: dict[str, object] = {"error_model": "numpy"}
if hasattr(private("cpu", "CPUTargetOptions"), "no_cfunc_wrapper"):
    _OPTIONS["no_cfunc_wrapper"] = True  # That wrapper is one more copy to compile.

# A child forked while a worker compiles would wait for this lock for ever. Windows has no fork.
_lock = private("compiler_lock", "global_compiler_lock")
if hasattr(os, "register_at_fork") and hasattr(_lock, "acquire") and hasattr(_lock, "release"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)

_watcher = Watcher()
event.register("numba:compile", _watcher)


def kernel(function: Function) -> Function:
    """Compiles a module-level function of arrays, which then runs without the GIL."""
    return _compile(function, pipelines().kernel, nogil=True)


def brief_kernel(function: Function) -> Function:
    """Compiles bookkeeping of nanoseconds a sample. It keeps the GIL, since winning that back can take 5 ms."""
    return _compile(function, pipelines().brief_kernel, nogil=False)


def hot_brief_kernel(function: Function) -> Function:
    """A brief kernel that is much of its caller's time, and so is worth the longer compile of a `kernel`."""
    return _compile(function, pipelines().kernel, nogil=False)


def routine(function: Function) -> Function:
    """Marks a helper that is compiled into each kernel that calls it."""
    register = extending.register_jitable(forceinline=True, **_options(pipelines().routine))
    return cast(Function, register(function))


def intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    """Marks a helper for kernels that is written in LLVM's own terms. It is given constants as literal types."""
    return cast(Callable[..., Any], extending.intrinsic(prefer_literal=True)(definition))


def check_index(context: Any, builder: Any, index: Any, length: Any) -> None:
    """Under `NUMBA_BOUNDSCHECK=1`, makes an intrinsic raise `IndexError` unless the index is below the length."""
    check = private("cgutils", "do_boundscheck")
    if check is not None and getattr(context, "enable_boundscheck", False):
        check(context, builder, index, length)


def _compile(function: Function, pipeline: type | None, nogil: bool) -> Function:
    dispatcher = numba.njit(function, nogil=nogil, **_options(pipeline))
    if hasattr(dispatcher, "_cache") and function.__closure__ is None:
        dispatcher._cache = KernelCache(function, dispatcher._cache)
    _watcher.kernels.add(dispatcher)
    return cast(Function, dispatcher)


def _options(pipeline: type | None) -> dict[str, object]:
    return _OPTIONS if pipeline is None else {**_OPTIONS, "pipeline_class": pipeline}
