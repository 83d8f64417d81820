import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from tensordict import TensorDict

import batchwire as bw
from batchwire import stages as S
from batchwire.data.dataset import Dataset, source_of
from batchwire.data.source import ReadAhead
from batchwire.data.sources.tensors import TensorSource
from batchwire.data.views.view import Selection
from tests.beton import write_beton
from tests.helpers import chw, encoded, flat, numbers, pack, photo, rows_of
from tests.readers import assert_reads


def test_datasets_of_any_formats_follow_one_another(tmp_path):
    pixels = [photo(6, 8, row) for row in range(11)]
    rows = [{"image": image, "label": row} for row, image in enumerate(pixels)]
    image = {"image": bw.fields.Image()}
    table = {"label": [5, 6], "image": [encoded(pixels[row], "PNG") for row in (5, 6)]}
    pq.write_table(pa.table(table), tmp_path / "c.parquet")
    parts = [
        pack(tmp_path / "a", rows[:3], image) and tmp_path / "a",
        write_beton(tmp_path / "b.beton", {"image": "raw", "label": "int"}, [(pixels[3], 3), (pixels[4], 4)]),
        bw.open(tmp_path / "c.parquet", fields=image),
        bw.open(rows[7:], fields=image),
    ]
    assert_reads(parts, {"image": list(map(chw, pixels)), "label": np.arange(11)}, tmp_path)


def test_text_ragged_keys_and_empty_parts_are_joined(tmp_path):
    rows = [{"text": "é" * row, "ids": np.arange(row)} for row in range(7)]
    for part, start in enumerate((0, 4)):
        pack(tmp_path / f"part{part}", rows[start : start + 4], {"ids": bw.fields.Ragged()})
    assert_reads(tmp_path / "part?", {key: [row[key] for row in rows] for key in rows[0]}, tmp_path)
    for part, count in enumerate((0, 2, 0, 1, 0)):
        np.save(tmp_path / f"{part}.npy", np.full(count, part))
    assert_reads(tmp_path / "*.npy", {"data": [1, 1, 3]}, tmp_path)


def test_image_sizes_may_differ_between_them(tmp_path):
    parts = [pack(tmp_path / str(side), [{"image": photo(side, 9)}], {"image": bw.fields.Image()}) for side in (5, 7)]
    assert bw.open(parts[:1] * 2).schema["image"].shape == (3, 5, 9)
    with pytest.raises(bw.PlanError, match="from 5x9 to 7x9"):
        bw.Loader(parts, 2)
    assert bw.Loader(parts, 2, stages=[S.CenterCrop(5)]).peek()["image"].shape == (2, 3, 5, 5)


def test_schemas_that_differ_are_refused_by_key(tmp_path):
    ragged = bw.fields.Ragged
    first = pack(tmp_path / "first", [{"x": 1, "ids": [1]}], {"ids": ragged()})
    for name, sample, field, message in [
        ("keys", {"x": 2, "y": 2, "ids": [1]}, ragged(), r'keys" has the keys "x", "y", "ids", but dataset 0 has'),
        ("dtype", {"x": 1.5, "ids": [1]}, ragged(), r'"x" is float64 \[\] in .*dtype", but int64 \[\] in dataset 0'),
        ("padding", {"x": 1, "ids": [1]}, ragged(pad_value=-1), '"ids" is .* with -1.0 in'),
    ]:
        pack(tmp_path / name, [sample], {"ids": field})
        with pytest.raises(bw.SchemaError, match=message):
            bw.open([first, tmp_path / name])
    assert_reads([first, tmp_path / "keys"], {"x": [1, 2]}, tmp_path, keys=["x"])


def test_labels_keep_one_meaning(tmp_path):
    def folder(*classes):
        for name in classes:
            (tmp_path / "".join(classes) / name).mkdir(parents=True, exist_ok=True)
            (tmp_path / "".join(classes) / name / "1.jpg").write_bytes(encoded(photo(4, 4)))
        return tmp_path / "".join(classes)

    ds = bw.open([folder("a", "b"), folder("a", "b", "c")])
    assert (ds.classes, ds[:]["label"].tolist()) == (["a", "b", "c"], [0, 1, 0, 1, 2])
    with pytest.raises(bw.SchemaError, match=r'label 1 means "b" in .*ab" but "c" in .*ac"'):
        bw.open([folder("a", "b"), folder("a", "c")])
    assert len(bw.open([folder("a", "b"), folder("a", "c")], keys="image")) == 4
    nameless = write_beton(tmp_path / "a.beton", {"image": "raw", "label": "int"}, [(photo(4, 4), 0)])
    with pytest.warns(UserWarning, match=r"a\.beton.* has no class names"):
        assert bw.open([folder("a", "b"), nameless]).classes is None
    (folder("a", "b", "c") / "b" / "1.jpg").unlink()
    with pytest.raises(bw.FormatError, match=r"sample 3, which in dataset 1 is sample 1 .*1\.jpg"):
        ds[3]


def test_a_list_of_tensordicts_is_samples_and_the_order_of_datasets_is_in_the_state():
    assert bw.open([numbers(3), numbers(3)]).schema["row"].shape == (3,)
    a, b = bw.open(numbers(3)), bw.open(numbers(4))
    state = bw.Loader([a, b]).state_dict()
    bw.Loader([a, numbers(4)]).load_state_dict(state)
    with pytest.raises(bw.BatchwireError, match="dataset"):
        bw.Loader([b, a]).load_state_dict(state)


def test_each_dataset_hears_of_its_own_rows_ahead():
    class Listening(TensorSource, ReadAhead):
        read_ahead = property(lambda self: self)

        def __init__(self, start):
            super().__init__(TensorDict({"row": torch.arange(start, start + 500)}, [500]))
            self.announced, self.withdrawn = [], []

        def stored_bytes(self):
            return 500 << 20

        def will_read(self, spans, keys):
            self.announced += flat(range(*span) for span in spans)

        def done_with(self, spans, keys):
            self.withdrawn += flat(range(*span) for span in spans)

    sources = [Listening(0), Listening(500)]
    loader = bw.Loader(bw.open(list(map(Dataset, sources)), keys="row"), 50, shuffle="quasi")
    assert sorted(flat(rows_of(loader))) == list(range(1000))
    for source in sources:
        assert sorted(source.announced) == sorted(source.withdrawn)
        assert source.announced
        assert set(source.announced) <= set(range(500))


def test_what_is_fetched_by_part_stays_so_when_rows_are_left_out_and_others_joined():
    class Fetched(TensorSource, ReadAhead):
        read_ahead = property(lambda self: self)

        def window_bytes(self):
            return 4000

        def parts(self):
            return np.array([[10, 1000]] * 3)

        def will_read(self, spans, keys):
            announced.extend(spans.tolist())

    announced, kept = [], [*range(2, 10), *range(20, 29)]
    ds = bw.open([Dataset(Selection(Fetched(numbers(30)), np.array(kept))), numbers(3)])
    assert source_of(ds).read_ahead.window_bytes() == 4000
    assert sorted(flat(rows_of(bw.Loader(ds, 4, shuffle="quasi")))) == sorted([*kept, 0, 1, 2])
    assert sorted(announced) == [[2, 10], [20, 29]]


def test_a_row_that_cannot_be_opened_is_skipped_but_not_a_server_that_is_down():
    class Failing(list):
        def __getitem__(self, row):
            if row == 1:
                raise self.error
            return super().__getitem__(row)

    rows = Failing({"row": row} for row in range(3))
    rows.error = FileNotFoundError("1.wav")
    with pytest.warns(UserWarning, match=r"sample 1: 1\.wav"):
        assert bw.open(rows, on_error="skip")[:]["row"].tolist() == [0, 2]
    rows.error = ConnectionError()
    with pytest.raises(ConnectionError):
        bw.open(rows, on_error="skip")


def test_options_that_would_do_nothing_are_refused(tmp_path):
    ds = pack(tmp_path, numbers(2))
    for options in ({"exif": False}, {"fields": {"row": bw.fields.Array()}}, {"names": ["x"]}):
        with pytest.raises(TypeError, match="of its own"):
            bw.open(tmp_path, **options)
    for options in ({"on_error": "ignore"}, {"keys": []}, {"keys": "x"}):
        with pytest.raises(ValueError, match=next(iter(options))):
            bw.open(ds, **options)
    assert bw.open(ds, on_error="skip").skipped == []


def test_a_dataloader_is_pointed_to_its_dataset():
    with pytest.raises(TypeError, match=r"Give its \.dataset"):
        bw.open(torch.utils.data.DataLoader([(1,)]))
