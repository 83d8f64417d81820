import json
from pathlib import Path

import PIL.Image

import batchwire as bw
from tests.helpers import encoded, photo


def test_a_csv_of_paths_is_described_drawn_and_packed(cli, fails):
    Path("data").mkdir()
    Path("data/0.jpg").write_bytes(encoded(photo(40, 60)))
    Path("data/rows.csv").write_text("image;label;age\n0.jpg;dog;3\n0.jpg;cat;\n")
    table = ["data/rows.csv", "--field", "image=image", "--categories", "label"]
    facts = json.loads(cli("info", *table, "--json").out)
    assert (facts["rows"], facts["classes"], facts["keys"][0]["kind"]) == (2, ["cat", "dog"], "image")
    assert "--fill KEY=VALUE" in fails("pack", table[0], "packed", *table[1:])
    cli("preview", *table, "--fill", "age=-1", "--output", "sheet.png")
    assert PIL.Image.open("sheet.png").width > 60
    cli("pack", table[0], "packed", *table[1:], "--fill", "age=-1", "--max-side", 30)
    ds = bw.open("packed")
    assert (ds["image"].shape, ds["label"].tolist(), ds["age"].tolist()) == ((2, 3, 20, 30), [1, 0], [3, -1])
