"""`select`, `split`, `rename`, one key of all rows, `stats`, and `classes=` on a write."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from torch.utils.data import ConcatDataset, Subset
from torchvision.datasets import ImageFolder

import batchwire as bw
from batchwire import stages as S
from tests.helpers import chw, encoded, flat, numbers, pack, photo, rows_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

PETS = ["cat", "dog", "eel"]


def table(**columns):
    rows = len(next(iter(columns.values())))
    return bw.open(
        TensorDict({"row": torch.arange(rows), **{k: torch.as_tensor(v) for k, v in columns.items()}}, [rows])
    )


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    samples = [
        {
            "row": row,
            "jpg": photo(8 + row, 9, row),
            "seg": photo(8 + row, 9, row)[..., 0] // 64,
            "meta": {"tokens": np.arange(row), "owner": "ab"[row % 2], "label": PETS[row % 3]},
        }
        for row in range(12)
    ]
    fields = {"jpg": bw.fields.Image(), "seg": bw.fields.Mask(), ("meta", "tokens"): bw.fields.Ragged(pad_value=-1)}
    return pack(tmp_path_factory.mktemp("mixed"), samples, fields, classes={("meta", "label"): PETS})


@pytest.mark.parametrize(
    "rows", [[5, 0, 5, -1], slice(1, None, 3), range(4), np.arange(12) % 5 == 0, [True, False] * 6, []], ids=str
)
def test_select_picks_the_rows_that_numpy_does(mixed, rows):
    expected = np.arange(12)[rows].tolist()
    assert mixed.select(rows)["row"].tolist() == expected
    assert (mixed.select(rows).schema, mixed.select(rows).classes) == (mixed.schema, PETS)


def test_select_keeps_no_link_to_the_callers_rows(mixed):
    rows = torch.tensor([1, 2])
    view = mixed.select(rows)
    rows[0] = 7
    assert view["row"].tolist() == [1, 2]


def test_composed_views_load_pickle_write_and_resume(mixed, tmp_path):
    view = mixed.select(slice(2, None)).rename({"jpg": "image", "meta": "m"}).split([0.8, 0.2], seed=3)[0]
    view = pickle.loads(pickle.dumps(view))
    rows = view["row"].tolist()

    def loader(data):
        return bw.Loader(data, 2, True, stages=[S.CenterCrop(8), S.RandomHorizontalFlip()])

    for batch in loader(view):
        assert torch.equal(batch["image"][:, 0] // 64, batch["seg"].to(torch.uint8))
    first = loader(view)
    head = rows_of([next(iter(first))])
    resumed = loader(view)
    resumed.load_state_dict(first.state_dict())
    assert sorted(flat(head + rows_of(resumed))) == rows
    written = pack(tmp_path, view)
    assert (written.schema, written.classes, written["m", "owner"]) == (view.schema, PETS, ["ab"[r % 2] for r in rows])


def test_the_state_of_one_view_is_refused_by_another():
    ds = table(a=range(8), b=range(8))
    views = [ds, *ds.split([4, 4]), ds.select([0, 1, 2, 3] * 2), ds.rename({"a": "b", "b": "a"})]
    for view in views:
        for other in (other for other in views if other is not view):
            with pytest.raises(bw.MismatchError, match="another dataset"):
                bw.Loader(other, 2).load_state_dict(bw.Loader(view, 2).state_dict())


def test_views_of_a_url_are_read_ahead_under_their_own_keys(s3_url, s3_options):
    pack(s3_url, numbers(200), storage_options=s3_options, part_size=400)
    view = bw.open(s3_url, storage_options=s3_options).rename({"row": "id"}).split([0.7, 0.3])[0]
    assert sorted(flat(rows_of(bw.Loader(view, 16, "quasi"), "id"))) == view["id"].tolist()


@given(labels=st.lists(st.integers(-1, 5), min_size=10, max_size=200), seed=st.integers(0, 99))
def test_a_split_has_every_row_once_and_each_stratum_in_proportion(labels, seed):
    parts = table(label=labels).split([0.7, 0.2, 0.1], seed=seed, stratify="label")
    assert sorted(flat(part["row"].tolist() for part in parts)) == list(range(len(labels)))
    for part, share in zip(parts, (0.7, 0.2, 0.1), strict=True):
        assert abs(len(part) - share * len(labels)) <= 1
        for label in set(labels):
            assert abs((part["label"] == label).sum() - labels.count(label) * len(part) / len(labels)) < 2


def test_every_row_is_as_likely_to_be_held_out():
    ds = table(label=[0] * 8 + [1, 2])
    for options in {}, {"stratify": "label"}:
        held = flat(ds.split([7, 3], seed=seed, **options)[1]["row"].tolist() for seed in range(400))
        assert np.abs(np.bincount(held) / 400 - 0.3).max() < 0.11


def test_a_seed_gives_the_split_that_it_always_gave():
    ds = table(label=np.arange(12) % 2, group=np.arange(12) % 6)
    found = [
        ds.split([2 / 3, 1 / 3], seed=1, **how)[1]["row"].tolist()
        for how in ({}, {"stratify": "label"}, {"by": "group"})
    ]
    assert found == [[3, 5, 9, 11], [0, 1, 9, 10], [1, 5, 7, 11]]


def test_groups_stay_whole_and_can_be_stratified(mixed):
    groups = np.random.default_rng(0).permutation(np.repeat(np.arange(20) * 7, np.arange(20) + 1))
    train, val = table(group=groups, label=groups % 2).split([16, 4], by="group", stratify="label")
    held = set(val["group"].tolist())
    assert not held & set(train["group"].tolist())
    assert sorted(group % 2 for group in held) == [0, 0, 1, 1]
    assert sorted("".join(part["meta", "owner"]) for part in mixed.split([1, 1], by=("meta", "owner"))) == [
        "a" * 6,
        "b" * 6,
    ]


def test_one_key_of_all_rows_is_as_in_a_batch(mixed):
    assert mixed["meta", "label"].tolist() == [0, 1, 2] * 4
    assert mixed["meta", "tokens"].tolist() == [[*range(row), *[-1] * (11 - row)] for row in range(12)]
    assert mixed["meta", "tokens_length"].tolist() == list(range(12))
    assert all(torch.equal(image, chw(photo(8 + row, 9, row))) for row, image in enumerate(mixed["jpg"]))
    assert mixed.select([3] * 40)["jpg"].shape == (40, 3, 11, 9)
    assert torch.equal(bw.open(numbers(70_000))["row"], torch.arange(70_000))


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool], ids=str
)
def test_the_statistics_of_arrays_are_numpys(dtype):
    values = torch.from_numpy(np.random.default_rng(0).integers(0, 200, (70_000, 2))).to(dtype)
    if dtype == torch.float64:
        values += 1e9
        values[::3, 0] = torch.nan
    stats = table(x=values).stats("x")
    assert stats["mean"].dtype == (torch.float64 if dtype.itemsize == 8 else torch.float32)
    for name in "mean", "std", "min", "max":
        np.testing.assert_allclose(stats[name], getattr(np, f"nan{name}")(values.double().numpy(), axis=0), rtol=1e-6)


def test_the_statistics_of_ragged_keys_leave_padding_out(mixed):
    tokens = np.concatenate([np.arange(row) for row in range(12)])
    assert mixed.stats(("meta", "tokens")).to_dict() == pytest.approx(
        {"mean": tokens.mean(), "std": tokens.std(), "min": 0, "max": 10}
    )
    assert mixed.select([0]).stats(("meta", "tokens"))["mean"].isnan()


def test_the_statistics_of_images_are_what_normalize_takes(mixed):
    stats = mixed.stats("jpg")
    strip = TensorDict({"image": torch.cat(mixed["jpg"], 1).permute(1, 2, 0)[None]}, [1])
    (batch,) = bw.Loader(strip, 1, stages=[S.Normalize(stats["mean"], stats["std"], keys="image")])
    pixels = batch["image"][0].flatten(1)
    torch.testing.assert_close(torch.std_mean(pixels, 1, correction=0), (torch.ones(3), torch.zeros(3)))
    assert mixed.stats("seg")["max"] == max(mask.max() for mask in mixed["seg"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ds: ds.select([12]), "row 12 is outside"),
        (lambda ds: ds.select([True]), "shape .1., but there are 12 rows"),
        (lambda ds: ds.select([0.5]), "list of integers"),
        (lambda ds: ds.select("row"), "keys="),
        (lambda ds: ds.split([0.8, 0.1]), "sum to 1, or counts that sum to the 12 rows"),
        (lambda ds: ds.split([1.5, -0.5]), "sum to 1"),
        (lambda ds: ds.split([0.99, 0.01]), "0.01 of 12 rows is none"),
        (lambda ds: ds.split([6, 6], by=("meta", "owner")), "the 2 groups"),
        (lambda ds: ds.split([6, 6], stratify="lable"), 'stratify= names "lable", but the keys are "row"'),
        (lambda ds: ds.split([6, 6], stratify="jpg"), '"jpg".*cannot group rows'),
        (lambda ds: ds.split([1, 1], stratify="row", by=("meta", "owner")), "rows 0 and 2 are one group"),
        (lambda ds: ds.rename({"png": "image"}), 'rename names "png"'),
        (lambda ds: ds.rename({"jpg": "row"}), '"jpg" and "row" would both be at "row"'),
        (lambda ds: ds.rename({"jpg": "meta"}), 'would both be at "meta"'),
        (lambda ds: ds.stats(("meta", "owner")), "only real numbers"),
        (lambda ds: ds["meta"], "Name one of them"),
        (lambda ds: ds.rename(["jpg"]), "a dict of old and new names"),
        (lambda ds: ds.combine(["row"]), "vectors must be a dict"),
        (lambda ds: ds.windows({"row": [0]}), '"episode_index".*pass episode=None'),
        (lambda ds: bw.Dataset([{"x": 1}]), "Call batchwire.open"),
        (lambda ds: type("Mine", (bw.Dataset,), {}), "Mine cannot derive from batchwire.Dataset"),
    ],
)
def test_bad_arguments_are_named(mixed, call, message):
    with pytest.raises((ValueError, IndexError, TypeError), match=message):
        call(mixed)


def test_instance_masks_have_no_statistics():
    samples = [{"image": photo(8, width), "masks": np.ones((2, 8, width), bool)} for width in (8, 9)]
    ds = bw.open(samples, fields={"image": bw.fields.Image(), "masks": bw.fields.Masks()})
    with pytest.raises(bw.SchemaError, match=r'"masks".*differ in shape'):
        ds.stats("masks")


def test_a_scan_names_the_sample_that_cannot_be_read():
    ds = bw.open([{"x": [1.0] * (3 if row == 777 else 2)} for row in range(2000)])
    with pytest.raises(bw.SchemaError, match="sample 777"):
        ds.stats("x")


def folder_of(root, *names):
    for name in names:
        (root / name).mkdir(parents=True)
        (root / name / "1.png").write_bytes(encoded(photo(4, 4), "PNG"))
    return root


@pytest.mark.parametrize(
    "make",
    [
        lambda folder: folder,
        lambda folder: Subset(bw.open(folder), [0, 1]),
        lambda folder: ImageFolder(folder),
        lambda folder: ({"label": name, "note": "cat"} for name in PETS[1:]),
        lambda folder: [{"label": 1}, {"label": 2}],
    ],
    ids=["folder", "subset", "torchvision", "text", "numbers"],
)
def test_a_write_numbers_labels_by_the_classes_and_stores_those(tmp_path, make):
    samples = make(folder_of(tmp_path / "val", "dog", "eel"))
    ds = pack(
        tmp_path / "out", samples, classes=PETS, names=("image", "label") if type(samples) is ImageFolder else None
    )
    assert (ds.classes, ds["label"].tolist()) == (PETS, [1, 2])


def test_a_write_names_a_label_that_is_not_among_the_classes(tmp_path):
    samples = [{"label": name} for name in ("dog", "yak", "cat")]
    with pytest.raises(bw.SchemaError, match='sample 1: "label": the class "yak" is not in classes='):
        pack(tmp_path, samples, classes=PETS)
    ds = pack(tmp_path, samples, {"label": bw.fields.Array(dtype="int16")}, classes=[*PETS, "yak"])
    assert torch.equal(ds["label"], torch.tensor([1, 3, 0], dtype=torch.int16))


def test_parts_with_labels_of_their_own_are_written_as_the_error_says(tmp_path):
    both = ConcatDataset([ImageFolder(folder_of(tmp_path / name, name)) for name in ("eel", "dog")])
    with pytest.raises(bw.SchemaError, match=r"batchwire.open\(samples, classes="):
        pack(tmp_path / "out", both, classes=PETS)
    assert pack(tmp_path / "out", bw.open(both, classes=PETS))["1"].tolist() == [2, 1]
