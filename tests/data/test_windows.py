"""`Dataset.windows` against a model made of lists."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict
from torch.utils.data import ConcatDataset
from torchvision import tv_tensors

import batchwire as bw
from batchwire import fields as F
from batchwire import stages as S
from batchwire.data.dataset import source_of
from tests.helpers import assert_same_batches, encoded, pack, photo

OFFSETS = st.lists(st.integers(-9, 9), min_size=1, max_size=8) | st.builds(range, st.integers(-3, 0), st.integers(1, 9))
LENGTHS = st.lists(st.integers(1, 12), min_size=1, max_size=6)


def episodes(lengths):
    """The episodes' numbers are in no order, and each value tells its row."""
    rows = torch.arange(sum(lengths))
    return TensorDict(
        {
            "row": rows,
            "episode_index": (torch.arange(len(lengths)) * 5 % 7).repeat_interleave(torch.tensor(lengths)),
            "action": torch.stack([rows, -rows], 1).float(),
            "obs": {"state": rows.to(torch.int16)[:, None] + torch.arange(3, dtype=torch.int16), "on": rows % 3 == 0},
        },
        [len(rows)],
    )


def model(rows, offsets, drop_first=0, drop_last=0):
    """`rows` is a list of dicts, and so is the result."""
    windows = []
    for number in dict.fromkeys(row["episode_index"] for row in rows):
        episode = [row for row in rows if row["episode_index"] == number]
        for at in range(drop_first, len(episode) - drop_last):
            window = dict(episode[at])
            for key, distances in offsets.items():
                places = [at + distance for distance in distances]
                window[key] = [episode[min(max(place, 0), len(episode) - 1)][key] for place in places]
                window[f"{key}_is_pad"] = [not 0 <= place < len(episode) for place in places]
            windows.append(window)
    return windows


def as_lists(batch):
    leaves = {key if isinstance(key, str) else "/".join(key): leaf for key, leaf in batch.items(True, True)}
    return [{key: leaf[at].tolist() for key, leaf in leaves.items()} for at in range(len(batch))]


def loaded(dataset, *arguments, **options):
    return [row for batch in bw.Loader(dataset, *arguments, **options) for row in as_lists(batch)]


def by_row(rows):
    return sorted(rows, key=lambda row: row["row"])


@settings(max_examples=150, deadline=None, derandomize=True)
@given(LENGTHS, OFFSETS, OFFSETS, st.integers(0, 3), st.integers(0, 3))
def test_windows_are_those_of_a_list_model(lengths, of_action, of_row, drop_first, drop_last):
    data, offsets = episodes([*lengths, 7]), {"action": of_action, "row": of_row}
    windows = bw.open(data).windows(offsets, drop_first=drop_first, drop_last=drop_last)
    expected = model(as_lists(data), offsets, drop_first, drop_last)
    assert as_lists(windows[:]) == expected
    assert loaded(windows, 5, num_workers=0) == expected
    assert as_lists(windows[len(windows) - 1][None]) == expected[-1:]
    assert windows["action_is_pad"].tolist() == [row["action_is_pad"] for row in expected]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(LENGTHS, OFFSETS, st.integers(0, 99))
def test_windows_compose_with_select_and_split(lengths, of_action, seed):
    data, offsets = episodes([*lengths, 3]), {"action": of_action}
    dataset, rows = bw.open(data), as_lists(data)
    for part in (*dataset.split([1, len(lengths)], seed=seed, by="episode_index"), dataset.select(slice(0, None, 2))):
        assert as_lists(part.windows(offsets)[:]) == model([rows[row] for row in part["row"]], offsets)
    chosen = np.random.default_rng(seed).integers(len(rows), size=9)
    assert as_lists(dataset.windows(offsets).select(chosen)[:]) == [model(rows, offsets)[row] for row in chosen]


@pytest.mark.parametrize("form", ["packed", "dicts", "joined"])
def test_every_kind_of_source_has_the_same_windows(tmp_path, form):
    data, offsets = episodes([30, 2, 1, 25]), {"action": range(16), "episode_index": [-40, 0]}
    dataset = {
        "packed": lambda: pack(tmp_path, data, part_size=300),
        "dicts": lambda: bw.open([row.to_dict() for row in data]),
        "joined": lambda: bw.open(ConcatDataset([bw.open(data[:20]), bw.open(data[20:])])),
    }[form]()
    windows, expected = pickle.loads(pickle.dumps(dataset.windows(offsets))), model(as_lists(data), offsets)
    for shuffle in (False, True, "quasi"):
        assert by_row(loaded(windows, 7, shuffle, num_workers=2)) == expected
    assert loaded(windows, 7, keys=["action_is_pad"]) == [{"action_is_pad": row["action_is_pad"]} for row in expected]


def test_large_arrays_are_stacked_too():
    frames = torch.arange(12, dtype=torch.uint8).view(-1, 1, 1).expand(-1, 300, 400).contiguous()
    windows = bw.open({"x": frames}).windows({"x": [-2, -1, 0]}, episode=None)
    assert torch.equal(windows[:]["x"], frames[(torch.arange(12)[:, None] + torch.arange(-2, 1)).clamp(min=0)])


def test_a_nested_key_takes_its_leaves_along_unless_they_are_named():
    data = episodes([4, 4])
    row = bw.open(data).windows({("obs", "on"): [-1, 0, 1], "obs": [0, 1]})[3]
    assert torch.equal(row["obs", "state"], data["obs", "state"][[3, 3]])
    assert row["obs", "on"].tolist() == [False, True, True]
    assert (row["obs_is_pad"].tolist(), row["obs", "on_is_pad"].tolist()) == ([False, True], [False, False, True])


def test_text_names_episodes_and_has_windows_as_lists(tmp_path):
    samples = [{"demo": demo, "said": said, "label": 1} for demo, said in zip("bbaa", "wxyz", strict=True)]
    windows = pack(tmp_path / "a", samples, classes=["no", "yes"]).windows({"said": [0, 1]}, "demo")
    expected = [["w", "x"], ["x", "x"], ["y", "z"], ["z", "z"]]
    assert next(iter(bw.Loader(windows, 4))).get("said").tolist() == expected
    assert pack(tmp_path / "b", windows)["said"] == expected
    assert windows.classes == ["no", "yes"]


def test_no_rows_have_no_windows():
    for episode in ("episode_index", None):
        windows = bw.open(episodes([3])).select([]).windows({"action": range(4)}, episode)
        assert (len(windows), windows["action"].shape) == (0, (0, 4, 2))


def test_an_episode_whose_rows_are_apart_is_refused_by_name():
    dataset = bw.open({"x": torch.arange(7), "demo": torch.tensor([8, 3, 3, 5, 3, 8, 8])})
    with pytest.raises(bw.SchemaError, match=r'episode 3 in "demo" are not together. It stops at row 2, .* at row 4'):
        dataset.windows({"x": [0]}, "demo")
    in_order = dataset.select(dataset["demo"].argsort(stable=True))
    assert in_order.windows({"x": [1]}, "demo")["x"].flatten().tolist() == [2, 4, 4, 3, 5, 6, 6]
    with pytest.raises(bw.SchemaError, match='episode "a" in "demo"'):
        bw.open({"x": [1, 2, 3], "demo": ["a", "b", "a"]}).windows({"x": [0]}, "demo")


@pytest.mark.parametrize(
    ("offsets", "options", "message"),
    [
        ({"actions": [0]}, {}, 'windows names "actions", but the keys are'),
        ({"action": [0]}, {"episode": "demo"}, 'episode= names "demo", but the keys are'),
        ({"action": 16}, {}, r'offsets of "action" must be a list or a range .* not 16'),
        ({"action": []}, {}, "must be a list or a range"),
        ({"action": range(10**12)}, {}, "must be a list or a range"),
        ({"action": [-0.1, 0.0]}, {}, r"whole number of rows \(for seconds, round\(t \* fps\)\), not -0.1"),
        ({"action": [2**63]}, {}, "whole number of rows"),
        (["action"], {}, "the offsets of each key"),
        ({"action": [0]}, {"drop_last": -1}, "drop_last must be an integer of at least 0"),
        ({"action": [0]}, {"drop_first": 2, "drop_last": 1}, "leave no row, since the longest episode has 3"),
        ({"row": [0]}, {}, 'adds "row_is_pad", but the data has that key too'),
        ({"words": [0]}, {}, r'"words" is ragged int64 \[\?\], but only arrays'),
    ],
)
def test_bad_arguments_are_refused(offsets, options, message):
    samples = [{**row.to_dict(), "row_is_pad": False, "words": [1, 2]} for row in episodes([3, 2])]
    with pytest.raises((bw.SchemaError, bw.PlanError), match=message):
        bw.open(samples, fields={"words": F.Ragged()}).windows(offsets, **options)


def test_each_argument_is_in_the_fingerprint():
    dataset = bw.open(episodes([5, 5]))
    views = [
        dataset,
        dataset.windows({"action": [0, 1]}),
        dataset.windows({"action": [1, 0]}),
        dataset.windows({"row": [0, 1]}),
        dataset.windows({"action": [0, 1]}, None),
        dataset.windows({"action": [0, 1]}, drop_first=1),
        dataset.windows({"action": [0, 1]}, drop_last=1),
    ]
    assert len({source_of(view).fingerprint() for view in views}) == len(views)


@pytest.fixture(scope="module")
def filmed(tmp_path_factory):
    samples = [
        {**row.to_dict(), "camera": photo(24, 32, at), "mask": tv_tensors.Mask(photo(24, 32, at)[..., 0] // 64)}
        for at, row in enumerate(episodes([9, 1, 2, 12]))
    ]
    return pack(tmp_path_factory.mktemp("filmed"), samples, {"camera": F.Image(quality=90)}, part_size=20_000)


def test_a_window_of_pictures_is_a_clip_of_the_rows_own_pixels(filmed):
    windows = filmed.windows({"camera": [-1, 0], "mask": [-1, 0], "row": [-1, 0]})
    assert str(windows.schema["camera"]) == "image uint8 [2, 3, 24, 32]"
    twice = bw.open(ConcatDataset([windows, windows.select([5, 0])]), on_error="skip")
    for batch in (windows[:], twice[:], *bw.Loader(twice, 26, True)):
        for key in ("camera", "mask"):
            assert torch.equal(batch[key], filmed[key][batch["row"]])
    with pytest.raises(bw.SchemaError, match=r'"camera" is image uint8 \[2, 3, 24, 32\], but only'):
        windows.rename({"camera_is_pad": "pad"}).windows({"camera": [0]}, None)


def test_an_error_says_that_the_fault_may_be_in_another_row(tmp_path):
    (tmp_path / "a").mkdir()
    for row in range(3):
        (tmp_path / "a" / f"{row}.jpg").write_bytes(encoded(photo(40, 40))[: 700 if row == 2 else None])
    with pytest.raises(bw.FormatError, match=r"sample 1 .*1\.jpg.* \(with the rows in its windows\)"):
        list(bw.Loader(bw.open(tmp_path).windows({"image": [0, 1]}, "label"), 3, stages=[S.Resize((8, 8))]))


def test_windows_of_numbers_are_written_and_those_of_pictures_are_refused(filmed, tmp_path):
    windows = filmed.windows({"action": range(4)}, drop_last=1)
    assert_same_batches([pack(tmp_path / "a", windows)[:]], [windows[:]])
    numbers = bw.open(windows, keys=["action", "action_is_pad"])
    assert_same_batches([pack(tmp_path / "b", numbers)[:]], [numbers[:]])
    with pytest.raises(bw.PlanError, match=r'"camera".* is a window of pictures.*call windows on the result'):
        pack(tmp_path / "c", filmed.windows({"camera": [0, 1]}).select([1, 2]), on_error="skip")


def add_noise(sample, rng):
    return {**sample, "action": sample["action"] + rng.normal()}


def training_loader(filmed, batch_size=6, **options):
    windows = filmed.windows({"camera": [-1, 0], "action": range(16)})
    stages = [S.PerSample(add_noise, keys="action"), S.RandomResizedCrop(12), S.ColorJitter(0.3), S.Normalize(0.5, 0.2)]
    return bw.Loader(windows, batch_size, True, stages=stages, **options)


def test_the_bits_are_the_same_with_any_workers_processes_and_ranks_and_after_a_resume(filmed):
    expected = list(training_loader(filmed, num_workers=0))
    for options in ({"num_workers": 3}, {"processes": 2}):
        assert_same_batches(training_loader(filmed, **options), expected)
    ranks = [training_loader(filmed, 2, shard=(rank, 3)) for rank in range(3)]
    assert_same_batches(map(torch.cat, zip(*ranks, strict=True)), expected)
    first, resumed = training_loader(filmed), training_loader(filmed, num_workers=1)
    next(iter(first))
    resumed.load_state_dict(first.state_dict())
    assert_same_batches(resumed, expected[1:])


def numbered(*lengths):
    frames = torch.cat([torch.arange(length) for length in lengths])
    return bw.open(episodes(lengths).set("frame_index", frames))


def test_frame_numbers_show_episodes_that_were_joined_or_reordered():
    one = numbered(4)
    with pytest.raises(bw.SchemaError, match='"frame_index" goes 3, 0 from row 3 on, in episode 0'):
        bw.open([one, one]).windows({"row": [1]})
    for wrong in one.select([0, 2, 1, 3]), bw.mix([one, one], [1, 1]):
        with pytest.raises(bw.SchemaError, match='rename "frame_index"'):
            wrong.windows({"row": [1]})
    assert bw.open([one.windows({"row": [1]})] * 2)["row"].flatten().tolist() == [1, 2, 3, 3] * 2
    assert len(bw.open([one, one]).rename({"frame_index": "t"}).windows({"row": [1]})) == 8


@pytest.mark.filterwarnings("error")
def test_frame_numbers_show_rows_that_are_missing():
    dataset = numbered(7, 1, 2, 9)
    with pytest.warns(UserWarning, match='goes 1, 2, 4 from row 11 on, in episode 1 .* by="episode_index"') as caught:
        dataset.select(dataset["row"] != 13).windows({"row": [1]})
    assert caught[0].filename == __file__
    for even in dataset, dataset.select(slice(1, None, 2)), dataset.select(dataset["frame_index"] > 1):
        assert len(even.windows({"row": [1]})) == len(even)
