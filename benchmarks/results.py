"""How a benchmark hands its figures to `everything.py`."""

import json
import os
from pathlib import Path

VARIABLE = "BATCHWIRE_RESULTS"


def record(row: str, figures: dict[str, float]) -> None:
    """Each contender's samples a second, or its seconds or bytes. Does nothing when a benchmark is run alone."""
    if VARIABLE in os.environ:
        with Path(os.environ[VARIABLE]).open("a") as file:
            print(json.dumps({"row": row, "figures": figures}), file=file)
