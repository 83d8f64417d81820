"""What `on_error=` does with a sample that cannot be stored."""

from collections.abc import Callable
from typing import Literal, TypeAlias

from batchwire.errors import BatchwireError, warn_user

OnError: TypeAlias = Literal["raise", "skip"] | Callable[[BatchwireError], object]

_MOST_NAMED = 100


class Skipped:
    """Raises, hands on or counts the error of each refused sample, as `on_error` says."""

    def __init__(self, on_error: OnError) -> None:
        if on_error not in ("raise", "skip") and not callable(on_error):
            raise ValueError(f'on_error must be "raise", "skip" or a function, not {on_error!r}')
        self._on_error, self.count = on_error, 0
        self.reasons: list[str] = []
        """The messages of the first samples that were left out."""

    def add(self, error: BatchwireError) -> None:
        if self._on_error == "raise":
            raise error
        if callable(self._on_error):
            self._on_error(error)
        self.count += 1
        if len(self.reasons) < _MOST_NAMED:
            self.reasons.append(str(error))

    def report(self) -> None:
        """Warns of the samples that were left out, unless the user's function was told of each."""
        if self._on_error == "skip" and self.count:
            rest = self.count - len(self.reasons)
            more = [f"and {rest:,} more. To be given every one, pass a function as on_error"] if rest else []
            lines = [f"write left out {self.count:,} sample(s):", *self.reasons, *more]
            warn_user("\n  ".join(lines))
