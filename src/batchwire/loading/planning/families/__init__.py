"""How each family of stages adds itself to a plan. Importing a module here registers its families with the planner."""

from batchwire.loading.planning.families import combinators, conversion, images, mixing, sanitizing, user

__all__ = ["combinators", "conversion", "images", "mixing", "sanitizing", "user"]
