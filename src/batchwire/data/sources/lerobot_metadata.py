"""What the `meta` folder of a LeRobot dataset says, in one form for versions 2 and 3."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np

from batchwire.data.sources.files import naming_file
from batchwire.data.sources.tables import TABLE_DAMAGE
from batchwire.errors import FormatError
from batchwire.schema import quote

_INFO = Path("meta", "info.json")
_MALFORMED = (KeyError, TypeError, ValueError, AttributeError, OverflowError, RecursionError, *TABLE_DAMAGE)
"""What is raised on the way through metadata that lacks an entry, or has one of another type."""
# `str.format` would also follow attributes, and pad to any width.
_PLACEHOLDER = re.compile(r"\{(\w+)(?::(\d{0,2}d))?\}")
_STATISTICS = ("mean", "std", "min", "max")


class Footage(NamedTuple):
    """Where one camera's frames of one episode are."""

    path: str
    """It counts from the dataset's folder."""
    seconds: tuple[float, float] | None
    """The episode's start and end, in a file that holds several episodes."""


class Episode(NamedTuple):
    number: int
    length: int
    table: str
    """The Parquet file with its rows, from the dataset's folder."""
    footage: Mapping[str, Footage]


def is_lerobot(folder: Path) -> bool:
    """A list of episodes tells too, or a recording with a damaged `info.json` would open as a folder of videos."""
    if (folder / "data").is_dir() and any((folder / "meta" / name).exists() for name in ("episodes", "episodes.jsonl")):
        return True
    return (folder / _INFO).is_file() and b"codebase_version" in (folder / _INFO).read_bytes()


class Metadata:
    """Reads `info.json` at once, and the other files when they are asked for."""

    def __init__(self, root: Path) -> None:
        self._meta = root / "meta"
        with naming_file(root / _INFO, *_MALFORMED):
            self._info = info = json.loads((root / _INFO).read_bytes())
            version = info["codebase_version"]
            if not version.startswith(("v2.", "v3.")):
                raise FormatError(f"it is of LeRobot's version {quote(version)}, and only v2 and v3 are read")
            self._has_shared_files = version.startswith("v3.")
            self.fps = float(info["fps"])
            if not 0 < self.fps < np.inf:
                raise FormatError(f"its fps is {self.fps}")
            features = info["features"]
            self.dtypes: dict[str, str] = {name: str(feature["dtype"]) for name, feature in features.items()}
            """The keys in order. A camera is a "video" or an "image"."""
            self.depth_maps = [name for name, feature in features.items() if _is_depth_map(feature)]

    def episodes(self, cameras: Sequence[str]) -> list[Episode]:
        """The episodes in the order of their numbers, with the footage of these keys."""
        files = sorted(self._meta.glob("episodes/*/*.parquet")) if self._has_shared_files else []
        episodes = []
        for path in files or [self._meta / ("episodes" if self._has_shared_files else "episodes.jsonl")]:
            with naming_file(path, *_MALFORMED):
                episodes += [self._episode(record, cameras) for record in _records(path)]
        with naming_file(self._meta):
            if not episodes or len({episode.number for episode in episodes}) < len(episodes):
                raise FormatError("it lists no episode, or one of them twice")
            # A list that was cut short looks whole. One that was edited may well leave a total behind that is too low.
            total = self._info.get("total_episodes")
            if isinstance(total, int) and len(episodes) < total:
                raise FormatError(
                    f"it lists {len(episodes)} episodes, but info.json has {total} as total_episodes. Fetch the "
                    "folder again, or correct that number if episodes were removed on purpose"
                )
        return sorted(episodes, key=lambda episode: episode.number)

    def _episode(self, record: Mapping[str, Any], cameras: Sequence[str]) -> Episode:
        number, length, footage = int(record["episode_index"]), int(record["length"]), {}
        if not (0 <= length < 2**31 and 0 <= number < 2**63):
            raise FormatError(f"episode {number} has a length of {length}")

        def place(prefix: str) -> dict[str, int]:
            if self._has_shared_files:
                return {name: int(record[f"{prefix}/{name}"]) for name in ("chunk_index", "file_index")}
            return {"episode_index": number, "episode_chunk": number // max(self._info["chunks_size"], 1)}

        for camera in cameras:
            prefix, seconds = f"videos/{camera}", None
            if self._has_shared_files:
                seconds = float(record[f"{prefix}/from_timestamp"]), float(record[f"{prefix}/to_timestamp"])
            footage[camera] = Footage(self._path("video_path", {**place(prefix), "video_key": camera}), seconds)
        return Episode(number, length, self._path("data_path", place("data")), footage)

    def _path(self, template: str, values: Mapping[str, object]) -> str:
        """Links are not resolved, since every file in Hugging Face's cache is a link to another folder."""
        path = _PLACEHOLDER.sub(lambda found: format(values[found[1]], found[2] or ""), self._info[template])
        either = PureWindowsPath(path)  # This takes both kinds of slash.
        if either.anchor or ".." in either.parts or "\0" in path:
            raise FormatError(f"the {template} in info.json gives {quote(path)}, which leaves the dataset's folder")
        return path

    def tasks(self) -> dict[int, str]:
        """The text of each `task_index`."""
        path = self._meta / ("tasks.parquet" if self._has_shared_files else "tasks.jsonl")
        with naming_file(path, *_MALFORMED):
            return {
                int(record["task_index"]): str(record["task" if "task" in record else "__index_level_0__"])
                for record in _records(path)
            }

    def statistics(self, name: str) -> dict[str, np.ndarray] | None:
        """The mean, std, min and max that are recorded for a key, if any are."""
        whole, by_episode = self._meta / "stats.json", self._meta / "episodes_stats.jsonl"
        path = by_episode if by_episode.exists() and not self._has_shared_files else whole
        if not path.exists():
            return None
        with naming_file(path, *_MALFORMED):
            parts = [json.loads(whole.read_bytes())] if path == whole else [one["stats"] for one in _records(path)]
            if not parts or any(name not in part for part in parts):
                return None
            mean, std, least, most = (np.array([part[name][what] for part in parts], float) for what in _STATISTICS)
            counts = np.ravel([part[name].get("count", 1) for part in parts])
            overall = np.average(mean, 0, counts)
            variance = np.average(std**2 + (mean - overall) ** 2, 0, counts)
            return {"mean": overall, "std": np.sqrt(variance), "min": least.min(0), "max": most.max(0)}


def _is_depth_map(feature: Mapping[str, Any]) -> bool:
    info = feature.get("info") or feature.get("video_info") or {}
    return bool(info.get("is_depth_map") or info.get("video.is_depth_map"))


def _records(path: Path) -> list[dict[str, Any]]:
    """The rows of a JSON Lines or Parquet file, without the columns of statistics, which are most of one."""
    if path.suffix != ".parquet":
        return [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
    import pyarrow.parquet  # It loads every file system that pyarrow has.

    with path.open("rb") as opened, pyarrow.parquet.ParquetFile(opened) as file:
        return list(file.read([name for name in file.schema_arrow.names if not name.startswith("stats/")]).to_pylist())
