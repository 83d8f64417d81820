import importlib
import inspect
import itertools
import json
import pickle

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import batchwire as bw
from batchwire import stages as S
from batchwire.ffcv import transforms as T
from batchwire.ffcv.fields import Field, JSONField
from batchwire.ffcv.fields import decoders as D
from batchwire.ffcv.loader import Loader, OrderOption
from batchwire.ffcv.pipeline import PipelineSpec
from batchwire.ffcv.pipeline.allocation_query import AllocationQuery
from batchwire.ffcv.pipeline.compiler import Compiler
from batchwire.ffcv.pipeline.operation import Operation
from batchwire.ffcv.pipeline.state import State
from tests.beton import write_beton
from tests.ffcv.pipelines import MEAN, PIPELINES, ROWS, STD, column, small_images
from tests.helpers import assert_same_batches, flat, pack, rows_of

LABELS = {"image": None, "label": [D.IntDecoder(), T.ToTensor(), T.Squeeze()]}


def order_of(loader):
    return flat(rows_of(loader, "label"))


def test_a_file_that_ffcv_wrote_comes_in_ffcvs_shapes_with_default_decoders(public_data):
    folder = public_data / "beton"
    arrays, others = np.load(folder / "mixed.expected.npz"), json.loads((folder / "mixed.expected.json").read_text())
    (batch,) = Loader(str(folder / "mixed.beton"), 24)
    image, label, weight, vec, tensor, blob, meta = batch.values()
    assert (image.dtype, image.shape, image.is_contiguous()) == (torch.uint8, (24, 48, 64, 3), True)
    assert np.abs(image.numpy() - arrays["image"].astype(int)).mean((1, 2, 3)).max() < 2
    expected = arrays["label"][:, None], arrays["weight"][:, None], arrays["vec"], arrays["tensor"]
    for got, wanted in zip((label, weight, vec, tensor), expected, strict=True):
        np.testing.assert_array_equal(got.numpy(), wanted, strict=True)
    assert blob.tolist() == [data + [0] * (7 - len(data)) for data in others["blob"]]
    assert JSONField.unpack(meta) == others["meta"]


def test_bytes_and_json_are_padded_to_the_datasets_longest(tmp_path):
    samples = [(b"ab", {"é": 1}), (b"", []), (b"\0xyz", None), (b"q", "a")]
    beton = write_beton(tmp_path / "a.beton", {"blob": "bytes", "meta": "json"}, samples)
    for path in beton, pack(tmp_path / "native", beton):
        batches = list(Loader(path, 1, pipelines={"blob": [D.BytesDecoder()]}))
        assert [bytes(row.numpy()) for row in column(batches, "blob")] == [data.ljust(4, b"\0") for data, _ in samples]
        assert bytes(batches[0]["meta"][0].numpy()) == b'{"\\u00e9": 1}\0'
        assert JSONField.unpack(column(batches, "meta")) == [value for _, value in samples]
        assert JSONField.unpack(batches[1]["meta"][0]) == []


def test_the_arguments_are_ffcvs_in_ffcvs_order():
    parameters = inspect.signature(Loader).parameters
    assert " ".join(parameters).startswith(
        "fname batch_size num_workers os_cache order distributed seed indices pipelines custom_fields drop_last "
        "batches_ahead recompile"
    )


@pytest.mark.parametrize(
    "path",
    [
        "loader.loader.Loader",
        "writer.DatasetWriter",
        "fields.basics.IntDecoder",
        "fields.bytes.BytesDecoder",
        "fields.base.Field",
        "fields.json.JSONField",
        "fields.ndarray.NDArrayDecoder",
        "fields.rgb_image.CenterCropRGBImageDecoder",
        "transforms.common.Squeeze",
        "transforms.ops.ToTensor",
        "transforms.mixup.LabelMixup",
    ],
)
def test_ffcvs_module_paths_import(path):
    module, _, name = f"batchwire.ffcv.{path}".rpartition(".")
    assert getattr(importlib.import_module(module), name).__doc__


def test_fields_come_in_file_order_and_the_last_short_batch_is_dropped(files):
    loader = Loader(files["small"], 5, pipelines={"label": [], "image": [T.ToTensor()]})
    assert len(loader) == 4
    assert [list(batch.keys()) for batch in loader] == [["image", "label"]] * 4
    assert np.array_equal(column(loader, "image"), np.stack(small_images())[:20])
    assert list(Loader(files["small"], 5, pipelines={"image": None}).peek().keys()) == ["label"]


@pytest.mark.parametrize("order", OrderOption)
def test_indices_and_filter_choose_rows_of_the_dataset(files, order):
    loader = Loader(files["training"], 2, order=order, indices=[20, 3, 9, 4, 15], pipelines=LABELS, drop_last=False)
    assert sorted(order_of(loader)) == [3, 4, 9, 15, 20]
    thirds = loader.filter("label", lambda label: label.item() % 3 == 0)
    assert (thirds.indices.tolist(), sorted(order_of(thirds)), len(thirds)) == ([3, 9, 15], [3, 9, 15], 2)
    assert not list(thirds.filter("label", lambda label: False))


def test_filter_reads_a_field_that_is_left_out_and_keeps_the_placement(files):
    loader = Loader(files["small"], 1, pipelines={"label": None, "image": [T.Convert("float32")]}).to(torch.float64)
    (batch,) = loader.filter("label", lambda label: label[0] == 22)
    assert (list(batch.keys()), batch["image"].dtype) == (["image"], torch.float64)
    assert np.array_equal(batch["image"][0], small_images()[22])
    with pytest.raises(bw.PlanError, match='names "lable", but the fields are "image", "label"'):
        loader.filter("lable", bool)


def test_no_seed_is_zero_unless_distributed_is_false(files):
    def shuffled(**options):
        return Loader(files["training"], ROWS, order=OrderOption.RANDOM, pipelines=LABELS, **options)

    assert order_of(shuffled()) == order_of(shuffled(distributed=True)) == order_of(shuffled(seed=0))
    one, other = shuffled(distributed=False), shuffled(distributed=False)
    assert order_of(other) != order_of(one) == order_of(shuffled(seed=one.seed))


def mixing(path):
    image = [T.RandomHorizontalFlip(), T.ImageMixup(1.0, False), T.ToTorchImage(), T.NormalizeImage(MEAN, STD, "half")]
    label = [T.ReplaceLabel([1], 0), T.LabelMixup(1.0, False), T.MixupToOneHot(ROWS), torch.nn.Identity()]
    return Loader(path, 4, order=OrderOption.RANDOM, pipelines={"image": image, "label": label})


def test_state_epochs_and_pickling_work_as_on_the_native_loader(files):
    loader = mixing(files["small"])
    first, second = list(loader), list(loader)
    assert not torch.equal(first[0]["label"], second[0]["label"])
    loader.next_epoch = 1
    assert len(list(itertools.islice(loader, 2))) == 2
    resumed = mixing(files["small"])
    resumed.load_state_dict(loader.state_dict())
    assert_same_batches(pickle.loads(pickle.dumps(resumed)), second[2:])
    assert_same_batches(resumed, second[2:])
    assert resumed.next_epoch == 2


def test_a_native_loader_goes_on_from_the_state(files):
    loader = Loader(files["training"], 4, order=OrderOption.RANDOM, pipelines=LABELS)
    next(iter(loader))
    native = bw.Loader(files["training"], 4, True, keys="label", drop_last=True)
    native.load_state_dict(loader.state_dict())
    assert order_of(native) == order_of(Loader(files["training"], 4, order=OrderOption.RANDOM, pipelines=LABELS))[4:]


def test_an_operation_that_is_changed_between_epochs_takes_effect(files):
    size = [32, 32]
    decoder = D.RandomResizedCropRGBImageDecoder((16, 16))
    loader = Loader(files["training"], 4, pipelines={"image": [decoder, T.Convert("float32")]}).to(torch.float64)
    assert next(iter(loader))["image"].shape == (4, 16, 16, 3)
    decoder.output_size = size
    assert loader.peek()["image"].shape == (4, 32, 32, 3)
    decoder.output_size = (8, 24)
    assert {(batch["image"].shape, batch["image"].dtype) for batch in loader} == {((4, 8, 24, 3), torch.float64)}
    decoder.output_size = size
    loader = Loader(files["training"], 4, pipelines={"image": [decoder]}, recompile=True)
    size[0] = 8
    assert next(iter(loader))["image"].shape == (4, 8, 32, 3)
    with pytest.raises(AttributeError, match="Make another, with indices="):
        loader.indices = [1, 2]


def test_set_stages_is_refused_since_it_would_drop_the_pipelines():
    loader = Loader(TensorDict({"y": torch.arange(4)}, [4]), 2, pipelines={"y": [T.Squeeze()]})
    with pytest.raises(bw.PlanError, match="Set an operation's attribute"):
        loader.set_stages([])
    assert loader.peek()["y"].tolist() == [0, 1]


def test_the_loader_follows_a_model_but_spares_class_numbers(files):
    assert (
        next(PIPELINES["training"](files["training"])).to(torch.nn.Linear(1, 1)).peek()["image"].dtype == torch.float32
    )
    data = TensorDict({"label": torch.tensor([997, 999])}, [2])
    loader = Loader(data, 2, pipelines={"label": [T.LabelMixup(1.0, True)]}).to(torch.bfloat16)
    assert loader.peek()["label"][:, :2].tolist() == [[997, 999], [999, 997]]


def test_torchs_default_device_is_not_used(files):
    expected = list(mixing(files["small"]))
    with torch.device("meta"):
        batches = list(mixing(files["small"]))
    assert_same_batches(batches, expected)


class Custom(Operation):
    def generate_code(self):
        return Compiler.get_iterator()


class Overriding(T.Cutout):
    def generate_code(self):
        return None


Foreign = type("ToTensor", (), {"__module__": "ffcv.transforms.ops"})


@pytest.mark.parametrize(
    ("pipelines", "message"),
    [
        ({"image": [T.ToTensor(), Custom()]}, r'\["image"\]\[1\], Custom: a custom .*Kernel.*PerSample.*PerBatch'),
        ({"image": [Overriding(2)]}, "Overriding: a custom FFCV Operation"),
        ({"image": [lambda images: images]}, "no operation of batchwire.ffcv.*Kernel"),
        ({"image": [Foreign()]}, "FFCV's own. Import it from batchwire.ffcv"),
        ({"image": [T.ToTensor]}, r"Call it: ToTensor\("),
        ({"image": T.ToTensor()}, "must be a list"),
        ({"image": [S.MixUp()]}, "takes only Kernel and"),
        ({"images": []}, 'names "images", but the fields are "image", "label"'),
        ({"image": None, "label": None}, "nothing to load"),
        ({"label": [D.IntDecoder()]}, r"the field is int32 \[1\]. Use NDArrayDecoder"),
        ({"image": [T.ToTensor(), D.SimpleRGBImageDecoder()]}, "must be the first"),
        ({"image": [D.CenterCropRGBImageDecoder((8, 8), 256 / 224)]}, "ratio must be one number from 0 to 1"),
        ({"image": [T.ToDevice("meta")], "label": [T.ToDevice("cpu")]}, "cpu and meta, but a batch has one device"),
        ({"image": [T.ImageMixup(1, True), T.Cutout(2)]}, r"\[1\], Cutout: .*move it before ImageMixup"),
        ({"image": [T.ImageMixup(1, True)], "label": [T.LabelMixup(1, False)]}, "would not match the images"),
        ({"image": [T.LabelMixup(1, True)]}, "LabelMixup: it needs one label a sample"),
        ({"label": [T.MixupToOneHot(5)]}, "Put LabelMixup before it"),
        ({"label": [T.ToTorchImage()]}, r'\["label"\], ToTorchImage: it needs samples of shape \[H, W, C\]'),
        ({"label": [T.Squeeze(2)]}, r'\["label"\], Squeeze: '),
        ({"label": [T.ReplaceLabel([ROWS], 0)]}, "row 23 is outside"),
        ({"label": [T.ReplaceLabel([0], 0.5)]}, "cannot hold new_label=0.5"),
        ({"label": [T.Convert("no")]}, "Convert: 'no' is not a dtype"),
    ],
)
def test_an_impossible_pipeline_is_refused_with_the_way_out(files, pipelines, message):
    with pytest.raises(bw.PlanError, match=message):
        Loader(files["small"], 4, pipelines=pipelines)


def test_what_has_no_equivalent_says_what_to_use(files):
    for call, message in [
        (lambda: Loader(files["training"], 4), "vary in size.*CenterCropRGBImageDecoder"),
        (lambda: Loader(files["small"], 4, custom_fields={"image": Field}), "batchwire.fields"),
        (lambda: Loader(files["small"], 4, order="random"), r"batchwire.Loader\(order=function\)"),
        (lambda: Loader([{"text": "a"}], 1), "FFCV has no decoder"),
        (lambda: PipelineSpec("image"), "stages.Views"),
        (lambda: AllocationQuery((3,), np.uint8), "Kernel"),
        (lambda: State(jit_mode=True), "Kernel"),
        (Custom().generate_code, "Kernel"),
    ]:
        with pytest.raises(bw.PlanError, match=message):
            call()
    with pytest.raises(TypeError, match="no argument 'shuffle'"):
        Loader(files["small"], 4, shuffle=True)
