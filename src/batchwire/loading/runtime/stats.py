"""`loader.stats()`: where a loop's time goes."""

import time
from collections import defaultdict
from dataclasses import dataclass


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
        self._samples, self._elapsed, self._waited = 0, 0.0, 0.0
        self._began = self._asked = time.perf_counter()

    def asked(self) -> None:
        """Notes that the loop has asked for its next batch."""
        self._asked = time.perf_counter()

    def arrived(self, samples: int) -> None:
        """Notes that the batch that was asked for is ready."""
        now = time.perf_counter()
        self._samples += samples
        self._elapsed = now - self._began
        self._waited += now - self._asked

    def stats(self) -> Stats:
        return Stats(self._samples, self._elapsed, self._waited, dict(self.steps))
