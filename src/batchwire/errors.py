"""The exceptions that batchwire raises, and how they come to name the sample, key and stage at fault.

Each is also the built-in exception that fits. Code raises one with a reason alone, and each caller that knows more
about where it happened adds that with `at`.
"""

import json
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Self, TypeVar, cast

_Error = TypeVar("_Error", bound=Exception)


class BatchwireError(Exception):
    """The base of batchwire's own exceptions."""

    sample: int | None = None
    key: tuple[str, ...] | None = None
    stage: str | None = None

    _parts: tuple[str, ...] = ()
    """The parts of the message: the places, from the outermost in, and then the reason."""

    def at(
        self,
        place: str | None = None,
        *,
        sample: int | None = None,
        stage: str | None = None,
        key: tuple[str, ...] | None = None,
    ) -> Self:
        """A copy of this error that also says where it happened, as `place, stage: key: reason`.

        `place` names a file, a batch or a sample, and is "sample 3" by default if `sample` is 3. A key or a sample
        that the message begins with already is not said twice.
        """
        parts = list(self._parts or [str(self)])
        if self.key is not None and parts[0] == key_name(self.key):
            if key == self.key or stage == f"read {parts[0]}":
                del parts[0]
        elif stage is None and sample is not None and parts[0] == sample_name(sample):
            del parts[0]
        if key is not None and isinstance(self, PlanError):  # Its reason reads on from the key: "x" varies in size.
            parts[0] = f"{key_name(key)} {parts[0]}"
        elif key is not None:
            parts.insert(0, key_name(key))
        if place is None and sample is not None:
            place = sample_name(sample)
        if place or stage:
            parts.insert(0, ", ".join(filter(None, [place, stage])))
        error = (DamagedImageError if _comes_of_damage(self) else type(self))(": ".join(parts))
        error._parts = tuple(parts)
        error.sample = self.sample if sample is None else sample
        error.stage, error.key = stage or self.stage, key or self.key
        return cast(Self, error)


class SchemaError(BatchwireError, ValueError):
    """A value does not fit its key: it is missing, unreadable, or of another shape, dtype or kind."""


class FormatError(BatchwireError, ValueError):
    """Stored data is damaged, or is in a format that this release does not read."""


class DamagedImageError(FormatError, SchemaError):
    """An image file has lost part of its picture.

    That is damaged data, and it is also a value that its key cannot hold, so a handler of either catches it.
    """


class PlanError(BatchwireError, ValueError):
    """A loader, stage or buffer was asked for something impossible.

    Most are raised when it is built. One that depends on the ranks or on the use that is made of it comes later.
    """


class StageError(BatchwireError, RuntimeError):
    """A stage failed while a batch was being made."""


class MismatchError(BatchwireError, RuntimeError):
    """Ranks disagree on something that they must share."""


def _comes_of_damage(error: BaseException | None) -> bool:
    """Whether this is a damaged image's error, or an error about data that was raised in handling one."""
    while isinstance(error, FormatError | SchemaError):
        if isinstance(error, DamagedImageError):
            return True
        error = error.__cause__ or error.__context__
    return False


def stage_failure(cause: Exception, place: str, stage: str, sample: int | None = None) -> BatchwireError:
    """The error for an exception in a stage. One about the data keeps its class, and others become a `StageError`."""
    is_about_data = isinstance(cause, FormatError | SchemaError)
    reason = cast(BatchwireError, cause) if is_about_data else StageError(f"{type(cause).__name__}: {cause}")
    error = reason.at(place, sample=sample, stage=stage)
    error.__cause__ = cause
    return error


def faults_in(part: slice, failure: _Error, attempt: Callable[[slice], _Error | None]) -> Iterator[tuple[int, _Error]]:
    """Finds the samples at fault, in order, after work on all of `part` at once has ended in `failure`.

    `attempt` does the same work on a smaller slice, and returns its error if there is one. Each result is the index of
    a sample that fails alone, and its error. There may be none, if the failure does not happen again.
    """
    if part.stop - part.start == 1:
        yield part.start, failure
    elif part.stop > part.start:
        middle = (part.start + part.stop + 1) // 2
        for half in slice(part.start, middle), slice(middle, part.stop):
            error = attempt(half)
            if error is not None:
                yield from faults_in(half, error, attempt)


def warn_user(message: str) -> None:
    """Warns at the line of the user's program that called batchwire, however deep the call has gone since."""
    frame, level = sys._getframe(), 1
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in ("batchwire", "contextlib"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def inert(text: str) -> str:
    """The text with everything escaped that a terminal would act on."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def quote(text: object) -> str:
    """A user's text as a message shows it: in quotes, and inert."""
    return inert(json.dumps(str(text), ensure_ascii=False))


def key_name(key: tuple[str, ...]) -> str:
    """A key as a message shows it: `"image"` or `("next", "reward")`."""
    return quote(key[0]) if len(key) == 1 else f"({', '.join(map(quote, key))})"


def sample_name(row: int) -> str:
    """A row as a message shows it, where nothing else is known about it."""
    return f"sample {row}"
