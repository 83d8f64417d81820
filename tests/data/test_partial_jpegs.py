import io

import numpy as np
import PIL.Image
import pytest
import torch

import batchwire as bw
from batchwire import stages as S
from batchwire.codecs import image_files
from batchwire.codecs.jpeg_plain import decode_top
from tests.helpers import photo


def jpeg(mode="RGB", **options):
    file = io.BytesIO()
    PIL.Image.fromarray(photo(75, 53, 0)).convert(mode).save(file, "JPEG", **options)
    return file.getvalue()


def pillows(data):
    return np.array(PIL.Image.open(io.BytesIO(data)).convert("RGB"))


@pytest.mark.parametrize(("mode", "subsampling"), [("RGB", "4:2:0"), ("RGB", "4:2:2"), ("RGB", "4:4:4"), ("L", -1)])
def test_any_number_of_lines_has_pillows_pixels_and_the_rest_is_not_decoded(mode, subsampling):
    data = jpeg(mode, subsampling=subsampling, optimize=True, comment="a photo")
    image, whole = image_files.read_file(data, 3), pillows(data)
    for lines in range(1, 58):
        top = decode_top(image, lines).reshape(-1, 53, 3)
        assert len(top) == lines + 2
        assert np.array_equal(top[:lines], whole[:lines])


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}, {"mode": "CMYK"}])
def test_a_crop_of_any_kind_of_jpeg_has_pillows_pixels(options):
    data = jpeg(**options)
    batch = bw.Loader([{"image": data}], stages=[S.CenterCrop(11)]).peek()
    assert torch.equal(batch["image"][0].permute(1, 2, 0), torch.from_numpy(pillows(data)[32:43, 21:32]))


def test_a_file_that_is_cut_off_below_the_crop_is_still_refused():
    with pytest.raises(bw.FormatError, match="truncated"):
        bw.Loader([{"image": jpeg()[:-40]}], stages=[S.CenterCrop(11)]).peek()


def test_a_changed_byte_gives_the_lines_of_a_whole_decode_or_none():
    data, rng, compared = jpeg(), np.random.default_rng(0), 0
    sound = image_files.read_file(data, 3)
    for at in range(len(data)):
        image = sound._replace(data=sound.data.copy())
        image.data[at] = rng.choice([0, 0xFF, 0xD9, rng.integers(256)])
        top = decode_top(image, 20)
        if top is not None:
            try:
                whole = image_files.decode_jpeg(image).data
            except bw.FormatError:
                continue
            assert np.array_equal(top[: 20 * 53 * 3], whole[: 20 * 53 * 3]), at
            compared += 1
    assert compared > len(data) // 4
