"""Seeded damage to what our own parsers read. Set BATCHWIRE_FUZZ=100 for a run that many times as long."""

import contextlib
import copy
import ctypes
import json
import mmap
import os
import random
import shutil
import sys
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

import batchwire as bw
from batchwire import stages as S
from batchwire.codecs import image_files, jpeg_index, jpeg_tiles
from batchwire.codecs.decode import REGION, decode
from batchwire.codecs.jpeg_header import untagged_size
from batchwire.codecs.jpeg_plain import Crop, decode_crops
from batchwire.data.dataset import source_of
from batchwire.fields.table import layout_of
from batchwire.native.memory import bytes_at
from batchwire.native.refs import IMAGE_REF, TILED, UNCHECKED_JPEG, StoredImage
from tests.helpers import ROOT, encoded, photo

LENGTH = int(os.environ.get("BATCHWIRE_FUZZ", 1))
FROZEN = sorted(path.parent for path in (ROOT / "tests" / "frozen").glob("dataset-*/manifest.json"))
NUMBERS = [0, 1, 2, 3, -1, 255, 256, 2**15, 2**16, 2**31 - 1, 2**31, 2**32, 2**62, 2**63 - 1, -(2**63)]
VALUES = [*NUMBERS, 2**70, 0.5, float("nan"), float("inf"), True, None, "", "\0", "\ud800", [], {}, [[]], [None]]

pytestmark = pytest.mark.timeout(300 * LENGTH)
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="looks at the process's pages")


def places(node):
    for name in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, name
        if isinstance(node[name], dict | list):
            yield from places(node[name])


def mutated(document, rng):
    document = copy.deepcopy(document)
    for _ in range(rng.choice([1, 1, 2])):
        spots = list(places(document))
        (node, name), (other, at) = rng.choices(spots, k=2)
        kin = [one[key] for one, key in spots if key == name]
        match rng.randrange(5):
            case 0:
                del node[name]
            case 1:
                node[name] = copy.deepcopy(other[at])
            case 2:
                node[name] = copy.deepcopy(rng.choice(kin))
            case _:
                node[name] = copy.deepcopy(rng.choice(VALUES))
    return document


def damaged(data, rng, spots):
    """The same length. `spots` are where damage matters most."""
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 6])):
        at = rng.choice(spots) if rng.random() < 0.8 else rng.randrange(len(data))
        width = rng.choice([4, 8])
        at, new = rng.choice(
            [
                (at, bytes([data[at] ^ 1 << rng.randrange(8)])),
                (at, rng.randbytes(rng.randint(1, 3))),
                (at, bytes([0xFF, rng.choice([0xC0, 0xC2, 0xD0, 0xD3, 0xD9, 0xDA, 0xDD])])),
                (at - at % width, (rng.choice(NUMBERS) % 256**width).to_bytes(width, "little")),
            ]
        )
        data[at : at + len(new)] = new[: len(data) - at]
    return bytes(data)


def check_addresses(ds, folder):
    """Bounds checks trust the address and length that an array is made from, so those are checked here."""
    maps = [
        line.split()[0].split("-") for line in Path("/proc/self/maps").read_text().splitlines() if str(folder) in line
    ]
    spans, source = [(int(begin, 16), int(end, 16)) for begin, end in maps], source_of(ds)
    for key, spec in source.specs.items():
        for row in range(len(ds)) if layout_of(spec).is_tensor else ():
            with contextlib.suppress(bw.FormatError):
                ref = source.read_one(row, [key])[key].table[0].item()
                address, size = (ref, 1) if spec.kind == "array" else ref[:2]
                size *= 1 if layout_of(spec).has_size else spec.nbytes
                if spec.kind == "audio":  # Its ref holds the stored samples, or the stored file.
                    stored = ref[-1] if isinstance(ref[-1], np.ndarray) else ref[-1].data
                    address, size = stored.ctypes.data, stored.nbytes
                assert size == 0 or any(begin <= address < address + size <= end for begin, end in spans)


def read_all(folder, rng):
    """How far it got. Any failure must be a FormatError that names a file of the dataset."""
    reached = "nothing"
    try:
        ds = bw.open(folder)
        reached = "opened"
        check_addresses(ds, folder)
        pictures = [key for key, spec in ds.schema.items() if layout_of(spec).has_size]
        key = rng.choice(pictures or list(ds.schema))
        with contextlib.suppress(bw.PlanError):  # For a schema that is possible, but that these stages do not fit.
            list(bw.Loader(ds, 2, keys=[key], stages=[S.RandomResizedCrop(8)], seed=rng.randrange(9), num_workers=0))
            list(bw.Loader(ds, 2, keys=[key for key in ds.schema if key not in pictures], num_workers=0))
        list(ds)
    except bw.FormatError as error:
        if str(folder) not in str(error):
            raise
        return reached
    return "read"


@on_linux
@pytest.mark.parametrize("frozen", FROZEN, ids=lambda path: path.name)
def test_a_damaged_manifest_gives_rows_or_a_format_error(tmp_path, frozen):
    folder, rng, outcomes = shutil.copytree(frozen, tmp_path / "ds"), random.Random(0), set()
    document = json.loads((folder / "manifest.json").read_text())
    document.pop("sha256", None)
    for turn in range(400 * LENGTH):
        text = json.dumps(mutated(document, rng)).encode()
        (folder / "manifest.json").write_bytes(text if turn % 5 else damaged(text, rng, range(len(text))))
        outcomes.add(read_all(folder, rng))
    assert outcomes >= {"nothing", "read"}


@on_linux
@pytest.mark.parametrize("frozen", FROZEN, ids=lambda path: path.name)
def test_a_damaged_part_gives_rows_or_a_format_error(tmp_path, frozen):
    folder, rng, outcomes = shutil.copytree(frozen, tmp_path / "ds"), random.Random(0), set()
    part = min(folder.glob("part-*"))
    data = part.read_bytes()
    words = np.frombuffer(data, "<u4", len(data) // 4)
    spots = (4 * np.flatnonzero((words > 0) & (words <= len(data)))).tolist()  # offsets, lengths and counts
    for _ in range(150 * LENGTH):
        part.unlink()  # It may still be mapped.
        part.write_bytes(damaged(data, rng, spots))
        outcomes.add(read_all(folder, rng))
    # A video is not looked at until its frames are asked for.
    assert outcomes >= ({"nothing", "read"} if "video" in frozen.name else {"nothing", "opened", "read"})


class Fenced:
    """A buffer between two pages that kill whoever touches them, which shows the reads that numba cannot check."""

    def __init__(self, pages):
        self._map = mmap.mmap(-1, (pages + 2) * mmap.PAGESIZE)
        whole = np.frombuffer(self._map, np.uint8)
        self._inside = whole[mmap.PAGESIZE : -mmap.PAGESIZE]
        for page in (whole, whole[-mmap.PAGESIZE :]):
            assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(page.ctypes.data), mmap.PAGESIZE, 0) == 0

    def place(self, data, at_end):
        start = len(self._inside) - len(data) if at_end else 0
        self._inside[start : start + len(data)] = np.frombuffer(data, np.uint8)
        return self._inside.ctypes.data + start


def region_in(height, width, rng):
    top, left = rng.randrange(height), rng.randrange(width)
    return top, left, rng.randint(1, height - top), rng.randint(1, width - left), 0


@on_linux
def test_damaged_tiles_give_pixels_inside_their_buffer_or_a_format_error():
    rng, fences, decoded = random.Random(0), [Fenced(4) for _ in range(3)], 0
    sizes = [(1, 1), (16, 16), (17, 90), (70, 33), (64, 64)]
    jpegs = [
        (jpeg_tiles.encode_tiled(PIL.Image.fromarray(photo(*size)), q).tobytes(), size)
        for size in sizes
        for q in (9, 90)
    ]
    for _ in range(rounds := 3000 * LENGTH):
        refs, regions, channels = [], [], rng.choice([1, 3])
        for fence in fences[: rng.randint(1, 3)]:
            data, size = rng.choice(jpegs)
            if rng.random() < 0.2:  # Another size, which the header agrees with.
                size, at = (rng.randint(1, 99), rng.randint(1, 99)), data.index(b"\xff\xc0") + 5
                data = data[:at] + np.array(size, ">u2").tobytes() + data[at + 4 :]
            if rng.random() < 0.5:
                markers = [at for at, byte in enumerate(data[:-9]) if byte == 0xFF]
                data = damaged(data, rng, [rng.choice(markers) + rng.randrange(9) for _ in range(6)])
            if rng.random() < 0.15:
                data = data[: rng.randrange(len(data))]
            refs.append((fence.place(data, rng.random() < 0.8), len(data), *size, TILED, 1, 0))
            regions.append(region_in(*size, rng))
        regions = np.array(regions, REGION)
        try:
            lines = decode(np.array(refs, IMAGE_REF), regions, channels)
        except bw.FormatError:
            continue
        decoded += 1
        ends = lines.addresses + np.repeat(regions["width"], regions["height"]) * channels
        inside = [(own.ctypes.data <= lines.addresses) & (ends <= own.ctypes.data + own.size) for own in lines.owner]
        assert np.any(inside, axis=0).all()
    assert rounds / 10 < decoded < rounds * 0.9


def plain_jpegs():
    kinds = [{}, {"subsampling": "4:4:4", "optimize": True}, {"mode": "L"}, {"restart_marker_blocks": 2, "quality": 98}]
    return [(encoded(photo(*size), **kind), size) for size in [(1, 1), (17, 90), (70, 33), (64, 64)] for kind in kinds]


@on_linux
def test_a_damaged_jpeg_that_can_be_cropped_has_the_pixels_of_a_whole_decode_which_accepts_it():
    rng, fence, jpegs, cropped = random.Random(0), Fenced(4), plain_jpegs(), 0
    for _ in range(rounds := 6000 * LENGTH):
        data, size = rng.choice(jpegs)
        markers = [at for at, byte in enumerate(data[:-20]) if byte == 0xFF]
        data = damaged(data, rng, [rng.choice(markers) + rng.randrange(20) for _ in range(6)])
        if rng.random() < 0.1:
            data = data[: rng.randrange(len(data))] + rng.choice([b"", b"\xff", b"\xff\xd9"])
        file = bytes_at(fence.place(data, rng.random() < 0.8), len(data))
        image, (top, left, height, width, _) = StoredImage(file, *size, 3, UNCHECKED_JPEG), region_in(*size, rng)
        points = jpeg_index.build(file, rng.choice([1, 5, 99]))
        (pixels,) = decode_crops([Crop(image, points, (top, left, height, width))])
        if pixels is not None:
            whole = image_files.decode_jpeg(image).raw_pixels()
            assert np.array_equal(pixels, whole[top : top + height, left : left + width])
            cropped += 1
    assert rounds / 20 < cropped < rounds * 0.9


@on_linux
def test_any_points_give_a_region_of_the_right_shape_or_none():
    """A forged index can have the right hash."""
    rng, fences, jpegs, cropped = random.Random(0), [Fenced(4), Fenced(1)], plain_jpegs(), 0
    for _ in range(rounds := 6000 * LENGTH):
        (data, size), (other, _) = rng.choices(jpegs, k=2)
        points = jpeg_index.build(np.frombuffer(rng.choice([data, other]), np.uint8).copy(), rng.choice([1, 5, 99]))
        points = rng.choice([points, points[::-1], points[1:], points.repeat(3)]).tobytes()
        points = damaged(points, rng, range(len(points))) if points else points
        if rng.random() < 0.5:
            data = damaged(data, rng, range(len(data)))
        file, points = (
            bytes_at(fence.place(value, rng.random() < 0.8), len(value))
            for fence, value in zip(fences, (data, points), strict=True)
        )
        region = region_in(*size, rng)[:4]
        (pixels,) = decode_crops([Crop(StoredImage(file, *size, 3, UNCHECKED_JPEG), points.view(np.int64), region)])
        assert pixels is None or pixels.shape == (*region[2:], 3)
        cropped += pixels is not None
    assert rounds / 20 < cropped < rounds * 0.9


def test_more_tiles_than_one_jpeg_holds_are_spliced_into_several():
    pixels = np.broadcast_to(np.arange(1024, dtype=np.uint16)[:, None] // 4, (1024, 2016)).astype(np.uint8)
    data = jpeg_tiles.encode_tiled(PIL.Image.fromarray(pixels), 90)
    refs = np.array([(data.ctypes.data, len(data), 1024, 2016, TILED, 1, 0)] * 65, IMAGE_REF)  # 66,560 lines
    lines = decode(refs, np.array([(0, 0, 1024, 2016, 0)] * 65, REGION), 1)
    ends = np.array([ctypes.c_uint8.from_address(address + 2015).value for address in lines.addresses.tolist()])
    assert np.abs(ends.reshape(65, 1024) - pixels[:, -1]).max() <= 2


def test_a_header_that_is_read_without_pillow_has_pillows_size():
    rng, jpegs, compared = random.Random(0), plain_jpegs(), 0
    for _ in range(rounds := 2000 * LENGTH):
        data, _ = rng.choice(jpegs)
        data = damaged(data, rng, [data.index(b"\xff\xc0") + rng.randrange(12), rng.randrange(3, 200)])
        size = untagged_size(data)
        with contextlib.suppress(bw.FormatError):
            assert size in (None, image_files.upright_size(data))
            compared += size is not None
    assert compared > rounds / 10
