"""How each family of stages adds itself to a plan. Importing a module here registers its families with the planner."""

from batchwire.loading.planning.families import (
    clips,
    combinators,
    conversion,
    images,
    mixing,
    sanitizing,
    segments,
    sequences,
    user,
)

__all__ = ["clips", "combinators", "conversion", "images", "mixing", "sanitizing", "segments", "sequences", "user"]
