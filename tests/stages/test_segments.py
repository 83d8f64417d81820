import pyarrow as pa
import pytest
import torch

import batchwire as bw
from batchwire import fields
from batchwire import stages as S
from batchwire.errors import PlanError, SchemaError
from tests.helpers import assert_same_batches, pack
from tests.sounds import encoded, noise


def counting(lengths):
    rows = [list(range(length)) for length in lengths]
    table = pa.table({"ids": rows, "pairs": [[[n, -n] for n in row] for row in rows]})
    return bw.open(table, fields={"ids": fields.Ragged(pad_value=-1), "pairs": fields.Ragged()})


@pytest.fixture(scope="module")
def sounds(tmp_path_factory):
    formats = ["wav", "flac", "mp3"] * 2
    files = [encoded(noise(2500 * row + 900, 2, row), 22_050, format) for row, format in enumerate(formats)]
    values = [*files, noise(5000) / 32768]
    return pack(tmp_path_factory.mktemp("sounds"), [{"audio": one} for one in values], {"audio": fields.Audio(8000, 1)})


def test_the_centre_is_kept_and_shorter_values_are_padded():
    (batch,) = bw.Loader(counting([7, 8, 3, 2, 0]), 5, stages=[S.CenterSegment(3)])
    assert batch["ids"].tolist() == [[2, 3, 4], [2, 3, 4], [0, 1, 2], [0, 1, -1], [-1, -1, -1]]
    assert batch["ids_length"].tolist() == [3, 3, 3, 2, 0]
    assert bw.Loader(counting([1, 2]), 2, stages=[S.CenterSegment(4)]).peek()["ids"].shape == (2, 4)


def test_every_start_is_as_likely_and_keys_share_it():
    (batch,) = bw.Loader(counting([7] * 2000), 2000, stages=[S.RandomSegment(4)])
    starts = batch["ids"][:, 0]
    assert torch.equal(batch["ids"], starts[:, None] + torch.arange(4))
    assert torch.equal(batch["pairs"][..., 1], -batch["ids"])
    assert torch.bincount(starts).tolist() == pytest.approx([500] * 4, abs=70)


def test_keys_of_unlike_lengths_are_refused():
    ds = bw.open(pa.table({"a": [[1], [1, 2]], "b": [[1], [1, 2, 3]]}))
    with pytest.raises(SchemaError, match=r'sample 1.*"b" has 3 items but "a" has 2'):
        list(bw.Loader(ds, 2, stages=[S.RandomSegment(2)]))
    (batch,) = bw.Loader(ds, 2, stages=[S.CenterSegment(1, keys="b")])
    assert (batch["a"].shape, batch["b"].tolist()) == ((2, 2), [[1], [2]])


def test_a_segment_of_audio_is_that_of_its_decoded_samples(sounds):
    ragged = bw.open([{"audio": row["audio"].clone()} for row in sounds], fields={"audio": fields.Ragged()})
    for stages in ([S.RandomSegment(2000)], [S.RandomSegment(3000), S.CenterSegment(500)]):
        got, wanted = (bw.Loader(ds, 7, stages=stages, seed=3).peek() for ds in (sounds, ragged))
        torch.testing.assert_close(got.to_dict(), wanted.to_dict(), rtol=0, atol=1e-6)
    assert bw.Loader(sounds, 7, stages=[S.CenterSegment(seconds=0.25)]).peek()["audio"].shape == (7, 2000, 1)


def test_batches_are_the_same_at_any_number_of_workers_and_after_a_resume(sounds):
    def loader(workers):
        return bw.Loader(sounds, 2, True, stages=[S.RandomSegment(1000)], seed=1, num_workers=workers)

    wanted, first, resumed = list(loader(0)), loader(2), loader(1)
    assert_same_batches(list(loader(3)), wanted)
    next(iter(first))
    resumed.load_state_dict(first.state_dict())
    assert_same_batches(list(resumed), wanted[1:])


def louder(sample, random):
    return {"audio": sample["audio"][:, 0] * 2}


@pytest.mark.parametrize("processes", [0, 1])
def test_a_function_gets_the_segment(sounds, processes):
    wanted = bw.Loader(sounds, 7, stages=[S.CenterSegment(400)]).peek()["audio"][..., 0] * 2
    for stages in ([S.CenterSegment(400), S.PerSample(louder)], [S.PerSample(louder), S.CenterSegment(400)]):
        (batch,) = bw.Loader(sounds, 7, stages=stages, processes=processes)
        torch.testing.assert_close(batch["audio"], wanted, rtol=0, atol=1e-6)


def bands(sample, rng):
    samples = sample["audio"][:, 0]
    return {"audio": torch.fft.rfft(samples.unfold(0, 100, 100)).abs()}


def test_a_spectrogram_has_neither_the_length_nor_the_rate_of_its_sound(sounds):
    (batch,) = bw.Loader(sounds, 7, stages=[S.CenterSegment(400), S.PerSample(bands)])
    assert batch["audio"].shape == (7, 4, 51)
    assert batch["audio_length"].tolist() == [3] + [4] * 6
    with pytest.raises(PlanError, match="no sample rate"):
        bw.Loader(sounds, 7, stages=[S.PerSample(bands), S.CenterSegment(seconds=0.1)])


def test_a_function_that_lengthens_a_segment_is_told_to_declare_its_field():
    def ended(sample, rng):
        return {"ids": [*sample["ids"].tolist(), 99]}

    def batch(**fields):
        return bw.Loader(counting([5]), stages=[S.CenterSegment(3), S.PerSample(ended, fields=fields)]).peek()

    with pytest.raises(SchemaError, match=r"4 items, but is padded to a length of 3.*fields="):
        batch()
    assert batch(ids=fields.Ragged(length=4))["ids"].tolist() == [[1, 2, 3, 99]]


def test_a_kernel_changes_a_copy(sounds):
    def negate(samples, rng):
        samples *= -1

    wanted = sounds["audio"]
    (batch,) = bw.Loader(sounds, 7, stages=[S.Kernel(negate, keys="audio")], dtype=torch.float64)
    assert torch.equal(batch["audio"], -wanted.double())
    assert torch.equal(sounds["audio"], wanted)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: S.RandomSegment(), "either length or seconds"),
        (lambda: S.RandomSegment(0), "at least 1"),
        (lambda: S.RandomSegment(seconds=1), "no sample rate"),
        (lambda: S.RandomApply([S.RandomSegment(2)]), "every sample"),
    ],
)
def test_impossible_segments_are_refused(make, message):
    with pytest.raises(PlanError, match=message):
        bw.Loader(counting([3, 4]), 2, stages=[make()])


def test_only_ragged_keys_have_segments():
    for keys, message in (None, "no audio or ragged key"), ("x", "Declare it as fields.Ragged"):
        with pytest.raises(PlanError, match=message):
            bw.Loader({"x": torch.zeros(2, 9)}, 2, stages=[S.CenterSegment(2, keys=keys)])


@pytest.mark.parametrize("order", ["n", "ns", "sn"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_audio_is_normalised_and_its_padding_is_not(sounds, order, dtype):
    stages = {"n": S.Normalize(0.25, 0.5, dtype=dtype, keys="audio"), "s": S.CenterSegment(1500)}
    (plain,) = bw.Loader(sounds, 7, stages=[stages["s"]] if "s" in order else [])
    (batch,) = bw.Loader(sounds, 7, stages=[stages[name] for name in order])
    is_sound = torch.arange(plain["audio"].shape[1]) < plain["audio_length"][:, None]
    assert not is_sound.all()
    torch.testing.assert_close(batch["audio"], ((plain["audio"] - 0.25) / 0.5 * is_sound[..., None]).to(dtype))
