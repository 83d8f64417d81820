"""The source for LeRobot's datasets, versions 2.0, 2.1 and 3.0."""

import hashlib
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from batchwire.data.class_names import Doubt
from batchwire.data.source import picked
from batchwire.data.sources import arrow_types
from batchwire.data.sources.arrow_columns import Leaf, arrow_columns, leaves
from batchwire.data.sources.arrow_files import row_groups, unpacked_table
from batchwire.data.sources.columns import Column, ColumnSource, locate
from batchwire.data.sources.files import map_file, naming_file, sampled_digest
from batchwire.data.sources.lerobot_cameras import Camera
from batchwire.data.sources.lerobot_metadata import Episode, Metadata
from batchwire.data.sources.options import Options
from batchwire.data.sources.tables import TABLE_DAMAGE
from batchwire.errors import FormatError, SchemaError
from batchwire.fields.image import Image
from batchwire.fields.text import TEXT
from batchwire.native.refs import Refs
from batchwire.schema import Key, key_name, quote

_TASK = "task"
_ALWAYS_READ = ("episode_index", "frame_index", "task_index", "timestamp")


class LeRobotSource(ColumnSource):
    """A row for each time step, with LeRobot's keys. A camera is an image key, and `"task"` is text."""

    def __init__(self, root: Path, options: Options) -> None:
        self._root, self._metadata, self.doubts = root, Metadata(root), list[Doubt]()
        dtypes = self._metadata.dtypes
        names = [key[0] for key in options.touched([(name,) for name in (*dtypes, _TASK)])]
        filmed = [name for name in names if dtypes.get(name) == "video"]
        self._check_options(options, filmed)
        self._episodes = self._metadata.episodes(filmed)
        if options.skips:
            self._skip_missing_tables()
        self._starts = np.cumsum([0, *(episode.length for episode in self._episodes)])
        self._cameras = {name: Camera(root, name, self._episodes, self._metadata.fps) for name in filmed}
        self._digest = hashlib.sha256(self._starts.tobytes())
        stored = [name for name in dict.fromkeys([*names, *_ALWAYS_READ]) if name not in (*filmed, _TASK)]
        batches = self._batches(stored)
        first = next(batches)
        table = unpacked_table(first.schema, itertools.chain([first], batches))
        self._frames = table["frame_index"].to_numpy().astype(np.int64)
        if filmed:
            self._check_frames(table["timestamp"].to_numpy())
        found: dict[Key, Column] = {}
        for name in names:
            found |= self._columns_of(name, table, options)
        super().__init__(len(table), {key: found[key] for key in options.chosen(found)}, (root, options))
        self._identity = self._digest.digest()

    def _check_options(self, options: Options, filmed: Sequence[str]) -> None:
        if any((name,) in options.fields for name in (*filmed, _TASK)):
            raise TypeError("LeRobot's videos and tasks have fields of their own. Give fields= to batchwire.write")
        for name in set(filmed) & set(self._metadata.depth_maps):
            raise SchemaError(f"{quote(name)} is a depth map, and videos are read as RGB. Leave it out with keys=")

    def _skip_missing_tables(self) -> None:
        """Leaves out the episodes whose rows were not downloaded, unless that is all of them."""
        is_there = [os.path.isfile(self._root / episode.table) for episode in self._episodes]  # noqa: PTH113
        if any(is_there) and not all(is_there):
            lost = (episode for episode, there in zip(self._episodes, is_there, strict=True) if not there)
            self.skipped = [f"episode {one.number}: {quote(self._root / one.table)} is missing" for one in lost]
            self._episodes = list(itertools.compress(self._episodes, is_there))
            message = f"left out {len(self.skipped)} episodes, which dataset.skipped lists, such as {self.skipped[0]}"
            self.doubts.append(Doubt(None, message))

    def _batches(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        """The rows of all files in one schema, so that they can be unpacked into one mapping."""
        import pyarrow.parquet  # It loads every file system that pyarrow has.

        schema = None
        for table, group in itertools.groupby(self._episodes, lambda episode: episode.table):
            path, episodes, numbers = self._root / table, list(group), []
            try:
                with naming_file(path, *TABLE_DAMAGE), pa.OSFile(bytes(path)) as opened:
                    self._digest.update(sampled_digest(map_file(path)))
                    file = pyarrow.parquet.ParquetFile(opened, page_checksum_verification=True)
                    for name in (name for name in names if name not in file.schema_arrow.names):
                        raise FormatError(f"it has no column {quote(name)}")
                    for batch in row_groups(file, names):
                        declared = _declared(batch, self._metadata.dtypes)
                        schema = schema or declared.schema
                        numbers.append(batch["episode_index"].to_numpy(zero_copy_only=False))
                        yield declared.cast(schema)
            except FormatError as error:
                raise error.at(_episode_names(episodes)) from error
            _check_episodes(path, episodes, np.concatenate([np.empty(0, np.int64), *numbers]))
        if schema is None:
            raise FormatError(f"{quote(self._root)} has no rows")

    def _check_frames(self, timestamps: np.ndarray) -> None:
        for row in np.flatnonzero(self._frames < 0)[:1].tolist():
            raise FormatError(f"{self.name(row)} has no frame_index, or a negative one")
        for row in np.flatnonzero(abs(timestamps * self._metadata.fps - self._frames) > 0.5)[:1].tolist():
            message = (
                f"{self.name(row)} has the timestamp {timestamps[row]:.3f}, which at {self._metadata.fps:g} fps is "
                "another frame. Frames are taken by frame_index, where LeRobot goes by timestamp. Correct one of them"
            )
            self.doubts.append(Doubt(None, message))

    def _columns_of(self, name: str, table: pa.Table, options: Options) -> dict[Key, Column]:
        root, starts, frames = self._root, self._starts, self._frames
        if name == _TASK:
            return {(name,): self._task_column(table["task_index"].to_numpy())}
        if name in self._cameras:
            camera = self._cameras[name]
            return {(name,): Column(camera.spec, lambda rows: camera.refs(locate(starts, rows)[0], frames[rows]))}
        if self._metadata.dtypes.get(name) == "image":
            options = options._replace(fields={(name,): Image(), **options.fields})
        columns: dict[Key, Column] = {}
        for key, leaf in leaves((name,), Leaf(table[name].chunks, {}), options):
            columns |= arrow_columns(key, leaf, options, lambda row: root)
        return columns

    def _task_column(self, numbers: np.ndarray) -> Column:
        tasks = self._metadata.tasks()
        used, first_rows, places = np.unique(numbers, return_index=True, return_inverse=True)
        for number, row in zip(used.tolist(), first_rows.tolist(), strict=True):
            if number not in tasks:
                raise FormatError(
                    f"{self.name(row)} has the task_index {number}, which the list of tasks in "
                    f"{quote(self._root / 'meta')} lacks. Add it, or leave out {key_name((_TASK,))} with keys="
                )
        texts = np.array([tasks[number] for number in used.tolist()], object)
        return Column(TEXT, lambda rows: Refs(texts[picked(places, rows)], None))

    def known_faults(self) -> np.ndarray:
        lacks_video = np.any([np.zeros(len(self._episodes)), *(one.is_missing for one in self._cameras.values())], 0)
        return np.union1d(super().known_faults(), np.flatnonzero(np.repeat(lacks_video, np.diff(self._starts))))

    def recorded_statistics(self, key: Key) -> Mapping[str, np.ndarray] | None:
        return None if self.skipped or len(key) > 1 else self._metadata.statistics(key[0])

    def identity(self) -> bytes:
        return self._identity

    def name(self, row: int) -> str:
        place, at = locate(self._starts, row)
        return f"sample {row} (row {at} of episode {self._episodes[place].number})"


def _declared(batch: pa.RecordBatch, dtypes: Mapping[str, str]) -> pa.RecordBatch:
    """The columns as `info.json` has them. An image is its bytes alone, since its path could lead anywhere."""
    columns = {}
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if arrow_types.is_file(column.type):
            column = column.flatten()[column.type.get_field_index("bytes")]
        elif dtypes.get(name) == "float32":  # Some files have float64, which LeRobot narrows too.
            column = column.cast(_narrowed(column.type))
        columns[name] = column
    return pa.record_batch(columns)


def _narrowed(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        return pa.list_(_narrowed(kind.value_type), getattr(kind, "list_size", -1))
    return pa.float32() if kind == pa.float64() else kind


def _episode_names(episodes: Sequence[Episode]) -> str:
    first, last = episodes[0].number, episodes[-1].number
    return f"episode {first}" if first == last else f"episodes {first} to {last}"


def _check_episodes(path: Path, episodes: Sequence[Episode], numbers: np.ndarray) -> None:
    """Refuses a file unless its column of episode numbers has just these episodes, whole and in order."""
    at = 0
    for episode in episodes:
        rows = numbers[at : at + episode.length] if episode is not episodes[-1] else numbers[at:]
        if len(rows) != episode.length or (rows != episode.number).any():
            raise FormatError(
                f"episode {episode.number}: the metadata places its {episode.length} rows from row {at} of "
                f"{quote(path)} on. That has {np.count_nonzero(rows == episode.number)} of them there, and "
                f"{len(numbers)} rows in all"
            )
        at += episode.length
