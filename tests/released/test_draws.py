"""A seed, an epoch and a position give the samples that they gave in the release, since saved loader state means those.

The images are stored raw, so no JPEG library plays a part.
"""

import numpy as np
import pytest
import torch

import batchwire as bw
from batchwire import ffcv
from batchwire import stages as S
from batchwire.ffcv import transforms as T
from batchwire.ffcv.fields import decoders as D
from tests.helpers import pack
from tests.released.pins import arrays_of, assert_pinned_arrays
from tests.videos import write_video

HEIGHT, WIDTH, ROWS = 8, 10, 3


def sample(row, height=HEIGHT, width=WIDTH):
    y, x = np.mgrid[:height, :width]
    colours = [20 + 17 * x + 3 * y, 230 - 19 * y - 9 * row, 40 + (5 * x * y + 60 * row) % 170]
    return {
        "image": np.stack(colours, axis=2).astype(np.uint8),
        "mask": (1 + y * width + x).astype(np.uint8),
        "boxes": np.array([[1, 2, 6, 7], [4, 1, 9, 5 + row]], np.float32),
        "label": row,
    }


def packed(folder, samples):
    return pack(folder, samples, {"image": bw.fields.Image(), "mask": bw.fields.Mask(), "boxes": bw.fields.Boxes()})


@pytest.fixture(scope="module")
def one_size(tmp_path_factory):
    return packed(tmp_path_factory.mktemp("one_size"), [sample(row) for row in range(ROWS)])


@pytest.fixture(scope="module")
def three_sizes(tmp_path_factory):
    return packed(tmp_path_factory.mktemp("three_sizes"), [sample(0), sample(1, 11, 9), sample(2, 7, 12)])


def draw_for_sample(sample, rng):
    return {**sample, "draw": rng.integers(2**31, size=2)}


def add_tokens(sample, rng):
    return {**sample, "tokens": np.arange(1 + int(sample["label"]))}


def draw_for_batch(batch, rng):
    return batch.set("draw", torch.from_numpy(rng.integers(2**31, size=len(batch))))


def draw_for_leaf(leaf, rng):
    return leaf.roll(int(rng.integers(WIDTH)), -1)


def draw_in_kernel(image, rng):
    image[rng.integers(0, HEIGHT), rng.integers(0, WIDTH)] = 255 * rng.random()


def draw_last(batch, rng):
    """Shows how many streams the stages before it took, which decides the draws of any stage after them."""
    return batch.set("last draw", torch.full([len(batch)], int(rng.integers(2**31))))


NORMALIZE = S.Normalize((0.5, 0.4, 0.3), (0.2, 0.3, 0.4))
MIXED = {"num_classes": ROWS, "keys": "image"}
FLIP, JITTER = S.RandomHorizontalFlip(), S.ColorJitter(0.5, 0.5, 0.5, 0.2)
STAGES = {
    "CenterCrop": [S.CenterCrop(5)],
    "ColorJitter": [JITTER],
    "ColorJitter-partial": [S.ColorJitter(contrast=(0.2, 0.9), hue=0.4)],
    "Convert": [S.Convert(torch.float32, scale=True)],
    "CutMix": [S.CutMix(**MIXED)],
    "Cutout": [S.Cutout((2, 3), fill=(1, 2, 3))],
    "GaussianBlur": [S.GaussianBlur((5, 3), (0.2, 2.0))],
    "Grayscale": [S.Grayscale()],
    "Kernel": [S.Kernel(draw_in_kernel)],
    "MixUp": [S.MixUp(0.8, **MIXED)],
    "Normalize": [NORMALIZE],
    "Pad": [S.Pad((1, 2), fill=9, mask_fill=255)],
    "PadSequences": [S.PerSample(add_tokens, fields={"tokens": bw.fields.Ragged()}), S.PadSequences(9, "left", 4)],
    "PerBatch": [S.PerBatch(draw_for_batch)],
    "PerBatch-keys": [S.PerBatch(draw_for_leaf, keys=["image", "mask"])],
    "PerSample": [S.PerSample(draw_for_sample)],
    "PerSample-numpy": [S.PerSample(draw_for_sample, numpy=True)],
    "RandAugment": [S.RandAugment()],
    "RandAugment-bilinear": [S.RandAugment(3, 17, 23, "bilinear", fill=77, mask_fill=255)],
    "RandomAffine": [S.RandomAffine(30, (0.2, 0.3), (0.7, 1.3), (-10, 20, -5, 15), mask_fill=255)],
    "RandomAffine-bilinear": [S.RandomAffine((5, 50), shear=10, interpolation="bilinear", fill=77, center=(3, 2))],
    "RandomApply": [S.RandomApply([S.RandomTranslate(2), JITTER], p=0.6), FLIP],
    "RandomApply-batches": [S.RandomApply(S.MixUp(**MIXED)), S.RandomApply(S.PerBatch(draw_for_leaf, keys="mask"))],
    "RandomApply-nested": [S.RandomApply([S.RandomChoice([FLIP, S.RandomApply(S.RandomRotation(40))])], p=0.8)],
    "RandomChoice": [S.RandomChoice([S.RandomVerticalFlip(), [S.Cutout(3), FLIP], S.RandomRotation(40)], p=[1, 2, 3])],
    "RandomChoice-batches": [S.RandomChoice([S.CutMix(**MIXED), S.MixUp(**MIXED)])],
    "RandomCrop": [S.RandomCrop((5, 6))],
    "RandomCrop-padded": [S.RandomCrop(8, padding=(1, 2, 3, 0), fill=9, mask_fill=255)],
    "RandomCrop-reflected": [S.RandomCrop(8, padding=3, padding_mode="reflect")],
    "RandomErasing": [S.RandomErasing(0.7, value=(1, 2, 3))],
    "RandomErasing-noise": [NORMALIZE, S.RandomErasing(0.7, value="random")],
    "RandomGrayscale": [S.RandomGrayscale(0.4)],
    "RandomHorizontalFlip": [FLIP],
    "RandomResizedCrop": [S.RandomResizedCrop((5, 6))],
    "RandomResizedCrop-no-fit": [S.RandomResizedCrop(5, scale=(0.7, 1), ratio=(1.6, 3))],
    "RandomResizedCrop-bicubic": [S.RandomResizedCrop(7, interpolation="bicubic")],
    "RandomRotation": [S.RandomRotation((-20, 70))],
    "RandomSolarize": [S.RandomSolarize(128)],
    "RandomTranslate": [S.RandomTranslate(2, fill=9, mask_fill=255)],
    "RandomVerticalFlip": [S.RandomVerticalFlip(0.4)],
    "Resize": [S.Resize((5, 7))],
    "SanitizeBoundingBoxes": [S.RandomCrop(6), S.SanitizeBoundingBoxes(0.5)],
    "TrivialAugmentWide": [S.TrivialAugmentWide()],
    "Views": [FLIP, S.Views({"a": [S.RandomCrop(5), JITTER], "b": [S.RandomCrop(5), S.RandomApply(JITTER)]}), FLIP],
    "recipe": [S.RandomResizedCrop(6), FLIP, S.RandomTranslate(1), S.Cutout(2), NORMALIZE, S.RandomErasing()],
}
STAGES_ON_THREE_SIZES = {
    "Letterbox": [S.Letterbox((6, 7), 9, mask_fill=255)],
    "PadToLargest": [FLIP, S.PadToLargest(4, 9, mask_fill=255)],
    "Resize-longer-side": [S.Resize(None, max_size=6), S.PadToLargest()],
    "ScaleJitter": [S.ScaleJitter((8, 6), (0.4, 1)), S.PadToLargest(8)],
    "RandomCrop-if-needed": [S.RandomCrop((9, 10), pad_if_needed=True)],
    "RandomResizedCrop-sizes": [S.RandomResizedCrop(5)],
    "RandomAffine-sizes": [S.RandomAffine(30, (0.3, 0.3)), S.CenterCrop(6)],
}
STAGES_ON_VIDEOS = {
    "RandomClip": [S.RandomClip(2, stride=3)],
    "UniformTemporalSubsample": [S.UniformTemporalSubsample(4)],
}
STAGES_ON_RAGGED = {"RandomSegment": [S.RandomSegment(3)], "CenterSegment": [S.CenterSegment(3)]}
FFCV_PIPELINES = {
    "CenterCropRGBImageDecoder": {"image": [D.CenterCropRGBImageDecoder((4, 4), 0.75)]},
    "RandomResizedCropRGBImageDecoder": {"image": [D.RandomResizedCropRGBImageDecoder((5, 6))]},
    **{
        type(transform).__name__: {"image": [D.SimpleRGBImageDecoder(), transform]}
        for transform in (
            T.Cutout(3, (1, 2, 3)),
            T.Poison(np.full((HEIGHT, WIDTH, 3), 200), np.full((HEIGHT, WIDTH), 0.25), [1]),
            T.RandomBrightness(0.6),
            T.RandomContrast(0.6, p=0.7),
            T.RandomHorizontalFlip(0.4),
            T.RandomResizedCrop((0.2, 1), (0.5, 2), 5),
            T.RandomSaturation(0.9),
            T.RandomTranslate(2, (1, 2, 3)),
        )
    },
    "Mixup": {
        "image": [D.SimpleRGBImageDecoder(), T.ImageMixup(0.8, False)],
        "label": [D.IntDecoder(), T.LabelMixup(0.8, False)],
    },
    "Mixup-same": {
        "image": [D.SimpleRGBImageDecoder(), T.ImageMixup(0.8, True)],
        "label": [D.IntDecoder(), T.LabelMixup(0.8, True), T.MixupToOneHot(ROWS)],
    },
    "recipe": {
        "label": [D.IntDecoder(), T.ReplaceLabel([1], 7), T.ToTensor(), T.Squeeze(), T.ToDevice("cpu")],
        "image": [
            *(D.RandomResizedCropRGBImageDecoder((6, 6)), T.RandomHorizontalFlip(), T.RandomTranslate(1), T.Cutout(2)),
            *(T.ToTensor(), T.ToTorchImage(), T.Convert(torch.uint8), T.ModuleWrapper(torch.nn.Identity())),
        ],
    },
}
FFCV_WITHOUT_DRAWS = {"BytesDecoder", "FloatDecoder", "NDArrayDecoder", "NormalizeImage", "View"}


def two_epochs(loader):
    batches = {}
    for epoch in (0, 3):
        loader.set_epoch(epoch)
        batches[f"epoch {epoch}"] = torch.cat(list(loader))
    return arrays_of(batches)


def rounding(key, array):
    """One level of an image, also a normalised one. Masks, whole-number labels and draws are exact."""
    if "image" in key:
        return 1 if array.dtype == np.uint8 else 0.02
    return 1e-4 if array.dtype.kind == "f" else 0


@pytest.mark.parametrize("name", STAGES | STAGES_ON_THREE_SIZES)
def test_a_stage_gives_what_it_gave_in_the_release(name, one_size, three_sizes):
    dataset, stages = (one_size, STAGES[name]) if name in STAGES else (three_sizes, STAGES_ON_THREE_SIZES[name])
    repeats = 16 if "Augment" in name else 3  # Enough samples to meet each of a policy's fourteen ops.
    stages, indices = [*stages, S.PerBatch(draw_last)], list(range(ROWS)) * repeats
    loader = bw.Loader(dataset, 3, stages=stages, indices=indices, seed=5, num_workers=0)
    assert_pinned_arrays(f"draws-1/{name}", two_epochs(loader), rounding)


@pytest.mark.parametrize("name", STAGES_ON_VIDEOS)
def test_a_stage_picks_the_frames_that_it_picked_in_the_release(name, tmp_path):
    numbered = np.broadcast_to(np.arange(23, dtype=np.uint8)[:, None, None, None], (23, 2, 2, 3)).copy()
    video = write_video(tmp_path / "numbered.mkv", numbered, "ffv1", pix_fmt="bgr0")
    stages = [*STAGES_ON_VIDEOS[name], S.PerBatch(draw_last)]
    loader = bw.Loader([{"video": video}] * 9, 3, stages=stages, seed=5, num_workers=0)
    assert_pinned_arrays(f"draws-1/{name}", two_epochs(loader), rounding)


@pytest.mark.parametrize("name", STAGES_ON_RAGGED)
def test_a_stage_keeps_the_segments_that_it_kept_in_the_release(name):
    rows, stages = {"ids": [list(range(2 + 3 * row)) for row in range(9)]}, STAGES_ON_RAGGED[name]
    loader = bw.Loader(rows, 3, stages=[*stages, S.PerBatch(draw_last)], seed=5, num_workers=0)
    assert_pinned_arrays(f"draws-1/{name}", two_epochs(loader), rounding)


def test_a_rank_that_resumes_draws_what_it_drew_in_the_release(one_size):
    stages = [S.RandomResizedCrop(5), JITTER, S.PerSample(draw_for_sample), S.MixUp(**MIXED)]
    options = {"stages": stages, "indices": list(range(ROWS)) * 8, "shuffle": True, "seed": 5}
    before, after = bw.Loader(one_size, 4, **options), bw.Loader(one_size, 3, shard=(1, 2), **options)
    before.set_epoch(2)
    next(iter(before))
    after.load_state_dict(before.state_dict())
    assert_pinned_arrays("draws-1/resumed", arrays_of({"rest": torch.cat(list(after))}), rounding)


@pytest.mark.parametrize("name", FFCV_PIPELINES)
def test_an_ffcv_pipeline_gives_what_it_gave_in_the_release(name, one_size):
    pipelines = {"mask": None, "boxes": None, **FFCV_PIPELINES[name]}
    loader = ffcv.Loader(one_size, 3, seed=5, indices=list(range(ROWS)) * 3, pipelines=pipelines)
    assert_pinned_arrays(f"draws-1/ffcv-{name}", two_epochs(loader), rounding)


def test_every_stage_is_pinned():
    """Also those that draw nothing: if one began to take a stream, the draws of the stages after it would change."""
    assert set(S.__all__) <= {
        type(stage).__name__
        for stages in (STAGES | STAGES_ON_VIDEOS | STAGES_ON_RAGGED | STAGES_ON_THREE_SIZES).values()
        for stage in stages
    }


def test_every_ffcv_operation_that_may_draw_is_pinned():
    pipelines = [pipeline for fields in FFCV_PIPELINES.values() for pipeline in fields.values()]
    pinned = {type(operation).__name__ for pipeline in pipelines for operation in pipeline}
    assert {*T.__all__, *D.__all__} - FFCV_WITHOUT_DRAWS <= pinned
