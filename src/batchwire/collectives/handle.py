"""Runs a call, at once or behind a handle, without ever changing the order of calls on the group.

The handshake is issued before a call returns, so it keeps its place among the program's own collectives.
In a small gloo group all that follows is point to point under the call's own tag, so a thread can see it through.
A backend's collectives have no tags, so they are all issued before the call returns, and only the last is left open.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from batchwire.batch import CPU
from batchwire.collectives.agreement import Signature
from batchwire.collectives.channel import Channel
from batchwire.collectives.handshake import Call, Handshake, Rounds

_Function = TypeVar("_Function", bound=Callable[..., Any])


def uncompiled(function: _Function) -> _Function:
    """Keeps `torch.compile` out of a function. It would trace our caches and counters, and compile on every call."""
    disable: Any = torch.compiler.disable  # torch gives it no types
    wrapped: _Function = disable(function)
    return wrapped


class Handle:
    """A collective in flight, from a call with `async_op=True`.

    Example:
        >>> import torch, batchwire as bw
        >>> handle = bw.td_all_reduce({"loss": torch.tensor(2.0)}, async_op=True)
        >>> handle.wait()
        {'loss': tensor(2.)}
    """

    def __init__(self, rounds: Rounds) -> None:
        self._rounds = rounds
        self._inference = torch.is_inference_mode_enabled()
        self._outcome: Future[Any] = Future()
        self._thread: threading.Thread | None = None
        self._works: Sequence[dist.Work] = ()

    @uncompiled
    def is_completed(self) -> bool:
        """Tell, without blocking, whether `wait()` would return or raise without waiting for another rank."""
        return self._outcome.done() or (self._thread is None and all(work.is_completed() for work in self._works))

    @uncompiled
    def wait(self) -> Any:
        """Block until the collective is done, then return its result or raise its error. May be repeated."""
        if self._thread is None:
            self._advance(to_end=True)
        return self._outcome.result()

    def _advance(self, to_end: bool) -> None:
        """Runs the rounds to their pause or to their end, and keeps the result or the error for `wait`."""
        if self._outcome.done():
            return
        try:
            with torch.inference_mode(self._inference), torch.no_grad():
                self._works = next(self._rounds)
                if to_end:
                    self._outcome.set_result(_finish(self._rounds))
        except StopIteration as stop:
            self._outcome.set_result(stop.value)
        except BaseException as error:
            self._outcome.set_exception(error)
            if not isinstance(error, Exception):
                raise

    def _advance_in_thread(self, daemon: bool | None = None) -> None:
        self._thread = threading.Thread(target=self._advance, args=(True,), name="batchwire-collective", daemon=daemon)
        self._thread.start()


def run(operation: str, prepare: Callable[[Channel], Call], channel: Channel, async_op: bool, check: bool) -> Any:
    """Makes one call on the channel, and returns its result or, with `async_op`, a `Handle`."""
    try:
        call = prepare(channel)
    except Exception as error:
        if not check:
            raise
        # The other ranks are on their way to this call. Raising now would leave them waiting in it.
        signature = Signature(operation, (), None, f"{type(error).__name__}: {error}")
        call = Call(signature, functools.partial(_fail, error))
    with torch.set_grad_enabled(False):  # It is quicker than `no_grad`.
        handshake = Handshake(channel, call, check, may_block=not async_op)
        if not async_op:
            return _finish(_rounds(handshake))
    handle = Handle(_rounds(handshake))
    if call.differentiable:
        # Autograd runs nodes in the reverse order of their making, which must not depend on wait().
        handle._advance(to_end=True)
    elif channel.direct and channel.size > 1 and all(tensor.device == CPU for tensor in call.tensors):
        handle._advance_in_thread()
    else:
        # A thread would not share the caller's CUDA stream, so gloo finishes such a call here.
        handle._advance(to_end=channel.direct)
    return handle


def _rounds(handshake: Handshake) -> Rounds:
    handshake.agree()
    result = yield from handshake.call.rounds(handshake)
    handshake.close()
    return result


def _fail(error: Exception, handshake: Handshake) -> Rounds:
    """The rounds of an invalid call. They run only if all ranks' calls are invalid; otherwise the handshake raises."""
    raise error


def _finish(rounds: Rounds) -> Any:
    """Runs the rounds to their end, and returns their result."""
    try:
        while True:
            next(rounds)
    except StopIteration as stop:
        return stop.value
