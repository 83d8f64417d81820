"""A mask that is about to be read as an image is pointed out, and a picture is not."""

import io
import tarfile

import datasets
import numpy as np
import PIL.Image
import pytest
import torch
from torchvision.datasets import VOCSegmentation
from torchvision.transforms import v2

import batchwire as bw
from batchwire import fields as F
from tests.helpers import chw, encoded, pack, photo
from tests.readers import assert_reads

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

PIXELS = photo(24, 32)
LABELS = np.repeat(np.array([0, 3, 20, 255], np.uint8), 192).reshape(24, 32)


def mask(mode):
    image = PIL.Image.fromarray(LABELS)
    if mode == "P":
        image.putpalette(bytes(reversed(range(256))) * 3)
    return image


def png(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def write(root, files):
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    return root


def voc(root, image, **options):
    files = {
        "JPEGImages/a.jpg": encoded(PIXELS),
        "SegmentationClass/a.png": png(image),
        "ImageSets/Segmentation/train.txt": b"a\n",
    }
    write(root / "VOCdevkit" / "VOC2012", files)
    return VOCSegmentation(root, **options), "1"


def shard(root, image, target="png"):
    with tarfile.open(root / "shard.tar", "w") as archive:
        for name, data in (("0.jpg", encoded(PIXELS)), (f"0.{target}", png(image))):
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return root / "shard.tar", target


def hugging_face(root, image):
    return datasets.Dataset.from_dict({"image": [PIL.Image.fromarray(PIXELS)], "target": [image]}), "target"


def parquet(root, image):
    hugging_face(root, image)[0].to_parquet(root / "a.parquet")
    return root / "a.parquet", "target"


SOURCES = {
    "VOC": voc,
    "VOC with tensors": lambda root, image: voc(root, image, transform=v2.PILToTensor()),
    "paths": lambda root, image: ([{"mask": write(root, {"a.png": png(image)}) / "a.png", "id": 0}], "mask"),
    "tar": shard,
    "Hugging Face": hugging_face,
    "Parquet": parquet,
    "folder": lambda root, image: (write(root / "annotations", {"city/a.png": png(image)}), "image"),
}


@pytest.mark.parametrize("mode", ["P", "L"])
@pytest.mark.parametrize("source", SOURCES)
def test_a_mask_is_pointed_out_until_it_is_declared(tmp_path, source, mode):
    data, key = SOURCES[source](tmp_path, mask(mode))
    readers = {
        "open": lambda fields: bw.open(data, fields=fields),
        "write": lambda fields: pack(tmp_path / "packed", data, fields, mode="overwrite"),
    }
    for read in readers.values():
        with pytest.warns(UserWarning, match=f'"{key}" looks like a mask.*Mask.*Image'):
            default = read(None)[0][key]
        assert torch.equal(read({key: F.Image()})[0][key], default)
        assert bw.Loader(read({key: F.Mask()})).peek()[key][0].tolist() == LABELS.tolist()
    assert pack(tmp_path / "packed", data, mode="append")[1][key].tolist() == LABELS.tolist()


def test_a_streamed_mask_is_pointed_out_and_one_that_is_left_out_is_not(tmp_path):
    sample = {"image": PIL.Image.fromarray(PIXELS), "target": mask("P")}
    with pytest.warns(UserWarning, match='"target" looks like a mask'):
        pack(tmp_path, iter([sample]))
    assert list(bw.open([sample], keys="image").schema) == ["image"]


def test_a_folder_of_masks_gives_their_numbers(tmp_path):
    root = write(tmp_path / "flat", {"a.png": png(mask("P")), "b.png": png(mask("P"))})
    with pytest.warns(UserWarning, match="looks like a mask"):
        bw.open(root)
    assert_reads(root, {"image": [LABELS.astype(np.int64)] * 2}, tmp_path, fields={"image": F.Mask("int64")})
    with pytest.raises(bw.SchemaError, match=r"a\.png.*one channel"):
        bw.open(write(tmp_path / "colour", {"a.png": encoded(PIXELS, "PNG")}), fields={"image": F.Mask()})
    with pytest.raises(TypeError, match="fields of its own"):
        bw.open(root, fields={"image": F.Image(quality=90)})


def test_palette_and_grey_pictures_are_read_without_a_word(tmp_path):
    colour = PIL.Image.fromarray(photo(64, 64, 2))
    icons = write(tmp_path / "icons", {"a/1.png": png(mask("P")), "b/1.png": png(mask("P"))})
    mixed = write(tmp_path / "mixed", {"1.png": png(mask("P")), "2.png": png(colour)})
    for data, key, expected in [
        (icons, "image", mask("P").convert("RGB")),
        (mixed, "image", mask("P").convert("RGB")),
        ([(mask("P"), 3)], "0", mask("P").convert("RGB")),
        ([(colour.quantize(), colour)], "0", colour.quantize().convert("RGB")),
        ([{"image": colour, "infrared": colour.convert("L")}], "infrared", colour.convert("L")),
        ([{"digit": mask("L"), "label": 1}], "digit", mask("L")),
    ]:
        assert torch.equal(bw.open(data)[0][key], chw(expected))


@pytest.mark.parametrize("name", ["unlabeled", "labelled_digits", "seven_segment", "GTSRB"])
def test_a_name_that_only_contains_a_word_for_masks_says_nothing(tmp_path, name):
    root = write(tmp_path / name, {"0/a.png": png(mask("L")), "1/a.png": png(mask("L"))})
    assert torch.equal(bw.open(root)[0]["image"], chw(mask("L").convert("RGB")))


@pytest.mark.parametrize("name", ["gtFine", "SegmentationClass", "labelsTr", "seg_maps", "bitmasks", "MASKS"])
def test_the_usual_names_of_folders_of_masks_are_known(tmp_path, name):
    with pytest.warns(UserWarning, match="looks like a mask"):
        bw.open(write(tmp_path / name, {"city/a.png": png(mask("L"))}))


def test_a_pair_of_drawings_is_no_pair_of_masks():
    assert torch.equal(bw.open([(mask("L"), mask("L"), 1)])[0]["1"], chw(mask("L")))
    with pytest.warns(UserWarning, match='"mask" looks like a mask'):
        bw.open([{"drawing": mask("L"), "mask": mask("L")}])
