import io
import re
import struct
import warnings
import zlib

import numpy as np
import PIL.Image
import PIL.ImageOps
import pyarrow as pa
import pytest
import simplejpeg
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import batchwire as bw
from batchwire import stages as S
from batchwire.codecs.decode import REGION, decode
from batchwire.codecs.jpeg_tiles import encode_tiled
from batchwire.fields import Image
from batchwire.native.memory import bytes_at
from batchwire.native.refs import IMAGE_REF, TILED, StoredImage
from tests.helpers import chw, encoded, pack, photo

PIXELS = photo(70, 90)


def pillow(data, mode="RGB"):
    return chw(PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(data))).convert(mode))


def stored_bytes(folder):
    (part,) = folder.glob("part-*.arrow")
    return [image["bytes"] for image in pa.ipc.open_file(part).read_all()["image"].to_pylist()]


def with_orientation(orientation, format):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    return encoded(PIXELS, format, exif=exif)


FILES = {
    "jpeg": encoded(PIXELS),
    "grey": encoded(PIXELS, mode="L"),
    "cmyk": encoded(PIXELS, mode="CMYK"),
    "progressive": encoded(PIXELS, progressive=True),
    "stray bytes": encoded(PIXELS).replace(b"\xff\xdb", b"\0\0\xff\xdb", 1),
    "png": encoded(PIXELS, "PNG"),
    "palette": encoded(PIXELS, "PNG", "P"),
    "alpha": encoded(PIXELS, "PNG", "RGBA"),
    "ppm": encoded(PIXELS, "PPM"),
    "webp": encoded(PIXELS, "WEBP"),
    "turned png": with_orientation(6, "PNG"),
    "turned tiff": with_orientation(6, "TIFF"),
    **{f"orientation {n}": with_orientation(n, "JPEG") for n in range(1, 9)},
}


@pytest.mark.parametrize("data", FILES.values(), ids=FILES)
def test_a_file_gives_pillows_upright_rgb_pixels_packed_or_in_a_folder(tmp_path, data):
    path = tmp_path / "folder" / "class" / "1.jpg"
    path.parent.mkdir(parents=True)
    path.write_bytes(data)
    sources = [
        pack(tmp_path / "a", [{"image": data}]),
        pack(tmp_path / "b", [{"image": path}]),
        bw.open(path.parents[1]),
    ]
    for ds in sources:
        assert torch.equal(ds[0]["image"], pillow(data))
        assert torch.equal(bw.Loader(ds).peek()["image"][0], pillow(data))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_can_be_left_out_also_from_a_copy(tmp_path, format, orientation):
    ds = pack(tmp_path / "a", [{"image": with_orientation(orientation, format)}], {"image": Image(exif=False)})
    for rows in (ds[:], bw.Loader(ds).peek(), pack(tmp_path / "b", ds)[:]):
        assert torch.equal(rows["image"][0], pillow(encoded(PIXELS, format)))


def test_a_jpeg_keeps_its_bytes_also_when_its_dataset_is_copied(tmp_path):
    ds = pack(tmp_path / "a", [{"image": FILES["jpeg"]}])
    pack(tmp_path / "b", ds)
    assert stored_bytes(tmp_path / "a") == stored_bytes(tmp_path / "b") == [FILES["jpeg"]]


@pytest.mark.parametrize("mode", ["L", "LA", "RGB", "RGBA"])
def test_arrays_tensors_and_pil_images_keep_pixels_and_channels(tmp_path, mode):
    image = PIL.Image.fromarray(PIXELS).convert(mode)
    array = np.array(image)
    values = [image, array, torch.from_numpy(array), chw(array)]
    ds = pack(tmp_path, [{"image": value} for value in values], {"image": Image()})
    assert torch.equal(bw.Loader(ds, 4).peek()["image"], chw(array).expand(4, -1, -1, -1))


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
def test_mode_converts_a_mix(tmp_path, mode):
    images = [PIL.Image.fromarray(PIXELS).convert(given) for given in ("L", "RGB", "P", "CMYK", "1")]
    ds = pack(tmp_path, [{"image": value} for value in [*images, FILES["jpeg"]]], {"image": Image(mode=mode)})
    expected = [chw(image.convert("RGB").convert(mode)) for image in images] + [pillow(FILES["jpeg"], mode)]
    assert torch.equal(ds[:]["image"], torch.stack(expected))


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_re_encoding_gives_a_plain_jpeg_of_the_true_size(tmp_path, mode):
    original = PIL.Image.fromarray(photo(301, 427)).convert(mode)
    ds = pack(tmp_path, [{"image": original}], {"image": Image(max_side=201, quality=95)})
    (data,) = stored_bytes(tmp_path)
    ordinary = encoded(np.array(original.resize((201, 142), PIL.Image.BICUBIC)), quality=95)
    assert torch.equal(pillow(data, mode), pillow(ordinary, mode))
    colorspace = "GRAY" if mode == "L" else mode
    assert torch.equal(ds[0]["image"], chw(simplejpeg.decode_jpeg(ordinary, colorspace, fastupsample=True)))


def test_rows_of_different_sizes_come_as_a_lazy_stack(lossless, photos):
    rows = lossless[[3, 1]]
    assert rows.batch_size == (2,)
    assert torch.equal(rows[0]["image"], chw(photos[3]))
    assert torch.equal(rows[1]["image"], chw(photos[1]))


@pytest.mark.parametrize(
    ("bad", "field", "message"),
    [
        (b"not an image", Image(), "not a readable image"),
        (FILES["jpeg"][:-300], Image(), "truncated"),
        (FILES["png"][:-300], Image(quality=90), "truncated"),
        (encoded(np.zeros((4, 4), np.uint16), "PNG"), Image(), "found uint16 pixels where the field is uint8"),
        (b"P6 1 1 65535 " + bytes(6), Image(), "found uint16 pixels"),
        (PIL.Image.new("F", (4, 4)), Image(), "more than 16 bits"),
        (PIXELS[:, :, 0], Image(), 'mode="RGB"'),
        (PIXELS.astype(np.float32), Image(), "must be uint8"),
        (PIXELS.transpose(2, 0, 1), Image(), "[H, W, C]"),
        (torch.zeros(3, 8, 3, dtype=torch.uint8), Image(), "may be [C, H, W] or [H, W, C]"),
        (PIXELS[:0], Image(), "no pixels"),
        ("photo.jpg", Image(), "pathlib.Path"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_by_sample_and_key(tmp_path, bad, field, message):
    with pytest.raises(bw.SchemaError, match='sample 2: "image": .*' + re.escape(message)):
        pack(tmp_path / "ds", [{"image": value} for value in (PIXELS, PIXELS, bad, PIXELS)], {"image": field})
    assert not list(tmp_path.iterdir())


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(bw.SchemaError, match=r'sample 0: "image": .*gone\.jpg'):
        pack(tmp_path / "ds", [{"image": tmp_path / "gone.jpg"}])


def test_alpha_is_not_dropped_by_re_encoding(tmp_path):
    with pytest.raises(bw.SchemaError, match="no alpha channel"):
        pack(tmp_path, [{"image": PIL.Image.new("RGBA", (4, 4))}], {"image": Image(quality=90)})


@pytest.mark.parametrize("arguments", [{"quality": 0}, {"quality": 0.9}, {"max_side": -1}, {"mode": "rgb"}])
def test_bad_field_arguments_are_refused(arguments):
    with pytest.raises(bw.SchemaError, match=next(iter(arguments))):
        Image(**arguments)


def tiled_image(height, width, quality=90, seed=0):
    data = encode_tiled(PIL.Image.fromarray(photo(height, width, seed)), quality)
    return StoredImage(data, height, width, 3, TILED)


def decoded_regions(images, boxes):
    regions = np.array([(*box, 0) for box in boxes], REGION)
    lines = decode(np.array([image.ref() for image in images], IMAGE_REF), regions, 3)
    for _, _, height, width, line in regions.tolist():
        yield np.stack([bytes_at(at, 3 * width).reshape(width, 3) for at in lines.addresses[line : line + height]])


@st.composite
def crops(draw):
    height, width = draw(st.integers(1, 400)), draw(st.integers(1, 600))
    top, left = draw(st.integers(0, height - 1)), draw(st.integers(0, width - 1))
    box = top, left, draw(st.integers(1, height - top)), draw(st.integers(1, width - left))
    return tiled_image(height, width, draw(st.sampled_from([50, 90, 100])), height), box


@settings(max_examples=60)
@given(st.lists(crops(), min_size=1, max_size=12))
def test_spliced_tiles_give_the_pixels_of_a_whole_decode(cases):
    for (image, (top, left, height, width)), got in zip(cases, decoded_regions(*zip(*cases, strict=True)), strict=True):
        whole = simplejpeg.decode_jpeg(image.data, fastupsample=True)
        np.testing.assert_array_equal(got, whole[top : top + height, left : left + width])


def test_damaged_tiles_raise_or_decode_but_stay_in_bounds():
    image, rng, refused = tiled_image(50, 70), np.random.default_rng(0), 0
    for trial in range(1500):
        data = image.data[: rng.integers(len(image.data))].copy() if trial % 5 == 0 else image.data.copy()
        data[rng.integers(len(data), size=2 if len(data) else 0)] = rng.choice([0, 0xFF, 0xD3, rng.integers(256)])
        try:
            _, got = decoded_regions([image, image._replace(data=data)], [(0, 0, 50, 70), (20, 20, 30, 50)])
            assert got.shape == (30, 50, 3)
        except bw.FormatError:
            refused += 1
    assert refused > 300


def test_a_lost_marker_is_reported_with_its_sample(tmp_path):
    pack(tmp_path, [{"image": photo(64, 64, seed)} for seed in range(6)], {"image": Image(quality=90)})
    (part,) = tmp_path.glob("part-*.arrow")
    victim = stored_bytes(tmp_path)[4]
    part.write_bytes(part.read_bytes().replace(victim, victim.replace(b"\xff\xd1", b"\xff\x00", 1)))
    with pytest.raises(bw.FormatError, match=r'sample 4 \(in .*part-00000.*"image".*marker'):
        list(bw.Loader(tmp_path, 6, stages=[S.Resize((8, 8))]))


def test_real_rotated_photos_come_upright(public_data, tmp_path):
    paths = sorted((public_data / "exif").glob("*.jpg"))
    for name, field in (("kept", Image()), ("fast", Image(max_side=300))):
        ds = pack(tmp_path / name, [{"image": path} for path in paths], {"image": field})
        images = bw.Loader(ds, 3, stages=[S.Resize(100)]).peek()["image"].float()
        assert images.shape == (3, 3, 100, 150)
        assert (images[1:] - images[0]).abs().mean() < 2


def deep_png(pixels):
    """Pillow writes no 16-bit colour. Each line is stored as its difference from the one above."""
    height, width, channels = pixels.shape
    lines = np.diff(pixels.astype(">u2").reshape(height, -1).view(np.uint8), axis=0, prepend=np.uint8(0))
    chunks = [
        b"IHDR" + struct.pack(">IIBB3x", width, height, 16, [0, 4, 2, 6][channels - 1]),
        b"IDAT" + zlib.compress(np.insert(lines, 0, 2, axis=1).tobytes()),
        b"IEND",
    ]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


DEEP = np.random.default_rng(0).integers(65536, size=(5, 7, 4), dtype=np.uint16)


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_a_16_bit_png_keeps_every_bit_and_its_channels(tmp_path, channels):
    pixels = DEEP[:, :, :channels]
    assert torch.equal(pack(tmp_path, [{"image": deep_png(pixels)}])[0]["image"], chw(pixels))


def test_16_bit_grey_comes_from_tiff_pgm_and_pil_in_either_byte_order(tmp_path):
    grey = DEEP[:, :, 0]
    values = [
        encoded(grey, "TIFF"),
        encoded(grey.astype(">u2"), "TIFF"),
        b"P5 7 5 65535 " + grey.astype(">u2").tobytes(),
    ]
    values += [PIL.Image.fromarray(grey), PIL.Image.fromarray(grey.astype(">u2")), grey.astype(">u2")]
    ds = pack(tmp_path, [{"image": value} for value in values], {"image": Image(mode="L")})
    assert torch.equal(ds[:]["image"], chw(grey).expand(6, -1, -1, -1))


@pytest.mark.parametrize("data", [b"P6 1 1 65535 " + bytes(6), b"P5 1 1 1000 " + bytes(2)])
def test_a_deep_file_that_pillow_would_change_is_refused(tmp_path, data):
    with pytest.raises(bw.SchemaError, match="cannot read this PPM file's values exactly"):
        pack(tmp_path, [{"image": data}])


def test_dtype_uint8_keeps_the_high_bytes_and_clips_nothing(tmp_path):
    values = [deep_png(DEEP[:, :, :3]), DEEP[:, :, :3], deep_png(DEEP[:, :, :1]), PIL.Image.fromarray(DEEP[:, :, 0])]
    ds = pack(tmp_path, [{"image": value} for value in values], {"image": Image(mode="RGB", dtype="uint8")})
    high = chw((DEEP // 256).astype(np.uint8))
    assert torch.equal(ds[:]["image"], torch.stack([high[:3]] * 2 + [high[[0, 0, 0]]] * 2))


def test_channels_tells_the_layout_of_a_tensor(tmp_path):
    pixels = torch.arange(6 * 4 * 3, dtype=torch.uint8).view(6, 4, 3)
    ds = pack(
        tmp_path, [{"image": pixels}, {"image": pixels.permute(2, 1, 0).transpose(0, 1)}], {"image": Image(channels=6)}
    )
    assert torch.equal(ds[:]["image"], pixels.expand(2, -1, -1, -1))


def test_a_damaged_file_of_any_format_is_read_or_refused_by_name():
    rng, refused = np.random.default_rng(0), 0
    files = [with_orientation(6, format) for format in ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM")]
    for file in [*files, deep_png(DEEP)]:
        for _ in range(40):
            data = np.frombuffer(file, np.uint8).copy()
            data[rng.integers(200, size=2)] = rng.integers(256, size=2)
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # Pillow's, about what it reads past.
                    assert bw.open([{"image": data.tobytes()}])[0]["image"].ndim == 3
            except (bw.SchemaError, bw.FormatError) as error:
                refused += str(error).startswith("sample 0: ")
    assert refused > 80
