"""Frames by number are those of a plain decode from the start, and damage is an error."""

import pickle
import struct

import av
import numpy as np
import pytest
import torch

from batchwire.codecs.video import VideoFile
from batchwire.errors import FormatError
from tests.videos import X265_QUIET, moving_frames, plain_decode, write_video

OPEN_GOP = {"x264-params": "keyint=8:min-keyint=8:bframes=3:b-adapt=0:open-gop=1:scenecut=0"}


def tagged(**tags):
    def prepare(stream):
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)

    return prepare


KINDS = {
    "b-frames.mp4": ("libx264", {"x264-params": "keyint=12:bframes=3:b-adapt=0"}, {}),
    "long-gop.mkv": ("libx264", {"g": "300"}, {}),
    "open-gop.mp4": ("libx264", OPEN_GOP, {}),
    "open-gop.avi": ("libx264", OPEN_GOP, {}),
    "open-gop-hevc.mp4": ("libx265", {"x265-params": f"keyint=8:bframes=3:b-adapt=0:open-gop=1:{X265_QUIET}"}, {}),
    "intra-refresh.mp4": ("libx264", {"x264-params": "keyint=6:intra-refresh=1:bframes=0"}, {}),
    "interlaced.mp4": ("libx264", {"x264-params": "keyint=8:interlaced=1"}, {}),
    "late-start.mp4": ("libx264", {"g": "8"}, {"times": range(70, 100)}),
    "uneven-rate.mp4": ("libx264", {"g": "8"}, {"times": [n * n for n in range(30)]}),
    "edit-list.mp4": ("libx264", {"g": "8"}, {"times": range(-11, 19)}),
    "edit-list-vp9.mp4": ("libvpx-vp9", {"g": "8"}, {"times": range(-11, 19)}),
    "fragmented.mp4": ("libvpx-vp9", {"g": "8"}, {"container": {"movflags": "frag_keyframe"}}),
    "ten-bits.mp4": ("libx264", {"g": "8"}, {"pix_fmt": "yuv420p10le"}),
    "full-range.mp4": ("libx264", {"g": "8"}, {"pix_fmt": "yuvj420p"}),
    "tags-in-container.mkv": ("mpeg4", {"g": "8"}, {"prepare": tagged(color_range=2, colorspace=1)}),
    "grey.mkv": ("ffv1", {}, {"pix_fmt": "gray"}),
    "raw.avi": ("rawvideo", {}, {"pix_fmt": "bgr24"}),
    "xvid.avi": ("mpeg4", {"g": "9", "bf": "2"}, {}),
    "mjpeg.avi": ("mjpeg", {}, {"pix_fmt": "yuvj422p"}),
    "vp8.webm": ("libvpx", {"g": "8", "auto-alt-ref": "1", "lag-in-frames": "8"}, {}),
    "flash.flv": ("libx264", {"g": "8"}, {}),
    "live.mkv": ("libx264", {"g": "8"}, {"container": {"live": "1"}}),
    "turned-left.mp4": ("libx264", {"g": "8"}, {"prepare": lambda stream: stream.set_display_rotation(90)}),
    "turned-right.mp4": ("libx264", {"g": "8"}, {"prepare": lambda stream: stream.set_display_rotation(-90)}),
    "upside-down.mp4": ("libx264", {"g": "8"}, {"prepare": lambda stream: stream.set_display_rotation(180)}),
}
PUBLIC = [
    "av1_video.mkv",
    "bt601_full_range.mp4",
    "h264_10bits.mp4",
    "h265_video.mp4",
    "nasa_13013.mp4",
    "nasa_13013_rotated.mp4",
    "test_non_zero_start.mp4",
    "testsrc2_odd_height_and_width_vp9.mp4",
]


def check_random_order(video, expected):
    assert len(video) == len(expected)
    order = np.random.default_rng(0).permutation(len(expected))
    for number in [len(expected) - 1, 0, *order[:30]]:
        assert np.array_equal(video[number], expected[number]), number
    assert np.array_equal(video[order], expected[order])


@pytest.mark.parametrize("name", KINDS)
def test_frames_in_random_order_are_those_of_a_plain_decode(tmp_path, name):
    codec, options, more = KINDS[name]
    path = write_video(tmp_path / name, moving_frames(30), codec, options, **more)
    check_random_order(VideoFile(path), plain_decode(path))
    check_random_order(VideoFile(path.read_bytes()), plain_decode(path))


@pytest.mark.parametrize("name", PUBLIC)
def test_public_videos_give_the_frames_of_a_plain_decode(public_data, name):
    path = public_data / "media" / name
    check_random_order(VideoFile(path), plain_decode(path))


def test_a_title_that_is_not_utf_8_does_no_harm(tmp_path):
    path = write_video(
        tmp_path / "a.avi", moving_frames(3), "mpeg4", prepare=lambda s: s.metadata.update(title="Size!")
    )
    assert b"Size!" in path.read_bytes()
    check_random_order(VideoFile(path.read_bytes().replace(b"Size!", "Größe".encode("latin-1"))), plain_decode(path))


@pytest.mark.parametrize("cut", [3, 6])
def test_a_video_that_was_cut_without_encoding_starts_at_its_first_whole_frame(tmp_path, cut):
    whole = write_video(tmp_path / "whole.mkv", moving_frames(30), "libx264", OPEN_GOP)
    with av.open(whole) as source, av.open(tmp_path / "cut.mkv", "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in [packet for packet in source.demux() if packet.size][cut:]:
            packet.stream = stream
            target.mux(packet)
    check_random_order(VideoFile(tmp_path / "cut.mkv"), plain_decode(tmp_path / "cut.mkv"))


@pytest.mark.parametrize("pix_fmt", ["yuv420p", "yuvj420p", "yuv444p10le"])
def test_colours_are_those_that_were_encoded(tmp_path, pix_fmt):
    frames = np.broadcast_to(np.array([[0, 0, 0], [255, 255, 255], [200, 30, 90]], np.uint8), (32, 32, 3, 3))
    frames = np.ascontiguousarray(frames.transpose(2, 0, 1, 3))
    video = VideoFile(write_video(tmp_path / "flat.mp4", frames, options={"qp": "0"}, pix_fmt=pix_fmt))
    assert np.abs(video[:].numpy().transpose(0, 2, 3, 1) - frames.astype(int)).max() <= 3


def test_a_mirrored_video_is_shown_as_a_player_shows_it(tmp_path):
    frames = moving_frames(3)
    plain = VideoFile(write_video(tmp_path / "plain.mp4", frames))
    mirrored = write_video(
        tmp_path / "m.mp4", frames, prepare=lambda stream: stream.set_display_rotation(0, hflip=True)
    )
    assert np.array_equal(VideoFile(mirrored)[:], plain[:].flip(-1))


def test_a_video_is_indexed_like_a_sequence_and_pickles(tmp_path):
    path = write_video(tmp_path / "a.mp4", moving_frames(6))
    video, expected = pickle.loads(pickle.dumps(VideoFile(path))), plain_decode(path)
    assert np.array_equal(video[-1], expected[-1])
    assert np.array_equal(video[::-2], expected[::-2])
    assert video[[]].shape == (0, 3, 48, 64)
    assert np.allclose(video.times, np.arange(6) / 10)
    with pytest.raises(IndexError, match=r"the video has 6 frames.*index 6"):
        video[[0, 6]]


def test_a_mask_picks_the_frames_where_it_is_true(tmp_path):
    path = write_video(tmp_path / "a.mp4", moving_frames(6))
    video, expected = VideoFile(path), plain_decode(path)
    late = video.times > 0.35
    for mask in late, late.numpy(), late.tolist():
        assert np.array_equal(video[mask], expected[4:])
    assert np.array_equal(video[torch.tensor([2])], expected[2:3])
    assert np.array_equal(video[torch.tensor(2)], expected[2])
    for other in (0, 1), [True, False], 0.5:
        with pytest.raises(IndexError):
            video[other]


def test_a_file_that_was_replaced_is_indexed_again(tmp_path):
    assert len(VideoFile(write_video(tmp_path / "a.mp4", moving_frames(6)))) == 6
    path = write_video(tmp_path / "a.mp4", moving_frames(9, seed=1))
    assert np.array_equal(VideoFile(path)[:], plain_decode(path))


@pytest.mark.parametrize(
    ("name", "codec", "container"),
    [
        ("a.mp4", "libx264", None),
        ("a.mp4", "libx264", {"movflags": "faststart"}),
        ("a.mp4", "libvpx-vp9", {"movflags": "faststart"}),
        ("a.mkv", "libx264", None),
        ("a.avi", "mpeg4", None),
    ],
)
def test_a_truncated_file_is_refused_by_name(tmp_path, name, codec, container):
    data = write_video(tmp_path / name, moving_frames(30), codec, container=container).read_bytes()
    for kept in (0, 20, len(data) // 2, len(data) * 9 // 10):
        (tmp_path / name).write_bytes(data[:kept])
        with pytest.raises(FormatError, match=name):
            len(VideoFile(tmp_path / name))


@pytest.mark.parametrize(
    ("codec", "options", "kept"),
    [
        ("libx264", {"g": "10"}, 0),
        ("libx264", {"x264-params": "keyint=10:bframes=3:b-adapt=0:cabac=0:scenecut=0"}, 12),
        ("libx265", {"x265-params": f"keyint=10:{X265_QUIET}"}, 0),
        ("libvpx-vp9", {"g": "10"}, 0),
        ("mpeg4", {"g": "10"}, 12),
    ],
)
def test_a_packet_that_was_wiped_gives_an_error_and_never_another_frame(tmp_path, codec, options, kept):
    path = write_video(tmp_path / "a.mp4", moving_frames(30), codec, options)
    expected, data = plain_decode(path), bytearray(path.read_bytes())
    with av.open(path) as container:
        packet = list(container.demux())[11]
    data[packet.pos + kept : packet.pos + packet.size] = bytes(packet.size - kept)
    (tmp_path / "damaged.mp4").write_bytes(data)
    video, errors = VideoFile(tmp_path / "damaged.mp4"), []
    for number in np.random.default_rng(0).permutation(30):
        try:
            assert np.array_equal(video[number], expected[number])
        except FormatError as error:
            errors.append(str(error))
    assert 0 < len(errors) < 20
    assert all("damaged.mp4" in error for error in errors)


def test_a_video_past_the_limit_on_pixels_is_refused(tmp_path):
    path = write_video(tmp_path / "a.mov", moving_frames(1), "rawvideo", pix_fmt="rgb24")
    data = path.read_bytes()
    at = data.rindex(struct.pack(">HH", 64, 48))
    path.write_bytes(data[:at] + struct.pack(">HH", 30_000, 30_000) + data[at + 4 :])
    with pytest.raises(FormatError, match=r"a\.mov.*limit is 268,435,456"):
        len(VideoFile(path))


def test_a_playlist_does_not_lead_to_other_files(tmp_path):
    write_video(tmp_path / "other.mp4", moving_frames(3))
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(FormatError, match=r"list\.mp4.*not in an MP4"):
        len(VideoFile(tmp_path / "list.mp4"))
