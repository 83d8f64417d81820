import pickle
import threading
import time

import numpy as np
import PIL.Image
import pytest
import torch
from tensordict import NonTensorStack, TensorDict
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision.datasets import FakeData
from torchvision.transforms import v2

import batchwire as bw
from batchwire import stages as S
from tests.helpers import chw, encoded, flat, has_text_in_no_rows, pack, photo, rows_of


class Generated:
    def __init__(self, rows, make):
        self.rows, self.make = rows, make

    def __len__(self):
        return self.rows

    def __getitem__(self, row):
        assert type(row) is int
        return self.make(row)


@pytest.mark.parametrize("size", [(1, 28, 28), (3, 20, 30)])
def test_pil_tuples_give_what_a_dataloader_gives_with_a_transform(size):
    theirs = DataLoader(FakeData(10, size, transform=v2.PILToTensor()), 4)
    for batch, (images, labels) in zip(bw.Loader(FakeData(10, size), 4, num_workers=0), theirs, strict=True):
        x, y = batch.values()
        assert torch.equal(x, images)
        assert torch.equal(y, labels)


def test_dicts_arrays_and_strings_give_what_a_dataloader_gives():
    samples = [{"name": f"é{i}", "x": np.full((2, 3), i, np.float32), "meta": {"id": i, "w": i / 2}} for i in range(9)]
    for batch, expected in zip(bw.Loader(samples, 4), DataLoader(samples, 4), strict=True):
        assert list(batch.keys()) == ["name", "x", "meta"]
        assert isinstance(batch.get("name"), NonTensorStack)
        assert list(batch["name"]) == expected.pop("name")
        torch.testing.assert_close(batch.exclude("name").to_dict(), expected, rtol=0, atol=0)


def test_names_fields_and_stages_apply():
    images = [photo(30 + i, 40, i) for i in range(4)]
    mixed = [(images[0], 0), (PIL.Image.fromarray(images[1]).convert("L"), 1), (encoded(images[2], "PNG"), 2)]
    ds = bw.open(mixed, names=("image", "label"), fields={"image": bw.fields.Image(mode="RGB")})
    batch = bw.Loader(ds, 3, stages=[S.CenterCrop(16)]).peek()
    expected = [chw(images[0]), chw(mixed[1][0].convert("RGB")), chw(images[2])]
    assert torch.equal(batch["image"], torch.stack([v2.CenterCrop(16)(image) for image in expected]))


def test_a_sample_is_made_once_for_all_its_keys():
    rng = np.random.default_rng(0)
    ds = bw.open(Generated(8, lambda row: (rng.random(),) * 2))
    for rows in (ds[3], ds[[1, 2]], bw.Loader(ds, 8).peek()):
        assert torch.equal(rows["0"], rows["1"])


@pytest.mark.parametrize("thread_safe", [False, True])
def test_threads_take_turns_in_a_dataset_unless_it_is_declared_safe(thread_safe):
    shared, inside, most = np.zeros(1, np.int64), set(), []

    def make(row):
        inside.add(threading.get_ident())
        shared[0] = row
        time.sleep(0.001)
        most.append(len(inside))
        inside.remove(threading.get_ident())
        return {"row": shared}

    rows = flat(flat(rows_of(bw.Loader(bw.open(Generated(200, make), thread_safe=thread_safe), 2, num_workers=4))))
    assert (max(most) > 1) == thread_safe
    assert thread_safe or rows == list(range(200))


@pytest.mark.parametrize(
    ("odd", "error", "message"),
    [
        (lambda: {"x": np.zeros(3)}, bw.SchemaError, r'"x": found float64 \[3\] where the field is float64 \[2\]'),
        (lambda: {"x": np.zeros(2, np.float32)}, bw.SchemaError, '"x": found float32'),
        (lambda: {"y": np.zeros(2)}, bw.SchemaError, 'lacks "x"'),
        (lambda: 1 / 0, bw.StageError, "ZeroDivisionError"),
        (lambda: next(iter(())), bw.StageError, "StopIteration"),
    ],
)
def test_a_faulty_sample_is_named(odd, error, message):
    dataset = Generated(100, lambda row: odd() if row == 61 else {"x": np.zeros(2)})
    with pytest.raises(error, match=f"sample 61.*{message}"):
        list(bw.Loader(dataset, 8, shuffle=True))


def test_an_image_of_another_size_is_refused_at_construction_or_by_name():
    def sized(odd_rows):
        return Generated(1000, lambda row: (PIL.Image.new("L", (9 if row in odd_rows else 8, 8)),))

    with pytest.raises(bw.PlanError, match=r"varies in size \(from 8x8 to 8x9\)"):
        bw.Loader(sized(range(500)))
    with pytest.raises(bw.SchemaError, match=r"sample 501.*size"):
        list(bw.Loader(sized([501]), 100))


def test_a_loader_over_a_torch_dataset_pickles():
    loader = bw.Loader(Subset(TensorDataset(torch.arange(9)), [5, 2]), 2)
    assert rows_of(pickle.loads(pickle.dumps(loader)), "0") == [[5, 2]]


@pytest.mark.parametrize("data", [iter([{"x": 1}]), {"x": 1}, 3])
def test_what_cannot_be_indexed_is_refused(data):
    with pytest.raises(TypeError, match="cannot open"):
        bw.open(data)


@has_text_in_no_rows
@pytest.mark.parametrize("kind", ["packed", "tensordict", "repacked", "rows"])
def test_strings_come_back_from_any_source(tmp_path, kind):
    texts = ["", "a", "a", "naïve 大 🙂", "\0\n", "x" * 100_000] * 20
    data = TensorDict({"row": torch.arange(120), "meta": {"text": NonTensorStack(*texts)}}, [120])
    ds = {
        "packed": lambda: pack(tmp_path, [{"row": row, "meta": {"text": text}} for row, text in enumerate(texts)]),
        "tensordict": lambda: bw.open(data),
        "repacked": lambda: pack(tmp_path, data),
        "rows": lambda: pack(tmp_path, data.unbind(0)),
    }[kind]()
    assert (ds[3]["meta", "text"], list(ds[[2, 1]]["meta", "text"]), ds[[]].batch_size) == (texts[3], ["a", "a"], (0,))
    for batch in bw.Loader(ds, 7, shuffle=True):
        assert list(batch["meta", "text"]) == [texts[row] for row in batch["row"]]


@pytest.mark.parametrize("bad", [3, b"bytes", "\ud800"], ids=ascii)
def test_what_is_not_text_is_refused(tmp_path, bad):
    with pytest.raises(bw.SchemaError, match='sample 1: "text"'):
        pack(tmp_path, [{"text": "fine"}, {"text": bad}])


def test_a_size_seen_in_a_few_samples_is_not_trusted_by_another_keys_stages():
    def grey(side):
        return PIL.Image.new("L", (side, side), 200)

    samples = [{"a": grey(20 if row == 1 else 50), "b": grey(4)} for row in range(100)]
    got = bw.Loader(samples, 2, stages=[S.CenterCrop(40, keys="a"), S.Resize((20, 20), keys="a")]).peek()["a"][1]
    assert (got.float() - v2.Resize((20, 20))(v2.CenterCrop(40)(chw(grey(20))))).abs().max() <= 1


def test_a_break_does_not_wait_for_many_slow_samples():
    made = []
    next(iter(bw.Loader(Generated(10_000, lambda row: (made.append(row) or row,)), 64, num_workers=2)))
    assert len(made) <= 4 * 64


@pytest.mark.parametrize("error", [RuntimeError, ValueError, FileNotFoundError, ConnectionError, MemoryError])
def test_skipping_leaves_out_a_sample_that_raises_unless_the_cause_is_not_its_own(error):
    class Failing(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, row):
            if row == 2:
                raise error("cannot decode")
            return {"row": row}

    if error in (ConnectionError, MemoryError):
        with pytest.raises(error):
            bw.open(Failing(), on_error="skip")
    else:
        with pytest.warns(UserWarning, match="sample 2: cannot decode"):
            assert bw.open(Failing(), on_error="skip")["row"].tolist() == [0, 1, 3]
