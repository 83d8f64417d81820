import re
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import batchwire as bw
from batchwire import stages as S
from batchwire.loading.planning.planner import add_to_plan
from batchwire.loading.steps.values import private_copy
from batchwire.stages.base import Stage
from batchwire.stages.images import ImageStage
from tests.helpers import numbers


class Stray(Stage):
    pass


class StrayImageStage(ImageStage):
    pass


@pytest.mark.parametrize(
    ("stages", "label"),
    [
        ([Stray(None)], "stage 0, Stray"),
        ([StrayImageStage(None)], "stage 0, StrayImageStage"),
        ([S.RandomApply([Stray("row")])], "stage 0.0, Stray"),
    ],
)
def test_a_stage_of_no_family_is_refused_when_the_loader_is_made(stages, label):
    with pytest.raises(bw.PlanError, match=f"^{re.escape(label)}: it belongs to no family.*PerSample") as caught:
        bw.Loader(numbers(3), stages=stages)
    assert caught.value.stage == label


class Shorten(Stage):
    """A family that the library does not know, for keys that are no images."""

    def __init__(self, length, keys):
        super().__init__(keys)
        self.length = length


@dataclass
class KeepFirstItems:
    key: tuple
    placed: object
    result: object

    def run(self, chunk):
        refs = chunk.refs[self.key] = private_copy(chunk.refs[self.key], self.result)
        active = self.placed.active(chunk.seed, chunk.epoch, chunk.positions)
        refs.table["count"][active] = np.minimum(refs.table["count"][active], self.placed.stage.length)


@add_to_plan.register
def add_shorten(stage: Shorten, placed, scope, planner):
    for key in scope.targets(placed, as_images=False):
        plan = scope.plans[key]
        plan.steps.append(KeepFirstItems(plan.key, placed, plan.spec))


@pytest.mark.parametrize(("p", "lengths"), [(1, [1, 2, 2]), (0, [1, 3, 5])])
def test_a_new_family_joins_a_plan_by_registering_itself(tmp_path, p, lengths):
    samples = [{"tokens": np.arange(length)} for length in (1, 3, 5)]
    bw.write(tmp_path / "tokens", samples, fields={"tokens": bw.fields.Ragged()})
    batch = bw.Loader(tmp_path / "tokens", 3, stages=[S.RandomApply(Shorten(2, "tokens"), p)]).peek()
    assert batch["tokens_length"].tolist() == lengths
    assert batch["tokens"][2].tolist() == list(range(lengths[2]))


@pytest.mark.parametrize(
    ("stages", "stage", "key"),
    [
        ([S.Resize(8)], "stage 0, Resize", ("image",)),
        ([S.CenterCrop(8), S.Cutout(9)], "stage 1, Cutout", ("image",)),
        ([S.Views({"a": [S.CenterCrop(8), S.Cutout(9)]})], 'stage 0."a".1, Cutout', ("a", "image")),
        ([S.CenterCrop(8, keys="img")], "stage 0, CenterCrop", None),
        ([S.MixUp(), S.CenterCrop(8)], "stage 0, MixUp", ("label",)),
    ],
)
def test_a_refused_plan_carries_its_stage_and_key(lossless, stages, stage, key):
    with pytest.raises(bw.PlanError) as caught:
        bw.Loader(lossless, stages=stages)
    assert (caught.value.stage, caught.value.key) == (stage, key)


def test_a_result_that_does_not_fit_carries_its_sample_stage_and_key():
    def grow(sample, rng):
        return {"value": torch.zeros(1 + (int(sample["row"]) == 2))}

    with pytest.raises(bw.SchemaError) as caught:
        list(bw.Loader(numbers(4), 4, stages=[S.PerSample(grow)]))
    assert (caught.value.sample, caught.value.stage, caught.value.key) == (2, "PerSample(grow)", ("value",))
