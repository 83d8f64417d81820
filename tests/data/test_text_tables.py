"""CSV, TSV and JSON Lines files, columns of paths, and image folders that have metadata."""

import csv
import gzip
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import batchwire as bw
from batchwire import fields as F
from tests.helpers import chw, encoded, pack, photo
from tests.readers import assert_reads
from tests.videos import moving_frames, write_video

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CLEAN = 'name,age,score,ok\n"Smith, J",1200,0.5,true\ncafé,-3,12.25,false\n'
ROWS = {"name": ["Smith, J", "café"], "age": [1200, -3], "score": [0.5, 12.25], "ok": [True, False]}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(text, name="rows.csv"):
    data = text if isinstance(text, bytes) else text.encode()
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    return name


def lines(*records, name="rows.jsonl"):
    return saved("".join(json.dumps(record) + "\n" for record in records), name)


def values(data, **options):
    ds = bw.open(data, **options)
    return {key: [row[key].tolist() if torch.is_tensor(row[key]) else row[key] for row in ds] for key in ds.schema}


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.csv.gz", "a.jsonl", "a.jsonl.gz", "a.json"])
def test_what_pandas_saves_comes_back(tmp_path, name):
    columns = {
        "x": np.random.default_rng(0).normal(size=4).round(6),
        "n": np.array([2**62 + 1, -1, 0, 7]),
        "flag": np.array([True, False, True, True]),
        "text": [" leading", 'say "hi"\n\nthen; go', "NA", "2024-01-02"],
    }
    if "json" in name:
        pd.DataFrame(columns).to_json(name, orient="records", lines="jsonl" in name)
    else:
        pd.DataFrame(columns).to_csv(name, sep="\t" if "tsv" in name else ",")  # With its index.
    assert_reads(name, columns, tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r").rstrip(),
        "\n" + CLEAN.replace("\n", "\n  \n,,,\n"),
        CLEAN.replace("\n", ",\n"),
        'name, age, score, ok\n"Smith, J", +1200, 5e-1, TRUE\ncafé, -3 , 12.25, False\n',
        "name;age;score;ok\nSmith, J;1200;0,5;true\ncafé;-3;12,25;false\n",
        "name\tage\tscore\tok\nSmith, J\t1200\t0.5\ttrue\ncafé\t-3\t12.25\tfalse\n",
    ],
    ids=["Windows", "old Mac", "blank rows", "empty column", "spaces", "semicolons", "tabs"],
)
def test_a_file_as_people_save_it_gives_the_clean_rows(text):
    assert values(saved(text)) == values(saved(CLEAN)) == ROWS


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "Report\n\n" + CLEAN, 'line 3 has 4 cells.*"Report".*title'),
        ("a.csv", "Report\na;b\n1;2\n", "line 2 has 2 cells"),
        ("a.csv", "Report,,,\n" + CLEAN, "column 2 has no name"),
        ("a.csv", CLEAN + "short,1\n", "line 4 has 2 cells"),
        ("a.tsv", 'n\ttext\n1\t"open\n2\tb\n3\tand "shut\n', "line 2 has a stray quote"),
        ("a.csv", "a,a\n1,2\n", "one name"),
        ("a.csv", "a;b\n1.200;1\n31;2\n", '"1.200".*decimals or thousands'),
        ("a.csv", CLEAN.encode("utf-16"), "not UTF-8"),
        ("a.csv", "", "no keys"),
        ("a.jsonl", '{"x": 1}\n\n{"x": 2', "line 3"),
        ("a.jsonl", '{"x": 1}\n[2]\n', "line 2: a row must be an object"),
        ("a.jsonl", '{"x": ' + "[" * 5000, "nested"),
        ("a.jsonl", "".join(f'{{"{row}.jpg": "a cat"}}\n' for row in range(1025)), "over 1,024 keys.*1024.jpg"),
        ("a.xlsx", "PK", "no known format.*DataFrame"),
    ],
    ids=range(14),
)
def test_a_file_that_cannot_be_read_for_sure_is_refused_with_the_cause(name, text, message):
    with pytest.raises((bw.FormatError, bw.SchemaError), match=f"{name}.*{message}"):
        bw.open(saved(text, name))


def test_the_fixes_for_an_unclear_point_work():
    path = saved("a;b\n1.200;1\n31;2\n")
    assert values(path, fields={"a": F.Array()})["a"] == [1.2, 31]
    assert values(pd.read_csv(path, sep=";", thousands=".", decimal=","))["a"] == [1200, 31]


@pytest.mark.parametrize(
    ("text", "message", "fix"),
    [
        ("a,b\n1,1\n#DIV/0!,2\n3,3\n", '"a" is read as text, since "#DIV/0!" in sample 1', {"fields": {"a": F.Text()}}),
        ("a;b\n1,200;1\n3,400;2\n", '"1,200" in sample 0', {"fields": {"a": F.Text()}}),
        ("a;b\n12,5;1\n1\xa0234,75;2\n", "in sample 1", {"fields": {"a": F.Text()}}),
        ("a;b\n1\xa0200;1\n45 000;2\n", "in sample 0", {"fields": {"a": F.Text()}}),
        ("a,b\n$12.5,1\n-$3,2\n", '12.5" in sample 0', {"fields": {"a": F.Text()}}),
        ("a,b\n12%,1\n0.5 %,2\n", '"12%" in sample 0', {"fields": {"a": F.Text()}}),
        ("cat.png,3\ndog.png,4\n", "taken for the header", {"keys": ["cat.png", "3"]}),
        ("a,b\nx,1\ny,2\nTotal,3\n", "last row", {"keys": "b"}),
    ],
    ids=["dirty cell", "unclear comma", "among commas", "spaces", "money", "percentages", "no header", "totals"],
)
def test_a_likely_misreading_is_pointed_out(text, message, fix):
    with pytest.warns(UserWarning, match=f"rows.csv.*{message}"):
        bw.open(saved(text))
    bw.open("rows.csv", **fix)


@pytest.mark.parametrize("rows", [2, 2000])
def test_a_json_file_of_columns_is_pointed_out(rows):
    frame = pd.DataFrame({"a": range(rows)})
    for text in (frame.to_json(), json.dumps(frame.to_dict("list"))):
        with pytest.warns(UserWarning, match="rows.json") as caught:
            bw.open(saved(text, "rows.json"))
        assert any("is read as one row" in str(warning.message) for warning in caught)
    assert len(bw.open("rows.json", keys="a")) == 1
    assert len(bw.open(saved(frame.to_json(orient="records"), "rows.json"))) == rows


def test_the_fix_for_quotes_that_are_plain_text_works():
    path = saved('text\tlabel\n"Hi" he said\t1\n', "rows.tsv")
    with pytest.raises(bw.FormatError, match="QUOTE_NONE"):
        bw.open(path)
    assert values(pd.read_csv(path, sep="\t", quoting=csv.QUOTE_NONE))["text"] == ['"Hi" he said']


def test_fields_say_what_the_cells_are():
    np.save("x.npy", np.float32([1, 2, 3]))
    path = saved('zip,x,ids,file,long\n007,0.1,"[1, 2]",x.npy,123456789012345678901\n010,2,[],x.npy,1\n')
    ds = bw.open(path, fields={"zip": F.Text(), "x": F.Array("float32"), "ids": F.Ragged(), "file": F.Array()})
    assert (ds["zip"], ds["long"][0], ds["ids_length"].tolist()) == (["007", "010"], "123456789012345678901", [2, 0])
    assert torch.equal(ds["x"], torch.tensor([0.1, 2]))
    assert torch.equal(ds["file"], torch.tensor([[1.0, 2, 3]] * 2))
    with pytest.raises(bw.SchemaError, match=r'"x".*cannot be read as int64'):
        bw.open(path, fields={"x": F.Array("int64")})


@pytest.mark.parametrize(("number", "dtype"), [(70000.5, "float16"), (1e50, "float32"), (2, "bool"), (256, "uint8")])
def test_a_number_that_its_declared_dtype_cannot_hold_is_refused(number, dtype):
    for path in (saved(f"x\n1\n{number}\n"), lines({"x": [1, None]}, {"x": [0, number]})):
        with pytest.raises(bw.SchemaError, match=f'"x".*cannot be read as {dtype}'):
            bw.open(path, fields={"x": F.Array(dtype)})


def test_a_declared_float_rounds_integers_as_it_rounds_other_numbers():
    path = saved("x,y,on\n16777217,-inf,1\n1,NA,0\n")
    ds = bw.open(path, fields={"x": F.Array("float32"), "y": F.Array("float32"), "on": F.Array("bool")})
    assert (ds["x"].tolist(), ds["y"][0], ds["on"].tolist()) == ([np.float32(16777217), 1], -np.inf, [True, False])


def test_numbers_in_quotes_are_text_unless_they_are_declared():
    path = lines({"x": "12"}, {"x": "1.1"})
    assert values(path) == {"x": ["12", "1.1"]}
    assert values(path, fields={"x": F.Array("float64")}) == {"x": [12, 1.1]}


def test_a_null_in_the_only_column_keeps_its_row():
    pd.DataFrame({"x": [0.5, None, 2]}).to_csv("rows.csv", index=False)
    assert values("rows.csv", fill={"x": -1}) == {"x": [0.5, -1, 2]}


def test_types_that_show_late_in_a_long_file_hold_for_all_of_it():
    records = [{"x": row, "ids": []} for row in range(5000)] + [{"x": 0.5, "ids": [7], "late": 1.5}]
    ds = bw.open(lines(*records))
    assert (ds["x"][[1, -1]].tolist(), ds["ids"][-1].tolist(), ds["late"].isnan().sum()) == ([1, 0.5], [7], 5000)
    pd.DataFrame(records).to_csv("rows.csv", columns=["x"])
    assert torch.equal(bw.open("rows.csv")["x"], ds["x"])


@pytest.mark.parametrize(
    "column", [[1, "n/a"], [0.5, True], [2**64, 1], [{str(key): 1 for key in range(2000)}, {}]], ids=range(4)
)
def test_values_of_no_one_type_stay_json(column):
    path = lines(*({"x": value} for value in column))
    with pytest.warns(UserWarning, match='"x" has no one type'):
        assert values(path) == {"x": column}
    assert values(path, fields={"x": F.Json()}) == {"x": column}


def test_text_shards_agree_on_their_types():
    lines({"x": 1, "ids": []}, name="0.jsonl")
    lines(name="1.jsonl")
    lines({"ids": [4], "x": 0.5, "y": 2}, name="2.jsonl")
    assert values("*.jsonl", fill={"y": -1}) == {"x": [1, 0.5], "ids": [[], [4]], "y": [-1, 2]}


def test_paths_count_from_the_table_that_lists_them(tmp_path):
    pixels = [photo(6, 8, seed) for seed in range(2)]
    for folder, image in zip("ab", pixels, strict=True):
        saved(encoded(image, "PNG"), f"{folder}/photos/0.png")
        saved(encoded(image[:, :, 0], "PNG"), f"{folder}/0.png")
        saved(f"image,mask,raw\nphotos/0.png,0.png,{tmp_path}/a/0.png\n", f"{folder}/rows.csv")
    fields = {"image": F.Image(), "mask": F.Mask(), "raw": F.Bytes()}
    expected = {"image": list(map(chw, pixels)), "mask": [image[:, :, 0] for image in pixels]}
    assert_reads("*/rows.csv", {**expected, "raw": [Path("a/0.png").read_bytes()] * 2}, tmp_path, fields=fields)
    packed = pack("direct", "*/rows.csv", fields)
    assert torch.equal(packed["image"], torch.stack(expected["image"]))


def test_a_path_that_leads_nowhere_is_named_or_skipped():
    saved(encoded(photo(6, 8)), "0.jpg")
    path, fields = saved("image,n\n0.jpg,0\ngone.jpg,1\n.,2\n"), {"image": F.Image()}
    with pytest.raises(bw.FormatError, match=r'sample 1 .*rows.csv.*no file "gone.jpg".*counts from'):
        bw.open(path, fields=fields)[1]
    with pytest.warns(UserWarning, match="left out 2 of 3"):
        assert bw.open(path, fields=fields, on_error="skip")["n"].tolist() == [0]


def test_categories_are_numbered_over_all_files_and_pass_to_another_split():
    saved("label,colour\ndog,red\ncat,red\n", "train-0.csv")
    saved("label,colour\nbird,blue\n", "train-1.csv")
    train = bw.open("train-*.csv", categories=["label", "colour"])
    codes, names = pd.factorize(pd.Series(["dog", "cat", "bird"]), sort=True)
    assert (train["label"].tolist(), train.classes) == (codes.tolist(), list(names))
    assert bw.open(pack("packed", train), keys="colour").classes == ["blue", "red"]
    assert values("train-0.csv", classes=train.classes, categories="label")["label"] == [2, 1]
    with pytest.warns(UserWarning, match='both "Cat " and "cat"'):
        bw.open(saved("label,n\ncat,1\nCat ,2\n"), categories="label")
    with pytest.raises(bw.SchemaError, match=r'"n" is int64.*fields.Text'):
        bw.open("rows.csv", categories="n")
    assert bw.open("rows.csv", categories="n", fields={"n": F.Text()}, keys="n").classes == ["1", "2"]


def test_metadata_lists_the_rows_of_a_folder_unless_the_subfolders_are_its_only_labels(tmp_path):
    pixels = [photo(6, 8, seed) for seed in range(2)]
    for folder, image in zip("ab", pixels, strict=True):
        saved(encoded(image, "PNG"), f"photos/{folder}/0.png")
    saved("file_name,other_file_name,label\nb/0.png,a/0.png,cat\na/0.png,b/0.png,dog\n", "photos/metadata.csv")
    images = list(map(chw, pixels))
    ds = assert_reads("photos", {"image": images[::-1], "other": images, "label": [0, 1]}, tmp_path)
    assert ds.classes == ["cat", "dog"]
    assert bw.open("photos", classes=["dog", "cat"])["label"].tolist() == [1, 0]
    saved("file_name,caption\nb/0.png,hello\n", "photos/metadata.csv")
    with pytest.warns(UserWarning, match=r"metadata.csv.* is not read.*open that file"):
        assert bw.open("photos").classes == ["a", "b"]
    assert torch.equal(bw.open("photos/metadata.csv", fields={"file_name": F.Image()})[0]["file_name"], images[1])


def test_metadata_lists_videos_too(tmp_path):
    saved("file_name,text\na.mp4,hello\n", "clips/metadata.csv")
    write_video(tmp_path / "clips/a.mp4", moving_frames(4))
    (batch,) = bw.Loader("clips", stages=[bw.stages.UniformTemporalSubsample(2)])
    assert (batch["video"].shape, list(batch["text"])) == ((1, 2, 3, 48, 64), ["hello"])


def test_a_fill_that_would_do_nothing_is_refused():
    with pytest.raises(TypeError, match="fill= takes a value for each key"):
        bw.open(saved("x,y\n0.5,1\n,2\n"), fill=0)
    np.save("x.npy", [0.5, np.nan])
    for data in ("x.npy", {"data": "x.npy"}):
        with pytest.raises(TypeError, match="fill= is for tables"):
            bw.open(data, fill={"data": 0})
