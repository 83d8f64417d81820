"""The command line can follow each warning about labels."""

import json
import shutil
from pathlib import Path

import PIL.Image

import batchwire as bw


def test_classes_come_from_other_data_or_from_a_text_file(cli, fails, folder):
    shutil.copytree(folder / "dog", "val/dog")
    cli("pack", folder, "train")
    Path("names.txt").write_text("owl\r\ncat\r\ndog\r\n")
    assert "--classes" in fails("pack", "val", "train", "--append")
    for names, label in (("train", 1), (folder, 1), ("names.txt", 2)):
        assert cli("pack", "val", "packed", "--overwrite", "--classes", names).err == ""
        packed = bw.open("packed", keys="label")
        assert (packed[:]["label"].tolist(), packed.classes[label]) == ([label] * 3, "dog")
    Path("gap.txt").write_text("cat\n\ndog\n")
    assert "line 2" in fails("info", "val", "--classes", "gap.txt", code=2)
    Path("wide.txt").write_text("cat\ndog\n", encoding="utf-16")
    assert "not UTF-8" in fails("info", "val", "--classes", "wide.txt", code=2)
    assert "no class names" in fails("info", "val", "--classes", "val/dog", code=2)


def test_splits_are_pointed_out_until_they_are_named(cli, folder):
    (folder / "cat").rename(folder / "train")
    (folder / "dog").rename(folder / "test")
    assert "name them with --classes" in cli("info", folder).err
    assert cli("info", folder, "--classes", folder).err == ""


def test_masks_are_pointed_out_until_they_are_declared(cli):
    Path("masks").mkdir()
    mask = PIL.Image.new("P", (4, 4), 3)
    mask.putpalette(range(30))
    mask.save("masks/1.png")
    assert "--field image=mask, or --field image=image" in cli("pack", "masks", "colours").err
    assert cli("info", "masks", "--field", "image=image").err == ""
    assert cli("pack", "masks", "numbers", "--field", "image=mask").err == ""
    assert bw.open("numbers")[0]["image"].unique().tolist() == [3]


def test_the_names_of_several_keys_are_packed_shown_and_lent(cli):
    classes = {"fine": ["oak", "elm"], "coarse": ["tree"]}
    bw.write("a", bw.open([{"fine": 1, "coarse": 0}], classes=classes), progress=False)
    bw.write("b", bw.open([{"fine": 0, "coarse": 0}], classes={**classes, "fine": ["elm"]}), progress=False)
    cli("pack", "a", "b", "both", "--classes", "a")
    assert {
        entry["key"][0]: entry["classes"] for entry in json.loads(cli("info", "both", "--json").out)["keys"]
    } == classes
    assert bw.open("both")[:]["fine"].tolist() == [1, 1]
