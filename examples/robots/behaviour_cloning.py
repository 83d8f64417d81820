"""Behaviour cloning with action chunks, on two ranks: python examples/robots/behaviour_cloning.py [LEROBOT_FOLDER]

A policy sees the last two frames of each camera and the robot's state, and predicts the next actions. Without a folder,
it records a small one first: a hand moves to a goal that only the cameras show.
"""

import argparse
import json
import tempfile
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from lightning.fabric import Fabric
from tensordict import TensorDict
from torch import nn

import batchwire as bw
from batchwire import stages as S

HISTORY, CHUNK, SIZE = [-1, 0], 8, 32
STATE = "observation.state"


def view(centre: np.ndarray, reach: float, hand: np.ndarray, goal: np.ndarray) -> np.ndarray:
    """What a camera sees that looks down on a square around `centre`."""
    grid = np.stack(np.meshgrid(*[np.linspace(-reach, reach, 48)] * 2), axis=-1) + centre
    red, blue = (np.linalg.norm(grid - thing, axis=-1) < 0.25 for thing in (goal, hand))
    return (np.stack([red, np.zeros_like(red), blue], axis=-1) * 200 + 30).astype(np.uint8)


def write_video(path: Path, frames: list[np.ndarray], fps: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", fps, {"g": "2"})
        stream.height, stream.width = frames[0].shape[:2]
        for pixels in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())


def record(folder: Path, episodes: int = 100, length: int = 10, fps: int = 10) -> None:
    """Writes as much of LeRobot's version 2.1 as batchwire reads."""
    rng, steps = np.random.default_rng(0), np.arange(length)
    paths = {"data_path": "data/{episode_index}.parquet", "video_path": "videos/{video_key}/{episode_index}.mp4"}
    for name in ("data", "meta"):
        (folder / name).mkdir()
    for episode in range(episodes):
        start, goal = rng.uniform(-0.8, 0.8, (2, 2)).astype(np.float32)
        hands = goal + (start - goal) * 0.9 ** steps[:, None].astype(np.float32)
        columns = {STATE: list(hands), "action": list(0.1 * (goal - hands)), "timestamp": steps / fps}
        columns |= {"frame_index": steps, "episode_index": [episode] * length, "task_index": [0] * length}
        table = pa.table(columns)
        pq.write_table(table, folder / paths["data_path"].format(episode_index=episode))
        cameras = {
            "observation.images.top": [view(np.zeros(2), 1.1, hand, goal) for hand in hands],
            "observation.images.wrist": [view(hand, 1.5, hand, goal) for hand in hands],
        }
        for key, frames in cameras.items():
            write_video(folder / paths["video_path"].format(video_key=key, episode_index=episode), frames, fps)
    dtypes = {name: np.array(values).dtype.name for name, values in columns.items()} | dict.fromkeys(cameras, "video")
    features = {name: {"dtype": dtype} for name, dtype in dtypes.items()}
    metadata = {
        "info.json": [{"codebase_version": "v2.1", "fps": fps, "chunks_size": 1000, "features": features, **paths}],
        "episodes.jsonl": [{"episode_index": episode, "length": length} for episode in range(episodes)],
        "tasks.jsonl": [{"task_index": 0, "task": "Reach the red disc."}],
    }
    for name, records in metadata.items():
        (folder / "meta" / name).write_text("\n".join(map(json.dumps, records)))


class Policy(nn.Module):
    def __init__(self, cameras: list[str], states: int, actions: int) -> None:
        super().__init__()
        self.cameras, self.eyes = cameras, nn.ModuleList()
        for _ in cameras:
            first, second = nn.Conv2d(3 * len(HISTORY), 16, 4, stride=4), nn.Conv2d(16, 16, 3, stride=2, padding=1)
            self.eyes.append(nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), nn.Flatten()))
        inputs = len(cameras) * 16 * (SIZE // 8) ** 2 + len(HISTORY) * states
        self.head = nn.Sequential(nn.Linear(inputs, 256), nn.ReLU(), nn.Linear(256, CHUNK * actions))

    def forward(self, batch: TensorDict) -> torch.Tensor:
        seen = [eye(batch[camera].flatten(1, 2)) for camera, eye in zip(self.cameras, self.eyes, strict=True)]
        return self.head(torch.cat([*seen, batch[STATE].flatten(1)], 1)).unflatten(1, (CHUNK, -1))


def errors(policy: nn.Module, batch: TensorDict) -> torch.Tensor:
    """The mean absolute error of each action, without those that pad a chunk past its episode's end."""
    return (policy(batch) - batch["action"]).abs().mean(-1)[~batch["action_is_pad"]]


@torch.no_grad()
def held_out_error(policy: nn.Module, loader: bw.Loader) -> float:
    found = torch.cat([errors(policy, batch) for batch in loader])
    return bw.td_all_gather(found, mode="cat").mean().item()


def main(fabric: Fabric, folder: Path, epochs: int) -> None:
    ds = bw.open(folder)
    cameras = [key for key, spec in ds.schema.items() if spec.kind == "image"]
    windows = ds.windows({**dict.fromkeys([*cameras, STATE], HISTORY), "action": range(CHUNK)})
    train, test = windows.split([0.75, 0.25], by="episode_index")

    stats = {key: ds.stats(key) for key in (STATE, "action")}
    normalize = [S.Normalize(0.3, 0.3), *(S.Normalize(one["mean"], one["std"], keys=key) for key, one in stats.items())]
    crop = S.RandomResizedCrop(SIZE, scale=(0.9, 1.0))
    train = bw.Loader(train, 16, shuffle=True, stages=[crop, *normalize])
    test = bw.Loader(test, 64, stages=[S.Resize((SIZE, SIZE)), *normalize])
    train, test = fabric.setup_dataloaders(train, test)

    torch.manual_seed(0)
    policy = Policy(cameras, ds.schema[STATE].shape[0], ds.schema["action"].shape[0])
    optimizer = torch.optim.AdamW(policy.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=epochs * len(train))
    policy, optimizer = fabric.setup(policy, optimizer)
    before = held_out_error(policy, test)
    for _ in range(epochs):
        for batch in train:
            optimizer.zero_grad()
            fabric.backward(errors(policy, batch).mean())
            optimizer.step()
            schedule.step()
    after = held_out_error(policy, test)
    fabric.print(f"Error on held-out episodes, in standard deviations: {before:.2f} before, {after:.2f} after")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, help="a LeRobot dataset of four episodes or more")
    parser.add_argument("--epochs", type=int, default=6)
    args = parser.parse_args()
    fabric = Fabric(accelerator="cpu", devices=2)
    fabric.launch()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        if args.folder is None and fabric.is_global_zero:
            record(Path(scratch))
        main(fabric, fabric.broadcast(args.folder or Path(scratch)), args.epochs)
