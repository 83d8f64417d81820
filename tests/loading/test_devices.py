"""Without a GPU, torch's lazy device stands in: it holds real values, and refuses to mix with the CPU."""

import contextlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import batchwire as bw
from batchwire import stages as S
from batchwire.loading.runtime import chunking, transfer
from tests.helpers import MEAN, STD, assert_same_batches, lazy_device, numbers, pack, photo, rows_of, training_stages

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class Copies(TorchDispatchMode):
    """Records each tensor that leaves the CPU."""

    def __init__(self, log):
        super().__init__()
        self.log = log

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function is torch.ops.aten._to_copy.default and args[0].is_cpu and not result.is_cpu:
            self.log.append(("copy", args[0].dtype, bool(kwargs.get("non_blocking"))))
        return result


def on_cpu(batches):
    return [batch.cpu() for batch in batches]


@pytest.mark.parametrize("device", ["lazy", pytest.param("cuda", marks=cuda)])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("workers", [0, 2])
def test_batches_arrive_on_the_device_with_the_values_that_the_cpu_gives(tiled, device, dtype, workers):
    device = lazy_device() if device == "lazy" else device
    options = {"stages": training_stages(), "dtype": dtype, "num_workers": workers, "return_index": True}
    batches = list(bw.Loader(tiled, 4, device=device, **options))
    assert {leaf.device.type for batch in batches for leaf in [batch, *batch.values()]} == {torch.device(device).type}
    assert_same_batches(on_cpu(batches), bw.Loader(tiled, 4, **options))


@pytest.mark.parametrize("device", ["lazy", pytest.param("cuda", marks=cuda)])
def test_every_kind_of_key_and_batch_stages_work_on_a_device(device):
    device = lazy_device() if device == "lazy" else device
    samples = [
        {
            "image": photo(30, 40, row),
            "deep": photo(30, 40, row) * np.uint16(257),
            "ids": np.arange(row),
            "label": row,
            "name": str(row),
        }
        for row in range(9)
    ]
    ds = bw.open(samples, fields={"image": bw.fields.Image(), "deep": bw.fields.Image(), "ids": bw.fields.Ragged()})
    mixes = S.RandomChoice([S.MixUp(num_classes=9), S.CutMix(num_classes=9)])
    stages = [S.RandomResizedCrop(16), S.Normalize(MEAN, STD), mixes, S.PerBatch(torch.abs, keys="image")]
    for got, expected in zip(
        bw.Loader(ds, 2, stages=stages, device=device), bw.Loader(ds, 2, stages=stages), strict=True
    ):
        assert {leaf.device.type for leaf in got.exclude("name").values()} == {torch.device(device).type}
        assert list(got["name"]) == list(expected["name"])
        torch.testing.assert_close(got.exclude("name").cpu().to_dict(), expected.exclude("name").to_dict())


@pytest.mark.parametrize(("on", "crossing"), [("auto", torch.uint8), ("host", torch.float32)])
def test_each_leaf_crosses_once_and_images_as_uint8(tiled, on, crossing):
    loader = bw.Loader(tiled, 5, stages=[S.CenterCrop(8), S.Normalize(MEAN, STD, on=on)], device=lazy_device())
    loader.peek()
    with Copies(log := []):
        assert [batch["image"].dtype for batch in loader] == [torch.float32] * 2
    assert [dtype for _, dtype, _ in log] == [crossing, torch.int64] * 2


def test_float64_is_narrowed_before_it_crosses_and_strings_stay_in_place():
    samples = [{"name": str(row), "x": row / 2} for row in range(3)]
    with Copies(log := []):
        batch = bw.Loader(samples, 3, device=lazy_device(), dtype=torch.float32).peek()
    assert [dtype for _, dtype, _ in log] == [torch.float32]
    assert (list(batch.keys()), list(batch["name"]), batch["x"].cpu().tolist()) == (
        ["name", "x"],
        list("012"),
        [0, 0.5, 1],
    )


@pytest.fixture
def fake_streams(monkeypatch):
    """Sends the lazy device down the CUDA path, and returns a log of what is asked of CUDA."""
    log, empty, events = [], torch.empty, iter(range(1000))

    def pinned_empty(*args, pin_memory=False, **options):
        log.extend([("pin",)] * pin_memory)
        return empty(*args, **options)

    @contextlib.contextmanager
    def on_side_stream(stream):
        log.append(("enter",))
        yield
        log.append(("exit",))

    def record_event():
        log.append(("event", number := next(events)))
        return number

    real_stream = torch.cuda.current_stream  # Where there is a GPU, TensorDict asks for it.
    current = SimpleNamespace(wait_event=lambda event: log.append(("wait", event)))
    for module in (transfer, chunking):
        monkeypatch.setattr(module, "uses_cuda_streams", lambda device: True)
    monkeypatch.setattr(torch, "empty", pinned_empty)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: SimpleNamespace(device=device, record_event=record_event))
    monkeypatch.setattr(torch.cuda, "stream", on_side_stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device=None: current if device else real_stream())
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda _, stream: log.append(("record", stream is current)))
    return log


def test_on_cuda_each_copy_starts_a_step_early_and_the_callers_stream_waits_for_it(fake_streams):
    log, loader = fake_streams, bw.Loader(numbers(6), 2, device=lazy_device())
    with Copies(log):
        for batch in loader:
            log.append(("step", batch["row"].cpu().tolist(), loader.state_dict()["position"]))

    def sent(n):
        return [("enter",), ("copy", torch.int64, True), ("event", n), ("exit",)]

    def used(n):
        return [("wait", n), ("record", True), ("step", [2 * n, 2 * n + 1], (2, 4, 0)[n])]

    assert log == [("pin",)] * 3 + sent(0) + sent(1) + used(0) + sent(2) + used(1) + used(2)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_on_cuda_staging_buffers_hold_either_layout(tiled, request, layout):
    expected = list(bw.Loader(tiled, 4, stages=training_stages()))
    request.getfixturevalue("fake_streams")
    assert_same_batches(
        on_cpu(bw.Loader(tiled, 4, stages=training_stages(), device=lazy_device(), memory_format=layout)), expected
    )


def test_on_cuda_the_batch_before_a_faulty_one_is_delivered(fake_streams):
    good = []
    with pytest.raises(bw.SchemaError, match="sample 4"):
        good.extend(bw.Loader([{"row": row} for row in (0, 1, 2, 3, 4.5)], 2, device=lazy_device()))
    assert rows_of(on_cpu(good)) == [[0, 1], [2, 3]]


@cuda
@pytest.mark.parametrize("own_stream", [False, True])
def test_a_slow_reader_on_a_gpu_never_sees_a_later_batch(own_stream):
    data = numbers(64).set("x", torch.arange(64.0)[:, None].expand(64, 1 << 18))
    busy, sums = torch.rand(4096, 4096, device="cuda"), []
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        for batch in bw.Loader(data, 2, device="cuda"):
            for _ in range(5):
                busy @ busy
            sums.append(batch["x"].mean(1))
        assert torch.cat(sums).tolist() == list(range(64))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_batches_are_float32_by_default_and_follow_a_model(tiled, dtype):
    loader = bw.Loader(tiled, 4, stages=training_stages())
    assert loader.peek()["image"].dtype == torch.float32
    model = torch.nn.Conv2d(3, 2, 3, dtype=dtype)
    (image, label) = loader.to(model).peek().values()
    assert (model(image).dtype, label.dtype) == (dtype, torch.int64)
    assert loader.to(model.to("meta")).peek()["image"].is_meta


def test_to_changes_only_what_it_is_given_and_nothing_if_it_fails():
    def placement():
        batch = loader.peek()
        return batch.device.type, batch["x"].dtype

    loader = bw.Loader(numbers(4).set("x", torch.zeros(4)))
    assert loader.to("float16") is loader
    assert placement() == ("cpu", torch.float16)
    loader.to("meta")
    assert placement() == ("meta", torch.float16)
    with pytest.raises(bw.PlanError):
        loader.to("cpu", torch.int8)
    assert placement() == ("meta", torch.float16)
    loader.to(device="cpu", dtype=torch.float64)
    assert placement() == ("cpu", torch.float64)


@contextlib.contextmanager
def default(name):
    setter, value, usual = {
        "device": (torch.set_default_device, "meta", None),
        "dtype": (torch.set_default_dtype, torch.bfloat16, torch.float32),
    }[name]
    setter(value)
    try:
        yield
    finally:
        setter(usual)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "state",
    [lambda: default("device"), lambda: default("dtype"), torch.inference_mode],
    ids=["device", "dtype", "inference"],
)
def test_global_state_changes_nothing_and_is_left_alone(tmp_path, state, workers):
    samples = [
        {"image": photo(40, 50, row), "x": [row, 0.1], "t": torch.rand(2).bfloat16(), "s": "a"} for row in range(9)
    ]

    class Made(torch.utils.data.Dataset):
        __len__, __getitem__ = lambda self: 5, lambda self, row: (torch.tensor([row]),)

    def everything(folder):
        ds = pack(folder, samples, {"image": bw.fields.Image(quality=90)}, num_workers=workers)
        stages = [*training_stages(), S.Convert("float16", keys="x")]
        loaders = [
            bw.Loader(ds, 4, shuffle=True, stages=stages, num_workers=workers, return_index=True),
            bw.Loader(ds, 4, stages=stages, dtype=torch.float64, weights=range(9), num_workers=workers),
            bw.Loader(numbers(5), 2, shuffle=True, num_workers=workers),
            bw.Loader(Made(), 2, num_workers=workers),
        ]
        batches = [ds[[2, 1]], ds[0], *(batch for loader in loaders for batch in loader)]
        return [batch.exclude("s") for batch in [*batches, bw.td_all_gather(batches[2]), bw.td_all_reduce(batches[2])]]

    before = torch.get_rng_state(), torch.get_num_threads()
    with state():
        got = everything(tmp_path / "changed")
    assert_same_batches(got, everything(tmp_path / "usual"))
    assert torch.equal(torch.get_rng_state(), before[0])
    assert torch.get_num_threads() == before[1]


def test_a_batch_that_was_prefetched_under_inference_mode_can_be_trained_on():
    batches = iter(bw.Loader(numbers(9).float()))
    with torch.inference_mode():
        next(batches)
    weight = torch.ones((), requires_grad=True)
    (weight * next(batches)["row"]).sum().backward()
    assert weight.grad == 1


def test_following_a_model_keeps_the_dtypes_given_by_key():
    data = numbers(4).update({"x": torch.zeros(4), "time": torch.zeros(4)})
    loader = bw.Loader(data, dtype={"row": "int16", "time": "float64"}).to(torch.nn.Linear(1, 1).half())
    assert [leaf.dtype for leaf in loader.peek().values()] == [torch.int16, torch.float16, torch.float64]
