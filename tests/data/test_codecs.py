"""The loader takes any codec that is in the table, and JPEG segments are found as Pillow finds them."""

import io
from types import SimpleNamespace

import numpy as np
import PIL.Image
import pytest
import torch

import batchwire as bw
from batchwire import stages as S
from batchwire.codecs import decode, jpeg_header, raw
from batchwire.native.refs import RAW
from tests.helpers import encoded, photo


def test_the_loader_decodes_through_a_codec_in_parts_that_fit_what_it_says_they_cost(lossless, monkeypatch):
    calls = []

    def weigh(refs, regions, pixel_bytes, chosen, costs):
        costs[chosen] = regions["height"][chosen] * regions["width"][chosen] * pixel_bytes

    def decode_and_count(refs, regions, pixel_bytes, chosen, lines):
        calls.append(len(chosen))
        return raw.decode(refs, regions, pixel_bytes, chosen, lines)

    loader = bw.Loader(lossless, 5, stages=[S.CenterCrop(8)])
    expected = loader.peek()["image"]
    monkeypatch.setitem(decode._CODECS, RAW, SimpleNamespace(weigh=weigh, decode=decode_and_count))
    monkeypatch.setattr(decode, "_LIMITS", np.full_like(decode._LIMITS, 2 * 8 * 8 * 3))
    assert torch.equal(loader.peek()["image"], expected)
    assert calls == [2, 2, 1]


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 1}])
def test_segments_and_coded_data_make_up_the_whole_file(options):
    data = memoryview(encoded(photo(40, 56), comment=b"\xff\xd9 is no marker here", **options))
    parts, applications = [data[:2]], []
    for marker, start, end in jpeg_header.segments(data):
        parts += [data[start:end], jpeg_header.coded_data(data, end)]
        assert (len(parts[-1]) > 0) == (marker == jpeg_header.SCAN)
        if marker >= jpeg_header.FIRST_APPLICATION:
            applications.append(bytes(data[start + 4 : end]))
    assert b"".join(parts) + b"\xff\xd9" == data
    assert applications == [body for _, body in PIL.Image.open(io.BytesIO(data)).applist]
