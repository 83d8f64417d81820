"""`loader.stats()`: where a loop's time goes."""

import time
from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass

_NOTICEABLE_WAIT = 2.0


@dataclass(frozen=True)
class Stats:
    """The times of one loop, in seconds. It prints as a table."""

    samples: int
    elapsed: float
    """From the loop's start to its latest batch."""
    waited: float
    """The part of `elapsed` that the loop spent waiting for a batch."""
    steps: dict[str, float]
    """For each step of the plan, over all threads. On an accelerator, this is the time to queue the work."""

    def __str__(self) -> str:
        if not self.samples:
            return "No loop has had a batch yet."
        width, total = max(map(len, self.steps)), sum(self.steps.values())
        lines = [
            f"{name:{width}}  {seconds / self.samples * 1e6:9.2f}  {seconds / total:5.0%}"
            for name, seconds in self.steps.items()
        ]
        summary = (
            f"{self.samples:,} samples in {self.elapsed:.2f} s, {self.samples / self.elapsed:,.0f} a second. "
            f"The loop waited for {self.waited:.2f} s, {self.waited / self.elapsed:.0%} of that."
        )
        return "\n".join([f"{'step':{width}}  us/sample  share", *lines, summary])


class Clock:
    """Times one loop. Only the caller's thread writes to it."""

    def __init__(self) -> None:
        self.steps: defaultdict[str, float] = defaultdict(float)
        self._samples, self._elapsed, self._waited, self._first_wait = 0, 0.0, 0.0, 0.0
        self._began = self._asked = time.perf_counter()

    def asked(self) -> None:
        """Notes that the loop has asked for its next batch."""
        self._asked = time.perf_counter()

    def arrived(self, samples: int) -> None:
        """Notes that the batch that was asked for is ready."""
        now = time.perf_counter()
        self._first_wait = self._first_wait or now - self._began
        self._samples += samples
        self._elapsed = now - self._began
        self._waited += now - self._asked

    def mostly_waits_for(self, titles: Container[str]) -> bool:
        """Whether the loop has mostly waited since its first batch, and not for other steps than these."""
        waited, elapsed = self._waited - self._first_wait, self._elapsed - self._first_wait
        if waited < max(_NOTICEABLE_WAIT, elapsed / 2):
            return False
        return sum(seconds for title, seconds in self.steps.items() if title not in titles) < waited / 2

    def stats(self) -> Stats:
        return Stats(self._samples, self._elapsed, self._waited, dict(self.steps))
