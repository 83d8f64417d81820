import pytest
import torch
from tensordict import TensorDict
from torchvision.transforms import v2

import batchwire as bw
from batchwire import stages as S
from tests.helpers import MEAN, STD, assert_same_batches, lazy_device
from tests.stages.support import assert_same_distribution, first_batch

CROP, NORMALIZE = S.CenterCrop((20, 30)), S.Normalize(MEAN, STD)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("name", ["MixUp", "CutMix"])
def test_mixing_agrees_with_torchvision_at_the_same_draw(lossless, name, layout):
    images, labels = first_batch(lossless, CROP, NORMALIZE).values()
    got = first_batch(lossless, CROP, NORMALIZE, getattr(S, name)(num_classes=12), memory_format=layout)
    assert got["image"].is_contiguous(memory_format=layout)
    kept = float(got["label"][0, 0])
    assert 0 < kept < 1
    rows, columns = (got["image"] != images).any(1).any(0).nonzero().T
    box = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
    theirs = getattr(v2, name)(num_classes=12)
    theirs.make_params = lambda _: {"lam": kept, "box": box, "lam_adjusted": 1 - len(rows) / 600}
    torch.testing.assert_close(tuple(got.values()), theirs(images, labels))


@pytest.mark.parametrize("name", ["MixUp", "CutMix"])
def test_the_share_kept_is_distributed_as_in_torchvision(name):
    data = TensorDict(
        {"image": torch.zeros(2000, 20, 30, 1, dtype=torch.uint8), "label": torch.arange(2000) % 2}, [2000]
    )
    ours = [batch["label"][0, 0] for batch in bw.Loader(data, 2, stages=[getattr(S, name)(0.7, 2, keys="image")])]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        mix = getattr(v2, name)(alpha=0.7, num_classes=2)
        theirs = [mix(torch.zeros(2, 1, 20, 30), torch.arange(2))[1][0, 0] for _ in range(1000)]
    assert_same_distribution(ours, theirs)


def test_a_choice_between_mixes_is_made_for_each_batch_and_labels_keep_one_shape():
    rows = torch.arange(600) % 2
    data = TensorDict({"image": (rows * 255).byte().view(-1, 1, 1).expand(-1, 8, 8), "label": rows}, [600])
    mixes = S.RandomChoice([S.MixUp(50, 2, keys="image"), S.CutMix(50, 2, keys="image")], p=[1, 3])
    seen = []
    for image, label in (batch.values() for batch in bw.Loader(data, 2, stages=[S.RandomApply(mixes, 0.5)])):
        torch.testing.assert_close(image.float().mean((1, 2, 3)) / 255, label[:, 1], rtol=0, atol=0.003)
        seen.append("none" if label[0, 0] == 1 else "cut" if image[0].max() == 255 else "blend")
    assert [seen.count(kind) / 300 for kind in ("none", "blend", "cut")] == pytest.approx([0.5, 0.125, 0.375], abs=0.07)


def test_conversions_give_one_result_before_or_after_mixing_and_on_a_device(lossless):
    mix, expected = S.MixUp(num_classes=10), None
    for stages, device in [([NORMALIZE, mix], None), ([mix, NORMALIZE], None), ([mix, NORMALIZE], lazy_device())]:
        batch = first_batch(lossless, CROP, *stages, device=device, dtype=torch.float64).cpu()
        assert [leaf.dtype for leaf in batch.values()] == [torch.float64] * 2
        expected = batch if expected is None else expected
        assert_same_batches([batch], [expected])


def test_plain_arrays_and_soft_labels_mix_also_after_a_users_stage():
    data = TensorDict({"x": torch.eye(3), "soft": torch.eye(3), "y": torch.arange(3)}, [3])
    for stages, labels in [([], "soft"), ([], "y"), ([S.PerBatch(lambda batch: batch)], "y")]:
        batch = first_batch(data, *stages, S.MixUp(num_classes=3, labels=labels, keys="x"))
        assert torch.equal(batch["x"], batch[labels])
        assert not torch.equal(batch["x"], data["x"])


def test_a_label_out_of_range_names_its_sample(lossless):
    with pytest.raises(bw.SchemaError, match=r"sample 7 .*the label 7 is not one of num_classes=7"):
        first_batch(lossless, CROP, S.CutMix(num_classes=7))


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([S.MixUp()], "Give num_classes"),
        ([S.MixUp(num_classes=10, labels="target")], "labels= must name"),
        ([S.MixUp(num_classes=10), S.Cutout(2)], "stage 2, Cutout: .* move it before MixUp"),
        ([S.RandomChoice([S.MixUp(num_classes=10), S.Cutout(2)])], "for samples and for batches"),
    ],
)
def test_mixing_that_cannot_work_is_refused(lossless, stages, message):
    with pytest.raises(bw.PlanError, match=message):
        bw.Loader(lossless, stages=[CROP, *stages])


def test_gradients_pass_through_later_stages_even_after_a_loop_in_inference_mode(lossless):
    gain = torch.ones((), requires_grad=True)
    stages = [
        CROP,
        S.PerBatch(lambda images: images * gain, keys="image"),
        S.Normalize(0.1, 0.7),
        S.MixUp(num_classes=10),
    ]
    with torch.inference_mode():
        first_batch(lossless, *stages)
    first_batch(lossless, *stages)["image"].sum().backward()
    assert gain.grad.item() == pytest.approx(first_batch(lossless, CROP)["image"].sum().item() / 0.7, rel=1e-4)
