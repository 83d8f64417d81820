from pathlib import Path

import h5py
import numpy as np
import PIL.Image

import batchwire as bw
from tests.sounds import noise, wav


def test_sound_is_packed_described_and_drawn(cli):
    Path("calls").mkdir()
    for rate in (8000, 32_000):
        Path(f"calls/{rate}.wav").write_bytes(wav(noise(rate // 10, 2), rate))
    Path("list.csv").write_text("path\ncalls/8000.wav\n")
    cli("pack", "calls", "packed", "--sample-rate", 16_000, "--channels", 1)
    assert bw.open("packed")["audio"].shape == (2, 1600, 1)
    assert "16,000 Hz" in cli("info", "packed").out
    assert "4,000 Hz" in cli("info", "list.csv", "--field", "path=audio", "--sample-rate", 4000).out
    cli("preview", "packed", "-o", "sheet.png")
    assert PIL.Image.open("sheet.png").width > 200


def test_a_split_of_hdf5_is_packed(cli):
    with h5py.File("demo.hdf5", "w") as file:
        file["data/demo_0/x"], file["data/demo_1/x"], file["mask/train"] = [1], [2, 3], np.array([b"demo_1"])
    cli("pack", "demo.hdf5", "packed", "--split", "train")
    assert bw.open("packed")["x"].tolist() == [2, 3]
