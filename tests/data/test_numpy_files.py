import pickle
import resource
import signal
import zipfile

import numpy as np
import pytest

import batchwire as bw
from tests.helpers import chw, photo
from tests.readers import assert_reads

GRID = np.arange(7 * 2 * 3).reshape(7, 2, 3)
ARRAYS = {
    "plain": GRID.astype(np.float32),
    "fortran": np.asfortranarray(GRID.astype(np.int16)),
    "big_endian": GRID.astype(">f8"),
    "both": np.asfortranarray(GRID.astype(">c8") * 1j),
    "scalar": GRID[:, 0, 0].astype(">u2"),
    "flags": GRID % 3 == 0,
    "text": np.array([f"é{'x' * row}" for row in range(7)], ">U9"),
}


@pytest.mark.parametrize("name", ARRAYS)
def test_a_npy_file_gives_its_rows(tmp_path, name):
    np.save(tmp_path / "a.npy", ARRAYS[name])
    assert_reads(tmp_path / "a.npy", {"data": ARRAYS[name].tolist() if name == "text" else ARRAYS[name]}, tmp_path)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_npz_file_gives_a_key_for_each_array(tmp_path, save):
    save(tmp_path / "a.npz", **ARRAYS)
    assert_reads(tmp_path / "a.npz", {**ARRAYS, "text": ARRAYS["text"].tolist()}, tmp_path)


def test_a_dict_of_files_gives_a_key_for_each_and_takes_fields(tmp_path):
    images = np.stack([photo(5, 6, seed) for seed in range(7)])
    np.save(tmp_path / "x.npy", images)
    np.save(tmp_path / "y.npy", GRID)
    files = {"image": tmp_path / "x.npy", ("next", "y"): str(tmp_path / "y.npy")}
    assert_reads(files, {"image": images, ("next", "y"): GRID}, tmp_path)
    expected = {"image": list(map(chw, images)), ("next", "y"): GRID}
    assert_reads(files, expected, tmp_path, fields={"image": bw.fields.Image()})


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_a_structured_array_gives_a_key_for_each_field(tmp_path):
    records = np.zeros(7, [("flag", "u1"), ("температура", ">f4", (2, 3)), ("inner", [("y", "<i8")])])
    records["flag"], records["температура"], records["inner"]["y"] = 3, GRID, -np.arange(7)
    np.save(tmp_path / "a.npy", records)
    expected = {"flag": records["flag"], "температура": records["температура"], ("inner", "y"): -np.arange(7)}
    assert_reads(tmp_path / "a.npy", expected, tmp_path)


@pytest.mark.parametrize("name", ["a.npy", "a.npz"])
def test_arrays_are_read_in_place_and_not_pickled(tmp_path, name):
    array = np.full((1000, 100), 7, np.uint8)
    np.save(tmp_path / name, array) if name == "a.npy" else np.savez(tmp_path / name, data=array)
    ds = bw.open(tmp_path / name)
    assert len(pickle.dumps(ds)) < 1000
    with (tmp_path / name).open("r+b") as file:
        file.seek(file.read().index(b"\7" * 100))
        file.write(b"\1")
    assert ds[0]["data"][:2].tolist() == [1, 7]


def test_pickled_arrays_are_refused_and_can_be_left_out(tmp_path):
    objects = np.array([{}, None], object)
    np.save(tmp_path / "a.npy", objects)
    np.savez(tmp_path / "a.npz", x=[1, 2], objects=objects)
    for name in ("a.npy", "a.npz"):
        with pytest.raises(bw.FormatError, match=f"{name}.*pickled"):
            bw.open(tmp_path / name)
    assert bw.open(tmp_path / "a.npz", keys="x")[:]["x"].tolist() == [1, 2]


def test_arrays_of_other_lengths_or_dtypes_are_named(tmp_path):
    np.savez(tmp_path / "a.npz", x_train=GRID, x_test=GRID[:2], day=np.zeros(7, "M8[D]"), version=1)
    for keys, message in [
        (None, r'"x_train" is \[7, 2, 3\], "x_test" is \[2, 2, 3\].*keys='),
        (["x_train", "day"], '"day": torch has no dtype'),
        ("version", r'"version" is \[\]'),
        ("x", 'keys= names "x", but the keys are "x_train"'),
    ]:
        with pytest.raises(bw.SchemaError, match=rf"a\.npz.*{message}"):
            bw.open(tmp_path / "a.npz", keys=keys)


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_a_cut_file_is_refused_and_a_changed_byte_never_crashes(tmp_path, save):
    path = tmp_path / ("a.npy" if save is np.save else "a.npz")
    save(path, GRID[:2].astype(np.uint8))
    whole = path.read_bytes()
    for at in range(len(whole)):
        path.unlink()
        path.write_bytes(whole[:at])
        with pytest.raises(bw.FormatError, match=path.name):
            bw.open(path)
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0x15]) + whole[at + 1 :])
        try:
            bw.open(path)[:]
        except bw.BatchwireError as error:
            assert path.name in str(error)  # noqa: PT017


def test_no_room_to_unpack_is_not_called_damage(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_DEFLATED) as archive, archive.open("x.npy", "w") as file:
        np.save(file, np.zeros(1 << 20))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (4 << 20, limits[1]))
    try:
        with pytest.raises(OSError, match="TMPDIR"):
            bw.open(tmp_path / "a.npz")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
