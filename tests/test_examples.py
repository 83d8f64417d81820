import re

import pytest

from tests.helpers import TORCHRUN, encoded, photo, python

pytestmark = pytest.mark.slow


def test_the_demo_reaches_97_percent_on_every_held_out_digit():
    printed = python("examples/supervised/digits.py")
    assert float(re.search(r"accuracy: ([\d.]+)%", printed)[1]) >= 97
    assert "batch size: [450], from 2 ranks" in printed


@pytest.mark.parametrize("name", ["fabric", "trainer", "accelerate", "torchrun"])
def test_each_framework_learns_and_counts_each_sample_once(tmp_path, name):
    launcher = TORCHRUN if name in ("accelerate", "torchrun") else []
    printed = python(*launcher, f"examples/frameworks/with_{name}.py", tmp_path / "run.ckpt")
    assert int(re.search(r"(\d+) of 1001 right", printed)[1]) > 970


def test_the_image_folder_script_packs_trains_and_evaluates(tmp_path):
    for seed in range(12):
        path = tmp_path / "images" / ("pagoda", "flower")[seed % 2] / f"{seed}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encoded(photo(300, 400, seed)))
    script, packed = "examples/supervised/image_folder.py", tmp_path / "packed"
    options = [
        "--model",
        "test_resnet",
        "--size",
        32,
        "--batch-size",
        4,
        "--devices",
        1,
        "--checkpoint",
        tmp_path / "c",
    ]
    assert "12 rows" in python(script, "pack", tmp_path / "images", packed)
    trained = python(script, "train", packed, "--val", packed, "--epochs", 2, *options).splitlines()
    assert len(trained) == 2
    assert "of 12" in trained[-1]
    assert python(script, "evaluate", packed, *options).splitlines() == trained[-1:]


def test_the_segmentation_example_learns_from_masks_that_moved_with_their_images(tmp_path):
    printed = python("examples/supervised/segmentation.py", "--epochs", 3, "--preview", tmp_path / "batch.png")
    before, after = map(float, re.findall(r"([\d.]+)%", printed))
    assert before < 30 < 55 < after
    assert (tmp_path / "batch.png").exists()


def test_the_detection_example_learns_from_boxes_that_moved_with_their_images(tmp_path):
    printed = python("examples/supervised/detection.py", "--epochs", 4, "--preview", tmp_path / "batch.png")
    before, after = map(float, re.findall(r"([\d.]+)%", printed))
    assert before < 10 < 60 < after
    assert (tmp_path / "batch.png").exists()


def test_the_behaviour_cloning_example_learns_what_only_its_cameras_show():
    printed = python("examples/robots/behaviour_cloning.py")
    before, after = map(float, re.search(r"([\d.]+) before, ([\d.]+) after", printed).groups())
    assert after < 0.2 < 0.6 < before


def test_the_token_example_learns_and_a_resume_changes_no_loss():
    printed = [python("examples/supervised/tokens.py", "--stops", *stops) for stops in ([25, 70], [70])]
    resumed, unbroken = (list(map(float, re.findall(r"loss ([\d.]+)", text))) for text in printed)
    assert "Steps 26 to 70" in printed[0]
    assert resumed == unbroken
    assert resumed[0] > 3 > 1.2 > resumed[-1]
