import io
import pickle
import struct
import sys
import tarfile
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import scipy.io.wavfile
import scipy.signal
import torch

import batchwire as bw
from batchwire import fields
from batchwire import stages as S
from batchwire.codecs import audio, audio_files
from batchwire.errors import FormatError, SchemaError
from tests import helpers
from tests.helpers import pack
from tests.sounds import encoded, noise, plain_decode, wav

FORMATS = ["wav", "flac", "mp3"]


def opened(files, field=None, **options):
    return bw.open(pa.table({"audio": files}), fields={"audio": field or fields.Audio()}, **options)


def read(data, *arguments):
    return opened([data], fields.Audio(*arguments))[0]["audio"].numpy()


def assert_spans_match(data, rate, tries=12):
    file, whole = audio_files.probe(data), plain_decode(data, rate)
    rate, random = rate or file.rate, np.random.default_rng(0)
    assert audio.resampled_length(file.length, file.rate, rate) - len(whole) in (0, rate != file.rate)
    for start in [0, 1, len(whole) - 1, len(whole) - 700, *random.integers(len(whole), size=tries).tolist()]:
        count = min(int(random.integers(1, 3000)), len(whole) - start)
        got = audio.decode(file, rate, file.channels, start, count)
        np.testing.assert_allclose(got, whole[start : start + count], rtol=0, atol=0 if rate == file.rate else 1e-6)


@pytest.mark.parametrize("format", ["wav", "flac"])
def test_lossless_files_give_their_samples(format):
    samples = noise(10_001, 2)
    data = wav(samples, 22_050) if format == "wav" else encoded(samples, 22_050, format)
    assert str(opened([data]).schema["audio"]) == "audio float32 [?, 2]"
    np.testing.assert_array_equal(read(data), samples / 32768)


@pytest.mark.parametrize(
    ("dtype", "scale", "zero"), [("u1", 128, 128), ("i2", 2**15, 0), ("i4", 2**31, 0), ("f4", 1, 0), ("f8", 1, 0)]
)
def test_every_depth_of_wav_runs_from_minus_one_to_one(dtype, scale, zero):
    stored = (np.random.default_rng(0).uniform(-1, 0.99, (500, 6)) * scale + zero).astype(dtype)
    scipy.io.wavfile.write(file := io.BytesIO(), 8000, stored)
    np.testing.assert_allclose(read(file.getvalue()), (stored.astype(float) - zero) / scale, rtol=0, atol=1e-7)


@pytest.mark.parametrize("rate", [None, 16_000, 48_000])
@pytest.mark.parametrize(
    ("format", "stored_rate", "options"),
    [
        ("wav", 44_100, {}),
        ("wav", 22_051, {"codec": "pcm_s24le", "rf64": "always"}),
        ("wav", 8000, {"codec": "pcm_mulaw"}),
        ("flac", 44_100, {}),
        ("mp3", 44_100, {}),
        ("mp3", 44_100, {"write_xing": "0", "bit_rate": 32_000}),
        ("mp3", 22_050, {"bit_rate": 8_000}),
    ],
)
def test_any_span_equals_that_of_a_plain_decode(format, stored_rate, options, rate):
    assert_spans_match(encoded(noise(150_001, 2), stored_rate, format, **options), rate, tries=6)


@pytest.mark.parametrize("name", ["nasa_13013.mp4.audio.mp3", "sine_mono_s16.wav", "sine_mono_s32_8000.wav"])
@pytest.mark.parametrize("rate", [None, 11_025])
def test_real_files_equal_a_plain_decode(public_data, name, rate):
    data = (public_data / "media" / name).read_bytes()
    np.testing.assert_allclose(read(data, rate), plain_decode(data, rate), rtol=0, atol=1e-6)
    assert_spans_match(data, rate)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("length", [1, 50, 1500, 9000])
def test_short_files_keep_their_length(format, length):
    data = encoded(noise(length), 16_000, format)
    np.testing.assert_array_equal(read(data), plain_decode(data))
    assert len(read(data, 44_100)) == np.ceil(len(read(data)) * 44_100 / 16_000)


def test_a_wav_without_samples_is_empty():
    assert read(wav(noise(0), 8000), 16_000, 2).shape == (0, 2)


def test_resampling_agrees_with_scipy():
    tone = np.sin(2 * np.pi * 440 * np.arange(44_100) / 44_100)[:, None] * 0.5
    got = read(wav((tone * 32768).astype(np.int16), 44_100), 16_000)
    np.testing.assert_allclose(got[50:-50], scipy.signal.resample_poly(tone, 160, 441)[50:-50], atol=2e-3)


def test_channels_are_averaged_or_repeated():
    stereo, mono = noise(300, 2), noise(300)
    np.testing.assert_array_equal(read(wav(stereo, 8000), None, 1), (stereo / 32768).mean(1, keepdims=True))
    np.testing.assert_array_equal(read(wav(mono, 8000), None, 2), np.tile(mono / 32768, 2))
    with pytest.raises(SchemaError, match=r"6 channels.*channels=1 or 6"):
        read(wav(noise(300, 6), 8000), None, 2)


def test_an_undeclared_rate_is_never_changed():
    ds = opened([wav(noise(100), 8000), wav(noise(100), 16_000)])
    with pytest.raises(SchemaError, match=r"sample 1.*16,000 Hz.*fields.Audio\(8000, channels=1\)"):
        ds[1]


@pytest.mark.parametrize("format", FORMATS)
def test_a_segment_decodes_little_of_its_file(format, monkeypatch):
    ds, decoded = opened([encoded(noise(400_000), 16_000, format)]), []
    place = audio_files._Reader.place
    monkeypatch.setattr(
        audio_files._Reader, "place", lambda self, it: decoded.append(getattr(it, "samples", 0)) or place(self, it)
    )
    (batch,) = bw.Loader(ds, 1, stages=[S.CenterSegment(1000)])
    assert batch["audio"].shape == (1, 1000, 1)
    assert 1000 <= sum(decoded) < 40_000


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("share", [0, 0.0002, 0.5, 0.97])
def test_a_truncated_file_is_refused(format, share):
    data = encoded(noise(60_000), 16_000, format)
    with pytest.raises(FormatError, match=r"truncated|not a readable|damaged|not PCM"):
        audio_files.probe(data[: int(len(data) * share)])


def test_files_as_people_save_them_are_no_false_alarm():
    samples = noise(20_000)
    data, mp3 = wav(samples, 8000), encoded(samples, 8000, "mp3", bit_rate=64_000)
    for size in (0, 0x7FFFF000, 0xFFFFFFFF):  # As programs write to a pipe.
        np.testing.assert_array_equal(read(data[:40] + struct.pack("<I", size) + data[44:]), samples / 32768)
    np.testing.assert_array_equal(read(data + b"LIST\4\0\0\0INFO"), samples / 32768)
    flac = encoded(samples, 8000, "flac")
    np.testing.assert_array_equal(read(flac[:22] + bytes(4) + flac[26:]), samples / 32768)  # It declares no length.
    for tail in (b"TAG" + bytes(125), bytes(300), b"LYRICSBEGIN" * 9):
        np.testing.assert_array_equal(read(mp3 + tail), plain_decode(mp3))
    # These make the file seem longer than it is, since no header tells its length or FFmpeg distrusts that.
    slow, fast = (
        encoded(samples, 8000, "mp3", bit_rate=rate, write_xing="0", id3v2_version="0") for rate in (8000, 64_000)
    )
    for data in (slow + fast, mp3 + bytes(9000), b"ID3\4\0\0\0\0\1\0" + bytes(128) + slow + bytes(900) + fast):
        assert len(read(data)) >= len(samples)


def test_a_title_that_is_not_utf_8_does_no_harm():
    samples = noise(100)
    data, title = wav(samples, 8000), b"LIST\x12\0\0\0INFOINAM\6\0\0\0" + "Größe\0".encode("latin-1")
    np.testing.assert_array_equal(read(data[:36] + title + data[36:]), samples / 32768)


def damaged_flac():
    data = bytearray(encoded(noise(90_000), 16_000, "flac"))
    data[len(data) // 2] ^= 0x10
    return bytes(data)


def test_damage_in_the_middle_names_its_sample(tmp_path):
    files = [encoded(noise(900), 16_000, "flac"), damaged_flac()]
    with pytest.raises(FormatError, match=r'sample 1.*"audio".*damaged'):
        list(bw.Loader(opened(files), 2))
    with pytest.raises(ValueError, match=r"sample 1.*damaged"):
        pack(tmp_path / "packed", opened(files))
    with pytest.warns(UserWarning, match="left out 1 of 2"):
        assert len(opened(files, on_error="skip")) == 1


def test_truncated_bytes_in_a_table_name_their_sample():
    data = wav(noise(100), 8000)
    with pytest.raises(FormatError, match=r"sample 1.*truncated"):
        list(bw.Loader(opened([data, data[:-9]]), 2))


def test_a_stream_gives_segments():
    def samples():
        return ({"audio": wav(noise(90, seed=row), 8000)} for row in range(3))

    (batch,) = bw.Loader(bw.stream(samples, fields={"audio": fields.Audio()}), 3, stages=[S.CenterSegment(10)])
    np.testing.assert_array_equal(batch["audio"], [noise(90, seed=row)[40:50] / 32768 for row in range(3)])


def test_other_formats_are_refused(tmp_path):
    (tmp_path / "a.wav").write_bytes(wav(noise(100), 8000))
    playlist = f"ffconcat version 1.0\nfile '{tmp_path / 'a.wav'}'\n".encode()
    for data in (playlist, b"<html>404</html>", encoded(noise(9000), 48_000, "ogg", "libopus")):
        with pytest.raises(SchemaError, match="not a readable WAV, FLAC or MP3"):
            read(data)
    with pytest.raises(SchemaError, match="not PCM"):
        read(encoded(noise(9000), 8000, "wav", "adpcm_ms"))


def test_sound_past_the_limits_is_refused_before_it_is_decoded():
    with pytest.raises(SchemaError, match="limits are"):
        read(wav(noise(100), 1))
    ds = opened([wav(noise(8000), 1000)], fields.Audio(768_000, 64))
    tracemalloc.start()
    with pytest.raises(FormatError, match=r"decoded at once.*RandomSegment"):
        ds[0]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 24
    assert bw.Loader(ds, 1, stages=[S.CenterSegment(100)]).peek()["audio"].shape == (1, 100, 64)


def test_a_tar_shard_gives_bytes_unless_audio_is_declared(tmp_path):
    files = [encoded(noise(3000 + row, seed=row), 8000, "flac") for row in range(3)]
    with tarfile.open(tmp_path / "a.tar", "w") as shard:
        for row, data in enumerate(files):
            info = tarfile.TarInfo(f"{row}.flac")
            info.size = len(data)
            shard.addfile(info, io.BytesIO(data))
    assert bw.open(tmp_path / "a.tar")["flac"] == files
    ds = pickle.loads(pickle.dumps(bw.open(tmp_path / "a.tar", fields={"flac": fields.Audio(8000, 1)})))
    packed = pack(tmp_path / "packed", tmp_path / "a.tar", {"flac": fields.Audio()})
    for data in (ds, packed):
        (batch,) = bw.Loader(data, 3)
        assert batch["flac_length"].tolist() == data["flac_length"].tolist() == [3000, 3001, 3002]
        assert torch.equal(batch["flac"], data["flac"])
        np.testing.assert_array_equal(batch["flac"][0], np.pad(noise(3000) / 32768, [(0, 2), (0, 0)]))


def test_hugging_face_gives_bytes_unless_audio_is_declared(tmp_path):
    import datasets

    data = wav(noise(400), 8000)
    (tmp_path / "b.wav").write_bytes(data)
    rows = pa.table({"audio": [{"bytes": data, "path": "a.wav"}, {"bytes": None, "path": str(tmp_path / "b.wav")}]})
    info = datasets.DatasetInfo(features=datasets.Features(audio=datasets.Audio(decode=False)))
    table = datasets.Dataset(rows, info)
    assert bw.open(table)["audio"] == [data, data]
    got = bw.open(table, fields={"audio": fields.Audio(16_000)})["audio"]
    np.testing.assert_allclose(got, [plain_decode(data, 16_000)] * 2, atol=1e-6)


def test_a_column_of_paths_gives_its_files(tmp_path):
    (tmp_path / "a.wav").write_bytes(wav(noise(400), 8000))
    (tmp_path / "bad.wav").write_bytes(wav(noise(400), 8000)[:-10])
    (tmp_path / "list.csv").write_text("path,text\na.wav,hello\ngone.wav,bye\nbad.wav,oh\n")
    ds = bw.open(tmp_path / "list.csv", fields={"path": fields.Audio()})
    np.testing.assert_array_equal(ds[0]["path"], noise(400) / 32768)
    with pytest.raises(FormatError, match=r'sample 1.*no file "gone.wav"'):
        ds[1]
    with pytest.raises(FormatError, match=r'sample 2.*bad.wav": it is truncated'):
        ds[2]


def test_a_null_is_an_error_unless_it_is_filled():
    files = [wav(noise(10), 8000), None]
    with pytest.raises(SchemaError, match="is null"):
        opened(files)
    assert opened(files, fill={"audio": []})["audio_length"].tolist() == [10, 0]


def test_a_write_takes_files_and_arrays_and_keeps_files_as_they_are(tmp_path):
    samples = noise(8000, 2)
    floats, mp3 = samples / 32768, encoded(samples, 16_000, "mp3")
    (tmp_path / "a.wav").write_bytes(wav(samples, 8000))
    values = [mp3, tmp_path / "a.wav", floats, torch.tensor(floats[:, 0]), {"array": floats, "sampling_rate": 8000}]
    ds = pack(tmp_path / "one", [{"audio": value} for value in values], {"audio": fields.Audio(16_000, 2)})
    upsampled = plain_decode(wav(samples, 8000), 16_000)
    for row, wanted in enumerate([plain_decode(mp3), upsampled, floats, floats[:, [0, 0]], upsampled]):
        np.testing.assert_allclose(ds[row]["audio"], wanted, rtol=0, atol=1e-6)
    copy = pack(tmp_path / "two", ds)
    assert copy.schema["audio"] == ds.schema["audio"]
    assert torch.equal(copy["audio"], ds["audio"])
    assert mp3 in b"".join(path.read_bytes() for path in (tmp_path / "two").glob("*.arrow"))
    halved = pack(tmp_path / "three", ds, {"audio": fields.Audio(8000, 1)})
    half_of_mp3 = (len(plain_decode(mp3)) + 1) // 2  # Some encoders leave silence in the file.
    assert halved["audio_length"].tolist() == [half_of_mp3, 8000, 4000, 4000, 8000]
    with pytest.raises(SchemaError, match="audio"):
        bw.open([ds, pack(tmp_path / "four", ds, {"audio": fields.Audio(8000, 2)})])


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        (fields.Audio(), np.zeros(9), "does not tell its rate"),
        (fields.Audio(8000), np.zeros(9, np.int16), "Divide"),
        (fields.Audio(8000), np.zeros((2, 900)), "Transpose"),
        (fields.Audio(8000), "a.wav", "pathlib.Path"),
        (fields.Audio(8000, length=5), np.zeros(9), "length is 5"),
    ],
)
def test_values_that_are_no_sound_are_refused(tmp_path, field, value, message):
    with pytest.raises(SchemaError, match=message):
        pack(tmp_path / "packed", [{"audio": value}], {"audio": field})


def test_a_missing_pyav_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ModuleNotFoundError, match='the media extra: pip install "av'):
        read(wav(noise(10), 8000))


def test_preview_draws_the_wave():
    ds = opened([wav(np.zeros((900, 1), np.int16), 8000), wav(noise(9000) * 3, 8000)])
    for data in (ds, bw.Loader(ds, 2)):
        quiet, loud = (np.asarray(bw.preview(data, rows=[row])).astype(int) for row in range(2))
        blue = [int((pixels[..., 2] > pixels[..., 0] + 100).sum()) for pixels in (quiet, loud)]
        assert blue[1] > 10 * max(blue[0], 100)


def folder_of_sounds(root):
    """Returns the files in the order of their rows."""
    files = {"bird/1.wav": wav(noise(4000, 2), 22_050), "frog/deep/2.MP3": encoded(noise(5000), 8000, "mp3")}
    files["frog/deep/3.wav"] = encoded(noise(900), 16_000, "flac")  # Its name misleads.
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    return list(files.values())


def test_a_folder_gives_audio_and_labels(tmp_path):
    files = folder_of_sounds(tmp_path / "calls")
    ds = bw.open(tmp_path / "calls", fields={"audio": fields.Audio(16_000, 1)})
    for data in (pickle.loads(pickle.dumps(ds)), pack(tmp_path / "packed", ds)):
        assert (data.classes, data["label"].tolist()) == (["bird", "frog"], [0, 1, 1])
        for row, file in zip(data, files, strict=True):
            np.testing.assert_allclose(row["audio"][:, 0], plain_decode(file, 16_000).mean(1), rtol=0, atol=1e-6)
    with pytest.raises(SchemaError, match=r"2\.MP3.*1 channel at 8,000 Hz, but the first is 2 channels"):
        bw.open(tmp_path / "calls")[1]
    (tmp_path / "calls/bird/1.wav").unlink()
    with pytest.raises(FormatError, match=r"1\.wav.*cannot be read"):
        ds[0]


def test_a_folder_with_images_stays_an_image_folder(tmp_path):
    folder_of_sounds(tmp_path)
    for name in ("bird", "frog"):
        (tmp_path / name / "cover.jpg").write_bytes(helpers.encoded(helpers.photo(8, 8)))
    assert list(bw.open(tmp_path).schema) == ["image", "label"]
    assert len(bw.open(tmp_path, fields={"audio": fields.Audio()})) == 3


def test_a_folder_with_metadata_lists_its_sounds(tmp_path):
    data = wav(noise(50), 8000)
    (tmp_path / "a.wav").write_bytes(data)
    (tmp_path / "metadata.csv").write_text("file_name,text\na.wav,hello\n")
    assert bw.open(tmp_path)[0]["audio"].shape == (50, 1)
    assert bw.open(tmp_path, fields={"image": fields.Bytes()})["image"] == [data]


def test_max_tokens_counts_samples():
    ds = opened([wav(noise(length), 8000) for length in (100, 100, 300, 50)], fields.Audio(16_000))
    batches = list(bw.Loader(ds, max_tokens=600))
    assert max(batch["audio"].numel() for batch in batches) == 600
    assert sorted(torch.cat([batch["audio_length"] for batch in batches]).tolist()) == [100, 200, 200, 600]


def test_a_frozen_dataset_still_reads():
    ds = bw.open(Path(__file__).parents[1] / "frozen" / "dataset-audio-1")
    assert dict(ds.schema["audio"].arguments) == {"sample_rate": 8000}
    ramp = np.arange(40)[:, None] / 128
    np.testing.assert_array_equal(ds["audio"], [ramp, ramp, -ramp])
