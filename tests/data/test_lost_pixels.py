"""An image file that has lost part of its picture is refused by name, and one with a harmless flaw is not."""

import io
import re

import numpy as np
import PIL.Image
import PIL.ImageFile
import pytest
import torch
from torchvision.transforms.v2.functional import center_crop

import batchwire as bw
from batchwire import stages as S
from batchwire.fields import Image, Mask
from tests import outside
from tests.helpers import chw, encoded, pack, photo

PIXELS, END = photo(160, 128), b"\xff\xd9"
BASELINE, PNG = encoded(PIXELS, quality=90), encoded(PIXELS, "PNG")
PROGRESSIVE, RESTARTS = encoded(PIXELS, progressive=True), encoded(PIXELS, restart_marker_rows=1)


def cut(data):
    return data[: len(data) * 2 // 3]


def with_a_gap(data):
    return data[: len(data) // 4] + data[len(data) // 2 :]


def with_stray_bytes(data, before):
    return data.replace(before, b"stray" * 4 + before, 1)


def turned():
    exif = PIL.Image.Exif()
    exif[0x0112] = 3
    return encoded(PIXELS, exif=exif)


def without_scan_parameters(data):
    at = data.index(b"\xff\xda") + 11
    return data[:at] + bytes(3) + data[at + 3 :]


def with_rare_sampling():
    """Four luma blocks in a column, which are as many as the usual two by two."""
    data = encoded(PIXELS[:128])
    at = data.index(b"\xff\xc0") + 11
    return data[:at] + b"\x14" + data[at + 1 :]


def with_a_changed_pixel():
    """Uncompressed, so that it still inflates, and with its checksum in a chunk that Pillow has no need to read."""
    data = encoded(PIXELS, "PNG", compress_level=0)
    start = data.index(b"IDAT")
    body = bytearray(data[start + 4 : -16])
    body[1000] ^= 0x80
    chunks = (len(part).to_bytes(4) + b"IDAT" + part + bytes(4) for part in (body[:-4], body[-4:]))
    return data[: start - 4] + b"".join(chunks) + data[-12:]


HARMLESS = {
    "stray bytes in the header": with_stray_bytes(BASELINE, b"\xff\xdb"),
    "stray bytes at the end": with_stray_bytes(BASELINE, END),
    "stray bytes before a restart": with_stray_bytes(RESTARTS, b"\xff\xd1"),
    "bytes after the end": BASELINE + cut(BASELINE),
    "an unknown JFIF version": BASELINE.replace(b"JFIF\0\1", b"JFIF\0\3"),
    "no scan parameters": without_scan_parameters(BASELINE),
    "rare sampling": with_rare_sampling(),
    "progressive": PROGRESSIVE,
    "CMYK": encoded(PIXELS, mode="CMYK"),
    "PNG without its last chunk": PNG[:-12],
    "PNG with a wrong CRC over the right pixels": PNG[:-16] + bytes(4) + PNG[-12:],
}
LOST = {
    "cut": cut(BASELINE),
    "cut and ended": cut(BASELINE) + END,
    "a gap": with_a_gap(BASELINE),
    "a gap between restarts": with_a_gap(RESTARTS),
    "progressive, cut": cut(PROGRESSIVE) + END,
    "progressive, without its last scan": PROGRESSIVE[: PROGRESSIVE.rindex(b"\xff\xc4")] + END,
    "grey": cut(encoded(PIXELS, mode="L")) + END,
    "CMYK": cut(HARMLESS["CMYK"]) + END,
    "turned": cut(turned()) + END,
    **{
        f"cut, after {flaw}": cut(HARMLESS[flaw]) + END
        for flaw in HARMLESS
        if re.search("header|restart|JFIF|param|rare", flaw)
    },
    "PNG, a changed pixel": with_a_changed_pixel(),
    "PNG, a gap": with_a_gap(PNG),
    **{f"{name}, cut": cut(encoded(PIXELS, name)) for name in ("PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")},
}


@pytest.fixture(params=[False, True], ids=["", "Pillow told to forgive"])
def any_setting(request, monkeypatch):
    monkeypatch.setattr(PIL.ImageFile, "LOAD_TRUNCATED_IMAGES", request.param)
    yield
    assert PIL.ImageFile.LOAD_TRUNCATED_IMAGES is request.param


def pillows(data):
    return chw(PIL.Image.open(io.BytesIO(data)).convert("RGB"))


@pytest.mark.parametrize("data", LOST.values(), ids=LOST)
def test_any_kind_of_loss_is_refused(tmp_path, any_setting, data):
    samples = [{"image": BASELINE}, {"image": data}]
    with pytest.raises(bw.FormatError, match="sample 1"):
        bw.open(samples)[1]
    with pytest.raises(bw.FormatError, match="sample 1"):
        bw.Loader(samples, 2, stages=[S.CenterCrop(16)]).peek()
    for field in (Image(), Image(quality=90), Image(mode="L")):
        with pytest.raises(bw.FormatError, match='sample 1: "image"'):
            pack(tmp_path, samples, {"image": field})


@pytest.mark.parametrize("data", HARMLESS.values(), ids=HARMLESS)
def test_a_harmless_flaw_gives_pillows_pixels(tmp_path, any_setting, data):
    samples = [{"image": data}]
    for ds in (bw.open(samples), pack(tmp_path, samples)):
        assert torch.equal(ds[0]["image"], pillows(data))
        crop = bw.Loader(ds, stages=[S.CenterCrop(16)]).peek()["image"][0]
        assert torch.equal(crop, center_crop(pillows(data), 16))


@pytest.mark.parametrize("whole", [BASELINE, PROGRESSIVE, RESTARTS], ids=["baseline", "progressive", "restarts"])
def test_a_jpeg_that_lacks_only_its_end_marker_is_whole(tmp_path, whole):
    samples = [{"image": whole[:-2]}]
    for data in (samples, pack(tmp_path, samples), outside.OpenedByPillow(tmp_path, [whole[:-2]])):
        assert torch.equal(bw.Loader(data).peek()["image"][0], pillows(whole))


@pytest.mark.parametrize(
    ("make", "sound", "damaged"),
    [pytest.param(make, BASELINE, LOST["a gap"], id=f"{make.__name__}, JPEG") for make in outside.FOR_JPEGS]
    + [pytest.param(make, PNG, cut(PNG), id=f"{make.__name__}, PNG") for make in outside.FOR_ANY_FORMAT],
)
def test_every_way_of_reading_outside_files_refuses_it(tmp_path, any_setting, make, sound, damaged):
    data = make(tmp_path, [sound, sound, damaged, sound])
    # The crop lies in what follows the gap, but ends before the data runs out.
    loader = bw.Loader(data, 4, stages=[S.CenterCrop(16)])
    reads = [loader.peek, loader.peek, lambda: bw.open(data)[2], lambda: bw.open(data)[:]]
    for read in (*reads, lambda: pack(tmp_path / "packed", data)):
        with pytest.raises(bw.FormatError, match="sample 2"):
            read()
    with pytest.warns(UserWarning, match="sample 2"):
        assert len(bw.open(data, on_error="skip")) == 3
    with pytest.warns(UserWarning, match="sample 2"):
        assert len(pack(tmp_path / "packed", data, on_error="skip")) == 3


def test_a_first_sample_that_pillow_has_opened_is_refused_as_damage(tmp_path):
    with pytest.raises(bw.FormatError, match="sample 0"):
        bw.open(outside.OpenedByPillow(tmp_path, [LOST["a gap"]]))


def test_a_mask_that_is_cut_off_is_refused(tmp_path, any_setting):
    whole = encoded(PIXELS[:, :, 0], "PNG")
    with pytest.raises(bw.FormatError, match='sample 1: "mask"'):
        pack(tmp_path, [{"mask": whole}, {"mask": cut(whole)}], {"mask": Mask()})


def test_damage_that_is_packed_already_reads_as_pillow_reads_it_but_is_not_packed_again(tmp_path):
    damaged = LOST["cut and ended"].ljust(len(BASELINE), b"\0")
    pack(tmp_path / "old", [{"image": BASELINE}])
    (part,) = (tmp_path / "old").glob("part-*.arrow")
    part.write_bytes(part.read_bytes().replace(BASELINE, damaged))
    ds = bw.open(tmp_path / "old", on_error="skip")
    assert torch.equal(ds[0]["image"], pillows(damaged))
    assert torch.equal(bw.Loader(ds).peek()["image"][0], pillows(damaged))
    with pytest.raises(bw.FormatError, match="sample 0"):
        pack(tmp_path / "new", ds)


def test_a_jpeg_that_is_cut_anywhere_and_ended_is_refused():
    for whole in (BASELINE, PROGRESSIVE, RESTARTS):
        ends = np.random.default_rng(0).integers(3, len(whole) - 4, 100)
        ds = bw.open([{"image": data} for data in (whole, *(whole[:end] + END for end in ends))])
        for row in range(1, len(ds)):
            with pytest.raises(bw.FormatError):
                ds[row]


def test_real_photos_raise_no_alarm(public_data):
    ds = bw.open(public_data / "photos", on_error="skip")
    assert len(ds) > 0
    assert ds.skipped == []
