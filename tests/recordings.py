"""Small LeRobot datasets, laid out as LeRobot's writers lay them out."""

import itertools
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.videos import moving_frames, plain_decode, write_video

CAMERA, FPS, TASKS = "observation.images.top", 10, ["pick it up", "put it down"]
PATHS = {
    "v2.1": {
        "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "video_path": "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    },
    "v3.0": {
        "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    },
}


class Recording:
    """Version 3 has two episodes in a file. `filmed` are the frames that each episode's video has."""

    def __init__(self, root, version, lengths=(7, 2, 12), filmed=None):
        self.root, self.version, filmed = root, version, filmed or lengths
        self.episodes = np.repeat(np.arange(len(lengths)), lengths)
        steps, rows = np.concatenate([np.arange(length) for length in lengths]), np.arange(sum(lengths))
        self.actions = np.stack([rows, np.sin(rows)], 1).astype(np.float32)
        columns = {"action": pa.FixedSizeListArray.from_arrays(self.actions.ravel(), 2), "timestamp": steps / FPS}
        columns |= {"frame_index": steps, "episode_index": self.episodes, "index": rows}
        table = pa.table({**columns, "task_index": self.episodes % 2})
        records, frames = [], []
        for _, group in itertools.groupby(range(len(lengths)), self.table):
            group = list(group)
            self.table(group[0]).parent.mkdir(parents=True, exist_ok=True)
            pq.write_table(table.filter(np.isin(self.episodes, group)), self.table(group[0]))
            ends = np.cumsum([filmed[episode] for episode in group]).tolist()
            pixels = moving_frames(ends[-1], seed=group[0])
            decoded = plain_decode(write_video(self.video(group[0]), pixels, options={"g": "4"}, fps=FPS))
            for episode, (start, end) in zip(group, itertools.pairwise([0, *ends]), strict=True):
                frames.append(decoded[start:end][: lengths[episode]])
                records.append({"episode_index": episode, "length": lengths[episode]})
                if version == "v3.0":
                    for prefix in ("data", f"videos/{CAMERA}"):
                        records[-1] |= {f"{prefix}/chunk_index": 0, f"{prefix}/file_index": episode // 2}
                    records[-1] |= {f"{prefix}/from_timestamp": start / FPS, f"{prefix}/to_timestamp": end / FPS}
        self.frames = np.concatenate(frames)
        self._write_metadata(records, table.column_names)

    def _write_metadata(self, episodes, columns):
        meta = self.root / "meta"
        features = {name: {"dtype": "int64" if "index" in name else "float32"} for name in columns}
        features[CAMERA] = {"dtype": "video", "shape": [3, 48, 64]}
        info = {"codebase_version": self.version, "fps": FPS, "chunks_size": 2, "total_episodes": len(episodes)}
        meta.mkdir()
        (meta / "info.json").write_text(json.dumps({**info, **PATHS[self.version], "features": features}))
        if self.version == "v2.1":
            write_lines(meta / "episodes.jsonl", episodes)
            write_lines(meta / "tasks.jsonl", [{"task_index": n, "task": task} for n, task in enumerate(TASKS)])
        else:
            (meta / "episodes" / "chunk-000").mkdir(parents=True)
            pq.write_table(pa.Table.from_pylist(episodes), meta / "episodes" / "chunk-000" / "file-000.parquet")
            pq.write_table(pa.table({"task_index": [1, 0], "__index_level_0__": TASKS[::-1]}), meta / "tasks.parquet")

    def table(self, episode):
        return self._path("data_path", episode)

    def video(self, episode):
        return self._path("video_path", episode)

    def _path(self, template, episode):
        numbers = {
            "episode_index": episode,
            "episode_chunk": episode // 2,
            "chunk_index": 0,
            "file_index": episode // 2,
        }
        return self.root / PATHS[self.version][template].format(video_key=CAMERA, **numbers)

    def edit_info(self, edit):
        path = self.root / "meta" / "info.json"
        info = json.loads(path.read_text())
        edit(info)
        path.write_text(json.dumps(info))


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
