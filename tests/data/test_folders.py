import io
import os
import pickle
import shutil

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import torch
from torchvision.datasets import ImageFolder

import batchwire as bw
from batchwire import stages as S
from tests.helpers import chw, encoded, pack, photo
from tests.readers import assert_reads


def fill(root, files):
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    return root


def picture(seed, *arguments, **options):
    return encoded(photo(24, 32, seed), *arguments, **options)


def with_stray_bytes(jpeg):
    at = jpeg.index(b"\xff\xdb")
    return jpeg[:at] + b"\0\1\2" + jpeg[at:]


@pytest.fixture
def folder(tmp_path):
    files = {
        "Zebra/é 日本.bmp": picture(0, "BMP"),
        "cat/10.jpg": picture(1, progressive=True),
        "cat/9.jpg": picture(2),
        "cat/[1].JPG": picture(3, mode="CMYK"),
        "dog/a 1.JPEG": picture(4, "PNG"),
        "dog/b.jpeg": picture(5, mode="L"),
        "dog/stray.jpg": with_stray_bytes(picture(6)),
        "dog/sub/palette.PNG": picture(7, "PNG", mode="P"),
        "dog/sub/deep/alpha.png": picture(8, "PNG", mode="RGBA"),
        "dog/sub-2/y.webp": picture(9, "WEBP"),
        "dog/x.jpg/inside.tif": picture(10, "TIFF"),
        "dog/notes.txt": b"not an image",
        "dog/Thumbs.db": b"\0",
        "Thumbs.db": b"\0",
        ".DS_Store": b"\0",
    }
    return fill(tmp_path / "my [images]", files)


def test_an_image_folder_has_torchvisions_rows_labels_and_pixels(folder, tmp_path):
    elsewhere = fill(tmp_path / "elsewhere", {"1.jpg": picture(11), os.fsdecode(b"caf\xe9.jpg"): picture(12)})
    (folder / "linked class").symlink_to(elsewhere)
    (folder / "cat" / "linked folder").symlink_to(elsewhere)
    (folder / "cat" / "linked.jpg").symlink_to("9.jpg")
    theirs = ImageFolder(folder)
    fill(folder, {"cat/._9.jpg": b"resource fork", ".ipynb_checkpoints/9.jpg": picture(2)})
    expected = {"image": [chw(image) for image, _ in theirs], "label": np.array(theirs.targets)}
    assert assert_reads(folder, expected, tmp_path).classes == theirs.classes


def test_a_folder_without_classes_gives_images_alone(tmp_path):
    root = fill(tmp_path / "flat", {"b.png": picture(1, "PNG"), "a.png": picture(0, "PNG"), "labels/a.txt": b"0"})
    ds = assert_reads(root, {"image": [chw(photo(24, 32, seed)) for seed in (0, 1)]}, tmp_path)
    assert ds.classes is None


def test_an_empty_class_keeps_its_label_and_is_pointed_out(folder):
    (folder / "cow").mkdir()
    with pytest.warns(UserWarning, match="cow.* takes label 2"):
        ds = bw.open(folder)
    assert ds[:]["label"].tolist() == ImageFolder(folder, allow_empty=True).targets


def test_images_of_other_extensions_are_pointed_out(folder):
    fill(folder, {"cat/phone.HEIC": b"\0", "dog/a.gif": picture(0, "GIF")})
    with pytest.warns(UserWarning, match=r"left out 2 files.*phone\.HEIC"):
        assert len(bw.open(folder)) == len(ImageFolder(folder))


@pytest.mark.parametrize("exif", [True, False])
def test_exif_rotation_is_applied_unless_turned_off(tmp_path, exif):
    tags = PIL.Image.Exif()
    tags[0x0112] = 6
    files = {"a/1.jpg": picture(0, exif=tags), "a/2.png": picture(1, "PNG", exif=tags)}
    images = [PIL.Image.open(io.BytesIO(data)) for data in files.values()]
    pixels = [chw(PIL.ImageOps.exif_transpose(image) if exif else image) for image in images]
    assert pixels[0].shape == ((3, 32, 24) if exif else (3, 24, 32))
    assert_reads(fill(tmp_path / "images", files), {"image": pixels, "label": [0, 0]}, tmp_path, exif=exif)


def test_photos_stored_three_ways_look_alike_upright(public_data):
    one, three, six = (row["image"].float() for row in bw.open(public_data / "exif"))
    assert max((one - three).abs().mean(), (one - six).abs().mean()) < 10
    assert bw.open(public_data / "exif", exif=False)[2]["image"].shape == six.transpose(1, 2).shape


FAULTS = {
    "cat/cut.jpg": (lambda path: path.write_bytes(picture(0)[:-100]), "truncated"),
    "cat/cut.png": (lambda path: path.write_bytes(picture(0, "PNG")[:-100]), "truncated"),
    "cat/empty.jpg": (lambda path: path.touch(), "not a readable image"),
    "cat/page.jpg": (lambda path: path.write_text("<html>404</html>"), "not a readable image"),
    "cat/pipe.jpg": (os.mkfifo, "not a regular file"),
    "cat/dangling.jpg": (lambda path: path.symlink_to("gone.jpg"), "leads nowhere"),
    "cat/itself": (lambda path: path.symlink_to("itself"), "leads nowhere"),
    "cat/loop": (lambda path: path.symlink_to("."), "links to a folder that contains it"),
    "dog/sub/up": (lambda path: path.symlink_to("../../.."), "links to a folder that contains it"),
    "loose.jpg": (lambda path: path.write_bytes(picture(0)), "has no class"),
    "unmounted": (lambda path: path.symlink_to("gone"), "leads nowhere"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_an_unreadable_file_fails_by_name(folder, tmp_path, name):
    make, reason = FAULTS[name]
    make(folder / name)
    for read in (
        lambda: list(bw.open(folder)),
        lambda: list(bw.Loader(folder, 4, stages=[S.CenterCrop(8)])),
        lambda: pack(tmp_path / "packed", folder),
    ):
        with pytest.raises(bw.BatchwireError, match=rf"sample \d+.*{name}.*{reason}"):
            read()


def test_skipping_reports_each_file_and_keeps_the_rest(folder, tmp_path):
    whole = bw.open(folder)[:]
    for name, (make, _) in FAULTS.items():
        make(folder / name)
    with pytest.warns(UserWarning, match=f"left out {len(FAULTS)} of") as warned:
        ds = bw.open(folder, on_error="skip")
    for name, (_, reason) in FAULTS.items():
        (message,) = (message for message in ds.skipped if name in message)
        assert reason in message
        assert message in str(warned[0].message)
    assert pickle.loads(pickle.dumps(ds)).skipped == ds.skipped
    assert_reads(ds, dict(whole), tmp_path)
    with pytest.warns(UserWarning, match="cut.jpg"):
        assert (pack(tmp_path / "skipping", folder, on_error="skip")[:] == whole).all()


def test_a_file_that_goes_or_changes_size_after_planning_is_refused(tmp_path):
    loader = bw.Loader(fill(tmp_path, {"a/1.jpg": picture(0)}))
    (tmp_path / "a" / "1.jpg").write_bytes(encoded(photo(400, 400)))
    with pytest.raises(bw.SchemaError, match=r"1\.jpg.*size"):
        loader.peek()
    (tmp_path / "a" / "1.jpg").unlink()
    with pytest.raises(bw.FormatError, match=r"1\.jpg.*No such file"):
        loader.peek()


def test_what_is_no_image_folder_says_why(tmp_path):
    fill(tmp_path, {"notes/a.txt": b"", "bad/a/1.jpg": b""})
    for path in (tmp_path / "nowhere", tmp_path / "*.beton", ""):
        with pytest.raises(FileNotFoundError, match="there is no dataset"):
            bw.open(path)
    with pytest.raises(bw.FormatError, match="it has no images"):
        bw.open(tmp_path / "notes")
    with pytest.raises(bw.FormatError, match=r"a\.txt.* no known format.*\.parquet"):
        bw.open(tmp_path / "notes" / "a.txt")
    with pytest.raises(bw.FormatError, match="none of the 1 samples"):
        bw.open(tmp_path / "bad", on_error="skip")


def test_a_moved_folder_resumes_but_not_one_read_another_way(folder, tmp_path):
    state = bw.Loader(folder, 4).state_dict()
    loader = bw.Loader(shutil.copytree(folder, tmp_path / "moved"), 4)
    loader.load_state_dict(state)
    assert torch.equal(loader.peek()["label"], torch.tensor([0, 1, 1, 1]))
    with pytest.raises(bw.BatchwireError, match="dataset"):
        bw.Loader(bw.open(folder, exif=False), 4).load_state_dict(state)


def depth_map(seed):
    values = np.random.default_rng(seed).integers(0, 2**16, (6, 8), np.uint16)
    file = io.BytesIO()
    PIL.Image.fromarray(values).save(file, "PNG")
    return values, file.getvalue()


@pytest.mark.parametrize("options", [{}, {"exif": False}, {"keys": "image"}])
def test_a_folder_of_16_bit_files_keeps_every_bit_opened_or_packed(tmp_path, options):
    values, files = zip(*map(depth_map, range(3)), strict=True)
    opened = bw.open(fill(tmp_path / "depth", {f"a/{row}.png": file for row, file in enumerate(files)}), **options)
    for dataset in (opened, pickle.loads(pickle.dumps(opened)), pack(tmp_path / "packed", opened)):
        np.testing.assert_array_equal(dataset[:]["image"].numpy(), np.stack(values)[:, None], strict=True)
    np.testing.assert_array_equal(bw.Loader(opened, 3).peek()["image"].numpy(), np.stack(values)[:, None], strict=True)


def test_a_folder_of_mixed_depths_loses_bits_only_when_asked(tmp_path):
    values, file = depth_map(0)
    root = fill(tmp_path / "mixed", {"0.png": picture(0, "PNG"), "1.png": file})
    with pytest.raises(bw.SchemaError, match=r'1\.png.*uint16.*dtype="uint8"'):
        bw.open(root)[1]
    eight_bits = {"image": bw.fields.Image(dtype="uint8")}
    opened = bw.open(root, fields=eight_bits)
    for dataset in (opened, pack(tmp_path / "a", opened), pack(tmp_path / "b", root, eight_bits)):
        np.testing.assert_array_equal(dataset[1]["image"].numpy(), np.stack([values >> 8] * 3))


def test_a_loader_measures_only_some_files_and_names_another_that_differs(tmp_path, monkeypatch):
    monkeypatch.setattr("batchwire.data.sources.folder._FILES_TO_MEASURE", 2)
    fill(tmp_path, {"a.png": picture(0, "PNG"), "b.png": encoded(photo(5, 5), "PNG"), "c.png": picture(1, "PNG")})
    loader = bw.Loader(tmp_path, 3)
    with pytest.raises(bw.SchemaError, match=r"b\.png.*Resize"):
        list(loader)
