"""The options of a replay buffer that shape its samples, and are saved with it."""

import reprlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchwire.arguments import integer, number
from batchwire.buffers.columns import END, INDEX, MASK, REWARD, STEPS, WEIGHT, Columns
from batchwire.buffers.priorities import Prioritized
from batchwire.errors import PlanError, SchemaError
from batchwire.schema import Key, key_name


@dataclass
class Settings:
    capacity: int
    num_envs: int
    n_step: int
    gamma: float
    priority: Prioritized | None
    seed: int
    compact: bool
    frame_stack: int | None
    min_size: int

    def __post_init__(self) -> None:
        self.num_envs = integer("num_envs", self.num_envs, 1)
        self.capacity = integer("capacity", self.capacity, self.num_envs) // self.num_envs * self.num_envs
        self.n_step, self.gamma = integer("n_step", self.n_step, 1), number("gamma", self.gamma)
        self.seed, self.min_size = integer("seed", self.seed), integer("min_size", self.min_size, 1)
        self.frame_stack = None if self.frame_stack is None else integer("frame_stack", self.frame_stack, 1)
        self.compact = bool(self.compact or self.frame_stack)
        if not isinstance(self.priority, Prioritized | None):
            raise PlanError(f"priority must be None or a Prioritized(alpha, beta), not {self.priority!r}")
        if self.min_size > self.capacity:
            raise PlanError(f"min_size is {self.min_size}, but the buffer holds only {self.capacity} transitions")

    @property
    def length(self) -> int:
        """The number of slots that each environment has."""
        return self.capacity // self.num_envs

    @property
    def beta(self) -> float:
        """The exponent of the importance weights, as it is now."""
        return self.priority.beta if self.priority else 0.0

    @property
    def reserved(self) -> list[Key]:
        """The keys that the buffer writes itself, which a step therefore may not have."""
        return [INDEX, MASK, END, *([WEIGHT] if self.priority else []), *([STEPS] if self.n_step > 1 else [])]

    def environments(self, envs: Any) -> NDArray[np.int64]:
        """Returns the argument `envs` as an array."""
        given = envs.tolist() if hasattr(envs, "tolist") else envs
        chosen = [integer("each of envs", env, 0) for env in given] if isinstance(given, Iterable) else []
        if not chosen or max(chosen) >= self.num_envs or len(set(chosen)) < len(chosen):
            wanted = f"a list of environments from 0 to {self.num_envs - 1} (num_envs), each once"
            raise PlanError(f"envs must be {wanted}, not {reprlib.repr(given)}")
        return np.array(chosen, np.int64)

    def check(self, columns: Columns) -> None:
        """Raises if steps with these columns cannot serve these options."""
        if self.n_step > 1:
            for key in columns.rewards or [REWARD]:
                if key not in columns.specs or columns.specs[key].dtype.is_complex:
                    raise SchemaError(f"n-step returns need real numbers in {key_name(key)}")
            columns.require_episodes("n-step returns")

    def to_json(self) -> dict[str, Any]:
        priority = self.priority
        entry = priority and {"alpha": priority.alpha, "beta": priority.beta, "eps": priority.eps}
        return {**vars(self), "priority": entry}

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> "Settings":
        return cls(**{**entry, "priority": entry["priority"] and Prioritized(**entry["priority"])})

    def require_like(self, saved: "Settings") -> None:
        """Raises unless the options are equal, apart from the seed and beta, which are state, and `min_size`."""
        ours, theirs = self._fixed(), saved._fixed()
        faults = [f"{name}={theirs[name]}, not {ours[name]}" for name in ours if ours[name] != theirs[name]]
        if faults:
            raise PlanError(f"the state is of a buffer with {'; '.join(faults)}. Make this one with the same options")

    def _fixed(self) -> dict[str, Any]:
        priority = self.priority and f"Prioritized(alpha={self.priority.alpha}, eps={self.priority.eps})"
        return {**vars(self), "priority": priority, "seed": None, "min_size": None}
