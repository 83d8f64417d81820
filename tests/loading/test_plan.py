import re

import pytest
import torch
from tensordict import TensorDict

import batchwire as bw
from batchwire import stages as S
from tests.helpers import MEAN, STD, numbers, training_stages

CROP, NORMALIZE = S.CenterCrop(8), S.Normalize(MEAN, STD)


def table(loader):
    return [re.split(r"\s{2,}", line) for line in str(loader.plan).splitlines()]


def test_the_plan_shows_each_step_where_it_runs_and_what_it_yields(tiled):
    geometry = '"image": decode + RandomResizedCrop + RandomHorizontalFlip + RandomTranslate + Cutout'
    assert table(bw.Loader(tiled, stages=training_stages())) == [
        ["threads", 'read "image", "label"', "-> image uint8 [3, ?, ?], int64 []"],
        ["threads", f"{geometry} + Normalize", "-> image float32 [3, 32, 32]"],
        ["threads", '"label": copy', "-> int64 []"],
    ]
    assert table(bw.Loader(tiled, stages=training_stages(), device="meta", keys="image"))[1:] == [
        ["threads", geometry, "-> image uint8 [3, 32, 32]"],
        ["transfer", "to meta"],
        ["meta", '"image": Normalize', "-> image float32 [3, 32, 32]"],
    ]


@pytest.mark.parametrize("stages", [[CROP, S.Normalize(MEAN, STD, on="host")], [CROP, NORMALIZE, S.Cutout(2)]])
def test_normalisation_stays_on_the_host_when_asked_or_needed(tiled, stages):
    assert table(bw.Loader(tiled, stages=stages, device="meta"))[-1] == ["transfer", "to meta"]


def test_keys_come_in_field_order_with_added_ones_last():
    data = TensorDict(
        {"b": torch.zeros(2), "next": {"z": torch.zeros(2), "y": torch.zeros(2)}, "a": torch.zeros(2)}, [2]
    )

    def keys(**options):
        loader = bw.Loader(data, **options)
        assert list(loader.plan.schema) == list(loader.peek().keys(True, True))
        return list(loader.plan.schema)

    assert keys(return_index=True) == ["b", ("next", "z"), ("next", "y"), "a", "index"]
    assert keys(keys=["a", "next"]) == ["a", ("next", "z"), ("next", "y")]
    assert keys(keys=("next", "y")) == [("next", "y")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stages": []}, '"image" varies in size (from 1x1 to 375x500), so it cannot form a batch'),
        ({"stages": [NORMALIZE]}, 'stage 0, Normalize: "image" varies in size (from 1x1 to 375x500)'),
        ({"stages": [S.Resize(8)]}, 'stage 0, Resize: "image" varies in size'),
        (
            {"stages": [CROP, S.Normalize([0, 0], 1)]},
            'stage 1, Normalize: "image" has 3 channel(s), but mean has 2',
        ),
        ({"stages": [CROP, S.Normalize(128, 64)]}, "Divide mean and std by 255"),
        ({"stages": [CROP, S.Convert("int32"), NORMALIZE]}, 'stage 2, Normalize: "image" is int32'),
        ({"stages": [CROP, S.Cutout(9)]}, 'stage 1, Cutout: "image" is 8x8'),
        (
            {"stages": [CROP, S.Cutout(2, fill=0.5)]},
            'stage 1, Cutout: "image" is uint8, but the fill is [0.5]',
        ),
        ({"stages": [NORMALIZE, S.Cutout(1), S.Resize((4, 4))]}, "Move Normalize to the end"),
        ({"stages": [CROP, S.Convert("float64"), S.Cutout(1)]}, "Move Convert after this stage"),
        (
            {"stages": [S.CenterCrop(8, keys="label")]},
            'stage 0, CenterCrop: "label" is int64 [], which is not an image',
        ),
        ({"stages": [S.CenterCrop(8, keys="img")]}, 'unknown key "img". The keys are "image", "label"'),
        ({"keys": "label"}, "stage 0, CenterCrop: there is no image key"),
        ({"stages": [CROP, S.RandomHorizontalFlip]}, "Call it: RandomHorizontalFlip(...)"),
        ({"stages": [CROP, abs]}, "is not a stage"),
        ({"stages": CROP}, "stages must be a list"),
        ({"keys": ("image", "label")}, "a list is several keys"),
        ({"keys": []}, "keys= is empty"),
        ({"dtype": {"lable": "int32"}}, 'dtype= names the unknown key "lable"'),
        ({"dtype": torch.int32}, "must be floating"),
        ({"batch_size": 0}, "batch_size"),
        ({"seed": None}, "seed"),
        ({"shuffle": "yes"}, "shuffle"),
        ({"shard": (2, 2)}, "shard=(2, 2)"),
        ({"shard": "all"}, "shard must be"),
        ({"device": "cuda:99"}, "CUDA device(s)"),
        ({"device": "gpu"}, "device='gpu'"),
        ({"memory_format": torch.preserve_format}, "memory_format"),
        ({"indices": [10]}, "indices: row 10 is outside"),
        ({"indices": [True] * 10}, "indices"),
        ({"weights": [1]}, "one value for each of 10 rows"),
        ({"weights": [1] * 9 + [float("nan")]}, "weights[9] is nan"),
        ({"weights": [0] * 10}, "all 0"),
        ({"order": lambda epoch, rng: [99]}, "order, for epoch 0: row 99"),
        ({"order": lambda epoch, rng: [1], "shuffle": True}, "without shuffle"),
    ],
)
def test_an_impossible_loader_fails_at_construction_and_says_why(lossless, options, message):
    with pytest.raises(bw.PlanError, match=re.escape(message)):
        bw.Loader(lossless, **{"stages": [CROP], **options})


def test_return_index_does_not_replace_a_key_of_the_data():
    data = numbers(3).set("index", torch.zeros(3))
    with pytest.raises(bw.PlanError, match='"index"'):
        bw.Loader(data, return_index=True)
    assert bw.Loader(data, 3, keys="row", return_index=True).peek()["index"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("argument", ["sampler", "batch_sampler", "collate_fn", "pin_memory", "bacth_size"])
def test_an_argument_that_would_be_ignored_is_refused(argument):
    with pytest.raises(TypeError, match=argument):
        bw.Loader(numbers(3), **{argument: [0]})
