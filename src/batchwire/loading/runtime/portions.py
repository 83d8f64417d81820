"""Runs steps on a chunk in portions, so that a thread holds a bounded amount between two steps.

A chunk goes through the steps as one for as long as it fits. Where a step would leave more than `PORTION_BYTES`, the
samples that fit are taken through all the remaining steps before the others go on.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from batchwire.data import costs
from batchwire.data.source import Source
from batchwire.fields.table import layout_of
from batchwire.loading.steps.base import Chunk, Step, failure_in, run_steps
from batchwire.loading.steps.pictures import Render
from batchwire.loading.steps.user import RunPerSample
from batchwire.loading.steps.values import Read
from batchwire.schema import Key, Spec
from batchwire.threads import is_dismissed

Finish = Callable[[Chunk], None]


def made_by(step: Step) -> Mapping[Key, Spec]:
    """Returns the values that a step brings into a chunk, from the source or from the user's function."""
    if isinstance(step, RunPerSample):
        return {step.call.prefix + key: spec for key, spec in step.specs.items()}
    return step.specs if isinstance(step, Read) else {}


class Portions:
    """Runs the steps of one plan. Any number of threads may use it at once."""

    def __init__(self, steps: Sequence[Step], source: Source) -> None:
        self._steps = [(step.drawing if isinstance(step, Render) else str(step), step) for step in steps]
        self._source = source
        self._unmeasured: list[dict[Key, Spec]] = []
        """For each step, the values whose size shows only once they are made."""
        for number, step in enumerate(steps):
            # Other values than pictures go into the batch as they are, unless a function gets them first.
            is_last = not any(isinstance(later, RunPerSample) for later in steps[number + 1 :])
            unmeasured = costs.unmeasured(made_by(step))
            self._unmeasured.append(
                {key: spec for key, spec in unmeasured.items() if layout_of(spec).has_size or not is_last}
            )

    def run(self, chunk: Chunk, finish: Finish, first: int = 0) -> None:
        """Runs the steps from number `first` on, and gives each portion to `finish`, in order."""
        if is_dismissed():
            raise RuntimeError("the loop has ended")
        for number in range(first, len(self._steps)):
            if len(chunk.rows) > 1 and self._unmeasured[number]:
                return self._run_and_measure(chunk, finish, number)
            parts = self._parts(chunk, self._steps[number][1])
            if len(parts) > 1:
                for part in parts:
                    self.run(chunk.part(part), finish, number)
                return None
            self._run_step(chunk, number)
        return finish(chunk)

    def _run_step(self, chunk: Chunk, number: int) -> None:
        failure = run_steps(self._steps[number : number + 1], chunk, self._source)
        if failure:
            raise failure

    def _parts(self, chunk: Chunk, step: Step) -> list[slice]:
        """Cuts a chunk before a step that leaves pixels for the next, by the room that those will take."""
        if not isinstance(step, Render) or step.final or len(chunk.rows) == 1:
            return []
        try:
            room = step.room(chunk)
        except Exception as cause:
            raise failure_in(step, cause, chunk, self._source) from cause
        ends, cuts = np.cumsum(room), [0]
        while cuts[-1] < len(room):
            fitting = ends.searchsorted(ends[cuts[-1]] - room[cuts[-1]] + costs.PORTION_BYTES, "right")
            cuts.append(max(int(fitting), cuts[-1] + 1))
        return list(itertools.starmap(slice, itertools.pairwise(cuts)))

    def _run_and_measure(self, chunk: Chunk, finish: Finish, number: int) -> None:
        """Runs a step on a few samples at a time, and goes on whenever enough of them have been made."""
        meter = costs.Meter(self._unmeasured[number])
        begin, end, made = 0, 0, list[Chunk]()
        while end < len(chunk.rows):
            made.append(chunk.part(slice(end, end + meter.next_rows)))
            self._run_step(made[-1], number)
            meter.add(made[-1].refs, len(made[-1].rows))
            end += len(made[-1].rows)
            if meter.held >= costs.PORTION_BYTES or end == len(chunk.rows):
                portion = chunk.part(slice(begin, end))
                portion.refs = costs.joined([part.refs for part in made])
                chunk.touched.append(meter.held)
                begin, made, meter.held = end, [], 0
                self.run(portion, finish, number + 1)
                del portion
