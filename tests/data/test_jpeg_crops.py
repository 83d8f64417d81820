"""A region that is cut from a JPEG before it is decoded has the very pixels that Pillow gives for the whole file."""

import io
import random

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import simplejpeg

from batchwire.codecs import image_files, jpeg_index
from batchwire.codecs.jpeg_plain import Crop, decode_crops
from batchwire.codecs.jpeg_splice import CUT, splice
from batchwire.native.words import xxh64
from tests.helpers import encoded, photo


def pillows(data):
    return np.array(PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(data))).convert("RGB"))


def opened(data):
    image = image_files.read_file(data, 3)
    return image._replace(data=image.data.copy())


def regions_in(height, width, rng, count):
    """The whole, each corner's pixel, and random regions."""
    yield 0, 0, height, width
    yield from ((top, left, 1, 1) for top in (0, height - 1) for left in (0, width - 1))
    for _ in range(count):
        top, left = rng.randrange(height), rng.randrange(width)
        yield top, left, rng.randint(1, height - top), rng.randint(1, width - left)


def assert_crops_are_exact(data, most_points, rng, count=8):
    image, whole = opened(data), pillows(data)
    points = jpeg_index.build(image.data, most_points)
    assert 0 < len(points) <= most_points
    regions = list(regions_in(image.height, image.width, rng, count))
    for region, pixels in zip(regions, decode_crops([Crop(image, points, each) for each in regions]), strict=True):
        top, left, height, width = region
        assert np.array_equal(pixels, whole[top:, left:][:height, :width]), region


def noise(height, width):
    """Black and white blocks with saturated noise in some, for the largest differences and the longest codes."""
    rng = np.random.default_rng(height * width)
    blocks = rng.integers(0, 2, (height // 8 + 1, width // 8 + 1, 4)).repeat(8, 0).repeat(8, 1)[:height, :width]
    return (255 * np.where(blocks[:, :, 3:], rng.integers(0, 2, (height, width, 3)), blocks[:, :, :3])).astype(np.uint8)


def ramp(height, width):
    """Its differences are all small, so an optimised table lacks the codes that join the rows of a crop."""
    return np.broadcast_to(np.linspace(0, 255, width).astype(np.uint8)[:, None], (height, width, 3)).copy()


SIZES = [(1, 1), (2, 5), (8, 8), (16, 32), (17, 33), (18, 34), (35, 19), (36, 20), (37, 21), (3, 200), (75, 131)]
TABLES = {
    "standard": {},
    "optimised": {"optimize": True},
    "finest": {"quality": 100, "optimize": True},
    "finest, standard": {"quality": 100},
    "coarsest": {"quality": 1, "optimize": True},
    "16-bit": {"qtables": [[300] * 64, [400] * 64]},
    "a restart for each row": {"restart_marker_rows": 1, "optimize": True},
    "a restart for each MCU": {"restart_marker_blocks": 1},
    "restarts across rows": {"restart_marker_blocks": 7, "quality": 100},
}
SAMPLINGS = {
    **{name: {"subsampling": name} for name in ("4:4:4", "4:2:2", "4:2:0")},
    "grey": {"mode": "L"},
    "grey, declared as 2x2": {"mode": "L", "subsampling": "4:2:0"},
    "RGB": {"keep_rgb": True},
}


@pytest.mark.parametrize("tables", TABLES.values(), ids=TABLES)
@pytest.mark.parametrize("sampling", SAMPLINGS.values(), ids=SAMPLINGS)
def test_crops_of_every_sampling_size_and_kind_of_table_are_exact(sampling, tables):
    rng = random.Random(0)
    for size in SIZES:
        for make in (photo, noise, ramp):
            assert_crops_are_exact(encoded(make(*size), **sampling, **tables), rng.choice([1, 4, 30, 999]), rng, 5)


@pytest.mark.parametrize("sampling", ["440", "411"])
def test_crops_of_samplings_that_pillow_cannot_write_are_exact(sampling):
    rng = random.Random(0)
    for size in SIZES:
        for make in (photo, noise):
            assert_crops_are_exact(simplejpeg.encode_jpeg(make(*size), 90, colorsubsampling=sampling), 9, rng)


def test_each_edge_of_a_crop_is_exact_at_every_pixel():
    for side in range(33, 39):
        image = opened(data := encoded(noise(side, side), subsampling="4:2:0"))
        points, whole = jpeg_index.build(image.data, 3), pillows(data)
        for at in range(side):
            assert np.array_equal(*decode_crops([Crop(image, points, (at, at, 1, 1))]), whole[at, at][None, None]), at


@pytest.mark.parametrize("orientation", range(1, 9))
def test_crops_of_a_turned_photo_are_exact(orientation):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    assert_crops_are_exact(encoded(photo(75, 131), exif=exif), 10, random.Random(0), 20)


def test_crops_of_real_photos_are_exact(public_data):
    rng, paths = random.Random(0), [*(public_data / "photos").glob("*/*"), *(public_data / "exif").glob("*.jpg")]
    assert len(paths) >= 200
    for path in sorted(paths):
        assert_crops_are_exact(path.read_bytes(), path.stat().st_size // 200, rng, 3)


def test_only_the_mcus_under_a_crop_are_left_to_decode():
    image = opened(encoded(photo(300, 400), subsampling="4:2:0"))
    points = jpeg_index.build(image.data, 20)
    cut = (*image.ref()[:2], points.ctypes.data, len(points), 300, 400, 100, 200, 40, 20)
    jpegs, [(start, end, pixel_bytes, top, left)] = splice(np.array([cut], CUT))
    assert (simplejpeg.decode_jpeg_header(jpegs[start:end])[:2], pixel_bytes, top, left) == ((48, 32), 4608, 4, 8)


WHOLE = encoded(photo(75, 131))
ODD = {
    "progressive": encoded(photo(75, 131), progressive=True),
    "CMYK": encoded(photo(75, 131), mode="CMYK"),
    "no end marker": WHOLE[:-2],
    "stray bytes at the end": WHOLE[:-2] + b"stray" + WHOLE[-2:],
    "a last byte is lost": WHOLE[:-3] + WHOLE[-2:],
    "a wrong restart marker": encoded(photo(75, 131), restart_marker_rows=1).replace(b"\xff\xd1", b"\xff\xd2"),
    "no Huffman tables": WHOLE[: WHOLE.index(b"\xff\xc4")] + WHOLE[WHOLE.index(b"\xff\xda") :],
}


@pytest.mark.parametrize("data", ODD.values(), ids=ODD)
def test_an_odd_or_damaged_file_gets_no_index(data):
    assert len(jpeg_index.build(np.frombuffer(data, np.uint8).copy(), 20)) == 0


def test_the_hash_is_xxh64():
    xxhash, data = pytest.importorskip("xxhash"), np.random.default_rng(0).integers(256, size=200, dtype=np.uint8)
    for length in range(len(data)):
        assert xxh64(data[:length], -length) % 2**64 == xxhash.xxh64_intdigest(data[:length].data, -length % 2**64)
