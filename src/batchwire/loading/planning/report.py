"""What users see of a plan, as `loader.plan`."""

from collections.abc import Iterable

from batchwire.loading.planning.plan import Plan, TorchCast
from batchwire.loading.steps.user import python_span
from batchwire.schema import Schema


class PlanReport:
    """Prints as a table of the steps that make a batch: where each runs, what it does, and what it yields.

    Stages joined by `+` are fused into one pass over the pixels. A `?` marks one that is in a
    `RandomApply` or a `RandomChoice`.
    """

    def __init__(self, plan: Plan, has_processes: bool = False) -> None:
        self._plan, self._has_processes = plan, has_processes

    @property
    def schema(self) -> Schema:
        """What each key of a batch holds, per sample."""
        return self._plan.schema

    def __repr__(self) -> str:
        plan = self._plan
        in_processes = python_span(plan.steps).stop if self._has_processes else 0
        lines = [
            ("processes" if number < in_processes else "threads", str(step), f"-> {step.result}")
            for number, step in enumerate(plan.steps)
        ]
        lines += _cast_lines("cpu", plan.before_transfer)
        if plan.device.type != "cpu":
            lines.append(("transfer", f"to {plan.device}", ""))
        lines += _cast_lines(str(plan.device), plan.after_transfer)
        lines += [(str(plan.device), str(step), "") for step in plan.batch_steps]
        first, second = (max(len(line[column]) for line in lines) for column in range(2))
        return "\n".join(f"{where:{first}}  {what:{second}}  {result}".rstrip() for where, what, result in lines)


def _cast_lines(where: str, casts: Iterable[TorchCast]) -> list[tuple[str, str, str]]:
    return [(where, cast.title, f"-> {cast.result}") for cast in casts]
