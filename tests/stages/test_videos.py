"""`Video` keys, from folders, tables and packed datasets, and the stages that pick their clips."""

import os
import shutil
import tarfile

import numpy as np
import psutil
import pytest
import torch
from torchvision.transforms import v2

import batchwire as bw
from batchwire import stages as S
from tests.helpers import ROOT, assert_same_batches, pack
from tests.videos import moving_frames, plain_decode, write_video

LENGTHS = {"jump/a.mp4": 20, "jump/deep/b.MKV": 3, "run/c.mp4": 13}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("videos")
    for seed, (name, length) in enumerate(LENGTHS.items()):
        write_video(root / name, moving_frames(length, seed=seed), options={"g": "6"})
    return root


@pytest.fixture(scope="module")
def frames(folder):
    return [torch.from_numpy(plain_decode(folder / name)) for name in LENGTHS]


def loaded(data, stages, **options):
    return torch.cat(list(bw.Loader(data, 3, stages=stages, **options)))


def test_class_folders_of_videos_open_with_labels(folder, frames):
    ds = bw.open(folder)
    assert (ds.classes, ds["label"].tolist(), ds.schema["video"].kind) == (["jump", "run"], [0, 0, 1], "video")
    assert [len(video) for video in ds["video"]] == list(LENGTHS.values())
    assert torch.equal(ds[2]["video"][::4], frames[2][::4])
    assert bw.open(folder, classes=["run", "sit", "jump"])["label"].tolist() == [2, 2, 0]
    assert list(bw.open(folder / "run").schema) == ["video"]


def test_a_folder_with_images_too_opens_as_videos_on_request(folder, tmp_path):
    shutil.copytree(folder, tmp_path / "mixed")
    v2.functional.to_pil_image(torch.zeros(3, 8, 8)).save(tmp_path / "mixed" / "run" / "poster.jpg")
    with pytest.warns(UserWarning, match="has no images"):
        assert "image" in bw.open(tmp_path / "mixed").schema
    assert len(bw.open(tmp_path / "mixed", fields={"video": bw.fields.Video()})) == 3


def test_evenly_spaced_frames_are_torchvisions(folder, frames):
    for count in (1, 5, 8):
        expected = torch.stack([v2.UniformTemporalSubsample(count)(video) for video in frames])
        assert torch.equal(loaded(folder, [S.UniformTemporalSubsample(count)])["video"], expected)


def test_a_random_clip_starts_anywhere_that_it_fits_and_a_short_video_is_padded(folder, frames):
    batch, firsts = loaded(folder, [S.RandomClip(4, stride=3)], indices=[1, 2] * 20), set()
    for sample in batch[1::2]:
        (first,) = [at for at in range(13) if torch.equal(frames[2][at : at + 10 : 3], sample["video"])]
        firsts.add(first)
    assert firsts == {0, 1, 2, 3}
    assert not batch["video_is_pad"][1::2].any()
    assert torch.equal(batch["video"][0], frames[1][[0, 2, 2, 2]])
    assert batch["video_is_pad"][0].tolist() == [False, True, True, True]


def test_image_stages_treat_the_clip_as_they_treat_its_pixels(folder):
    stages = [S.RandomResizedCrop(16, keys="video"), S.ColorJitter(0.4, keys="video"), S.Normalize(0.4, 0.2)]
    clips = loaded(folder, [S.UniformTemporalSubsample(5)]).select("video")
    assert torch.equal(
        loaded(folder, [S.UniformTemporalSubsample(5), *stages])["video"], loaded(clips, stages)["video"]
    )


def unchanged(sample, rng):
    return sample


@pytest.mark.parametrize("options", [{"num_workers": 3}, {"processes": 1}])
def test_clips_have_the_same_bits_on_threads_and_in_processes(folder, tmp_path, options):
    stages, rows = [S.RandomClip(4), S.RandomCrop(20), S.PerSample(unchanged)], [0, 1, 2] * 4
    expected = list(bw.Loader(folder, 4, True, stages=stages, indices=rows, num_workers=0))
    assert_same_batches(
        list(bw.Loader(pack(tmp_path, folder), 4, True, stages=stages, indices=rows, **options)), expected
    )


@pytest.mark.parametrize("is_read_there", [False, True])
def test_frames_of_videos_that_are_bytes_pass_a_process_undecoded(folder, tmp_path, is_read_there):
    samples = [{"video": (folder / name).read_bytes(), "label": 0} for name in LENGTHS] * 3
    declared = {"video": bw.fields.Video()}
    data = bw.open(samples, fields=declared) if is_read_there else pack(tmp_path, samples, declared)
    stages = [S.RandomClip(4), S.PerSample(unchanged, keys="label"), S.RandomCrop(20)]
    assert_same_batches([loaded(data, stages, processes=1)], [loaded(data, stages)])


def test_videos_come_from_samples_tables_and_shards(folder, frames, tmp_path):
    paths, declared = [folder / name for name in LENGTHS], {"video": bw.fields.Video()}
    (tmp_path / "list.csv").write_text("\n".join(["video", *map(str, paths)]))
    with tarfile.open(tmp_path / "shard.tar", "w") as shard:
        for row, path in enumerate(paths):
            shard.add(path, f"{row}.video")
    for ds in (
        pack(tmp_path / "inferred", [{"video": path} for path in paths]),
        pack(tmp_path / "bytes", [{"video": path.read_bytes()} for path in paths], declared),
        bw.open([{"video": path} for path in paths]),
        bw.open(tmp_path / "list.csv", fields=declared),
        bw.open(tmp_path / "shard.tar", fields=declared),
    ):
        assert torch.equal(ds[0]["video"][7], frames[0][7])
        expected = torch.stack([video[[0, -1]] for video in frames])
        assert torch.equal(loaded(ds, [S.UniformTemporalSubsample(2)])["video"], expected)


def test_a_function_can_choose_its_own_frames(folder, frames):
    batch = loaded(folder, [S.PerSample(lambda sample, rng: {"last": sample["video"][-1]})])
    assert torch.equal(batch["last"], torch.stack([video[-1] for video in frames]))


def test_the_frozen_dataset_of_videos_opens():
    ds = bw.open(ROOT / "tests" / "frozen" / "dataset-1-video")
    pixels = ds[0]["video"][:].numpy().transpose(0, 2, 3, 1)
    assert np.abs(pixels - moving_frames(9, (16, 16)).astype(int)).mean() < 12


def test_a_bad_file_is_named_and_can_be_left_out(folder, tmp_path):
    shutil.copytree(folder, tmp_path / "bad")
    (tmp_path / "bad" / "run" / "d.mp4").write_bytes((folder / "run" / "c.mp4").read_bytes()[:900])
    for read in lambda root: loaded(root, [S.RandomClip(2)]), lambda root: pack(tmp_path / "packed", root):
        with pytest.raises(bw.FormatError, match=r"sample 3 .*d\.mp4"):
            read(tmp_path / "bad")
    with pytest.warns(UserWarning, match="left out 1 of 4"):
        assert len(bw.open(tmp_path / "bad", on_error="skip")) == 3
    with pytest.raises(bw.SchemaError, match=r"sample 0.*not ndarray"):
        pack(tmp_path / "array", [{"video": moving_frames(2)}], {"video": bw.fields.Video()})


def test_videos_of_several_sizes_need_a_resize(folder, tmp_path):
    data = [{"video": folder / "run" / "c.mp4"}, {"video": write_video(tmp_path / "a.mp4", moving_frames(4, (32, 32)))}]
    with pytest.raises(bw.SchemaError, match=r"sample 1.*Add Resize"):
        loaded(data, [S.RandomClip(2)])
    assert loaded(data, [S.RandomClip(2), S.Resize((8, 8))])["video"].shape == (2, 2, 3, 8, 8)


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([S.Resize(8)], "Put RandomClip or UniformTemporalSubsample first"),
        ([S.RandomClip(2), S.RandomClip(2)], "there is no video key"),
        ([S.RandomClip(2, keys="label")], r'"label" is int64 \[\], but this stage is for'),
        ([S.RandomApply(S.RandomClip(2))], "must apply to every sample"),
    ],
)
def test_a_plan_that_cannot_work_is_refused(folder, stages, message):
    with pytest.raises(bw.PlanError, match=message):
        bw.Loader(folder, 2, stages=stages)


@pytest.mark.skipif(not hasattr(psutil.Process, "num_fds"), reason="counts POSIX descriptors")
def test_memory_and_descriptors_stay_flat_over_2000_files(tmp_path):
    model = write_video(tmp_path / "model.mp4", moving_frames(3, (120, 160)))
    (tmp_path / "many").mkdir()
    for number in range(2000):
        os.link(model, tmp_path / "many" / f"{number}.mp4")
    me, seen = psutil.Process(), []
    for _ in bw.Loader(tmp_path / "many", 20, stages=[S.RandomClip(2), S.Resize((8, 8))], num_workers=2):
        seen.append((me.num_fds(), me.memory_info().rss))
    descriptors, memory = np.array(seen[10:]).T
    assert np.ptp(descriptors) <= 2  # Each worker may be inside a file.
    assert memory[-1] - memory[0] < 30 << 20  # A decoder kept for each file would take 20 times that.


def test_preview_draws_four_frames_of_a_whole_video(folder, frames):
    clips = [
        {"video": video[[0, (len(video) - 1) // 3, (len(video) - 1) * 2 // 3, -1]], "label": label}
        for video, label in zip(frames, [0, 0, 1], strict=True)
    ]
    expected = bw.preview(clips, size=32, classes=["jump", "run"])
    for data in folder, bw.Loader(folder, 3):
        assert np.array_equal(bw.preview(data, size=32), expected)


@pytest.mark.parametrize("name", ["a.mp4", "a.flac", "a.mp3"])
def test_an_empty_file_is_called_so_and_prints_nothing(tmp_path, capfd, name):
    (tmp_path / name).touch()
    with pytest.raises(bw.FormatError, match=f"{name}.*it is empty"):
        bw.open(tmp_path)[0]
    assert not capfd.readouterr().err
