"""Holds the transitions that are sampled to a multiple of those that are added, by making one side wait.

The learner waits while it is ahead, and the actors while they are more than a *lead* ahead. Neither test looks at the
size of the call that waits, so one side can always go on. A learner also waits for sequences that are not yet in store,
and then widens the lead. Waiting is polling, in which a killed process leaves nothing.
"""

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from batchwire.arguments import Checks, integer, number
from batchwire.buffers.device_ring import AnyRing, tensors_of
from batchwire.buffers.ring import LAST_BATCH, SAMPLED
from batchwire.buffers.ring_tensors import RingTensors
from batchwire.buffers.sampling import Sequences

_FIRST_PAUSE, _LONGEST_PAUSE = 1e-4, 1e-2


class RateLimit:
    def __init__(self, samples_per_insert: Any, timeout: Any, min_size: int) -> None:
        self._ratio, self._min_size = number("samples_per_insert", samples_per_insert, math.inf), min_size
        self._timeout = number("timeout", timeout, math.inf)
        if not self._ratio:
            raise Checks().refusal("samples_per_insert", "above 0, or None for no limit", samples_per_insert)

    def to_json(self, ring: AnyRing | None) -> dict[str, Any]:
        sampled, last_batch = (ring.tally[SAMPLED], ring.tally[LAST_BATCH]) if ring else (0, 0)
        options = {"samples_per_insert": self._ratio, "timeout": self._timeout}
        return {"options": options, "sampled": sampled, "last_batch": last_batch}

    def restore(self, ring: AnyRing, saved: Any) -> None:
        """Goes on from what `to_json` gave. After a save with another ratio, or with none, neither side is ahead."""
        if saved and saved["options"]["samples_per_insert"] == self._ratio:
            ring.tally[SAMPLED], ring.tally[LAST_BATCH] = (
                integer(name, saved[name], 0) for name in ("sampled", "last_batch")
            )
        else:
            ring.tally[SAMPLED] = max(0, min(int(self._due(ring)), 2**62))

    def count(self, ring: AnyRing, sampled: int) -> None:
        ring.tally[SAMPLED] += sampled
        ring.tally[LAST_BATCH] = sampled

    def _due(self, ring: AnyRing) -> float:
        """Returns how many samples the steps that were ever added are worth. The first `min_size` are worth none."""
        return (int(ring.counts.sum()) - self._min_size) * self._ratio

    def before_sampling(self, current: Callable[[], AnyRing | None], sequences: Sequences | None) -> None:
        wanted = "more steps" if sequences is None or sequences.length else "more steps or a whole episode"
        self._wait(
            lambda: self._may_sample(current(), sequences),
            f"for {wanted} to be added. Check that the actors run, in other threads or with shared=True",
        )

    def before_adding(self, current: Callable[[], AnyRing | None]) -> None:
        self._wait(
            lambda: self._may_add(current()),
            "for more samples to be drawn. Check that the learner runs. If it starts only once the buffer holds some "
            "number of transitions, give that as min_size",
        )

    def _may_sample(self, ring: AnyRing | None, sequences: Sequences | None) -> bool:
        if not ring or ring.stored.sum() < self._min_size:
            return False
        owed = self._due(ring) - ring.tally[SAMPLED]
        if sequences and _are_still_to_come(sequences, tensors_of(ring)):
            # The actors must not wait for this sample. They get the lead that a batch of all that is owed would give.
            ring.tally[LAST_BATCH] = max(ring.tally[LAST_BATCH], min(math.ceil(owed), 2**62))
            return False
        return owed >= 0

    def _may_add(self, ring: AnyRing | None) -> bool:
        if not ring or ring.stored.sum() < self._min_size:
            return True
        lead = max(self._min_size * self._ratio, 2 * ring.tally[LAST_BATCH])
        return self._due(ring) - ring.tally[SAMPLED] <= lead

    def _wait(self, may_go_on: Callable[[], bool], why: str) -> None:
        deadline, pause = time.monotonic() + self._timeout, _FIRST_PAUSE
        while not may_go_on():
            if time.monotonic() >= deadline:
                raise TimeoutError(
                    f"with samples_per_insert={self._ratio:g}, the buffer waited {self._timeout:g} s (timeout) {why}. "
                    "Nothing was changed"
                )
            time.sleep(pause)
            pause = min(1.5 * pause, _LONGEST_PAUSE)


def _are_still_to_come(sequences: Sequences, ring: RingTensors) -> bool:
    """Whether such sequences can be drawn only after more steps. What can never be drawn is left to raise."""
    ring.columns.require_episodes("sequences")
    if sequences.length is None:
        ends = np.count_nonzero(ring.ends.numpy().reshape(-1, ring.length), axis=1)
        return not (ends + ring.oldest_is_first.numpy() > 1).any()
    width = sequences.burn_in + sequences.length
    return sequences.cross_episodes and width <= ring.length and not ring.has_run_of(width)
