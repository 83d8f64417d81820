"""LeRobot's datasets open as they are, and give LeRobot's samples or an error that names the file and the episode."""

import json
import pickle
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import batchwire as bw
from batchwire import cli
from batchwire import stages as S
from tests.helpers import assert_same_batches, chw, encoded, photo
from tests.recordings import CAMERA, PATHS, TASKS, Recording, write_lines
from tests.videos import moving_frames, plain_decode, write_video


@pytest.fixture(params=PATHS)
def version(request):
    return request.param


@pytest.fixture
def recording(tmp_path, version):
    return Recording(tmp_path / "robot", version)


def loaded(data, **options):
    return torch.cat(list(bw.Loader(data, 4, **options)))


def edit_tables(recording, edit):
    for path in recording.root.glob("data/*/*.parquet"):
        pq.write_table(edit(pq.read_table(path)), path)


def test_version_3_gives_lerobots_own_samples(public_data):
    expected = dict(np.load(public_data / "lerobot" / "v3.0.expected.npz"))
    offsets = {"observation.images.top": [-1, 0], "observation.state": [-1, 0], "action": range(-1, 7)}
    windows, rows = bw.open(public_data / "lerobot" / "v3.0").windows(offsets), expected.pop("rows")
    for batch in windows[rows], loaded(windows, indices=rows):
        assert set(batch.keys()) == set(expected)
        assert list(batch["task"]) == expected["task"].tolist()
        for key in expected.keys() - {"task"}:
            got, wanted = batch[key].numpy(), expected[key]
            assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), key
            if got.dtype == np.uint8:
                assert np.abs(got - wanted.astype(int)).mean((-3, -2, -1)).max() < 1.5, key
            else:
                assert np.array_equal(got, wanted), key


def test_a_real_recording_of_version_2_has_the_frames_of_its_videos(public_data):
    root, camera = public_data / "lerobot" / "v2.1", "observation.images.cam_high"
    ds, frames = bw.open(root), plain_decode(root / "videos" / "chunk-000" / camera / "episode_000001.mp4")
    assert len(ds) == 498
    assert np.array_equal(ds[[497, 221, 300, 301]][camera], frames[[276, 0, 79, 80]])
    assert ds[3]["task"] == "Pick up the yellow bottle on the table."


@pytest.mark.parametrize("name", PATHS)
def test_the_statistics_are_those_that_lerobot_recorded(public_data, name):
    ds = bw.open(public_data / "lerobot" / name)
    actions = ds["action"].double()
    scanned = {"mean": actions.mean(0), "std": actions.std(0, correction=0), "min": actions.amin(0)}
    for what, value in scanned.items():
        torch.testing.assert_close(ds.stats("action")[what], value.float(), atol=1e-3, rtol=0)
    if name == "v3.0":
        recorded = json.loads((public_data / "lerobot" / name / "meta" / "stats.json").read_text())
        for key in ("action", CAMERA, "timestamp"):
            assert torch.equal(ds.stats(key)["std"].flatten(), torch.tensor(recorded[key]["std"]).flatten())
        assert (ds.stats(CAMERA)["mean"].shape, ds.stats("timestamp")["mean"].shape) == ((3,), ())


def test_statistics_of_episodes_are_joined_and_a_selection_has_its_own(tmp_path):
    recording = Recording(tmp_path, "v2.1")
    np.testing.assert_allclose(bw.open(tmp_path).stats("action")["mean"], recording.actions.mean(0), rtol=1e-5)
    told = 10 * recording.actions.astype(float)
    parts = [told[recording.episodes == episode] for episode in range(3)]
    stats = [{what: getattr(part, what)(0).tolist() for what in ("mean", "std", "min", "max")} for part in parts]
    lines = [{"stats": {"action": {**one, "count": [len(part)]}}} for one, part in zip(stats, parts, strict=True)]
    write_lines(tmp_path / "meta" / "episodes_stats.jsonl", lines)
    ds = bw.open(tmp_path)
    for what, value in ds.stats("action").items():
        np.testing.assert_allclose(value, getattr(told, what)(0), rtol=1e-6)
    assert ds.select(slice(5)).stats("action")["max"][0] == 4


def test_rows_have_their_frames_numbers_and_tasks(recording):
    ds = pickle.loads(pickle.dumps(bw.open(recording.root)))
    batch = loaded(ds, shuffle=True)
    rows = batch["index"].numpy()
    assert sorted(rows) == list(range(21))
    assert np.array_equal(batch[CAMERA], recording.frames[rows])
    assert np.array_equal(batch["action"], recording.actions[rows])
    assert list(batch["task"]) == [TASKS[episode % 2] for episode in recording.episodes[rows]]
    assert batch["timestamp"].dtype == torch.float32  # The files have float64.


def test_a_crop_of_a_frame_is_the_crop_of_its_pixels(recording):
    stages = [S.RandomResizedCrop(16, keys=CAMERA), S.RandomHorizontalFlip(keys=CAMERA)]
    pixels = bw.open({CAMERA: torch.from_numpy(recording.frames.transpose(0, 2, 3, 1).copy())})
    assert torch.equal(loaded(recording.root, stages=stages)[CAMERA], loaded(pixels, stages=stages)[CAMERA])


def test_batches_have_the_same_bits_at_any_workers_and_ranks_and_after_a_resume(recording):
    ds = bw.open(recording.root, keys=[CAMERA, "action", "index", "episode_index"])
    windows = ds.windows({CAMERA: [-3, 0], "action": range(4)}, drop_last=1)
    options = {"shuffle": True, "stages": [S.RandomResizedCrop(16), S.ColorJitter(0.3)]}
    expected = list(bw.Loader(windows, 6, num_workers=0, **options))
    assert_same_batches(list(bw.Loader(windows, 6, num_workers=3, **options)), expected)
    ranks = torch.cat([batch for rank in (0, 1) for batch in bw.Loader(windows, 3, shard=(rank, 2), **options)])
    whole = torch.cat(expected)
    assert torch.equal(ranks[CAMERA][ranks["index"].argsort()], whole[CAMERA][whole["index"].argsort()])
    first, resumed = bw.Loader(windows, 6, **options), bw.Loader(windows, 6, **options)
    next(iter(first))
    resumed.load_state_dict(first.state_dict())
    assert_same_batches(list(resumed), expected[1:])


def test_frames_are_written_as_pixels_or_re_encoded(recording, tmp_path):
    assert np.array_equal(bw.write(tmp_path / "raw", recording.root, progress=False)[CAMERA], recording.frames)
    small = bw.write(tmp_path / "jpeg", recording.root, {CAMERA: bw.fields.Image(quality=95)}, progress=False)
    assert 0 < np.abs(small[CAMERA].numpy() - recording.frames.astype(int)).mean() < 6
    assert small["task"] == bw.open(recording.root)["task"]
    assert cli.main(["pack", str(recording.root), str(tmp_path / "cli"), "--max-side", "32"]) == 0
    assert bw.open(tmp_path / "cli").windows({CAMERA: [-1, 0]})[3][CAMERA].shape == (2, 3, 24, 32)


def test_a_camera_of_images_opens_and_its_paths_are_never_followed(recording, tmp_path):
    pixels = photo(20, 30)
    (tmp_path / "outside.png").write_bytes(encoded(pixels, "PNG"))
    kind = pa.struct({"bytes": pa.binary(), "path": pa.string()})

    def add(name, value):
        recording.edit_info(lambda info: info["features"].update({name: {"dtype": "image"}}))
        edit_tables(recording, lambda table: table.append_column(name, pa.array([value] * len(table), kind)))

    add("wrist", {"bytes": encoded(pixels, "PNG"), "path": "frame_000000.png"})
    assert torch.equal(loaded(recording.root)["wrist"][9], chw(pixels))
    add("side", {"bytes": None, "path": str(tmp_path / "outside.png")})
    with pytest.raises(bw.SchemaError, match='"side" has no value'):
        bw.open(recording.root)


def test_a_folder_of_links_opens_as_hugging_faces_cache_has_it(recording, tmp_path):
    shutil.copytree(
        recording.root, tmp_path / "snapshot", copy_function=lambda blob, link: type(tmp_path)(link).symlink_to(blob)
    )
    assert np.array_equal(bw.open(tmp_path / "snapshot")[CAMERA], recording.frames)


def test_a_missing_video_is_named_at_once_and_can_be_left_out(recording):
    recording.video(2).unlink()
    with pytest.raises(bw.FormatError, match=rf"episode 2\b.*{recording.video(2).name}\" is missing"):
        bw.open(recording.root)
    assert len(bw.open(recording.root, keys=["action", "task"])) == len(loaded(recording.root, keys="action")) == 21
    with pytest.warns(UserWarning, match="left out 12 of 21"):
        assert np.array_equal(bw.open(recording.root, on_error="skip")[CAMERA], recording.frames[:9])


def test_a_missing_table_is_named_at_once_and_can_be_left_out(recording):
    recording.table(2).unlink()
    with pytest.raises(bw.FormatError, match=rf"episode 2\b.*{recording.table(2).name}"):
        bw.open(recording.root)
    with pytest.warns(UserWarning, match="left out 1 episodes"):
        assert np.array_equal(bw.open(recording.root, on_error="skip")["action"], recording.actions[:9])


@pytest.mark.parametrize("file", ["table", "video"])
def test_a_truncated_file_is_named_with_its_episode(recording, tmp_path, file):
    path = getattr(recording, file)(2)
    path.write_bytes(path.read_bytes()[:-900])
    for read in loaded, lambda root: bw.open(root)[20], lambda root: bw.write(tmp_path / "out", root, progress=False):
        with pytest.raises(bw.FormatError, match=rf"episode 2\b.*{path.name}"):
            read(recording.root)


def test_a_damaged_frame_is_named_with_its_episode(recording, tmp_path):
    data = bytearray(recording.video(2).read_bytes())
    end = data.index(b"moov") - 4
    data[end - 500 : end] = bytes(500)
    recording.video(2).write_bytes(data)
    for read in loaded, lambda root: bw.write(tmp_path / "out", root, progress=False):
        with pytest.raises(bw.FormatError, match=rf"episode 2\b.*{recording.video(2).name}"):
            read(recording.root)


def test_a_video_with_fewer_frames_than_its_episode_gives_none_of_them(tmp_path, version):
    recording = Recording(tmp_path, version, filmed=(6, 2, 13))
    ds = bw.open(tmp_path)
    for row in (0, 6):
        with pytest.raises(bw.FormatError, match=rf"episode 0\b.*{recording.video(0).name}\" has 6 frames.*needs 7"):
            ds[row]
    assert np.array_equal(ds[7:][CAMERA], recording.frames[6:])


def test_a_video_of_another_size_is_refused(recording):
    write_video(recording.video(2), moving_frames(12, (32, 64)))
    with pytest.raises(bw.FormatError, match=r"episode 2\b.*has 32x64 pixels, but .* 48x64"):
        loaded(recording.root)


def test_a_table_with_other_rows_than_its_episodes_is_refused(recording):
    pq.write_table(pq.read_table(recording.table(2))[:-1], recording.table(2))
    with pytest.raises(bw.FormatError, match=rf"episode 2\b.*12 rows.*{recording.table(2).name}.*has 11"):
        bw.open(recording.root)


@pytest.mark.parametrize("template", ["data_path", "video_path"])
@pytest.mark.parametrize("start", ["../robot/", "ROOT/", "data/../../robot/", "..\\robot\\"])
def test_a_path_cannot_leave_the_folder(recording, template, start):
    start = start.replace("ROOT", str(recording.root))
    recording.edit_info(lambda info: info.update({template: start + info[template]}))
    with pytest.raises(bw.FormatError, match="leaves the dataset's folder"):
        bw.open(recording.root)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda info: info.update(codebase_version="v1.6"), "only v2 and v3"),
        (lambda info: info.pop("features"), r"info\.json.*features"),
        (lambda info: info.update(fps=0), "its fps is 0"),
        (lambda info: info.update(total_episodes=4), "lists 3 episodes"),
        (lambda info: info.update(data_path="{video_key.__class__}"), "__class__"),
        (lambda info: info["features"].update(reward={"dtype": "float32"}), 'no column "reward"'),
        (lambda info: info["features"][CAMERA].update(info={"is_depth_map": True}), "depth map"),
    ],
)
def test_metadata_that_does_not_fit_is_refused_by_name(recording, edit, message):
    recording.edit_info(edit)
    with pytest.raises(bw.BatchwireError, match=message):
        bw.open(recording.root)


def test_an_unknown_task_is_refused(tmp_path):
    Recording(tmp_path, "v2.1")
    write_lines(tmp_path / "meta" / "tasks.jsonl", [{"task_index": 0, "task": "only"}])
    with pytest.raises(bw.FormatError, match=r"episode 1\) has the task_index 1"):
        bw.open(tmp_path)


def test_timestamps_that_name_other_frames_are_warned_of(recording):
    recording.edit_info(lambda info: info.update(fps=20))
    with pytest.warns(UserWarning, match="Frames are taken by frame_index"):
        bw.open(recording.root)


@pytest.mark.parametrize("content", [None, "", '{"robot_type": "so'])
def test_a_recording_with_a_damaged_info_file_is_no_folder_of_videos(recording, content):
    info = recording.root / "meta" / "info.json"
    info.unlink()
    if content is not None:
        info.write_text(content)
    with pytest.raises(bw.FormatError, match=r"info\.json"):
        bw.open(recording.root)
