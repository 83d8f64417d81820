import gc
import multiprocessing
import pickle
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import psutil
import pytest
import torch

import batchwire as bw
from batchwire import fields
from batchwire import stages as S
from batchwire.errors import FormatError, SchemaError
from tests.helpers import chw, encoded, pack, photo

LENGTHS = [3, 1, 4, 0, 2, 2, 2, 2, 2, 5, 6]
STORAGES = {"in place": {}, "chunked": {"chunks": True}, "compressed": {"compression": "gzip"}}


def saved(path, arrays, **storage):
    with h5py.File(path, "w") as file:
        for name, value in arrays.items():
            if storage and np.size(value) and np.ndim(value):
                file.create_dataset(name, data=value, **storage)
            else:
                file[name] = value
    return path


def episode(number, length):
    random = np.random.default_rng(number)
    return {"actions": random.normal(size=(length, 7)), "obs/camera": random.integers(0, 256, (length, 8, 8, 3), "u1")}


def robomimic(path, **storage):
    arrays = {
        f"data/demo_{number}/{name}": array
        for number, length in enumerate(LENGTHS)
        for name, array in episode(number, length).items()
    }
    masks = {"mask/train": np.array(["demo_10", "demo_2"], "S"), "mask/stale": np.array(["demo_11"], "S")}
    return saved(path, arrays | masks, **storage)


def joined(name, numbers=None):
    return np.concatenate([episode(number, LENGTHS[number])[name] for number in numbers or range(len(LENGTHS))])


@pytest.mark.parametrize("storage", STORAGES.values(), ids=STORAGES)
def test_plain_arrays_give_their_rows(tmp_path, storage):
    arrays = {
        "x": np.arange(60, dtype="f4").reshape(10, 2, 3),
        "big_endian": np.arange(10, dtype=">i4"),
        "group/done": np.arange(10) % 3 == 0,
        "half": np.arange(10, dtype="f2"),
    }
    ds, rows = bw.open(saved(tmp_path / "a.h5", arrays | {"version": 3}, **storage)), [9, 0, 1, 2, 2, 7]
    assert set(ds.schema) == {"x", "big_endian", ("group", "done"), "half"}
    for name, array in arrays.items():
        got = ds[rows][tuple(name.split("/"))].numpy()
        np.testing.assert_array_equal(got, array[rows])
        assert got.dtype.name == array.dtype.name


def test_a_file_with_a_user_block_and_an_unwritten_array_reads_as_in_h5py(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=512) as file:
        file["x"] = np.arange(5)
        file.create_dataset("blank", (5,), "i8", fillvalue=7)
    assert bw.open(tmp_path / "a.h5")[:].apply(torch.sum, batch_size=[]).to_dict() == {"x": 10, "blank": 35}


def test_text_lists_and_image_files(tmp_path):
    pixels = photo(9, 12)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["text"], file["fixed"] = ["é", ""], np.array([b"ab", b"c"])
        tokens = file.create_dataset("tokens", (2,), h5py.vlen_dtype("i4"))
        tokens[0], tokens[1] = [1, 2, 3], [4]
        images = file.create_dataset("image", (2,), h5py.vlen_dtype("u1"))
        images[0] = images[1] = np.frombuffer(encoded(pixels, "PNG"), np.uint8)
        file["raw"] = np.stack([pixels] * 2)
    ds = bw.open(tmp_path / "a.h5", fields={"image": fields.Image(), "raw": fields.Image()})
    assert (ds["text"], ds["fixed"], ds["tokens"].tolist()) == (["é", ""], ["ab", "c"], [[1, 2, 3], [4, 0, 0]])
    assert torch.equal(ds[1]["image"], chw(pixels))
    assert torch.equal(ds[1]["raw"], chw(pixels))


def test_a_group_is_a_split_of_plain_arrays(tmp_path):
    path = saved(tmp_path / "a.h5", {"train/x": np.arange(5), "test/x": np.arange(2)})
    with pytest.raises(SchemaError, match=r"a\.h5.*one number of rows.*keys=.*split="):
        bw.open(path)
    assert bw.open(path, split="test")["x"].tolist() == [0, 1]
    assert len(bw.open(path, keys="train")) == 5
    with pytest.raises(SchemaError, match="no such group"):
        bw.open(path, split="val")
    with pytest.raises(TypeError, match="split= is for HDF5"):
        bw.open({"x": [1]}, split="train")


@pytest.mark.parametrize("storage", STORAGES.values(), ids=STORAGES)
def test_episodes_follow_each_other_by_number(tmp_path, storage):
    ds = bw.open(robomimic(tmp_path / "demo.hdf5", **storage))
    assert ds["episode_index"].tolist() == np.repeat(np.arange(11), LENGTHS).tolist()
    assert ds["frame_index"].tolist() == [frame for length in LENGTHS for frame in range(length)]
    for data in (ds, pickle.loads(pickle.dumps(ds)), pack(tmp_path / "packed", ds)):
        (batch,) = bw.Loader(data, len(ds), True, return_index=True)
        np.testing.assert_array_equal(batch["actions"], joined("actions")[batch["index"]])
        np.testing.assert_array_equal(batch["obs", "camera"], joined("obs/camera")[batch["index"]])


@pytest.mark.parametrize("storage", STORAGES.values(), ids=STORAGES)
def test_windows_stay_inside_the_episodes_of_a_split(tmp_path, storage):
    ds = bw.open(robomimic(tmp_path / "demo.hdf5", **storage), split="train")
    assert ds["episode_index"].tolist() == [2] * 4 + [10] * 6
    windows = ds.windows({("obs", "camera"): [-1, 0], "actions": range(3)}, episode="episode_index")
    (batch,) = bw.Loader(windows, 10, stages=[S.CenterCrop(8, keys=("obs", "camera"))])
    np.testing.assert_array_equal(batch["actions"][2], joined("actions", [2, 10])[[2, 3, 3]])
    np.testing.assert_array_equal(batch["obs", "camera"][4].movedim(1, -1), joined("obs/camera", [10])[[0, 0]])


def test_splits_that_do_not_fit_are_named(tmp_path):
    path = robomimic(tmp_path / "demo.hdf5")
    with pytest.raises(SchemaError, match='its splits are "stale", "train"'):
        bw.open(path, split="valid")
    with pytest.raises(FormatError, match=r'demo\.hdf5.*"demo_11", which is missing'):
        bw.open(path, split="stale")


def test_episodes_of_several_files_never_share_a_number(tmp_path):
    for number in (0, 2, 10):
        saved(tmp_path / f"episode_{number}.hdf5", {"x": [number] * 2})
        saved(tmp_path / f"task{number}.h5", {"data/demo_0/x": [number] * 2})
    for pattern in ("episode_*.hdf5", "task*.h5"):
        ds = bw.open(tmp_path / pattern)
        assert (ds["x"].tolist(), ds["episode_index"].tolist()) == ([0, 0, 2, 2, 10, 10], [0, 0, 1, 1, 2, 2])


def test_numbered_groups_that_are_no_episodes_are_keys(tmp_path):
    ds = bw.open(saved(tmp_path / "a.h5", {"camera_0/x": [1, 2], "camera_1/x": [3, 4]}))
    assert (len(ds), list(ds.schema)) == (2, [("camera_0", "x"), ("camera_1", "x")])


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"x": [1.0], "y": [1]}, r'"x" is float64 \[\], but int64'),
        ({"x": [1]}, '"y" is missing'),
        ({"x": [1], "y": [1, 2]}, "one number of rows"),
    ],
)
def test_an_episode_that_differs_is_named(tmp_path, second, message):
    arrays = {"demo_0/x": [1], "demo_0/y": [1]} | {f"demo_1/{name}": value for name, value in second.items()}
    with pytest.raises(ValueError, match=rf'"demo_1" in ".*a\.h5".*{message}'):
        bw.open(saved(tmp_path / "a.h5", arrays))


def test_truncated_and_foreign_files_are_named(tmp_path):
    path = robomimic(tmp_path / "demo.hdf5")
    whole = path.read_bytes()
    for data in (whole[:-1], whole[:3000], b"", b"<html>"):
        path.write_bytes(data)
        with pytest.raises(FormatError, match=r"demo\.hdf5"):
            bw.open(path)


def test_a_damaged_chunk_names_its_episode(tmp_path):
    path = robomimic(tmp_path / "demo.hdf5", compression="gzip")
    with h5py.File(path) as file:
        offset = file["data/demo_2/actions"].id.get_chunk_info(0).byte_offset
    with path.open("r+b") as file:
        file.seek(offset + 20)
        file.write(bytes(20))
    with pytest.raises(FormatError, match=r'row 0 of "demo_2" in ".*demo\.hdf5".*damaged'):
        list(bw.Loader(path, 8))
    with pytest.warns(UserWarning, match="left out 4 of 29"):
        bw.open(path, on_error="skip")


def test_a_file_that_was_replaced_is_noticed(tmp_path):
    ds = bw.open(saved(tmp_path / "a.h5", {"x": [1, 2]}, chunks=True))
    saved(tmp_path / "b.h5", {"x": [3, 4]}, chunks=True).replace(tmp_path / "a.h5")
    with pytest.raises(FormatError, match="changed after it was opened"):
        ds[0]


def referring(path, way, target):
    with h5py.File(path, "w") as file:
        file["own"] = [7, 8, 9]
        if way == "link":
            file["x"] = h5py.ExternalLink(target, "/x")
        elif way == "soft link":
            file["hidden"], file["x"] = h5py.ExternalLink(target, "/"), h5py.SoftLink("/hidden/x")
        else:
            layout = h5py.VirtualLayout((3,), "i8")
            layout[:] = h5py.VirtualSource(target, "x", (3,))
            file.create_virtual_dataset("x", layout)
    return path


@pytest.mark.parametrize("way", ["link", "soft link", "virtual"])
def test_references_stay_in_the_folder(tmp_path, way):
    folder = tmp_path / "data"
    (folder / "parts").mkdir(parents=True)
    saved(folder / "parts/in.h5", {"x": [1, 2, 3]})
    outside = saved(tmp_path / "out.h5", {"x": [4, 5, 6]})
    (folder / "alias.h5").symlink_to(outside)
    referring(folder / "relay.h5", "link", "../out.h5")
    assert bw.open(referring(folder / "good.h5", way, "parts/in.h5"), keys="x")["x"].tolist() == [1, 2, 3]
    for number, target in enumerate(["../out.h5", str(outside), "alias.h5", "relay.h5", "gone.h5"]):
        path = referring(folder / f"{number}.h5", way, target)
        with pytest.raises(FormatError, match="is missing" if target == "gone.h5" else "outside the file's folder"):
            bw.open(path, keys="x")
        assert bw.open(path, keys="own")["own"].tolist() == [7, 8, 9]


def test_raw_files_circles_and_huge_rows_are_refused(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("raw", (2,), "u1", external=[(str(tmp_path / "raw.bin"), 0, 2)])
        file["circle"] = h5py.SoftLink("/circle")
        group = file.create_group("group")
        group["one"] = group["two"] = group
        file.create_dataset("huge", (2, 2**20, 2**20), "u1", chunks=(1, 8, 8))
    for key, message in {"raw": "raw files", "circle": "circle", "group": "contains itself", "huge": "over"}.items():
        with pytest.raises(ValueError, match=message):
            bw.open(tmp_path / "a.h5", keys=key)


def check_rows(ds, rounds=5):
    for _ in range(rounds):
        np.testing.assert_array_equal(ds[:]["actions"], joined("actions"))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_threads_and_forks_read_at_once(tmp_path):
    ds = bw.open(robomimic(tmp_path / "demo.hdf5", compression="gzip"), keys="actions")
    check_rows(ds, 1)
    with ThreadPoolExecutor(3) as threads:
        reading = [threads.submit(check_rows, ds, 20) for _ in range(3)]
        children = [multiprocessing.get_context("fork").Process(target=check_rows, args=(ds,)) for _ in range(2)]
        for child in children:
            child.start()
        for child in children:
            child.join(120)
        assert [child.exitcode for child in children] == [0, 0]
        assert [future.exception() for future in reading] == [None] * 3


def test_descriptors_stay_bounded(tmp_path):
    for number in range(100):
        saved(tmp_path / f"episode_{number}.h5", {"x": [number]}, chunks=True)
    before = psutil.Process().num_fds()
    ds = bw.open(tmp_path / "*.h5")
    assert ds["x"].tolist() == list(range(100))
    assert psutil.Process().num_fds() <= before + 64


def test_a_file_can_be_written_again_as_soon_as_its_dataset_is_gone(tmp_path):
    gc.disable()
    try:
        for number in range(2):
            assert bw.open(saved(tmp_path / "a.h5", {"x": [number]}, chunks=True))[0]["x"] == number
    finally:
        gc.enable()


def test_damaged_metadata_gives_rows_or_an_error_that_names_the_file(tmp_path):
    """It has no strings of varying length, since HDF5 itself can hang on their heap."""
    arrays = {f"data/demo_{number}/{name}": array for number in range(2) for name, array in episode(number, 1).items()}
    whole = np.fromfile(saved(tmp_path / "whole.h5", arrays, compression="gzip"), np.uint8)
    random, errors = np.random.default_rng(0), []
    for case in range(150):
        damaged, path = whole.copy(), tmp_path / f"{case}.h5"
        damaged[random.choice(np.flatnonzero(whole))] = random.choice([0, 255])
        damaged.tofile(path)
        try:
            bw.open(path)[0]
        except (FormatError, SchemaError) as error:
            errors.append((path.name, str(error)))
    assert 20 < len(errors) < 150
    assert [message for name, message in errors if name not in message] == []


def test_a_missing_h5py_names_the_extra(tmp_path, monkeypatch):
    path = saved(tmp_path / "a.h5", {"x": [1]})
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ModuleNotFoundError, match=re.escape('the hdf5 extra: pip install "h5py')):
        bw.open(path)
