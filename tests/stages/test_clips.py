"""A clip is T images that share one draw."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torchvision import tv_tensors
from torchvision.transforms import v2

import batchwire as bw
from batchwire import fields as F
from batchwire import stages as S
from batchwire.data import costs
from batchwire.schema import Spec
from batchwire.stages.images import ImageStage
from tests.helpers import MEAN, STD, assert_same_batches, encoded, lazy_device, pack, photo
from tests.stages.support import assert_within_rounding, first_batch

ROWS, FRAMES, SIZE = 4, 3, (24, 32)
CLIPS = np.stack([photo(*SIZE, seed) for seed in range(ROWS * FRAMES)]).reshape(ROWS, FRAMES, *SIZE, 3)
PLANAR = torch.from_numpy(CLIPS).movedim(-1, -3).contiguous()
FLIP = S.RandomHorizontalFlip(1.0)


def blot(image, rng):
    image[rng.integers(0, 8), rng.integers(0, 8)] = 0


def roll(sample, rng):
    return {**sample, "x": sample["x"].roll(int(rng.integers(8)), -1)}


def roll_numpy(sample, rng):
    return {**sample, "x": np.roll(sample["x"], int(rng.integers(8)), -2)}


NORMALIZE, CROP = S.Normalize(0.4, 0.3), S.RandomResizedCrop((10, 12))
PIPELINES = {
    "one pass": [
        CROP,
        S.RandomHorizontalFlip(),
        S.RandomVerticalFlip(),
        S.RandomTranslate(2, 9),
        S.Cutout(3),
        NORMALIZE,
    ],
    "noise": [S.CenterCrop(20, 22), S.Convert("float32", scale=True), S.RandomErasing(1, value="random")],
    "late fill": [S.Resize(30), NORMALIZE, S.RandomCrop(36, pad_if_needed=True, fill=0.5)],
    "mirrored": [S.Pad(3, padding_mode="reflect"), S.Letterbox(20, 7)],
    "shifted": [S.RandomCrop(SIZE, 4, padding_mode="edge"), NORMALIZE],
    "unresized": [S.RandomCrop(20, 2, fill=9), S.RandomHorizontalFlip(), NORMALIZE, S.Cutout(4, 0.5)],
    "padded": [S.ScaleJitter(30), S.PadToLargest(4, 5), NORMALIZE],
    "colour": [S.ColorJitter(0.4, 0.4, 0.4, 0.2), S.GaussianBlur(3), S.RandomSolarize(99), S.RandomGrayscale(0.5)],
    "grey": [S.Grayscale(), S.RandomRotation(5), S.Grayscale(3), S.Grayscale()],
    "warps": [S.RandomRotation(30), S.RandomAffine(9, (0.1, 0.1)), S.RandAugment(), S.TrivialAugmentWide()],
    "branches": [S.RandomChoice([CROP, [S.RandomApply(S.ColorJitter(0.5)), S.CenterCrop((10, 12))]])],
    "views": [S.Views({"a": [CROP], "b": [S.RandomRotation(20)]})],
    "mixing": [S.MixUp(num_classes=ROWS), S.CutMix(num_classes=ROWS), S.PerBatch(lambda batch: batch), NORMALIZE],
    "own code": [S.Kernel(blot), S.PerSample(roll), S.PerSample(roll_numpy, numpy=True), CROP],
}


def rows(values):
    return [{"x": value, "label": row} for row, value in enumerate(values)]


def videos():
    return rows(map(tv_tensors.Video, PLANAR))


def frame_by_frame(frames, stages):
    """What each frame gives as an image of its own at the same position, stacked into clips again."""
    stills = [first_batch(bw.open(rows(frame), fields={"x": F.Image()}), *stages) for frame in frames]
    clips = stills[0].clone()
    for key in clips.keys(True, True):
        if key[-1] == "x":
            clips[key] = torch.stack([still[key] for still in stills], 1)
    return clips


def windows(stills, keys=("x",)):
    """Each row is the next `FRAMES` rows, with a ref for each."""
    clips = stills.windows(dict.fromkeys(keys, range(FRAMES)), None).select(slice(0, None, FRAMES))
    return bw.open(clips, keys=list(stills.schema))


def test_these_pipelines_have_every_stage_on_images():
    used = " ".join(map(str, PIPELINES.values()))
    on_images = [name for name in S.__all__ if issubclass(getattr(S, name), ImageStage)]
    assert [name for name in on_images if f"{name}(" not in used] == ["SanitizeBoundingBoxes"]


@pytest.mark.parametrize("stages", PIPELINES.values(), ids=PIPELINES)
def test_each_frame_of_a_clip_gets_the_bits_that_an_image_would(stages):
    expected, name_it = frame_by_frame(CLIPS.swapaxes(0, 1), stages), S.RandomHorizontalFlip(0, keys="x")
    assert_same_batches([first_batch(videos(), *stages)], [expected])
    stages = [name_it, *stages]
    expected = frame_by_frame(CLIPS.swapaxes(0, 1), stages)
    for arrays in (CLIPS, PLANAR):
        assert_same_batches([first_batch(rows(arrays), *stages)], [expected])
    grey = CLIPS[..., 1]
    assert_same_batches([first_batch(rows(grey), *stages)], [frame_by_frame(grey.swapaxes(0, 1), stages)])


@pytest.mark.parametrize("channels", [1, 2, 3])
def test_a_video_gives_what_torchvision_gives(channels):
    video = tv_tensors.Video(PLANAR[0, :, :channels])
    got = first_batch(rows([video]), S.CenterCrop(18), S.Resize((9, 11)), FLIP)["x"][0]
    assert_within_rounding(got, v2.Compose([v2.CenterCrop(18), v2.Resize((9, 11)), v2.RandomHorizontalFlip(1)])(video))


@pytest.mark.parametrize("name", [name for name in PIPELINES if name != "mixing"])
def test_a_window_of_encoded_images_takes_the_same_path(tmp_path, monkeypatch, name):
    images = pack(tmp_path, [{"x": frame} for frame in CLIPS.reshape(-1, *SIZE, 3)], {"x": F.Image(quality=90)})
    stages = [*PIPELINES[name], S.PadToLargest(keys="x")] if name == "colour" else PIPELINES[name]
    decoded = images[:]["x"].view(ROWS, FRAMES, 3, *SIZE)
    expected = first_batch([{"x": tv_tensors.Video(clip)} for clip in decoded], *stages)
    monkeypatch.setattr(costs, "PORTION_BYTES", 10_000)
    assert_same_batches([first_batch(windows(images), *stages)], [expected])


def test_windows_of_images_are_mixed(tmp_path):
    images = pack(
        tmp_path,
        [{"x": frame, "label": at // FRAMES} for at, frame in enumerate(map(tv_tensors.Image, PLANAR.flatten(0, 1)))],
    )
    assert_same_batches(
        [first_batch(windows(images), *PIPELINES["mixing"])], [first_batch(videos(), *PIPELINES["mixing"])]
    )


def roll_all(sample, rng):
    shift = int(rng.integers(8))
    return {key: value.roll(shift, -1) for key, value in sample.items()}


WITH_MASKS = {name: PIPELINES[name] for name in ("one pass", "late fill", "mirrored", "padded", "warps", "views")} | {
    "branches": [S.RandomChoice([CROP, S.CenterCrop((10, 12))]), S.RandomApply(S.RandomRotation(40, mask_fill=9))],
    "own code": [S.Kernel(blot, keys="mask"), S.PerSample(roll_all), S.PerSample(lambda s, _: s, numpy=True), CROP],
}


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["planar", "channels_last"])
@pytest.mark.parametrize("stages", WITH_MASKS.values(), ids=WITH_MASKS)
def test_each_frame_in_a_window_of_masks_gets_the_bits_that_a_mask_would(stages, layout):
    frames = PLANAR.flatten(0, 1)
    stills = bw.open([{"x": tv_tensors.Image(x), "mask": tv_tensors.Mask((x[0] // 50).long())} for x in frames])
    got = first_batch(windows(stills, ["x", "mask"]), *stages, memory_format=layout)
    for frame in range(FRAMES):
        for key, still in first_batch(stills.select(slice(frame, None, FRAMES)), *stages).items(True, True):
            assert torch.equal(got[key] if key == "x_size" else got[key][:, frame], still), key


def test_frames_of_different_sizes_are_refused(tmp_path):
    images = pack(tmp_path, [{"x": encoded(photo(20, 20 + row // 5))} for row in range(6)])
    with pytest.raises(bw.SchemaError, match=r'"x".*frames of its clip differ in size') as caught:
        first_batch(windows(images), CROP)
    assert caught.value.sample == 1


def test_clips_have_the_same_bits_with_workers_on_a_device_and_with_channels_last():
    stages, options = [CROP, S.Normalize(MEAN, STD)], {"indices": [0, 1, 2, 3] * 5, "shuffle": True}
    expected = list(bw.Loader(videos(), 3, stages=stages, num_workers=0, **options))
    assert expected[0]["x"].shape == (3, FRAMES, 3, 10, 12)
    on_device = bw.Loader(videos(), 3, stages=stages, num_workers=3, device=lazy_device(), **options)
    assert_same_batches([batch.cpu() for batch in on_device], expected)
    for last in ([], [S.PadToLargest()]):
        loader = bw.Loader(videos(), 3, stages=stages + last, memory_format=torch.channels_last, **options)
        assert torch.equal(loader.peek()["x"], expected[0]["x"])
        assert loader.peek()["x"].flatten(0, 1).is_contiguous(memory_format=torch.channels_last)


def test_masks_and_boxes_follow_a_clip():
    boxes = tv_tensors.BoundingBoxes([[1.0, 2, 9, 12]], format="XYXY", canvas_size=SIZE)
    sample = {"x": tv_tensors.Video(PLANAR[0]), "mask": tv_tensors.Mask(PLANAR[0, 0, 0]), "boxes": boxes}
    row, expected = first_batch([sample], S.Pad(2), FLIP)[0], v2.RandomHorizontalFlip(1)(v2.Pad(2)(sample))
    assert all(torch.equal(row[key], value) for key, value in expected.items())


def test_a_video_beside_an_image_stays_an_array_unless_a_stage_would_leave_it_behind():
    data = [{"x": tv_tensors.Video(PLANAR[0]), "image": tv_tensors.Image(PLANAR[0, 0])}]
    for stages in ([S.Grayscale(3), NORMALIZE], [S.RandomHorizontalFlip(1, keys="image"), NORMALIZE]):
        assert torch.equal(first_batch(data, *stages)["x"], PLANAR[:1])
    row = first_batch(data, S.Grayscale(3), FLIP, NORMALIZE)[0]
    assert torch.equal(row["x"][0], row["image"])


def test_stages_that_take_any_array_see_it_as_it_is_stored():
    def clear_first_frame(clip, rng):
        clip[0] = 0

    stages = [S.Kernel(clear_first_frame, keys="x"), S.PerSample(lambda sample, rng: sample, numpy=True)]
    for data, stored in ((videos(), PLANAR), (rows(CLIPS), torch.from_numpy(CLIPS))):
        batch = first_batch(data, *stages, S.Convert("int16", keys="x"), memory_format=torch.channels_last)
        assert torch.equal(batch["x"][:, 1:], stored[:, 1:])
        assert not batch["x"][:, 0].any()
        assert bw.open(data).schema["x"] == Spec("array", torch.uint8, stored.shape[1:])


def test_a_function_gets_a_video_and_may_return_one_of_any_size():
    def decode(sample, rng):
        return {"x": tv_tensors.Video(PLANAR[0, ..., : 20 + int(sample["label"])])}

    def check(sample, rng):
        assert type(sample["x"]) is tv_tensors.Video
        return sample

    stages = S.PerSample(decode, kinds={"x": "image"}), S.PerSample(check), S.PadToLargest()
    batch = first_batch(TensorDict({"label": torch.arange(3)}, [3]), *stages)
    assert batch["x_size"].tolist() == [[24, 20], [24, 21], [24, 22]]
    assert torch.equal(batch["x"][2], PLANAR[0, ..., :22])


@pytest.mark.parametrize("shape", [(16, 16, 8), (8, 8, 8), (2, 8, 8, 5), (2, 2, 8, 8, 3), (0, 8, 8, 3)], ids=str)
def test_an_array_that_may_be_something_else_is_not_taken_for_a_clip(shape):
    with pytest.raises(bw.PlanError, match=r'"x" is uint8 .* not an image.*\[T, H, W, 1\]'):
        first_batch(rows([np.zeros(shape, np.uint8)]), S.CenterCrop(4, keys="x"))


@pytest.mark.parametrize("form", ["loader", "video", "array", "grey", "window"])
def test_preview_draws_frames_from_the_first_to_the_last(form):
    clip = np.stack([photo(32, 32, seed) for seed in range(7)])
    video = [{"x": tv_tensors.Video(torch.from_numpy(clip).movedim(-1, 1))}]
    data = {
        "loader": lambda: bw.Loader(video, stages=[S.Normalize(MEAN, STD)]),
        "video": lambda: video,
        "array": lambda: [{"x": clip}],
        "window": lambda: bw.open(rows(clip), fields={"x": F.Image()}).windows({"x": range(7)}, None, drop_last=6),
        "grey": lambda: [{"x": clip[..., 0]}],
    }[form]()
    sheet, shown = np.array(bw.preview(data, size=32)), clip[..., [0, 0, 0]] if form == "grey" else clip
    for panel, frame in enumerate((0, 2, 4, 6)):
        assert np.array_equal(sheet[24:56, 8 + 36 * panel :][:, :32], shown[frame])


@pytest.mark.parametrize("through_loader", [False, True])
def test_preview_draws_each_frame_of_a_window_with_its_own_mask(through_loader):
    frames = [torch.from_numpy(photo(32, 32, seed)).movedim(-1, 0) for seed in range(FRAMES)]
    stills = bw.open([{"x": tv_tensors.Image(x), "labels": tv_tensors.Mask(x[0] // 64)} for x in frames])
    clips = windows(stills, ["x", "labels"])
    sheet = np.array(bw.preview(bw.Loader(clips, stages=[NORMALIZE]) if through_loader else clips, size=32))
    for frame in range(FRAMES):
        panel = np.array(bw.preview(stills, rows=[frame], size=32))[8:40, 8:40]
        assert not np.array_equal(panel, frames[frame].movedim(0, -1))
        assert np.array_equal(sheet[24:56, 8 + 36 * frame :][:, :32], panel)
